//! The ops. Each file has the public methods of an op, its checks, its lowering and its gradient as nodes.

mod activation;
mod argmax_mask;
mod arithmetic;
mod attention;
mod compare;
mod concat;
mod copy;
mod cross_entropy;
mod cumsum;
mod diagonal;
mod dot;
mod dropout;
mod elementwise;
mod flip;
mod gather;
mod image;
mod layer_norm;
mod leaf;
mod linear;
mod lookup;
mod loss;
mod matmul;
mod merge;
mod power;
mod reduce;
mod reduce_inner;
mod reduce_outer;
mod running_average;
mod slice;
mod statistics;
mod surrogate;
mod tile;
mod trellis;
mod view;

pub use attention::{Attention, Mask};
pub use cross_entropy::CrossEntropy;
pub(crate) use elementwise::{Builtin, Traced, record_elementwise_vjp};
pub use gather::TopK;
pub use image::{
    BatchNormed, Conv, FlatMerge, MergePolicy, Padding, Pool, Region, SamePadding, Sides, Window,
};
pub use lookup::Indices;
pub use loss::Margin;
pub use reduce::Axes;
