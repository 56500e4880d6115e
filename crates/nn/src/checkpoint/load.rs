//! From a checkpoint's weights into a model, all at once or not at all.

use std::fmt;

use indexmap::{IndexMap, IndexSet};
use lockgrad_graph::{Parameter, Result};

use super::Checkpoint;
use crate::Parameters;

/// How the weights of a [`Checkpoint`] differ from those of a model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Differences {
    /// Those that only the model has.
    pub missing: Vec<String>,
    /// Those that only the checkpoint has.
    pub extra: Vec<String>,
    /// Those that both have, each with its shape in the checkpoint and then in the model.
    pub misshapen: Vec<(String, Vec<usize>, Vec<usize>)>,
}

impl Differences {
    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        *self == Differences::default()
    }
}

/// A line for each, after a line break.
impl fmt::Display for Differences {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.missing.iter().try_for_each(|name| write!(f, "\n  missing    {name:?}"))?;
        self.extra.iter().try_for_each(|name| write!(f, "\n  extra      {name:?}"))?;
        let mut misshapen = self.misshapen.iter();
        misshapen.try_for_each(|(name, stored, wanted)| {
            write!(f, "\n  misshapen  {name:?} is {stored:?}, and the model's is {wanted:?}")
        })
    }
}

/// Values that are ready to go into parameters, which then cannot fail.
#[must_use]
pub(super) struct Staged(IndexMap<Parameter, Parameter>);

impl Staged {
    pub fn commit(self) {
        Parameter::assign_all(&self.0).expect("the shapes and precisions are equal");
    }
}

impl Checkpoint {
    /// How its weights differ from `parameters`. One name of a tied weight is enough, and the counter that PyTorch
    /// keeps in a batch norm is not extra.
    pub fn compare(&self, parameters: &Parameters) -> Differences {
        let mut differences = Differences::default();
        for (name, stored) in self.weights() {
            match parameters.get(name) {
                Some(wanted) if wanted.shape() != stored.shape() => {
                    differences.misshapen.push((
                        name.to_owned(),
                        stored.shape().to_vec(),
                        wanted.shape().to_vec(),
                    ));
                }
                None if !name.ends_with("num_batches_tracked") => differences.extra.push(name.to_owned()),
                _ => {}
            }
        }
        let found: IndexSet<&Parameter> =
            self.weights().filter_map(|(name, _)| parameters.get(name)).collect();
        let missing = parameters.named().filter(|(_, parameter)| !found.contains(parameter));
        Differences { missing: missing.map(|(name, _)| name.to_owned()).collect(), ..differences }
    }

    /// Sets every one of `parameters`. If any is missing, extra or misshapen, the error lists them all, and none is
    /// set. A prediction that overlaps the load uses either all the old weights or all the new ones.
    #[track_caller]
    pub fn load(&self, parameters: &Parameters) -> Result<()> {
        self.stage_all(parameters).map(Staged::commit)
    }

    /// Sets those of `parameters` that it has, as for a pretrained model with a new head, and returns what is missing
    /// or extra. If one is misshapen, or there is none in common, it is an error and none is set.
    #[track_caller]
    pub fn load_some(&self, parameters: &Parameters) -> Result<Differences> {
        let differences = self.compare(parameters);
        let is_acceptable =
            differences.misshapen.is_empty() && differences.missing.len() < parameters.named().len();
        self.stage(parameters, is_acceptable, &differences)?.commit();
        Ok(differences)
    }

    #[track_caller]
    pub(super) fn stage_all(&self, parameters: &Parameters) -> Result<Staged> {
        let differences = self.compare(parameters);
        self.stage(parameters, differences.is_empty(), &differences)
    }

    #[track_caller]
    fn stage(
        &self,
        parameters: &Parameters,
        is_acceptable: bool,
        differences: &Differences,
    ) -> Result<Staged> {
        if !is_acceptable {
            return Err(self.refusal("load", format!("the weights do not fit the model{differences}")));
        }
        let mut staged = IndexMap::<Parameter, Parameter>::new();
        for (name, stored) in self.weights() {
            let Some(parameter) = parameters.get(name) else { continue };
            let values = stored.copy(parameter.precision())?;
            if let Some(twin) = staged.insert(parameter.clone(), values.clone())
                && !have_equal_bits(&twin, &values)?
            {
                let cause = format!(
                    "{name:?} is tied to {:?} in the model, but their values differ",
                    parameter.name()
                );
                return Err(self.refusal("load", cause));
            }
        }
        Ok(Staged(staged))
    }
}

#[track_caller]
fn have_equal_bits(first: &Parameter, second: &Parameter) -> Result<bool> {
    let bits = |x: &f64| x.to_bits();
    first.with_elements(|first| {
        second.with_elements(|second| first.iter().map(bits).eq(second.iter().map(bits)))
    })?
}
