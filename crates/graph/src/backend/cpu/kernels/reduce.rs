//! Reductions and scans along an axis.

use lockgrad_kernels::lane::{Normalizer, SquaredNorm};
use lockgrad_kernels::{Isa, Layout, Real, Rows, RowsMut, Sink, Source, Write, lane};

use crate::backend::cpu::kernel::get_lists;
use crate::backend::cpu::{Backward, Forward, Kernel, KernelContext};
use crate::ir::ReduceFunction;

/// Each node has `run_count` runs of `len` elements, and each run has a result of `width` elements.
pub(super) struct ReduceInnerKernel {
    function: ReduceFunction,
    len: usize,
    run_count: usize,
    width: usize,
}

impl ReduceInnerKernel {
    pub fn new(function: ReduceFunction, len: usize, result_size: usize) -> Self {
        let (run_count, width) = function.count_runs(len, result_size);
        ReduceInnerKernel { function, len, run_count, width }
    }

    /// Calls `visit` with each run, its result, the gradient of that, and the target for its own gradient. For
    /// `logsumexp`, the saved [`Normalizer`] replaces the result.
    fn for_each_run<T: Real>(
        &self,
        batch: &Backward<T>,
        visit: impl Fn(Source<T>, Source<T>, Source<T>, Sink<T>, Write),
    ) {
        let (Some(target), (count, width)) = (batch.target(0), (self.run_count, self.width)) else { return };
        for (node, index) in
            (0..batch.node_count()).flat_map(|node| (0..count).map(move |index| (node, index)))
        {
            let (x, dx) = (batch.operand(0).part(node, index, self.len), target.part(node, index, self.len));
            let [y, dy] = [batch.output(), batch.gradient()].map(|rows| rows.part(node, index, width));
            let y = if self.function == ReduceFunction::LogSumExp {
                batch.output().skip(count).part(node, index, 2)
            } else {
                y
            };
            visit(x, y, dy, dx, target.write);
        }
    }

    /// Writes `scale·∂y/∂xᵢ`, for a function that reduces the run `x` to the number `y`.
    fn write_derivatives<T: Real>(
        &self,
        isa: Isa,
        [x, y]: [Source<T>; 2],
        scale: T,
        [temporary, output]: [Sink<T>; 2],
        write: Write,
    ) {
        match self.function {
            ReduceFunction::Product => lane::other_products(isa, x, scale, temporary, output, write),
            ReduceFunction::SumOfSquares(factor) => {
                lane::affine(isa, x, scale * T::of(2.0 * f64::from_bits(factor)), T::default(), output, write)
            }
            ReduceFunction::Norm(factor) => {
                lane::scale_direction(isa, x, y.get(0), scale * T::of(f64::from_bits(factor)), output, write)
            }
            ReduceFunction::LogSumExp => {
                Normalizer { peak: y.get(0), excess: y.get(1) }.probabilities(isa, x, scale, output, write)
            }
            _ => lane::share(isa, x, y.get(0), scale, output, write),
        }
    }
}

impl Kernel for ReduceInnerKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let (isa, (count, width), [inputs, outputs]) =
            (context.isa, (self.run_count, self.width), get_lists(&mut context.lists));
        let make_runs = |step| Layout::from_iter([(count, step)]);
        let (x, y) = (
            batch.operand(0).split(&make_runs(self.len), inputs),
            batch.output().split(&make_runs(width), outputs),
        );
        let runs = (0..x.starts.len()).map(|index| (x.row(index, self.len), y.row(index, width)));
        let reduce =
            |f: &dyn Fn(Source<T>) -> T| runs.clone().for_each(|(x, y)| y.put(0, f(x), Write::Overwrite));
        match self.function {
            ReduceFunction::Max => reduce(&|x| lane::extreme(isa, x, T::of(1.0))),
            ReduceFunction::Min => reduce(&|x| lane::extreme(isa, x, T::of(-1.0))),
            ReduceFunction::Product => reduce(&|x| lane::product(isa, x)),
            ReduceFunction::SumOfSquares(factor) => {
                reduce(&|x| T::of(SquaredNorm::new(isa, x).to_square(f64::from_bits(factor))))
            }
            ReduceFunction::Norm(factor) => {
                reduce(&|x| T::of(SquaredNorm::new(isa, x).to_root(f64::from_bits(factor))))
            }
            ReduceFunction::LogSumExp => {
                Normalizer::each(isa, x, self.len, &mut |index, Normalizer { peak, excess }| {
                    let excess = if peak.wide().is_infinite() { T::default() } else { excess };
                    y.row(index, 1).put(0, peak + excess, Write::Overwrite);
                    // The backward pass needs both parts, since their sum has rounded `excess` away if `peak` is large.
                    // With a `peak` of 0, a run of −∞ has probabilities of 0 rather than NaN.
                    let saved = batch.output().skip(count).part(index / count, index % count, 2);
                    saved.put(
                        0,
                        if peak.wide() == f64::NEG_INFINITY { T::default() } else { peak },
                        Write::Overwrite,
                    );
                    saved.put(1, excess, Write::Overwrite);
                })
            }
            ReduceFunction::OtherProducts => {
                runs.for_each(|(x, y)| lane::other_products(isa, x, T::of(1.0), y, y, Write::Overwrite))
            }
            ReduceFunction::Softmax => runs.for_each(|(x, y)| lane::softmax(isa, x, y)),
            ReduceFunction::LogSoftmax => Normalizer::each(isa, x, self.len, &mut |index, normalizer| {
                normalizer.log_probabilities(isa, x.row(index, self.len), y.row(index, width));
            }),
        }
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        let (isa, temporary) = (
            context.isa,
            context.temporary.scratch(if self.function == ReduceFunction::Product { self.len } else { 0 }),
        );
        self.for_each_run(batch, |x, y, dy, dx, write| match self.function {
            ReduceFunction::Softmax => lane::softmax_backward(isa, y, dy, dx, write),
            ReduceFunction::LogSoftmax => lane::log_softmax_backward(isa, y, dy, dx, write),
            _ => self.write_derivatives(isa, [x, y], dy.get(0), [temporary, dx], write),
        });
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        let (isa, derivatives) = (context.isa, context.temporary.scratch(self.len).range(0, self.len));
        self.for_each_run(batch, |x, y, hy, hx, write| match self.function {
            ReduceFunction::Softmax => lane::softmax_curvature(isa, y, hy, hx, write),
            ReduceFunction::LogSoftmax => lane::log_softmax_curvature(isa, y, hy, hx, write),
            _ => {
                self.write_derivatives(isa, [x, y], T::of(1.0), [derivatives; 2], Write::Overwrite);
                lane::scaled_square(isa, derivatives.source(), hy.get(0), hx, write);
            }
        });
    }
}

pub(super) struct ReduceOuterKernel {
    pub function: ReduceFunction,
    pub slabs: [usize; 3],
}

impl ReduceOuterKernel {
    fn iter_slabs(&self, node_count: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..node_count).flat_map(|node| (0..self.slabs[0]).map(move |slab| (node, slab)))
    }

    fn write_gradients<T: Real, const SQUARED: bool>(
        &self,
        batch: &Backward<T>,
        context: &mut KernelContext,
    ) {
        let (Some(target), [_, rows, width]) = (batch.target(0), self.slabs) else { return };
        let temporary = context.temporary.scratch(width);
        for (node, slab) in self.iter_slabs(batch.node_count()) {
            let (x, dx) =
                (batch.operand(0).part(node, slab, rows * width), target.part(node, slab, rows * width));
            let [y, dy] = [batch.output(), batch.gradient()].map(|results| results.part(node, slab, width));
            lane::share_columns::<T, SQUARED>(context.isa, [x, y, dy], temporary, dx, target.write);
        }
    }
}

impl Kernel for ReduceOuterKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let ([_, rows, width], sign) =
            (self.slabs, T::of(if self.function == ReduceFunction::Max { 1.0 } else { -1.0 }));
        for (node, slab) in self.iter_slabs(batch.node_count()) {
            let (x, y) =
                (batch.operand(0).part(node, slab, rows * width), batch.output().part(node, slab, width));
            lane::column_extremes(context.isa, x, sign, y);
        }
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.write_gradients::<T, false>(batch, context);
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.write_gradients::<T, true>(batch, context);
    }
}

pub(super) struct CumSumKernel {
    pub len: usize,
    pub is_reversed: bool,
}

impl CumSumKernel {
    fn scan_rows<T: Real>(&self, source: Rows<T>, target: RowsMut<T>, is_reversed: bool) {
        for row in 0..source.starts.len() {
            let (terms, sums, mut sum) = (source.row(row, self.len), target.row(row, self.len), 0.0);
            for at in (0..self.len).map(|index| if is_reversed { self.len - 1 - index } else { index }) {
                sum += terms.get(at).wide();
                sums.put(at, T::of(sum), target.write);
            }
        }
    }
}

impl Kernel for CumSumKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, _: &mut KernelContext) {
        self.scan_rows(batch.operand(0), batch.output(), self.is_reversed);
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, _: &mut KernelContext) {
        if let Some(target) = batch.target(0) {
            self.scan_rows(batch.gradient(), target, !self.is_reversed);
        }
    }
}
