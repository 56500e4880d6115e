//! The tape: flat arrays that keep their capacity from step to step.

use std::cell::OnceCell;

use lockgrad_kernels::Room;

use super::tasks::CseTable;
use super::{TaskGraph, ValueLocation};
use crate::error::CallSite;
use crate::ir::{NodeClass, SignatureId, SignatureTable, TensorTypeId};
use crate::{Fault, MAX_NODES};

/// The index of a node on its tape.
pub(crate) type NodeId = u32;

/// The spare capacity for nodes that are recorded without a check: an error node, or the arguments of a block.
const SPARE_CAPACITY: usize = 64;

#[inline(always)]
fn has_capacity<T>(list: &Vec<T>, count: usize) -> bool {
    list.len() + count + SPARE_CAPACITY <= list.capacity()
}

#[derive(Clone, Copy)]
pub(crate) struct Node {
    pub signature: SignatureId,
    pub type_id: TensorTypeId,
    pub class: NodeClass,
    pub location: ValueLocation,
    pub first_operand: u32,
    pub arity: u32,
    pub first_immediate: u32,
    pub site: CallSite,
}

/// The size of the values of the first `task_count` tasks, without the batch-invariant ones.
#[derive(Clone, Copy, Default)]
pub(crate) struct TapeSize {
    pub task_count: usize,
    pub element_count: usize,
    pub max_depth: u32,
    /// The largest number of elements at one depth, which estimates the peak of a pass that keeps no values.
    pub max_level_size: usize,
}

#[derive(Default)]
pub(crate) struct Tape {
    pub nodes: Vec<Node>,
    /// The operands of all nodes, concatenated.
    pub operand_ids: Vec<NodeId>,
    /// The labels, indices and random keys of all nodes, concatenated.
    pub immediates: Vec<usize>,
    pub task_graph: TaskGraph,
    size: TapeSize,
    /// The number of elements at each depth, modulo the length.
    level_sizes: Vec<usize>,
    /// For each node, how many of the first `counted_operands` operands refer to it, since the last backward pass.
    lock_counts: Vec<u32>,
    counted_operands: usize,
    /// The outputs of the last backward pass.
    losses: Vec<NodeId>,
    lossed: OnceCell<Vec<bool>>,
    /// For each batch-invariant signature, its only node on this tape.
    pub shared: Vec<Option<NodeId>>,
    pub(super) cse_table: CseTable,
    /// Whether it failed to grow, perhaps between the nodes of one op. All later ops then fail without being lowered.
    pub is_closed: bool,
    pub(super) error_node: Option<NodeId>,
    /// Whether this tape traces the function of a block, and so has no values.
    pub is_trace: bool,
    /// Whether gradients were recorded on it as nodes.
    pub has_gradients: bool,
}

impl Tape {
    #[inline]
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    #[inline]
    pub fn operands(&self, node: &Node) -> &[NodeId] {
        &self.operand_ids[node.first_operand as usize..][..node.arity as usize]
    }

    #[inline]
    pub fn immediates(&self, node: &Node, count: usize) -> &[usize] {
        &self.immediates[node.first_immediate as usize..][..count]
    }

    #[inline(always)]
    pub(super) fn has_capacity(&self, [nodes, operands, immediates]: [usize; 3]) -> bool {
        !self.is_closed
            && has_capacity(&self.nodes, nodes)
            && has_capacity(&self.operand_ids, operands)
            && has_capacity(&self.immediates, immediates)
    }

    #[cold]
    pub(super) fn grow(&mut self, [nodes, operands, immediates]: [usize; 3]) -> Result<(), Fault> {
        /// Capacities are powers of two, so none exceeds the limit.
        fn grow<T>(list: &mut Vec<T>, count: usize) -> Result<usize, Fault> {
            let capacity = (list.len() + count + SPARE_CAPACITY).next_power_of_two();
            if capacity > MAX_NODES {
                return Err(Fault::TapeFull);
            }
            list.try_make_room(capacity - list.len())?;
            Ok(list.capacity())
        }
        if self.is_closed {
            return Err(Fault::TapeFull);
        }
        grow(&mut self.immediates, immediates)?;
        Ok(self
            .task_graph
            .try_reserve(grow(&mut self.nodes, nodes)?, grow(&mut self.operand_ids, operands)?)?)
    }

    /// Returns the number of operand slots that refer to a node, among those recorded since the last backward pass. The
    /// scheduler has its own lock counts, on tasks, so these are computed only on request.
    pub fn count_locks(&mut self, id: NodeId) -> usize {
        self.lock_counts.resize(self.nodes.len(), 0);
        for &operand in &self.operand_ids[self.counted_operands..] {
            self.lock_counts[operand as usize] += 1;
        }
        self.counted_operands = self.operand_ids.len();
        self.lock_counts[id as usize] as usize
    }

    /// Returns the size of all tasks. It takes time only for those that were recorded since the last call.
    pub fn measure_size(&mut self, signatures: &SignatureTable) -> TapeSize {
        const LEVEL_COUNT: usize = 1024;
        let (TapeSize { task_count, element_count, max_depth, max_level_size }, tasks) =
            (&mut self.size, &self.task_graph.tasks);
        for task in &tasks[std::mem::replace(task_count, tasks.len())..] {
            let signature = signatures.get(task.signature);
            let (size, level) =
                (if signature.is_shared { 0 } else { signature.size }, task.depth as usize % LEVEL_COUNT);
            if self.level_sizes.len() <= level {
                self.level_sizes.resize(level + 1, 0);
            }
            self.level_sizes[level] = self.level_sizes[level].saturating_add(size);
            *max_level_size = self.level_sizes[level].max(*max_level_size);
            *element_count = element_count.saturating_add(size);
            *max_depth = task.depth.max(*max_depth);
        }
        self.size
    }

    /// Registers a backward pass from `losses`, which releases all locks.
    pub fn set_losses(&mut self, losses: &[NodeId]) {
        self.lock_counts.clear();
        self.losses.clear();
        self.losses.extend(losses);
        (self.counted_operands, self.lossed) = (self.operand_ids.len(), OnceCell::new());
    }

    /// For each node, whether the losses of the last backward pass depend on it. Later nodes may have no entry.
    pub fn lossed(&self) -> &[bool] {
        self.lossed.get_or_init(|| self.find_ancestors(&self.losses, |node| node.class != NodeClass::Detach))
    }

    /// Prevents new nodes from being merged with the existing ones.
    pub fn reset_cse(&mut self) {
        self.cse_table.reset(&self.task_graph);
    }

    /// For each node, whether one of `outputs` depends on it through nodes that satisfy `is_traversed`.
    pub fn find_ancestors(&self, outputs: &[NodeId], is_traversed: impl Fn(&Node) -> bool) -> Vec<bool> {
        let mut is_reached = vec![false; self.nodes.len()];
        outputs.iter().for_each(|&output| is_reached[output as usize] = true);
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if is_reached[id] && is_traversed(node) {
                self.operands(node).iter().for_each(|&operand| is_reached[operand as usize] = true);
            }
        }
        is_reached
    }

    /// Gives the nodes from index `first` on, which the library recorded for `cause`, the call site of `cause`.
    pub fn copy_site(&mut self, cause: NodeId, first: usize) {
        let site = self.node(cause).site;
        self.nodes[first..].iter_mut().for_each(|node| node.site = site);
    }

    pub fn clear(&mut self) {
        self.nodes.clear();
        self.operand_ids.clear();
        self.immediates.clear();
        self.task_graph.clear();
        self.shared.clear();
        self.level_sizes.clear();
        (self.is_closed, self.error_node) = (false, None);
        self.set_losses(&[]);
        self.reset_cse();
        (self.size, self.is_trace, self.has_gradients) = (TapeSize::default(), false, false);
    }
}
