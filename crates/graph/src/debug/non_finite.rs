//! Finding the node that first makes a NaN or an infinity.

use std::panic::Location;

use lockgrad_kernels::with_real;
use ndarray::aview0;

use crate::backend::cpu::find_non_finite;
use crate::engine::{DerivativeTarget, Engine, PassError, PassResult};
use crate::ir::NodeClass;
use crate::plan::{BackwardKind, BackwardRequest, GradientLayout, Seed};
use crate::record::NodeId;
use crate::{Fault, Result, Var};

const OP: &str = "check_finite";

impl Var<'_> {
    /// Computes this value and its gradient, and returns an error at the first node that makes a NaN or an infinity.
    ///
    /// An infinity that was given, as in a mask, is reported only if it reaches this value. No gradient is changed, and
    /// the tape can still be used. A [`Block`](crate::Block) is blamed as a whole, unless fusion is off.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// let g = Graph::new();
    /// let error = g.variable(&[4.0, 0.0]).sqrt().sum(..).check_finite().unwrap_err();
    /// assert_eq!(error.op(), "sqrt");
    /// assert_eq!(error.fault().to_string(), "its gradient for operand 0 has inf at [1]");
    /// ```
    #[track_caller]
    pub fn check_finite(self) -> Result<()> {
        let one = aview0(&1.0f32);
        let ones = one.broadcast(self.shape()?).expect("a number fits any shape");
        let (seeds, mut found) = (self.graph.store_seeds(OP, &[(self, ones)])?, None);
        let engine = &mut *self.graph.engine.borrow_mut();
        engine.run_guarded(OP, Location::caller(), |engine| {
            let is_needed = engine.recorder.tape.find_ancestors(&[self.node], |_| true);
            let nodes = Vec::from_iter((0..=self.node).filter(|&id| is_needed[id as usize]));
            engine.evaluate_keeping_values(&nodes)?;
            found = engine.find_non_finite_value(&nodes);
            if found.is_none() {
                found = engine.find_non_finite_gradient(&seeds)?;
            }
            Ok(())
        })?;
        found.map_or(Ok(()), |(node, fault)| Err(engine.make_node_error(node, fault)))
    }
}

impl Engine {
    /// `nodes` are the ancestors of an output, in the order of the tape, and then that output.
    fn find_non_finite_value(&self, nodes: &[NodeId]) -> Option<(NodeId, Fault)> {
        let (tape, output) = (&self.recorder.tape, *nodes.last()?);
        let find = |id: NodeId, only_nan| {
            let (tensor, start) =
                (self.recorder.get_type(id), self.planner.values.get_offset(&tape.node(id).location));
            let values = self.storage.get_buffer(tensor.buffer);
            with_real!(values.precision(), T => find_non_finite::<T>(values.as_slice().into(), start, &tensor.layout, only_nan, "its value"))
        };
        let (mut infinite, mut given) = (vec![false; output as usize + 1], None);
        for &id in nodes {
            let (Some(fault), operands) = (find(id, false), tape.operands(tape.node(id))) else { continue };
            infinite[id as usize] = true;
            if let Some(nan) = find(id, true) {
                return Some((id, nan));
            } else if operands.is_empty() {
                given.get_or_insert((id, fault));
            } else if tape.node(id).class == NodeClass::Computed
                && !operands.iter().any(|&operand| infinite[operand as usize])
            {
                return Some((id, fault));
            }
        }
        given.filter(|_| infinite[output as usize])
    }

    /// Runs a backward pass node by node, which changes no gradient of a variable or a parameter.
    fn find_non_finite_gradient(&mut self, seeds: &[Seed]) -> PassResult<Option<(NodeId, Fault)>> {
        let request = BackwardRequest {
            kind: BackwardKind::Inspection,
            outputs: &[seeds[0].output],
            seeds,
            extra_outputs: &[],
        };
        self.hooks.checks_finite = true;
        let outcome =
            self.run_backward_plan(&request, DerivativeTarget::Scratch(&mut GradientLayout::default()));
        self.hooks.checks_finite = false;
        match outcome {
            Err(PassError::AtNode(node, fault)) => Ok(Some((node, fault))),
            outcome => outcome.map(|()| None),
        }
    }
}
