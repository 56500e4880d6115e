//! What [`Fit`](crate::Fit) needs of a checkpoint to save a run and to resume it.

use indexmap::IndexMap;
use lockgrad_graph::{OutOfMemory, Result};

use super::checksum::checksum;
use super::save::hash_tensor;
use super::{Checkpoint, OWN, VALUE, json};
use crate::Parameters;

impl Checkpoint {
    /// Takes in the values of `saved`. One that both have must be equal: with another vocabulary, say, the saved
    /// weights would mean something else.
    #[track_caller]
    pub(crate) fn adopt_values(&mut self, saved: &Checkpoint) -> Result<()> {
        for (key, text) in &saved.texts {
            let Some(name) = key.strip_prefix(VALUE) else { continue };
            saved.check("fit", OutOfMemory::check(text.len()))?;
            let own = self.texts.entry(key.clone()).or_insert_with(|| text.clone());
            if !saved.check("fit", have_equal_values(own, text))? {
                return Err(saved.refusal("fit", format!("its value {name:?} differs from this run's")));
            }
        }
        Ok(())
    }

    /// Drops the arrays of `extras` that are none of `parameters`.
    pub(crate) fn drop_arrays(&mut self, extras: &Checkpoint, parameters: &Parameters) {
        let is_extra = |name: &str| !name.starts_with(OWN) && extras.tensors.contains_key(name);
        self.tensors.retain(|name, _| !is_extra(name) || parameters.get(name).is_some());
    }

    /// Returns the checksum of its weights alone.
    pub(crate) fn hash_weights(&self) -> String {
        checksum([], self.weights().map(|(name, tensor)| hash_tensor(name, tensor)))
    }

    /// Whether `load` or `resume` sets weights with this `hash`.
    pub(crate) fn has_weights(&self, hash: &str) -> bool {
        self.hash_weights() == hash
            || self.find_weights("last").is_some_and(|last| last.hash_weights() == hash)
    }

    /// Makes `best` the weights that `load` reads, and keeps the current ones for `resume`.
    pub(crate) fn with_best_weights(mut self, best: &Checkpoint) -> Self {
        for (name, tensor) in best.weights() {
            let last = self.tensors.insert(name.to_owned(), tensor.clone());
            self.tensors.extend(last.map(|last| (format!("{OWN}last.{name}"), last)));
        }
        self
    }

    /// Returns the best epoch's weights, if early stopping has any. Format 1 allows two layouts.
    pub(crate) fn into_best_weights(mut self) -> Option<Checkpoint> {
        if self.find_weights("last").is_none() {
            return self.find_weights("best");
        }
        self.forget_training();
        Some(self)
    }

    /// Returns the weights that are stored under `lockgrad.{label}.`, if there are any.
    pub(super) fn find_weights(&self, label: &str) -> Option<Checkpoint> {
        let prefix = format!("{OWN}{label}.");
        let tensors: IndexMap<_, _> = self
            .tensors
            .iter()
            .filter_map(|(name, tensor)| Some((name.strip_prefix(&prefix)?.to_owned(), tensor.clone())))
            .collect();
        (!tensors.is_empty()).then(|| Checkpoint {
            tensors,
            origin: self.origin.clone(),
            ..Checkpoint::default()
        })
    }
}

/// The text of a hash map differs from run to run.
fn have_equal_values(first: &str, second: &str) -> Result<bool, OutOfMemory> {
    let value = |text| json::parse::<serde_json::Value>(text).map(Result::ok);
    Ok(first == second || value(first)? == value(second)?)
}
