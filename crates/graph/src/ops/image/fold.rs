//! Unfold, which gathers the windows of an image, and Fold, which adds them back.

use lockgrad_kernels::Layout;
use lockgrad_kernels::image::Slide;

use super::{Sides, Window};
use crate::error::require;
use crate::ir::{CopyPlan, Images, LoweredOp, PatchRegion, Primitive, TensorType, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

impl Var<'_> {
    /// Unfold: each window of an image `[C, H, W]` as a column. The result is `[C·kh·kw, nh·nw]`, or a batch of those.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// let columns = g.constant(&array![[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]]).unfold(2);
    /// assert_eq!(columns.value()?, array![[1.0, 2.0], [2.0, 3.0], [4.0, 5.0], [5.0, 6.0]].into_dyn());
    /// // The middle of the image is in both windows, so it comes back twice.
    /// assert_eq!(columns.fold([2, 3], 2).elements()?, [1.0, 4.0, 3.0, 4.0, 10.0, 6.0]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn unfold(self, window: impl Into<Window>) -> Self {
        self.unfold_padded(window, 0.0)
    }

    /// Unfold, with `value` for the cells of the padding.
    #[track_caller]
    pub fn unfold_padded(self, window: impl Into<Window>, value: f64) -> Self {
        self.graph.record(&Unfold { window: window.into(), bits: value.to_bits() }, &[self.contiguous()], &[])
    }

    /// Fold: the adjoint of [`unfold`](Self::unfold), from `[C·kh·kw, nh·nw]` to an image `[C, size[0], size[1]]`, or
    /// for a batch of those. Where windows overlap they add, and what lands in the padding is dropped.
    #[track_caller]
    pub fn fold(self, size: impl Sides, window: impl Into<Window>) -> Self {
        self.graph.record(&Fold { size: size.sides(), window: window.into() }, &[self.contiguous()], &[])
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Unfold {
    window: Window,
    bits: u64,
}

impl Op for Unfold {
    fn name(&self) -> &'static str {
        "Unfold"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let x = Images::of(&operands[0].layout, 2)?;
        let slides = self.window.slides(x.size())?;
        let shape = [features(x.channels(), &slides), slides[0].count.saturating_mul(slides[1].count)];
        let result = checked_layout(&[x.batch.shape(), &shape].concat())?;
        if let Some([image, patches]) = tiled(x.batch.size() * x.channels(), &slides) {
            return Ok(CopyPlan::new(result, 1.0).add_region(operands[0], image, patches, 0).lower());
        }
        let regions = vec![PatchRegion::new((x.batch.size(), x.channels()), slides, (0, shape[0]))];
        Ok(LoweredOp::copied(result, Primitive::Unfold { regions, padding: f64::from_bits(self.bits) }))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (shape, gradient) = (vjp.operands[0].extents(), vjp.gradient);
        vjp.accumulate(0, || gradient.fold([shape[shape.len() - 2], shape[shape.len() - 1]], self.window));
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Fold {
    size: [usize; 2],
    window: Window,
}

impl Op for Fold {
    fn name(&self) -> &'static str {
        "Fold"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (batch @ ([] | [_]), &[rows, columns]) =
            operands[0].shape().split_at(operands[0].layout.rank().saturating_sub(2))
        else {
            return Err(Fault::Shape("expected [C·kh·kw, nh·nw], or a batch of those".into()));
        };
        let slides = self.window.slides(self.size)?;
        let (cells, [down, along]) = (features(1, &slides), slides.each_ref().map(|slide| slide.count));
        require!(rows % cells == 0, Shape, "{rows} rows are no multiple of a window's {cells} cells");
        require!(
            columns == down.saturating_mul(along),
            Shape,
            "there are {columns} columns for {down} by {along} windows"
        );
        let result = checked_layout(&[batch, &[rows / cells], &self.size].concat())?;
        if let Some([image, patches]) = tiled(batch.iter().product::<usize>() * (rows / cells), &slides) {
            return Ok(CopyPlan::new(result, 1.0).add_region(operands[0], patches, image, 0).lower());
        }
        Ok(LoweredOp::copied(
            result,
            Primitive::Fold(PatchRegion::new((batch.iter().product(), rows / cells), slides, (0, rows))),
        ))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let gradient = vjp.gradient;
        vjp.accumulate(0, || gradient.unfold(self.window));
    }
}

/// If the windows tile the planes, patches are only another order of the cells: `[planes, nh, kh, nw, kw]` in each.
fn tiled(planes: usize, [rows, columns]: &[Slide; 2]) -> Option<[Layout; 2]> {
    let shape = [planes, rows.count, rows.size, columns.count, columns.size];
    (rows.tiles() && columns.tiles())
        .then(|| [Layout::contiguous(&shape), Layout::dense(&shape, &[0, 2, 4, 1, 3])])
}

/// `C·kh·kw`.
pub(super) fn features(channels: usize, [rows, columns]: &[Slide; 2]) -> usize {
    channels.saturating_mul(rows.size).saturating_mul(columns.size)
}
