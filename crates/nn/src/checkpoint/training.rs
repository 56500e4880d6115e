//! A trainer's state in a checkpoint.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use lockgrad_graph::{Mode, Result};
use serde::{Deserialize, Serialize};

use super::{Checkpoint, OWN};
use crate::optim::{Memory, Sample};
use crate::{Optimizer, Parameters, Trainer};

#[derive(Serialize, Deserialize)]
struct OptimizerState {
    /// This is also the place in the schedule, and in the stream of dropout masks.
    steps: u64,
    rate_factor: f64,
    sample: Sample,
    parameters: BTreeMap<String, ParameterState>,
}

#[derive(Serialize, Deserialize)]
struct ParameterState {
    method: String,
    states: Vec<String>,
    updates: u64,
}

fn state_name(parameter: &str, state: &str) -> String {
    format!("{OWN}optimizer.{parameter}.{state}")
}

impl Checkpoint {
    /// The weights, and all that `trainer` needs to go on as if it had not stopped: the optimizer's states, the place
    /// in its schedule, and the seed of dropout. They replace an earlier state of this trainer, or one that was read
    /// from a file. Adding a second trainer is an error.
    #[track_caller]
    pub fn with_trainer(self, trainer: &Trainer, parameters: &Parameters) -> Result<Self> {
        let seed = if let Mode::Train { seed } = trainer.settings().mode { Some(seed) } else { None };
        self.with_optimizer(&trainer.optimizer, parameters)?.with_own("seed", &seed)
    }

    /// As [`with_trainer`](Self::with_trainer), for a loop of your own.
    #[track_caller]
    pub fn with_optimizer(self, optimizer: &Optimizer, parameters: &Parameters) -> Result<Self> {
        if self.optimizer_id.is_some_and(|id| id != optimizer.id) {
            let cause =
                "it already has the state of another optimizer; save each one in a checkpoint of its own";
            return Err(self.refusal("checkpoint", cause));
        }
        let (mut checkpoint, mut saved) = (self.with_weights(parameters)?, BTreeMap::new());
        checkpoint.forget_training();
        checkpoint.optimizer_id = Some(optimizer.id);
        // Their own order depends on whether the run has been resumed, and the file should not.
        let mut memories = Vec::from_iter(&optimizer.memories);
        memories.sort_by_key(|(parameter, _)| parameter.name());
        for (parameter, Memory { states, updates }) in memories {
            let (name, group) = (parameter.name(), optimizer.group_of(parameter));
            if parameters.get(name) != Some(parameter) {
                let cause =
                    format!("the optimizer has trained {parameter:?}, which is not among the parameters");
                return Err(checkpoint.refusal("checkpoint", cause));
            }
            for (state, tensor) in group.rule.states().iter().zip(states) {
                // A method of the user's may repeat a state's name, or have a dot in it.
                let state = state_name(name, state);
                if checkpoint.tensors.contains_key(&state) {
                    return Err(
                        checkpoint.refusal("checkpoint", format!("two states would both be {state:?}"))
                    );
                }
                checkpoint.tensors.insert(state, tensor.copy(tensor.precision())?);
            }
            let states = group.rule.states().iter().map(|&state| state.to_owned()).collect();
            saved.insert(
                name.to_owned(),
                ParameterState { method: group.method.name().into(), states, updates: *updates },
            );
        }
        let Optimizer { steps, rate_factor, sample, .. } = *optimizer;
        checkpoint.with_own("optimizer", &OptimizerState { steps, rate_factor, sample, parameters: saved })
    }

    /// Sets the weights, and the state of a `trainer` that was made as the saved one was. If it fails, nothing is set.
    ///
    /// For a run with early stopping these are the last weights, which match the optimizer's state.
    /// [`load`](Self::load) sets the best ones.
    #[track_caller]
    pub fn resume(&self, trainer: &mut Trainer, parameters: &Parameters) -> Result<()> {
        let seed: Option<u64> = self.own("seed", "trainer")?;
        self.resume_optimizer(&mut trainer.optimizer, parameters)?;
        trainer.set_mode(seed.map_or(Mode::Evaluate, |seed| Mode::Train { seed }));
        Ok(())
    }

    /// As [`resume`](Self::resume), for a loop of your own.
    #[track_caller]
    pub fn resume_optimizer(&self, optimizer: &mut Optimizer, parameters: &Parameters) -> Result<()> {
        let saved: OptimizerState = self.own("optimizer", "optimizer")?;
        let weights = self.find_weights("last").as_ref().unwrap_or(self).stage_all(parameters)?;
        let mut memories = IndexMap::new();
        for (name, ParameterState { method, states: names, updates }) in saved.parameters {
            let Some(parameter) = parameters.get(&name) else {
                return Err(self.refusal(
                    "resume",
                    format!("its optimizer has trained {name:?}, which the model lacks"),
                ));
            };
            let group = optimizer.group_of(parameter);
            if method != group.method.name() || names != group.rule.states() {
                let (now, states) = (group.method.name(), group.rule.states());
                return Err(self.refusal(
                    "resume",
                    format!("{name:?} was trained by {method} with {names:?}, not by {now} with {states:?}"),
                ));
            }
            let mut states = Vec::new();
            for state in names.iter().map(|state| state_name(&name, state)) {
                match self.tensors.get(&state).filter(|tensor| tensor.shape() == parameter.shape()) {
                    Some(tensor) => states.push(tensor.copy(parameter.precision())?),
                    None => return Err(self.refusal("resume", format!("{state:?} is missing or misshapen"))),
                }
            }
            memories.insert(parameter.clone(), Memory { states, updates });
        }
        weights.commit();
        (optimizer.memories, optimizer.steps, optimizer.rate_factor, optimizer.sample) =
            (memories, saved.steps, saved.rate_factor, saved.sample);
        Ok(())
    }
}
