//! Ops that look at a whole run of elements at once: maxima, products, `logsumexp` and softmax.
//!
//! Their kernels take contiguous runs. Other axes are first brought to the end by a view and a copy.

use lockgrad_kernels::{Layout, Shape};

use super::surrogate::SURROGATE;
use crate::error::require;
use crate::ir::{ArgMaxRule, LoweredOp, Primitive, ReduceFunction, TensorType};
use crate::op::{Op, VjpContext};
use crate::ops::Builtin;
use crate::{Axes, Fault, Var};

impl Var<'_> {
    /// The greatest element over `axes`, as PyTorch's `amax`: NaN wins, and ties share the gradient.
    #[track_caller]
    pub fn max(self, axes: impl Into<Axes>) -> Self {
        self.extreme(ReduceFunction::Max, axes.into())
    }

    /// The least element over `axes`, as PyTorch's `amin`: NaN wins, and ties share the gradient.
    #[track_caller]
    pub fn min(self, axes: impl Into<Axes>) -> Self {
        self.extreme(ReduceFunction::Min, axes.into())
    }

    /// `ln Σ exp(x)` over `axes`, without overflow. Where every `x` is −∞ the gradient is 0.
    #[track_caller]
    pub fn logsumexp(self, axes: impl Into<Axes>) -> Self {
        self.reduce_lanes(ReduceFunction::LogSumExp, axes.into())
    }

    /// `exp(x)/Σ exp(x)` along `axis`.
    #[track_caller]
    pub fn softmax(self, axis: usize) -> Self {
        self.map_lanes(ReduceFunction::Softmax, axis)
    }

    /// `x − ln Σ exp(x)` along `axis`.
    #[track_caller]
    pub fn log_softmax(self, axis: usize) -> Self {
        self.map_lanes(ReduceFunction::LogSoftmax, axis)
    }

    /// Returns the greatest element along `axis` without a gradient, or 0 where that is −∞. Subtracting it keeps
    /// log-domain values small.
    #[track_caller]
    pub(super) fn find_log_offset(self, axis: usize) -> Self {
        self.without_gradient().max(Axes::from(axis).keepdim()).map(&ZERO_IF_MASKED)
    }

    #[track_caller]
    pub(super) fn reduce_lanes(self, function: ReduceFunction, axes: Axes) -> Self {
        let planned = self.inspect(|x| {
            let reduced = axes.of(x)?;
            let mut order: Shape = (0..x.layout.rank()).collect();
            order.sort_by_key(|&axis| reduced[axis]);
            let len = order.iter().filter(|&&axis| reduced[axis]).map(|&axis| x.shape()[axis]).product();
            require!(
                len > 0 || !matches!(function, ReduceFunction::Max | ReduceFunction::Min),
                Shape,
                "an axis without elements has no extreme"
            );
            Ok((order, ReduceInner { function, len, result: axes.result(x, reduced) }))
        });
        match planned {
            Ok((order, op)) => {
                let lanes = if order.is_sorted() { self } else { self.permute(&order) };
                self.graph.record(&op, &[lanes.contiguous()], &[])
            }
            Err(fault) => self.refuse(function.name(), fault),
        }
    }

    #[track_caller]
    fn map_lanes(self, function: ReduceFunction, axis: usize) -> Self {
        match self.inspect(|x| x.extent(axis).map(|len| (len, x.layout.rank() - 1))) {
            Ok((len, last)) if axis == last => self.graph.record(
                &ReduceInner { function, len, result: self.extents() },
                &[self.contiguous()],
                &[],
            ),
            Ok((_, last)) => self.transpose(axis, last).map_lanes(function, last).transpose(axis, last),
            Err(fault) => self.refuse(function.name(), fault),
        }
    }
}

static ZERO_IF_MASKED: Builtin<1> = Builtin {
    name: "zero_if_masked",
    broadcasts: false,
    value: |[x]| x.unless_negative_infinity(x),
    derivatives: |[x], y| [x.unless_negative_infinity(y.constant(1.0))],
};

/// `term/total`, but 0 where `term` is 0.
static PROBABILITY: Builtin<2> = Builtin {
    name: "probability",
    broadcasts: true,
    value: |[term, total]| term.abs().gate(term / total),
    derivatives: |[term, total], y| [1.0 / total, -y / total].map(|derivative| term.abs().gate(derivative)),
};

/// `x/norm`, but 0 where `norm` is 0.
static DIRECTION: Builtin<2> = Builtin {
    name: "direction",
    broadcasts: true,
    value: |[x, norm]| norm.gate(x / norm),
    derivatives: |[_, norm], y| [1.0 / norm, -y / norm].map(|derivative| norm.gate(derivative)),
};

#[derive(Clone, PartialEq, Eq, Hash)]
struct ReduceInner {
    function: ReduceFunction,
    len: usize,
    result: Shape,
}

impl Op for ReduceInner {
    fn name(&self) -> &'static str {
        self.function.name()
    }

    fn lower(&self, _: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let (&ReduceInner { function, len, .. }, result) = (self, Layout::contiguous(&self.result));
        let saved = if function == ReduceFunction::LogSumExp { 2 * result.size() } else { 0 };
        Ok(LoweredOp { saved, ..LoweredOp::computed(result, Primitive::ReduceInner { function, len }) })
    }

    fn record_vjp<'g>(&self, vjp: &mut VjpContext<'_, 'g>) {
        let (x, (lanes, width)) =
            (vjp.operands[0], self.function.count_runs(self.len, self.result.iter().product()));
        let ([y, dy], rows) = (
            [vjp.output, vjp.gradient].map(|var| var.viewed_as(&[lanes, width])),
            x.viewed_as(&[lanes, self.len]),
        );
        let total = |terms: Var<'g>| terms.sum(Axes::from(1).keepdim());
        let gradient = match self.function {
            ReduceFunction::Softmax => y * (dy - total(dy * y)),
            ReduceFunction::LogSoftmax => dy - y.exp() * total(dy),
            ReduceFunction::LogSumExp if self.len == 0 => return,
            ReduceFunction::LogSumExp => {
                let terms = (rows - rows.find_log_offset(1)).exp();
                dy * terms.apply(&PROBABILITY, total(terms))
            }
            ReduceFunction::Product => {
                // The kernel gives the value, since the composition's partial products may overflow.
                let value = rows.without_gradient().map_lanes(ReduceFunction::OtherProducts, 1);
                value.apply(&SURROGATE, rows.multiply_others()) * dy
            }
            ReduceFunction::OtherProducts => unreachable!("its operand is detached"),
            ReduceFunction::SumOfSquares(factor) => rows * (dy * (2.0 * f64::from_bits(factor))),
            ReduceFunction::Norm(factor) => rows.apply(&DIRECTION, y) * (dy * f64::from_bits(factor)),
            ReduceFunction::Max => dy * rows.argmax_mask(ArgMaxRule::AllMaxima),
            ReduceFunction::Min => dy * rows.argmax_mask(ArgMaxRule::AllMinima),
        };
        vjp.accumulate(0, || gradient.viewed_as(&x.extents()));
    }
}
