//! The buffers of a graph: the arena, the snapshots of parameters, and their gradients.

mod averages;
mod gradients;
mod isolation;
mod mask_stream;
mod parameter;

use lockgrad_kernels::{Buffer, Isa, OutOfMemory, Precision};

pub(crate) use self::averages::AverageUpdate;
pub use self::gradients::Gradients;
pub(crate) use self::gradients::{Gradient, GradientFormat, LowRankGradient, Multiplier};
use self::isolation::Isolation;
pub(crate) use self::mask_stream::{MaskStream, StreamPosition};
use self::parameter::ConsistentView;
pub use self::parameter::{Parameter, Transaction};
pub(crate) use self::parameter::{Snapshot, WeakParameter, new_identity};
use crate::ir::ARENA;

pub(crate) struct Storage {
    /// All values and gradients except those of parameters.
    pub arena: Buffer,
    /// By slot. The slots are those of `gradients`.
    pub snapshots: Vec<Snapshot>,
    view: ConsistentView,
    /// By slot, the version of the latest snapshot, on this tape or an earlier one.
    versions: Vec<Option<u64>>,
    /// It is incremented whenever one of those changes.
    pub parameter_version: u64,
    pub gradients: Gradients,
    pub curvatures: Gradients,
    /// The identity of `gradients`, which a caller could replace through the reference that it gets between tapes.
    gradients_identity: u64,
    isolation: Isolation,
}

impl Storage {
    pub fn new(precision: Precision, isa: Isa) -> Self {
        let [gradients, curvatures] = [(); 2].map(|()| Gradients::with_isa(precision, isa));
        Storage {
            arena: Buffer::new(precision),
            snapshots: Vec::new(),
            view: ConsistentView::default(),
            versions: Vec::new(),
            parameter_version: 0,
            gradients_identity: gradients.identity,
            gradients,
            curvatures,
            isolation: Isolation::Off,
        }
    }

    /// Takes a snapshot of the parameter in `slot`, unless this tape has one.
    #[inline]
    pub fn bind_parameter(&mut self, slot: usize) -> Result<(), OutOfMemory> {
        if self.snapshots.len() <= slot {
            self.snapshots.resize(slot + 1, None);
        }
        if self.snapshots[slot].is_none() {
            let parameter = self.gradients.parameter(slot).expect("the caller holds the parameter");
            let (version, snapshot) = self.view.take_snapshot(&parameter, self.arena.precision())?;
            self.snapshots[slot] = Some(snapshot);
            self.versions.resize(self.versions.len().max(slot + 1), None);
            self.parameter_version +=
                u64::from(self.versions[slot].replace(version).is_some_and(|old| old != version));
        }
        Ok(())
    }

    /// Returns the values in the buffer of a tensor type.
    pub fn get_buffer(&self, buffer: usize) -> &Buffer {
        match buffer {
            ARENA => &self.arena,
            _ => self.snapshots[buffer - 1].as_ref().expect("a parameter on the tape is bound"),
        }
    }

    /// Whether `gradients` has been replaced, which invalidates the slots in the signatures.
    pub fn has_foreign_gradients(&self) -> bool {
        self.gradients.identity != self.gradients_identity
    }

    /// Frees the arena, and drops foreign gradients.
    pub fn release_memory(&mut self, isa: Isa) {
        if self.has_foreign_gradients() {
            *self = Storage::new(self.arena.precision(), isa);
        }
        self.arena = Buffer::new(self.arena.precision());
    }

    /// Drops the snapshots, so that an update need not copy the parameters. The tape has used `arena_len` elements.
    /// Returns whether slots have moved, because parameters no longer exist.
    pub fn end_tape(&mut self, arena_len: usize) -> bool {
        self.snapshots.clear();
        self.view.clear();
        // A panic may have left it active.
        self.end_isolation();
        for derivatives in [&mut self.gradients, &mut self.curvatures] {
            if std::mem::take(&mut derivatives.is_incomplete) {
                derivatives.clear();
            }
        }
        self.arena.poison(arena_len);
        self.curvatures.remove_dropped_parameters();
        let have_slots_moved = self.gradients.remove_dropped_parameters();
        if have_slots_moved {
            self.versions.clear();
        }
        have_slots_moved
    }
}
