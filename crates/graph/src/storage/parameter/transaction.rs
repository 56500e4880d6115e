//! Atomic changes of many parameters, with snapshot isolation for the tapes that overlap them.
//!
//! A tape takes its snapshots one by one. With each it keeps the parameter's [`UndoCell`], in which the next
//! transaction stores the old values of all its parameters. The tape reads its remaining parameters from there, and the
//! old values are freed with the last tape that needs them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLockWriteGuard};

use lockgrad_kernels::{Buffer, OutOfMemory, Precision};
use smallvec::SmallVec;

use super::{Parameter, convert_buffer};
use crate::error::at_caller;
use crate::{Fault, Gradients, Result};

/// The number of transactions that have stored old values. While it is unchanged, a tape skips the search of its cells.
static UNDO_COUNT: AtomicU64 = AtomicU64::new(0);

/// A parameter's version and values.
pub(super) type Versioned = (u64, Arc<Buffer>);

/// Empty until a transaction stores the old values of its parameters, by ID.
pub(super) type UndoCell = Arc<OnceLock<Arc<BTreeMap<u64, Versioned>>>>;

/// While it exists, no tape can take a snapshot of its parameters, so all changes to them appear at once.
#[doc(hidden)]
#[must_use]
pub struct Transaction<'a> {
    _cells: SmallVec<RwLockWriteGuard<'a, UndoCell>, 32>,
}

impl<'a> Transaction<'a> {
    /// Waits for any other transaction on `parameters`, which may have duplicates.
    pub fn begin(parameters: impl IntoIterator<Item = &'a Parameter>) -> Self {
        // Locking in order of ID prevents a deadlock between two transactions.
        let mut parameters = SmallVec::<_, 32>::from_iter(parameters);
        parameters.sort_unstable_by_key(|parameter| parameter.id());
        parameters.dedup();
        let lock_cell =
            |parameter: &&'a Parameter| parameter.0.undo_cell.write().unwrap_or_else(PoisonError::into_inner);
        let mut cells: SmallVec<_, 32> = parameters.iter().map(lock_cell).collect();
        if cells.iter().any(|cell| Arc::strong_count(cell) > 1) {
            let old_values = parameters.iter().map(|parameter| (parameter.id(), parameter.read_versioned()));
            let old_values = Arc::new(BTreeMap::from_iter(old_values));
            for cell in &mut cells {
                std::mem::take(&mut **cell).get_or_init(|| old_values.clone());
            }
            UNDO_COUNT.fetch_add(1, Ordering::Release);
        }
        Transaction { _cells: cells }
    }
}

impl Parameter {
    /// [Assigns](Self::assign) each `(target, source)` pair atomically: a tape on any thread uses either the old values
    /// of all the targets or the new ones. After an error no target has changed.
    #[track_caller]
    pub fn assign_all<'a>(pairs: impl IntoIterator<Item = (&'a Parameter, &'a Parameter)>) -> Result<()> {
        let staged = pairs.into_iter().map(|(target, source)| Ok((target, target.convert_source(source)?)));
        let staged: Vec<_> = at_caller("assign", staged.collect())?;
        let _transaction = Transaction::begin(staged.iter().map(|&(target, _)| target));
        staged.into_iter().for_each(|(target, values)| *target.write() = values);
        Ok(())
    }

    /// [Copies](Self::copy) each of `parameters` in its own precision. The copies all predate or all follow an
    /// optimizer's step or an [`assign_all`](Self::assign_all) on another thread.
    #[track_caller]
    pub fn copy_all<'a>(parameters: impl IntoIterator<Item = &'a Parameter>) -> Result<Vec<Parameter>> {
        let mut view = ConsistentView::default();
        let copy = |parameter: &Parameter| -> Result<_, Fault> {
            let (_, values) = view.take_snapshot(parameter, parameter.precision())?;
            Ok(Parameter::with_buffer(parameter.name().to_owned(), parameter.layout().clone(), values))
        };
        at_caller("parameter", parameters.into_iter().map(copy).collect())
    }
}

impl Gradients {
    /// Returns what a step on these gradients may change: the parameters that have one, and the running averages.
    #[doc(hidden)]
    pub fn list_targets(&self) -> SmallVec<Parameter, 32> {
        self.parameters().chain(self.average_updates.iter().map(|(blend, _)| blend.average.clone())).collect()
    }
}

/// Takes the snapshots of one tape, so that they all predate or all follow each transaction.
#[derive(Default)]
pub(crate) struct ConsistentView {
    cells: Vec<UndoCell>,
    /// [`UNDO_COUNT`] before the first snapshot.
    undo_count: u64,
}

impl ConsistentView {
    /// Returns the version and the values of `parameter` for this tape.
    pub fn take_snapshot(
        &mut self,
        parameter: &Parameter,
        precision: Precision,
    ) -> Result<Versioned, OutOfMemory> {
        if self.cells.is_empty() {
            self.undo_count = UNDO_COUNT.load(Ordering::Acquire);
        }
        let cell = parameter.0.undo_cell.read().unwrap_or_else(PoisonError::into_inner);
        let (version, values) =
            self.find_old_values(parameter.id()).unwrap_or_else(|| parameter.read_versioned());
        self.cells.push(cell.clone());
        drop(cell);
        Ok((version, convert_buffer(values, precision)?))
    }

    /// Returns the oldest values of parameter `id` that were changed together with a snapshot of this tape.
    fn find_old_values(&self, id: u64) -> Option<Versioned> {
        if UNDO_COUNT.load(Ordering::Acquire) == self.undo_count {
            return None;
        }
        let old_values = self.cells.iter().filter_map(|cell| cell.get()?.get(&id));
        old_values.min_by_key(|(version, _)| version).cloned()
    }

    pub fn clear(&mut self) {
        self.cells.clear();
    }
}
