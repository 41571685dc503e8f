//! Chooses tokens where the logits are, so that a step copies back a few words a request.

use bytemuck::{Pod, Zeroable};
use candle_core::{DType, Result, Tensor};

use super::{Grid, driver, launch};

/// How one request turns logits into a token.
pub struct Rule {
    /// For each token, if the request adjusts any.
    pub added: Option<Vec<f32>>,
    /// Distinct tokens, and the factor that shrinks their logits.
    pub repeated: Option<(Vec<u32>, f32)>,
    pub alpha: f32,
    /// Of the original's logit and the weak model's, in a score.
    pub weights: [f32; 2],
    /// Zero is greedy.
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
    pub min_p: f32,
    pub uniform: f64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PackedRule {
    /// Of the two rows of logits, the adjustments and the repeated tokens.
    addresses: [u64; 4],
    uniform: f64,
    counts: [u32; 2],
    settings: [f32; 8],
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pick {
    pub token: u32,
    /// What the original alone would pick.
    pub favourite: u32,
    /// The token with the highest score.
    pub best: u32,
    pub plausible: u32,
    pub is_finite: u32,
}

/// Follows each rule on its row of the original's f32 logits and, if it has one, of the weak model's.
pub fn choose(requests: &[(Rule, Tensor, Option<Tensor>)], vocabulary: usize) -> Result<Vec<Pick>> {
    let Some(device) = requests.first().map(|(_, original, _)| original.device()) else { return Ok(Vec::new()) };
    let (mut rules, mut uploads) = (Vec::new(), Vec::new());
    for (rule, original, weak) in requests {
        let (repeated, penalty) = rule.repeated.as_ref().map_or((&[][..], 1.0), |(seen, by)| (seen, *by));
        let added = rule.added.as_deref().map(|added| Tensor::new(added, device)).transpose()?;
        let seen = (!repeated.is_empty()).then(|| Tensor::new(repeated, device)).transpose()?;
        let mut addresses = [0; 4];
        for (address, tensor) in
            addresses.iter_mut().zip([Some(original), weak.as_ref(), added.as_ref(), seen.as_ref()])
        {
            *address = tensor.map_or(Ok(0), driver::address)?;
        }
        let Rule { alpha, weights, temperature, top_k, top_p, min_p, uniform, .. } = *rule;
        let counts = [repeated.len(), top_k.unwrap_or(0).min(vocabulary)].map(|count| count as u32);
        let settings = [penalty, alpha.ln(), weights[0], weights[1], temperature, top_p, min_p, 0.0];
        rules.push(PackedRule { addresses, uniform, counts, settings });
        uploads.push([added, seen]);
    }
    let rules = Tensor::new(bytemuck::cast_slice::<_, u32>(&rules), device)?;
    // SAFETY: the kernel writes every pick, and reads only the scratch that it has written.
    let words = |each: usize| unsafe { Tensor::empty(requests.len() * each, DType::U32, device) };
    let (picks, scratch) = (words(size_of::<Pick>() / size_of::<u32>())?, words(2 * vocabulary)?);
    launch(
        "choose",
        &picks,
        Grid::by_row(requests.len(), vocabulary),
        &[(&rules).into(), (&scratch).into(), vocabulary.into()],
    )?;
    Ok(bytemuck::cast_slice(&picks.to_vec1::<u32>()?).to_vec())
}
