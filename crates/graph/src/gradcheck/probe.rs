//! The numerical side of the comparison: finite differences along one direction.

use super::convergence::{Difference, Verdict, classify_differences};
use super::direction::Direction;
use super::harness::Harness;
use super::linearization::{Linearization, OutputGroup};
use super::numeric::weighted_sum;
use crate::{Check, Mismatch, Result};

/// The rounding error that is allowed for each output, relative to its magnitude.
const OUTPUT_ROUNDING: f64 = 8.0 * f64::EPSILON;

/// The result for one direction, from the output group with the worst verdict.
#[derive(Clone)]
pub(super) struct Probe {
    pub direction: Direction,
    pub verdict: Verdict,
    pub group_index: usize,
    pub difference: Difference,
}

/// The function's values on both sides of the point. A side on which it panics is empty.
struct Stencil {
    step: f64,
    /// The displacement of each element after rounding, divided by `step`.
    components: Vec<f64>,
    below: Vec<f64>,
    above: Vec<f64>,
}

impl Probe {
    pub fn is_mismatch(&self) -> bool {
        self.verdict >= Verdict::OutsideKink
    }
}

impl Harness<'_> {
    /// Compares each output group of `base` with differences along `direction`, at as many step sizes as that takes.
    pub fn probe(&mut self, base: &Linearization, direction: Direction) -> Result<Probe> {
        let (scaled, start) = (self.scale_direction(&direction), direction.range.start);
        let mut sequences = vec![Vec::new(); base.groups.len()];
        let mut accepted = vec![None; base.groups.len()];
        for &step in &scaled.steps {
            let stencil = self.evaluate_stencil(start, &scaled.components, step)?;
            for (index, group) in base.groups.iter().enumerate() {
                if accepted[index].is_none()
                    && let Some(difference) = stencil.compute_difference(&base.value, group, start)
                {
                    sequences[index].push(difference);
                    if step <= scaled.max_conclusive_step
                        && (difference.confirms_nonzero()
                            || (step >= scaled.min_step_for_zero && difference.confirms_zero()))
                    {
                        accepted[index] = Some((Verdict::Agree, difference));
                    }
                }
            }
            if accepted.iter().all(Option::is_some) {
                break;
            }
        }
        let classify_group = |group_index: usize| {
            let (group, sequence) = (&base.groups[group_index], &mut sequences[group_index]);
            sequence.sort_by(|a, b| a.step.total_cmp(&b.step));
            if sequence.is_empty() {
                let analytic = weighted_sum(&scaled.components, &group.gradient[start..]);
                sequence.push(Difference {
                    step: 1.0,
                    analytic,
                    central: f64::NAN,
                    spread: 0.0,
                    rounding_error: 0.0,
                });
            }
            let (verdict, difference) =
                accepted[group_index].unwrap_or_else(|| classify_differences(sequence, group.noise_floor));
            Probe { direction: direction.clone(), verdict, group_index, difference }
        };
        // Of equal verdicts, that of the first group is reported.
        let worst = (0..base.groups.len()).rev().map(classify_group).max_by_key(|probe| probe.verdict);
        Ok(worst.expect("there is at least one group"))
    }

    fn evaluate_stencil(&mut self, start: usize, components: &[f64], step: f64) -> Result<Stencil> {
        // Each displacement is rounded so that it is exact on both sides.
        let round_displacement = |(value, component): (&f64, &f64)| match component.abs() * step {
            0.0 => 0.0,
            distance => ((value.abs() + distance) - value.abs()).copysign(*component),
        };
        let displacements: Vec<f64> =
            self.point()[start..].iter().zip(components).map(round_displacement).collect();
        let mut evaluate_side = |sign: f64| {
            let values =
                self.point()[start..].iter().zip(&displacements).map(|(value, shift)| value + sign * shift);
            self.try_with_point(start, values.collect(), Self::compute_value).map(Option::unwrap_or_default)
        };
        let (below, above) = (evaluate_side(-1.0)?, evaluate_side(1.0)?);
        let step = if let [distance] = displacements[..]
            && distance > 0.0
        {
            distance
        } else {
            step
        };
        Ok(Stencil {
            step,
            components: displacements.iter().map(|shift| shift / step).collect(),
            below,
            above,
        })
    }

    /// Bisects the direction of `probe` for as long as one half has a verdict that is at least as bad.
    pub fn bisect(&mut self, base: &Linearization, mut probe: Probe) -> Result<Probe> {
        'halving: while probe.direction.range.len() > 1 && !probe.direction.is_uniform {
            let std::ops::Range { start, end } = probe.direction.range;
            for range in [start..start.midpoint(end), start.midpoint(end)..end] {
                let half = self.probe(base, Direction { range, ..probe.direction })?;
                if half.verdict >= probe.verdict.min(Verdict::Mismatch) {
                    probe = half;
                    continue 'halving;
                }
            }
            break;
        }
        Ok(probe)
    }

    /// Describes a `probe` that failed `check`.
    pub fn report_probe(&self, check: Check, probe: &Probe) -> Mismatch {
        let check = if matches!(probe.verdict, Verdict::Quantized) { Check::Smoothness } else { check };
        self.make_mismatch(
            check,
            probe.direction.range.start,
            probe.difference.analytic,
            probe.difference.central,
        )
    }
}

impl Stencil {
    /// Returns `None` if the step leaves the function's domain or changes the size of its result.
    fn compute_difference(&self, value: &[f64], group: &OutputGroup, start: usize) -> Option<Difference> {
        if self.below.len() != value.len() || self.above.len() != value.len() {
            return None;
        }
        let (mut change, mut spread, mut magnitude) = (0.0, 0.0, 0f64);
        for (index, &weight) in group.upstream.iter().enumerate().filter(|(_, weight)| **weight != 0.0) {
            let (below, center, above) = (self.below[index], value[index], self.above[index]);
            change += weight * (above - below);
            spread += (weight * ((above - center) - (center - below))).abs();
            magnitude = magnitude.hypot(weight * below.abs().max(above.abs()));
        }
        let difference = Difference {
            step: self.step,
            analytic: weighted_sum(&self.components, &group.gradient[start..]),
            central: change / (2.0 * self.step),
            spread: spread / self.step,
            rounding_error: OUTPUT_ROUNDING * magnitude / self.step,
        };
        difference.central.is_finite().then_some(difference)
    }
}
