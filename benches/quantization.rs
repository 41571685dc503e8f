//! How far q8 and q4 move a model's next-token distributions from those of its stored weights.
//!
//!     cargo bench --bench quantization -- TEXT_FILE [MODEL]

use anyhow::{Context, Result};
use icd::cache::BLOCK_TOKENS;
use icd::config::{DEFAULT_MODEL, Quant};
use icd::kernels::vector::log_sum_exp;
use icd::model::config::DecoderConfig;
use icd::model::decoder::Decoder;
use icd::model::{Chunk, LanguageModel, PagedModel, Place, Placement, View, hub, weights::Weights};
use icd::text::tokenizer::Tokenizer;

const WINDOW: usize = 512;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let text = icd::files::read_text(arguments.next().context("name a text file")?.as_ref())?;
    let folder = hub::model_folder(&arguments.next().unwrap_or(DEFAULT_MODEL.into()))?;
    let tokens = Tokenizer::load(&folder)?.encode_text(&text)?.0;
    let blocks: Vec<u32> = (0..(WINDOW / BLOCK_TOKENS) as u32).collect();
    let load = |quant| {
        let decoder =
            Decoder::load(&Weights::of_model(&folder)?, DecoderConfig::load(&folder)?, Placement::cpu(quant), None)?;
        PagedModel::new(decoder, None, blocks.len())
    };
    let mut models = [load(Quant::None)?, load(Quant::Q8)?, load(Quant::Q4)?];
    let mut divergences = [("q8", Vec::new()), ("q4", Vec::new())];
    for tokens in tokens.chunks(WINDOW) {
        let chunk = [Chunk { tokens, start: 0, blocks: &blocks, view: View::Base, outputs: tokens.len() }];
        let places: Vec<_> = (0..tokens.len()).map(|output| Place { chunk: 0, output, adapted: false }).collect();
        let [exact, rounded @ ..] = models.each_mut().map(|model| model.forward(&chunk)?.logits(&places));
        let exact = exact?;
        for (rounded, (_, divergences)) in rounded.into_iter().zip(&mut divergences) {
            divergences.extend(exact.iter().zip(rounded?).map(|(exact, rounded)| divergence(exact, &rounded)));
        }
    }
    for (name, divergences) in divergences {
        let count = divergences.len() as f64;
        let mean = divergences.iter().sum::<f64>() / count;
        let error = divergences.iter().map(|divergence| (divergence - mean).powi(2)).sum::<f64>().sqrt() / count;
        println!("{name}: mean KL {mean:.5} ± {:.5} nats (95%) over {count} tokens", 1.96 * error);
    }
    Ok(())
}

fn divergence(exact: &[f32], rounded: &[f32]) -> f64 {
    let (exact_sum, rounded_sum) = (log_sum_exp(exact), log_sum_exp(rounded));
    let terms = exact.iter().zip(rounded).map(|(p, q)| (p - exact_sum).exp() * ((p - exact_sum) - (q - rounded_sum)));
    terms.map(f64::from).sum()
}
