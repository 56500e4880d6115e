//! The engine, which owns the stages of one graph and passes data between them.

mod errors;
mod host;
mod masks;
mod overrides;
mod passes;
mod read;
mod timings;

use lockgrad_kernels::{Buffer, OutOfMemory, Real, with_real};
use ndarray::{ArrayView, Dimension};
use smallvec::SmallVec;

pub(crate) use self::errors::{PassError, PassResult};
pub(crate) use self::host::{BlockFunction, HostHandle, HostState};
pub(crate) use self::overrides::GradcheckOverrides;
pub(crate) use self::passes::DerivativeTarget;
pub use self::timings::Timings;
use crate::backend::cpu::CpuBackend;
use crate::backend::{Backend, ExecutionHooks};
use crate::error::CallSite;
use crate::ir::{SignatureId, TensorTypeId};
use crate::op::{AnyOp, Op, OpTable};
use crate::plan::{GradientLayout, Planner};
use crate::record::{NodeId, Recorder, RngCounter, Tape, TraceCache};
use crate::storage::{AverageUpdate, MaskStream, Storage};
use crate::tuning::{MAX_SIGNATURE_TABLE_BYTES, MAX_TRACE_CACHE_BYTES};
use crate::{Fault, Settings, Var};

pub(crate) struct Engine {
    pub settings: Settings,
    pub recorder: Recorder,
    pub ops: OpTable,
    pub traces: TraceCache,
    /// By slot, the signature of each parameter while it is frozen, and while it is not.
    pub parameter_signatures: Vec<[Option<SignatureId>; 2]>,
    pub rng: RngCounter,
    pub mask_stream: MaskStream,

    pub planner: Planner,
    pub gradient_layout: GradientLayout,
    pub curvature_layout: GradientLayout,
    /// Whether to reuse memory even on a tape that is too small to gain from it.
    pub always_reuses_memory: bool,
    /// The nodes of this tape whose values must not be freed, and whether that holds for all.
    pub retained: Vec<NodeId>,
    pub retains_all: bool,

    pub storage: Storage,
    pub backend: Box<dyn Backend>,
    pub hooks: ExecutionHooks,
    pub host: HostHandle,

    /// The values for running averages that the next backward pass computes.
    pub average_updates: Vec<(AverageUpdate, NodeId)>,
    /// The values that examples in lockstep are waiting for.
    pub awaited: Vec<NodeId>,
    /// Set while the graph is under a gradient check.
    pub gradcheck_overrides: Option<GradcheckOverrides>,
    /// Whether a [`Benchmark`](crate::Benchmark) owns the graph.
    pub is_benchmark: bool,
    /// The time spent in each stage since the last reset.
    pub timings: Timings,
    /// The number of earlier tapes.
    tape_count: u64,
    /// The number of forward passes on this tape.
    pub forward_pass_count: usize,
    /// It stays set if a custom node panics.
    is_running: bool,
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        Engine {
            settings,
            recorder: Recorder::new(settings.batching),
            ops: OpTable::default(),
            traces: TraceCache::default(),
            parameter_signatures: Vec::new(),
            rng: RngCounter::default(),
            mask_stream: MaskStream::default(),
            planner: Planner::default(),
            gradient_layout: GradientLayout::default(),
            curvature_layout: GradientLayout::default(),
            always_reuses_memory: false,
            retained: Vec::new(),
            retains_all: false,
            storage: Storage::new(settings.precision, settings.isa),
            backend: Box::new(CpuBackend::new(settings.isa)),
            hooks: ExecutionHooks::default(),
            host: HostHandle::default(),
            average_updates: Vec::new(),
            awaited: Vec::new(),
            gradcheck_overrides: None,
            is_benchmark: false,
            timings: Timings::default(),
            tape_count: 0,
            forward_pass_count: 0,
            is_running: false,
        }
    }

    /// Clears the tape, and keeps its memory and the gradients of the parameters.
    pub fn clear_tape(&mut self) {
        if !self.recorder.tape.nodes.is_empty() {
            self.rng = self.rng.next_step();
            self.tape_count += 1;
            self.backend.end_tape();
            self.host.lock().end_tape();
        }
        let was_interrupted =
            self.is_running || self.recorder.tape.is_closed || self.storage.has_foreign_gradients();
        if was_interrupted {
            // Any stage may have stopped halfway, and the next attempt will need the memory.
            self.storage.release_memory(self.settings.isa);
            self.backend.release_memory();
            self.host = HostHandle::default();
        }
        let have_slots_moved = self.storage.end_tape(self.planner.values.get_peak_len());
        self.recorder.tape.clear();
        self.recorder.error = None;
        self.planner.begin_tape();
        self.gradient_layout.begin_tape();
        self.curvature_layout.begin_tape();
        self.average_updates.clear();
        self.awaited.clear();
        self.retained.clear();
        self.retains_all = false;
        (self.forward_pass_count, self.is_running, self.hooks.checks_finite) = (0, false, false);
        let exceeds_capacity = self.recorder.signatures.estimate_bytes() > MAX_SIGNATURE_TABLE_BYTES
            || self.traces.estimate_bytes() > MAX_TRACE_CACHE_BYTES;
        if have_slots_moved || exceeds_capacity || was_interrupted {
            self.recorder = Recorder::new(self.settings.batching);
            (self.ops, self.traces, self.planner) = Default::default();
            self.parameter_signatures.clear();
            self.backend.clear_caches();
        }
    }

    #[inline(always)]
    pub fn record<O: Op>(
        &mut self,
        op: &O,
        operands: &[Var],
        immediates: &[usize],
        site: CallSite,
    ) -> Result<NodeId, Fault> {
        let recorder = &mut self.recorder;
        recorder.try_reserve([1, operands.len(), immediates.len()])?;
        let signature =
            self.ops.intern(&mut recorder.signatures, op, iter_types(&recorder.tape, operands))?;
        if let ([first, ..], [_, ..]) = (operands, immediates) {
            op.check_immediates(recorder.get_type(first.node), immediates)?;
        }
        Ok(match (operands, immediates) {
            (&[a], []) => recorder.push_fixed(signature, [a.node], [], site),
            (&[a], &[immediate]) => recorder.push_fixed(signature, [a.node], [immediate], site),
            (&[a, b], []) => recorder.push_fixed(signature, [a.node, b.node], [], site),
            (&[a, b, c], []) => recorder.push_fixed(signature, [a.node, b.node, c.node], [], site),
            _ => recorder.push(signature, &list_nodes(operands), immediates, site),
        })
    }

    /// As [`record`](Self::record), for an op that has accepted these `immediates` before, on operands of these shapes.
    pub fn record_erased(
        &mut self,
        op: &dyn AnyOp,
        operands: &[Var],
        immediates: &[usize],
        site: CallSite,
    ) -> Result<NodeId, Fault> {
        let recorder = &mut self.recorder;
        recorder.try_reserve([1, operands.len(), immediates.len()])?;
        let types = Vec::from_iter(iter_types(&recorder.tape, operands));
        let signature = self.ops.find_or_insert(&mut recorder.signatures, op, &types)?;
        Ok(recorder.push(signature, &list_nodes(operands), immediates, site))
    }

    /// Copies `array` into the arena in row-major order, and returns its offset.
    pub fn store_array<T: Real, D: Dimension>(
        &mut self,
        array: &ArrayView<T, D>,
    ) -> Result<usize, OutOfMemory> {
        self.store_with(array.len(), |values, start| match array.as_slice() {
            Some(elements) => values.write(start, elements),
            None => values.write(start, array),
        })
    }

    /// Allocates `len` elements of the arena, lets `write` fill them, and returns their offset.
    pub fn store_with(
        &mut self,
        len: usize,
        write: impl FnOnce(&mut Buffer, usize),
    ) -> Result<usize, OutOfMemory> {
        let start = self.planner.values.allocate_constant(len);
        self.storage.arena.grow_with_headroom(start.saturating_add(len))?;
        write(&mut self.storage.arena, start);
        Ok(start)
    }

    /// Sets the gradients and curvatures of all variables to zero.
    pub fn clear_leaf_derivatives(&mut self) {
        self.gradient_layout.clear_leaves();
        self.curvature_layout.clear_leaves();
    }

    pub fn get_element_size(&self) -> usize {
        with_real!(self.settings.precision, T => size_of::<T>())
    }
}

fn list_nodes(operands: &[Var]) -> SmallVec<NodeId, 32> {
    operands.iter().map(|operand| operand.node).collect()
}

/// As a closure in `record`, this would be a separate iterator type to compile for each op.
#[inline(always)]
fn iter_types(tape: &Tape, operands: &[Var]) -> impl ExactSizeIterator<Item = TensorTypeId> + Clone {
    operands.iter().map(|operand| tape.node(operand.node).type_id)
}
