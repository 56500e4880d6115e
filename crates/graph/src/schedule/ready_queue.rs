//! The second phase of scheduling: releasing locks, and forming batches of the tasks that become ready.

use std::collections::BinaryHeap;

use lockgrad_kernels::Room;

use super::{Batch, Group, Schedule};
use crate::ir::{SignatureId, SignatureTable};
use crate::record::{Task, TaskGraph, TaskId, ValueLocation};

const NO_GROUP: u32 = u32::MAX;

/// The lock count of a task, which is 0 between calls, and the index of its group.
#[derive(Clone, Copy, Default)]
pub(super) struct Locks {
    pub count: u32,
    pub group: u32,
}

pub(super) struct Traversal<'a> {
    pub task_graph: &'a TaskGraph,
    /// Each output holds one lock too.
    pub locks: &'a mut [Locks],
    pub follows_detached: bool,
}

/// The schedule under construction, and the groups that have ready tasks.
#[derive(Default)]
pub(super) struct ReadyQueue {
    pub schedule: Schedule,
    group_by_signature: Vec<u32>,
    /// The signatures that have a group.
    signatures: Vec<SignatureId>,
    /// Each entry has a priority in its high half, and a group in its low half.
    heap: MaxHeap,
}

/// A binary heap that keeps its maximum outside. In a chain of tasks there is never a second entry.
#[derive(Default)]
struct MaxHeap {
    max: Option<u64>,
    others: BinaryHeap<u64>,
}

impl MaxHeap {
    #[inline(always)]
    fn push(&mut self, entry: u64) {
        match self.max.or(self.others.peek().copied()) {
            Some(max) if max > entry => self.others.push(entry),
            _ => self.max.replace(entry).into_iter().for_each(|previous| self.others.push(previous)),
        }
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<u64> {
        self.max.take().or_else(|| self.others.pop())
    }
}

impl ReadyQueue {
    pub fn reset(&mut self, signatures: &SignatureTable) {
        self.signatures
            .drain(..)
            .for_each(|signature| self.group_by_signature[signature as usize] = NO_GROUP);
        self.group_by_signature.resize(signatures.len(), NO_GROUP);
        self.schedule.groups.clear();
        self.schedule.batches.clear();
    }

    /// Counts a task that the traversal will reach, and returns the index of its group.
    #[inline(always)]
    pub fn register_task(&mut self, task: &Task, signatures: &SignatureTable) -> u32 {
        let index = match self.group_by_signature[task.signature as usize] {
            NO_GROUP => {
                self.get_or_create_group(task.signature, signatures.get(task.signature).row_signature)
            }
            index => index,
        };
        let group = &mut self.schedule.groups[index as usize];
        group.len += 1;
        group.total_depth += u64::from(task.depth);
        index
    }

    fn get_or_create_group(&mut self, signature: SignatureId, row_signature: SignatureId) -> u32 {
        let (groups, index) =
            (&mut self.schedule.groups, &mut self.group_by_signature[row_signature as usize]);
        if *index == NO_GROUP {
            *index = groups.len() as u32;
            groups.push(Group { signature: row_signature, ..Group::default() });
        }
        let index = *index;
        groups[index as usize].is_multi_row |= signature != row_signature;
        self.group_by_signature[signature as usize] = index;
        self.signatures.extend([signature, row_signature]);
        index
    }

    pub fn form_batches(
        &mut self,
        mut traversal: Traversal,
        signatures: &SignatureTable,
        outputs: &[ValueLocation],
        batching: bool,
    ) {
        let (mut task_count, mut operand_count) = (0, 0);
        for group in &mut self.schedule.groups {
            let signature = signatures.get(group.signature);
            // The bits of a positive float are ordered like its value, and the top bit is 0.
            let mean_depth = (group.total_depth as f32 / group.len as f32).to_bits();
            group.priority = u32::from(signature.is_high_priority) << 31 | mean_depth;
            (group.first_task, group.first_operand, group.arity) =
                (task_count, operand_count, signature.slots.len());
            task_count += group.len;
            operand_count += group.arity * group.len as usize;
        }
        self.schedule.batches.make_room(task_count as usize);
        self.schedule.tasks.set_length(task_count as usize, 0);
        self.schedule.operands.set_length(operand_count, ValueLocation::default());

        outputs.iter().for_each(|&output| self.release_lock(&mut traversal, output));
        while let Some(entry) = self.heap.pop() {
            let index = entry as u32;
            let group = &mut self.schedule.groups[index as usize];
            let Group {
                first_task, len, first_operand, arity, batched_count: start, ready_count: end, ..
            } = *group;
            group.batched_count = end;
            if !batching {
                self.schedule.batches.extend((start..end).map(|start| Batch {
                    group: index,
                    start,
                    end: start + 1,
                }));
            } else if start < end {
                self.schedule.batches.push(Batch { group: index, start, end });
            }
            // The operands are loaded first: with no branch between the loads, their cache misses overlap.
            let get_index = |column: usize, row: u32| first_operand + column * len as usize + row as usize;
            for row in start..end {
                let task = traversal.task_graph.task(self.schedule.tasks[(first_task + row) as usize]);
                for (column, &operand) in traversal.task_graph.operands(task).iter().enumerate() {
                    self.schedule.operands[get_index(column, row)] = operand;
                }
            }
            for column in 0..arity {
                for index in get_index(column, start)..get_index(column, end) {
                    self.release_lock(&mut traversal, self.schedule.operands[index]);
                }
            }
        }
        debug_assert!(self.schedule.groups.iter().all(|group| group.batched_count == group.len));
    }

    #[inline(always)]
    fn release_lock(&mut self, traversal: &mut Traversal, location: ValueLocation) {
        if location.is_detached && !traversal.follows_detached {
            return;
        }
        // A leaf has no lock. Nor, in a forward schedule, has a value that is already computed.
        let locks = &mut traversal.locks[location.task as usize];
        let is_last = locks.count == 1;
        locks.count = locks.count.saturating_sub(1);
        if is_last {
            self.push_ready_task(location.task, locks.group);
        }
    }

    #[inline(always)]
    fn push_ready_task(&mut self, id: TaskId, group_index: u32) {
        let group = &mut self.schedule.groups[group_index as usize];
        self.schedule.tasks[(group.first_task + group.ready_count) as usize] = id;
        group.ready_count += 1;
        let is_complete = group.ready_count == group.len;
        if is_complete || group.ready_count == group.batched_count + 1 {
            let priority = if is_complete { u32::MAX } else { group.priority };
            self.heap.push(u64::from(priority) << 32 | u64::from(group_index));
        }
    }
}
