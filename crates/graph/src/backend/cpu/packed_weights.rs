//! The cache of weights that have been packed into GEMM panels.

use foldhash::HashMap;
use lockgrad_kernels::product::Shares;

use crate::ir::SignatureId;
use crate::tuning::MAX_IDLE_PACKED_BYTES;

/// A batch-invariant weight.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct WeightId {
    pub origin: SignatureId,
    pub is_parameter: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    weight: WeightId,
    is_transposed: bool,
    is_squared: bool,
}

#[derive(Default)]
struct Entry {
    panels: Shares,
    /// The values of those fields of the cache at the last use.
    parameter_version: u64,
    tape_index: u64,
}

/// Whether a weight is packed affects the rounding. So all entries share one version: if a frozen weight stayed packed
/// while others changed, a step would depend on the steps before it, and a resumed run would differ.
#[derive(Default)]
pub(crate) struct PackedWeights {
    entries: HashMap<Key, Entry>,
    pub(super) parameter_version: u64,
    /// Whether the current pass multiplies by the squares of the weights.
    pub(super) is_squared: bool,
    tape_index: u64,
}

impl PackedWeights {
    /// Returns the panels of `weight`, which are empty if they were outdated. A computed weight stays packed from one
    /// tape to the next only in inference.
    pub(super) fn get(&mut self, weight: WeightId, is_transposed: bool, is_inference: bool) -> &mut Shares {
        let entry =
            self.entries.entry(Key { weight, is_transposed, is_squared: self.is_squared }).or_default();
        let outlives_tape = is_inference || weight.is_parameter && !self.is_squared;
        if entry.parameter_version != self.parameter_version
            || entry.tape_index != self.tape_index && !outlives_tape
        {
            entry.panels.retire();
        }
        (entry.parameter_version, entry.tape_index) = (self.parameter_version, self.tape_index);
        &mut entry.panels
    }

    /// The parameters bound the size of their own entries, but there is no limit to the weights that a program can
    /// compute.
    pub(super) fn end_tape(&mut self) {
        let tape_index = self.tape_index;
        let is_idle = |key: &Key, entry: &Entry| !key.weight.is_parameter && entry.tape_index != tape_index;
        let idle_entries = self.entries.iter().filter(|(key, entry)| is_idle(key, entry));
        if idle_entries.map(|(_, entry)| size_of::<Entry>() + entry.panels.count_bytes()).sum::<usize>()
            > MAX_IDLE_PACKED_BYTES
        {
            self.entries.retain(|key, entry| !is_idle(key, entry));
        }
        self.tape_index += 1;
    }
}
