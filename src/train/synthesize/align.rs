//! Labels a rewrite by its edit distance from the target, in words.

use std::ops::Range;

use crate::detect::blank_separated;

/// For each word of `rewrite`, whether a cheapest edit from `target` substitutes or inserts it. Of the cheapest edits,
/// it takes one that keeps the most words.
fn changed<T: PartialEq>(target: &[T], rewrite: &[T]) -> Vec<bool> {
    // Each cell holds the edits, then the changed words, between the two suffixes that start there.
    let mut costs = vec![vec![(0, 0); rewrite.len() + 1]; target.len() + 1];
    let moves = |costs: &[Vec<(usize, usize)>], from: usize, to: usize| {
        let differs = usize::from(target.get(from) != rewrite.get(to));
        let steps = [(from + 1, to + 1, differs, differs), (from, to + 1, 1, 1), (from + 1, to, 1, 0)];
        let reachable = steps.into_iter().filter_map(|(from, to, edits, changes)| {
            costs.get(from)?.get(to).map(|rest| ((rest.0 + edits, rest.1 + changes), from, to, changes == 1))
        });
        reachable.min_by_key(|(cost, ..)| *cost)
    };
    for from in (0..=target.len()).rev() {
        for to in (0..=rewrite.len()).rev() {
            costs[from][to] = moves(&costs, from, to).map_or((0, 0), |(cost, ..)| cost);
        }
    }
    let (mut from, mut labels) = (0, Vec::new());
    while let Some((_, next_from, next_to, is_changed)) = moves(&costs, from, labels.len()) {
        labels.resize(next_to, is_changed);
        from = next_from;
    }
    labels
}

/// The runs of changed words in `rewrite`, in code points. Letter case, and punctuation around a word, do not count.
pub fn changed_spans(target: &str, rewrite: &str) -> Vec<Range<usize>> {
    let keys = |text: &str| {
        let key = |word: &str| match word.trim_matches(|c: char| !c.is_alphanumeric()) {
            "" => word.to_owned(),
            bare => bare.to_lowercase(),
        };
        text.split_whitespace().map(key).collect::<Vec<_>>()
    };
    let words: Vec<_> = blank_separated(rewrite).into_iter().zip(changed(&keys(target), &keys(rewrite))).collect();
    let runs = words.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1);
    runs.map(|run| run[0].0.start..run[run.len() - 1].0.end).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn substituted_and_inserted_words_are_marked_and_deleted_ones_leave_no_mark() {
        let spans =
            changed_spans("Zoë went to the old bookstore.", "zoë happily went to the new bookstore, with a friend.");
        assert_eq!(spans, [4..11, 24..27, 39..53]);
        assert!(changed_spans("He went home early.", "He went home.").is_empty());
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(512))]

        #[test]
        fn the_kept_words_are_those_of_a_cheapest_edit(
            target in prop::collection::vec(0..4u8, 0..9),
            rewrite in prop::collection::vec(0..4u8, 0..9),
        ) {
            let labels = changed(&target, &rewrite);
            prop_assert_eq!(labels.len(), rewrite.len());
            let mut rest = target.iter();
            prop_assert!(rewrite.iter().zip(&labels).all(|(word, changed)| *changed || rest.any(|own| own == word)));
            // If the marks are right, turning each marked word into a new one makes the edit no longer.
            let blotted: Vec<u8> = rewrite.iter().zip(&labels).map(|(word, changed)| if *changed { 9 } else { *word }).collect();
            prop_assert_eq!(strsim::generic_levenshtein(&target, &blotted), strsim::generic_levenshtein(&target, &rewrite));
        }

        #[test]
        fn new_words_put_into_a_target_are_exactly_the_marked_ones(is_new in prop::collection::vec(any::<bool>(), 0..20)) {
            let rewrite: Vec<_> = (0..is_new.len()).collect();
            let target: Vec<_> = rewrite.iter().copied().filter(|word| !is_new[*word]).collect();
            prop_assert_eq!(changed(&target, &rewrite), is_new);
        }
    }
}
