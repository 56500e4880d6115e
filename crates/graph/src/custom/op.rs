//! Recording a [`Node`], and its gradient.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use lockgrad_kernels::{Layout, Transfer};

use super::erased::{AnyNode, CallShapes};
use super::kernel::CustomKernel;
use super::{Node, Shapes};
use crate::backend::cpu::AnyKernel;
use crate::engine::HostHandle;
use crate::error::require;
use crate::ir::{LoweredOp, Primitive, TensorType, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

/// A [`Node`], ready to be recorded. Build it once: only calls of one, or of its clones, batch together.
#[derive(Clone)]
pub struct Custom {
    name: &'static str,
    pub(super) node: Arc<dyn AnyNode>,
}

impl Custom {
    /// A node that goes by `name` in errors, listings and profiles.
    pub fn new(name: &'static str, node: impl Node) -> Self {
        Custom::from_erased(name, Arc::new(node))
    }

    pub(super) fn from_erased(name: &'static str, node: Arc<dyn AnyNode>) -> Self {
        Custom { name, node }
    }

    /// Records one call of a node that has one output.
    #[track_caller]
    pub fn apply<'g, const I: usize>(&self, inputs: [Var<'g>; I]) -> Var<'g> {
        self.call::<I, 1>(inputs)[0]
    }

    /// Records one call of a node that has `O` outputs.
    #[track_caller]
    pub fn call<'g, const I: usize, const O: usize>(&self, inputs: [Var<'g>; I]) -> [Var<'g>; O] {
        const { assert!(I > 0, "a node needs an input, to know its graph") };
        let outputs = self.call_list(inputs[0], &inputs[1..], O);
        std::array::from_fn(|index| outputs[index])
    }

    /// Records one call on `first` and any `others`, which must give this many `outputs`.
    #[track_caller]
    pub fn call_list<'g>(&self, first: Var<'g>, others: &[Var<'g>], outputs: usize) -> Vec<Var<'g>> {
        CustomOp { custom: self.clone(), outputs, backward_of: None }.record(&[&[first], others].concat())
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.node, &other.node)
    }
}

impl Eq for Custom {}

impl Hash for Custom {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.node).cast::<()>().hash(hasher);
    }
}

impl std::fmt::Debug for Custom {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "node {:?}", self.name)
    }
}

/// One output is the node's value. Several lie end to end in a flat one. What is saved comes after either.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct CustomOp {
    pub custom: Custom,
    pub outputs: usize,
    /// Makes it the backward pass of such a call, whose operands are all that the pass reads.
    pub backward_of: Option<CallShapes>,
}

impl CustomOp {
    fn call_shapes(&self, inputs: Vec<Vec<usize>>) -> Result<CallShapes, Fault> {
        let results = match &self.backward_of {
            Some(call) => Shapes { outputs: call.inputs.clone(), saved: Vec::new() },
            None => self.custom.node.shapes(&inputs.iter().map(Vec::as_slice).collect::<Vec<_>>())?,
        };
        let made = results.outputs.len();
        require!(
            made == self.outputs && made > 0,
            Argument,
            "it gives {made} outputs, but {} were expected",
            self.outputs
        );
        results.outputs.iter().chain(&results.saved).try_for_each(|shape| checked_layout(shape).map(drop))?;
        Ok(CallShapes { inputs, results })
    }

    fn get_call_shapes(&self, inputs: &[Var]) -> Result<CallShapes, Fault> {
        self.call_shapes(inputs.iter().map(|input| input.extents().to_vec()).collect())
    }

    #[track_caller]
    fn record<'g>(&self, inputs: &[Var<'g>]) -> Vec<Var<'g>> {
        let whole = inputs[0].graph.record(self, inputs, &[]);
        if self.outputs == 1 {
            return vec![whole];
        }
        self.get_call_shapes(inputs)
            .map_or(vec![whole; self.outputs], |call_shapes| parts(whole, &call_shapes.results.outputs))
    }
}

/// Views of the arrays of these `shapes`, which lie end to end from the start of `whole`.
fn parts<'a, 'g>(whole: Var<'g>, shapes: impl IntoIterator<Item = &'a Vec<usize>>) -> Vec<Var<'g>> {
    let (mut start, recorded) = (0, whole.graph.engine.borrow().recorder.tape.nodes.len());
    let part = |shape: &Vec<usize>| {
        start += size(shape);
        whole.part(start - size(shape), shape)
    };
    let parts = shapes.into_iter().map(part).collect();
    whole.graph.engine.borrow_mut().recorder.tape.copy_site(whole.node, recorded);
    parts
}

pub(super) fn size(shape: &[usize]) -> usize {
    shape.iter().product()
}

impl Op for CustomOp {
    fn name(&self) -> &'static str {
        self.custom.name
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let call_shapes =
            self.call_shapes(operands.iter().map(|tensor| tensor.shape().to_vec()).collect())?;
        let Shapes { outputs, saved } = &call_shapes.results;
        let total = |shapes: &[Vec<usize>]| {
            shapes.iter().fold(0, |total: usize, shape| total.saturating_add(size(shape)))
        };
        let result =
            if let [only] = &outputs[..] { checked_layout(only) } else { checked_layout(&[total(outputs)]) }?;
        let (saved, copied) =
            (checked_layout(&[total(saved)])?.size(), call_shapes.stage().map(|shape| size(shape)).sum());
        Ok(LoweredOp {
            saved,
            copied,
            is_pure: self.custom.node.is_pure(),
            ..LoweredOp::computed(result, Primitive::Host)
        })
    }

    fn build_host_kernel(&self, operands: &[&TensorType], host: &HostHandle) -> Box<dyn AnyKernel> {
        let call_shapes = self.call_shapes(operands.iter().map(|tensor| tensor.shape().to_vec()).collect());
        let call_shapes = call_shapes.expect("the node accepted these shapes when it was recorded");
        let make_transfers = |tensor: &&TensorType| {
            let dense = Layout::contiguous(tensor.shape());
            [Transfer::new(&tensor.layout, &dense, 1.0), Transfer::new(&dense, &tensor.layout, 1.0)]
        };
        let (moves, size) = (
            operands.iter().map(make_transfers).collect(),
            call_shapes.stage().map(|shape| size(shape)).sum(),
        );
        Box::new(CustomKernel { op: self.clone(), call_shapes, moves, size, host: host.clone() })
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (Ok(call_shapes), None) = (self.get_call_shapes(vjp.operands), &self.backward_of) else {
            return vjp.record_error(Fault::MissingPass(SECOND_DERIVATIVE));
        };
        let Shapes { outputs, saved } = &call_shapes.results;
        let (values, gradients) =
            (parts(vjp.output, outputs.iter().chain(saved)), parts(vjp.gradient.contiguous(), outputs));
        let results = self
            .custom
            .node
            .record_backward(vjp.operands, &values[..self.outputs], &gradients)
            .unwrap_or_else(|| {
                let op = CustomOp {
                    outputs: vjp.operands.len(),
                    backward_of: Some(call_shapes.clone()),
                    ..self.clone()
                };
                op.record(&[vjp.operands, &values, &gradients].concat())
            });
        if !results.iter().map(|result| result.extents().to_vec()).eq(call_shapes.inputs) {
            return vjp.record_error(Fault::Shape(
                "record_backward must give a gradient of each input's shape".into(),
            ));
        }
        if !results.iter().all(|result| vjp.output.graph.owns(result)) {
            return vjp.record_error(Fault::ForeignHandle);
        }
        results.into_iter().enumerate().for_each(|(index, result)| vjp.accumulate(index, || result));
    }

    fn is_deterministic(&self) -> bool {
        self.custom.node.is_deterministic()
    }

    fn is_custom(&self) -> bool {
        self.backward_of.is_none()
    }
}

pub(super) const SECOND_DERIVATIVE: &str = "second derivative";
