//! Running a model on many examples, on every core.

use std::ops::Range;

use lockgrad_graph::{Graph, Mode, Result, Settings, Threads, Var};
use ndarray::ArrayD;

/// Runs a model in [inference](Mode::Infer). The examples are cut into a run for each thread, and each run into
/// batches.
///
/// Keep it between calls: its graphs keep their memory and their packed weights.
#[derive(Debug)]
pub struct Predictor {
    pub(crate) settings: Settings,
    pub(crate) threads: Threads,
    /// For the kernels of a graph that runs beside others.
    alone: Threads,
    pub(crate) graphs: Vec<Graph>,
    pub(crate) batch: usize,
}

impl Default for Predictor {
    fn default() -> Self {
        Predictor::new()
    }
}

impl Predictor {
    /// One that uses every core, in batches of 64.
    pub fn new() -> Self {
        Predictor {
            settings: Settings::default(),
            threads: Threads::default(),
            alone: Threads::new(1),
            graphs: Vec::new(),
            batch: 64,
        }
    }

    /// Uses this many threads, the caller's among them.
    pub fn with_threads(self, count: usize) -> Self {
        Predictor { threads: Threads::new(count), ..self }
    }

    /// Records at most this many examples on one tape.
    pub fn with_batch(self, examples: usize) -> Self {
        Predictor { batch: examples.max(1), ..self }
    }

    /// Computes with these settings, but for their mode.
    pub fn with_settings(self, settings: Settings) -> Self {
        Predictor { settings, graphs: Vec::new(), ..self }
    }

    /// The value of `output` for each example, in order.
    pub fn predict<E: Sync>(
        &mut self,
        examples: &[E],
        output: impl for<'g> Fn(&'g Graph, &E) -> Var<'g> + Sync,
    ) -> Result<Vec<ArrayD<f32>>> {
        self.in_batches(examples, &|graph, batch| {
            let outputs: Vec<Var> =
                take_until_full(graph, batch).map(|example| output(graph, example)).collect();
            graph.evaluate(outputs.iter().copied())?;
            outputs.into_iter().map(Var::value).collect()
        })
    }

    /// The result of `model` for each example, in order. It may [read](Var::read) values to decide what to record, and
    /// the examples of a batch go in [lockstep](Graph::lockstep).
    pub fn predict_async<E: Sync, R: Send>(
        &mut self,
        examples: &[E],
        model: impl AsyncFn(&Graph, &E) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        self.in_batches(examples, &|graph, batch| {
            graph
                .lockstep(take_until_full(graph, batch).map(|example| model(graph, example)))
                .into_iter()
                .collect()
        })
    }

    /// `work` may give the results of only the first examples of a batch, and is then offered the rest again.
    fn in_batches<E: Sync, R: Send>(
        &mut self,
        examples: &[E],
        work: &(impl Fn(&Graph, &[E]) -> Result<Vec<R>> + Sync),
    ) -> Result<Vec<R>> {
        let size = self.batch;
        let shards = self.shard(0..examples.len(), Mode::Infer, &|graph, shard| {
            let mut results = Vec::with_capacity(shard.len());
            while let Some(batch) = examples[shard.clone()][results.len()..].chunks(size).next() {
                results.extend(work(graph, batch)?);
                graph.clear();
            }
            Ok(results)
        })?;
        Ok(shards.into_iter().flatten().collect())
    }

    /// Cuts `all` into a run for each thread, and gives each run to `work` with a cleared graph.
    pub(crate) fn shard<R: Send>(
        &mut self,
        all: Range<usize>,
        mode: Mode,
        work: &(dyn Fn(&mut Graph, Range<usize>) -> Result<R> + Sync),
    ) -> Result<Vec<R>> {
        let count = self.threads.count().min(all.len());
        while self.graphs.len() < count.max(1) {
            self.graphs.push(Graph::with(self.settings));
        }
        // A step that failed has left its tapes, and their snapshots of the parameters, behind.
        self.graphs.iter_mut().for_each(Graph::clear);
        let kernel_threads = if count == 1 { &self.threads } else { &self.alone };
        let mut results: Vec<Option<Result<R>>> = (0..count).map(|_| None).collect();
        self.threads.for_each(
            self.graphs.iter_mut().zip(&mut results).enumerate(),
            |(index, (graph, result))| {
                graph.set_mode(mode);
                graph.set_threads(kernel_threads);
                *result = Some(work(graph, part_of(&all, index, count)));
            },
        );
        results.into_iter().flatten().collect()
    }
}

/// Returns the first `examples`, until those that have been recorded [fill](Graph::is_full) `graph`.
pub(crate) fn take_until_full<I: IntoIterator>(graph: &Graph, examples: I) -> impl Iterator<Item = I::Item> {
    examples
        .into_iter()
        .enumerate()
        .take_while(|&(count, _)| !graph.is_full(count))
        .map(|(_, example)| example)
}

/// Number `index` of `count` nearly equal parts.
pub(crate) fn part_of(all: &Range<usize>, index: usize, count: usize) -> Range<usize> {
    all.start + index * all.len() / count..all.start + (index + 1) * all.len() / count
}
