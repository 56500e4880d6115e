//! What distinguishes two runs with the same plan, such as the folds of a cross-validation or the trials of a sweep.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use lockgrad_graph::Result;
use serde::{Deserialize, Serialize};

use super::probe::StepSummary;
use crate::{Checkpoint, Parameters, Trainer};

#[derive(Serialize, Deserialize)]
pub(super) struct Fingerprint {
    /// The optimizer's settings and the dropout seed, by name.
    settings: BTreeMap<String, String>,
    /// Compared only between runs with equal `epochs`, since a longer run may stretch it.
    schedule: String,
    epochs: usize,
    pub start: Start,
}

/// The state before the first step, and the result of that step.
#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    weights_hash: String,
    steps: u64,
    rate_factor: f64,
    pub first_step: Option<StepSummary>,
}

impl Fingerprint {
    #[track_caller]
    pub fn new(trainer: &Trainer, parameters: &Parameters, epochs: usize) -> Result<Self> {
        let (optimizer, weights_hash) = (&trainer.optimizer, Checkpoint::of(parameters)?.hash_weights());
        let mut settings = optimizer.describe_settings();
        settings.insert("mode".into(), format!("{:?}", trainer.settings().mode));
        let start = Start {
            weights_hash,
            steps: optimizer.steps(),
            rate_factor: optimizer.rate_factor,
            first_step: None,
        };
        Ok(Fingerprint { settings, schedule: format!("{:?}", optimizer.schedule), epochs, start })
    }

    /// Describes a difference between this run, which is saved in `file`, and the `current` one, if there is any.
    /// `run_first_step` is a dry run of the current run's first step.
    pub fn find_difference(
        &self,
        current: &Fingerprint,
        (file, parameters): (&Checkpoint, &Parameters),
        run_first_step: impl FnMut() -> Option<StepSummary>,
    ) -> Option<String> {
        for name in self.settings.keys().chain(current.settings.keys()) {
            let [saved, current] =
                [self, current].map(|run| run.settings.get(name).map_or("none", String::as_str));
            if saved != current {
                return Some(describe_difference(name, saved, current));
            }
        }
        if self.epochs == current.epochs && self.schedule != current.schedule {
            return Some(describe_difference("schedule", &self.schedule, &current.schedule));
        }
        let (saved, current) = (&self.start, &current.start);
        if (saved.steps, &saved.weights_hash) != (current.steps, &current.weights_hash) {
            // A model that was trained in this process, or loaded from the file, has left its initial state.
            let is_continued =
                parameters.is_fitted.load(Ordering::Relaxed) || file.has_weights(&current.weights_hash);
            let difference =
                "its run had other initial weights, as from another seed, or a trainer at another step";
            return (!is_continued).then(|| difference.into());
        }
        if saved.rate_factor != current.rate_factor {
            return Some(describe_difference("rate_factor", saved.rate_factor, current.rate_factor));
        }
        compare_first_step(saved.first_step?, run_first_step)
    }
}

fn compare_first_step(
    saved: StepSummary,
    mut run_first_step: impl FnMut() -> Option<StepSummary>,
) -> Option<String> {
    let current = run_first_step().filter(|&current| !saved.is_close_to(current))?;
    // A step whose result changes from call to call, as with random augmentation, says nothing about the data.
    let is_random = current.is_finite() && !current.is_close_to(run_first_step()?);
    let difference = describe_difference("first step", format!("{saved:?}"), format!("{current:?}"));
    (!is_random).then(|| format!("{difference}, so it has other examples or another loss"))
}

fn describe_difference<T: std::fmt::Display>(name: &str, saved: T, current: T) -> String {
    format!("its run had {name} = {saved}, and this one has {current}")
}
