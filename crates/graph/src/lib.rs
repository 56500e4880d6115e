//! The tape of lockgrad: it records a model written for one example, and runs many in lockstep.
//!
//! A step goes through four stages, and each passes plain data to the next:
//!
//! 1. `record` checks shapes, lowers each op to a primitive of the `ir`, and appends a node to the tape.
//! 2. `schedule` counts locks down from the outputs, and groups the ready nodes of a signature into batches.
//! 3. `plan` turns the batches into commands, with an address for each value and gradient.
//! 4. A `backend` executes the commands on the buffers of `storage`.

#![forbid(unsafe_code)]

// Each group of modules imports only from itself and from the groups above it.
mod error;
mod limits;
mod settings;
mod tuning;

mod ir;

mod record;

mod schedule;

mod plan;
mod storage;

mod backend;
mod update;

// These four are the only import cycle.
mod engine;
mod graph;
mod op;
mod var;

mod block;
mod lockstep;

mod ops;

mod autodiff;
mod custom;
mod debug;
mod gradcheck;

pub use block::Block;
pub use custom::{Activation, Call, Custom, CustomGradient, Float, Node, Pointwise, Shapes};
pub use debug::{Benchmark, KindProfile, Profile};
pub use engine::Timings;
pub use error::{Check, Error, Fault, Mismatch, Operand, Result, at_caller};
pub use gradcheck::{AnyArray, Checked, Gradcheck, gradcheck, gradcheck_model};
pub use graph::Graph;
pub use ir::{Expr, Interpolation, Reduction};
pub use limits::{MAX_ELEMENTS, MAX_NODES};
pub use lockgrad_kernels::{Isa, MAX_RANK, OutOfMemory, Precision, Real, Threads};
pub use lockstep::PendingValue;
pub use ops::{
    Attention, Axes, BatchNormed, Conv, CrossEntropy, FlatMerge, Indices, Margin, Mask, MergePolicy, Padding,
    Pool, Region, SamePadding, Sides, TopK, Window,
};
pub use settings::{Mode, Settings};
pub use storage::{Gradients, Parameter, Transaction};
pub use update::{Reach, UpdateRule};
pub use var::Var;
