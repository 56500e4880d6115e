//! Compares two analytic results elementwise, and locates a mismatch.

use super::harness::{Evaluation, Harness, Tensor};
use super::numeric::{max_magnitude, typical_magnitude};
use crate::{Check, Mismatch};

const RELATIVE_TOLERANCE: f64 = 1e-8;
/// The tolerance for the remainder of a cancellation, relative to the largest element.
const CANCELLATION_TOLERANCE: f64 = 1e-10;
/// The tolerance for a result that consists of such remainders only.
pub(super) const ABSOLUTE_TOLERANCE: f64 = 1e-14;

fn unravel_index(mut index: usize, shape: &[usize]) -> Vec<usize> {
    let mut indices = vec![0; shape.len()];
    for (axis_index, extent) in indices.iter_mut().zip(shape).rev() {
        (*axis_index, index) = (index % extent, index / extent);
    }
    indices
}

impl Harness<'_> {
    /// Returns the tensor that holds the point's element at `index`.
    pub fn find_tensor(&self, index: usize) -> &Tensor {
        &self.tensors[self.tensors.partition_point(|tensor| tensor.range.end <= index)]
    }

    /// Describes a mismatch at the point's element at `index`.
    pub fn make_mismatch(&self, check: Check, index: usize, actual: f64, expected: f64) -> Mismatch {
        let tensor = self.find_tensor(index);
        let element = unravel_index(index - tensor.range.start, &tensor.shape);
        Mismatch { check, tensor: tensor.name.clone(), element, got: actual, expected, is_blamed: true }
    }

    /// Compares the derivatives of the tensors that need a gradient.
    pub fn compare_gradients(&self, check: Check, actual: &[f64], expected: &[f64]) -> Option<Mismatch> {
        self.compare_gradients_within(ABSOLUTE_TOLERANCE, check, actual, expected)
    }

    pub fn compare_gradients_within(
        &self,
        absolute_tolerance: f64,
        check: Check,
        actual: &[f64],
        expected: &[f64],
    ) -> Option<Mismatch> {
        let tensors = self.tensors.iter().filter(|tensor| tensor.needs_gradient);
        let indices = tensors.flat_map(|tensor| tensor.range.clone());
        let index = self.find_worst_element(absolute_tolerance, actual, expected, indices)?;
        Some(self.make_mismatch(check, index, actual[index], expected[index]))
    }

    /// Compares the value and then the gradient of a `batched` evaluation with an `unbatched` one.
    pub fn compare_batched(&self, batched: &Evaluation, unbatched: &Evaluation) -> Option<Mismatch> {
        let (actual, expected) = (&batched.value, &unbatched.value);
        let indices = 0..actual.len().min(expected.len());
        let mismatch =
            self.find_worst_element(ABSOLUTE_TOLERANCE, actual, expected, indices).map(|index| Mismatch {
                check: Check::BatchedValue,
                tensor: "the result".to_owned(),
                element: unravel_index(index, &unbatched.shape),
                got: actual[index],
                expected: expected[index],
                is_blamed: true,
            });
        mismatch.or_else(|| {
            self.compare_gradients(Check::BatchedGradient, &batched.gradient, &unbatched.gradient)
        })
    }

    /// Returns the one of `indices` with the largest error, if that exceeds the tolerance.
    fn find_worst_element(
        &self,
        absolute_tolerance: f64,
        actual: &[f64],
        expected: &[f64],
        indices: impl Iterator<Item = usize>,
    ) -> Option<usize> {
        let mut magnitude = max_magnitude(expected);
        if self.is_single_node {
            // An outlier, such as a mask, must not widen the tolerance of the other elements.
            magnitude = magnitude.min(1e4 * typical_magnitude(expected).max(1.0));
        }
        let compute_error = |index: usize| {
            let (actual, expected) = (actual[index], expected[index]);
            let tolerance =
                RELATIVE_TOLERANCE * expected.abs() + CANCELLATION_TOLERANCE * magnitude + absolute_tolerance;
            let error = (actual - expected).abs();
            let agrees = actual == expected || (actual.is_nan() && expected.is_nan()) || error < tolerance;
            (!agrees).then_some((index, error))
        };
        indices.filter_map(compute_error).max_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
    }
}
