//! One call for a whole training step, on every core.

use std::ops::Range;
use std::panic::Location;

use lockgrad_graph::{Error, Fault, Graph, Mode, Result, Settings, Var};
use ndarray::{ArrayD, aview0};

use crate::fit::Probe;
use crate::peers::{Job, Share};
use crate::predictor::{part_of, take_until_full};
use crate::{Carry, Optimizer, Parameters, Peers, Predictor};

/// Records some examples, and gives their total loss and the state that each carries on, if they do. It may leave the
/// later examples for another tape, by shortening the range.
type Record<'a> =
    dyn for<'g> Fn(&'g Graph, &mut Range<usize>) -> Result<(Var<'g>, Vec<Vec<Var<'g>>>)> + Sync + 'a;

/// Records a batch, runs it forward and backward, and updates the parameters.
///
/// The batch is cut into one run of examples for each thread, each with a graph of its own, and their gradients
/// are added in order. So the same seed and thread count give the same bits, and other thread counts agree up
/// to rounding, dropout masks included.
#[derive(Debug)]
pub struct Trainer {
    /// It may be changed between steps.
    pub optimizer: Optimizer,
    /// Its graphs serve training too.
    workers: Predictor,
    micro_batch: usize,
    /// Whether `with_threads` was called, which overrides the default of the peers.
    has_thread_count: bool,
    pub(crate) job: Option<Job>,
    pub(crate) probe: Option<Probe>,
}

impl Trainer {
    /// A trainer that uses every core, and draws dropout masks from the seed 0. It takes an [`Optimizer`], or just a
    /// [`Method`](crate::Method).
    pub fn new(optimizer: impl Into<Optimizer>) -> Self {
        Trainer {
            optimizer: optimizer.into(),
            workers: Predictor::new(),
            micro_batch: usize::MAX,
            has_thread_count: false,
            job: None,
            probe: None,
        }
        .with_seed(0)
    }

    /// Uses this many threads, the caller's among them.
    pub fn with_threads(self, count: usize) -> Self {
        Trainer { workers: self.workers.with_threads(count), has_thread_count: true, ..self }
    }

    /// Draws dropout masks from this seed.
    pub fn with_seed(self, seed: u64) -> Self {
        self.with_mode(Mode::Train { seed })
    }

    /// Trains in this mode. With [`Mode::Evaluate`] there is no dropout, and batch norm uses its running statistics and
    /// does not update them.
    pub fn with_mode(mut self, mode: Mode) -> Self {
        self.set_mode(mode);
        self
    }

    /// Trains on graphs with these settings. The default mode, [`Mode::Evaluate`], leaves the trainer's mode and seed
    /// unchanged; [`with_mode`](Self::with_mode) selects it.
    pub fn with_settings(self, settings: Settings) -> Self {
        let mode = settings.mode.or(self.settings().mode);
        Trainer { workers: self.workers.with_settings(Settings { mode, ..settings }), ..self }
    }

    /// Gradient accumulation: a thread records at most this many examples on one tape. That bounds the memory, and
    /// changes only the rounding. Without it, a step ends a tape that [is full](Graph::is_full). The
    /// bound holds for [`predict`](Self::predict) too. [`step_batch`](Self::step_batch) cannot split its batch, so
    /// there a larger one is an error.
    pub fn with_micro_batch(self, examples: usize) -> Self {
        let batch = self.workers.batch.min(examples);
        Trainer { micro_batch: examples.max(1), workers: self.workers.with_batch(batch), ..self }
    }

    /// Data-parallel training. Every process makes the same model and takes the same steps on the same batches. Each
    /// computes its part of a batch, and all apply the summed gradients of `parameters`. The default thread count
    /// becomes [this process's share](Peers::thread_count) of its machine.
    pub fn with_peers(mut self, peers: impl Peers, parameters: &Parameters) -> Self {
        if let Some(count) = peers.thread_count().filter(|_| !self.has_thread_count) {
            self.workers = self.workers.with_threads(count);
        }
        Trainer { job: Some(Job::new(peers, parameters)), ..self }
    }

    /// Whether this is the process that prints and saves: rank 0, or the only one.
    pub fn is_leader(&self) -> bool {
        self.job.as_ref().is_none_or(|job| job.peers.rank() == 0)
    }

    /// The bytes that this process has handed to its [peers](Self::with_peers) so far.
    pub fn bytes_sent(&self) -> u64 {
        self.job.as_ref().map_or(0, |job| job.bytes_sent)
    }

    /// The number of threads that it uses, including the caller's.
    pub fn thread_count(&self) -> usize {
        self.workers.threads.count()
    }

    /// The settings of its graphs.
    pub fn settings(&self) -> Settings {
        self.workers.settings
    }

    pub(crate) fn set_mode(&mut self, mode: Mode) {
        self.workers.settings.mode = mode;
    }

    /// How many steps have succeeded.
    pub fn steps(&self) -> u64 {
        self.optimizer.steps()
    }

    /// Takes one step on the mean of `loss` over `batch`, and returns that mean.
    ///
    /// `loss` records one example, and gives a tensor of one element. If it makes a mistake, or the mean or a
    /// gradient is not finite, the step is an error and changes no parameter. So is a mean that depends on no trainable
    /// parameter. `loss` may run backward passes of its own, as in adversarial training; their gradients are discarded.
    #[track_caller]
    pub fn step<E: Sync>(
        &mut self,
        batch: &[E],
        loss: impl for<'g> Fn(&'g Graph, &E) -> Var<'g> + Sync,
    ) -> Result<f64> {
        self.try_step(batch, |graph, example| Ok(loss(graph, example)))
    }

    /// As [`step`](Self::step), for a `loss` that reads shapes or values, and so can fail.
    #[track_caller]
    pub fn try_step<E: Sync>(
        &mut self,
        batch: &[E],
        loss: impl for<'g> Fn(&'g Graph, &E) -> Result<Var<'g>> + Sync,
    ) -> Result<f64> {
        let (step, site) = (self.steps(), Location::caller());
        let share = self.descend(batch.len(), false, &|graph, examples| {
            let losses = admit_examples(graph, examples).map(|index| {
                graph.begin_example(step, index as u64);
                loss(graph, &batch[index])
            });
            Ok((total(graph, losses, site)?, Vec::new()))
        })?;
        Ok(share.loss)
    }

    /// As [`step`](Self::step), for a `loss` that [reads](Var::read) values to decide what to record. The examples go
    /// in [lockstep](Graph::lockstep).
    #[track_caller]
    pub fn step_async<E: Sync>(
        &mut self,
        batch: &[E],
        loss: impl for<'g> AsyncFn(&'g Graph, &E) -> Result<Var<'g>> + Sync,
    ) -> Result<f64> {
        let (step, site, loss) = (self.steps(), Location::caller(), &loss);
        let share = self.descend(batch.len(), false, &|graph, examples| {
            let losses = graph.lockstep(admit_examples(graph, examples).map(|index| async move {
                graph.begin_example(step, index as u64);
                loss(graph, &batch[index]).await
            }));
            Ok((total(graph, losses.into_iter(), site)?, Vec::new()))
        })?;
        Ok(share.loss)
    }

    /// Truncated backpropagation. As [`step`](Self::step), for a `batch` that holds the next stretch of each of some
    /// streams.
    ///
    /// `loss` is given the state that its stream's [`Carry`] holds, which at first is empty, and leaves the state at
    /// the end of the stretch in its place. If the step succeeds, that goes into the carry.
    #[track_caller]
    pub fn step_carrying<E: Sync>(
        &mut self,
        batch: &[E],
        carries: &mut [Carry],
        loss: impl for<'g> Fn(&'g Graph, &E, &mut Vec<Var<'g>>) -> Var<'g> + Sync,
    ) -> Result<f64> {
        if carries.len() != batch.len() {
            return Err(Error::new(
                "step",
                Fault::Argument(format!("there are {} carries for {} streams", carries.len(), batch.len())),
            ));
        }
        let (step, site, given) = (self.steps(), Location::caller(), &*carries);
        let share = self.descend(batch.len(), false, &|graph, examples| {
            let mut states = Vec::new();
            let losses = admit_examples(graph, examples).map(|index| {
                graph.begin_example(step, index as u64);
                Ok(loss(graph, &batch[index], states.push_mut(given[index].on(graph))))
            });
            Ok((total(graph, losses, site)?, states))
        })?;
        carries.iter_mut().zip(share.carries).for_each(|(carry, next)| *carry = next);
        Ok(share.loss)
    }

    /// Takes one step on a `loss` that records the whole `batch` and gives its mean, and returns that mean.
    ///
    /// This is the step for batch norm, where examples depend on each other. It has one graph, whose kernels are
    /// shared among the threads. With [peers](Self::with_peers), each process's part is a batch of its own.
    #[track_caller]
    pub fn step_batch<E: Sync>(
        &mut self,
        batch: &[E],
        loss: impl for<'g> Fn(&'g Graph, &[E]) -> Var<'g> + Sync,
    ) -> Result<f64> {
        let (site, (rank, ranks)) = (Location::caller(), self.place());
        let (step, limit) = (self.steps() * ranks as u64 + rank as u64, self.micro_batch);
        let count = batch.len().div_ceil(ranks);
        if count > limit {
            let message = format!(
                "step_batch records {count} examples on one tape, which exceeds with_micro_batch({limit}); \
                 pass a smaller batch, raise the limit, or use step if the examples are independent"
            );
            return Err(Error::new("step", Fault::Argument(message)));
        }
        let share = self.descend(batch.len(), true, &|graph, examples| {
            graph.begin_batch(step);
            Ok((
                as_scalar(graph, loss(graph, &batch[examples.clone()]), site)? * examples.len() as f64,
                Vec::new(),
            ))
        })?;
        Ok(share.loss)
    }

    /// The value of `output` for each example, as in [`Predictor::predict`]: batched, on every thread, and without
    /// dropout.
    pub fn predict<E: Sync>(
        &mut self,
        examples: &[E],
        output: impl for<'g> Fn(&'g Graph, &E) -> Var<'g> + Sync,
    ) -> Result<Vec<ArrayD<f32>>> {
        self.workers.predict(examples, output)
    }

    /// As [`Predictor::predict_async`].
    pub fn predict_async<E: Sync, R: Send>(
        &mut self,
        examples: &[E],
        model: impl AsyncFn(&Graph, &E) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        self.workers.predict_async(examples, model)
    }

    /// The mean of every element of `output` over the examples, as [`predict`](Self::predict) computes them. It suits a
    /// validation loss.
    #[track_caller]
    pub fn mean<E: Sync>(
        &mut self,
        examples: &[E],
        output: impl for<'g> Fn(&'g Graph, &E) -> Var<'g> + Sync,
    ) -> Result<f64> {
        let outputs = self.predict(examples, output)?;
        let elements = || outputs.iter().flatten();
        match elements().count() {
            0 => Err(Error::new("mean", Fault::Argument("there is nothing to take the mean of".into()))),
            count => Ok(elements().map(|&x| f64::from(x)).sum::<f64>() / count as f64),
        }
    }

    /// The rank of this process, and how many there are.
    fn place(&self) -> (usize, usize) {
        self.job.as_ref().map_or((0, 1), |job| (job.peers.rank(), job.peers.count()))
    }

    /// Steps on the mean loss of this many `examples`. They may have to be recorded `together`.
    #[track_caller]
    fn descend(&mut self, examples: usize, together: bool, record: &Record) -> Result<Share> {
        if examples == 0 {
            return Err(Error::new(
                "step",
                Fault::Argument("the batch is empty, so it has no mean loss".into()),
            ));
        }
        let mut outcome = self.compute(examples, together, record);
        let Predictor { graphs, threads, .. } = &mut self.workers;
        if let Some(job) = &mut self.job {
            outcome = job.combine(outcome, (self.optimizer.steps(), examples), &mut graphs[0]);
        }
        if let Some(probe) = &mut self.probe {
            probe.observe(outcome.as_ref().ok().map(|share| share.loss), graphs[0].finish());
            if probe.is_dry_run {
                return outcome.map(|share| Share { carries: Vec::new(), ..share });
            }
        }
        let share = outcome?;
        if !share.loss.is_finite() {
            return Err(Error::new("step", Fault::NonFiniteLoss(share.loss)));
        }
        self.optimizer.step_graph(&mut graphs[0], examples, threads)?;
        Ok(share)
    }

    /// Runs this process's part of the batch, and leaves its gradients in the first graph.
    #[track_caller]
    fn compute(&mut self, examples: usize, together: bool, record: &Record) -> Result<Share> {
        let ((rank, ranks), weight, wants_curvature) =
            (self.place(), 1.0 / examples as f64, self.optimizer.wants_curvature());
        let own = part_of(&(0..examples), rank, ranks);
        let (runs, micro_batch) =
            if together { (0..own.len().min(1), usize::MAX) } else { (own.clone(), self.micro_batch) };
        let shares = self.workers.shard(runs, self.workers.settings.mode, &|graph, run| {
            let (mut run, mut share) = (if together { own.clone() } else { run }, Share::default());
            while !run.is_empty() {
                let mut taken = run.start..run.end.min(run.start.saturating_add(micro_batch));
                let (total, states) = graph.isolate_gradients(|| record(graph, &mut taken))?;
                run.start = taken.end;
                graph.retain_values(states.iter().flatten().copied());
                if wants_curvature {
                    graph.retain_all_values();
                }
                graph.backward_from(&[(total, aview0(&weight))])?;
                if wants_curvature {
                    // Other tapes may have the loss nodes. If none has, the optimizer says so.
                    (total * weight).backward_curvature().or_else(|error| {
                        if *error.fault() == Fault::NoLossNode { Ok(()) } else { Err(error) }
                    })?;
                }
                graph.evaluate(states.iter().flatten().copied())?;
                share.add(Share {
                    loss: total.scalar()? * weight,
                    carries: states.iter().map(|state| Carry::of(state)).collect::<Result<_>>()?,
                });
                graph.finish();
            }
            Ok(share)
        })?;
        let (Predictor { graphs, threads, .. }, mut all) = (&mut self.workers, Share::default());
        let (first, others) = graphs.split_first_mut().expect("there is always a graph");
        for other in others {
            first.curvatures().absorb(other.curvatures(), threads)?;
            first.finish().absorb(other.finish(), threads)?;
        }
        shares.into_iter().for_each(|share| all.add(share));
        Ok(all)
    }
}

/// The call of the step, which a closure cannot see by itself.
type Site = &'static Location<'static>;

fn total<'g>(graph: &'g Graph, losses: impl Iterator<Item = Result<Var<'g>>>, site: Site) -> Result<Var<'g>> {
    Ok(graph.padd(losses.map(|loss| as_scalar(graph, loss?, site)).collect::<Result<Vec<_>>>()?))
}

/// A loss with rank 0.
fn as_scalar<'g>(graph: &'g Graph, loss: Var<'g>, site: Site) -> Result<Var<'g>> {
    let fault = match loss.shape()? {
        _ if !std::ptr::eq(loss.graph(), graph) => Fault::ForeignHandle,
        [] => return Ok(loss),
        shape if shape.iter().all(|&extent| extent == 1) => return Ok(loss.reshape(&[])),
        shape => Fault::Shape(format!("a loss must have one element, but its shape is {shape:?}")),
    };
    Err(Error::new("step", fault).located_at(site))
}

/// Returns the indices of the `examples` that fit on `graph`, and shortens `examples` to those.
fn admit_examples(graph: &Graph, examples: &mut Range<usize>) -> impl Iterator<Item = usize> {
    take_until_full(graph, examples.clone()).inspect(|index| examples.end = index + 1)
}
