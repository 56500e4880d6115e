//! The cached traces of blocks: the nodes that one call records.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashTable;
use lockgrad_kernels::Shape;

use super::NodeId;
use crate::ir::{TensorTypeId, TraceEntry};

pub(crate) struct Trace {
    pub block: u64,
    pub training: bool,
    pub arguments: Vec<TensorTypeId>,
    pub entries: Vec<TraceEntry>,
    /// The numbers of nodes, operands and immediates of the entries.
    pub capacity: [usize; 3],
    pub outputs: Vec<usize>,
    /// The slot of each captured parameter, and whether that was frozen.
    pub captured: Vec<(usize, bool)>,
    /// False if the function takes a gradient, which depends on the nodes before the block. Each call is then recorded.
    pub is_replayable: bool,
    /// `None` if the block cannot be recomputed.
    pub summary: OnceCell<Option<TraceSummary>>,
}

/// What the recomputation of a block needs to know about its trace.
#[derive(Clone)]
pub(crate) struct TraceSummary {
    /// The index and the shape of each output, grouped by the operands that get a gradient from it. Operands are
    /// numbered through the arguments and then the captured parameters.
    pub output_groups: BTreeMap<BTreeSet<usize>, Vec<(usize, Shape)>>,
    /// The slots of the captured parameters.
    pub captured: Vec<usize>,
    pub mask_count: u64,
    pub has_loss: bool,
}

#[derive(Default)]
pub(crate) struct TraceCache {
    pub traces: Vec<Trace>,
    indices_by_hash: HashTable<(u64, usize)>,
    /// Scratch space for the nodes of the call that is being replayed.
    pub nodes: Vec<NodeId>,
    estimated_bytes: usize,
}

impl TraceCache {
    #[inline]
    pub fn find(&self, hash: u64, matches: impl Fn(&Trace) -> bool) -> Option<usize> {
        self.indices_by_hash.find(hash, |&(_, index)| matches(&self.traces[index])).map(|entry| entry.1)
    }

    /// Returns the index of `trace`.
    pub fn insert(&mut self, hash: u64, trace: Trace) -> usize {
        let [_, operand_count, immediate_count] = trace.capacity;
        let literal_bytes: usize = trace.entries.iter().map(|entry| size_of_val(&entry.literal[..])).sum();
        self.estimated_bytes += 2 * (size_of::<Trace>() + size_of_val(&trace.entries[..]))
            + (operand_count + immediate_count) * size_of::<usize>()
            + literal_bytes;
        self.indices_by_hash.insert_unique(hash, (hash, self.traces.len()), |entry| entry.0);
        self.traces.push(trace);
        self.traces.len() - 1
    }

    pub fn estimate_bytes(&self) -> usize {
        self.estimated_bytes
    }
}
