//! A custom node with one vector output, whose passes are closures over `f64` slices.

use lockgrad::ndarray::{ArrayViewD, ArrayViewMutD};
use lockgrad::{Call, Custom, Fault, Float, Node, Shapes};

/// The arguments of a backward pass.
pub struct Context {
    pub inputs: Vec<Vec<f64>>,
    pub output: Vec<f64>,
    pub upstream: Vec<f64>,
    pub needs_gradient: Vec<bool>,
    /// The number of calls in the batch that this call belongs to.
    pub batch_size: usize,
}

type Forward = dyn Fn(&[Vec<f64>]) -> Vec<f64> + Send + Sync;
type Backward = dyn Fn(&Context) -> Vec<Vec<f64>> + Send + Sync;

struct ClosureNode {
    forward: Box<Forward>,
    backward: Box<Backward>,
}

/// The name of every node that [`make_node`] returns.
pub const NODE_NAME: &str = "under_test";

/// Makes a node from `forward`, which returns the output, and `backward`, which returns each input's gradient.
pub fn make_node(
    forward: impl Fn(&[Vec<f64>]) -> Vec<f64> + Send + Sync + 'static,
    backward: impl Fn(&Context) -> Vec<Vec<f64>> + Send + Sync + 'static,
) -> Custom {
    Custom::new(NODE_NAME, ClosureNode { forward: Box::new(forward), backward: Box::new(backward) })
}

/// Collects `compute(index)` for each index below `len`.
pub fn map_indices(len: usize, compute: impl Fn(usize) -> f64) -> Vec<f64> {
    (0..len).map(compute).collect()
}

fn read_array<T: Float>(array: &ArrayViewD<T>) -> Vec<f64> {
    array.iter().map(|element| element.wide()).collect()
}

fn write_array<T: Float>(array: &mut ArrayViewMutD<T>, values: &[f64]) {
    array.iter_mut().zip(values).for_each(|(element, &value)| *element = T::of(value));
}

impl ClosureNode {
    fn run_backward<T: Float>(&self, call: &Call<T>, batch_size: usize) -> Vec<Vec<f64>> {
        (self.backward)(&Context {
            inputs: call.inputs.iter().map(read_array).collect(),
            output: read_array(&call.outputs[0]),
            upstream: read_array(&call.gradients[0]),
            needs_gradient: call.wanted.to_vec(),
            batch_size,
        })
    }
}

impl Node for ClosureNode {
    fn shapes(&self, inputs: &[&[usize]]) -> Result<Shapes, Fault> {
        let ones: Vec<_> = inputs.iter().map(|shape| vec![1.0; shape.iter().product()]).collect();
        Ok(Shapes::of([&[(self.forward)(&ones).len()]]))
    }

    fn forward<T: Float>(&self, inputs: &[ArrayViewD<T>], outputs: &mut [ArrayViewMutD<T>]) {
        write_array(&mut outputs[0], &(self.forward)(&Vec::from_iter(inputs.iter().map(read_array))));
    }

    fn backward<T: Float>(&self, call: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
        for (gradient, values) in gradients.iter_mut().zip(self.run_backward(call, 1)) {
            write_array(gradient, &values);
        }
    }

    fn backward_batch<T: Float>(&self, batch: &Call<T>, gradients: &mut [ArrayViewMutD<T>]) {
        let batch_size = batch.inputs[0].shape()[0];
        for index in 0..batch_size {
            for (gradient, values) in
                gradients.iter_mut().zip(self.run_backward(&batch.at(index), batch_size))
            {
                write_array(&mut gradient.index_axis_mut(lockgrad::ndarray::Axis(0), index), &values);
            }
        }
    }
}
