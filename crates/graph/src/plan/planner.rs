//! The planner, which schedules what a read or a backward pass needs and builds its plan.

use lockgrad_kernels::Room;
use smallvec::SmallVec;

use super::backward::{BackwardPlanner, GradientLifetimes};
use super::cache::{PlanCache, PlanKey};
use super::value_layout::ValueLayout;
use super::{GradientLayout, Plan};
use crate::ir::{BackwardMode, SignatureTable};
use crate::record::{NodeId, Tape, TaskGraph, TaskId, ValueLocation};
use crate::schedule::{Batch, Schedule, Scheduler};

type Locations = SmallVec<ValueLocation, 8>;

/// Whether a plan reuses the memory of dead values and gradients.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MemoryReuse {
    Off,
    On,
}

pub(crate) struct PlannerInput<'a> {
    pub tape: &'a Tape,
    pub signatures: &'a SignatureTable,
    pub batching: bool,
    /// Whether a backward pass may follow a forward pass.
    pub has_backward: bool,
    /// The nodes whose values must not be freed, besides the outputs.
    pub retained: &'a [NodeId],
}

impl<'a> PlannerInput<'a> {
    #[inline(always)]
    pub(super) fn get_graph(&self) -> (&'a TaskGraph, &'a SignatureTable) {
        (&self.tape.task_graph, self.signatures)
    }

    fn locate_nodes(&self, nodes: &[NodeId]) -> Locations {
        let mut locations = Locations::new();
        lockgrad_kernels::room::need::<[ValueLocation; 2]>(nodes.len());
        locations.extend(nodes.iter().map(|&node| self.tape.node(node).location));
        locations
    }
}

/// The gradient or curvature of an `output`, which is contiguous at the offset `source` of the arena.
pub(crate) struct Seed {
    pub output: NodeId,
    pub source: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum BackwardKind<'a> {
    Gradient,
    /// A gradient pass that keeps all values.
    Inspection,
    /// A gradient pass that ends before the last batch of losses, and keeps all values and gradients.
    UpToLosses,
    Curvature,
    /// A curvature pass that starts at the losses, with their gradients from a pass of `UpToLosses`.
    LossCurvature(&'a GradientLayout),
}

pub(crate) struct BackwardRequest<'a> {
    pub kind: BackwardKind<'a>,
    /// The nodes at which the pass starts.
    pub outputs: &'a [NodeId],
    pub seeds: &'a [Seed],
    /// Further nodes to compute and keep.
    pub extra_outputs: &'a [NodeId],
}

#[derive(Default)]
pub(crate) struct Planner {
    pub plan: Plan,
    pub values: ValueLayout,
    forward_scheduler: Scheduler,
    backward_scheduler: Scheduler,
    /// The index of the first group in the plan that belongs to the backward schedule, if it has a backward pass.
    first_backward_group: Option<u32>,
    lifetimes: GradientLifetimes,
    cache: PlanCache,
    /// Whether this tape has had a plan.
    has_planned: bool,
}

impl Planner {
    /// Starts a new tape, and keeps the last plan in the cache.
    pub fn begin_tape(&mut self) {
        self.values.begin_tape();
        self.forward_scheduler.begin_tape();
        self.backward_scheduler.begin_tape();
        self.has_planned = false;
    }

    /// Returns the schedule of the plan's backward pass if it has one, and otherwise that of its forward pass.
    pub fn get_schedule(&self) -> &Schedule {
        match self.first_backward_group {
            Some(_) => self.backward_scheduler.get_schedule(),
            None => self.forward_scheduler.get_schedule(),
        }
    }

    /// Returns the first task of a batch of the plan.
    pub fn find_first_task(&self, batch: Batch) -> TaskId {
        match self.first_backward_group.and_then(|first| batch.group.checked_sub(first)) {
            Some(group) => self.backward_scheduler.get_schedule().get_tasks(Batch { group, ..batch })[0],
            None => self.forward_scheduler.get_schedule().get_tasks(batch)[0],
        }
    }

    /// Plans a forward pass that computes `outputs`.
    pub fn plan_forward(&mut self, input: &PlannerInput, outputs: &[NodeId], reuse: MemoryReuse) {
        self.begin_plan(input);
        self.add_forward_pass(input, &input.locate_nodes(outputs), &[], reuse);
        self.plan.arena_len = self.values.get_peak_len();
    }

    /// Reuses the previous plan, and returns true, if it is that of `request` on this tape.
    pub fn restore_plan(
        &mut self,
        input: &PlannerInput,
        request: &BackwardRequest,
        gradients: &mut GradientLayout,
    ) -> bool {
        let Some(key) = self.make_key(input, request) else { return false };
        let is_hit = self.cache.restore(&key, &input.tape.task_graph, &mut self.values, gradients);
        if is_hit {
            self.plan.tables.replace_immediates(
                input.tape,
                input.signatures,
                self.backward_scheduler.get_schedule(),
            );
            self.has_planned = true;
        }
        is_hit
    }

    /// Plans a backward pass, after a forward pass for all values that it needs and that are pending.
    pub fn plan_backward(
        &mut self,
        input: &PlannerInput,
        request: &BackwardRequest,
        gradients: &mut GradientLayout,
        reuse: MemoryReuse,
    ) {
        let (key, is_first_plan) = (self.make_key(input, request), !self.has_planned);
        let is_gradient = matches!(request.kind, BackwardKind::Gradient);
        let reuse = if is_gradient { reuse } else { MemoryReuse::Off };
        self.begin_plan(input);
        let mut outputs = input.locate_nodes(request.outputs);
        let has_detached =
            self.backward_scheduler.schedule_backward(input.get_graph(), &outputs, input.batching);
        let shares_schedule = is_first_plan && !has_detached && request.extra_outputs.is_empty();
        if !shares_schedule {
            outputs.extend(input.locate_nodes(request.extra_outputs));
            self.add_forward_pass(input, &outputs, &self.find_freed_inputs(input, is_gradient), reuse);
        }
        let (schedule, plan) = (self.backward_scheduler.get_schedule(), &mut self.plan);
        let frees_values = reuse == MemoryReuse::On && !self.values.has_recomputed;
        if shares_schedule {
            if frees_values {
                self.values.update_liveness(input, &outputs);
            }
            self.values.plan_commands(input, schedule, frees_values, plan);
        }
        let first_group = *self.first_backward_group.insert(plan.tables.count_groups());
        plan.tables.add_groups(input.tape, input.signatures, schedule, &self.values.addresses);
        (plan.value_len, plan.allows_low_rank) = (self.values.allocator.len, is_gradient && input.batching);

        let (mut batches, mut loss_gradients) = (&schedule.batches[..], None);
        plan.backward_mode = match request.kind {
            BackwardKind::Gradient | BackwardKind::Inspection => BackwardMode::Gradient,
            BackwardKind::UpToLosses => {
                let is_loss =
                    |&batch: &Batch| input.signatures.get(schedule.get_group(batch).signature).is_loss;
                batches = &batches[..batches.iter().rposition(is_loss).unwrap_or(0)];
                BackwardMode::Gradient
            }
            BackwardKind::Curvature => BackwardMode::Curvature,
            BackwardKind::LossCurvature(layout) => {
                loss_gradients = Some(layout);
                BackwardMode::LossCurvature
            }
        };
        let (values, lifetimes) =
            (&mut self.values, (reuse == MemoryReuse::On).then_some(&mut self.lifetimes));
        let planner = BackwardPlanner {
            input,
            schedule,
            first_group,
            values,
            gradients,
            lifetimes,
            frees_values,
            plan,
        };
        let temporary = planner.plan_commands(request.seeds, batches);
        plan.tables.add_gradient_offsets(
            input.get_graph(),
            (schedule, first_group),
            gradients,
            loss_gradients,
        );
        plan.arena_len = self.values.get_peak_len();
        if !matches!(request.kind, BackwardKind::UpToLosses) {
            self.values.allocator.truncate(temporary);
        }
        if let Some(key) = key.filter(|_| shares_schedule && reuse == MemoryReuse::Off) {
            self.cache.insert(key, &input.tape.task_graph, &self.values, gradients);
        }
    }

    fn begin_plan(&mut self, input: &PlannerInput) {
        self.cache.invalidate();
        self.plan.clear();
        self.values.register_new_tasks(&input.tape.task_graph);
        (self.first_backward_group, self.has_planned) = (None, true);
    }

    /// Returns `None` if the plan for `request` is not cacheable.
    fn make_key(&self, input: &PlannerInput, request: &BackwardRequest) -> Option<PlanKey> {
        let is_cacheable = !self.has_planned
            && matches!(request.kind, BackwardKind::Gradient)
            && request.extra_outputs.is_empty();
        let describe_seed = |seed: &Seed| {
            let node = input.tape.node(seed.output);
            (node.location, node.type_id, seed.source)
        };
        is_cacheable.then(|| PlanKey {
            seeds: request.seeds.iter().map(describe_seed).collect(),
            constant_len: self.values.allocator.len,
            batching: input.batching,
        })
    }

    /// Schedules and plans the computation of `outputs`, which stay until the end of the tape, and of `freed_values`.
    fn add_forward_pass(
        &mut self,
        input: &PlannerInput,
        outputs: &[ValueLocation],
        freed_values: &[ValueLocation],
        reuse: MemoryReuse,
    ) {
        let all_outputs;
        let outputs = match freed_values {
            [] => outputs,
            _ => {
                all_outputs = [outputs, freed_values].concat();
                &all_outputs
            }
        };
        let is_pending = |location: &ValueLocation| self.values.is_pending(location);
        self.forward_scheduler.schedule_forward(input.get_graph(), outputs, is_pending, input.batching);
        let schedule = self.forward_scheduler.get_schedule();
        self.values.register_recomputation(input, schedule, outputs);
        let frees_values = reuse == MemoryReuse::On && !self.values.has_recomputed;
        if frees_values {
            self.values.update_liveness(input, outputs);
        }
        self.values.plan_commands(input, schedule, frees_values, &mut self.plan);
        self.plan.tables.add_groups(input.tape, input.signatures, schedule, &self.values.addresses);
    }

    /// Returns the freed values that the scheduled backward pass reads. Any pass but a gradient pass may read all
    /// values.
    fn find_freed_inputs(&self, input: &PlannerInput, is_gradient: bool) -> Vec<ValueLocation> {
        let ((task_graph, signatures), liveness, mut freed) =
            (input.get_graph(), &self.values.liveness, Vec::new());
        if !liveness.is_active() {
            return freed;
        }
        for &id in self.backward_scheduler.get_schedule().get_all_tasks() {
            let task = task_graph.task(id);
            let reads = signatures.get(task.signature).get_backward_reads();
            freed.make_room(reads.operands.len() + 1);
            let operands = task_graph.operands(task).iter().zip(&reads.operands);
            freed.extend(
                operands
                    .filter(|&(operand, &is_read)| {
                        (is_read || !is_gradient) && liveness.is_freed(operand.task)
                    })
                    .map(|pair| pair.0),
            );
            if (reads.result || !is_gradient) && liveness.is_freed(id)
                || reads.saved && liveness.is_saved_data_freed(id)
            {
                freed.push(input.tape.node(task.node).location);
            }
        }
        freed
    }
}
