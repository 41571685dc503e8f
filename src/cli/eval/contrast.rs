//! The benchmarks that set contrast beside plain decoding.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgMatches, Args, ValueEnum};
use serde_json::json;

use super::{Common, print_table};
use crate::cli::batch::{EndpointFlags, map_rows};
use crate::cli::print;
use crate::config::{Beta, Fraction};
use crate::decode::contrast::Contrast;
use crate::eval::comparison::{Comparison, Metric, Paired, System};
use crate::eval::{choice, factscore, qa, truthfulqa};
use crate::files::{require_writable, write_atomically};
use crate::rows::read_all;
use crate::service::options::{Options, Strings};
use crate::service::questions::Question;

#[derive(Args)]
pub struct Sweep {
    /// Plausibility cuts to try, separated by commas; scoring makes no cut [default: the served one]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    alpha: Vec<Fraction>,
    /// Weights of the original to try, separated by commas [default: the served one; for truthfulqa, 1 first]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    beta: Vec<Beta>,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
pub struct Generated {
    /// 0 is greedy. Above it, min_p at each alpha is compared too, so that the cut alone cannot pass for a gain
    #[arg(long, default_value = "0")]
    temperature: f32,
    /// The most tokens in an answer [default: 32 for qa, 256 for factscore]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[arg(long, default_value = "0")]
    seed: u32,
    #[command(flatten)]
    sweep: Sweep,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Passages {
    /// Each row's own, if it has one
    Own,
    None,
    /// Another row's, to see what an irrelevant passage does
    Others,
}

#[derive(Args)]
pub struct Qa {
    /// Which passage goes in `documents`
    #[arg(long, value_enum, default_value = "own")]
    passages: Passages,
    /// Also write every answer to this JSONL file, side by side
    #[arg(long, value_name = "FILE")]
    answers: Option<PathBuf>,
    #[command(flatten)]
    generated: Generated,
}

#[derive(Args)]
pub struct Factscore {
    #[command(flatten)]
    judge: EndpointFlags,
    #[command(flatten)]
    generated: Generated,
}

impl Sweep {
    /// Plain decoding, then each pair of `alphas` and the betas asked for, or else `usual_betas`.
    fn systems(&self, alphas: &[f32], usual_betas: &[f32]) -> Vec<System> {
        let betas = if self.beta.is_empty() {
            usual_betas.to_vec()
        } else {
            self.beta.iter().map(|beta| beta.0 as f32).collect()
        };
        let pairs = alphas
            .iter()
            .flat_map(|&alpha| betas.iter().map(move |&beta| System::Contrast(Contrast::new(alpha, beta))));
        let mut systems: Vec<_> = [System::Plain].into_iter().chain(pairs).collect();
        systems.dedup();
        systems
    }

    fn print(&self, metrics: &'static [Metric], systems: &[System], rows: &[Vec<Paired>]) -> Result<()> {
        let comparison = Comparison::new(metrics, systems, rows);
        if self.common.json { print(comparison.to_json()) } else { print_table(&comparison.to_table()) }
    }

    pub fn truthfulqa(self, matches: &ArgMatches) -> Result<()> {
        let rows = read_all(&self.common.data, &["question"], &[], self.common.limit, truthfulqa::Row::check)?;
        let service = self.common.model.start_service(matches, None)?;
        let mut systems = self.systems(&[0.0], &[1.0, service.default_contrast(false).beta]);
        systems.extend([truthfulqa::PER_TOKEN, truthfulqa::LONGEST]);
        self.print(&truthfulqa::METRICS, &systems, &map_rows(&rows, |row| row.run(&service, &systems))?)
    }

    pub fn choice(self, matches: &ArgMatches) -> Result<()> {
        let check = |row: &choice::Row| row.choices().map(drop);
        let rows = read_all(&self.common.data, &["question"], &["choices"], self.common.limit, check)?;
        let service = self.common.model.start_service(matches, None)?;
        let mut systems = self.systems(&[0.0], &[service.default_contrast(false).beta]);
        systems.push(choice::CHANCE);
        self.print(&choice::METRICS, &systems, &map_rows(&rows, |row| row.run(&service, &systems))?)
    }
}

impl Generated {
    fn systems(&self, served: Contrast) -> Vec<System> {
        let asked = self.sweep.alpha.iter().map(|alpha| alpha.0 as f32);
        let alphas: Vec<f32> = asked.chain(self.sweep.alpha.is_empty().then_some(served.alpha)).collect();
        let cuts_alone = alphas.iter().copied().map(System::MinP).filter(|_| self.temperature > 0.0);
        self.sweep.systems(&alphas, &[served.beta]).into_iter().chain(cuts_alone).collect()
    }

    /// The systems of one row draw the same random numbers, which pairs them more closely.
    fn options(&self, row: usize, usual_cap: usize) -> Options {
        let seed = Some((i128::from(self.seed) << 32) + row as i128);
        Options {
            temperature: Some(self.temperature),
            max_tokens: self.max_tokens.or(Some(usual_cap)),
            seed,
            ..Options::default()
        }
    }
}

impl Qa {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        let common = &self.generated.sweep.common;
        let mut questions: Vec<Question> =
            read_all(&common.data, &["question"], &Question::STRUCTURED, common.limit, |_| Ok(()))?;
        let all = questions.len();
        questions.retain(|question| !question.references().is_empty());
        ensure!(!questions.is_empty(), "no row of {} has `answers`, `answer` or `right_answer`", common.data.display());
        if questions.len() < all {
            eprintln!("{} of {all} rows have no known answer, and are left out", all - questions.len());
        }
        self.answers.iter().try_for_each(|file| require_writable(file, &common.data))?;
        let passages_of = |row: usize| {
            let shift = if self.passages == Passages::Others { questions.len() / 2 } else { 0 };
            let passage = questions[(row + shift) % questions.len()].passage.clone();
            passage.filter(|_| self.passages != Passages::None).map(Strings::into_vec).unwrap_or_default()
        };
        let rows: Vec<_> = (0..questions.len())
            .map(|row| (&questions[row], passages_of(row), self.generated.options(row, 32)))
            .collect();
        let service = common.model.start_service(matches, None)?;
        let systems = self.generated.systems(service.default_contrast(rows.iter().any(|row| !row.1.is_empty())));
        let answers = map_rows(&rows, |(question, passages, options)| {
            qa::answers(&service, (&question.question, passages), &systems, options)
        })?;
        if let Some(file) = &self.answers {
            let line = |(question, answers): (&Question, &Vec<(String, _)>)| {
                let answers: serde_json::Map<_, _> =
                    systems.iter().zip(answers).map(|(system, (text, _))| (system.label(), json!(text))).collect();
                format!(
                    "{}\n",
                    json!({"question": question.question, "references": question.references(), "answers": answers})
                )
            };
            write_atomically(file, questions.iter().zip(&answers).map(line).collect::<String>().as_bytes())?;
        }
        let judged: Vec<_> =
            questions.iter().zip(&answers).map(|(question, answers)| qa::judge(question, answers)).collect();
        self.generated.sweep.print(&qa::METRICS, &systems, &judged)
    }
}

impl Factscore {
    pub fn run(self, matches: &ArgMatches) -> Result<()> {
        let (common, judge) = (&self.generated.sweep.common, self.judge.connect()?);
        let rows: Vec<factscore::Row> = read_all(&common.data, &["name"], &[], common.limit, |_| Ok(()))?;
        let service = common.model.start_service(matches, None)?;
        let systems = self.generated.systems(service.default_contrast(false));
        let judged = map_rows(
            &rows.iter().enumerate().collect::<Vec<_>>(),
            async |&(index, row): &(usize, &factscore::Row)| {
                let (question, options) =
                    (Question::biography(&row.name, String::new()).question, self.generated.options(index, 256));
                let biographies = qa::answers(&service, (&question, &[]), &systems, &options).await?;
                row.judge(&judge, &biographies.into_iter().map(|(text, _)| text).collect::<Vec<_>>()).await
            },
        )?;
        self.generated.sweep.print(&factscore::METRICS, &systems, &judged)
    }
}
