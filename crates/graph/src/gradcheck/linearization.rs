//! The analytic side of the comparison: gradients of groups of outputs at one point.
//!
//! One weighted sum of all outputs would give each of them the rounding allowance of the largest. So every group is
//! compared separately.

use std::collections::BTreeMap;

use super::convergence::NoiseFloor;
use super::harness::{Evaluation, Harness, read_value};
use super::numeric::max_magnitude;
use crate::ir::NodeClass;
use crate::{Check, Result, Var};

/// A node with at most this many outputs has one group per output, which gives its full Jacobian.
const MAX_JACOBIAN_ROW_COUNT: usize = 32;
/// Otherwise a group holds the outputs within this many powers of 10.
const DECADES_PER_GROUP: f64 = 6.0;
/// Intermediate values are assumed to reach this magnitude, since those inside a node are not visible.
const MIN_INTERMEDIATE: f64 = 1e4;
/// A larger intermediate value is treated as a mask, which absorbs what is added to it instead of rounding it.
const MAX_INTERMEDIATE: f64 = 1e11;

pub(super) struct OutputGroup {
    /// The weight of each output, which is 0 outside the group.
    pub upstream: Vec<f64>,
    pub gradient: Vec<f64>,
    pub noise_floor: NoiseFloor,
}

pub(super) struct Linearization {
    pub value: Vec<f64>,
    /// A partition of the finite outputs. For [`Check::SpecialValue`] there is one group.
    pub groups: Vec<OutputGroup>,
}

impl Harness<'_> {
    /// Computes the value and the gradient of each output group at the current point, for `check`.
    pub fn linearize(&mut self, check: Check) -> Result<Linearization> {
        let Evaluation { value, gradient, .. } = self.evaluate()?;
        // A recorded gradient multiplies masks too, and has too many cancellations to be trusted below the floor.
        let is_second_order = check == Check::SecondOrder;
        let limit = if is_second_order && !self.is_single_node { f64::INFINITY } else { MAX_INTERMEDIATE };
        let max_intermediate = self.find_max_intermediate(limit)?;
        let min_derivative =
            if is_second_order { f64::INFINITY } else { 4.0 * f64::EPSILON * max_magnitude(&gradient) };

        // An upstream gradient of 0 would turn an infinite derivative into NaN.
        let is_partitioned =
            check != Check::SpecialValue && gradient.iter().all(|element| element.is_finite());
        let (upstream, mut pairs) = (self.make_upstream(&value), Vec::new());
        if is_partitioned {
            for part in self.partition_upstream(&value, &upstream) {
                pairs.push((self.compute_gradient(&part)?, part));
            }
        }
        if pairs.is_empty() {
            pairs.push((gradient, upstream));
        }
        let make_group = |(gradient, upstream): (Vec<f64>, Vec<f64>)| {
            let terms =
                gradient.iter().zip(self.point()).map(|(derivative, value)| (derivative * value).abs());
            let max_term = terms.filter(|term| term.is_finite()).fold(max_intermediate, f64::max);
            let noise_floor =
                NoiseFloor { value: 16.0 * f64::EPSILON * max_term, derivative: min_derivative };
            OutputGroup { upstream, gradient, noise_floor }
        };
        Ok(Linearization { value, groups: pairs.into_iter().map(make_group).collect() })
    }

    /// Splits `upstream` into one vector per group of outputs. Returns none if there is only one group.
    fn partition_upstream(&self, value: &[f64], upstream: &[f64]) -> Vec<Vec<f64>> {
        let max_row_count = MAX_JACOBIAN_ROW_COUNT.min(self.max_evaluation_count());
        let mut groups = BTreeMap::new();
        for (index, &element) in value.iter().enumerate().filter(|(_, element)| element.is_finite()) {
            let key = if self.is_single_node && value.len() <= max_row_count {
                index as i64
            } else if element == 0.0 {
                0
            } else {
                (element.abs().log10() / DECADES_PER_GROUP).round().clamp(-3.0, 8.0) as i64
            };
            groups.entry(key).or_insert_with(|| vec![0.0; value.len()])[index] = upstream[index];
        }
        if groups.len() > 1 { groups.into_values().collect() } else { Vec::new() }
    }

    /// Returns the largest magnitude below `limit` on the tape. For a single node, only the operands count.
    fn find_max_intermediate(&self, limit: f64) -> Result<f64> {
        let engine = self.graph.engine.borrow();
        let roles: Vec<NodeClass> = engine.recorder.tape.nodes.iter().map(|node| node.class).collect();
        let is_used = engine.recorder.tape.lossed().to_vec();
        drop(engine);
        let mut max = MIN_INTERMEDIATE;
        for (node, (class, is_used)) in (0..).zip(roles.into_iter().zip(is_used)) {
            if is_used && (class == NodeClass::Leaf || (class == NodeClass::Computed && !self.is_single_node))
            {
                let values = read_value(Var { graph: &self.graph, node })?;
                max = max.max(max_magnitude(values.iter().filter(|value| value.abs() < limit)));
            }
        }
        Ok(max)
    }
}
