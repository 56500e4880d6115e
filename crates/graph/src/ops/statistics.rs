//! Reductions that are made of other ops: products, spreads and lengths.

use lockgrad_kernels::{Real, with_real};

use crate::ir::{ReduceFunction, broadcast_shapes};
use crate::ops::Builtin;
use crate::{Axes, Fault, Padding, Var};

/// `(a − b)/2`, which cannot overflow.
static HALF_DIFFERENCE: Builtin<2> = Builtin {
    name: "half_difference",
    broadcasts: true,
    value: |[a, b]| 0.5 * a - 0.5 * b,
    derivatives: |_, y| [y.constant(0.5), y.constant(-0.5)],
};

impl Var<'_> {
    /// The product over `axes`. That of no elements is 1. Its derivatives are right where elements are 0, too.
    #[track_caller]
    pub fn prod(self, axes: impl Into<Axes>) -> Self {
        self.reduce_lanes(ReduceFunction::Product, axes.into())
    }

    /// Returns, for each element of this matrix, the product of the others in its row, from ops that have derivatives
    /// of every order.
    #[track_caller]
    pub(super) fn multiply_others(self) -> Self {
        let (g, shape) = (self.graph, self.extents());
        if shape[1] <= 1 {
            return g.full(&shape, 1.0);
        }
        let (half, padded) =
            (shape[1].div_ceil(2), self.pad(&[0, shape[1] as isize % 2], Padding::Constant(1.0)));
        let (first, second) = (padded.narrow(1, 0, half), padded.narrow(1, half, half));
        let other_pairs = first.pmult(second).multiply_others();
        g.cat([other_pairs.pmult(second), other_pairs.pmult(first)], 1).narrow(1, 0, shape[1])
    }

    /// Returns the number of elements that `axes` reduce to one.
    fn count_reduced(self, axes: &Axes) -> Result<usize, Fault> {
        self.inspect(|tensor| {
            let reduced = axes.of(tensor)?;
            Ok(tensor.shape().iter().zip(reduced).filter(|axis| axis.1).map(|axis| axis.0).product())
        })
    }

    /// Returns `(x − mean)/2` over valid `axes`. Subtracting the first element beforehand makes it exactly 0 for equal
    /// elements, and halving keeps it finite.
    #[track_caller]
    fn halve_deviations(self, axes: &Axes) -> Self {
        let (kept, mut first) = (axes.clone().keepdim(), self.without_gradient());
        let shape =
            self.inspect(|tensor| kept.result(tensor, kept.of(tensor).expect("the axes were checked")));
        for (axis, (&extent, kept_extent)) in self.extents().iter().zip(shape).enumerate() {
            if kept_extent < extent {
                first = first.narrow(axis, 0, 1);
            }
        }
        let differences = HALF_DIFFERENCE.record([self, first]);
        differences - differences.mean(kept)
    }

    /// Applies the `function` of a sum of squares that gives the variance or the standard deviation.
    #[track_caller]
    fn reduce_deviations(
        self,
        name: &'static str,
        function: fn(u64) -> ReduceFunction,
        axes: Axes,
        correction: usize,
    ) -> Self {
        match self.count_reduced(&axes) {
            Ok(count) => {
                let factor = 4.0 / count.saturating_sub(correction) as f64;
                self.halve_deviations(&axes).reduce_lanes(function(factor.to_bits()), axes)
            }
            Err(fault) => self.refuse(name, fault),
        }
    }

    /// Returns the gradients of this input and of `weight`, for the upstream `gradient` of
    /// `(x − mean)/√(variance + eps)·weight`. The formulas are the kernels', in ops that have derivatives of every
    /// order.
    ///
    /// `axes` must keep their dimensions. Unless it `centres`, the mean is taken to be 0.
    #[track_caller]
    pub(super) fn record_norm_gradients(
        self,
        weight: Self,
        gradient: Self,
        axes: Axes,
        centres: bool,
        eps: f64,
    ) -> [Self; 2] {
        if self.extents().contains(&0) {
            return [gradient, gradient.sum_to(&weight.extents())];
        }
        let (deviations, factor) = if centres { (self.halve_deviations(&axes), 0.5) } else { (self, 1.0) };
        // The result does not depend on `magnitude`, which keeps the squares in range.
        let (root_eps, max_finite) =
            (factor * eps.sqrt(), with_real!(self.graph.settings().precision, T => T::MAX.wide()));
        let magnitude = deviations.without_gradient().abs().max(axes.clone()).clamp(root_eps, max_finite);
        let scaled = deviations / magnitude;
        let root = (scaled.powf(2.0).mean(axes.clone()) + (root_eps / magnitude).powf(2.0)).sqrt();
        let (normalized, weighted) = (scaled / root, gradient * weight);
        let mut projected = weighted - normalized * (weighted * normalized).mean(axes.clone());
        if centres {
            projected = projected - weighted.mean(axes);
        }
        [projected * (factor / root / magnitude), (gradient * normalized).sum_to(&weight.extents())]
    }

    /// The variance over `axes`: the summed squared deviations, divided by their number less `correction`.
    /// PyTorch's default is 1.
    #[track_caller]
    pub fn var(self, axes: impl Into<Axes>, correction: usize) -> Self {
        self.reduce_deviations("var", ReduceFunction::SumOfSquares, axes.into(), correction)
    }

    /// The standard deviation: the root of [`var`](Self::var). Where the elements are equal its gradient is 0.
    #[track_caller]
    pub fn std(self, axes: impl Into<Axes>, correction: usize) -> Self {
        self.reduce_deviations("std", ReduceFunction::Norm, axes.into(), correction)
    }

    /// The Euclidean length over `axes`. Where it is 0, so is its gradient.
    #[track_caller]
    pub fn norm(self, axes: impl Into<Axes>) -> Self {
        self.reduce_lanes(ReduceFunction::Norm(1f64.to_bits()), axes.into())
    }

    /// Each vector along `axis` divided by its length, or by `1e-12` if that is more.
    #[track_caller]
    pub fn normalize(self, axis: usize) -> Self {
        self.over_length(axis, 1e-12)
    }

    #[track_caller]
    fn over_length(self, axis: usize, min_length: f64) -> Self {
        // The length may overflow, but the root mean square cannot.
        let factor = 1.0 / self.extents().get(axis).map_or(1, |&len| len.max(1)) as f64;
        let rms = self.reduce_lanes(ReduceFunction::Norm(factor.to_bits()), Axes::from(axis).keepdim());
        self / rms.clamp(min_length * factor.sqrt(), f64::INFINITY) * factor.sqrt()
    }

    /// `Σ a·b/(‖a‖·‖b‖)` over `axis`, once the two have been broadcast together. The result lacks that axis, and a
    /// length below `1e-8` counts as that.
    #[track_caller]
    pub fn cosine_similarity(self, other: Self, axis: usize) -> Self {
        match broadcast_shapes(&self.extents(), &other.extents()) {
            Ok(shape) => self
                .broadcast_to(&shape)
                .over_length(axis, 1e-8)
                .pmult(other.broadcast_to(&shape).over_length(axis, 1e-8))
                .sum(axis),
            Err(fault) => self.graph.refuse("cosine_similarity", fault, &[self, other]),
        }
    }
}
