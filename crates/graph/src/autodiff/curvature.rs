//! The curvature pass: the diagonal Gauss-Newton estimate, which EBLearn calls *bbprop*.

use std::panic::Location;

use lockgrad_kernels::Real;
use ndarray::{ArrayD, ArrayView, ArrayViewD, Dimension};

use crate::engine::{DerivativeTarget, Engine, PassResult};
use crate::plan::{BackwardKind, BackwardRequest, GradientLayout, Seed};
use crate::record::{NodeId, Recorder};
use crate::{Fault, Gradients, Graph, Result, Var};

const OP: &str = "backward_curvature";

impl Graph {
    /// Runs one curvature pass from several outputs, each with its own curvature, of the output's shape.
    ///
    /// Each node gives each of its operand slots `h(xᵢ) += Σⱼ (∂yⱼ/∂xᵢ)²·h(yⱼ)`. The result is added to the
    /// curvatures of variables and parameters, and their gradients are left as they are.
    #[track_caller]
    pub fn backward_curvature_from<T: Real, D: Dimension>(
        &self,
        seeds: &[(Var<'_>, ArrayView<'_, T, D>)],
    ) -> Result<()> {
        self.run_curvature(&self.store_seeds(OP, seeds)?)
    }

    /// Not generic, so that the pass is compiled here and not in the user's crate.
    #[track_caller]
    fn run_curvature(&self, seeds: &[Seed]) -> Result<()> {
        self.engine.borrow_mut().run_guarded(OP, Location::caller(), |engine| {
            let outputs = Vec::from_iter(seeds.iter().map(|seed| seed.output));
            let request = BackwardRequest {
                kind: BackwardKind::Curvature,
                outputs: &outputs,
                seeds,
                extra_outputs: &[],
            };
            engine.run_backward_plan(&request, DerivativeTarget::Curvatures)
        })
    }

    /// The curvatures of the parameters. Like gradients, they add up until they are used or cleared.
    pub fn curvatures(&mut self) -> &mut Gradients {
        &mut self.engine.get_mut().storage.curvatures
    }
}

impl Var<'_> {
    /// Runs a curvature pass from this loss, which must have one element.
    ///
    /// Each loss node that it depends on, such as [`cross_entropy`](Self::cross_entropy), gives its input
    /// `g(loss)·∂²loss/∂xᵢ²`, and the nodes before go on as in [`Graph::backward_curvature_from`]. For one
    /// linear layer that is the Hessian's diagonal.
    ///
    /// ```
    /// # use lockgrad_graph::{Graph, Reduction};
    /// let graph = Graph::new();
    /// let w = graph.variable(&[0.5]);
    /// (w * 3.0).mse_loss(graph.constant(&[1.0]), Reduction::Sum).backward_curvature()?;
    /// assert_eq!(w.curvature()?[0], 18.0);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn backward_curvature(self) -> Result<()> {
        let shape = self.expect_one_element(OP)?;
        let one = ArrayViewD::from_shape(&shape[..], &[1.0]).expect("it has one element");
        let (seeds, mut has_losses) = (self.graph.store_seeds(OP, &[(self, one)])?, false);
        self.graph.engine.borrow_mut().run_guarded(OP, Location::caller(), |engine| {
            let (losses, loss_gradients) = engine.compute_loss_gradients(&seeds[0])?;
            has_losses = !losses.is_empty();
            // Only what a loss node depends on is visited, so no other derivative can turn a curvature of 0 into NaN.
            let kind = BackwardKind::LossCurvature(&loss_gradients);
            let request = BackwardRequest { kind, outputs: &losses, seeds: &[], extra_outputs: &[] };
            engine.run_backward_plan(&request, DerivativeTarget::Curvatures)
        })?;
        if has_losses { Ok(()) } else { Err(self.report(OP, Fault::NoLossNode)) }
    }

    /// The curvature of a [variable](Graph::variable) or parameter, summed over the curvature passes so far.
    #[track_caller]
    pub fn curvature(self) -> Result<ArrayD<f32>> {
        self.curvature_as()
    }

    /// As [`curvature`](Self::curvature), in `f32` or `f64`.
    #[track_caller]
    pub fn curvature_as<T: Real>(self) -> Result<ArrayD<T>> {
        self.derivative("curvature", Engine::read_curvature)
    }
}

impl Engine {
    /// Runs a backward pass from `seed` as far as the loss nodes, and returns those with the location of their
    /// gradients. The gradients of the variables and the parameters do not change.
    fn compute_loss_gradients(&mut self, seed: &Seed) -> PassResult<(Vec<NodeId>, GradientLayout)> {
        let (mut gradients, seeds) = (GradientLayout::default(), std::slice::from_ref(seed));
        let request = BackwardRequest {
            kind: BackwardKind::UpToLosses,
            outputs: &[seed.output],
            seeds,
            extra_outputs: &[],
        };
        self.run_backward_plan(&request, DerivativeTarget::Scratch(&mut gradients))?;
        let Recorder { tape, signatures, .. } = &self.recorder;
        let tasks =
            self.planner.get_schedule().get_all_tasks().iter().map(|&task| tape.task_graph.task(task));
        let losses = tasks.filter(|task| signatures.get(task.signature).is_loss).map(|task| task.node);
        Ok((losses.collect(), gradients))
    }
}
