//! Loads linear layers.

use anyhow::Result;

use super::ops::Packed;
use super::weights::{self, Weights};
use crate::config::Quant;

/// Fuses `modules` that read the same input, given as names and output widths, into one product. A module has a bias
/// if the checkpoint holds one.
pub fn load(weights: &Weights, modules: &[(String, usize)], inputs: usize, quant: Quant) -> Result<Packed> {
    let stored = modules.iter().map(|(name, outputs)| weights.get(&format!("{name}.weight"), &[*outputs, inputs]));
    let matrix = weights::pack(&stored.collect::<Result<Vec<_>>>()?, quant)?;
    let bias = |(name, outputs): &(String, usize)| match format!("{name}.bias") {
        name if weights.contains(&name) => Ok(weights.get(&name, &[*outputs])?.to_vec()),
        _ => Ok(vec![0.0; *outputs]),
    };
    Ok(Packed::new(matrix.with_bias(&modules.iter().map(bias).collect::<Result<Vec<_>>>()?.concat())))
}
