//! Tensor types, and the rules for the layouts of results.

use lockgrad_kernels::{Layout, MAX_RANK};

use super::SignatureId;
use crate::error::require;
use crate::{Fault, MAX_ELEMENTS};

pub(crate) type TensorTypeId = u32;

/// The index of the buffer that holds all values except parameters. Parameter slot `i` is buffer `i + 1`.
pub(crate) const ARENA: usize = 0;

/// The number of `f32` elements in a cache line, and in the widest vector.
pub(crate) const CACHE_LINE_ELEMENTS: usize = 16;

/// The properties of a value that decide whether its consumers can be batched.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TensorType {
    pub layout: Layout,
    pub buffer: usize,
    pub needs_gradient: bool,
    pub shared: Option<BatchInvariant>,
    /// Caches `layout.is_contiguous()`, which most ops check while recording.
    pub contiguous: bool,
}

/// Marks a value that depends only on parameters and literals, and so is equal for all examples. It is recorded once
/// per tape, and its consumers are batched only with consumers of the same value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BatchInvariant {
    /// The signature that produces the value, which identifies it across tapes.
    pub origin: SignatureId,
    pub(super) depth_from_parameter: u8,
}

impl TensorType {
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// Whether this is a whole parameter, as opposed to a view of one or a value computed from one.
    pub fn is_parameter(&self) -> bool {
        self.buffer != ARENA && self.shared.is_some_and(|shared| shared.depth_from_parameter == 0)
    }

    /// The extent of `axis`.
    pub fn extent(&self, axis: usize) -> Result<usize, Fault> {
        self.shape().get(axis).copied().ok_or(Fault::Axis { axis, rank: self.layout.rank() })
    }

    /// The length of a vector.
    pub fn width(&self) -> Result<usize, Fault> {
        match *self.shape() {
            [width] => Ok(width),
            ref shape => Err(Fault::Shape(format!("expected a vector, but the shape is {shape:?}"))),
        }
    }
}

/// Returns the distance between consecutive values of `size` elements. Long values are aligned to cache lines.
#[inline]
pub(crate) fn aligned_stride(size: usize) -> usize {
    if size > CACHE_LINE_ELEMENTS { size.next_multiple_of(CACHE_LINE_ELEMENTS) } else { size }
}

/// Returns the row-major layout of `shape`, or an error if its rank or size exceeds the limit.
pub(crate) fn checked_layout(shape: &[usize]) -> Result<Layout, Fault> {
    if shape.len() > MAX_RANK {
        return Err(Fault::TooManyAxes(shape.len()));
    }
    // Empty axes count as 1, since the strides of the others must not overflow either.
    let size = shape.iter().fold(1usize, |size, &extent| size.saturating_mul(extent.max(1)));
    if size > MAX_ELEMENTS { Err(Fault::TooManyElements) } else { Ok(Layout::contiguous(shape)) }
}

/// Returns a dense layout of `shape`, with the axis order of the first dense operand of that shape. So the ops after a
/// convolution keep its channels-last order.
pub(crate) fn layout_like(shape: &[usize], operands: &[&TensorType]) -> Result<Layout, Fault> {
    let row_major = checked_layout(shape)?;
    let template = operands.iter().find(|tensor| tensor.shape() == shape && tensor.layout.is_dense());
    Ok(template
        .filter(|tensor| !tensor.contiguous)
        .map_or(row_major, |tensor| Layout::dense(shape, &tensor.layout.order())))
}

/// Returns the shape to which `a` and `b` broadcast, by NumPy's rules.
pub(crate) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>, Fault> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (extent, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        require!(
            *extent == other || *extent == 1 || other == 1,
            Shape,
            "{a:?} and {b:?} do not broadcast: sizes {extent} and {other} differ"
        );
        *extent = if other == 1 { *extent } else { other };
    }
    Ok(shape)
}
