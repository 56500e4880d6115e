//! How a graph computes.

use lockgrad_kernels::{Isa, Precision};

/// Whether random layers, such as dropout, are active, and whether a backward pass may follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    /// They pass their input through.
    #[default]
    Evaluate,
    /// As `Evaluate`, with no backward pass to follow. So the memory of a value is reused once everything that was
    /// recorded on it has been computed, and packed weights are kept from tape to tape until a parameter changes.
    Infer,
    /// They draw from a stream that this seed determines.
    Train {
        /// Equal seeds give equal draws, until an [optimizer has used them](crate::Graph::training).
        seed: u64,
    },
}

impl Mode {
    /// Whether it is [`Train`](Mode::Train).
    pub fn is_training(self) -> bool {
        matches!(self, Mode::Train { .. })
    }

    /// Returns `fallback` if this is the default mode, which `..Settings::default()` selects without naming it.
    #[doc(hidden)]
    pub fn or(self, fallback: Mode) -> Mode {
        if self == Mode::default() { fallback } else { self }
    }
}

/// How a [`Graph`](crate::Graph) computes. The default is to evaluate in `f32`, batched and fused, with the widest instruction set.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Training or evaluation.
    pub mode: Mode,
    /// The element type of every value and gradient. Parameters and arrays are converted to it.
    pub precision: Precision,
    /// With `false`, each node runs by itself, even one that repeats another: slower, and equal up to rounding.
    pub batching: bool,
    /// With `false`, a [`Block`](crate::Block) records its ops one by one, each with its own name and line.
    pub fusion: bool,
    /// The instruction set of the kernels.
    pub isa: Isa,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            mode: Mode::Evaluate,
            precision: Precision::F32,
            batching: true,
            fusion: true,
            isa: Isa::default(),
        }
    }
}
