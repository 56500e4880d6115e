//! The addresses of a tape's gradients in the arena, and which of them have been written.

use lockgrad_kernels::Room;

use crate::ir::SignatureId;
use crate::record::{TaskGraph, TaskId, ValueLocation};

pub(super) const UNASSIGNED: usize = usize::MAX;
pub(super) const UNWRITTEN: u32 = 0;
pub(super) const WRITTEN: u32 = 1;

#[derive(Clone, Copy)]
pub(super) struct GradientEntry {
    /// The number to add to a [`ValueLocation::offset`]. For a leaf, whose offset is absolute, the sum wraps.
    pub address: usize,
    /// `UNWRITTEN`, `WRITTEN`, or the ID of the command that overwrites it.
    pub writer: u32,
    /// A copy of the task's signature, which saves a cache miss for each zero fill.
    pub signature: SignatureId,
}

/// There is one for gradients and one for curvatures. The entries of leaves last until the end of the tape, and the
/// others for one pass.
#[derive(Default)]
pub(crate) struct GradientLayout {
    /// For each task.
    pub(super) entries: Vec<GradientEntry>,
    /// The leaves that have an address.
    pub(super) leaves: Vec<TaskId>,
    /// The number of commands that have been planned on this tape.
    pub(super) command_count: u32,
}

impl GradientLayout {
    pub fn begin_tape(&mut self) {
        self.entries.clear();
        self.leaves.clear();
        self.command_count = 0;
    }

    /// Makes the gradients of all leaves zero.
    pub fn clear_leaves(&mut self) {
        self.leaves.iter().for_each(|&leaf| self.entries[leaf as usize].writer = UNWRITTEN);
    }

    /// Returns the offset of a leaf's gradient, unless that is zero.
    pub fn find_leaf(&self, location: &ValueLocation) -> Option<usize> {
        let entry = self.entries.get(location.task as usize).filter(|entry| entry.writer != UNWRITTEN)?;
        Some(entry.address.wrapping_add(location.offset))
    }

    pub(super) fn register_new_tasks(&mut self, task_graph: &TaskGraph) {
        let new_tasks = &task_graph.tasks[self.entries.len()..];
        self.entries.make_room(new_tasks.len());
        self.entries.extend(new_tasks.iter().map(|task| GradientEntry {
            address: UNASSIGNED,
            writer: UNWRITTEN,
            signature: task.signature,
        }));
    }
}
