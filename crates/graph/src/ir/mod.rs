//! The intermediate representation that all stages share: tensor types, op signatures and primitives.
//!
//! It is plain data. It refers to no tape and to no kernel.

mod copy;
mod elementwise;
mod image;
mod primitive;
mod signature;
mod tensor;

pub(crate) use copy::{CopyPlan, CopyRegion};
pub use elementwise::Expr;
pub(crate) use elementwise::{Formula, Function, Input, Value, VjpFunction};
pub use image::Interpolation;
pub(crate) use image::{AxisMap, ConvRole, Convolution, Edge, Images, PatchRegion, Resample, channels_last};
pub use primitive::Reduction;
pub(crate) use primitive::{
    ArgMaxRule, BackwardMode, BackwardReads, CrossEntropyLoss, GradientAccess, GroupNorm, Primitive,
    ReduceFunction,
};
pub(crate) use signature::{
    Expansion, LoweredOp, NodeClass, OpProperty, Signature, SignatureId, SignatureTable, TraceEntry,
    ValueSource,
};
pub(crate) use tensor::{
    ARENA, CACHE_LINE_ELEMENTS, TensorType, TensorTypeId, aligned_stride, broadcast_shapes, checked_layout,
    layout_like,
};
