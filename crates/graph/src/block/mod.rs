//! Blocks: functions of ordinary ops that are traced once and whose pointwise runs are fused.

mod fuse;
mod recompute;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::Arc;

use foldhash::fast::FixedState;
use smallvec::SmallVec;

use crate::engine::{BlockFunction, Engine};
use crate::error::CallSite;
use crate::ir::{OpProperty, TensorTypeId, TraceEntry, ValueSource};
use crate::record::{NodeId, Trace, TraceCache, TraceSummary};
use crate::storage::new_identity;
use crate::{Fault, Graph, Mode, Var};

/// A function from `I` tensors to `O`, such as a recurrent cell, that is recorded and run as a unit.
///
/// The function is traced once for each graph, mode and set of operand shapes. Each run of pointwise ops in
/// it, with the selections that feed it, becomes one node that computes tile by tile in L1, forward and
/// backward. Other ops stay nodes of their own, so a product still batches with every use of its weight.
///
/// Build a block once, and keep it in the model or in a `static`: only calls of one block batch together.
/// The function must depend on nothing but its arguments, and what it captures must not change. It may
/// capture parameters and use dropout, but cannot read values. One that takes a [`gradient`](Var::gradient) is not
/// fused.
///
/// ```
/// # use lockgrad_graph::{Block, Graph};
/// let highway = Block::new("highway", |[x, new, gate]| {
///     let gate = gate.sigmoid();
///     [gate * new.tanh() + (1.0 - gate) * x]
/// });
/// let graph = Graph::new();
/// let [y] = highway.call([graph.constant(&[2.0]), graph.constant(&[0.0]), graph.constant(&[0.0])]);
/// assert_eq!(y.scalar()?, 1.0);
/// assert_eq!(graph.batches(), [("highway", 1)]);
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[derive(Clone)]
pub struct Block<const I: usize, const O: usize>(AnyBlock);

#[derive(Clone)]
struct AnyBlock {
    id: u64,
    name: &'static str,
    function: Arc<BlockFunction>,
    is_recomputed: bool,
}

impl<const I: usize, const O: usize> Block<I, O> {
    /// A block that goes by `name` in errors and listings.
    pub fn new(
        name: &'static str,
        function: impl for<'g> Fn([Var<'g>; I]) -> [Var<'g>; O] + Send + Sync + 'static,
    ) -> Self {
        const { assert!(I > 0, "a block needs an operand, to know its graph") };
        let function: Arc<BlockFunction> =
            Arc::new(move |operands| function(std::array::from_fn(|index| operands[index])).to_vec());
        Block(AnyBlock { id: new_identity(), name, function, is_recomputed: false })
    }

    /// Gradient checkpointing: the same block, but it keeps only its operands and results, and the backward pass
    /// computes the rest again, with the same dropout masks. That suits a large part of a deep model, such as a
    /// transformer layer.
    ///
    /// A table that it captures gets a dense gradient, and it has no curvature. A block that calls a
    /// [`Node`](crate::Node) is recomputed only if that [is pure](crate::Node::is_pure).
    pub fn recomputed(self) -> Self {
        Block(AnyBlock { is_recomputed: true, ..self.0 })
    }

    /// Records one call.
    #[track_caller]
    pub fn call<'g>(&self, operands: [Var<'g>; I]) -> [Var<'g>; O] {
        let mut outputs = [operands[0]; O];
        operands[0].graph.call_block(&self.0, &operands, &mut outputs);
        outputs
    }
}

impl<const I: usize, const O: usize> std::fmt::Debug for Block<I, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "block {:?}", self.0.name)
    }
}

/// Returns the numbers of nodes, operands and immediates of `entries`.
fn count_capacity(entries: &[TraceEntry]) -> [usize; 3] {
    let total = |len: fn(&TraceEntry) -> usize| entries.iter().map(len).sum();
    [entries.len(), total(|entry| entry.operands.len()), total(|entry| entry.immediates.len())]
}

impl Graph {
    #[track_caller]
    fn call_block<'g>(
        &'g self,
        &AnyBlock { id, name, ref function, is_recomputed }: &AnyBlock,
        operands: &[Var<'g>],
        outputs: &mut [Var<'g>],
    ) {
        let site = Location::caller();
        if !self.owns_all(operands) {
            return outputs.fill(self.refuse(name, Fault::ForeignHandle, operands));
        }
        let mut engine = self.engine.borrow_mut();
        if engine.recorder.tape.is_trace || !engine.settings.fusion {
            // A block inside a block is fused with it.
            drop(engine);
            return outputs.copy_from_slice(&function(operands));
        }
        let (hash, found) = engine.find_trace(id, operands);
        let index = match found {
            Some(index) => index,
            None => {
                drop(engine);
                let trace = self.trace((id, name), &**function, operands, site);
                engine = self.engine.borrow_mut();
                let Some(trace) = trace else {
                    return outputs.fill(Var { graph: self, node: engine.recorder.get_error_node(site) });
                };
                engine.traces.insert(hash, trace)
            }
        };
        if !engine.traces.traces[index].is_replayable {
            drop(engine);
            return outputs.copy_from_slice(&function(operands));
        }
        // Inference keeps nothing anyway, and a gradient check has replaced the parameters by copies.
        if is_recomputed
            && engine.settings.mode != Mode::Infer
            && engine.gradcheck_overrides.is_none()
            && let Some(summary) = engine.get_summary(index)
        {
            drop(engine);
            return self.call_recomputed((id, name, function), summary, operands, outputs);
        }
        if let Err(fault) = engine.replay(index, operands, outputs, site) {
            outputs.fill(Var { graph: self, node: engine.record_error(name, fault, &[], site) });
        }
    }

    /// Runs the function on placeholders, on a tape of its own. `None` means that the graph has an error.
    #[cold]
    fn trace<'g>(
        &'g self,
        (block, name): (u64, &'static str),
        function: &BlockFunction,
        operands: &[Var<'g>],
        site: CallSite,
    ) -> Option<Trace> {
        let mut engine = self.engine.borrow_mut();
        engine.check_error().ok()?;
        let arguments: Vec<TensorTypeId> =
            operands.iter().map(|operand| engine.recorder.tape.node(operand.node).type_id).collect();
        let outer = std::mem::take(&mut engine.recorder.tape);
        engine.recorder.tape.is_trace = true;
        let rng = engine.rng;
        let placeholder = |&tensor| Var { graph: self, node: engine.recorder.push_argument(tensor, site) };
        let placeholders: Vec<Var> = arguments.iter().map(placeholder).collect();
        drop(engine);

        // The graph must get its own tape back even if the function panics.
        let results = catch_unwind(AssertUnwindSafe(|| function(&placeholders)));

        let mut engine = self.engine.borrow_mut();
        let tape = std::mem::replace(&mut engine.recorder.tape, outer);
        engine.rng = rng;
        let results: Vec<NodeId> =
            results.unwrap_or_else(|panic| resume_unwind(panic)).iter().map(|result| result.node).collect();
        if let Some(error) = &mut engine.recorder.error {
            error.blame_call(name, site);
            return None;
        }
        let (entries, outputs) = fuse::fuse(name, &tape, arguments.len(), &results, &mut engine);
        let captured = entries
            .iter()
            .map(|entry| engine.recorder.signatures.get(entry.signature))
            .filter_map(|signature| {
                if let ValueSource::Parameter(slot) = signature.value_source {
                    Some((slot, !signature.needs_gradient))
                } else {
                    None
                }
            });
        Some(Trace {
            captured: captured.collect(),
            capacity: count_capacity(&entries),
            block,
            training: engine.is_training(),
            arguments,
            entries,
            outputs,
            is_replayable: !tape.has_gradients,
            summary: OnceCell::new(),
        })
    }
}

impl Engine {
    fn is_training(&self) -> bool {
        self.settings.mode.is_training()
    }

    #[inline]
    fn find_trace(&self, block: u64, operands: &[Var]) -> (u64, Option<usize>) {
        let types = || operands.iter().map(|operand| self.recorder.tape.node(operand.node).type_id);
        let hash = FixedState::default()
            .hash_one(types().fold(block, |hash, tensor| hash.rotate_left(13) ^ u64::from(tensor)));
        let matches = |trace: &Trace| {
            trace.block == block
                && trace.training == self.is_training()
                && types().eq(trace.arguments.iter().copied())
                && trace.captured.iter().all(|&(slot, was_frozen)| {
                    self.storage.gradients.parameter(slot).is_some_and(|now| now.is_frozen() == was_frozen)
                })
        };
        (hash, self.traces.find(hash, matches))
    }

    fn get_summary(&self, index: usize) -> Option<TraceSummary> {
        let trace = &self.traces.traces[index];
        trace.summary.get_or_init(|| self.build_summary(trace)).clone()
    }

    fn build_summary(&self, trace: &Trace) -> Option<TraceSummary> {
        let signatures = &self.recorder.signatures;
        let iter_signatures = || trace.entries.iter().map(|entry| signatures.get(entry.signature));
        if trace
            .entries
            .iter()
            .filter_map(|entry| self.ops.get(entry.signature))
            .any(|op| !op.is_deterministic())
        {
            return None;
        }
        // For each argument and entry, its type and the operands of the block that its gradient reaches.
        let mut operand_indices = 0..;
        let mut add_operand = |tensor| {
            (
                tensor,
                operand_indices
                    .next()
                    .into_iter()
                    .filter(|_| signatures.get_type(tensor).needs_gradient)
                    .collect(),
            )
        };
        let mut values: Vec<(TensorTypeId, BTreeSet<usize>)> =
            trace.arguments.iter().copied().map(&mut add_operand).collect();
        for (entry, signature) in trace.entries.iter().zip(iter_signatures()) {
            values.push(match signature.value_source {
                ValueSource::Parameter(_) => add_operand(signature.type_id),
                ValueSource::Detach => (signature.type_id, BTreeSet::new()),
                _ => (
                    signature.type_id,
                    entry.operands.iter().flat_map(|&operand| &values[operand].1).copied().collect(),
                ),
            });
        }
        let mut output_groups = BTreeMap::<_, Vec<_>>::new();
        for (index, (tensor, reached)) in trace.outputs.iter().map(|&output| &values[output]).enumerate() {
            // A node without elements runs no kernel, but a plain block passes its gradient of zeros on.
            if signatures.get_type(*tensor).layout.size() == 0 {
                return None;
            }
            output_groups
                .entry(reached.clone())
                .or_default()
                .push((index, signatures.get_type(*tensor).layout.extents()));
        }
        Some(TraceSummary {
            output_groups,
            captured: trace.captured.iter().map(|captured| captured.0).collect(),
            mask_count: iter_signatures()
                .filter(|signature| matches!(signature.property, OpProperty::Random))
                .count() as u64,
            has_loss: iter_signatures().any(|signature| signature.is_loss),
        })
    }

    /// Records the single ops that a `fused` node stands for, and returns its results among them.
    pub fn expand(&mut self, fused: NodeId) -> Vec<NodeId> {
        let node = *self.recorder.tape.node(fused);
        let OpProperty::Fused(expansion) = self.recorder.signatures.get(node.signature).property.clone()
        else {
            unreachable!("it is fused")
        };
        if let Err(fault) = self.recorder.try_reserve(count_capacity(&expansion.entries)) {
            return vec![self.record_error("gradients", fault, &[], node.site); expansion.results.len()];
        }
        let mut nodes = self.recorder.tape.operands(&node).to_vec();
        for TraceEntry { signature, operands, immediates, .. } in &expansion.entries {
            let operands: Vec<NodeId> = operands.iter().map(|&operand| nodes[operand]).collect();
            nodes.push(self.recorder.push(*signature, &operands, immediates, node.site));
        }
        expansion.results.iter().map(|&result| nodes[result]).collect()
    }

    /// Records a trace's nodes. Their iter_signatures are known, so nothing is looked up or checked.
    #[inline]
    fn replay(
        &mut self,
        index: usize,
        operands: &[Var],
        outputs: &mut [Var],
        site: CallSite,
    ) -> Result<(), Fault> {
        let TraceCache { traces, nodes, .. } = &mut self.traces;
        let trace = &traces[index];
        self.recorder.try_reserve(trace.capacity)?;
        nodes.clear();
        nodes.extend(operands.iter().map(|operand| operand.node));
        for entry in &trace.entries {
            let (signature, fresh);
            signature = self.recorder.signatures.get(entry.signature);
            let immediates = match (&signature.value_source, &signature.property) {
                (ValueSource::Stored, _) => {
                    let start = self.planner.values.allocate_constant(entry.literal.len());
                    self.storage.arena.grow_with_headroom(start + entry.literal.len())?;
                    self.storage.arena.write(start, &entry.literal);
                    fresh = [start, 0];
                    &fresh[..1]
                }
                (_, OpProperty::Random) => {
                    fresh = self.rng.draw_key(self.settings.mode);
                    &fresh[..]
                }
                (&ValueSource::Parameter(slot), _) => {
                    self.storage.bind_parameter(slot)?;
                    &[]
                }
                _ => &entry.immediates[..],
            };
            let (recorder, signature) = (&mut self.recorder, entry.signature);
            nodes.push(match (&entry.operands[..], immediates) {
                (&[a], &[immediate]) => recorder.push_fixed(signature, [nodes[a]], [immediate], site),
                (&[a, b], []) => recorder.push_fixed(signature, [nodes[a], nodes[b]], [], site),
                (&[a, b, c], []) => recorder.push_fixed(signature, [nodes[a], nodes[b], nodes[c]], [], site),
                (all, _) => recorder.push(
                    signature,
                    &SmallVec::<_, 8>::from_iter(all.iter().map(|&a| nodes[a])),
                    immediates,
                    site,
                ),
            });
        }
        outputs.iter_mut().zip(&trace.outputs).for_each(|(output, &index)| output.node = nodes[index]);
        Ok(())
    }
}
