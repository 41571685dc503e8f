//! Turns token bytes into text that is safe to send: whole characters, and no part of a stop string.

use std::sync::Arc;

use super::scanner::Scanner;

pub struct TextStream {
    decoder: encoding_rs::Decoder,
    scanner: Scanner,
    stops: Arc<[String]>,
    strip_space: bool,
    decoded: usize,
    released: usize,
    stopped: bool,
}

impl TextStream {
    /// With `strip_space`, a space that opens the text is dropped.
    pub fn new(stops: Arc<[String]>, strip_space: bool) -> Self {
        let decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
        Self { decoder, scanner: Scanner::default(), stops, strip_space, decoded: 0, released: 0, stopped: false }
    }

    /// Returns the text that `bytes` release. With `last`, nothing stays held back.
    pub fn push(&mut self, mut bytes: &[u8], last: bool) -> String {
        if !bytes.is_empty() && std::mem::take(&mut self.strip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let mut text = String::with_capacity(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        let _ = self.decoder.decode_to_string(bytes, &mut text, last);
        self.decoded += text.chars().count();
        let (mut clear, after) = self.scanner.push(&text, &self.stops);
        self.stopped = after.is_some();
        if last {
            clear += &self.scanner.flush();
        }
        self.released += clear.chars().count();
        clear
    }

    pub fn met_stop(&self) -> bool {
        self.stopped
    }

    /// Code points so far, sent or held.
    pub fn decoded(&self) -> usize {
        self.decoded
    }

    pub fn released(&self) -> usize {
        self.released
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]

        #[test]
        fn any_cut_of_any_bytes_gives_the_same_text(text in "[a😀é中]{0,8}", junk: Vec<u8>, size in 1..5usize) {
            let bytes = [text.as_bytes(), &junk, text.as_bytes()].concat();
            let mut stream = TextStream::new([].into(), false);
            let sent: String = bytes.chunks(size).map(|piece| stream.push(piece, false)).collect();
            prop_assert_eq!(sent + &stream.push(&[], true), String::from_utf8_lossy(&bytes));
        }
    }
}
