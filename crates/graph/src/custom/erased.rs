//! A [`Node`] without its type: its passes, on arrays that lie end to end on a stage.

use lockgrad_kernels::with_real;
use ndarray::{ArrayViewD, ArrayViewMutD};

use super::node::{of_call, of_call_mut};
use super::{Call, Float, Node, Shapes};
use crate::backend::cpu::KernelContext;
use crate::engine::HostHandle;
use crate::ir::BackwardMode;
use crate::{Fault, Var};

/// The shapes of one call.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct CallShapes {
    pub inputs: Vec<Vec<usize>>,
    pub results: Shapes,
}

impl CallShapes {
    /// The arrays of a stage, in their order: inputs, outputs, saved ones, the outputs' gradients and the inputs'.
    pub fn stage(&self) -> impl Iterator<Item = &Vec<usize>> {
        let CallShapes { inputs, results: Shapes { outputs, saved } } = self;
        [inputs, outputs, saved, outputs, inputs].into_iter().flatten()
    }

    /// The arrays that a forward pass writes.
    pub fn written(&self) -> usize {
        self.results.outputs.len() + self.results.saved.len()
    }
}

/// A [`Node`] whose type is erased.
pub(super) trait AnyNode: Send + Sync {
    fn shapes(&self, inputs: &[&[usize]]) -> Result<Shapes, Fault>;

    /// As [`Node::is_pure`].
    fn is_pure(&self) -> bool;

    /// Whether the forward pass depends on its inputs alone.
    fn is_deterministic(&self) -> bool {
        self.is_pure()
    }

    /// Runs the pass of `rule`, or else the forward one, on this many `calls`, which are staged in `context.temporary`.
    fn run(
        &self,
        rule: Option<BackwardMode>,
        context: (&mut KernelContext, &HostHandle),
        call_shapes: &CallShapes,
        calls: usize,
        wanted: &[bool],
    ) -> Result<(), Fault>;

    fn record_backward<'g>(
        &self,
        inputs: &[Var<'g>],
        outputs: &[Var<'g>],
        gradients: &[Var<'g>],
    ) -> Option<Vec<Var<'g>>>;
}

impl<N: Node> AnyNode for N {
    fn shapes(&self, inputs: &[&[usize]]) -> Result<Shapes, Fault> {
        Node::shapes(self, inputs)
    }

    fn is_pure(&self) -> bool {
        Node::is_pure(self)
    }

    fn run(
        &self,
        rule: Option<BackwardMode>,
        (context, _): (&mut KernelContext, &HostHandle),
        call_shapes: &CallShapes,
        calls: usize,
        wanted: &[bool],
    ) -> Result<(), Fault> {
        let stage = &mut context.temporary;
        with_real!(stage.precision(), T => run::<T>(self, rule, stage.as_mut_slice(), (call_shapes, calls), wanted))
    }

    fn record_backward<'g>(
        &self,
        inputs: &[Var<'g>],
        outputs: &[Var<'g>],
        gradients: &[Var<'g>],
    ) -> Option<Vec<Var<'g>>> {
        Node::record_backward(self, inputs, outputs, gradients)
    }
}

fn run<T: Float>(
    node: &impl Node,
    rule: Option<BackwardMode>,
    mut stage: &mut [T],
    (call_shapes, calls): (&CallShapes, usize),
    wanted: &[bool],
) -> Result<(), Fault> {
    let mut arrays = call_shapes.stage().map(|shape| {
        let shape = [&[calls], &shape[..]].concat();
        let elements = stage.split_off_mut(..shape.iter().product()).expect("the stage has room");
        (shape, elements)
    });
    let mut read = |count| -> Vec<_> {
        arrays
            .by_ref()
            .take(count)
            .map(|(shape, elements)| ArrayViewD::from_shape(shape, &*elements).expect("it fits"))
            .collect()
    };
    let inputs = read(call_shapes.inputs.len());
    let [outputs, gradients] = [call_shapes.written(), call_shapes.results.outputs.len()]
        .map(|count| read(rule.map_or(0, |_| count)));
    let written = arrays.take(rule.map_or(call_shapes.written(), |_| inputs.len()));
    let written: &mut [_] = &mut written
        .map(|(shape, elements)| ArrayViewMutD::from_shape(shape, elements).expect("it fits"))
        .collect::<Vec<_>>();
    let batch = Call { inputs, outputs, gradients, wanted };
    match rule {
        None if calls == 1 => node.forward(&of_call(&batch.inputs, 0), &mut of_call_mut(written, 0)),
        None => node.forward_batch(&batch.inputs, written),
        Some(BackwardMode::Gradient) if calls == 1 => {
            node.backward(&batch.at(0), &mut of_call_mut(written, 0))
        }
        Some(BackwardMode::Gradient) => node.backward_batch(&batch, written),
        Some(_) => (0..calls)
            .try_for_each(|index| node.curvature(&batch.at(index), &mut of_call_mut(written, index)))?,
    }
    Ok(())
}
