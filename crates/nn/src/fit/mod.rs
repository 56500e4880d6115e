//! The training loop.

mod fingerprint;
mod history;
#[cfg(feature = "plots")]
mod plot;
mod probe;
mod progress;
mod resume;

use std::collections::HashSet;
use std::io::{self, Write};
use std::panic::Location;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Instant;

use lockgrad_data::{Shuffler, write_atomically};
use lockgrad_graph::{Error, Fault, Graph, Result, Var};
use serde::{Deserialize, Serialize};

pub use history::{Epoch, History};

pub(crate) use self::probe::Probe;
use self::probe::probe_step;
use self::progress::{Progress, format_epoch};
use self::resume::RunState;
use crate::{Checkpoint, Parameters, Trainer, require};

const NO_SCORE: &str = "early stopping needs a score from validate";

type Validate<'a> = dyn FnMut(&mut Trainer) -> Result<Vec<(String, f64)>> + 'a;

/// Puts a history into a file, as a table or as a picture.
type Report = fn(&History, &mut dyn Write) -> io::Result<()>;

/// Which way a score is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Best {
    /// As for an accuracy.
    Highest,
    /// As for a loss.
    Lowest,
}

/// A training loop: shuffled batches, a line for each epoch, and if asked for, validation, early stopping, a log, a
/// picture and a checkpoint to resume from.
///
/// ```
/// # use lockgrad_graph::{Graph, Reduction, Var};
/// # use lockgrad_nn::{Best, Fit, Linear, Parameters, Sgd, Trainer};
/// fn loss<'g>(line: &Linear, g: &'g Graph, &(x, y): &(f32, f32)) -> Var<'g> {
///     line.apply(g.constant(&[x])).mse_loss(g.constant(&[y]), Reduction::Sum)
/// }
/// let mut parameters = Parameters::new(1);
/// let line = Linear::new(&mut parameters, "line", 1, 1)?;
/// let (train, dev) = ([(0.0, 1.0), (1.0, 3.0), (2.0, 5.0)], [(3.0, 7.0)]);
/// let history = Fit::new(100, 2)
///     .validate(|trainer| Ok([("dev loss", trainer.mean(&dev, |g, point| loss(&line, g, point))?)]))
///     .stop_early(Best::Lowest, 10)
///     .run(&mut Trainer::new(Sgd::new(0.1)), &parameters, &train, |g, point| loss(&line, g, point))?;
/// assert!(history.epochs[history.best.unwrap()].scores[0].1 < 1e-3);
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[must_use]
pub struct Fit<'a> {
    epochs: usize,
    batch: usize,
    seed: u64,
    drops_last: bool,
    is_quiet: bool,
    validate: Option<Box<Validate<'a>>>,
    stopping: Option<(Best, usize)>,
    reports: Vec<(PathBuf, Report)>,
    checkpoint: Option<(PathBuf, Checkpoint)>,
    ignores_fingerprint: bool,
    save_every: Option<u64>,
}

impl<'a> Fit<'a> {
    /// A run of this many epochs, in batches of this size.
    pub fn new(epochs: usize, batch: usize) -> Self {
        Fit {
            epochs,
            batch,
            seed: 0,
            drops_last: false,
            is_quiet: false,
            validate: None,
            stopping: None,
            reports: Vec::new(),
            checkpoint: None,
            ignores_fingerprint: false,
            save_every: None,
        }
    }

    /// The steps of the whole run on this many examples, which a schedule may need.
    pub fn steps(&self, examples: usize) -> u64 {
        (self.epochs as u64).saturating_mul(self.batches(examples) as u64)
    }

    /// Shuffles by this seed, rather than by 0.
    pub fn seed(self, seed: u64) -> Self {
        Fit { seed, ..self }
    }

    /// Leaves out each epoch's last batch if it is short. Batch norm, for one, cannot train on a single example.
    pub fn drop_last(self) -> Self {
        Fit { drops_last: true, ..self }
    }

    /// Prints nothing. Otherwise each epoch prints a line, and with the cargo feature `progress-bar` a terminal also
    /// shows a bar.
    pub fn quiet(self) -> Self {
        Fit { is_quiet: true, ..self }
    }

    /// After each epoch, calls `validate` for some scores with their names.
    pub fn validate<Name: Into<String>, Scores: IntoIterator<Item = (Name, f64)>>(
        self,
        mut validate: impl FnMut(&mut Trainer) -> Result<Scores> + 'a,
    ) -> Self {
        let named = move |trainer: &mut Trainer| {
            Ok(validate(trainer)?.into_iter().map(|(name, score)| (name.into(), score)).collect())
        };
        Fit { validate: Some(Box::new(named)), ..self }
    }

    /// Stops once the first score has not improved for `patience` epochs, or for one if that is 0. The run then ends,
    /// as it does after its last epoch or an error, with the weights of the best one.
    pub fn stop_early(self, best: Best, patience: usize) -> Self {
        Fit { stopping: Some((best, patience)), ..self }
    }

    /// After each epoch, writes the [`History`] to this CSV file.
    pub fn log(mut self, path: impl Into<PathBuf>) -> Self {
        self.reports.push((path.into(), History::tabulate));
        self
    }

    /// After each epoch, saves the whole run at `path`, together with `extras` such as vocabularies. If that file
    /// exists, the run goes on from it, and gives the bits that it would have given without stopping. It is an error if
    /// the number of examples, the batches, the seed, the way of early stopping, a value of `extras` or the run's
    /// [fingerprint](Self::ignore_fingerprint) has changed.
    ///
    /// With early stopping, [`Checkpoint::load`] reads the best weights so far from the file.
    pub fn checkpoint(self, path: impl Into<PathBuf>, extras: Checkpoint) -> Self {
        Fit { checkpoint: Some((path.into(), extras)), ..self }
    }

    /// Resumes even if the run's fingerprint has changed, as after a deliberate change of the learning rate.
    ///
    /// The fingerprint has the optimizer's settings, the dropout seed, the initial weights, and the loss and gradient
    /// norm of the first batch. To compare those, a resume repeats the first step as a dry run, which updates nothing.
    pub fn ignore_fingerprint(self) -> Self {
        Fit { ignores_fingerprint: true, ..self }
    }

    /// Saves that checkpoint after every this many steps too.
    pub fn save_every(self, steps: u64) -> Self {
        Fit { save_every: Some(steps), ..self }
    }

    /// Trains on the `loss` of each of `examples`, as in [`Trainer::step`]. Early stopping and the checkpoint keep
    /// `parameters`, so it must hold all that `loss` uses; to leave some untrained, [freeze](Parameters::set_frozen)
    /// them.
    #[track_caller]
    pub fn run<E: Sync>(
        self,
        trainer: &mut Trainer,
        parameters: &Parameters,
        examples: &[E],
        loss: impl for<'g> Fn(&'g Graph, &E) -> Var<'g> + Sync,
    ) -> Result<History> {
        let site = Location::caller();
        self.run_steps(trainer, parameters, examples, |trainer, batch| {
            trainer
                .step(batch, |g, example| loss(g, example))
                .map_err(|error| crate::passed_on(error, file!(), site))
        })
    }

    /// As [`run`](Self::run), with a `step` of your own that takes a batch and gives its mean loss. It may change the
    /// examples first, or call [`Trainer::step_batch`].
    #[track_caller]
    pub fn run_steps<E, Failure: From<Error>>(
        mut self,
        trainer: &mut Trainer,
        parameters: &Parameters,
        examples: &[E],
        mut step: impl FnMut(&mut Trainer, &[&E]) -> Result<f64, Failure>,
    ) -> Result<History, Failure> {
        self.check_options(examples.len())?;
        if !trainer.is_leader() {
            (self.is_quiet, self.reports) = (true, Vec::new());
        }
        let (seed, batch_size) = (self.seed, self.batch);
        let mut state = self.load_state(trainer, parameters, examples.len(), &mut |trainer| {
            let batch = Shuffler::new(seed).next_batch(examples, batch_size).unwrap_or_default();
            // The trainer's probe has the outcome.
            drop(step(trainer, &batch));
        })?;
        parameters.is_fitted.store(true, Ordering::Relaxed);
        let outcome = self.run_epochs((trainer, parameters), examples, &mut state, step);
        if let Some(best) = state.best_weights {
            best.load(parameters)?;
        }
        outcome.map(|()| state.history)
    }

    #[track_caller]
    fn run_epochs<E, Failure: From<Error>>(
        &mut self,
        (trainer, parameters): (&mut Trainer, &Parameters),
        examples: &[E],
        state: &mut RunState,
        mut step: impl FnMut(&mut Trainer, &[&E]) -> Result<f64, Failure>,
    ) -> Result<(), Failure> {
        self.report(&state.history)?;
        if self.is_over(&state.history) && state.best_weights.is_some() {
            // The file may have the best weights in the layout that `load` does not read.
            self.save(trainer, parameters, state)?;
        }
        let (start, earlier, progress) = (Instant::now(), state.epoch.seconds, self.progress(state));
        while !self.is_over(&state.history) {
            while let Some(batch) = state.shuffler.next_batch(examples, self.batch) {
                if self.drops_last && batch.len() < self.batch {
                    continue;
                }
                state.epoch.rate = trainer.optimizer.rate();
                let loss = match &mut state.fingerprint {
                    Some(fingerprint) if state.seen == 0 && state.history.epochs.is_empty() => {
                        let (loss, summary) = probe_step(trainer, false, |trainer| step(trainer, &batch));
                        fingerprint.start.first_step = summary.filter(|summary| summary.is_finite());
                        loss?
                    }
                    _ => step(trainer, &batch)?,
                };
                if !loss.is_finite() {
                    return Err(Error::new("fit", Fault::NonFiniteLoss(loss)).into());
                }
                state.epoch.loss += loss * batch.len() as f64;
                (state.seen, state.epoch.seconds) =
                    (state.seen + batch.len(), earlier + start.elapsed().as_secs_f64());
                progress.iter().for_each(Progress::step);
                if self.save_every.is_some_and(|steps| trainer.steps().is_multiple_of(steps)) {
                    self.save(trainer, parameters, state)?;
                }
            }
            if self.end_epoch(trainer, state, progress.as_ref())? {
                state.best_weights = Some(weights_of(parameters, trainer)?);
            }
            self.save(trainer, parameters, state)?;
            self.report(&state.history)?;
        }
        Ok(())
    }

    #[track_caller]
    fn check_options(&self, examples: usize) -> Result<()> {
        require("fit", examples > 0, "there are no examples")?;
        require("fit", self.batch > 0, "a batch must have at least one example")?;
        require(
            "fit",
            self.batches(examples) > 0,
            "drop_last leaves no batch, since the examples do not fill one",
        )?;
        require("fit", self.stopping.is_none() || self.validate.is_some(), NO_SCORE)?;
        require(
            "fit",
            self.save_every.is_none() || self.checkpoint.is_some(),
            "save_every needs a checkpoint",
        )?;
        require("fit", self.save_every != Some(0), "save_every needs at least one step")?;
        let mut paths = HashSet::new();
        for path in
            self.reports.iter().map(|report| &report.0).chain(self.checkpoint.iter().map(|file| &file.0))
        {
            require(
                "fit",
                paths.insert(path),
                format!("{path:?} is the path of two outputs; give each its own"),
            )?;
        }
        Ok(())
    }

    /// How many an epoch has.
    fn batches(&self, examples: usize) -> usize {
        let size = self.batch.max(1);
        if self.drops_last { examples / size } else { examples.div_ceil(size) }
    }

    fn progress(&self, at: &RunState) -> Option<Progress> {
        let done = at.history.epochs.len() * self.batches(at.plan.examples) + at.seen / self.batch;
        (!self.is_quiet).then(|| Progress::new(done as u64, self.steps(at.plan.examples)))
    }

    fn is_over(&self, history: &History) -> bool {
        let waited = history.epochs.len() - history.best.map_or(0, |best| best + 1).min(history.epochs.len());
        history.epochs.len() >= self.epochs
            || self.stopping.is_some_and(|(_, patience)| waited >= patience.max(1))
    }

    /// Returns whether it is the best epoch so far.
    #[track_caller]
    fn end_epoch(
        &mut self,
        trainer: &mut Trainer,
        at: &mut RunState,
        progress: Option<&Progress>,
    ) -> Result<bool> {
        let scores =
            self.validate.as_mut().map(|validate| validate(trainer)).transpose()?.unwrap_or_default();
        require("fit", self.stopping.is_none() || !scores.is_empty(), NO_SCORE)?;
        let mut names = HashSet::new();
        for (name, _) in &scores {
            require("fit", names.insert(name), format!("two scores are named {name:?}"))?;
        }
        let loss = std::mem::take(&mut at.epoch.loss) / std::mem::take(&mut at.seen) as f64;
        let (mut epoch, history) = (Epoch { loss, scores, ..at.epoch }, &mut at.history);
        if let Some(job) = &mut trainer.job {
            // So that all the processes stop together.
            epoch = job.leaders("fit", epoch)?;
        }
        let merit = |epoch: &Epoch| {
            let ((best, _), (_, score)) = self.stopping.zip(epoch.scores.first())?;
            Some(if best == Best::Highest { *score } else { -score }).filter(|merit| !merit.is_nan())
        };
        let is_best = merit(&epoch) > history.best.and_then(|best| merit(history.epochs.get(best)?));
        history.best = if is_best { Some(history.epochs.len()) } else { history.best };
        if let Some(progress) = progress {
            progress.print(&format_epoch(history.epochs.len() + 1, &epoch));
        }
        history.epochs.push(epoch);
        Ok(is_best)
    }

    #[track_caller]
    fn report(&self, history: &History) -> Result<()> {
        for (path, report) in &self.reports {
            crate::filed("fit", write_atomically(path, |file| report(history, file)))?;
        }
        Ok(())
    }
}

/// The weights to come back to. Any that `parameters` lacked would silently stay as the last epoch left them.
#[track_caller]
fn weights_of(parameters: &Parameters, trainer: &Trainer) -> Result<Checkpoint> {
    for trained in trainer.optimizer.memories.keys() {
        let complaint = format!("the optimizer has trained {trained:?}, which is not among the parameters");
        require("fit", parameters.contains(trained), complaint)?;
    }
    Checkpoint::of(parameters)
}
