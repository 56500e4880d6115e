//! Nodes that users write, at three levels: a pointwise function, a composition with a gradient of its own, and a
//! trait.

mod composed;
mod erased;
mod kernel;
mod node;
mod op;
mod pointwise;

pub use composed::CustomGradient;
pub use node::{Call, Float, Node, Shapes};
pub use op::Custom;
pub use pointwise::{Activation, Pointwise};
