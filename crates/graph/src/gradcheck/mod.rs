//! Checks derivatives against finite differences in `f64`, and attributes a failure to a node.
//!
//! A [`Harness`] evaluates a function, which is either the caller's or one node of its tape (`node`). The gradient test
//! (`gradient`) compares a `linearization` with a `probe` along each `direction`, and `convergence` gives the verdict.
//! `passes`, `conditions` and `special_values` hold the other tests.

use lockgrad_kernels::Real;

use crate::{Error, Fault, Graph, Mismatch, Result, Var};

/// Returns the mismatch of a test from the enclosing function, if there is one.
macro_rules! return_mismatch {
    ($test:expr) => {
        if let Some(mismatch) = $test {
            return Ok(Some(mismatch));
        }
    };
}

mod checked;
mod compare;
mod conditions;
mod convergence;
mod direction;
mod gradient;
mod harness;
mod linearization;
mod node;
mod numeric;
mod passes;
mod probe;
mod special_values;
mod subgradient;

use std::panic::Location;

pub use checked::Checked;
use gradient::Coverage;
use harness::{BUDGET, Function, Harness};
use ndarray::{ArrayBase, ArrayD, Data, Dimension};
use node::CandidateNode;

/// The number of custom nodes of each signature that get every test before the whole function does.
const FULLY_CHECKED_NODE_COUNT: usize = 3;
/// The maximum number of other custom nodes whose gradient is checked at that stage.
const MAX_SAMPLED_NODE_COUNT: usize = 256;

/// Checks the gradient of `function` at `inputs`, and for every parameter that it uses. [`Gradcheck`] tells how.
///
/// ```
/// # use lockgrad_graph::{Pointwise, gradcheck};
/// let wrong = Pointwise::new("cube", |[x]| x * x * x, |[x], _| [2.0 * x * x]);
/// let weights = ndarray::array![[1.0, 2.0], [3.0, 4.0]];
/// gradcheck([&weights, &[0.5, -1.0]], |_, [w, x]| w.matmul(x).tanh())?;
/// let error = gradcheck([&weights, &[0.5, -1.0]], |_, [w, x]| wrong.apply([w.matmul(x)]).tanh()).unwrap_err();
/// assert_eq!(error.op(), "cube");
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[track_caller]
pub fn gradcheck<const N: usize>(
    inputs: [&dyn AnyArray; N],
    function: impl for<'g> Fn(&'g Graph, [Var<'g>; N]) -> Var<'g>,
) -> Result<Checked> {
    Gradcheck::default().run(inputs, function)
}

/// Checks the gradient of `loss` for every parameter that it uses. The parameters are not changed.
#[track_caller]
pub fn gradcheck_model(loss: impl for<'g> Fn(&'g Graph) -> Var<'g>) -> Result<Checked> {
    gradcheck([], |g, []| loss(g))
}

/// An array, a `Vec` or an `ndarray` of either precision and any rank.
pub trait AnyArray {
    /// A copy in `f64`.
    #[doc(hidden)]
    fn widened(&self) -> ArrayD<f64>;
}

impl<T: Real, S: Data<Elem = T>, D: Dimension> AnyArray for ArrayBase<S, D> {
    fn widened(&self) -> ArrayD<f64> {
        self.mapv(T::wide).into_dyn()
    }
}

impl<T: Real, const N: usize> AnyArray for [T; N] {
    fn widened(&self) -> ArrayD<f64> {
        ndarray::aview1(self).widened()
    }
}

impl<T: Real> AnyArray for Vec<T> {
    fn widened(&self) -> ArrayD<f64> {
        ndarray::aview1(self).widened()
    }
}

/// A gradient check, with its settings.
///
/// The function runs in `f64` and in training mode, with fixed dropout masks and with detached values held constant.
/// Its result may have any shape. The tests of [`Check`](crate::Check) run on custom nodes in isolation, and then on
/// the whole function.
///
/// A failure is a [`Fault::Mismatch`], whose error has the name and the line of the node that is wrong.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gradcheck {
    /// Determines the weights of the outputs, the step sizes, and the directions in which large inputs are perturbed.
    pub seed: u64,
    /// Whether to check the derivative of the gradient too.
    pub second_order: bool,
}

impl Gradcheck {
    /// Checks `function` at `inputs`, and for every parameter that it uses.
    #[track_caller]
    pub fn run<const N: usize>(
        self,
        inputs: [&dyn AnyArray; N],
        function: impl for<'g> Fn(&'g Graph, [Var<'g>; N]) -> Var<'g>,
    ) -> Result<Checked> {
        let inputs =
            (0..).zip(inputs).map(|(index, input)| (format!("input {index}"), input.widened())).collect();
        self.run_erased(inputs, &|g, inputs| function(g, std::array::from_fn(|index| inputs[index])))
    }

    /// Not generic, so that the check is compiled here and not in the user's crate.
    #[track_caller]
    fn run_erased(self, inputs: Vec<(String, ArrayD<f64>)>, function: &Function) -> Result<Checked> {
        let site = Location::caller();
        let make_error = |fault| Error::at(site, "gradcheck", fault, Vec::new());
        let mut harness = Harness::new(function, inputs, self.seed, site)?;
        if harness.evaluate()?.value.iter().any(|element| element.is_nan()) {
            harness.check_finite()?;
        }
        if harness.point().is_empty() {
            return Err(make_error(Fault::NothingToCheck));
        }
        let mut coverage = Coverage::default();
        coverage.checked.tensors = harness.tensors.len();
        coverage.checked.elements = harness.point().len();
        coverage.checked.custom_nodes = self.check_custom_nodes(&harness.graph)?;

        let Some(mismatch) = harness.check_passes(self.second_order, &mut coverage)? else {
            if coverage.needs_node_checks {
                harness.evaluate()?;
                self.check_node_gradients(&CandidateNode::list(&harness.graph))?;
            }
            return Ok(coverage.checked);
        };
        // The defect is in a node that was not sampled, in a built-in op, or in no single node.
        harness.evaluate()?;
        CandidateNode::list(&harness.graph).iter().try_for_each(|node| node.check_all(self))?;
        if !mismatch.got.is_finite() {
            harness.check_finite()?;
        }
        Err(make_error(Fault::Mismatch(Box::new(Mismatch { is_blamed: false, ..mismatch }))))
    }

    /// Checks the custom nodes of the last backward pass of `graph` in isolation. Returns how many it checked.
    fn check_custom_nodes(self, graph: &Graph) -> Result<usize> {
        let (first, later): (Vec<_>, Vec<_>) = CandidateNode::list(graph)
            .into_iter()
            .filter(CandidateNode::is_custom)
            .partition(|node| node.occurrence < FULLY_CHECKED_NODE_COUNT);
        first.iter().try_for_each(|node| node.check_all(self))?;
        let stride = later.len().div_ceil(MAX_SAMPLED_NODE_COUNT).max(1);
        let sampled: Vec<_> = later.into_iter().step_by(stride).collect();
        self.check_node_gradients(&sampled)?;
        Ok(first.len() + sampled.len())
    }

    /// Checks the gradient of each of `nodes`, which share one budget.
    fn check_node_gradients(self, nodes: &[CandidateNode]) -> Result<()> {
        nodes.iter().try_for_each(|node| node.check_gradient(self.seed, BUDGET / nodes.len()))
    }
}
