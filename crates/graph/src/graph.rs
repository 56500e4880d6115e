//! The graph that users record on.

use std::cell::RefCell;
use std::panic::Location;

use lockgrad_kernels::Real;
use ndarray::{ArrayView, Dimension};
use smallvec::SmallVec;
use typed_arena::Arena;

use crate::engine::Engine;
use crate::op::Op;
use crate::plan::Seed;
use crate::record::NodeId;
use crate::tuning::{CACHED_TAPE_BYTES, NODE_RECORD_BYTES};
use crate::{Error, Fault, Gradients, Mode, Result, Settings, Threads, Var};

/// A tape on which ops are recorded, to be computed in batches when a result is read.
///
/// Recording never fails on the spot. The first error is kept, and every later read or backward pass
/// returns it until the graph is [cleared](Self::clear).
///
/// ```
/// # use lockgrad_graph::Graph;
/// let graph = Graph::new();
/// let x = graph.variable(&[1.0, -3.0]);
/// let loss = (x * x).sum(..);
/// loss.backward()?;
/// assert_eq!(loss.scalar()?, 10.0);
/// assert_eq!(x.grad()?, ndarray::array![2.0, -6.0].into_dyn());
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
///
/// A handle cannot outlive its tape:
///
/// ```compile_fail,E0502
/// # use lockgrad_graph::Graph;
/// let mut graph = Graph::new();
/// let x = graph.scalar(1.0);
/// graph.clear();
/// x.tanh();
/// ```
pub struct Graph {
    pub(crate) engine: RefCell<Engine>,
    /// The shapes and values that callers have borrowed. Unlike the tape, these never move while they grow.
    pub(crate) shape_arena: Arena<usize>,
    pub(crate) value_arena: Arena<Vec<f32>>,
}

impl Default for Graph {
    fn default() -> Self {
        Graph::new()
    }
}

impl Graph {
    /// A graph for evaluation, in which dropout does nothing. It can still run backward.
    pub fn new() -> Self {
        Graph::with(Settings::default())
    }

    /// A graph for training, in which dropout draws its masks from `seed`.
    ///
    /// Each tape has new masks. If an optimizer has already updated the graph's parameters with masks from this seed,
    /// the graph continues with other masks, so a loop may create a graph in each step. The same program always gets
    /// the same masks.
    pub fn training(seed: u64) -> Self {
        Graph::with(Settings { mode: Mode::Train { seed }, ..Settings::default() })
    }

    /// A graph for [inference](Mode::Infer). Keep one for each thread, and [`clear`](Self::clear) it between calls.
    pub fn inference() -> Self {
        Graph::with(Settings { mode: Mode::Infer, ..Settings::default() })
    }

    /// A graph with the given settings.
    pub fn with(settings: Settings) -> Self {
        Graph {
            engine: RefCell::new(Engine::new(settings)),
            shape_arena: Arena::new(),
            value_arena: Arena::new(),
        }
    }

    /// How this graph computes.
    pub fn settings(&self) -> Settings {
        self.engine.borrow().settings
    }

    /// Switches between training and evaluation, for what is recorded from now on.
    pub fn set_mode(&mut self, mode: Mode) {
        let engine = self.engine.get_mut();
        if std::mem::replace(&mut engine.settings.mode, mode) != mode {
            engine.storage.parameter_version += 1;
            // Inference does not keep what a backward pass would need.
            engine.recorder.tape.reset_cse();
        }
    }

    /// How many nodes its tape has.
    pub fn node_count(&self) -> usize {
        self.engine.borrow().recorder.tape.nodes.len()
    }

    /// Whether a tape with this many `examples` should end before the next, because that will be faster.
    ///
    /// It must have outgrown the cache, and its parameters too. If it is recurrent it must also have 32 examples, since
    /// each step's products have only a row for each.
    pub fn is_full(&self, examples: usize) -> bool {
        let engine = &mut *self.engine.borrow_mut();
        let size = engine.recorder.tape.measure_size(&engine.recorder.signatures);
        // Inference reuses the memory of values, except for awaited reads.
        let reuses_memory = engine.settings.mode == Mode::Infer && engine.awaited.is_empty();
        let element_count = if reuses_memory { size.max_level_size } else { size.element_count };
        let element_size = engine.get_element_size();
        let bytes = element_count
            .saturating_mul(element_size)
            .saturating_add(NODE_RECORD_BYTES * engine.recorder.tape.nodes.len());
        let parameters = engine.storage.snapshots.iter().flatten();
        examples > 0
            && bytes > CACHED_TAPE_BYTES
            && bytes > element_size * parameters.clone().map(|parameter| parameter.len()).sum::<usize>()
            && (examples >= 32 || size.max_depth as usize <= 2 * parameters.count())
    }

    /// The bytes that it keeps for values and their gradients, which is about the most that any of its tapes has
    /// needed.
    pub fn memory(&self) -> usize {
        let engine = self.engine.borrow();
        engine.storage.arena.len() * engine.get_element_size() + engine.host.lock().count_bytes()
    }

    /// Announces that `values` will be read later, so that no pass frees them and has to recompute them.
    #[doc(hidden)]
    pub fn retain_values<'g>(&'g self, values: impl IntoIterator<Item = Var<'g>>) {
        let nodes = values.into_iter().filter(|value| self.owns(value)).map(|value| value.node);
        self.engine.borrow_mut().retained.extend(nodes);
    }

    /// As [`retain_values`](Self::retain_values), for every value of this tape.
    #[doc(hidden)]
    pub fn retain_all_values(&self) {
        self.engine.borrow_mut().retains_all = true;
    }

    /// Makes it reuse memory on tapes of any size, so that small tests cover the plans of large ones.
    #[doc(hidden)]
    pub fn force_memory_reuse(&mut self) {
        self.engine.get_mut().always_reuses_memory = true;
    }

    /// Shares large products and the kernels of images among `threads`. By default they use every core.
    pub fn set_threads(&mut self, threads: &Threads) {
        self.engine.get_mut().backend.set_threads(threads);
    }

    /// Computes all of `outputs` together. Reading them one by one would batch each by itself.
    #[track_caller]
    pub fn evaluate<'g>(&'g self, outputs: impl IntoIterator<Item = Var<'g>>) -> Result<()> {
        let mut nodes = SmallVec::<NodeId, 8>::new();
        for output in outputs {
            self.check("evaluate", &output)?;
            nodes.push(output.node);
        }
        self.engine.borrow_mut().run_guarded("evaluate", Location::caller(), |engine| engine.evaluate(&nodes))
    }

    /// Runs one backward pass from several outputs, each with its own gradient, of the output's shape.
    ///
    /// As with [`Var::backward`], the result is added to the gradients of variables and parameters.
    #[track_caller]
    pub fn backward_from<T: Real, D: Dimension>(
        &self,
        seeds: &[(Var<'_>, ArrayView<'_, T, D>)],
    ) -> Result<()> {
        self.run_backward(&self.store_seeds("backward", seeds)?)
    }

    /// Checks what `op` is to start a pass from, and copies it into the arena.
    #[track_caller]
    pub(crate) fn store_seeds<T: Real, D: Dimension>(
        &self,
        op: &'static str,
        seeds: &[(Var<'_>, ArrayView<'_, T, D>)],
    ) -> Result<SmallVec<Seed, 8>> {
        if self.settings().mode == Mode::Infer {
            return Err(Error::new(op, Fault::Inference));
        }
        let mut stored = SmallVec::new();
        for (output, seed) in seeds {
            self.check(op, output)?;
            if output.inspect(|tensor| tensor.shape() != seed.shape()) {
                let message = format!("the seed's shape, {:?}, is not the output's", seed.shape());
                return Err(output.report(op, Fault::Shape(message)));
            }
            self.engine.borrow_mut().run_guarded(op, Location::caller(), |engine| {
                stored.push(Seed { output: output.node, source: engine.store_array(seed)? });
                Ok(())
            })?;
        }
        Ok(stored)
    }

    /// Not generic, so that the passes are compiled here and not in the user's crate.
    #[track_caller]
    pub(crate) fn run_backward(&self, seeds: &[Seed]) -> Result<()> {
        self.engine
            .borrow_mut()
            .run_guarded("backward", Location::caller(), |engine| engine.run_backward(seeds))
    }

    /// Ends the tape, as [`clear`](Self::clear) does, but keeps the parameters' gradients and returns them.
    ///
    /// Until an optimizer uses them up, later tapes add to them. That is gradient accumulation.
    pub fn finish(&mut self) -> &mut Gradients {
        if self.shape_arena.len() + self.value_arena.len() > 0 {
            (self.shape_arena, self.value_arena) = (Arena::new(), Arena::new());
        }
        let engine = self.engine.get_mut();
        engine.clear_tape();
        &mut engine.storage.gradients
    }

    /// Forgets the tape, any error, and all gradients and curvatures. Memory and planned kernels are kept, which makes
    /// a reused graph much faster than a new one.
    pub fn clear(&mut self) {
        self.finish().clear();
        self.curvatures().clear();
        // Whether a weight is packed decides the rounding, which should not depend on earlier tapes.
        let engine = self.engine.get_mut();
        if engine.settings.mode != Mode::Infer {
            engine.storage.parameter_version += 1;
        }
    }

    /// Sets the gradients and curvatures of all variables and parameters to zero, and keeps the tape.
    ///
    /// Inside a trainer's loss closure, this and `backward` act on scratch gradients, and do not affect the step.
    pub fn zero_grad(&self) {
        let mut engine = self.engine.borrow_mut();
        engine.storage.activate_isolation();
        engine.storage.gradients.set_zero();
        engine.storage.curvatures.set_zero();
        engine.clear_leaf_derivatives();
    }

    /// Runs `record` with gradients and curvatures that start at zero and are discarded afterwards. Those that earlier
    /// tapes have accumulated are kept. Calls must not be nested.
    #[doc(hidden)]
    pub fn isolate_gradients<R>(&self, record: impl FnOnce() -> R) -> R {
        self.engine.borrow_mut().storage.request_isolation();
        let result = record();
        let mut engine = self.engine.borrow_mut();
        if engine.storage.end_isolation() {
            engine.clear_leaf_derivatives();
        }
        result
    }

    #[inline]
    pub(crate) fn owns(&self, var: &Var) -> bool {
        std::ptr::eq(self, var.graph)
    }

    #[inline(always)]
    pub(crate) fn owns_all(&self, vars: &[Var]) -> bool {
        vars.iter().all(|var| self.owns(var))
    }

    #[track_caller]
    pub(crate) fn check(&self, op: &'static str, var: &Var) -> Result<()> {
        self.engine.borrow().check_error()?;
        if self.owns(var) { Ok(()) } else { Err(var.report(op, Fault::ForeignHandle)) }
    }

    /// Records `op`, or keeps the reason that it cannot be recorded.
    #[track_caller]
    #[inline(always)]
    pub(crate) fn record<'g, O: Op>(&'g self, op: &O, operands: &[Var<'g>], immediates: &[usize]) -> Var<'g> {
        let recorded = match self.owns_all(operands) {
            false => Err(Fault::ForeignHandle),
            true => self.engine.borrow_mut().record(op, operands, immediates, Location::caller()),
        };
        match recorded {
            Ok(node) => Var { graph: self, node },
            Err(fault) => self.refuse(op.name(), fault, operands),
        }
    }

    /// Records an error of `op` at the caller's line, and returns a handle to stand for the
    /// result. This is how a layer rejects bad input without a `Result` of its own.
    #[track_caller]
    #[cold]
    pub fn refuse<'g>(&'g self, op: &'static str, fault: Fault, operands: &[Var<'_>]) -> Var<'g> {
        let site = Location::caller();
        // Only the first error is shown, so no other is described.
        let operands = if self.engine.borrow().recorder.error.is_none() { operands } else { &[] };
        let operands = operands.iter().map(|var| var.graph.engine.borrow().describe(var.node)).collect();
        let node = self.engine.borrow_mut().recorder.record_error(Error::at(site, op, fault, operands), site);
        Var { graph: self, node }
    }
}
