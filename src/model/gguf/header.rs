//! A GGUF file's header. candle's reader allocates whatever lengths a damaged one claims, which aborts the process.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::GgmlDType;
use serde_json::{Map, Value};

const CUT_OFF: &str = "it is cut off or damaged; get it again";

pub struct Header {
    pub fields: Map<String, Value>,
    pub tensors: HashMap<String, Placed>,
}

pub struct Placed {
    pub dtype: GgmlDType,
    /// Outermost first, as in PyTorch.
    pub shape: Vec<usize>,
    pub bytes: std::ops::Range<usize>,
}

impl Header {
    pub fn parse(file: &[u8]) -> Result<Self> {
        let mut unread = Unread(file);
        ensure!(unread.array()? == *b"GGUF", "it is not a GGUF file");
        let version = unread.word()?;
        ensure!(matches!(version, 2 | 3), "GGUF version {version} is not implemented; 2 and 3 are");
        let (tensor_count, field_count) = (unread.length()?, unread.length()?);
        let field = |_| {
            let (name, kind) = (unread.text()?, unread.word()?);
            Ok((name, unread.value(kind)?))
        };
        let fields: Map<_, _> = (0..field_count).map(field).collect::<Result<_>>()?;
        let mut tensors: HashMap<_, _> = (0..tensor_count).map(|_| unread.tensor()).collect::<Result<_>>()?;
        let alignment = fields.get("general.alignment").and_then(Value::as_u64).unwrap_or(32);
        let data = (file.len() - unread.0.len()).checked_next_multiple_of(alignment as usize).context(CUT_OFF)?;
        for Placed { bytes, .. } in tensors.values_mut() {
            ensure!(bytes.end.saturating_add(data) <= file.len(), CUT_OFF);
            *bytes = data + bytes.start..data + bytes.end;
        }
        Ok(Self { fields, tensors })
    }
}

struct Unread<'a>(&'a [u8]);

impl Unread<'_> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.0.split_off(..N).context(CUT_OFF)?.try_into()?)
    }

    fn word(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn length(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.array()?).try_into()?)
    }

    fn text(&mut self) -> Result<String> {
        let length = self.length()?;
        Ok(String::from_utf8_lossy(self.0.split_off(..length).context(CUT_OFF)?).into())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        const LIST: u32 = 9;
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.word()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            7 => (self.array()? != [0]).into(),
            8 => self.text()?.into(),
            LIST => {
                // The longest real lists, of merges, have under a million items.
                const LONGEST: usize = 1 << 22;
                let (kind, length) = (self.word()?, self.length()?);
                ensure!(kind != LIST && length <= LONGEST, CUT_OFF);
                (0..length).map(|_| self.value(kind)).collect::<Result<_>>()?
            }
            10 => self.length()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            _ => bail!(CUT_OFF),
        })
    }

    /// Its bytes are counted from the start of the data.
    fn tensor(&mut self) -> Result<(String, Placed)> {
        use GgmlDType::*;
        let (name, dimensions) = (self.text()?, self.word()?);
        ensure!((1..=4).contains(&dimensions), CUT_OFF);
        let mut shape = (0..dimensions).map(|_| self.length()).collect::<Result<Vec<_>>>()?;
        let (code, start) = (self.word()?, self.length()?);
        let known = [
            (0, F32),
            (1, F16),
            (2, Q4_0),
            (3, Q4_1),
            (6, Q5_0),
            (7, Q5_1),
            (8, Q8_0),
            (12, Q4K),
            (13, Q5K),
            (14, Q6K),
            (30, BF16),
        ];
        let (_, dtype) = known.into_iter().find(|(own, _)| *own == code).with_context(|| {
            format!("{name:?} has the GGML type {code}, which is not implemented; take Q4_K_M or larger")
        })?;
        ensure!(shape[0].is_multiple_of(dtype.block_size()), CUT_OFF);
        shape.reverse();
        let values = shape.iter().fold(1, |values: usize, &size| values.saturating_mul(size));
        let length = (values / dtype.block_size()).saturating_mul(dtype.type_size());
        Ok((name, Placed { dtype, shape, bytes: start..start.saturating_add(length) }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Header;

    proptest! {
        #![proptest_config(crate::seeded_cases(200))]

        #[test]
        fn a_damaged_header_is_refused_or_stays_inside_the_file(place in 0.0..1.0, byte in 128..=255u8) {
            let mut file = std::fs::read(crate::fixture("gguf/wide-mixed.gguf")).unwrap();
            let data = Header::parse(&file).unwrap().tensors.values().map(|it| it.bytes.start).min().unwrap();
            file[(place * data as f64) as usize] = byte;
            let tensors = Header::parse(&file).map(|header| header.tensors).unwrap_or_default();
            prop_assert!(tensors.values().all(|tensor| file.get(tensor.bytes.clone()).is_some()));
            prop_assert!(Header::parse(&file[..(place * data as f64) as usize]).is_err());
        }
    }
}
