//! Planning and executing the passes over a tape.

use std::time::Instant;

use lockgrad_kernels::Room;
use smallvec::SmallVec;

use crate::backend::{Execution, ExecutionHooks, Failure};
use crate::engine::{Engine, PassError, PassResult};
use crate::plan::{BackwardKind, BackwardRequest, GradientLayout, MemoryReuse, PlannerInput, Seed};
use crate::record::{NodeId, Recorder, TapeSize};
use crate::tuning::{MIN_LIVENESS_BYTES, MIN_LIVENESS_BYTES_PER_TASK};
use crate::{Gradients, Mode, Settings};

/// Where a backward pass puts its results.
pub(crate) enum DerivativeTarget<'a> {
    Gradients,
    Curvatures,
    /// For a pass that must not change either.
    Scratch(&'a mut GradientLayout),
}

/// Borrows the fields of an [`Engine`] that a back end reads. A method would borrow the back end and the gradients too.
macro_rules! make_execution {
    ($engine:ident) => {
        Execution {
            plan: &$engine.planner.plan,
            signatures: &$engine.recorder.signatures,
            arena: &mut $engine.storage.arena,
            parameters: &$engine.storage.snapshots,
            parameter_version: $engine.storage.parameter_version,
            mask_stream: $engine.mask_stream,
            is_inference: $engine.settings.mode == Mode::Infer,
            hooks: &mut $engine.hooks,
        }
    };
}

impl Engine {
    /// Whether reading this node needs a forward pass.
    pub fn is_pending(&self, id: NodeId) -> bool {
        self.planner.values.is_pending(&self.recorder.tape.node(id).location)
    }

    /// Computes `outputs`, and whatever they need that is pending.
    pub fn evaluate(&mut self, outputs: &[NodeId]) -> PassResult {
        self.run_forward_plan(outputs, true)
    }

    /// As [`evaluate`](Self::evaluate), but frees no value.
    pub fn evaluate_keeping_values(&mut self, outputs: &[NodeId]) -> PassResult {
        self.run_forward_plan(outputs, false)
    }

    /// An example that awaits a value will record more nodes, on any value that it has.
    pub fn evaluate_awaited(&mut self) -> PassResult {
        let awaited = std::mem::take(&mut self.awaited);
        self.evaluate_keeping_values(&awaited)
    }

    fn run_forward_plan(&mut self, outputs: &[NodeId], may_reuse_memory: bool) -> PassResult {
        if !outputs.iter().any(|&output| self.is_pending(output)) {
            return Ok(());
        }
        let start = Instant::now();
        let reuse = if may_reuse_memory { self.choose_memory_reuse() } else { MemoryReuse::Off };
        let input = make_planner_input(&self.recorder, &self.settings, &self.hooks, &self.retained);
        // The values for running averages come from results that this pass may free.
        let averages = self
            .average_updates
            .iter()
            .map(|update| update.1)
            .filter(|_| reuse == MemoryReuse::On && input.has_backward);
        let outputs = SmallVec::<NodeId, 8>::from_iter(outputs.iter().copied().chain(averages));
        self.planner.plan_forward(&input, &outputs, reuse);
        self.timings.schedule += start.elapsed();
        self.execute_forward()
    }

    /// Computes the outputs of `seeds`, and adds their gradients to those of the variables and the parameters.
    pub fn run_backward(&mut self, seeds: &[Seed]) -> PassResult {
        let outputs: SmallVec<NodeId, 8> = seeds.iter().map(|seed| seed.output).collect();
        let (updates, extra_outputs): (Vec<_>, Vec<_>) = self.average_updates.drain(..).unzip();
        let request = BackwardRequest {
            kind: BackwardKind::Gradient,
            outputs: &outputs,
            seeds,
            extra_outputs: &extra_outputs,
        };
        self.run_backward_plan(&request, DerivativeTarget::Gradients)?;
        self.record_mask_position();
        // The gradients outlive the tape, so they take the values for the running averages.
        for (update, node) in updates.into_iter().zip(extra_outputs) {
            let mut values = Vec::new();
            values.set_length(update.average.layout().size(), 0.0);
            self.read_value(node, &mut values);
            self.storage.gradients.average_updates.push((update, values));
        }
        Ok(())
    }

    pub fn run_backward_plan(
        &mut self,
        request: &BackwardRequest,
        mut target: DerivativeTarget,
    ) -> PassResult {
        let start = Instant::now();
        self.recorder.tape.set_losses(request.outputs);
        let input = make_planner_input(&self.recorder, &self.settings, &self.hooks, &self.retained);
        if !self.planner.restore_plan(&input, request, &mut self.gradient_layout) {
            let reuse = self.choose_memory_reuse();
            let input = make_planner_input(&self.recorder, &self.settings, &self.hooks, &self.retained);
            let layout = match &mut target {
                DerivativeTarget::Gradients => &mut self.gradient_layout,
                DerivativeTarget::Curvatures => &mut self.curvature_layout,
                DerivativeTarget::Scratch(layout) => layout,
            };
            self.planner.plan_backward(&input, request, layout, reuse);
        }
        self.timings.schedule += start.elapsed();
        self.execute_forward()?;
        self.execute_backward(target)
    }

    /// Memory is reused if the tape exceeds the cache and, in training, its nodes are large. The first tape of an
    /// inference always reuses it, since growing the arena would take longer than the analysis.
    fn choose_memory_reuse(&mut self) -> MemoryReuse {
        let is_first_inference = self.settings.mode == Mode::Infer && self.tape_count == 0;
        let is_enabled = self.always_reuses_memory || is_first_inference || self.has_large_values();
        // A pass inside a trainer's loss closure frees nothing. So a trainer never recomputes, and the rounding of a
        // step does not depend on what earlier steps had to recompute.
        if self.retains_all || self.storage.is_isolated() || !is_enabled {
            return MemoryReuse::Off;
        }
        // A node that was merged with a freed value would recompute all ancestors of that.
        self.recorder.tape.reset_cse();
        MemoryReuse::On
    }

    fn has_large_values(&mut self) -> bool {
        let element_size = self.get_element_size();
        let Recorder { tape, signatures, .. } = &mut self.recorder;
        let min_mean_size =
            if self.settings.mode == Mode::Infer { 0 } else { MIN_LIVENESS_BYTES_PER_TASK / element_size };
        signatures.max_size >= min_mean_size && {
            let TapeSize { task_count, element_count, .. } = tape.measure_size(signatures);
            element_count >= (MIN_LIVENESS_BYTES / element_size).max(task_count.saturating_mul(min_mean_size))
        }
    }

    fn execute_forward(&mut self) -> PassResult {
        let start = Instant::now();
        self.resolve_mask_stream();
        self.forward_pass_count +=
            usize::from(self.forward_pass_count == 0 || !self.planner.plan.forward.is_empty());
        let (signatures, ops, host) = (&self.recorder.signatures, &self.ops, &self.host);
        let build_host_kernel = |id| {
            let op = ops.get(id).expect("a host call has an op");
            op.build_host_kernel(&signatures.get_operand_types(signatures.get(id)), host)
        };
        let mut execution = make_execution!(self);
        self.backend.prepare(&mut execution, &build_host_kernel)?;
        let outcome = self.backend.run_forward(&mut execution);
        self.timings.forward += start.elapsed();
        outcome.map_err(|failure| self.locate_failure(failure))
    }

    fn execute_backward(&mut self, target: DerivativeTarget) -> PassResult {
        let (start, mut scratch) = (Instant::now(), None);
        let (gradients, curvatures) = (&mut self.storage.gradients, &mut self.storage.curvatures);
        let derivatives = match target {
            DerivativeTarget::Gradients => gradients,
            DerivativeTarget::Curvatures => {
                curvatures.copy_slots_from(gradients);
                curvatures
            }
            DerivativeTarget::Scratch(_) => {
                let scratch = scratch.insert(Gradients::with_isa(self.settings.precision, self.settings.isa));
                scratch.copy_slots_from(gradients);
                scratch
            }
        };
        let mut bound_slots =
            (0..self.storage.snapshots.len()).filter(|&slot| self.storage.snapshots[slot].is_some());
        bound_slots.try_for_each(|slot| derivatives.allocate(slot))?;
        derivatives.is_incomplete = true;
        let outcome = self.backend.run_backward(&mut make_execution!(self), derivatives);
        derivatives.is_incomplete = outcome.is_err();
        self.timings.backward += start.elapsed();
        outcome.map_err(|failure| self.locate_failure(failure))
    }

    #[cold]
    fn locate_failure(&self, Failure { batch, fault }: Failure) -> PassError {
        PassError::AtNode(self.recorder.tape.task_graph.task(self.planner.find_first_task(batch)).node, fault)
    }
}

fn make_planner_input<'a>(
    recorder: &'a Recorder,
    settings: &Settings,
    hooks: &ExecutionHooks,
    retained: &'a [NodeId],
) -> PlannerInput<'a> {
    // The search for the first NaN runs the nodes one by one.
    let (batching, has_backward) = (settings.batching && !hooks.checks_finite, settings.mode != Mode::Infer);
    PlannerInput { tape: &recorder.tape, signatures: &recorder.signatures, batching, has_backward, retained }
}
