//! Readers, vocabularies, batching and image augmentation for lockgrad. Nothing here knows of graphs.
//!
//! Text is UTF-8, or UTF-16 with a byte order mark; [`table::Options`] selects another encoding for a table. A byte
//! order mark, any style of line ending, blank lines and a missing last newline make no difference. Any file but an
//! npz may be gzipped.
//!
//! A broken file is an [`Error`] with its name and line. So is one that is past a [`Limit`], or too large for the
//! memory.
//!
//! The feature `images` adds the module `images`, and the feature `numpy` adds `npy` and `npz`.

#![forbid(unsafe_code)]

mod atomic;
mod augment;
pub mod conll;
pub mod conllu;
pub mod csv;
mod elements;
mod error;
pub mod idx;
#[cfg(feature = "images")]
pub mod images;
mod input;
pub mod labelled;
mod limit;
mod memory;
#[cfg(feature = "numpy")]
pub mod npy;
#[cfg(feature = "numpy")]
pub mod npz;
mod random;
mod shuffle;
pub mod table;
mod text;
pub mod trees;
pub mod vectors;
mod vocabulary;

pub use atomic::write_atomically;
pub use augment::Augmenter;
pub use error::{Error, Fault, Result};
pub use limit::Limit;
pub use shuffle::Shuffler;
pub use vocabulary::Vocabulary;
