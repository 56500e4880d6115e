//! Planning: from a schedule to a [`Plan`], which is plain data that a back end executes.
//!
//! All values and gradients except the parameters' are in one arena. The planner assigns their addresses, reuses the
//! memory of those that are dead, and decides whether each command overwrites a gradient or adds to it.

mod allocator;
mod backward;
mod cache;
mod display;
mod gradient_layout;
mod liveness;
mod planner;
mod tables;
#[cfg(test)]
mod tests;
mod value_layout;

use std::ops::Range;

pub(crate) use gradient_layout::GradientLayout;
use lockgrad_kernels::Write;
pub(crate) use planner::{BackwardKind, BackwardRequest, MemoryReuse, Planner, PlannerInput, Seed};
pub(crate) use tables::{OffsetTables, Table};

use crate::ir::{BackwardMode, TensorTypeId};
use crate::schedule::Batch;

/// The commands of one forward pass, and of the backward pass that may follow it.
#[derive(Default)]
pub(crate) struct Plan {
    pub forward: Vec<Batch>,
    /// They run between the two passes.
    pub seeds: Vec<SeedCopy>,
    pub backward: Vec<Command>,
    pub backward_mode: BackwardMode,
    /// Whether a deferred command may store a gradient as two factors instead of their product.
    pub allows_low_rank: bool,
    pub tables: OffsetTables,
    /// For each backward command in order, an entry for each operand: `None` if the command does not write its
    /// gradient.
    ///
    /// A parameter may have a gradient from an earlier pass. So for one, `Overwrite` only says that the command writes
    /// every element.
    pub write_modes: Vec<Option<Write>>,
    /// The ranges of the arena to set to zero, in the order of the seeds and the commands that count them.
    pub zero_fills: Vec<Range<usize>>,
    /// In a debug build, each range of the arena that becomes free, with the number of commands before that.
    pub releases: Vec<(usize, Range<usize>)>,
    /// The number of elements of the arena that hold values, and that the plan needs in all.
    pub value_len: usize,
    pub arena_len: usize,
}

/// One kernel call of the backward pass. One of the forward pass needs only its batch.
#[derive(Clone, Copy)]
pub(crate) struct Command {
    /// Its nodes, in a group of [`Plan::tables`].
    pub batch: Batch,
    /// The number of its [`Plan::write_modes`].
    pub arity: u32,
    /// The number of [`Plan::zero_fills`] to run before it.
    pub zero_fill_count: u32,
    /// Whether it writes the [deferred](crate::ir::GradientAccess::Deferred) gradients instead of the others.
    pub is_deferred: bool,
}

/// Writes a contiguous value of the arena to the gradient of an output.
pub(crate) struct SeedCopy {
    pub source: usize,
    pub type_id: TensorTypeId,
    pub target: usize,
    pub write: Write,
    pub zero_fill_count: u32,
}

impl Plan {
    fn clear(&mut self) {
        self.forward.clear();
        self.seeds.clear();
        self.backward.clear();
        self.tables.clear();
        self.write_modes.clear();
        self.zero_fills.clear();
        self.releases.clear();
    }

    /// Records that `range` is free after the commands so far. A debug build fills it with NaN at that point, so a
    /// kernel that reads more than its primitive declares fails the tests.
    fn record_release(&mut self, range: Range<usize>) {
        if cfg!(debug_assertions) {
            self.releases.push((self.forward.len() + self.backward.len(), range));
        }
    }
}
