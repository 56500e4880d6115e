//! The addresses of a tape's values, and the forward commands that compute them.

use std::ops::Range;

use lockgrad_kernels::Room;

use super::allocator::ArenaAllocator;
use super::liveness::Liveness;
use super::{Plan, PlannerInput};
use crate::ir::{Signature, SignatureId, SignatureTable, aligned_stride};
use crate::record::{TaskGraph, TaskId, ValueLocation};
use crate::schedule::{Batch, Schedule};

const UNASSIGNED: usize = usize::MAX;

#[derive(Default)]
pub(crate) struct ValueLayout {
    /// For each task. A freed value keeps its address, which only kernels that do not read it are given.
    pub(super) addresses: Vec<usize>,
    pub(super) allocator: ArenaAllocator,
    pub(super) liveness: Liveness,
    /// Whether a freed value has been needed again on this tape, which then frees no more values. Otherwise each
    /// further read could recompute all ancestors of its value.
    pub(super) has_recomputed: bool,
    /// By row signature, whether that has happened to one of its values in training. Later tapes keep those.
    is_retained: Vec<bool>,
}

impl ValueLayout {
    pub(super) fn begin_tape(&mut self) {
        self.addresses.clear();
        self.allocator.clear();
        self.liveness.clear();
        self.has_recomputed = false;
    }

    /// Takes `len` elements of the arena for a constant, and returns their offset.
    #[inline]
    pub fn allocate_constant(&mut self, len: usize) -> usize {
        self.allocator.append(len)
    }

    /// The number of elements of the arena that this tape has used.
    pub fn get_peak_len(&self) -> usize {
        self.allocator.get_peak_len()
    }

    /// Whether the value has been computed, even if it has been freed since.
    #[inline]
    pub fn was_computed(&self, location: &ValueLocation) -> bool {
        location.is_leaf
            || self.addresses.get(location.task as usize).is_some_and(|&address| address != UNASSIGNED)
    }

    /// Whether reading the value needs a forward pass.
    #[inline]
    pub fn is_pending(&self, location: &ValueLocation) -> bool {
        !self.was_computed(location) || self.liveness.is_freed(location.task)
    }

    /// Returns the offset of a value that is not pending, in its buffer.
    #[inline]
    pub fn get_offset(&self, location: &ValueLocation) -> usize {
        if location.is_leaf {
            location.offset
        } else {
            self.addresses[location.task as usize] + location.offset
        }
    }

    pub(super) fn register_new_tasks(&mut self, task_graph: &TaskGraph) {
        let new_tasks = &task_graph.tasks[self.addresses.len()..];
        self.addresses.make_room(new_tasks.len());
        self.addresses.extend(new_tasks.iter().map(|task| if task.depth == 0 { 0 } else { UNASSIGNED }));
    }

    /// Counts the uses of the new tasks, and pins `outputs` and the retained nodes.
    pub(super) fn update_liveness(&mut self, input: &PlannerInput, outputs: &[ValueLocation]) {
        let is_computed = |task: TaskId| self.addresses[task as usize] != UNASSIGNED;
        self.liveness.register_new_tasks(input.get_graph(), is_computed, input.has_backward);
        let retained = input.retained.iter().map(|&node| &input.tape.node(node).location);
        outputs.iter().chain(retained).for_each(|location| self.liveness.pin(location.task));
    }

    /// Prepares to recompute the freed values in `schedule`, if it has any.
    pub(super) fn register_recomputation(
        &mut self,
        input: &PlannerInput,
        schedule: &Schedule,
        outputs: &[ValueLocation],
    ) {
        let ((task_graph, signatures), tasks) = (input.get_graph(), schedule.get_all_tasks());
        let is_scheduled_again = |&task: &TaskId| self.addresses[task as usize] != UNASSIGNED;
        if !self.liveness.is_active() || !tasks.iter().any(is_scheduled_again) {
            return;
        }
        self.has_recomputed = true;
        if input.has_backward {
            self.is_retained.resize(signatures.len(), false);
            let new_tasks = tasks.iter().filter(|task| !is_scheduled_again(task));
            let needed =
                new_tasks.flat_map(|&task| task_graph.operands(task_graph.task(task))).chain(outputs);
            for location in needed.filter(|location| self.liveness.is_freed(location.task)) {
                let signature = signatures.get(task_graph.task(location.task).signature);
                self.is_retained[signature.row_signature as usize] = true;
            }
        }
        tasks.iter().for_each(|&task| self.liveness.remove_allocation(task));
    }

    /// Assigns an address to each task of `schedule`, and appends its commands to `plan`.
    pub(super) fn plan_commands(
        &mut self,
        input: &PlannerInput,
        schedule: &Schedule,
        frees_values: bool,
        plan: &mut Plan,
    ) {
        plan.forward.make_room(schedule.batches.len());
        for &batch in schedule.batches.iter().rev() {
            plan.forward.push(batch);
            let layout = BatchLayout::new(input.get_graph(), schedule, batch, |signature| signature.size);
            let start = match frees_values {
                true => self.allocate_batch(input, schedule, batch, layout.compute_len(), plan),
                false => self.allocator.append(layout.compute_len()),
            };
            layout.assign_addresses(start, |task, address| self.addresses[task as usize] = address);
        }
    }

    /// Allocates `len` elements for `batch`, frees its dead operands, and returns the offset.
    fn allocate_batch(
        &mut self,
        input: &PlannerInput,
        schedule: &Schedule,
        batch: Batch,
        len: usize,
        plan: &mut Plan,
    ) -> usize {
        let ((task_graph, signatures), tasks) = (input.get_graph(), schedule.get_tasks(batch));
        let (range, group) = (self.allocator.allocate(len), schedule.get_group(batch));
        let get_signature = |task| signatures.get(task_graph.task(task).signature);
        // Any later node may use a batch-invariant value, and an impure node must run only once.
        let is_pinned = |signature: &Signature| signature.is_shared || !signature.is_pure;
        let distinct_tasks = if group.is_multi_row { tasks } else { &tasks[..1] };
        if self.is_signature_retained(group.signature)
            || distinct_tasks.iter().any(|&task| is_pinned(get_signature(task)))
        {
            self.liveness.pin(tasks[0]);
        }
        self.liveness.add_allocation(tasks, get_signature(tasks[0]), range.clone(), input.has_backward);
        for column in 0..signatures.get(group.signature).slots.len() {
            for operand in schedule.get_operands(batch, column) {
                let freed = self.liveness.end_forward_use(input.get_graph(), operand);
                self.free(freed, plan);
            }
        }
        range.start
    }

    fn is_signature_retained(&self, signature: SignatureId) -> bool {
        self.is_retained.get(signature as usize) == Some(&true)
    }

    #[inline]
    pub(super) fn free(&mut self, range: Option<Range<usize>>, plan: &mut Plan) {
        if let Some(range) = range {
            plan.record_release(range.clone());
            self.allocator.free(range);
        }
    }
}

/// Lays out the values or the gradients of one batch consecutively.
pub(super) struct BatchLayout<'a, GetSize> {
    graph: (&'a TaskGraph, &'a SignatureTable),
    tasks: &'a [TaskId],
    get_size: GetSize,
    /// The stride of all tasks, unless their numbers of rows differ.
    common_stride: Option<usize>,
}

impl<'a, GetSize: Fn(&Signature) -> usize> BatchLayout<'a, GetSize> {
    #[inline(always)]
    pub fn new(
        graph: (&'a TaskGraph, &'a SignatureTable),
        schedule: &'a Schedule,
        batch: Batch,
        get_size: GetSize,
    ) -> Self {
        let group = schedule.get_group(batch);
        let common_stride =
            (!group.is_multi_row).then(|| aligned_stride(get_size(graph.1.get(group.signature))));
        BatchLayout { graph, tasks: schedule.get_tasks(batch), get_size, common_stride }
    }

    #[inline(always)]
    fn get_stride(&self, task: TaskId) -> usize {
        let (task_graph, signatures) = self.graph;
        self.common_stride.unwrap_or_else(|| {
            aligned_stride((self.get_size)(signatures.get(task_graph.task(task).signature)))
        })
    }

    #[inline(always)]
    pub fn compute_len(&self) -> usize {
        match self.common_stride {
            Some(stride) => stride.saturating_mul(self.tasks.len()),
            None => self.tasks.iter().map(|&task| self.get_stride(task)).fold(0, usize::saturating_add),
        }
    }

    #[inline(always)]
    pub fn assign_addresses(&self, mut address: usize, mut assign: impl FnMut(TaskId, usize)) {
        for &task in self.tasks {
            assign(task, address);
            address = address.wrapping_add(self.get_stride(task));
        }
    }
}
