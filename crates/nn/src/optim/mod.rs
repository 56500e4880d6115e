//! Optimizers: a [`Method`] for each group of parameters, a [`Schedule`], and what they remember.

mod methods;
mod schedule;
mod sdlm;
mod summary;

use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering};

use indexmap::IndexMap;
use lockgrad_graph::{
    Error, Fault, Gradients, Graph, Parameter, Reach, Result, Threads, Transaction, UpdateRule,
};

pub use methods::{Adadelta, Adagrad, Adam, AdamW, RmsProp, Sgd};
pub use schedule::{OneCycle, Schedule};
pub(crate) use sdlm::Sample;
pub use sdlm::{Sampling, Sdlm};

/// Above this product of gradient and rate, an update is first tried on copies. Below it, even a sum of squared
/// gradients cannot overflow `f32`.
const MAX_UNCHECKED_STEP: f64 = (1u64 << 40) as f64;

const NO_GRADIENT: &str = "no trainable parameter has a gradient; compute the loss from a parameter that is not \
    frozen, without value() or detach() in between, and in a manual loop call backward() before each step";

/// A way of descending, with its settings. An [`Optimizer`] applies it, and keeps its states.
pub trait Method: std::fmt::Debug + Send + Sync + 'static {
    /// Its name in errors and checkpoints.
    fn name(&self) -> &'static str;

    /// The learning rate, before any schedule.
    fn rate(&self) -> f64;

    /// Its arithmetic. This is asked for once.
    fn rule(&self) -> UpdateRule;

    /// The settings of that rule for one update.
    fn settings(&self, pace: Pace) -> Vec<f64> {
        vec![pace.rate]
    }

    /// Why its settings would spoil the weights, if they would.
    fn check(&self) -> Result<(), Fault> {
        Ok(())
    }

    /// Which rows of a table it visits.
    fn reach(&self) -> Reach {
        Reach::AllRows
    }

    /// How it samples curvature, if it does. Its first two states are then the total curvature of the sample in use,
    /// and that of the sample being drawn.
    fn sampling(&self) -> Option<Sampling> {
        None
    }
}

/// Where one update stands in a run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pace {
    /// The learning rate, after the schedule.
    pub rate: f64,
    /// The momentum, if the schedule sets it.
    pub momentum: Option<f64>,
    /// Which of this parameter's updates it is, counting from 1.
    pub update: u64,
    /// The examples in the sample of curvature that is in use.
    pub sampled: usize,
}

/// Refuses a setting that is negative, NaN or not below `limit`.
fn check(name: &str, value: f64, limit: f64) -> Result<(), Fault> {
    let refusal =
        || Fault::Argument(format!("{name} must be at least 0 and below {limit}, but it is {value}"));
    (0.0..limit).contains(&value).then_some(()).ok_or_else(refusal)
}

/// Refuses a setting that cannot be divided by.
fn check_positive(name: &str, value: f64) -> Result<(), Fault> {
    let refusal = || Fault::Argument(format!("{name} must be positive, but it is {value}"));
    (value as f32 > 0.0).then_some(()).ok_or_else(refusal)
}

#[derive(Debug)]
pub(crate) struct Group {
    pub method: Box<dyn Method>,
    pub rule: UpdateRule,
}

impl Group {
    fn new(method: impl Method) -> Self {
        Group { rule: method.rule(), method: Box::new(method) }
    }
}

/// What is remembered of one parameter.
#[derive(Debug)]
pub(crate) struct Memory {
    pub states: Vec<Parameter>,
    pub updates: u64,
}

/// Changes parameters by their gradients. One that has no gradient is left alone, as in PyTorch, but a step in which
/// none has a gradient is an error.
///
/// ```
/// # use lockgrad_nn::{AdamW, Linear, Optimizer, Parameters, Schedule};
/// let mut parameters = Parameters::new(1);
/// let _model = (Linear::new(&mut parameters, "body", 8, 8)?, Linear::new(&mut parameters, "head", 8, 2)?);
/// let optimizer = Optimizer::new(AdamW::new(1e-3))
///     .with_group(parameters.under("body"), AdamW { weight_decay: 0.0, ..AdamW::new(1e-5) })
///     .with_schedule(Schedule::warm_up(100).then(100, Schedule::decay(900)))
///     .with_clipping(1.0);
/// assert_eq!(optimizer.rate(), 1e-5);
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[derive(Debug)]
pub struct Optimizer {
    /// Every group's rate is multiplied by this, which may be changed between steps. It starts at 1.
    pub rate_factor: f64,
    /// Unique in this process.
    pub(crate) id: u64,
    /// The first call of `with_group` that had no parameters.
    empty_group: Option<&'static Location<'static>>,
    pub(crate) schedule: Schedule,
    clipping: Option<f64>,
    groups: Vec<Group>,
    /// The group of each parameter that is not in the first.
    members: IndexMap<Parameter, usize>,
    pub(crate) memories: IndexMap<Parameter, Memory>,
    pub(crate) steps: u64,
    pub(crate) sample: Sample,
}

impl<M: Method> From<M> for Optimizer {
    fn from(method: M) -> Self {
        Optimizer::new(method)
    }
}

impl Optimizer {
    /// Updates every parameter by `method`, at a constant rate.
    pub fn new(method: impl Method) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Optimizer {
            rate_factor: 1.0,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            empty_group: None,
            schedule: Schedule::Constant,
            clipping: None,
            groups: vec![Group::new(method)],
            members: IndexMap::new(),
            memories: IndexMap::new(),
            steps: 0,
            sample: Sample::default(),
        }
    }

    /// Updates these `parameters` by another `method`, or with other settings. They leave any earlier group, and
    /// their states start again. If `parameters` is empty, as for a misspelt name, every step is an error.
    #[track_caller]
    pub fn with_group<'a>(
        mut self,
        parameters: impl IntoIterator<Item = &'a Parameter>,
        method: impl Method,
    ) -> Self {
        let mut parameters = parameters.into_iter().peekable();
        if parameters.peek().is_none() {
            self.empty_group.get_or_insert(Location::caller());
        }
        for parameter in parameters {
            self.members.insert(parameter.clone(), self.groups.len());
        }
        self.memories.retain(|parameter, _| self.members.get(parameter) != Some(&self.groups.len()));
        self.groups.push(Group::new(method));
        self
    }

    /// Moves every group's rate by this schedule, which counts steps.
    pub fn with_schedule(self, schedule: Schedule) -> Self {
        Optimizer { schedule, ..self }
    }

    /// Before each update, scales the gradients so that their joint norm is at most `limit`.
    pub fn with_clipping(self, limit: f64) -> Self {
        Optimizer { clipping: Some(limit), ..self }
    }

    /// How many steps have succeeded.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The first group's rate in the next step.
    pub fn rate(&self) -> f64 {
        self.rate_of(&self.groups[0])
    }

    /// Whether the next batch should also have a curvature pass from its mean loss.
    pub fn wants_curvature(&self) -> bool {
        self.sampling().is_some_and(|sampling| self.sample.is_open(sampling))
    }

    /// Updates the parameters and uses up the gradients, which come from [`Graph::finish`].
    ///
    /// It is an error if there is no gradient, or one that is not finite or so large that the update would overflow.
    /// Then nothing changes, and the gradients are forgotten.
    #[track_caller]
    pub fn step(&mut self, gradients: &mut Gradients) -> Result<()> {
        let outcome = self.prepare(gradients);
        self.conclude(outcome, gradients, &Threads::new(1))
    }

    /// Ends the tape of `graph`, and steps on its gradients with the help of `threads`. They come from this many
    /// `examples`, as do its curvatures if those were [wanted](Self::wants_curvature).
    #[track_caller]
    pub fn step_graph(&mut self, graph: &mut Graph, examples: usize, threads: &Threads) -> Result<()> {
        let mut outcome = self.prepare(graph.finish());
        if let (&Ok(bound), Some(sampling)) = (&outcome, self.sampling()) {
            outcome = self.observe(sampling, examples, graph.curvatures(), threads).map(|()| bound);
        }
        graph.curvatures().clear();
        self.conclude(outcome, graph.finish(), threads)
    }

    pub(crate) fn group_of(&self, parameter: &Parameter) -> &Group {
        &self.groups[self.members.get(parameter).copied().unwrap_or(0)]
    }

    fn rate_of(&self, group: &Group) -> f64 {
        self.schedule.rate(group.method.rate(), self.steps) * self.rate_factor
    }

    /// Returns the group of `parameter`, its states, and the settings of its next update.
    fn get_update_arguments(&self, parameter: &Parameter) -> (&Group, &[Parameter], Vec<f64>) {
        let (group, Memory { states, updates }) = (self.group_of(parameter), &self.memories[parameter]);
        let (rate, momentum) = (self.rate_of(group), self.schedule.momentum(self.steps));
        (
            group,
            states,
            group.method.settings(Pace { rate, momentum, update: updates + 1, sampled: self.sample.in_use }),
        )
    }

    fn sampling(&self) -> Option<Sampling> {
        self.groups.iter().find_map(|group| group.method.sampling())
    }

    #[track_caller]
    fn remember(&mut self, parameter: Parameter) -> Result<()> {
        if !self.memories.contains_key(&parameter) {
            let states = self.group_of(&parameter).rule.new_states(&parameter)?;
            self.memories.insert(parameter, Memory { states, updates: 0 });
        }
        Ok(())
    }

    /// Does whatever can be refused, so that a refusal leaves the model as it was. Returns an upper bound of the
    /// gradients' elements.
    #[track_caller]
    fn prepare(&mut self, gradients: &mut Gradients) -> Result<f64> {
        for group in &self.groups {
            if let Err(fault) =
                check("the rate", self.rate_of(group), f32::MAX.into()).and(group.method.check())
            {
                return Err(Error::new(group.method.name(), fault));
            }
        }
        if let Some(site) = self.empty_group {
            let message =
                "the group has no parameters; check the name given to Parameters::under, or remove the group";
            return Err(Error::new("with_group", Fault::Argument(message.into())).located_at(site));
        }
        crate::require("step", gradients.parameters().any(|parameter| !parameter.is_frozen()), NO_GRADIENT)?;
        gradients.check_masks()?;
        gradients.check_averages()?;
        let bound = match self.clipping {
            Some(limit) => gradients.clip_norm(limit)?.min(limit),
            None => gradients.compute_upper_bound()?,
        };
        for parameter in gradients.parameters() {
            self.remember(parameter)?;
        }
        Ok(bound)
    }

    #[track_caller]
    fn conclude(
        &mut self,
        prepared: Result<f64>,
        gradients: &mut Gradients,
        threads: &Threads,
    ) -> Result<()> {
        let outcome = match prepared {
            Ok(bound) => self.update(gradients, bound, threads),
            Err(error) => Err(error),
        };
        gradients.clear();
        outcome
    }

    #[track_caller]
    fn update(&mut self, gradients: &mut Gradients, gradient_bound: f64, threads: &Threads) -> Result<()> {
        if self.sampling().is_some() && self.sample.in_use == 0 {
            let fault = Fault::Argument("no curvature has been observed yet; use step_graph".into());
            return Err(Error::new("step", fault));
        }
        let parameters: Vec<_> = gradients.parameters().filter(|parameter| !parameter.is_frozen()).collect();
        let max_rate = self.groups.iter().map(|group| self.rate_of(group)).fold(1.0, f64::max);
        if gradient_bound.max(1.0) * max_rate > MAX_UNCHECKED_STEP {
            for parameter in &parameters {
                let (group, states, settings) = self.get_update_arguments(parameter);
                group.rule.check_overflow(
                    gradients,
                    (parameter, states),
                    &settings,
                    group.method.reach(),
                    threads,
                )?;
            }
        }
        let targets = gradients.list_targets();
        let _transaction = Transaction::begin(&targets);
        let mut scratch_bytes = 0;
        for parameter in &parameters {
            let (group, states) = (self.group_of(parameter), &self.memories[parameter].states[..]);
            scratch_bytes = group
                .rule
                .reserve_memory(gradients, (parameter, states), group.method.reach())?
                .max(scratch_bytes);
        }
        UpdateRule::check_scratch_memory(scratch_bytes.saturating_mul(threads.count()))?;
        gradients.commit_averages()?;
        gradients.commit_masks();
        for parameter in &parameters {
            let (group, states, settings) = self.get_update_arguments(parameter);
            group.rule.apply(gradients, (parameter, states), &settings, group.method.reach(), threads)?;
            self.memories[parameter].updates += 1;
        }
        self.steps += 1;
        Ok(())
    }
}
