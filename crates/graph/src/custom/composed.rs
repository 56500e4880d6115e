//! Compositions of ops whose gradient is not the one that would follow from them.

use std::sync::Arc;

use lockgrad_kernels::{Real, Source, with_real};

use super::erased::{AnyNode, CallShapes};
use super::op::size;
use super::{Custom, Shapes};
use crate::backend::cpu::KernelContext;
use crate::engine::HostHandle;
use crate::error::require;
use crate::ir::BackwardMode;
use crate::{Error, Fault, Graph, Mode, Result, Var};

type Value<const I: usize, const O: usize> = dyn for<'g> Fn([Var<'g>; I]) -> [Var<'g>; O] + Send + Sync;
type Gradient<const I: usize, const O: usize> =
    dyn for<'g> Fn([Var<'g>; I], [Var<'g>; O], [Var<'g>; O]) -> [Var<'g>; I] + Send + Sync;

/// A function from `I` tensors to `O` whose value and gradient are both written in ops.
///
/// Use it where the gradient is no derivative of anything, as when it is clipped; otherwise
/// [`with_gradient_of`](Var::with_gradient_of) is faster. The functions must take every parameter as an input, and run
/// without dropout. It has every order of derivative, but no curvature. [`Var::jvp`] takes the linear part of the
/// gradient function, at an upstream gradient of 0.
///
/// ```
/// # use lockgrad_graph::{CustomGradient, Graph};
/// let gentle = CustomGradient::new("gentle", |[x]| [x], |_inputs, _outputs, [gradient]| [gradient.tanh()]);
/// let g = Graph::new();
/// let x = g.variable(&[1.0]);
/// (gentle.call([x])[0] * 100.0).backward()?;
/// assert_eq!(x.grad()?[0], 1.0);
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CustomGradient<const I: usize, const O: usize>(Custom);

impl<const I: usize, const O: usize> CustomGradient<I, O> {
    /// `gradient` takes the inputs, the outputs and the outputs' gradients, and gives the inputs' gradients.
    pub fn new(
        name: &'static str,
        value: impl for<'g> Fn([Var<'g>; I]) -> [Var<'g>; O] + Send + Sync + 'static,
        gradient: impl for<'g> Fn([Var<'g>; I], [Var<'g>; O], [Var<'g>; O]) -> [Var<'g>; I]
        + Send
        + Sync
        + 'static,
    ) -> Self {
        let node = Composed { value: Box::new(value), gradient: Box::new(gradient) };
        CustomGradient(Custom::from_erased(name, Arc::new(node)))
    }

    /// Records one call.
    #[track_caller]
    pub fn call<'g>(&self, inputs: [Var<'g>; I]) -> [Var<'g>; O] {
        self.0.call(inputs)
    }
}

/// Each pass records the calls of its batch on a nested graph, where they batch again.
struct Composed<const I: usize, const O: usize> {
    value: Box<Value<I, O>>,
    gradient: Box<Gradient<I, O>>,
}

impl<const I: usize, const O: usize> Composed<I, O> {
    /// Runs the forward or the backward pass of `call_count` calls, whose arrays lie in `stage`.
    fn evaluate<T: Real>(
        &self,
        g: &Graph,
        is_backward: bool,
        mut stage: &mut [T],
        (call_shapes, call_count): (&CallShapes, usize),
    ) -> Result<()> {
        let mut calls = vec![Vec::new(); call_count];
        for shape in call_shapes.stage().take(if is_backward { I + 2 * O } else { I }) {
            for arguments in &mut calls {
                let elements = stage.split_off_mut(..size(shape)).expect("the stage holds every array");
                arguments.push(g.leaf_from(Source::from(&*elements), shape, false));
            }
        }
        for call in &mut calls {
            *call = match is_backward {
                true => (self.gradient)(array(call), array(&call[I..]), array(&call[I + O..])).into(),
                false => (self.value)(array(call)).into(),
            };
        }
        g.evaluate(calls.iter().flatten().copied())?;
        for result in (0..calls[0].len()).flat_map(|index| calls.iter().map(move |results| results[index])) {
            let elements =
                stage.split_off_mut(..size(&result.extents())).expect("the stage holds every array");
            g.engine.borrow().read_value(result.node, elements);
        }
        Ok(())
    }
}

fn array<'g, const N: usize>(vars: &[Var<'g>]) -> [Var<'g>; N] {
    std::array::from_fn(|index| vars[index])
}

impl<const I: usize, const O: usize> AnyNode for Composed<I, O> {
    fn shapes(&self, shapes: &[&[usize]]) -> Result<Shapes, Fault> {
        let g = Graph::new();
        let inputs = std::array::from_fn(|index| g.scalar(0.0).broadcast_to(shapes[index]));
        let outputs = (self.value)(inputs);
        let gradients = (self.gradient)(inputs, outputs, outputs);
        g.evaluate([]).map_err(|error: Error| Fault::Argument(error.to_string()))?;
        let captures = outputs.iter().any(|output| output.inspect(|tensor| tensor.needs_gradient));
        require!(
            !captures,
            Argument,
            "it uses a parameter that is not among its inputs, and so would get no gradient"
        );
        let fits = gradients.iter().zip(shapes).all(|(gradient, &shape)| gradient.extents()[..] == *shape);
        require!(fits, Shape, "its gradients do not have the shapes of its inputs");
        Ok(Shapes {
            outputs: outputs.iter().map(|output| output.extents().to_vec()).collect(),
            saved: Vec::new(),
        })
    }

    fn is_pure(&self) -> bool {
        false
    }

    fn is_deterministic(&self) -> bool {
        true
    }

    fn run(
        &self,
        rule: Option<BackwardMode>,
        (context, host): (&mut KernelContext, &HostHandle),
        call_shapes: &CallShapes,
        calls: usize,
        _: &[bool],
    ) -> Result<(), Fault> {
        if rule.is_some_and(|rule| rule != BackwardMode::Gradient) {
            return Err(Fault::MissingPass("curvature"));
        }
        let precision = context.temporary.precision();
        let outcome = host.lock().with_nested_graph(context, (precision, Mode::Evaluate, true), |g, _, context| {
            with_real!(precision, T => self.evaluate::<T>(g, rule.is_some(), context.temporary.as_mut_slice(), (call_shapes, calls)))
        });
        outcome.map_err(|error| error.fault().clone())
    }

    fn record_backward<'g>(
        &self,
        inputs: &[Var<'g>],
        outputs: &[Var<'g>],
        gradients: &[Var<'g>],
    ) -> Option<Vec<Var<'g>>> {
        // As in the passes, there is no dropout.
        let engine = &inputs[0].graph.engine;
        let mode = std::mem::replace(&mut engine.borrow_mut().settings.mode, Mode::Evaluate);
        let results = (self.gradient)(array(inputs), array(outputs), array(gradients));
        engine.borrow_mut().settings.mode = mode;
        Some(results.into())
    }
}
