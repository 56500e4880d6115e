//! Padding, with a number or with copies of the cells near the edge.

use lockgrad_kernels::{Layout, Shape};

use crate::error::require;
use crate::ir::{AxisMap, CopyPlan, Edge, LoweredOp, TensorType, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

/// What [`Var::pad`] adds. The examples pad `a b c` by two in front.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Padding {
    /// This number.
    Constant(f64),
    /// `c b a b c`. It must be shorter than the axis.
    Reflect,
    /// `a a a b c`.
    Replicate,
    /// `b c a b c`. It must be no longer than the axis.
    Circular,
}

impl Var<'_> {
    /// Lengthens the last axes. As in PyTorch, `pads` has a pair, before and after, for each axis from the last
    /// one back, and a negative number crops.
    ///
    /// ```
    /// # use lockgrad_graph::{Graph, Padding};
    /// let g = Graph::new();
    /// let x = g.constant(&[1.0, 2.0, 3.0]);
    /// assert_eq!(x.pad(&[2, 0], Padding::Reflect).elements()?, [3.0, 2.0, 1.0, 2.0, 3.0]);
    /// assert_eq!(x.pad(&[-1, 2], Padding::Constant(9.0)).elements()?, [2.0, 3.0, 9.0, 9.0]);
    /// // Left, right, top, bottom.
    /// assert_eq!(g.zeros(&[3, 10, 10]).pad(&[1, 1, 0, 5], Padding::Replicate).shape()?, [3, 15, 12]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn pad(self, pads: &[isize], padding: Padding) -> Self {
        let edge = match padding {
            Padding::Constant(_) => None,
            Padding::Reflect => Some(Edge::Reflect),
            Padding::Replicate => Some(Edge::Replicate),
            Padding::Circular => Some(Edge::Circular),
        };
        let (mut x, (shape, order)) = (self, self.inspect(|tensor| (self.extents(), tensor.layout.order())));
        let margins = match margins(&shape, pads, edge) {
            Ok(margins) => margins,
            Err(fault) => return self.refuse("pad", fault),
        };
        for (axis, &(before, after)) in margins.iter().enumerate().filter(|(_, margins)| **margins != (0, 0))
        {
            let (start, end) = (before.min(0).unsigned_abs(), shape[axis] - after.min(0).unsigned_abs());
            let len =
                (end - start).saturating_add(before.max(0) as usize).saturating_add(after.max(0) as usize);
            x = match edge {
                Some(edge) => {
                    x.resample("pad", axis, AxisMap::Pad { len, before, after, edge }, order.clone())
                }
                None => x.narrow(axis, start, end - start),
            };
        }
        let Padding::Constant(value) = padding else { return x };
        let (before, after) =
            margins.iter().map(|&(before, after)| (before.max(0) as usize, after.max(0) as usize)).unzip();
        self.graph.record(&Frame { before, after, order, bits: value.to_bits() }, &[x], &[])
    }

    /// With zeros at the ends of one axis.
    pub(crate) fn zero_padded(self, axis: usize, before: usize, after: usize) -> Self {
        let rank = self.inspect(|tensor| tensor.layout.rank());
        let [before, after] =
            [before, after].map(|len| (0..rank).map(|other| if other == axis { len } else { 0 }).collect());
        self.graph.record(&Frame { before, after, order: (0..rank).collect(), bits: 0 }, &[self], &[])
    }
}

/// What each axis gains before and after.
fn margins(shape: &[usize], pads: &[isize], edge: Option<Edge>) -> Result<Vec<(isize, isize)>, Fault> {
    let (pairs, odd) = pads.as_chunks();
    require!(
        odd.is_empty() && pairs.len() <= shape.len(),
        Argument,
        "{pads:?} is not a pair each for at most {} axes",
        shape.len()
    );
    let mut margins = vec![(0, 0); shape.len()];
    for ((margins, &len), &[before, after]) in margins.iter_mut().zip(shape).rev().zip(pairs) {
        let (left, most) =
            (len as i128 + before.min(0) as i128 + after.min(0) as i128, before.max(after) as i128);
        require!(left >= 0, Shape, "{before} and {after} crop more than a length of {len}");
        require!(
            matches!(edge, None | Some(Edge::Circular)) || left > 0 || len == 0 || most > 0,
            Shape,
            "{before} and {after} leave nothing of a length of {len}"
        );
        let fits = match edge {
            Some(Edge::Reflect) => most < len as i128,
            Some(Edge::Replicate) => len > 0,
            Some(Edge::Circular) => most <= left,
            None => true,
        };
        require!(
            fits || most <= 0,
            Shape,
            "a length of {len} has too few cells to copy for a padding of {most}"
        );
        *margins = (before, after);
    }
    Ok(margins)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Frame {
    before: Shape,
    after: Shape,
    /// Of the axes in memory.
    order: Shape,
    bits: u64,
}

impl Op for Frame {
    fn name(&self) -> &'static str {
        "pad"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let x = operands[0];

        let padded =
            |axis: usize| x.shape()[axis].saturating_add(self.before[axis]).saturating_add(self.after[axis]);
        let result = Layout::dense(
            checked_layout(&(0..x.layout.rank()).map(padded).collect::<Shape>())?.shape(),
            &self.order,
        );
        let corner = self.before.iter().zip(result.strides()).map(|(before, stride)| before * stride).sum();
        let corner = if x.layout.size() == 0 { 0 } else { corner };
        Ok(CopyPlan::new(result, 1.0)
            .with_background(f64::from_bits(self.bits))
            .add_block(x, x.layout.clone(), corner)
            .lower())
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (shape, gradient) = (vjp.operands[0].extents(), vjp.gradient);
        let padded = (0..shape.len()).filter(|&axis| self.before[axis] + self.after[axis] > 0);
        vjp.accumulate(0, || {
            padded.fold(gradient, |inner, axis| inner.narrow(axis, self.before[axis], shape[axis]))
        });
    }
}
