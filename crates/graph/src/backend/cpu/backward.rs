//! Execution of the backward commands, for gradients and for curvatures.

use std::ops::Range;
use std::sync::Arc;

use lockgrad_kernels::pointwise::{Series, ShortRunner};
use lockgrad_kernels::{
    Buffer, Isa, Layout, OutOfMemory, Real, Room, Rows, RowsMut, Sink, Source, Transfer, Write, lane,
    with_real,
};

use super::hooks::{HookRunner, find_non_finite, poison_released};
use super::kernel::{GradientOutputs, Passes};
use super::{AnyKernel, BoundKernels, KernelContext, Program, list_sources};
use crate::backend::{Execution, Failure};
use crate::ir::{ARENA, BackwardMode, GradientAccess, Primitive, Signature};
use crate::plan::{Command, SeedCopy};
use crate::schedule::Batch;
use crate::storage::{GradientFormat, Snapshot};
use crate::{Fault, Gradients};

/// The square of each value of the arena and of the parameters.
pub(super) type Squares = (Buffer, Vec<Snapshot>);

pub(super) struct BackwardPass<'a, 'e> {
    pub program: Program<'a>,
    pub execution: &'a mut Execution<'e>,
    pub gradients: &'a mut Gradients,
    /// Given in a curvature pass.
    pub squares: Option<&'a Squares>,
    pub context: &'a mut KernelContext,
    pub failure: &'a mut Option<Failure>,
}

impl<T: Real> Series<T> for BackwardPass<'_, '_>
where
    for<'k> dyn AnyKernel + 'k: Passes<T>,
{
    #[inline(always)]
    fn drive(self, runner: &mut impl ShortRunner<T>) {
        let BackwardPass { program, execution, gradients, squares, context, failure } = self;
        let (plan, arena) = (program.plan, execution.arena.as_sink::<T>());
        let sources = &list_sources(arena.source(), execution.parameters)[..];
        let squares = squares.map(|(arena, parameters)| list_sources(arena.as_slice().into(), parameters));
        let (mut sinks, formats): (Vec<_>, _) = gradients.targets().unzip();
        sinks.insert(ARENA, arena);
        let mut writer = GradientWriter {
            program,
            sources,
            squares: squares.as_deref().unwrap_or_default(),
            sinks: &sinks,
            formats,
            zero_fills: &plan.zero_fills,
            write_modes: Vec::new(),
            row_indices: Vec::new(),
        };
        plan.seeds.iter().for_each(|seed| writer.copy_seed(seed, context.isa));

        let (mut bound_kernels, mut hooks) = (BoundKernels::new(plan), HookRunner::new(execution.hooks));
        let (mut planned_modes, mut latest_batch) = (&plan.write_modes[..], None);
        for (index, command @ Command { batch, .. }) in plan.backward.iter().enumerate() {
            let get_signature = || program.signatures.get(plan.tables.get_signature(batch.group));
            let modes =
                planned_modes.split_off(..command.arity as usize).expect("each operand has a write mode");
            writer.run_zero_fills(command.zero_fill_count);
            let bound = match plan.backward_mode {
                BackwardMode::Gradient => bound_kernels.get(program, batch, |kernel, group| {
                    let modes = writer.prepare_group(get_signature());
                    let pass =
                        GradientOutputs { sinks: &sinks, write_modes: &[], row_indices: &[], squares: &[] };
                    (kernel.bind_backward(&program.make_view(group, sources, pass)), modes)
                }),
                _ => None,
            };
            if let Some((bound, parameter_modes)) = bound {
                let get_mode =
                    |operand: usize| parameter_modes[operand].or(modes[operand]).unwrap_or_default();
                runner.run(bound, batch.start as usize, get_mode);
            } else {
                writer.run_kernel(get_signature(), command, modes, context);
                if let Some(fault) = context.fault.take() {
                    return *failure = Some(Failure { batch: *batch, fault });
                }
            }
            if hooks.is_enabled {
                // A deferred command counts as a part of the batch before it.
                let batch = *latest_batch.get_or_insert(*batch);
                if plan.backward.get(index + 1).is_none_or(|next| !next.is_deferred) {
                    latest_batch = None;
                    hooks.record_event(program, batch, false);
                    if let Some(fault) =
                        hooks.checks_finite.then(|| writer.check_finite(get_signature(), batch)).flatten()
                    {
                        return *failure = Some(Failure { batch, fault });
                    }
                }
            }
            poison_released(plan, plan.forward.len() + index + 1, arena);
        }
    }
}

/// The buffers of a backward pass.
///
/// The plan has the final write modes of the arena. Those of a parameter also depend on the current format of its
/// gradient.
struct GradientWriter<'a, T> {
    program: Program<'a>,
    /// By buffer.
    sources: &'a [Source<'a, T>],
    squares: &'a [Source<'a, T>],
    sinks: &'a [Sink<'a, T>],
    /// By slot.
    formats: Vec<&'a mut GradientFormat>,
    /// Those that have not run yet.
    zero_fills: &'a [Range<usize>],
    /// Of the current command.
    write_modes: Vec<Option<Write>>,
    row_indices: Vec<usize>,
}

impl<T: Real> GradientWriter<'_, T>
where
    for<'k> dyn AnyKernel + 'k: Passes<T>,
{
    #[inline(always)]
    fn run_zero_fills(&mut self, count: u32) {
        for range in self.zero_fills.split_off(..count as usize).expect("the plan has each zero fill") {
            self.sinks[ARENA].range(range.start, range.len()).fill(T::default());
        }
    }

    fn resolve_write_mode(&mut self, buffer: usize, planned: Write) -> Write {
        match buffer {
            ARENA => planned,
            _ => self.formats[buffer - 1].begin_dense_write(self.sinks[buffer], planned == Write::Overwrite),
        }
    }

    #[inline(never)]
    fn copy_seed(&mut self, seed: &SeedCopy, isa: Isa) {
        self.run_zero_fills(seed.zero_fill_count);
        let tensor = self.program.signatures.get_type(seed.type_id);
        let write = self.resolve_write_mode(tensor.buffer, seed.write);
        let source = Rows { data: self.sources[ARENA], starts: &[seed.source] };
        let target = RowsMut { data: self.sinks[tensor.buffer], starts: &[seed.target], write };
        Transfer::new(&Layout::contiguous(tensor.shape()), &tensor.layout, 1.0).run(isa, source, target);
    }

    /// Lets all nodes of a group add to the gradients of their parameters, and returns the modes of those operands.
    #[inline(never)]
    fn prepare_group(&mut self, signature: &Signature) -> Vec<Option<Write>> {
        let parameters = signature
            .slots
            .iter()
            .map(|slot| slot.access.map(|_| slot.buffer).filter(|&buffer| buffer != ARENA));
        parameters.map(|buffer| Some(self.resolve_write_mode(buffer?, Write::Add))).collect()
    }

    #[inline(never)]
    fn run_kernel(
        &mut self,
        signature: &Signature,
        command: &Command,
        planned_modes: &[Option<Write>],
        context: &mut KernelContext,
    ) {
        let (program @ Program { plan, .. }, batch) = (self.program, command.batch);
        if command.is_deferred
            && plan.allows_low_rank
            && self.try_append_low_rank(signature, batch, context.isa)
        {
            return;
        }
        self.write_modes.clear();
        for (slot, &planned) in signature.slots.iter().zip(planned_modes) {
            let mode = match planned {
                Some(_) if slot.access == Some(GradientAccess::Sparse) => {
                    self.resolve_row_indices(
                        slot.buffer,
                        plan.tables.get(batch).get_immediates(signature.immediates),
                    );
                    planned
                }
                _ => planned.map(|planned| self.resolve_write_mode(slot.buffer, planned)),
            };
            self.write_modes.push(mode);
        }
        let mode = match plan.backward_mode {
            BackwardMode::LossCurvature if !signature.is_loss => BackwardMode::Curvature,
            mode => mode,
        };
        let (write_modes, row_indices) = (&self.write_modes[..], &self.row_indices[..]);
        let pass = GradientOutputs { sinks: self.sinks, write_modes, row_indices, squares: self.squares };
        if signature.size > 0 {
            program.get_kernel(batch).as_dyn().run_backward(
                mode,
                &program.make_view(batch, self.sources, pass),
                context,
            );
        }
    }

    /// Finds the index of each of `rows` in the sparse gradient of a parameter.
    fn resolve_row_indices(&mut self, buffer: usize, rows: &[usize]) {
        let (format, values) = (&mut self.formats[buffer - 1], self.sinks[buffer]);
        format.begin_sparse_write(values);
        self.row_indices.clear();
        self.row_indices.make_room(rows.len());
        self.row_indices.extend(rows.iter().map(|&row| format.get_or_insert_row(values, row)));
    }

    /// Stores the gradient of a linear layer's parameter as two factors instead of their product, if those are smaller.
    fn try_append_low_rank(&mut self, signature: &Signature, batch: Batch, isa: Isa) -> bool {
        let (Primitive::Linear, [input, weight, ..]) = (signature.get_primitive(), &signature.slots[..])
        else {
            return false;
        };
        if signature.size == 0 || !self.program.signatures.get_type(weight.type_id).is_parameter() {
            return false;
        }
        let (table, format) = (self.program.plan.tables.get(batch), &mut self.formats[weight.buffer - 1]);
        let upstream = Rows {
            data: self.sinks[ARENA].source(),
            starts: table.get_gradient_offsets(signature.slots.len()),
        };
        let inputs = Rows { data: self.sources[input.buffer], starts: table.get_value_offsets(0) };
        format.is_unwritten() && format.factors.push(isa, [upstream, inputs])
    }

    /// Returns a fault if the first node of `batch` has an operand whose gradient is not finite.
    #[cold]
    fn check_finite(&self, signature: &Signature, batch: Batch) -> Option<Fault> {
        let (table, signatures) = (self.program.plan.tables.get(batch), self.program.signatures);
        // A lookup only copies, and its table is large.
        let slots = signature.slots.iter().enumerate();
        let mut checked =
            slots.filter(|(_, slot)| slot.access.is_some_and(|access| access != GradientAccess::Sparse));
        checked.find_map(|(index, slot)| {
            let (layout, starts) =
                (&signatures.get_type(slot.type_id).layout, table.get_gradient_offsets(index));
            // The first operand of a multi-row node has an offset for each row.
            let rows = starts.iter().take(if index == 0 { starts.len() } else { 1 });
            let tensor = format!("its gradient for operand {index}");
            rows.into_iter().find_map(|&start| {
                find_non_finite(self.sinks[slot.buffer].source(), start, layout, false, &tensor)
            })
        })
    }
}

/// Returns the squares that a curvature pass needs, or `None` for a gradient pass.
pub(super) fn compute_squares(execution: &Execution, isa: Isa) -> Result<Option<Squares>, OutOfMemory> {
    let Execution { plan, signatures, parameters, .. } = *execution;
    if plan.backward_mode == BackwardMode::Gradient {
        return Ok(None);
    }
    let square = |values: &Buffer, len: usize| {
        let mut squares = Buffer::zeros(values.precision(), len)?;
        with_real!(values.precision(), T => {
            lane::scaled_square(isa, values.as_slice::<T>().into(), 1.0, squares.as_sink(), Write::Overwrite);
        });
        Ok(squares)
    };
    let mut squared_parameters = vec![None; parameters.len()];
    for group in 0..plan.tables.count_groups() {
        // A table that is only looked up is never multiplied.
        let slots = signatures.get(plan.tables.get_signature(group)).slots.iter();
        for slot in slots.filter(|slot| slot.buffer != ARENA && slot.access != Some(GradientAccess::Sparse)) {
            if let (Some(values), squares @ None) =
                (&parameters[slot.buffer - 1], &mut squared_parameters[slot.buffer - 1])
            {
                *squares = Some(Arc::new(square(values, values.len())?));
            }
        }
    }
    Ok(Some((square(execution.arena, plan.value_len)?, squared_parameters)))
}
