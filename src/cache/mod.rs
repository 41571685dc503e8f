//! Which KV blocks belong to whom, and which hold a prefix worth reusing. The blocks' contents live in the model.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use sha2::{Digest, Sha256};

pub use crate::kernels::attention::BLOCK_TOKENS;

/// Names a block's tokens, all those before them, and whatever else shaped its contents. A collision would hand one
/// user another's context, hence a cryptographic hash.
type Key = [u8; 32];

#[derive(Clone, Default)]
struct Block {
    holders: usize,
    key: Option<Key>,
    released_at: u64,
}

#[derive(Default)]
struct Blocks {
    all: Vec<Block>,
    /// Unheld, with nothing to reuse. Taken last in, first out, so that memory is touched only as needed.
    empty: Vec<u32>,
    /// Unheld but indexed, by when they were released.
    idle: BTreeMap<u64, u32>,
    index: HashMap<Key, u32>,
    clock: u64,
    keeps_prefixes: bool,
}

impl Blocks {
    fn available(&self) -> usize {
        self.empty.len() + self.idle.len()
    }

    fn take(&mut self) -> Option<u32> {
        let id = self.empty.pop().or_else(|| self.idle.pop_first().map(|(_, id)| id))?;
        let evicted = std::mem::replace(&mut self.all[id as usize], Block { holders: 1, ..Block::default() });
        evicted.key.map(|key| self.index.remove(&key));
        Some(id)
    }

    fn share(&mut self, key: &Key) -> Option<u32> {
        let id = *self.index.get(key)?;
        let block = &mut self.all[id as usize];
        if block.holders == 0 {
            self.idle.remove(&block.released_at);
        }
        block.holders += 1;
        Some(id)
    }

    fn release(&mut self, id: u32) {
        let block = &mut self.all[id as usize];
        block.holders -= 1;
        match (block.holders, block.key) {
            (0, Some(_)) => {
                self.clock += 1;
                block.released_at = self.clock;
                self.idle.insert(self.clock, id);
            }
            (0, None) => self.empty.push(id),
            _ => {}
        }
    }
}

/// The blocks of one model's KV store.
#[derive(Clone)]
pub struct BlockPool(Rc<RefCell<Blocks>>);

impl BlockPool {
    pub fn new(blocks: usize, keeps_prefixes: bool) -> Self {
        let (all, empty) = (vec![Block::default(); blocks], (0..blocks as u32).rev().collect());
        Self(Rc::new(RefCell::new(Blocks { all, empty, keeps_prefixes, ..Blocks::default() })))
    }

    pub fn available(&self) -> usize {
        self.0.borrow().available()
    }

    /// The share of blocks that sequences hold.
    pub fn usage(&self) -> f64 {
        1.0 - self.available() as f64 / self.0.borrow().all.len() as f64
    }

    /// Starts a table with the longest cached run of whole blocks in `reusable`. Only tables of one `scope` share.
    pub fn table(&self, scope: &[u8], reusable: &[u32]) -> BlockTable {
        let mut table =
            BlockTable { pool: self.clone(), ids: Vec::new(), keyed: 0, last_key: Sha256::digest(scope).into() };
        for tokens in reusable.chunks_exact(BLOCK_TOKENS) {
            let key = next_key(&table.last_key, tokens);
            let Some(id) = self.0.borrow_mut().share(&key) else { break };
            table.ids.push(id);
            (table.keyed, table.last_key) = (table.keyed + 1, key);
        }
        table
    }

    /// Stops all reuse of what is stored, for when a failed step may have left blocks half written.
    pub fn forget_prefixes(&self) {
        let blocks = &mut *self.0.borrow_mut();
        blocks.index.clear();
        blocks.all.iter_mut().for_each(|block| block.key = None);
        blocks.empty.extend(std::mem::take(&mut blocks.idle).into_values());
    }
}

fn next_key(previous: &Key, tokens: &[u32]) -> Key {
    Sha256::new().chain_update(previous).chain_update(bytemuck::cast_slice(tokens)).finalize().into()
}

/// One sequence's blocks, in order. Dropping it frees them.
pub struct BlockTable {
    pool: BlockPool,
    ids: Vec<u32>,
    /// How many blocks `last_key` covers.
    keyed: usize,
    last_key: Key,
}

impl BlockTable {
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    pub fn capacity(&self) -> usize {
        self.ids.len() * BLOCK_TOKENS
    }

    /// Makes room for `tokens` in all. If the pool cannot, it takes nothing and returns false.
    pub fn reserve(&mut self, tokens: usize) -> bool {
        let mut blocks = self.pool.0.borrow_mut();
        let needed = tokens.div_ceil(BLOCK_TOKENS).saturating_sub(self.ids.len());
        let fits = needed <= blocks.available();
        if fits {
            self.ids.extend((0..needed).map_while(|_| blocks.take()));
        }
        fits
    }

    /// Offers the whole blocks of `tokens`, the sequence's start, for reuse.
    pub fn publish(&mut self, tokens: &[u32]) {
        let blocks = &mut *self.pool.0.borrow_mut();
        for (tokens, &id) in tokens.chunks_exact(BLOCK_TOKENS).zip(&self.ids).skip(self.keyed) {
            (self.keyed, self.last_key) = (self.keyed + 1, next_key(&self.last_key, tokens));
            if blocks.keeps_prefixes && *blocks.index.entry(self.last_key).or_insert(id) == id {
                blocks.all[id as usize].key = Some(self.last_key);
            }
        }
    }
}

impl Drop for BlockTable {
    fn drop(&mut self) {
        // Last block first, so that a prefix outlives what follows it.
        self.ids.iter().rev().for_each(|&id| self.pool.0.borrow_mut().release(id));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use proptest::prelude::*;

    const BLOCKS: usize = 12;

    proptest! {
        #![proptest_config(crate::seeded_cases(128))]

        #[test]
        fn blocks_are_conserved_and_reuse_is_truthful(
            actions in prop::collection::vec((0..8u8, 0..2u8, prop::collection::vec(0..2u32, 0..5), 0..20usize), 1..60),
        ) {
            let pool = BlockPool::new(BLOCKS, true);
            let mut tables: Vec<BlockTable> = Vec::new();
            let mut contents = vec![(0, Vec::new()); BLOCKS];
            for (action, scope, pattern, extra) in actions {
                match action {
                    0 => pool.forget_prefixes(),
                    1..4 if !tables.is_empty() => drop(tables.swap_remove(extra % tables.len())),
                    _ => {
                        let tokens: Vec<u32> = pattern.iter().flat_map(|&t| [t; BLOCK_TOKENS]).chain(vec![9; extra]).collect();
                        let written = |block: usize| (scope, tokens[..tokens.len().min((block + 1) * BLOCK_TOKENS)].to_vec());
                        let mut table = pool.table(&[scope], &tokens);
                        let reused = table.ids().len();
                        if table.reserve(tokens.len()) {
                            for (block, &id) in table.ids().iter().enumerate() {
                                if block < reused {
                                    prop_assert_eq!(&contents[id as usize], &written(block));
                                } else {
                                    prop_assert!(tables.iter().all(|other| !other.ids().contains(&id)));
                                    contents[id as usize] = written(block);
                                }
                            }
                            table.publish(&tokens);
                            prop_assert!(pattern.is_empty() || !pool.table(&[scope], &tokens).ids().is_empty());
                            tables.push(table);
                        }
                    }
                }
                let held: HashSet<_> = tables.iter().flat_map(BlockTable::ids).collect();
                prop_assert_eq!(held.len() + pool.available(), BLOCKS);
            }
            tables.clear();
            prop_assert_eq!(pool.available(), BLOCKS);
        }
    }
}
