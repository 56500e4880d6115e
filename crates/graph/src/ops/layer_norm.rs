//! Layer norm and RMS norm.

use lockgrad_kernels::Layout;

use crate::error::require;
use crate::ir::{LoweredOp, Primitive, TensorType};
use crate::op::{Op, VjpContext};
use crate::{Axes, Fault, Var};

impl Var<'_> {
    /// `(x − mean)/√(variance + eps)·weight + bias`, with the statistics of the last axes. Those must have the
    /// given `shape`, as must `weight` and `bias`. The variance is divided by the number of elements, not by one less.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// let (x, weight) = (g.constant(&array![[1.0, 3.0], [8.0, 0.0]]), g.constant(&[1.0, 10.0]));
    /// assert_eq!(x.layer_norm(&[2], weight, None, 0.0).value()?, array![[-1.0, 10.0], [1.0, -10.0]].into_dyn());
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn layer_norm(
        self,
        shape: &[usize],
        weight: impl Into<Option<Self>>,
        bias: impl Into<Option<Self>>,
        eps: f64,
    ) -> Self {
        self.standardize(Norm { centres: true, eps_bits: eps.to_bits() }, shape, [weight.into(), bias.into()])
    }

    /// `x/√(mean(x²) + eps)·weight`, over the last axes, as in [`layer_norm`](Self::layer_norm).
    #[track_caller]
    pub fn rms_norm(self, shape: &[usize], weight: impl Into<Option<Self>>, eps: f64) -> Self {
        self.standardize(Norm { centres: false, eps_bits: eps.to_bits() }, shape, [weight.into(), None])
    }

    #[track_caller]
    fn standardize(self, op: Norm, shape: &[usize], affine: [Option<Self>; 2]) -> Self {
        let (own, given) = (self.extents(), || affine.into_iter().flatten());
        if shape.is_empty() || !own.ends_with(shape) || given().any(|var| var.extents()[..] != *shape) {
            let fault =
                Fault::Shape(format!("the last axes, the weight and any bias must have the shape {shape:?}"));
            return self.graph.refuse(
                op.name(),
                fault,
                &[self].into_iter().chain(given()).collect::<Vec<_>>(),
            );
        }
        let (row, mut operands) = ([shape.iter().product()], [self; 3]);
        operands[0] = if shape.len() == 1 {
            self.in_rows()
        } else {
            self.reshape(&[&own[..own.len() - shape.len()], &row].concat())
        };
        for ((operand, given), neutral) in operands[1..].iter_mut().zip(affine).zip([1.0, 0.0]) {
            *operand = match given {
                Some(given) => given.viewed_as(&row).contiguous(),
                None => self.graph.full(&row, neutral),
            };
        }
        self.graph.record(&op, &operands, &[]).viewed_as(&own)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Norm {
    centres: bool,
    eps_bits: u64,
}

impl Op for Norm {
    const IS_ROW_WISE: bool = true;

    fn name(&self) -> &'static str {
        if self.centres { "layer_norm" } else { "rms_norm" }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let eps = f64::from_bits(self.eps_bits);
        require!(eps >= 0.0, Argument, "eps must not be negative, but it is {eps}");
        let primitive = Primitive::LayerNorm { is_centered: self.centres, eps };
        Ok(LoweredOp::computed(Layout::contiguous(operands[0].shape()), primitive))
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let &[x, weight, bias] = vjp.operands else { unreachable!("it has three operands") };
        let row = Axes::from(x.extents().len() - 1).keepdim();
        let gradient = vjp.gradient;
        let gradients =
            x.record_norm_gradients(weight, gradient, row, self.centres, f64::from_bits(self.eps_bits));
        gradients
            .into_iter()
            .enumerate()
            .for_each(|(operand, gradient)| vjp.accumulate(operand, || gradient));
        vjp.accumulate(2, || gradient.sum_to(&bias.extents()));
    }
}
