//! Reads rows of logits from the networks that ran in a step, with one pass over each head.

use anyhow::{Context, Result};

use super::request::Network;
use crate::model::{Place, Readout};

/// An output of one of the networks.
pub type Spot = (Network, Place);

pub fn nth((network, place): Spot, output: usize) -> Spot {
    (network, Place { output, ..place })
}

/// The final states of each network that ran.
pub struct Readouts<'a>(pub [Option<Box<dyn Readout + 'a>>; 2]);

pub fn on_host(readout: &dyn Readout, places: &[Place]) -> Result<Vec<Vec<f32>>> {
    readout.logits(places)
}

impl Readouts<'_> {
    pub fn of(&self, network: Network) -> Result<&dyn Readout> {
        self.0[network as usize].as_deref().context("logits were read from a network that did not run")
    }

    /// Whole rows of logits, from one `read` of each head. The original's comes first.
    pub fn rows<Row>(
        &self,
        spots: &[Spot],
        mut read: impl FnMut(&dyn Readout, &[Place]) -> Result<Vec<Row>>,
    ) -> Result<Vec<Row>> {
        let mut order: Vec<usize> = (0..spots.len()).collect();
        order.sort_by_key(|&index| (spots[index].0 as usize, spots[index].1.adapted));
        let mut rows = Vec::new();
        for run in order.chunk_by(|&a, &b| spots[a].0 == spots[b].0) {
            let places: Vec<Place> = run.iter().map(|&index| spots[index].1).collect();
            rows.extend(run.iter().zip(read(self.of(spots[run[0]].0)?, &places)?));
        }
        rows.sort_by_key(|(index, _)| **index);
        Ok(rows.into_iter().map(|(_, row)| row).collect())
    }

    pub fn pairs<Row>(
        &self,
        spots: impl Iterator<Item = (Spot, Option<Spot>)>,
        read: impl FnMut(&dyn Readout, &[Place]) -> Result<Vec<Row>>,
    ) -> Result<Vec<(Row, Option<Row>)>> {
        let (originals, weaks): (Vec<_>, Vec<_>) = spots.unzip();
        let mut rows = self.rows(&originals.iter().chain(weaks.iter().flatten()).copied().collect::<Vec<_>>(), read)?;
        let mut weak_rows = rows.split_off(originals.len()).into_iter();
        Ok(rows.into_iter().zip(weaks).map(|(row, weak)| (row, weak.and_then(|_| weak_rows.next()))).collect())
    }
}
