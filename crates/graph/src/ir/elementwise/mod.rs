//! Elementwise functions. Each is written once, as a value and its derivatives. Its passes and its fusion follow.

mod expr;
mod formula;

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

pub use expr::Expr;
pub(crate) use formula::{Formula, Input, Value};
use lockgrad_kernels::pointwise::{Term, Terms};

use super::{BackwardMode, LoweredOp, OpProperty, TensorType, broadcast_shapes, layout_like};
use crate::Fault;
use crate::error::require;

/// A traced function, with its derivative for each argument.
pub(crate) struct Function {
    /// Its inputs are the arguments and then, in the derivatives, the value.
    terms: Terms,
    value: Term,
    derivatives: Vec<Term>,
    /// For a loss, the second derivative for each argument.
    second_derivatives: Option<Vec<Term>>,
    vjp_functions: OnceLock<Vec<VjpFunction>>,
}

/// The upstream gradient times one derivative, as a function that can be differentiated again.
pub(crate) enum VjpFunction {
    Zero,
    Identity,
    /// With the indices of its inputs among the arguments, the value and the upstream gradient.
    General(Arc<Function>, Vec<usize>),
}

impl Function {
    fn new(terms: Terms, value: Term, derivatives: Vec<Term>) -> Self {
        Function { terms, value, derivatives, second_derivatives: None, vjp_functions: OnceLock::new() }
    }

    /// Traces `define`, which takes the arguments and a symbol for the value, and returns the value and the
    /// derivatives.
    pub fn trace(
        arity: usize,
        define: impl for<'e> FnOnce(&[Expr<'e>], Expr<'e>) -> (Expr<'e>, Vec<Expr<'e>>),
    ) -> Self {
        let terms = RefCell::default();
        let inputs: Vec<Expr> = (0..=arity).map(|index| Expr::input(&terms, index)).collect();
        let (value, derivatives) = define(&inputs[..arity], inputs[arity]);
        let (value, derivatives) = (value.term(), derivatives.into_iter().map(Expr::term).collect());
        Function::new(terms.into_inner(), value, derivatives)
    }

    /// Traces `value`, and `derivatives`, which takes the arguments and the value.
    pub fn with_derivatives<const N: usize>(
        value: impl for<'e> FnOnce([Expr<'e>; N]) -> Expr<'e>,
        derivatives: impl for<'e> FnOnce([Expr<'e>; N], Expr<'e>) -> [Expr<'e>; N],
    ) -> Self {
        Function::trace(N, |arguments, y| {
            let arguments = std::array::from_fn(|index| arguments[index]);
            (value(arguments), derivatives(arguments, y).to_vec())
        })
    }

    /// Returns the function `value` of `arity` arguments, differentiated symbolically.
    fn differentiate(mut terms: Terms, value: Term, arity: usize) -> Self {
        let derivatives = (0..arity).map(|argument| terms.derivative(value, argument)).collect();
        Function::new(terms, value, derivatives)
    }

    /// Returns the same value, differentiated symbolically.
    pub fn with_symbolic_derivatives(&self) -> Self {
        Function::differentiate(self.terms.clone(), self.value, self.derivatives.len())
    }

    /// Makes it a loss. `define` takes the arguments and the value, and returns the second derivatives.
    pub fn into_loss(self, define: impl for<'e> FnOnce(&[Expr<'e>], Expr<'e>) -> Vec<Expr<'e>>) -> Self {
        let (terms, arity) = (RefCell::new(self.terms), self.derivatives.len());
        let inputs: Vec<Expr> = (0..=arity).map(|index| Expr::input(&terms, index)).collect();
        let second_derivatives =
            Some(define(&inputs[..arity], inputs[arity]).into_iter().map(Expr::term).collect());
        Function { terms: terms.into_inner(), second_derivatives, ..self }
    }

    /// Returns the expression that `mode` passes back to argument `index`. Its inputs are the arguments, the value and
    /// the upstream gradient. Single nodes, fused nodes and gradients as nodes all use it, so they agree on `0·∞`.
    fn build_vjp(&self, index: usize, mode: BackwardMode) -> (Terms, Term) {
        let mut terms = self.terms.clone();
        let upstream = terms.input(self.derivatives.len() + 1);
        let second_derivatives =
            self.second_derivatives.as_ref().filter(|_| mode == BackwardMode::LossCurvature);
        let derivative = second_derivatives.unwrap_or(&self.derivatives)[index];
        let mut product = terms.chain(upstream, derivative);
        if mode == BackwardMode::Curvature {
            product = terms.chain(product, derivative);
        }
        (terms, product)
    }

    /// Returns an entry for each argument.
    pub fn get_vjp_functions(&self) -> &[VjpFunction] {
        let arguments = 0..self.derivatives.len();
        self.vjp_functions.get_or_init(|| arguments.map(|index| self.build_vjp_function(index)).collect())
    }

    fn build_vjp_function(&self, index: usize) -> VjpFunction {
        let (mut all_terms, product) = self.build_vjp(index, BackwardMode::Gradient);
        let (upstream_index, inputs) = (self.derivatives.len() + 1, all_terms.inputs_of(product));
        if product == all_terms.input(upstream_index) {
            return VjpFunction::Identity;
        } else if !inputs.contains(&upstream_index) {
            return VjpFunction::Zero;
        }
        let mut terms = Terms::default();
        let renumbered: Vec<_> = (0..=upstream_index)
            .map(|old| terms.input(inputs.partition_point(|&input| input < old)))
            .collect();
        let value = terms.substitute(&all_terms, product, &renumbered);
        VjpFunction::General(Arc::new(Function::differentiate(terms, value, inputs.len())), inputs)
    }

    /// Lowers this function for `operands`, which must have one shape unless it `broadcasts`.
    pub fn lower(self: Arc<Self>, operands: &[&TensorType], broadcasts: bool) -> Result<LoweredOp, Fault> {
        let mut shape = operands[0].shape().to_vec();
        for other in operands.iter().map(|operand| operand.shape()) {
            require!(
                broadcasts || shape == other,
                Shape,
                "the shapes must be equal, but {shape:?} meets {other:?}"
            );
            shape = broadcast_shapes(&shape, other)?;
        }
        let mut formula = Formula::new(layout_like(&shape, operands)?);
        let add_input = |(operand, tensor): (usize, &&TensorType)| {
            formula.add_input(Input { operand, offset: 0, layout: tensor.layout.clone() })
        };
        let arguments = operands.iter().enumerate().map(add_input).collect();
        let value = formula.add_step(self.clone(), arguments);
        Ok(LoweredOp { property: OpProperty::Pointwise(self), ..formula.lower(vec![value]) })
    }
}
