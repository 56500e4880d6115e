//! Scheduling by lock counts.
//!
//! The traversal runs backward from the outputs. A task is *ready* when its last lock is released, and the ready tasks
//! of one signature form a batch. That is the order of the backward pass, and its reverse is the forward order. The
//! traversal needs no lists of consumers, and never visits a dead branch.
//!
//! The only choice is which ready signature goes next:
//!
//! 1. one whose tasks are all ready, since waiting cannot make its batch larger;
//! 2. one without a weight, since it is cheap to split and may unlock more rows for one with a weight, unless it reads
//!    only parameters, as a lookup does;
//! 3. the one with the greatest mean depth, so that tasks that can wait, such as the input projections of a recurrence,
//!    accumulate into one batch.

mod ready_queue;
#[cfg(test)]
mod tests;

use std::ops::Range;

use lockgrad_kernels::Room;

use self::ready_queue::{Locks, ReadyQueue, Traversal};
use crate::ir::{SignatureId, SignatureTable};
use crate::record::{TaskGraph, TaskId, ValueLocation};

/// All scheduled tasks that have one [row signature](crate::ir::Signature::row_signature).
#[derive(Clone, Copy, Default)]
pub(crate) struct Group {
    pub signature: SignatureId,
    /// Whether any task has several rows, and so another signature than the group.
    pub is_multi_row: bool,
    /// The index of its first task in [`Schedule::tasks`].
    first_task: u32,
    pub len: u32,
    /// The index of its first column in [`Schedule::operands`].
    first_operand: usize,
    arity: usize,
    /// The number of its tasks that have become ready, and of those that are in a batch.
    ready_count: u32,
    batched_count: u32,
    total_depth: u64,
    priority: u32,
}

/// A range of a group's tasks, none of which depends on another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Batch {
    pub group: u32,
    pub start: u32,
    pub end: u32,
}

impl Batch {
    #[inline]
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Default)]
pub(crate) struct Schedule {
    /// Ordered by group.
    tasks: Vec<TaskId>,
    /// For each group, a column for each operand, with an entry for each task.
    operands: Vec<ValueLocation>,
    pub groups: Vec<Group>,
    /// In backward order.
    pub batches: Vec<Batch>,
}

impl Schedule {
    pub fn get_all_tasks(&self) -> &[TaskId] {
        &self.tasks
    }

    #[inline(always)]
    pub fn get_group(&self, batch: Batch) -> &Group {
        &self.groups[batch.group as usize]
    }

    /// Returns a range of all tasks of the group with this `index`.
    #[inline(always)]
    pub fn get_whole_group(&self, index: u32) -> Batch {
        Batch { group: index, start: 0, end: self.groups[index as usize].len }
    }

    #[inline(always)]
    pub fn get_tasks(&self, batch: Batch) -> &[TaskId] {
        &self.tasks[self.get_group(batch).first_task as usize..][batch.range()]
    }

    /// Returns operand number `column` of each task of `batch`.
    #[inline(always)]
    pub fn get_operands(&self, batch: Batch, column: usize) -> &[ValueLocation] {
        let group = self.get_group(batch);
        &self.operands[group.first_operand + column * group.len as usize..][batch.range()]
    }
}

#[derive(Default)]
pub(crate) struct Scheduler {
    queue: ReadyQueue,
    /// For each task that existed at the last call.
    locks: Vec<Locks>,
    stack: Vec<TaskId>,
}

impl Scheduler {
    pub fn get_schedule(&self) -> &Schedule {
        &self.queue.schedule
    }

    /// Starts a new tape, and keeps the last schedule.
    pub fn begin_tape(&mut self) {
        self.locks.clear();
    }

    /// Schedules the tasks that `outputs` depend on through values that satisfy `is_pending`.
    pub fn schedule_forward(
        &mut self,
        (task_graph, signatures): (&TaskGraph, &SignatureTable),
        outputs: &[ValueLocation],
        is_pending: impl Fn(&ValueLocation) -> bool,
        batching: bool,
    ) {
        self.count_locks((task_graph, signatures), outputs, is_pending);
        let traversal = Traversal { task_graph, locks: &mut self.locks, follows_detached: true };
        self.queue.form_batches(traversal, signatures, outputs, batching);
    }

    /// Schedules the tasks that a gradient reaches from `outputs`. Returns whether it stopped at a detached value,
    /// which the forward pass needs too.
    pub fn schedule_backward(
        &mut self,
        (task_graph, signatures): (&TaskGraph, &SignatureTable),
        outputs: &[ValueLocation],
        batching: bool,
    ) -> bool {
        let mut has_detached = false;
        self.count_locks((task_graph, signatures), outputs, |location| {
            has_detached |= location.is_detached && !location.is_leaf;
            !location.is_detached && !location.is_leaf
        });
        let traversal = Traversal { task_graph, locks: &mut self.locks, follows_detached: false };
        self.queue.form_batches(traversal, signatures, outputs, batching);
        has_detached
    }

    /// Locks each task once for each path edge that satisfies `is_followed`, and assigns it to a group.
    ///
    /// New tasks are scanned in reverse order, which is faster than a search. Older ones are found by depth-first
    /// search, so repeated passes over one tape take linear time.
    #[inline(always)]
    fn count_locks(
        &mut self,
        (task_graph, signatures): (&TaskGraph, &SignatureTable),
        outputs: &[ValueLocation],
        mut is_followed: impl FnMut(&ValueLocation) -> bool,
    ) {
        let Scheduler { queue, locks, stack } = self;
        queue.reset(signatures);
        let first_new = locks.len() as TaskId;
        locks.set_length(task_graph.tasks.len(), Locks::default());
        let (mut new_tasks, mut operands) = (first_new..locks.len() as TaskId, outputs);
        loop {
            for &ValueLocation { task, .. } in operands.iter().filter(|location| is_followed(location)) {
                locks[task as usize].count += 1;
                if task < first_new && locks[task as usize].count == 1 {
                    stack.make_room(1);
                    stack.push(task);
                }
            }
            let next = new_tasks.rfind(|&id| locks[id as usize].count > 0).or_else(|| stack.pop());
            let Some(id) = next else { break };
            locks[id as usize].group = queue.register_task(task_graph.task(id), signatures);
            operands = task_graph.operands(task_graph.task(id));
        }
    }
}
