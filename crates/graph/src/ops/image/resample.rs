//! Interpolation, and the other ops that are one sparse linear map along each axis in turn.
//!
//! The Jacobian of such an op is the Kronecker product of its maps', so their curvature passes compose exactly too.

use lockgrad_kernels::{Layout, Shape};

use super::{Sides, channel_axis};
use crate::error::require;
use crate::ir::{AxisMap, Images, LoweredOp, Primitive, Resample, TensorType, channels_last, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Axes, Fault, Interpolation, Var};

/// Vectors run over the elements that follow an index of the axis. With fewer, it pays to move the axis outwards.
const MIN_WIDTH: usize = 6;

/// The most terms of the map along one axis, which is kept as a list.
const MAX_TERMS: usize = 1 << 24;

impl Var<'_> {
    /// Resizes `[C, H, W]` to `[C, size[0], size[1]]`, or a batch of those.
    #[track_caller]
    pub fn interpolate(self, size: impl Sides, how: Interpolation) -> Self {
        let size = size.sides();
        self.resample_image("interpolate", 2, &|_| {
            require!(!size.contains(&0), Argument, "the size must be positive, but it is {size:?}");
            Ok(size.map(|len| AxisMap::Interpolate { len, how }))
        })
    }

    /// Applies the rules that `plan` makes for the image's size, down the rows and along them.
    #[track_caller]
    pub(super) fn resample_image(
        self,
        name: &'static str,
        spatial: usize,
        plan: &dyn Fn([usize; 2]) -> Result<[AxisMap; 2], Fault>,
    ) -> Self {
        let planned = self.inspect(|tensor| {
            let x = Images::of(&tensor.layout, spatial)?;
            require!(!x.size().contains(&0), Shape, "the image has no cells");
            let (rank, by_channels) = (tensor.layout.rank(), x.channels() >= MIN_WIDTH);
            let order = if by_channels {
                channels_last(rank, channel_axis(tensor, spatial))
            } else {
                tensor.layout.order()
            };
            Ok((plan(x.size())?, order))
        });
        match planned {
            // The mean of a whole image needs no particular layout.
            Ok(([AxisMap::Adaptive { len: 1 }, AxisMap::Adaptive { len: 1 }], order)) => {
                self.mean(Axes::from([order.len() - 2, order.len() - 1]).keepdim())
            }
            Ok(([down, along], order)) => {
                let (shape, last) = (self.extents(), order.len() - 1);
                if spatial == 1 {
                    return self.resample(name, last, along, order);
                }
                // Whichever shrinks the image more goes first.
                let rows_first =
                    down.len() as u128 * shape[last] as u128 <= along.len() as u128 * shape[last - 1] as u128;
                let [first, second] = if rows_first {
                    [(last - 1, down), (last, along)]
                } else {
                    [(last, along), (last - 1, down)]
                };
                self.resample(name, first.0, first.1, order.clone()).resample(name, second.0, second.1, order)
            }
            Err(fault) => self.refuse(name, fault),
        }
    }

    /// Applies `rule` along `axis`, with the axes in memory as near to `order` as leaves the vectors full.
    #[track_caller]
    pub(super) fn resample(self, name: &'static str, axis: usize, map: AxisMap, mut order: Shape) -> Self {
        let shape = self.extents();
        if shape.len() != order.len() {
            // An earlier step was refused.
            return self;
        }
        let mut place = order.iter().position(|&other| other == axis).expect("the order has every axis");
        while place > 0 && order[place + 1..].iter().map(|&axis| shape[axis]).product::<usize>() < MIN_WIDTH {
            order.swap(place - 1, place);
            place -= 1;
        }
        self.graph.record(
            &ResampleOp { name, map, order: order.clone(), place, adjoint_to: None },
            &[self.in_order(order)],
            &[],
        )
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct ResampleOp {
    name: &'static str,
    map: AxisMap,
    /// The axes as they lie in memory, and the place among them of the one that is mapped.
    order: Shape,
    place: usize,
    /// Makes it the adjoint of the map from an axis of this length.
    adjoint_to: Option<usize>,
}

impl Op for ResampleOp {
    fn name(&self) -> &'static str {
        self.name
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (mut shape, (outer, inner)) = (operands[0].shape().to_vec(), self.order.split_at(self.place));
        let lens = [shape[inner[0]], self.adjoint_to.unwrap_or(self.map.len())];
        shape[inner[0]] = lens[1];
        let result = Layout::dense(checked_layout(&shape)?.shape(), &self.order);
        let each = if let AxisMap::Average { slide, .. } = &self.map { slide.size } else { 1 };
        let terms = self.map.len().saturating_mul(each).max(lens[0]);
        require!(
            terms <= MAX_TERMS,
            Argument,
            "one axis would have {terms} terms, and the most is {MAX_TERMS}"
        );
        let [slabs, width] =
            [outer, &inner[1..]].map(|axes| axes.iter().map(|&axis| shape[axis]).product::<usize>());
        let slabs = lens.map(|len| Layout::from_iter([(slabs, len * width)]));
        let (input_len, is_adjoint) = (self.adjoint_to.unwrap_or(lens[0]), self.adjoint_to.is_some());
        let resample =
            Resample { map: self.map.clone(), input_len, term_count: terms, is_adjoint, width, slabs };
        Ok(LoweredOp::computed(result, Primitive::Resample(resample)))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (cells, gradient) = (vjp.operands[0].extents()[self.order[self.place]], vjp.gradient);
        let op = ResampleOp { adjoint_to: self.adjoint_to.is_none().then_some(cells), ..self.clone() };
        vjp.accumulate(0, || gradient.graph.record(&op, &[gradient.in_order(self.order.clone())], &[]));
    }
}
