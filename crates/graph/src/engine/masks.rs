//! The engine's part of the [`MaskStream`](crate::storage::MaskStream).

use crate::Mode;
use crate::engine::Engine;
use crate::storage::StreamPosition;

impl Engine {
    /// Returns the seed and the step, if this tape has drawn masks and the graph counts its own steps.
    fn get_implicit_step(&self) -> Option<(u64, u64)> {
        match self.settings.mode {
            Mode::Train { seed } if !self.mask_stream.is_explicit => Some((seed, self.rng.get_used_step()?)),
            _ => None,
        }
    }

    /// Fixes the generation before a forward pass, when the tape's parameters are known.
    pub fn resolve_mask_stream(&mut self) {
        if let (None, Some((seed, _))) = (self.mask_stream.generation, self.get_implicit_step()) {
            let bound_slots =
                (0..self.storage.snapshots.len()).filter(|&slot| self.storage.snapshots[slot].is_some());
            let positions =
                bound_slots.filter_map(|slot| *self.storage.gradients.parameter(slot)?.lock_last_masks());
            let generations = positions.filter(|last| last.seed == seed).map(|last| last.generation + 1);
            self.mask_stream.generation = Some(generations.max().unwrap_or(0));
        }
    }

    /// Stores the position of this tape's masks with its gradients.
    pub fn record_mask_position(&mut self) {
        if let (Some(generation), Some((seed, step))) =
            (self.mask_stream.generation, self.get_implicit_step())
        {
            self.storage.gradients.mask_position = Some(StreamPosition { seed, generation, step });
        }
    }
}
