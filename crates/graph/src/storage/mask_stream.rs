//! Keeps a training loop that creates a new graph in each step from drawing the same dropout masks in each.
//!
//! Without `begin_example` or `begin_batch`, a graph counts its own steps from 0. An optimizer stores in each parameter
//! the stream position of the masks in its last update, and a new graph with the same seed starts the next *generation*
//! of that stream. This depends only on the sequence of updates, so runs stay reproducible.

use crate::record::split_mix;
use crate::{Error, Fault, Gradients, Result};

/// Identifies the masks of one tape.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamPosition {
    pub seed: u64,
    pub generation: u64,
    pub step: u64,
}

/// Which generation of its seed's stream a graph uses.
#[derive(Clone, Copy, Default)]
pub(crate) struct MaskStream {
    /// Fixed when the graph computes its first mask.
    pub generation: Option<u64>,
    /// Whether the caller numbers the steps.
    pub is_explicit: bool,
}

impl MaskStream {
    /// Mixes the generation into the `key` of a mask. Generation 0 leaves it unchanged.
    pub fn mix_key(self, key: u64) -> u64 {
        key ^ split_mix(self.generation.unwrap_or(0)) ^ split_mix(0)
    }
}

impl Gradients {
    /// Returns an error if a parameter's last update used the same dropout masks as these gradients.
    #[doc(hidden)]
    #[track_caller]
    pub fn check_masks(&self) -> Result<()> {
        let Some(position) = self.mask_position else { return Ok(()) };
        let Some(parameter) =
            self.parameters().find(|parameter| *parameter.lock_last_masks() == Some(position))
        else {
            return Ok(());
        };
        let message = format!(
            "this step has the same dropout masks as the last update of {parameter:?}, because two graphs have the \
             seed {}; reuse one graph, or call g.begin_batch(optimizer.steps()) before recording",
            position.seed
        );
        Err(Error::new("step", Fault::Argument(message)))
    }

    /// Stores in each parameter that it is updated with the dropout masks of these gradients.
    #[doc(hidden)]
    pub fn commit_masks(&self) {
        if self.mask_position.is_some() {
            self.parameters().for_each(|parameter| *parameter.lock_last_masks() = self.mask_position);
        }
    }
}
