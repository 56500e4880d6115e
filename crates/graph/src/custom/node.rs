//! The trait for a node with arithmetic of its own.

use std::iter::Sum;

use ndarray::{ArrayViewD, ArrayViewMutD, Axis, NdFloat};

use crate::{Fault, Var};

/// `f32` or `f64`. A node is written for both, so that [`gradcheck`](crate::gradcheck()) can run it in `f64`.
pub trait Float: NdFloat + Sum + Default {
    /// The nearest number of this type.
    fn of(value: f64) -> Self;

    /// The same number in double precision.
    fn wide(self) -> f64;
}

impl<T: NdFloat + Sum + crate::Real> Float for T {
    fn of(value: f64) -> Self {
        crate::Real::of(value)
    }

    fn wide(self) -> f64 {
        crate::Real::wide(self)
    }
}

/// What a [`Node`] makes of inputs of some shapes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shapes {
    /// The shape of each output.
    pub outputs: Vec<Vec<usize>>,
    /// The shapes of the arrays that each call keeps for its backward pass.
    pub saved: Vec<Vec<usize>>,
}

impl Shapes {
    /// Outputs of these shapes.
    pub fn of<const N: usize>(outputs: [&[usize]; N]) -> Self {
        Shapes { outputs: outputs.map(<[_]>::to_vec).into(), saved: Vec::new() }
    }

    /// Also keeps an array of this shape. The passes find it after the outputs.
    pub fn saving(mut self, shape: &[usize]) -> Self {
        self.saved.push(shape.to_vec());
        self
    }
}

/// What the forward pass of one call saw and made, and what comes back to it.
#[derive(Debug)]
pub struct Call<'a, T> {
    /// The inputs.
    pub inputs: Vec<ArrayViewD<'a, T>>,
    /// The outputs, and then what was saved.
    pub outputs: Vec<ArrayViewD<'a, T>>,
    /// The gradient of each output, or its curvature. It is zero for one that no loss uses.
    pub gradients: Vec<ArrayViewD<'a, T>>,
    /// For each input, whether its gradient is needed. It does no harm to write one that is not.
    pub wanted: &'a [bool],
}

/// A node with arithmetic of its own, and any number of inputs and outputs. [`Custom`](crate::Custom) records it.
///
/// The passes see one call at a time. Every array is contiguous, and those to be written are the call's own and start
/// as zeros. lockgrad adds the gradients to those of other uses, so a node is right in a batch, or with one input
/// given twice, as it stands. It must keep no state in `self`: what the backward pass needs goes in [`Shapes::saving`].
///
/// ```
/// use lockgrad_graph::{Call, Custom, Fault, Float, Node, Shapes, gradcheck};
/// use ndarray::{ArrayViewD, ArrayViewMutD};
///
/// struct Length;
///
/// impl Node for Length {
///     fn shapes(&self, _inputs: &[&[usize]]) -> Result<Shapes, Fault> {
///         Ok(Shapes::of([&[1]]))
///     }
///
///     fn forward<T: Float>(&self, inputs: &[ArrayViewD<T>], outputs: &mut [ArrayViewMutD<T>]) {
///         outputs[0][0] = inputs[0].pow2().sum().sqrt();
///     }
///
///     fn backward<T: Float>(&self, call: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
///         gradients[0].scaled_add(call.gradients[0][0] / call.outputs[0][0], &call.inputs[0]);
///     }
/// }
///
/// let length = Custom::new("length", Length);
/// gradcheck([&[3.0, 4.0]], |_, [x]| length.apply([x]))?;
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
pub trait Node: Send + Sync + 'static {
    /// Checks the inputs' shapes, and gives those of the outputs. It is asked once for each set of shapes.
    fn shapes(&self, inputs: &[&[usize]]) -> Result<Shapes, Fault>;

    /// Writes the outputs, and after them what is to be saved.
    fn forward<T: Float>(&self, inputs: &[ArrayViewD<T>], outputs: &mut [ArrayViewMutD<T>]);

    /// Writes the gradient of each input: `Σⱼ (∂yⱼ/∂xᵢ)·g(yⱼ)`.
    fn backward<T: Float>(&self, call: &Call<T>, gradients: &mut [ArrayViewMutD<T>]);

    /// Writes the curvature of each input: `Σⱼ (∂yⱼ/∂xᵢ)²·h(yⱼ)`. Without it, a curvature pass is an error.
    fn curvature<T: Float>(
        &self,
        _call: &Call<T>,
        _curvatures: &mut [ArrayViewMutD<T>],
    ) -> Result<(), Fault> {
        Err(Fault::MissingPass("curvature"))
    }

    /// [`forward`](Self::forward) for several calls: every array has a first axis that counts them.
    fn forward_batch<T: Float>(&self, inputs: &[ArrayViewD<T>], outputs: &mut [ArrayViewMutD<T>]) {
        (0..calls(outputs))
            .for_each(|index| self.forward(&of_call(inputs, index), &mut of_call_mut(outputs, index)));
    }

    /// [`backward`](Self::backward) for several calls: every array has a first axis that counts them.
    fn backward_batch<T: Float>(&self, batch: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
        (0..calls(gradients))
            .for_each(|index| self.backward(&batch.at(index), &mut of_call_mut(gradients, index)));
    }

    /// Whether the forward pass depends on its inputs alone, and the backward pass is linear in the outputs' gradients.
    ///
    /// Equal calls of a pure node run once, so the examples share a call on parameters alone, and a
    /// [recomputed](crate::Block::recomputed) block may run it again. By default each call runs exactly once.
    fn is_pure(&self) -> bool {
        false
    }

    /// The backward pass in ops, from the inputs, the outputs and their gradients. Without it the node's gradient can
    /// be recorded as a node, but to differentiate that again is an error.
    fn record_backward<'g>(
        &self,
        _inputs: &[Var<'g>],
        _outputs: &[Var<'g>],
        _gradients: &[Var<'g>],
    ) -> Option<Vec<Var<'g>>> {
        None
    }
}

impl<T> Call<'_, T> {
    /// One call of a batch.
    pub fn at(&self, index: usize) -> Call<'_, T> {
        let [inputs, outputs, gradients] =
            [&self.inputs, &self.outputs, &self.gradients].map(|arrays| of_call(arrays, index));
        Call { inputs, outputs, gradients, wanted: self.wanted }
    }
}

fn calls<T>(arrays: &[ArrayViewMutD<T>]) -> usize {
    arrays[0].len_of(Axis(0))
}

pub(super) fn of_call<'a, T>(arrays: &'a [ArrayViewD<T>], index: usize) -> Vec<ArrayViewD<'a, T>> {
    arrays.iter().map(|array| array.index_axis(Axis(0), index)).collect()
}

pub(super) fn of_call_mut<'a, T>(
    arrays: &'a mut [ArrayViewMutD<T>],
    index: usize,
) -> Vec<ArrayViewMutD<'a, T>> {
    arrays.iter_mut().map(|array| array.index_axis_mut(Axis(0), index)).collect()
}
