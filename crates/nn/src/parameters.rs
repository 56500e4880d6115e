//! A model's parameters, by name.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use indexmap::{IndexMap, IndexSet};
use lockgrad_graph::{Gradients, Graph, Parameter, Result, Var};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use crate::{Init, require};

/// Makes a model's parameters, and keeps them by name in the order that they were made.
///
/// A [`Parameter`] is a shared handle, so a layer and this set hold the same one. A clone of the set does too; a
/// [`Checkpoint`](crate::Checkpoint) copies the values. A layer's `name` goes in front of its parameters' names, with a
/// dot. Printing the set gives a summary of the model.
///
/// ```
/// # use lockgrad_nn::{Init, Linear, Parameters};
/// let mut parameters = Parameters::new(1);
/// Linear::new(&mut parameters, "body", 3, 2)?;
/// parameters.add("scale", &[2], Init::Constant(1.0))?;
/// assert!(parameters.named().map(|(name, _)| name).eq(["body.weight", "body.bias", "scale"]));
/// parameters.set_frozen("body", true)?;
/// assert_eq!(parameters.elements(), 2);
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Parameters {
    by_name: IndexMap<String, Parameter>,
    /// Whether a [`Fit`](crate::Fit) has run on the set, whose values are then no longer the initial ones.
    pub(crate) is_fitted: Arc<AtomicBool>,
    rng: Xoshiro256PlusPlus,
}

impl Parameters {
    /// An empty set. Equal seeds give equal initial values.
    pub fn new(seed: u64) -> Self {
        Parameters {
            by_name: IndexMap::new(),
            is_fitted: Arc::default(),
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
        }
    }

    /// Makes an `f32` parameter. Its name must be new.
    #[track_caller]
    pub fn add(&mut self, name: &str, shape: &[usize], init: Init) -> Result<Parameter> {
        // An infinite constant has its uses, as in a mask.
        let is_usable =
            init.scale(shape).is_finite() || matches!(init, Init::Constant(value) if !value.is_nan());
        require("parameter", is_usable, format!("{name:?} cannot start from {init:?}"))?;
        let parameter = Parameter::from_fn(name, shape, init.sampler(shape, &mut self.rng))?;
        self.tie(name, &parameter)
    }

    /// Lists `parameter` under `name`, which must be new, and returns a handle to it. Giving one of this set a second
    /// name ties two weights, as a checkpoint from PyTorch has them.
    #[track_caller]
    pub fn tie(&mut self, name: &str, parameter: &Parameter) -> Result<Parameter> {
        require("parameter", !self.by_name.contains_key(name), format!("the name {name:?} is taken"))?;
        let complaint = format!("{parameter:?} is not in this set, so it can join only under its own name");
        require("parameter", name == parameter.name() || self.contains(parameter), complaint)?;
        self.by_name.insert(name.to_owned(), parameter.clone());
        Ok(parameter.clone())
    }

    /// As [`add`](Self::add), for state that is part of the model but is not trained, such as a running mean. It is a
    /// [buffer](Parameter::into_buffer): it gets no gradient, even if the loss reads it.
    #[track_caller]
    pub fn add_buffer(&mut self, name: &str, shape: &[usize], init: Init) -> Result<Parameter> {
        self.add(name, shape, init).map(Parameter::into_buffer)
    }

    /// The parameter with this name.
    pub fn get(&self, name: &str) -> Option<&Parameter> {
        self.by_name.get(name)
    }

    /// Whether it is one of this set.
    pub fn contains(&self, parameter: &Parameter) -> bool {
        self.get(parameter.name()) == Some(parameter)
    }

    /// All the parameters, each once, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &Parameter> {
        self.named().filter(|(name, parameter)| *name == parameter.name()).map(|(_, parameter)| parameter)
    }

    /// Every name with its parameter. A tied one comes once for each of its names.
    pub fn named(&self) -> impl ExactSizeIterator<Item = (&str, &Parameter)> {
        self.by_name.iter().map(|(name, parameter)| (name.as_str(), parameter))
    }

    /// Those of one layer or one part of the model, each once: whose name is `part`, or starts with it and a dot.
    pub fn under<'a>(&'a self, part: &'a str) -> impl Iterator<Item = &'a Parameter> {
        let is_under = move |name: &str| {
            part.is_empty()
                || name.strip_prefix(part).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let found = self.named().filter(move |(name, _)| is_under(name)).map(|(_, parameter)| parameter);
        IndexSet::<_>::from_iter(found).into_iter()
    }

    /// [Freezes](Parameter::set_frozen) those [under](Self::under) `part`, or thaws them. It is an error if there are
    /// none.
    #[track_caller]
    pub fn set_frozen(&self, part: &str, is_frozen: bool) -> Result<()> {
        require("set_frozen", self.under(part).next().is_some(), format!("no parameter is under {part:?}"))?;
        self.under(part).for_each(|parameter| parameter.set_frozen(is_frozen));
        Ok(())
    }

    /// All but the buffers and the frozen ones.
    pub fn trained(&self) -> impl Iterator<Item = &Parameter> {
        self.iter().filter(|parameter| !parameter.is_frozen())
    }

    /// How many numbers are trained.
    pub fn elements(&self) -> usize {
        self.trained().map(elements).sum()
    }

    /// Those that should be trained, but that no backward pass has reached. The gradients come from
    /// [`Graph::finish`](lockgrad_graph::Graph::finish).
    pub fn without_gradient(&self, gradients: &Gradients) -> Vec<&Parameter> {
        self.trained().filter(|parameter| !gradients.contains(parameter)).collect()
    }
}

/// The name of a `part` of what is called `name`, which is empty for a whole model.
pub(crate) fn join(name: &str, part: &str) -> String {
    if name.is_empty() { part.to_owned() } else { format!("{name}.{part}") }
}

/// The node of a parameter that a layer may lack.
#[track_caller]
pub(crate) fn optional<'g>(graph: &'g Graph, parameter: &Option<Parameter>) -> Option<Var<'g>> {
    Some(graph.parameter(parameter.as_ref()?))
}

fn elements(parameter: &Parameter) -> usize {
    parameter.shape().iter().product()
}

/// A summary of the model: a line for each parameter, with its shape, its size and its share of the whole.
impl fmt::Display for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows: Vec<_> = self
            .iter()
            .map(|parameter| {
                (parameter.name().escape_debug().to_string(), format!("{:?}", parameter.shape()))
            })
            .collect();
        let (names, shapes) = rows
            .iter()
            .fold((0, 0), |(names, shapes), row| (row.0.chars().count().max(names), row.1.len().max(shapes)));
        let total = self.elements();
        for (parameter, (name, shape)) in self.iter().zip(&rows) {
            let share = format!("{:.1}%", 100.0 * elements(parameter) as f64 / total.max(1) as f64);
            let share = if parameter.is_buffer() {
                "buffer"
            } else if parameter.is_frozen() {
                "frozen"
            } else {
                &share
            };
            writeln!(f, "{name:names$}  {shape:shapes$} {:10} {share:>7}", elements(parameter))?;
        }
        write!(f, "{total} trained numbers in {} tensors", self.trained().count())
    }
}
