//! The step on a GPU: both networks run at once, and tokens are chosen where the logits are.

use anyhow::{Result, anyhow};
use candle_core::Tensor;

use super::Models;
use super::readouts::{Readouts, nth};
use super::request::Network;
use super::step::{Drawn, Step};
use crate::kernels::cuda::{self, Pick};

impl Step<'_> {
    /// A thread each, since launching a network's kernels takes much of the time that they then run.
    pub(super) fn forward_together<'m>(&self, models: &'m mut Models) -> Result<Readouts<'m>> {
        let [original, checkpoint] = [Network::Original, Network::Checkpoint].map(|network| self.chunks(network));
        std::thread::scope(|scope| {
            let weak = models.checkpoint.as_mut().zip(checkpoint.as_ref());
            let weak = weak.map(|(model, chunks)| scope.spawn(|| model.forward(chunks)));
            let original = original.map(|chunks| models.original.forward(&chunks)).transpose();
            let weak = weak.map(|thread| thread.join().map_err(|_| anyhow!("the weak model's pass panicked"))?);
            Ok(Readouts([original?, weak.transpose()?]))
        })
    }

    /// Chooses for each request that wants no evidence, and changes none of them until [`Self::accept`].
    pub(super) fn pick(&mut self, readouts: &Readouts) -> Result<Vec<(usize, Pick)>> {
        let (mut picking, mut rules, mut spots) = (Vec::new(), Vec::new(), Vec::new());
        for (index, entry) in self.drawing(false) {
            let vocabulary = self.vocabulary;
            match self.generation(index).chooser.rule(entry.contrast, vocabulary) {
                Err(error) => self.outcomes[index].drawn.push(Err(error)),
                Ok(rule) => {
                    picking.push(index);
                    rules.push(rule);
                    spots.push((nth(entry.original, entry.scoring), entry.weak.map(|weak| nth(weak, entry.scoring))));
                }
            }
        }
        // Kept until the picks are back, because another stream reads them.
        let mut heads: Vec<Tensor> = Vec::new();
        let rows = readouts.pairs(spots.into_iter(), |readout, places| {
            heads.push(readout.resident_logits(places)?);
            let logits = cuda::bring(&heads[heads.len() - 1], heads[0].device())?;
            (0..places.len()).map(|row| Ok(logits.get(row)?)).collect()
        })?;
        let requests: Vec<_> =
            rules.into_iter().zip(rows).map(|(rule, (original, weak))| (rule, original, weak)).collect();
        Ok(picking.into_iter().zip(cuda::choose(&requests, self.vocabulary)?).collect())
    }

    pub(super) fn accept(&mut self, picks: Vec<(usize, Pick)>) {
        for (index, pick) in picks {
            let plausible = self.entries[index].contrast.map(|_| pick.plausible as usize);
            let generation = self.generation(index);
            let generated = generation.chooser.accept(pick).map(|choice| generation.conclude(choice, None));
            self.outcomes[index].drawn.push(generated.map(|generated| Drawn {
                generated,
                plausible,
                skipped_weak: false,
            }));
        }
    }
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::config::Quant;
    use crate::decode::contrast::{Contrast, gather};
    use crate::decode::{Adjustments, Chooser, Sampling};
    use crate::kernels::noise;
    use crate::model::Placement;

    proptest! {
        #![proptest_config(crate::seeded_cases(48))]

        #[test]
        fn gpu_picks_equal_the_cpu_rule(
            (vocabulary, seed) in (select(vec![5usize, 64, 150, 1100]), 0..1000u64),
            contrast in prop::option::weighted(0.8, (select(vec![0.0, 0.01, 0.3, 1.0]), select(vec![1.0, 2.0]), any::<bool>())),
            (temperature, top_k) in (select(vec![0.0, 0.7, 1.0, 3.0]), select(vec![None, None, Some(1), Some(7), Some(9999)])),
            (top_p, min_p) in (select(vec![1.0, 1.0, 0.9, 0.3]), select(vec![0.0, 0.0, 0.2])),
            (adjusts, repetition_penalty) in (any::<bool>(), select(vec![None, Some(1.5)])),
        ) {
            let device = Placement::for_tests(Quant::None).device;
            let contrast = contrast.map(|(alpha, beta, reversed)| Contrast { alpha, beta, reversed });
            let adjustments = match adjusts {
                true => Adjustments { logit_bias: vec![(1, 2.0), (3, -100.0)], presence_penalty: 0.5, frequency_penalty: 0.25, repetition_penalty },
                false => Adjustments::default(),
            };
            let sampling = Sampling { temperature, top_k, top_p, min_p };
            let [mut on_cpu, mut on_gpu] = [0; 2].map(|_| Chooser::new(sampling, adjustments.clone(), None, (seed, 0), &[0, 4]));
            for step in 0..3 {
                // Coarse values, so that there are ties to break.
                let [original, weak] = [0, 1].map(|model| {
                    noise(vocabulary, seed + 7 * step + model).iter().map(|x| (x * 40.0).round() / 8.0).collect::<Vec<_>>()
                });
                let rule = on_gpu.rule(contrast, vocabulary).unwrap();
                let plausible = on_cpu.plausible(&original, rule.alpha).unwrap();
                let (size, weak_logits) = (plausible.tokens().len(), gather(&weak, plausible.tokens()));
                let expected = on_cpu.choose(plausible, contrast.zip(Some(&weak_logits[..]))).unwrap().0;
                let [original, weak] = [original, weak].map(|row| Tensor::new(row, &device).unwrap());
                let pick = cuda::choose(&[(rule, original, contrast.map(|_| weak))], vocabulary).unwrap()[0];
                let choice = on_gpu.accept(pick).unwrap();
                prop_assert_eq!((choice.token, choice.changed, pick.plausible as usize), (expected.token, expected.changed, size));
            }
        }
    }
}
