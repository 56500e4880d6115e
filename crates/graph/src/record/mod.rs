//! Recording: a node is appended to the tape, and nothing is computed.

mod rng;
mod tape;
mod tasks;
#[cfg(test)]
pub(crate) mod testing;
mod traces;

pub(crate) use rng::{RngCounter, split_mix};
pub(crate) use tape::{Node, NodeId, Tape, TapeSize};
use tasks::TaskRequest;
pub(crate) use tasks::{Task, TaskGraph, TaskId, ValueLocation};
pub(crate) use traces::{Trace, TraceCache, TraceSummary};

use crate::error::CallSite;
use crate::ir::{LoweredOp, SignatureId, SignatureTable, TensorType, TensorTypeId, ValueSource};
use crate::{Error, Fault};

pub(crate) struct Recorder {
    pub tape: Tape,
    pub signatures: SignatureTable,
    /// The first recording error, which the next read returns.
    pub error: Option<Error>,
    /// Whether a node shares the value of an equal earlier one: see [`tasks`].
    pub is_cse_enabled: bool,
}

impl Recorder {
    pub fn new(is_cse_enabled: bool) -> Self {
        Recorder { tape: Tape::default(), signatures: SignatureTable::default(), error: None, is_cse_enabled }
    }

    #[inline]
    pub fn get_type(&self, node: NodeId) -> &TensorType {
        self.signatures.get_type(self.tape.node(node).type_id)
    }

    /// Reserves capacity for `counts` more nodes, operands and immediates.
    #[inline(always)]
    pub fn try_reserve(&mut self, counts: [usize; 3]) -> Result<(), Fault> {
        if self.tape.has_capacity(counts) { Ok(()) } else { self.tape.grow(counts) }
    }

    /// Appends a node whose operands have the types of `signature`.
    pub fn push(
        &mut self,
        signature: SignatureId,
        operands: &[NodeId],
        immediates: &[usize],
        site: CallSite,
    ) -> NodeId {
        self.append(signature, operands, immediates, site)
    }

    /// An instance of [`push`](Self::push) without loops, which all ops with these counts share.
    #[inline(never)]
    pub fn push_fixed<const N: usize, const M: usize>(
        &mut self,
        signature: SignatureId,
        operands: [NodeId; N],
        immediates: [usize; M],
        site: CallSite,
    ) -> NodeId {
        self.append(signature, &operands, &immediates, site)
    }

    #[inline(always)]
    fn append(
        &mut self,
        signature_id: SignatureId,
        operands: &[NodeId],
        immediates: &[usize],
        site: CallSite,
    ) -> NodeId {
        let (signature, tape) = (self.signatures.get(signature_id), &mut self.tape);
        debug_assert_eq!(immediates.len(), signature.immediates);
        let id = tape.nodes.len() as NodeId;
        if signature.is_shared {
            if tape.shared.len() <= signature_id as usize {
                tape.shared.resize(self.signatures.len(), None);
            }
            match &mut tape.shared[signature_id as usize] {
                Some(recorded) => return *recorded,
                vacant => *vacant = Some(id),
            }
        }
        let Tape { nodes, operand_ids, immediates: all_immediates, task_graph, cse_table, is_trace, .. } =
            tape;
        let (first_operand, arity, first_immediate) =
            (operand_ids.len() as u32, operands.len() as u32, all_immediates.len() as u32);
        for &immediate in immediates {
            all_immediates.push(immediate);
        }
        for &operand in operands {
            operand_ids.push(operand);
        }
        let mut locations = operands.iter().map(|&operand| &nodes[operand as usize].location);
        let request =
            TaskRequest { node: id, signature: signature_id, immediates: all_immediates, first_immediate };
        let location = match signature.value_source {
            ValueSource::Computed(_) => {
                let uses_cse = signature.is_cse_candidate && self.is_cse_enabled && !*is_trace;
                task_graph.add(request, locations, uses_cse.then_some(cse_table))
            }
            ValueSource::View { step, whole } => {
                let base = *locations.next().expect("a view has an operand");
                ValueLocation {
                    offset: base.offset + step * immediates[0],
                    whole: base.whole && whole,
                    ..base
                }
            }
            ValueSource::Detach => {
                ValueLocation { is_detached: true, ..*locations.next().expect("a detach has an operand") }
            }
            ValueSource::Stored => task_graph.add_leaf(request, immediates[0]),
            ValueSource::Parameter(_) | ValueSource::Placeholder => task_graph.add_leaf(request, 0),
        };
        let (type_id, class) = (signature.type_id, signature.class);
        // Unlike `push`, this constructs the node directly in the vector.
        nodes.extend(std::iter::once_with(|| Node {
            signature: signature_id,
            type_id,
            class,
            location,
            first_operand,
            arity,
            first_immediate,
            site,
        }));
        id
    }

    /// Appends a node without a value, for an argument of a traced block.
    pub fn push_argument(&mut self, type_id: TensorTypeId, site: CallSite) -> NodeId {
        let id = self.push_placeholder("argument", site);
        self.tape.nodes[id as usize].type_id = type_id;
        id
    }

    /// Keeps `error` for the next read, if it is the first. Recording can continue with the returned node.
    pub fn record_error(&mut self, error: Error, site: CallSite) -> NodeId {
        self.tape.is_closed |= matches!(error.fault(), Fault::OutOfMemory(_) | Fault::TapeFull);
        self.error.get_or_insert(error);
        self.get_error_node(site)
    }

    /// Returns the scalar that is the result of all failed ops, so that a full tape does not grow.
    pub fn get_error_node(&mut self, site: CallSite) -> NodeId {
        let id = self.tape.error_node.unwrap_or_else(|| self.push_placeholder("refused", site));
        *self.tape.error_node.insert(id)
    }

    fn push_placeholder(&mut self, name: &'static str, site: CallSite) -> NodeId {
        let signature =
            self.signatures.add(name, LoweredOp::new(Default::default(), ValueSource::Placeholder), &[]);
        self.push(signature, &[], &[], site)
    }
}
