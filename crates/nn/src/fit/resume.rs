//! Saving a run, and resuming it.

use lockgrad_data::Shuffler;
use lockgrad_graph::Result;
use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use super::probe::probe_step;
use super::{Best, Epoch, Fit, History};
use crate::{Checkpoint, Parameters, Trainer};

/// What a resumed run must share with the saved one. Its epochs and its patience may differ.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Plan {
    pub examples: usize,
    batch: usize,
    seed: u64,
    best: Option<Best>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    drops_last: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct RunState {
    pub plan: Plan,
    /// Only a run with a checkpoint has one, and a file may lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<Fingerprint>,
    pub shuffler: Shuffler,
    pub history: History,
    /// The epoch so far, whose loss is a total over the examples that it has `seen`.
    pub epoch: Epoch,
    pub seen: usize,
    #[serde(skip)]
    pub best_weights: Option<Checkpoint>,
}

impl Fit<'_> {
    /// Returns the state in the checkpoint if there is one, and restores the trainer and the weights from it. Otherwise
    /// returns the initial state. `first_step` takes the run's first step.
    #[track_caller]
    pub(super) fn load_state(
        &mut self,
        trainer: &mut Trainer,
        parameters: &Parameters,
        example_count: usize,
        first_step: &mut dyn FnMut(&mut Trainer),
    ) -> Result<RunState> {
        let Fit { batch, seed, drops_last, stopping, .. } = *self;
        let mut initial = RunState {
            plan: Plan {
                examples: example_count,
                batch,
                seed,
                best: stopping.map(|(best, _)| best),
                drops_last,
            },
            fingerprint: None,
            shuffler: Shuffler::new(seed),
            history: History::default(),
            epoch: Epoch::default(),
            seen: 0,
            best_weights: None,
        };
        let Some((path, extras)) = &mut self.checkpoint else { return Ok(initial) };
        let mut fingerprint = Fingerprint::new(trainer, parameters, self.epochs)?;
        let Some(mut file) = Checkpoint::find(&path, trainer)? else {
            initial.fingerprint = Some(fingerprint);
            // A path that cannot be written should be known now, and not after the first epoch.
            self.save(trainer, parameters, &initial)?;
            return Ok(initial);
        };
        let mut state: RunState = file.own("fit", "run to resume")?;
        if state.plan != initial.plan {
            return Err(file.refusal(
                "fit",
                format!("its run had {:?}, and this one has {:?}", state.plan, initial.plan),
            ));
        }
        extras.adopt_values(&file)?;
        file.drop_arrays(extras, parameters);
        if let Some(saved) = state.fingerprint.take() {
            let dry_run = || probe_step(trainer, true, &mut *first_step).1;
            if !self.ignores_fingerprint
                && let Some(difference) = saved.find_difference(&fingerprint, (&file, parameters), dry_run)
            {
                let advice = "give each run its own path, or call Fit::ignore_fingerprint to resume anyway";
                return Err(file.refusal("fit", format!("{difference}; {advice}")));
            }
            fingerprint.start = saved.start;
            state.fingerprint = Some(fingerprint);
        }
        file.resume(trainer, parameters)?;
        state.best_weights = file.into_best_weights();
        if !self.is_quiet {
            println!("resuming from {} after {} steps", path.display(), trainer.steps());
        }
        Ok(state)
    }

    #[track_caller]
    pub(super) fn save(&self, trainer: &Trainer, parameters: &Parameters, state: &RunState) -> Result<()> {
        let Some((path, extras)) = self.checkpoint.as_ref().filter(|_| trainer.is_leader()) else {
            return Ok(());
        };
        let checkpoint = extras.clone().with_trainer(trainer, parameters)?.with_own("fit", state)?;
        state.best_weights.iter().fold(checkpoint, Checkpoint::with_best_weights).save(path)
    }
}
