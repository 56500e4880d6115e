//! The arithmetic of lockgrad: strided SIMD loops that know nothing of nodes or graphs.
//!
//! Each kernel is written once, for any [`Real`] and any vector width, and takes the [`Isa`] to run
//! with. Operands are [`Rows`]: a flat buffer and the offset at which each row starts, so a batch
//! is never gathered before it is used. An offset outside its buffer is a panic, never a wild access.

pub mod adam;
pub mod attention;
mod buffer;
mod cascade;
mod crew;
mod helpers;
pub mod image;
mod isa;
pub mod lane;
mod layout;
#[cfg(target_arch = "x86_64")]
mod masked;
mod math;
mod memory;
pub mod pointwise;
pub mod product;
mod real;
pub mod room;
mod rows;
mod stack;
mod standardize;
mod threads;
mod transfer;
mod transpose;

pub use buffer::Buffer;
pub use crew::Crew;
pub use isa::{Isa, inlined};
pub use layout::{Layout, MAX_RANK, Shape};
pub use memory::{Sink, Source};
pub use real::{Precision, Real};
pub use room::{OutOfMemory, Room};
pub use rows::{Rows, RowsMut, Write};
pub use standardize::Standardize;
pub use threads::Threads;
pub use transfer::Transfer;
