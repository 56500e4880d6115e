//! The liveness of values, over the forward and the backward pass together.
//!
//! The values of one batch share an allocation. It is freed after the last forward command that reads it or, if a
//! gradient depends on it, after the last such backward command. A freed value that is needed again is recomputed.

use std::ops::Range;

use lockgrad_kernels::Room;

use super::allocator::align;
use crate::ir::{Signature, SignatureTable};
use crate::record::{TaskGraph, TaskId, ValueLocation};

const NO_ALLOCATION: u32 = u32::MAX;

/// The reasons to keep a value.
#[derive(Clone, Copy, Default)]
struct Uses {
    /// The number of operand slots, of recorded tasks that are not yet computed, that refer to it.
    forward_count: u32,
    /// The same for the slots that refer only to its saved data, as the running statistics of batch norm do.
    saved_forward_count: u32,
    /// The number of reads in the backward pass that is being planned.
    backward_count: u32,
    /// Whether the gradient of any recorded task depends on it.
    is_needed_by_backward: bool,
    /// Whether it must stay until the end of the tape.
    is_pinned: bool,
}

impl Uses {
    #[inline]
    fn get_forward_count(
        &mut self,
        (task_graph, signatures): (&TaskGraph, &SignatureTable),
        operand: &ValueLocation,
    ) -> &mut u32 {
        let is_saved_data = operand.is_detached && !operand.is_leaf && {
            let signature = signatures.get(task_graph.task(operand.task).signature);
            operand.offset >= signature.size - signature.saved
        };
        if is_saved_data { &mut self.saved_forward_count } else { &mut self.forward_count }
    }
}

struct Allocation {
    range: Range<usize>,
    /// What a single node has saved after its result, if only that must stay for its backward pass.
    saved_range: Range<usize>,
    uses: Uses,
    is_freed: bool,
}

#[derive(Default)]
pub(super) struct Liveness {
    /// For each registered task, the index of its allocation, and its uses until it has one.
    tasks: Vec<(u32, Uses)>,
    allocations: Vec<Allocation>,
}

impl Liveness {
    pub fn clear(&mut self) {
        self.tasks.clear();
        self.allocations.clear();
    }

    /// Whether any value of this tape can have been freed.
    pub fn is_active(&self) -> bool {
        !self.allocations.is_empty()
    }

    #[inline]
    fn get_allocation(&self, task: TaskId) -> Option<&Allocation> {
        self.allocations.get(self.tasks.get(task as usize)?.0 as usize)
    }

    fn get_uses(&mut self, task: TaskId) -> &mut Uses {
        let (index, own_uses) = &mut self.tasks[task as usize];
        self.allocations.get_mut(*index as usize).map_or(own_uses, |allocation| &mut allocation.uses)
    }

    #[inline]
    pub fn is_freed(&self, task: TaskId) -> bool {
        self.get_allocation(task).is_some_and(|allocation| allocation.is_freed)
    }

    pub fn is_saved_data_freed(&self, task: TaskId) -> bool {
        self.get_allocation(task)
            .is_some_and(|allocation| allocation.is_freed && allocation.saved_range.is_empty())
    }

    /// Counts the uses by the tasks that were recorded since the last call.
    pub fn register_new_tasks(
        &mut self,
        graph @ (task_graph, signatures): (&TaskGraph, &SignatureTable),
        is_computed: impl Fn(TaskId) -> bool,
        has_backward: bool,
    ) {
        let first_new = self.tasks.len() as TaskId;
        self.tasks.set_length(task_graph.tasks.len(), (NO_ALLOCATION, Uses::default()));
        for id in first_new..self.tasks.len() as TaskId {
            let task = task_graph.task(id);
            for (index, operand) in task_graph.operands(task).iter().enumerate() {
                let uses = self.get_uses(operand.task);
                *uses.get_forward_count(graph, operand) += u32::from(!is_computed(id));
                uses.is_needed_by_backward |=
                    has_backward && signatures.get(task.signature).get_backward_reads().operands[index];
            }
        }
    }

    pub fn pin(&mut self, task: TaskId) {
        self.get_uses(task).is_pinned = true;
    }

    /// Detaches a task that is being recomputed from its freed allocation.
    pub fn remove_allocation(&mut self, task: TaskId) {
        self.tasks.get_mut(task as usize).into_iter().for_each(|entry| entry.0 = NO_ALLOCATION);
    }

    /// Registers the allocation `range` of a batch of `tasks`, of which the first has this `signature`.
    pub fn add_allocation(
        &mut self,
        tasks: &[TaskId],
        signature: &Signature,
        mut range: Range<usize>,
        has_backward: bool,
    ) {
        let mut uses = Uses::default();
        for &task in tasks {
            let (index, task_uses) = &mut self.tasks[task as usize];
            *index = self.allocations.len() as u32;
            uses.forward_count += task_uses.forward_count;
            uses.saved_forward_count += task_uses.saved_forward_count;
            uses.is_needed_by_backward |= task_uses.is_needed_by_backward;
            uses.is_pinned |= task_uses.is_pinned;
        }
        let mut saved_range = range.end..range.end;
        if has_backward {
            let reads = signature.get_backward_reads();
            if reads.saved && !reads.result && tasks.len() == 1 && signature.saved > 0 {
                // The cache line that contains the end of the result stays with the saved data.
                let result_len = align(signature.size - signature.saved + 1) - align(1);
                range.end = range.start.saturating_add(result_len);
                saved_range.start = range.end;
            } else {
                uses.is_needed_by_backward |= reads.result || reads.saved;
            }
        }
        self.allocations.make_room(1);
        self.allocations.push(Allocation { range, saved_range, uses, is_freed: false });
    }

    /// Ends a forward use of `operand`. Returns the memory that becomes free.
    pub fn end_forward_use(
        &mut self,
        graph: (&TaskGraph, &SignatureTable),
        operand: &ValueLocation,
    ) -> Option<Range<usize>> {
        let uses = self.get_uses(operand.task);
        *uses.get_forward_count(graph, operand) -= 1;
        if uses.is_needed_by_backward { None } else { self.free_if_dead(operand.task) }
    }

    pub fn add_backward_use(&mut self, task: TaskId) {
        self.get_uses(task).backward_count += 1;
    }

    /// Ends a backward use of `task`. Returns the memory that becomes free.
    pub fn end_backward_use(&mut self, task: TaskId) -> Option<Range<usize>> {
        self.get_uses(task).backward_count -= 1;
        self.free_if_dead(task)
    }

    /// Ends the use of what `task` has saved, if that has a range of its own. Returns the memory that becomes free.
    pub fn end_saved_use(&mut self, task: TaskId) -> Option<Range<usize>> {
        let allocation = self.allocations.get_mut(self.tasks[task as usize].0 as usize)?;
        let saved_range = std::mem::take(&mut allocation.saved_range);
        if !allocation.is_freed {
            // From now on, the saved data is freed with the result.
            allocation.range.end += saved_range.len();
        }
        Some(saved_range).filter(|range| allocation.is_freed && !range.is_empty())
    }

    fn free_if_dead(&mut self, task: TaskId) -> Option<Range<usize>> {
        let allocation = self.allocations.get_mut(self.tasks[task as usize].0 as usize)?;
        let Uses { forward_count, saved_forward_count, backward_count, is_pinned, .. } = allocation.uses;
        let has_reader = forward_count + backward_count > 0
            || saved_forward_count > 0 && allocation.saved_range.is_empty();
        let is_dead = !has_reader && !is_pinned && !allocation.is_freed;
        allocation.is_freed |= is_dead;
        Some(allocation.range.clone()).filter(|range| is_dead && !range.is_empty())
    }
}
