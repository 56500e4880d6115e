//! The plan cache: a tape with the task graph of the previous one reuses its plan.

use lockgrad_kernels::Room;
use smallvec::SmallVec;

use super::GradientLayout;
use super::value_layout::ValueLayout;
use crate::ir::TensorTypeId;
use crate::record::{TaskGraph, ValueLocation};

/// What the first backward pass of a tape depends on, besides the task graph.
#[derive(PartialEq, Eq)]
pub(super) struct PlanKey {
    /// The location and the type of each output, and the offset of its seed.
    pub seeds: SmallVec<(ValueLocation, TensorTypeId, usize), 8>,
    /// The number of elements that the constants occupy.
    pub constant_len: usize,
    pub batching: bool,
}

/// The state of the planner after it made the current plan.
#[derive(Default)]
pub(super) struct PlanCache {
    key: Option<PlanKey>,
    task_graph: TaskGraph,
    addresses: Vec<usize>,
    arena_lens: (usize, usize),
    gradients: GradientLayout,
    /// The number of tasks of the last tape that was planned.
    previous_task_count: usize,
}

impl PlanCache {
    pub fn invalidate(&mut self) {
        self.key = None;
    }

    /// Stores the state for a new plan. If its tape differs in length from the previous one, a copy is unlikely to be
    /// used.
    pub fn insert(
        &mut self,
        key: PlanKey,
        task_graph: &TaskGraph,
        values: &ValueLayout,
        gradients: &GradientLayout,
    ) {
        if std::mem::replace(&mut self.previous_task_count, task_graph.tasks.len()) == task_graph.tasks.len()
        {
            self.task_graph.copy_from(task_graph);
            copy_list(&mut self.addresses, &values.addresses);
            copy_leaves(&mut self.gradients, gradients);
            (self.key, self.arena_lens) = (Some(key), (values.allocator.len, values.allocator.previous_peak));
        }
    }

    /// Restores the state, and returns true, if the current plan is valid for this tape. The task graph is compared in
    /// full.
    pub fn restore(
        &self,
        key: &PlanKey,
        task_graph: &TaskGraph,
        values: &mut ValueLayout,
        gradients: &mut GradientLayout,
    ) -> bool {
        let is_hit = self.key.as_ref() == Some(key) && self.task_graph == *task_graph;
        if is_hit {
            copy_list(&mut values.addresses, &self.addresses);
            copy_leaves(gradients, &self.gradients);
            (values.allocator.len, values.allocator.previous_peak) = self.arena_lens;
        }
        is_hit
    }
}

fn copy_list<T: Copy>(target: &mut Vec<T>, source: &[T]) {
    target.clear();
    target.make_room(source.len());
    target.extend_from_slice(source);
}

/// Copies the entries up to the last leaf, which are those that outlast a pass.
fn copy_leaves(target: &mut GradientLayout, source: &GradientLayout) {
    let len = source.leaves.iter().max().map_or(0, |&last| last as usize + 1);
    copy_list(&mut target.entries, &source.entries[..len]);
    copy_list(&mut target.leaves, &source.leaves);
    target.command_count = source.command_count;
}
