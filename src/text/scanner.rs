//! Finds markers in text that arrives in pieces.

/// Holds back the end of the text for as long as it could be the start of a marker.
#[derive(Default)]
pub struct Scanner {
    held: String,
}

impl Scanner {
    /// Returns the text that is clear of any marker and, if one was found, what follows the earliest.
    pub fn push(&mut self, text: &str, markers: &[impl AsRef<str>]) -> (String, Option<String>) {
        self.held.push_str(text);
        let markers = markers.iter().map(AsRef::as_ref);
        if let Some((at, len)) = markers.clone().filter_map(|m| Some((self.held.find(m)?, m.len()))).min() {
            let after = self.held[at + len..].to_owned();
            self.held.truncate(at);
            return (self.flush(), Some(after));
        }
        let could_open = |at: &usize| markers.clone().any(|marker| marker.starts_with(&self.held[*at..]));
        let clear = self.held.char_indices().map(|(at, _)| at).find(could_open).unwrap_or(self.held.len());
        (self.held.drain(..clear).collect(), None)
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]

        #[test]
        fn pieces_give_what_the_whole_gives(pieces in prop::collection::vec("[aé]{0,3}", 0..12), marker in "[aé]{1,4}") {
            let (mut scanner, mut sent, mut found) = (Scanner::default(), String::new(), false);
            for piece in &pieces {
                let (clear, after) = scanner.push(piece, &[&marker]);
                sent += &clear;
                found = after.is_some();
                if found {
                    break;
                }
            }
            let whole = pieces.concat();
            prop_assert_eq!(found, whole.contains(&marker));
            prop_assert_eq!(sent + &scanner.flush(), whole.split(&marker).next().unwrap());
        }
    }
}
