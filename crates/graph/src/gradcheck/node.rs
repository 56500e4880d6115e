//! Checks one node of a tape in isolation, at the values that its operands had there.

use std::cell::Cell;
use std::sync::Arc;

use foldhash::HashMap;
use ndarray::ArrayD;

use super::Gradcheck;
use super::conditions::BATCH_FACTORS;
use super::gradient::Coverage;
use super::harness::{Function, Harness};
use crate::engine::Engine;
use crate::ir::{NodeClass, TensorType};
use crate::op::AnyOp;
use crate::record::NodeId;
use crate::{Check, Fault, Graph, Mismatch, Result, Var};

/// A node that a backward pass went through.
pub(super) struct CandidateNode<'g> {
    node: Var<'g>,
    op: Arc<dyn AnyOp>,
    /// The number of earlier candidates with the same signature.
    pub occurrence: usize,
    /// This node and some others with its signature, whose constant operands the calls of a test batch use in turn.
    batch_nodes: Vec<NodeId>,
}

impl<'g> CandidateNode<'g> {
    /// Returns the nodes of the last backward pass of `graph`, with the custom ones first.
    pub fn list(graph: &'g Graph) -> Vec<Self> {
        let Engine { recorder, ops, .. } = &*graph.engine.borrow();
        let (mut candidates, mut nodes_by_signature) = (Vec::new(), HashMap::<_, Vec<NodeId>>::default());
        for (node, (record, &is_lossed)) in (0..).zip(recorder.tape.nodes.iter().zip(recorder.tape.lossed()))
        {
            let signature = recorder.signatures.get(record.signature);
            if let Some(op) = ops.get(record.signature).cloned()
                && (is_lossed && signature.class == NodeClass::Computed && signature.needs_gradient)
            {
                let nodes = nodes_by_signature.entry(record.signature).or_default();
                candidates.push(CandidateNode {
                    node: Var { graph, node },
                    op,
                    occurrence: nodes.len(),
                    batch_nodes: vec![node],
                });
                nodes.push(node);
            }
        }
        for candidate in candidates.iter_mut().filter(|candidate| candidate.is_custom()) {
            let nodes = &nodes_by_signature[&recorder.tape.node(candidate.node.node).signature];
            candidate
                .batch_nodes
                .extend(nodes.iter().rev().step_by(nodes.len().div_ceil(BATCH_FACTORS.len() - 1)));
        }
        candidates.sort_by_key(|candidate| !candidate.is_custom());
        candidates
    }

    pub fn is_custom(&self) -> bool {
        self.op.is_custom()
    }

    /// Compares only the node's gradient with differences, within `budget`.
    pub fn check_gradient(&self, seed: u64, budget: usize) -> Result<()> {
        self.run_isolated(seed, |harness, _| {
            harness.budget = budget;
            harness.check_gradient(Check::Gradient, &mut Coverage::default())
        })
    }

    /// Runs every test. Those that do not depend on the operand values run for the first custom node of each signature.
    pub fn check_all(&self, settings: Gradcheck) -> Result<()> {
        self.run_isolated(settings.seed, |harness, call_index| {
            return_mismatch!(harness.check_passes(settings.second_order, &mut Coverage::default())?);
            return_mismatch!(harness.check_curvature()?);
            if !self.is_custom() || self.occurrence > 0 {
                return harness.check_batch(call_index);
            }
            return_mismatch!(harness.check_linearity()?);
            return_mismatch!(harness.check_batch(call_index)?);
            return_mismatch!(harness.check_operand_subsets(call_index)?);
            harness.check_special_values()
        })
    }

    /// Calls `test` with a harness that replays the node. A failure becomes an error with the node's name and line.
    fn run_isolated(
        &self,
        seed: u64,
        test: impl FnOnce(&mut Harness, &Cell<usize>) -> Result<Option<Mismatch>>,
    ) -> Result<()> {
        let (graph, engine) = (self.node.graph, self.node.graph.engine.borrow());
        let (tape, node) = (&engine.recorder.tape, *engine.recorder.tape.node(self.node.node));
        let immediates =
            tape.immediates(&node, engine.recorder.signatures.get(node.signature).immediates).to_vec();
        let forms: Vec<TensorType> =
            tape.operands(&node).iter().map(|&id| engine.recorder.get_type(id).clone()).collect();
        let operand_ids: Vec<Vec<NodeId>> =
            self.batch_nodes.iter().map(|&id| tape.operands(tape.node(id)).to_vec()).collect();
        drop(engine);
        let read_operands = |ids: Vec<NodeId>| {
            ids.into_iter().map(|node| Var { graph, node }.value_as()).collect::<Result<Vec<_>>>()
        };
        let calls: Vec<Vec<ArrayD<f64>>> =
            operand_ids.into_iter().map(read_operands).collect::<Result<_>>()?;

        let call_index = Cell::new(0);
        let replay: &Function = &|graph, inputs| {
            let mut inputs = inputs.iter().copied();
            let record_operand = |(form, values): (&TensorType, &ArrayD<f64>)| {
                let input = if form.needs_gradient { inputs.next() } else { None };
                let leaf = input.unwrap_or_else(|| graph.constant(values));
                if form.layout.is_dense() { leaf.in_order(form.layout.order()) } else { leaf }
            };
            let operands: Vec<Var> =
                forms.iter().zip(&calls[call_index.get() % calls.len()]).map(record_operand).collect();
            let recorded =
                graph.engine.borrow_mut().record_erased(&*self.op, &operands, &immediates, node.site);
            recorded
                .map_or_else(|fault| graph.refuse("gradcheck", fault, &operands), |node| Var { graph, node })
        };
        let differentiable = (0..forms.len()).filter(|&index| forms[index].needs_gradient);
        let inputs =
            differentiable.map(|index| (format!("operand {index}"), calls[0][index].clone())).collect();
        let result = Harness::new(replay, inputs, seed, node.site).and_then(|mut harness| {
            harness.is_single_node = true;
            test(&mut harness, &call_index)
        });
        let fault = match result {
            Ok(None) => return Ok(()),
            Ok(Some(mismatch)) => Fault::Mismatch(Box::new(mismatch)),
            Err(error) => error.fault().clone(),
        };
        Err(graph.engine.borrow().make_node_error(self.node.node, fault))
    }
}
