//! Index maps, for the linear ops that only copy and add elements. The backward pass is the same map, reversed.

use lockgrad_kernels::{Layout, Write};

use super::{LoweredOp, Primitive, TensorType};

/// Copies each operand to a region of the result, multiplied by `scale`. The other elements are `background`.
pub(crate) struct CopyPlan {
    result: Layout,
    pub scale: f64,
    pub background: f64,
    /// One for each operand.
    pub regions: Vec<CopyRegion>,
    /// Pairs of a source and a target layout. Consecutive regions with equal layouts share a pair.
    pub layouts: Vec<[Layout; 2]>,
    /// The number of result elements in the regions.
    written_count: usize,
    pub write: Write,
}

#[derive(Clone, Copy)]
pub(crate) struct CopyRegion {
    /// An index into [`CopyPlan::layouts`].
    pub layout_index: usize,
    /// The offset in the result.
    pub offset: usize,
    /// The size of the operand, if only some of its elements are copied.
    pub partial_size: Option<usize>,
}

impl CopyPlan {
    /// Starts a plan for a dense `result`.
    pub fn new(result: Layout, scale: f64) -> Self {
        let (regions, layouts) = Default::default();
        CopyPlan {
            result,
            scale,
            background: 0.0,
            regions,
            layouts,
            written_count: 0,
            write: Write::Overwrite,
        }
    }

    /// Allows several elements to have the same target, and adds them.
    pub fn with_overlap(self) -> Self {
        CopyPlan { write: Write::Add, ..self }
    }

    /// Sets the background, which is otherwise zero.
    pub fn with_background(self, background: f64) -> Self {
        CopyPlan { background, ..self }
    }

    /// Copies the elements `source` of the next operand to `target`, at `offset` in the result. Along an axis where
    /// `target` has a stride of zero, they are summed.
    pub fn add_region(mut self, operand: &TensorType, source: Layout, target: Layout, offset: usize) -> Self {
        self.written_count +=
            target.axes().filter(|&(_, stride)| stride > 0).map(|(extent, _)| extent).product::<usize>();
        let partial_size = Some(operand.layout.size()).filter(|&size| size != source.size());
        let pair = [source, target];
        if self.layouts.last() != Some(&pair) {
            self.layouts.push(pair);
        }
        self.regions.push(CopyRegion { layout_index: self.layouts.len() - 1, offset, partial_size });
        self
    }

    /// As [`add_region`](Self::add_region), with the strides of the result as those of the target.
    pub fn add_block(self, operand: &TensorType, source: Layout, offset: usize) -> Self {
        let target = source.shape().iter().copied().zip(self.result.strides().iter().copied()).collect();
        self.add_region(operand, source, target, offset)
    }

    /// Whether the result must be filled with the background before the copies.
    pub fn needs_background(&self) -> bool {
        self.write == Write::Add || self.written_count < self.result.size()
    }

    pub fn lower(self) -> LoweredOp {
        self.lower_as(Primitive::Copy)
    }

    pub fn lower_as(self, make_primitive: fn(Self) -> Primitive) -> LoweredOp {
        let sizes = self.regions.iter().map(|region| self.layouts[region.layout_index][0].size());
        let read_count = sizes.fold(0, usize::saturating_add);
        let (flops, copied) = if read_count > self.result.size() { (read_count, 0) } else { (0, read_count) };
        LoweredOp { flops, copied, ..LoweredOp::computed(self.result.clone(), make_primitive(self)) }
    }
}
