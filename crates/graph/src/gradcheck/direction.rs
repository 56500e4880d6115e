//! The directions along which differences are taken, and their step sizes.

use std::ops::Range;

use super::harness::Harness;
use super::numeric::{draw_weights, typical_magnitude};

/// If one direction per element exceeds the budget, a tensor is split into at most this many chunks.
const MAX_CHUNK_COUNT: usize = 64;
/// The evaluations that are budgeted for one chunk.
const CHUNK_EVALUATION_COUNT: usize = 8;

/// A direction, specified independently of the point.
#[derive(Clone)]
pub(super) struct Direction {
    /// The elements of the point that it perturbs.
    pub range: Range<usize>,
    pub seed: u64,
    /// Whether all its components are 1, which preserves ties. Otherwise they are random.
    pub is_uniform: bool,
}

/// A direction, scaled to the magnitudes at one point.
pub(super) struct ScaledDirection {
    /// One component per element of the range. A single element has the component 1.
    pub components: Vec<f64>,
    /// The step sizes, which are a factor of 10 apart. Those most likely to decide the result are first.
    pub steps: Vec<f64>,
    /// Agreement at a larger step does not end the search, since it can average over a defect.
    pub max_conclusive_step: f64,
    /// At a smaller step, a derivative of 0 may only mean that the perturbation was rounded away.
    pub min_step_for_zero: f64,
}

impl Harness<'_> {
    /// Partitions each tensor into as many directions as the budget allows.
    pub fn list_directions(&self) -> Vec<Direction> {
        let evaluation_count = self.max_evaluation_count() / self.tensors.len().max(1);
        let split_tensor = |Range { start, end }: Range<usize>| {
            let len = end - start;
            let chunk_len = if len <= evaluation_count {
                1
            } else {
                len.div_ceil((evaluation_count / CHUNK_EVALUATION_COUNT).clamp(1, MAX_CHUNK_COUNT)).max(1)
            };
            (start..end).step_by(chunk_len).map(move |first| first..end.min(first + chunk_len))
        };
        let ranges = self.tensors.iter().flat_map(|tensor| split_tensor(tensor.range.clone()));
        ranges.map(|range| self.make_direction(range)).collect()
    }

    pub fn make_direction(&self, range: Range<usize>) -> Direction {
        Direction { seed: self.seed ^ (range.start as u64 + 1) << 24, range, is_uniform: false }
    }

    pub fn scale_direction(&self, direction: &Direction) -> ScaledDirection {
        let values = &self.point()[direction.range.clone()];
        let typical = typical_magnitude(&self.point()[self.find_tensor(direction.range.start).range.clone()]);
        // The magnitude that is assumed for an element at or near 0.
        let min_magnitude = typical.min(1.0);
        let scale = match *values {
            [value] if value.is_normal() => value.abs(),
            [_] => min_magnitude,
            _ => typical,
        };
        let compute_component = |(value, weight): (&f64, f64)| match value.is_finite() {
            false => 0.0,
            true if direction.is_uniform || values.len() == 1 => 1.0,
            true => weight * value.abs().max(min_magnitude) / scale,
        };
        let components = values.iter().zip(draw_weights(direction.seed)).map(compute_component).collect();

        // The function may vary on the scale of the element, on the scale of 1, or on that of the element's last
        // digits.
        let jitter = draw_weights(!direction.seed).next().map_or(1.0, f64::abs);
        let max_step = 0.5 * jitter * scale.max(1.0);
        let mut steps: Vec<f64> = std::iter::successors(Some(max_step), |step| Some(step / 10.0))
            .take_while(|&step| step > (2e-15 * scale).max(f64::MIN_POSITIVE))
            .filter(|&step| step > 1e-17 || step < scale)
            .collect();
        let (best_step, max_conclusive_step) = (5e-7 * scale.max(min_magnitude), 2e-3 * max_step);
        steps.sort_by(|a, b| (a / best_step).ln().abs().total_cmp(&(b / best_step).ln().abs()));
        // A derivative of 0, or one that is small beside the value, needs the largest conclusive step.
        if let Some(index) = steps.iter().position(|step| (0.1..1.0).contains(&(step / max_conclusive_step)))
        {
            steps[1..=index.max(1)].rotate_right(1);
        }
        ScaledDirection { components, steps, max_conclusive_step, min_step_for_zero: 2e-7 * max_step }
    }
}
