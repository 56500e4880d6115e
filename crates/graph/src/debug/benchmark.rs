//! Timing a user's training step, stage by stage.

use std::fmt;
use std::time::{Duration, Instant};

use super::Profile;
use crate::{Gradients, Graph, Mode, Result, Settings, Threads, Timings, Var};

/// How long [`Benchmark::run`] warms up, and how long it then measures.
const WARM_UP: Duration = Duration::from_millis(100);
const MEASUREMENT: Duration = Duration::from_millis(500);

type Loss<'a> = dyn for<'g> FnMut(&'g Graph) -> Var<'g> + 'a;
type Update<'a> = dyn FnMut(&mut Gradients) -> Result<()> + 'a;

/// Times training steps of a closure that records a loss, on a warm graph and one thread.
///
/// Equal nodes are not merged, so a batch of equal dummy inputs takes as long as one of distinct inputs.
///
/// ```
/// # use lockgrad_graph::Benchmark;
/// let timings = Benchmark::new(|g| g.variable(&[0.5; 1000]).tanh()).run()?;
/// println!("{timings}");
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
pub struct Benchmark<'a> {
    graph: Graph,
    loss: Box<Loss<'a>>,
    update: Option<Box<Update<'a>>>,
}

impl<'a> Benchmark<'a> {
    /// If the result of `loss` has several elements, the step is taken on their sum.
    pub fn new(loss: impl for<'g> FnMut(&'g Graph) -> Var<'g> + 'a) -> Self {
        Benchmark { graph: Graph::training(0), loss: Box::new(loss), update: None }
            .with_settings(Settings::default())
    }

    /// Ends each step with `update`, as in `|gradients| optimizer.step(gradients)`. Without one, no parameter changes.
    pub fn with_update(self, update: impl FnMut(&mut Gradients) -> Result<()> + 'a) -> Self {
        Benchmark { update: Some(Box::new(update)), ..self }
    }

    /// Runs on a graph with these settings. The default mode, [`Mode::Evaluate`], leaves the benchmark's mode
    /// unchanged.
    pub fn with_settings(self, settings: Settings) -> Self {
        let mut graph =
            Graph::with(Settings { mode: settings.mode.or(self.graph.settings().mode), ..settings });
        graph.set_threads(&Threads::new(1));
        graph.engine.get_mut().is_benchmark = true;
        Benchmark { graph, ..self }
    }

    /// Runs in this mode. [`Mode::Evaluate`] times a step without dropout and batch statistics.
    pub fn with_mode(mut self, mode: Mode) -> Self {
        self.graph.set_mode(mode);
        self
    }

    /// Warms up, takes steps for half a second, and gives the median of each stage.
    pub fn run(&mut self) -> Result<Timings> {
        self.steps_for(WARM_UP)?;
        let mut steps = self.steps_for(MEASUREMENT)?;
        let middle = steps.len() / 2;
        Ok(Timings::from_fn(|stage| {
            steps.select_nth_unstable_by_key(middle, |step| step.stages()[stage]).1.stages()[stage]
        }))
    }

    /// The total of `count` steps. For criterion:
    /// `bencher.iter_custom(|count| benchmark.steps(count).unwrap().backward)`.
    pub fn steps(&mut self, count: u64) -> Result<Timings> {
        (0..count).try_fold(Timings::default(), |total, _| Ok(total + self.step(|_| {})?))
    }

    /// Warms up, and then times each kernel call of one step. That costs some 30 ns a call.
    pub fn profile(&mut self) -> Result<Profile> {
        self.steps_for(WARM_UP)?;
        // The first of these steps allocates the events.
        let mut profile = Profile::default();
        for _ in 0..2 {
            self.graph.engine.get_mut().hooks.events.get_or_insert_default().clear();
            let start = Instant::now();
            let timings = self.step(|graph| profile = Profile::of(&graph.engine.borrow(), start));
            profile.timings = timings.inspect_err(|_| self.graph.engine.get_mut().hooks.events = None)?;
        }
        self.graph.engine.get_mut().hooks.events = None;
        Ok(profile)
    }

    fn steps_for(&mut self, time: Duration) -> Result<Vec<Timings>> {
        let (start, mut steps) = (Instant::now(), Vec::new());
        while steps.is_empty() || start.elapsed() < time {
            steps.push(self.step(|_| {})?);
        }
        Ok(steps)
    }

    /// `inspect` sees the graph before its tape ends, and is not timed.
    fn step(&mut self, inspect: impl FnOnce(&Graph)) -> Result<Timings> {
        self.graph.clear();
        let engine = self.graph.engine.get_mut();
        (engine.timings, engine.recorder.is_cse_enabled) = (Timings::default(), false);
        let start = Instant::now();
        let loss = (self.loss)(&self.graph);
        if loss.inspect(|tensor| tensor.layout.size() == 1) { loss } else { loss.sum(..) }.backward()?;
        let (recorded, inside) = (start.elapsed(), self.graph.engine.get_mut().timings);
        inspect(&self.graph);
        let start = Instant::now();
        let gradients = self.graph.finish();
        let (record, start) = ((recorded + start.elapsed()).saturating_sub(inside.total()), Instant::now());
        let update =
            self.update.as_mut().map(|update| update(gradients).map(|()| start.elapsed())).transpose()?;
        Ok(Timings { record, update: update.unwrap_or_default(), ..inside })
    }
}

impl fmt::Debug for Benchmark<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Benchmark").field("graph", &self.graph).finish_non_exhaustive()
    }
}
