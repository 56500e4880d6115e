//! Looking inside a graph: as text, as a picture, in time, and for the first NaN.

mod benchmark;
mod dot;
mod listing;
mod non_finite;
mod profile;
mod reasons;

pub use benchmark::Benchmark;
pub use profile::{KindProfile, Profile};
