//! Checks a node's backward pass under conditions that the function under test did not produce, but training will:
//! other upstream gradients, operands that need no gradient, and batches of different calls.

use std::cell::Cell;

use super::harness::{Evaluation, Harness, make_graph, view_as};
use super::numeric::{draw_weights, max_magnitude};
use crate::{Check, Mismatch, Result};

/// The upstream gradient is scaled by 2 to these powers, which is exact. They span the range of `f32`.
const UPSTREAM_EXPONENTS: [i32; 10] = [-140, 126, -40, 40, -20, 20, -10, 10, -4, 4];
/// The factor of the upstream gradient for each call of a batch. They are powers of 2, up to their signs.
pub(super) const BATCH_FACTORS: [f64; 5] = [1.0, 1.0 / (1u64 << 40) as f64, -2.0, (1u64 << 40) as f64, 4.0];
/// Above this magnitude of a value or a derivative, a scaled backward pass may overflow although it is correct.
const MAX_SCALABLE_MAGNITUDE: f64 = 1e80;
/// Below this magnitude, it may underflow.
const UNDERFLOW_TOLERANCE: f64 = 1e-200;
/// A node with at most this many differentiable operands is checked with every subset of them.
const MAX_EXHAUSTIVE_OPERAND_COUNT: usize = 4;

fn scale_elements(values: &[f64], factor: f64) -> Vec<f64> {
    values.iter().map(|value| value * factor).collect()
}

impl Harness<'_> {
    /// Checks that the backward pass is linear in the upstream gradient.
    pub fn check_linearity(&mut self) -> Result<Option<Mismatch>> {
        let base = self.evaluate()?;
        let upstream = self.make_upstream(&base.value);
        for exponent in UPSTREAM_EXPONENTS.into_iter().take(self.max_evaluation_count().max(2)) {
            let factor = self.limit_factor(2f64.powi(exponent), &base);
            let actual = self.compute_gradient(&scale_elements(&upstream, factor))?;
            let (expected, tolerance) =
                (scale_elements(&base.gradient, factor), UNDERFLOW_TOLERANCE * factor.max(1.0));
            return_mismatch!(self.compare_gradients_within(tolerance, Check::Linearity, &actual, &expected));
        }
        if !base.gradient.iter().all(|derivative| derivative.is_finite()) {
            return Ok(None);
        }
        // Upstream gradients that a backward pass may treat specially. Each is the difference of two generic ones.
        let patterns: [fn(usize) -> f64; 6] = [
            |_| 0.0,
            |_| 1.0,
            |_| -1.0,
            |index| (index % 2) as f64,
            |index| f64::from(index == 0),
            |index| if index.is_multiple_of(2) { 1.0 } else { 1e-6 },
        ];
        let tolerance = 1e-11 * max_magnitude(&base.gradient).max(1.0);
        for pattern in patterns.into_iter().take(self.max_evaluation_count().max(2)) {
            let is_finite = |index: usize| f64::from(base.value[index].is_finite());
            let special: Vec<f64> =
                (0..upstream.len()).map(|index| pattern(index) * is_finite(index)).collect();
            let sum: Vec<f64> = upstream.iter().zip(&special).map(|(a, b)| a + b).collect();
            let mut expected = self.compute_gradient(&sum)?;
            expected.iter_mut().zip(&base.gradient).for_each(|(total, generic)| *total -= generic);
            let actual = self.compute_gradient(&special)?;
            return_mismatch!(self.compare_gradients_within(tolerance, Check::Linearity, &actual, &expected));
        }
        Ok(None)
    }

    /// Returns `factor`, or 1 if scaling the upstream gradient of `base` by it could overflow.
    fn limit_factor(&self, factor: f64, base: &Evaluation) -> f64 {
        let magnitude = max_magnitude(self.point().iter().chain(&base.value).chain(&base.gradient));
        if factor > 1.0 && magnitude > MAX_SCALABLE_MAGNITUDE { 1.0 } else { factor }
    }

    /// Checks that an operand's gradient does not depend on which other operands need one, alone or in a batch.
    pub fn check_operand_subsets(&mut self, call_index: &Cell<usize>) -> Result<Option<Mismatch>> {
        let (expected, count) = (self.evaluate()?.gradient, self.tensors.len());
        let subsets: Vec<Vec<bool>> = if count <= MAX_EXHAUSTIVE_OPERAND_COUNT {
            (1..(1 << count) - 1)
                .map(|bits: usize| (0..count).map(|index| bits >> index & 1 == 1).collect())
                .collect()
        } else {
            let select = |operand: usize, is_alone: bool| {
                Vec::from_iter((0..count).map(|index| (index == operand) == is_alone))
            };
            (0..count).flat_map(|operand| [select(operand, true), select(operand, false)]).collect()
        };
        for subset in subsets.into_iter().take(self.max_evaluation_count().max(2)) {
            self.tensors
                .iter_mut()
                .zip(subset)
                .for_each(|(tensor, is_selected)| tensor.needs_gradient = is_selected);
            let actual = self.evaluate()?.gradient;
            return_mismatch!(self.compare_gradients(Check::PartialGradient, &actual, &expected));
            return_mismatch!(
                self.check_batch(call_index)?
                    .map(|mismatch| Mismatch { check: Check::PartialGradient, ..mismatch })
            );
        }
        self.tensors.iter_mut().for_each(|tensor| tensor.needs_gradient = true);
        Ok(None)
    }

    /// Runs several calls with different operands as one batch, which exposes a wrong batched pass and state that is
    /// shared between calls. The function reads `call_index` to choose its constant operands.
    pub fn check_batch(&mut self, call_index: &Cell<usize>) -> Result<Option<Mismatch>> {
        let (graph, mut calls) = (make_graph(self.seed, true), Vec::new());
        for (index, factor) in BATCH_FACTORS.into_iter().enumerate() {
            call_index.set(index);
            let shrink = |(value, weight): (&f64, f64)| value * (1.0 - 0.05 * index as f64 * weight.abs());
            let point = self.point().iter().zip(draw_weights(index as u64)).map(shrink).collect();
            let (unbatched, recorded) =
                self.with_point(0, point, |harness| Ok((harness.evaluate()?, harness.record(&graph)?)))?;
            let factor = self.limit_factor(factor, &unbatched);
            calls.push((
                scale_elements(&self.make_upstream(&unbatched.value), factor),
                factor,
                unbatched,
                recorded,
            ));
        }
        call_index.set(0);
        let seeds = calls
            .iter()
            .map(|(upstream, _, unbatched, (result, _))| (*result, view_as(&unbatched.shape, upstream)));
        graph.backward_from(&seeds.collect::<Vec<_>>())?;
        for (_, factor, unbatched, recorded) in &calls {
            let mut batched = self.read_evaluation(recorded, |leaf| leaf.grad_as())?;
            batched.gradient = scale_elements(&batched.gradient, factor.recip());
            return_mismatch!(self.compare_batched(&batched, unbatched));
        }
        Ok(None)
    }
}
