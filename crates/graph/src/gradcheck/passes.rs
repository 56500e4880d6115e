//! Checks every other pass against the backward pass: accumulation, batching, curvature and recorded gradients.

use super::gradient::Coverage;
use super::harness::{Evaluation, Function, Harness, make_graph, view_as};
use crate::{Check, Fault, Mismatch, Result, Var};

/// The maximum number of Jacobian rows that a curvature pass is compared with.
const MAX_CURVATURE_ROW_COUNT: usize = 24;

impl Harness<'_> {
    /// Runs the tests that apply both to a whole function and to a single node.
    pub fn check_passes(&mut self, second_order: bool, coverage: &mut Coverage) -> Result<Option<Mismatch>> {
        return_mismatch!(self.check_gradient(Check::Gradient, coverage)?);

        let unbatched = self.evaluate()?;
        let accumulated = self.evaluate_with(&[None, None])?.gradient;
        let doubled: Vec<f64> = unbatched.gradient.iter().map(|derivative| 2.0 * derivative).collect();
        return_mismatch!(self.compare_gradients(Check::Accumulation, &accumulated, &doubled));

        let batched = self.run_backward(&make_graph(self.seed, true), &[None])?;
        return_mismatch!(self.compare_batched(&batched, &unbatched));

        let weights: Vec<f64> = self.make_upstream(&unbatched.value).into_iter().map(f64::abs).collect();
        if let Some(actual) = self.compute_curvature(true, &weights)?
            && let Some(expected) = self.compute_curvature(false, &weights)?
        {
            return_mismatch!(self.compare_gradients(Check::BatchedCurvature, &actual, &expected));
        }
        if second_order { self.check_second_order(&unbatched, coverage) } else { Ok(None) }
    }

    /// Compares the curvature of a single node with its squared Jacobian.
    pub fn check_curvature(&mut self) -> Result<Option<Mismatch>> {
        let value = self.evaluate()?.value;
        let upstream = self.make_upstream(&value);
        // The rows are counted from the last, so that a wrong remainder loop is covered.
        let rows = (0..value.len()).rev().step_by(value.len().div_ceil(MAX_CURVATURE_ROW_COUNT).max(1));
        let mut weights = vec![0.0; value.len()];
        rows.clone().for_each(|row| weights[row] = upstream[row].abs());
        let Some(actual) = self.compute_curvature(false, &weights)? else { return Ok(None) };
        let mut expected = vec![0.0; actual.len()];
        for row in rows {
            let one_hot: Vec<f64> = (0..value.len()).map(|index| f64::from(index == row)).collect();
            for (sum, derivative) in expected.iter_mut().zip(self.compute_gradient(&one_hot)?) {
                *sum += weights[row] * (derivative * derivative);
            }
        }
        // A row with a 0 for an infinite derivative is NaN, and verifies nothing.
        expected
            .iter_mut()
            .zip(&actual)
            .filter(|(sum, _)| sum.is_nan())
            .for_each(|(sum, actual)| *sum = *actual);
        Ok(self.compare_gradients(Check::Curvature, &actual, &expected))
    }

    /// Returns `None` if a node has no curvature pass.
    fn compute_curvature(&self, is_batched: bool, weights: &[f64]) -> Result<Option<Vec<f64>>> {
        let graph = make_graph(self.seed, is_batched);
        let recorded @ (result, _) = &self.record(&graph)?;
        match graph.backward_curvature_from(&[(*result, view_as(result.shape()?, weights))]) {
            Err(error) if matches!(error.fault(), Fault::MissingPass(_)) => Ok(None),
            Err(error) => Err(error),
            Ok(()) => Ok(Some(self.read_evaluation(recorded, |leaf| leaf.curvature_as())?.gradient)),
        }
    }

    /// Records the gradient as nodes, compares its value with `first_order`, and checks its own gradient.
    fn check_second_order(
        &self,
        first_order: &Evaluation,
        coverage: &mut Coverage,
    ) -> Result<Option<Mismatch>> {
        let upstream = self.make_upstream(&first_order.value);
        let record_gradient: &Function = &|graph, inputs| {
            let seed =
                ((self.function)(graph, inputs), graph.constant(view_as(&first_order.shape, &upstream)));
            graph.concat(
                graph.gradients(&[seed], &self.list_leaves(graph, inputs)).into_iter().map(Var::flatten),
            )
        };
        let inputs = self.tensors.iter().filter(|tensor| tensor.parameter.is_none()).map(|tensor| {
            (tensor.name.clone(), view_as(&tensor.shape, &self.point()[tensor.range.clone()]).to_owned())
        });
        let mut harness = Harness::new(record_gradient, inputs.collect(), self.seed, self.site)?;
        let recorded = harness.compute_value()?;
        return_mismatch!(self.compare_gradients(Check::RecordedGradient, &recorded, &first_order.gradient));
        harness.is_single_node = self.is_single_node;
        harness.check_gradient(Check::SecondOrder, coverage)
    }
}
