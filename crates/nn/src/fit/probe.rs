//! Measuring a trainer's step from outside the closure that takes it.

use lockgrad_graph::Gradients;
use serde::{Deserialize, Serialize};

use crate::Trainer;

/// The loss and the gradient norm of a step, which identify its data and its loss function. NaN stands for an error.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct StepSummary {
    loss: f64,
    gradient_norm: f64,
}

impl StepSummary {
    pub fn is_finite(self) -> bool {
        self.loss.is_finite() && self.gradient_norm.is_finite()
    }

    /// Whether `other` equals it up to the rounding of another thread count or instruction set.
    pub fn is_close_to(self, other: StepSummary) -> bool {
        (other.loss - self.loss).abs() <= 1e-5 * self.loss.abs()
            && (other.gradient_norm - self.gradient_norm).abs() <= 1e-3 * self.gradient_norm
    }
}

/// While a trainer has one, it summarizes its next step.
#[derive(Debug)]
pub(crate) struct Probe {
    /// Whether steps skip their update.
    pub is_dry_run: bool,
    summary: Option<StepSummary>,
}

impl Probe {
    /// `loss` is `None` if the passes failed.
    pub fn observe(&mut self, loss: Option<f64>, gradients: &Gradients) {
        self.summary.get_or_insert_with(|| StepSummary {
            loss: loss.unwrap_or(f64::NAN),
            gradient_norm: gradients.norm().unwrap_or(f64::NAN),
        });
    }
}

/// Removes the probe even after a panic, since a trainer that stayed in a dry run would never train.
struct ProbeGuard<'a>(&'a mut Trainer);

impl Drop for ProbeGuard<'_> {
    fn drop(&mut self) {
        self.0.probe = None;
    }
}

/// Calls `step`, and returns its result with the summary of the first step that `trainer` took in it.
pub(super) fn probe_step<R>(
    trainer: &mut Trainer,
    is_dry_run: bool,
    step: impl FnOnce(&mut Trainer) -> R,
) -> (R, Option<StepSummary>) {
    trainer.probe = Some(Probe { is_dry_run, summary: None });
    let guard = ProbeGuard(trainer);
    (step(guard.0), guard.0.probe.as_ref().and_then(|probe| probe.summary))
}
