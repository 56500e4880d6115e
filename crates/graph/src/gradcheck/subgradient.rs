//! Tells a valid subgradient of a node from a wrong gradient, by gradient sampling.
//!
//! At a tie, differences can contradict a correct backward pass. The median of three equal numbers does not change when
//! one of them does, yet one of them must receive the gradient. A valid choice lies within the range of the gradients
//! at points arbitrarily close by.

use super::direction::Direction;
use super::harness::Harness;
use super::linearization::Linearization;
use super::numeric::{draw_weights, weighted_sum};
use super::probe::Probe;
use crate::Result;

/// The gradient is taken to be continuous if this many samples show no jump.
const MIN_SAMPLE_COUNT: usize = 16;
const MAX_SAMPLE_COUNT: usize = 1024;
const MIN_RELATIVE_RADIUS: f64 = 1e-11;

impl Harness<'_> {
    /// Whether the gradient is discontinuous at the point, and its samples enclose the analytic derivative of `probe`.
    pub fn is_subgradient(&mut self, base: &Linearization, probe: &Probe) -> Result<bool> {
        let (analytic, residual) = (probe.difference.analytic, probe.difference.residual().abs());
        let (components, start) =
            (self.scale_direction(&probe.direction).components, probe.direction.range.start);
        let upstream = &base.groups[probe.group_index].upstream;
        let sample_count = self.max_evaluation_count().clamp(MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT);
        let (mut min, mut max, mut has_jump) = (f64::INFINITY, f64::NEG_INFINITY, false);
        for index in 0..sample_count {
            let mut sample_deviation = |radius: f64| {
                let point = self.make_sample_point(&probe.direction, index, radius);
                let gradient = self.try_with_point(0, point, |harness| harness.compute_gradient(upstream))?;
                Result::<f64>::Ok(
                    gradient.map_or(f64::NAN, |gradient| {
                        weighted_sum(&components, &gradient[start..]) - analytic
                    }),
                )
            };
            let deviation = sample_deviation(probe.difference.step)?;
            // The deviation of a continuous gradient is proportional to the radius.
            if !has_jump && deviation.abs() > 0.1 * residual {
                has_jump = (sample_deviation(10.0 * probe.difference.step)? - deviation).abs()
                    < 2.0 * deviation.abs();
            }
            (min, max) = (min.min(deviation), max.max(deviation));
            if has_jump && min <= 0.01 * residual && max >= -0.01 * residual {
                return Ok(true);
            } else if !has_jump && index >= MIN_SAMPLE_COUNT {
                break;
            }
        }
        Ok(false)
    }

    /// The first four samples order tied elements by their indices, as most tie-breaking rules do. The rest are random.
    fn make_sample_point(&self, direction: &Direction, sample_index: usize, radius: f64) -> Vec<f64> {
        let weights = draw_weights(self.seed ^ (sample_index as u64 + 1) << 44);
        let perturb = |(index, (value, weight)): (usize, (&f64, f64))| {
            let ramp = (index + 1) as f64 / self.point().len() as f64;
            // The offsets are distinct and span many ulps, so that every tie is broken.
            let random = ((64.0 * weight).round() + ramp) / 64.0;
            let offset = [ramp, -ramp, 1.5 - ramp, ramp - 1.5].get(sample_index).copied().unwrap_or(random);
            let radius = radius.max(MIN_RELATIVE_RADIUS * value.abs().min(f64::MAX));
            // A tiny element under test stays tiny, or the sample would leave a narrow interval where it is wrong.
            let is_limited = *value != 0.0 && direction.range.contains(&index);
            value + offset * if is_limited { radius.min(0.5 * value.abs()) } else { radius }
        };
        self.point().iter().zip(weights).enumerate().map(perturb).collect()
    }
}
