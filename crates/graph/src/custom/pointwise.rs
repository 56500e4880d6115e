//! Pointwise functions of a user's own.

use std::fmt;
use std::sync::{Arc, LazyLock};

use crate::ir::Function;
use crate::ops::Traced;
use crate::{Expr, Var};

/// A function of `N` elements, which it takes from tensors that broadcast together.
///
/// It is traced once, and then runs in SIMD, batches and fuses exactly as a built-in function does. Its curvature and
/// its derivatives of every order follow from its slopes. Build it once: only uses of one function, or of its clones,
/// batch together.
///
/// ```
/// # use lockgrad_graph::{Graph, Pointwise};
/// let hypot = Pointwise::new("hypot", |[a, b]| (a * a + b * b).sqrt(), |[a, b], y| [a / y, b / y]);
/// let g = Graph::new();
/// let (a, b) = (g.scalar(3.0), g.scalar(4.0));
/// assert_eq!(hypot.apply([a, b]).scalar()?, 5.0);
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Pointwise<const N: usize>(Traced);

impl<const N: usize> Pointwise<N> {
    /// Traces `value`, and `slopes`, which takes the arguments and the value and gives the slope for each argument.
    pub fn new(
        name: &'static str,
        value: impl for<'e> FnOnce([Expr<'e>; N]) -> Expr<'e>,
        slopes: impl for<'e> FnOnce([Expr<'e>; N], Expr<'e>) -> [Expr<'e>; N],
    ) -> Self {
        const { assert!(N > 0, "a function needs an argument, to know its graph") };
        let function = Function::with_derivatives(value, slopes);
        Pointwise(Traced { name, function: Arc::new(function), is_custom: true })
    }

    /// Traces `value`, and differentiates it symbolically. Slopes by hand can be quicker, or more stable.
    pub fn derived(name: &'static str, value: impl for<'e> FnOnce([Expr<'e>; N]) -> Expr<'e>) -> Self {
        let Pointwise(traced) = Pointwise::new(name, value, |arguments, _| arguments);
        Pointwise(Traced { function: Arc::new(traced.function.with_symbolic_derivatives()), ..traced })
    }

    /// Records one call.
    #[track_caller]
    pub fn apply<'g>(&self, operands: [Var<'g>; N]) -> Var<'g> {
        operands[0].graph.record_traced(&self.0, &operands)
    }
}

impl<const N: usize> fmt::Debug for Pointwise<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pointwise function {:?}", self.0.name)
    }
}

impl crate::Graph {
    /// Not generic, so that recording is compiled here and not in the user's crate.
    #[track_caller]
    fn record_traced<'g>(&'g self, op: &Traced, operands: &[Var<'g>]) -> Var<'g> {
        // As for a built-in function, a length that is known when compiling makes recording cheaper.
        match *operands {
            [x] => self.record(op, &[x], &[]),
            [a, b] => self.record(op, &[a, b], &[]),
            _ => self.record(op, operands, &[]),
        }
    }
}

/// A function `f(x)` with its derivative `f′(x, y)`, for [`Var::activate`]: a [`Pointwise`] function of one argument.
/// The default is tanh.
///
/// ```
/// # use lockgrad_graph::{Activation, Graph};
/// let softsign = Activation::new(|x| x / (1.0 + x.abs()), |_, y| (1.0 - y.abs()) * (1.0 - y.abs()));
/// let graph = Graph::new();
/// let x = graph.variable(&[3.0]);
/// let y = x.activate(&softsign);
/// y.backward()?;
/// assert_eq!((y.scalar()?, x.grad()?[0]), (0.75, 0.0625));
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Activation(Pointwise<1>);

impl Activation {
    /// Traces `value`, a function of `x`, and `slope`, a function of `x` and `y = value(x)`.
    pub fn new(
        value: impl for<'e> FnOnce(Expr<'e>) -> Expr<'e>,
        slope: impl for<'e> FnOnce(Expr<'e>, Expr<'e>) -> Expr<'e>,
    ) -> Self {
        Activation(Pointwise::new("Activate", |[x]| value(x), |[x], y| [slope(x, y)]))
    }
}

impl Default for Activation {
    fn default() -> Self {
        static TANH: LazyLock<Activation> =
            LazyLock::new(|| Activation::new(|x| x.tanh(), |_, y| 1.0 - y * y));
        TANH.clone()
    }
}

impl Var<'_> {
    /// Activate: a function of your own, applied to each element.
    #[track_caller]
    pub fn activate(self, activation: &Activation) -> Self {
        activation.0.apply([self])
    }
}
