//! Handles to recorded values, and reading them.

use std::panic::Location;

use lockgrad_kernels::{Real, Room, Shape, room};
use ndarray::{ArrayD, ArrayViewD};

use crate::engine::Engine;
use crate::ir::{NodeClass, TensorType};
use crate::record::NodeId;
use crate::{Error, Fault, Graph, Result};

/// A handle to a tensor on a [`Graph`]. It is `Copy`, and its ops only record.
///
/// `+`, `-`, `*` and `/` broadcast as in NumPy, and take a number on either side.
#[derive(Clone, Copy)]
pub struct Var<'g> {
    pub(crate) graph: &'g Graph,
    pub(crate) node: NodeId,
}

impl<'g> Var<'g> {
    /// The graph that this handle belongs to.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// The extent of each axis. It is known without computing anything, unless an op was refused.
    pub fn shape(self) -> Result<&'g [usize]> {
        self.graph.engine.borrow().check_error()?;
        Ok(self.inspect(|tensor| self.graph.shape_arena.alloc_extend(tensor.shape().iter().copied())))
    }

    /// Computes the value, and what it needs that is not yet computed. Recording can go on afterwards.
    #[track_caller]
    pub fn value(self) -> Result<ArrayD<f32>> {
        self.value_as()
    }

    /// As [`value`](Self::value), in `f32` or `f64`.
    #[track_caller]
    pub fn value_as<T: Real>(self) -> Result<ArrayD<T>> {
        self.compute("value")?;
        self.to_array("value", Engine::read_value)
    }

    /// As [`value`](Self::value), but flat, in row-major order, and lent by the graph. This is the cheap way
    /// to look at scores before choosing what to record next.
    #[track_caller]
    pub fn elements(self) -> Result<&'g [f32]> {
        self.compute("elements")?;
        Ok(self.graph.value_arena.alloc(self.to_vec("elements", Engine::read_value)?))
    }

    /// As [`value`](Self::value), for a tensor of one element.
    #[track_caller]
    pub fn scalar(self) -> Result<f64> {
        self.expect_one_element("scalar")?;
        self.compute("scalar")?;
        let mut value = [0.0];
        self.graph.engine.borrow().read_value(self.node, &mut value);
        Ok(value[0])
    }

    /// Computes this loss, which must have one element, and adds its gradient to those of the variables and
    /// parameters. Calling this before reading the loss lets one schedule serve both passes.
    #[track_caller]
    pub fn backward(self) -> Result<()> {
        let shape = self.expect_one_element("backward")?;
        self.graph
            .backward_from(&[(self, ArrayViewD::from_shape(&shape[..], &[1.0]).expect("it has one element"))])
    }

    /// The gradient of a [variable](Graph::variable) or parameter, summed over the backward passes so far. It is
    /// zeros if no loss has depended on it.
    #[track_caller]
    pub fn grad(self) -> Result<ArrayD<f32>> {
        self.grad_as()
    }

    /// As [`grad`](Self::grad), in `f32` or `f64`.
    #[track_caller]
    pub fn grad_as<T: Real>(self) -> Result<ArrayD<T>> {
        self.derivative("grad", Engine::read_gradient)
    }

    #[track_caller]
    pub(crate) fn derivative<T: Real>(
        self,
        op: &'static str,
        read: fn(&Engine, NodeId, &mut [T]),
    ) -> Result<ArrayD<T>> {
        self.graph.engine.borrow_mut().run_guarded(op, Location::caller(), |_| Ok(()))?;
        let is_leaf = self.graph.engine.borrow().recorder.tape.node(self.node).class == NodeClass::Leaf;
        if !is_leaf || !self.inspect(|tensor| tensor.needs_gradient) {
            return Err(self.report(op, Fault::NoGradient));
        }
        self.to_array(op, read)
    }

    /// How many operand slots name this node and have not released it. A backward pass releases them all.
    pub fn locks(self) -> usize {
        self.graph.engine.borrow_mut().recorder.tape.count_locks(self.node)
    }

    /// Whether the loss of the last backward pass depends on this node, other than through a
    /// [`detach`](Self::detach).
    pub fn is_lossed(self) -> bool {
        self.graph.engine.borrow().recorder.tape.lossed().get(self.node as usize) == Some(&true)
    }

    #[inline]
    pub(crate) fn inspect<R>(self, look: impl FnOnce(&TensorType) -> R) -> R {
        look(self.graph.engine.borrow().recorder.get_type(self.node))
    }

    #[inline]
    pub(crate) fn extents(self) -> Shape {
        self.inspect(|tensor| tensor.layout.extents())
    }

    /// An error about this value that does not spoil the tape.
    #[track_caller]
    pub(crate) fn report(self, op: &'static str, fault: Fault) -> Error {
        self.graph.engine.borrow().make_error(op, fault, &[self.node], Location::caller())
    }

    #[track_caller]
    pub(crate) fn refuse(self, op: &'static str, fault: Fault) -> Self {
        self.graph.refuse(op, fault, &[self])
    }

    #[track_caller]
    fn compute(self, op: &'static str) -> Result<()> {
        self.graph
            .engine
            .borrow_mut()
            .run_guarded(op, Location::caller(), |engine| engine.evaluate(&[self.node]))
    }

    #[track_caller]
    pub(crate) fn expect_one_element(self, op: &'static str) -> Result<Shape> {
        self.graph.engine.borrow().check_error()?;
        match self.inspect(|tensor| tensor.layout.size()) {
            1 => Ok(self.extents()),
            size => Err(self.report(op, Fault::Shape(format!("expected one element, but there are {size}")))),
        }
    }

    #[track_caller]
    fn to_vec<T: Real>(self, op: &'static str, read: fn(&Engine, NodeId, &mut [T])) -> Result<Vec<T>> {
        let (len, mut values) = (self.inspect(|tensor| tensor.layout.size()), Vec::new());
        let copy = || {
            values.set_length(len, T::default());
            read(&self.graph.engine.borrow(), self.node, &mut values);
            Ok(values)
        };
        match room::catch(copy) {
            Ok(values) => Ok(values),
            Err(fault) => Err(self.report(op, fault)),
        }
    }

    #[track_caller]
    fn to_array<T: Real>(self, op: &'static str, read: fn(&Engine, NodeId, &mut [T])) -> Result<ArrayD<T>> {
        Ok(ArrayD::from_shape_vec(&self.extents()[..], self.to_vec(op, read)?)
            .expect("it has that many elements"))
    }
}
