//! Running averages, which change with the parameters' update and not before.

use lockgrad_kernels::{OutOfMemory, Real, with_real};

use crate::error::{at_caller, require};
use crate::{Fault, Gradients, Parameter, Result};

/// A running average, and the weight that a new value has in it.
pub(crate) struct AverageUpdate {
    pub average: Parameter,
    pub momentum: f64,
}

impl Gradients {
    /// Moves the running averages that the backward passes recorded. If one is not finite, it is an error and none
    /// moves.
    #[track_caller]
    pub fn commit_averages(&mut self) -> Result<()> {
        at_caller("step", self.check_average_updates().and_then(|()| Ok(self.commit_average_updates()?)))
    }

    /// Returns the error that [`commit_averages`](Self::commit_averages) would.
    #[doc(hidden)]
    #[track_caller]
    pub fn check_averages(&self) -> Result<()> {
        at_caller("step", self.check_average_updates())
    }

    fn check_average_updates(&self) -> Result<(), Fault> {
        for (AverageUpdate { average, .. }, values) in &self.average_updates {
            require!(
                values.iter().all(|value| value.is_finite()),
                Argument,
                "the new value for {average:?} is not finite"
            );
        }
        Ok(())
    }

    fn commit_average_updates(&mut self) -> Result<(), OutOfMemory> {
        self.average_updates.iter().try_for_each(|(update, _)| update.average.make_unique())?;
        self.average_updates.drain(..).try_for_each(|(AverageUpdate { average, momentum }, values)| {
            average.lock().map(|mut locked| {
                let averages = locked.values();
                with_real!(averages.precision(), T => {
                    for (average, value) in averages.as_mut_slice::<T>().iter_mut().zip(values) {
                        *average = T::of((1.0 - momentum) * average.wide() + momentum * value);
                    }
                })
            })
        })
    }
}
