//! Checks a node at operand values that a backward pass often treats specially or divides by.
//!
//! The caller did not choose these values, and they may be outside the node's domain. So only a removable discontinuity
//! is an error: the node is differentiable there, and its gradient is correct on both sides but wrong at the value
//! itself.

use std::ops::Range;

use super::harness::Harness;
use super::numeric::draw_weights;
use crate::{Check, Mismatch, Result};

const SPECIAL_VALUES: [f64; 3] = [0.0, 1.0, -1.0];
/// The distance of the points on both sides.
const SIDE_DISTANCE: f64 = 1e-4;
/// The evaluations that are budgeted for one special point.
const POINT_EVALUATION_COUNT: usize = 8;

impl Harness<'_> {
    /// Writes each special value to every element or to every second one, of all operands or of one.
    pub fn check_special_values(&mut self) -> Result<Option<Mismatch>> {
        let mut ranges: Vec<Range<usize>> = self.tensors.iter().map(|tensor| tensor.range.clone()).collect();
        ranges.insert(0, 0..self.point().len());
        ranges.dedup();
        let variants = SPECIAL_VALUES.into_iter().flat_map(|value| [(value, 2), (value, 1)]);
        let cases = variants
            .flat_map(|(value, stride)| ranges.iter().map(move |range| (value, stride, range.clone())));
        for (value, stride, range) in
            cases.take((self.max_evaluation_count() / POINT_EVALUATION_COUNT).max(1))
        {
            let mut point = self.point().to_vec();
            point[range.clone()].iter_mut().step_by(stride).for_each(|element| *element = value);
            let sides = [-SIDE_DISTANCE, SIDE_DISTANCE].map(|distance| {
                let (mut side, weights) = (point.clone(), draw_weights(self.seed));
                let elements = side[range.clone()].iter_mut().step_by(stride);
                elements.zip(weights).for_each(|(element, weight)| *element += distance * weight);
                side
            });
            let mismatch = self.try_with_point(0, point, |harness| harness.find_discontinuity(sides))?;
            return_mismatch!(mismatch.flatten().map(|mismatch| Mismatch {
                tensor: format!("{} (with operand elements set to {value})", mismatch.tensor),
                ..mismatch
            }));
        }
        Ok(None)
    }

    /// Looks for a derivative that is about equal at both `sides` but differs at the point, and verifies it by
    /// differences.
    fn find_discontinuity(&mut self, [below, above]: [Vec<f64>; 2]) -> Result<Option<Mismatch>> {
        let center = self.evaluate()?;
        let (below, above) =
            (self.with_point(0, below, Self::evaluate)?, self.with_point(0, above, Self::evaluate)?);
        if ![&below, &center, &above].iter().flat_map(|at| &at.value).all(|value| value.is_finite()) {
            return Ok(None);
        }
        let compute_limit = |index: usize| below.gradient[index].midpoint(above.gradient[index]);
        let compute_jump = |index: usize| {
            let (limit, variation) =
                (compute_limit(index), (below.gradient[index] - above.gradient[index]).abs());
            let jump = if center.gradient[index].is_finite() {
                (center.gradient[index] - limit).abs()
            } else {
                0.1 * limit.abs().max(1.0)
            };
            (jump > 10.0 * variation + 1e-3 * limit.abs()).then_some((index, jump))
        };
        let jumps = (0..self.point().len()).filter_map(compute_jump);
        let Some((index, jump)) = jumps.max_by(|a, b| a.1.total_cmp(&b.1)) else { return Ok(None) };
        let base = self.linearize(Check::SpecialValue)?;
        let probe = self.probe(&base, self.make_direction(index..index + 1))?;
        let is_removable =
            (probe.difference.central - compute_limit(index)).abs() + probe.difference.spread < 0.1 * jump;
        if is_removable { self.confirm_mismatch(Check::SpecialValue, &base, &probe) } else { Ok(None) }
    }
}
