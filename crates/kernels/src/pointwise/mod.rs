//! Fused pointwise arithmetic without a JIT.
//!
//! [`Terms`] holds expressions over a few elementary functions. They compile to a [`Program`], which
//! a precompiled interpreter runs on one tile of elements at a time. Intermediate values stay in
//! L1, and the cost of decoding an instruction is shared by the whole tile.

mod apply;
mod compile;
mod derive;
mod interpret;
mod short;
mod terms;

pub use compile::{Port, Program};
pub use interpret::Operands;
pub use short::{Bound, Series, ShortRunner};
pub use terms::{Elementary, Term, Terms};
