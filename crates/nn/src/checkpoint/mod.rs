//! Checkpoints: tensors and values by name, and how they get into a model. docs/checkpoints.md has the format.

mod cause;
mod checksum;
mod json;
mod load;
mod lossless;
mod open;
mod run;
mod save;
mod training;

use std::collections::BTreeMap;

use indexmap::IndexMap;
use lockgrad_graph::{Error, Parameter, Real, Result};
use ndarray::{AsArray, Dimension};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::cause::Cause;
pub use self::load::Differences;
use crate::Parameters;

/// The start of every name that is not a weight's.
const OWN: &str = "lockgrad.";
/// The start of the key of each of a user's values.
const VALUE: &str = "lockgrad.value.";
const VERSION_KEY: &str = "lockgrad.version";
const VERSION: &str = "1";
/// Readers of safetensors refuse a longer header.
const LONGEST_HEADER: u64 = 100_000_000;

/// A model's weights, and whatever else is needed to use it or to go on training it.
///
/// It holds the values as they were when it was made, and copies them only if they change while it exists.
///
/// ```
/// # use lockgrad_nn::{Checkpoint, Linear, Parameters};
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("model.safetensors");
/// let mut parameters = Parameters::new(1);
/// let layer = Linear::new(&mut parameters, "layer", 3, 2)?;
/// Checkpoint::of(&parameters)?.with("width", &3)?.save(&path)?;
///
/// let (checkpoint, mut parameters) = (Checkpoint::open(&path)?, Parameters::new(2));
/// let twin = Linear::new(&mut parameters, "layer", checkpoint.get("width")?, 2)?;
/// checkpoint.load(&parameters)?;
/// assert_eq!(twin.weight.value(), layer.weight.value());
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    tensors: IndexMap<String, Parameter>,
    texts: BTreeMap<String, String>,
    /// The optimizer whose state was added in this process, as opposed to read from a file.
    optimizer_id: Option<u64>,
    /// The file that it came from, for errors.
    origin: Option<String>,
}

impl Checkpoint {
    /// The weights and buffers of a model. A tied weight is there under each of its names.
    #[track_caller]
    pub fn of(parameters: &Parameters) -> Result<Self> {
        Checkpoint::default().with_weights(parameters)
    }

    /// The same with the current values of these weights, which replace any that have their names.
    #[track_caller]
    pub fn with_weights(mut self, parameters: &Parameters) -> Result<Self> {
        let copies = Parameter::copy_all(parameters.named().map(|(_, parameter)| parameter))?;
        for ((name, _), copy) in parameters.named().zip(copies) {
            self.check_name(name)?;
            self.tensors.insert(name.to_owned(), copy);
        }
        Ok(self)
    }

    /// The same with one more weight.
    #[track_caller]
    pub fn with_array<'a, T: Real, D: Dimension>(
        mut self,
        name: &str,
        array: impl AsArray<'a, T, D>,
    ) -> Result<Self> {
        self.check_name(name)?;
        self.tensors.insert(name.to_owned(), Parameter::new(name, array)?);
        Ok(self)
    }

    /// The same with a `value` under `key`, such as a vocabulary, a shuffler or a model's settings. It is kept as JSON,
    /// so a NaN, an infinity or `Some(None)` anywhere in it is an error.
    #[track_caller]
    pub fn with<T: Serialize + DeserializeOwned>(self, key: &str, value: &T) -> Result<Self> {
        self.with_own(&format!("value.{key}"), value)
    }

    /// The value under `key`.
    #[track_caller]
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.own(&format!("value.{key}"), &format!("value {key:?}"))
    }

    /// The weights by name. Changing one changes the checkpoint, and no model.
    pub fn weights(&self) -> impl Iterator<Item = (&str, &Parameter)> {
        self.tensors
            .iter()
            .map(|(name, tensor)| (name.as_str(), tensor))
            .filter(|(name, _)| !name.starts_with(OWN))
    }

    /// The same with each weight under the name that `rule` gives it, or left out if that is `None`. Its values
    /// stay. Any state of training goes, since that belongs to the old names.
    #[track_caller]
    pub fn renamed(mut self, mut rule: impl FnMut(&str) -> Option<String>) -> Result<Self> {
        self.forget_training();
        for (old, tensor) in std::mem::take(&mut self.tensors) {
            let Some(name) = rule(&old) else { continue };
            self.check_name(&name)?;
            if self.tensors.insert(name.clone(), tensor).is_some() {
                return Err(
                    self.refusal("renamed", format!("{old:?} and another weight would both be {name:?}"))
                );
            }
        }
        Ok(self)
    }

    #[track_caller]
    fn check_name(&self, name: &str) -> Result<()> {
        if name.starts_with(OWN) || name == "__metadata__" {
            return Err(self.refusal("checkpoint", format!("the name {name:?} is reserved")));
        }
        Ok(())
    }

    #[track_caller]
    pub(crate) fn with_own<T: Serialize + DeserializeOwned>(mut self, key: &str, value: &T) -> Result<Self> {
        let key = format!("{OWN}{key}");
        let text = self.check("checkpoint", json::text(value))?;
        // It is better to know now than when the file is needed.
        if let Err(cause) =
            lossless::check_value(value).and(self.check("checkpoint", json::parse::<T>(&text))?)
        {
            return Err(self.refusal("checkpoint", format!("{key} could not be read back: {cause}")));
        }
        self.texts.insert(key, text);
        Ok(self)
    }

    #[track_caller]
    pub(crate) fn own<T: DeserializeOwned>(&self, key: &str, what: &str) -> Result<T> {
        let Some(text) = self.texts.get(&format!("{OWN}{key}")) else {
            return Err(self.refusal("load", format!("it has no {what}")));
        };
        let value = self.check("load", json::parse(text))?;
        self.check("load", value.map_err(|cause| format!("its {what} is not as expected: {cause}")))
    }

    /// Leaves the weights, the user's values, and what other programs wrote.
    fn forget_training(&mut self) {
        self.optimizer_id = None;
        self.tensors.retain(|name, _| !name.starts_with(OWN));
        self.texts.retain(|key, _| !key.starts_with(OWN) || key.starts_with(VALUE));
    }

    /// The `outcome` of `op`, with any cause of failure as a [`refusal`](Self::refusal).
    #[track_caller]
    fn check<T>(&self, op: &'static str, outcome: Result<T, impl Into<Cause>>) -> Result<T> {
        match outcome {
            Ok(value) => Ok(value),
            Err(cause) => Err(self.refusal(op, cause)),
        }
    }

    #[track_caller]
    pub(crate) fn refusal(&self, op: &'static str, cause: impl Into<Cause>) -> Error {
        Error::new(op, cause.into().fault(self.origin.as_deref().unwrap_or("the checkpoint")))
    }
}
