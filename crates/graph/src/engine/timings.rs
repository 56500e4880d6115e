//! The time that a graph spends in each stage.

use std::fmt;
use std::ops::Add;
use std::time::Duration;

/// The warning below the timings of a build with debug assertions.
const DEBUG_WARNING: &str = "This is a debug build, which can be many times slower. Use --release.";

/// The time of each stage of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timings {
    /// The user's closure, less what its reads computed, and clearing the tape.
    pub record: Duration,
    /// Scheduling and planning.
    pub schedule: Duration,
    /// The forward kernels.
    pub forward: Duration,
    /// The backward kernels.
    pub backward: Duration,
    /// The optimizer, if there is one.
    pub update: Duration,
}

impl Timings {
    const NAMES: [&str; 5] = ["record", "schedule", "forward", "backward", "update"];

    /// All the stages together.
    pub fn total(&self) -> Duration {
        self.stages().into_iter().sum()
    }

    pub(crate) fn stages(&self) -> [Duration; 5] {
        [self.record, self.schedule, self.forward, self.backward, self.update]
    }

    pub(crate) fn from_fn(stage: impl FnMut(usize) -> Duration) -> Self {
        let [record, schedule, forward, backward, update] = std::array::from_fn(stage);
        Timings { record, schedule, forward, backward, update }
    }
}

impl Add for Timings {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Timings::from_fn(|stage| self.stages()[stage] + other.stages()[stage])
    }
}

impl fmt::Display for Timings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Timings::NAMES
            .iter()
            .zip(self.stages())
            .try_for_each(|(name, time)| write!(f, "{name} {time:.1?}, "))?;
        write!(f, "total {:.1?}", self.total())?;
        if cfg!(debug_assertions) { write!(f, "\n{DEBUG_WARNING}") } else { Ok(()) }
    }
}
