//! Running a [`Node`](super::Node) on a batch. Its arrays are copied to a stage, where it can borrow them safely.

use std::ops::Range;

use lockgrad_kernels::{Isa, Real, Rows, RowsMut, Transfer, Write};

use super::erased::CallShapes;
use super::op::{CustomOp, SECOND_DERIVATIVE, size};
use crate::Fault;
use crate::backend::cpu::{Backward, Forward, Kernel, KernelContext};
use crate::engine::HostHandle;
use crate::ir::BackwardMode;

/// A batch is passed to its node in parts of about this many elements, since each call has a copy of a shared input.
const MAX_STAGED_ELEMENTS: usize = 1 << 18;

pub(super) struct CustomKernel {
    pub op: CustomOp,
    pub call_shapes: CallShapes,
    /// For each input, to the stage and back.
    pub moves: Vec<[Transfer; 2]>,
    /// The elements that one call has on the stage.
    pub size: usize,
    pub host: HostHandle,
}

impl CustomKernel {
    /// Stages each part of a batch, runs the pass, and passes what it wrote to `collect`, array by array.
    ///
    /// `reads` has the rows of each array that the pass reads, and where in a row that array starts.
    fn run<T: Real>(
        &self,
        (mode, needs_gradient): (Option<BackwardMode>, &[bool]),
        reads: &[(Rows<T>, usize)],
        context: &mut KernelContext,
        collect: impl Fn(usize, Rows<T>, Range<usize>, Isa),
    ) {
        let (nodes, max_call_count) =
            (reads[0].0.starts.len(), (MAX_STAGED_ELEMENTS / self.size.max(1)).max(1));
        let writes = mode.map_or(self.call_shapes.written(), |_| self.moves.len());
        for calls in (0..nodes).step_by(max_call_count).map(|first| first..nodes.min(first + max_call_count))
        {
            let mut end = 0;
            let allocate_array = |shape: &Vec<usize>| {
                end += calls.len() * size(shape);
                (
                    size(shape),
                    (0..calls.len()).map(|call| end - (calls.len() - call) * size(shape)).collect::<Vec<_>>(),
                )
            };
            let arrays: Vec<_> =
                self.call_shapes.stage().take(reads.len() + writes).map(allocate_array).collect();
            let stage = context.temporary.scratch(calls.len() * self.size);
            for (index, (len, starts)) in arrays.iter().enumerate() {
                let to = RowsMut { data: stage, starts, write: Write::Overwrite };
                match (reads.get(index), self.moves.get(index)) {
                    (Some(&(rows, _)), Some([inward, _])) => {
                        inward.run(context.isa, rows.some(calls.clone()), to)
                    }
                    (Some(&(rows, start)), None) => {
                        Transfer::copy(*len).run(context.isa, rows.some(calls.clone()).skip(start), to)
                    }
                    (None, _) => drop(to.for_adding(*len)),
                }
            }
            // The stage of a backward pass is the same whether that is a pass or a node.
            let (mode, call_shapes) = self
                .op
                .backward_of
                .as_ref()
                .map_or((mode, &self.call_shapes), |call| (Some(BackwardMode::Gradient), call));
            if let Err(fault) =
                self.op.custom.node.run(mode, (context, &self.host), call_shapes, calls.len(), needs_gradient)
            {
                return context.fault = Some(fault);
            }
            for (index, (_, starts)) in arrays[reads.len()..].iter().enumerate() {
                collect(
                    index,
                    Rows { data: context.temporary.as_slice().into(), starts },
                    calls.clone(),
                    context.isa,
                );
            }
        }
    }

    /// Where each output and each saved array starts in a node's value, and its size.
    fn results(&self) -> impl Iterator<Item = (usize, usize)> {
        let sizes = self
            .call_shapes
            .stage()
            .skip(self.moves.len())
            .take(self.call_shapes.written())
            .map(|shape| size(shape));
        sizes.scan(0, |end, len| Some((std::mem::replace(end, *end + len), len)))
    }

    fn back<T: Real>(&self, mode: BackwardMode, batch: &Backward<T>, context: &mut KernelContext) {
        if self.op.backward_of.is_some() {
            return context.fault = Some(Fault::MissingPass(SECOND_DERIVATIVE));
        }
        let inputs = (0..batch.arity()).map(|index| (batch.operand(index), 0));
        let outputs = self.results().map(|(start, _)| (batch.output(), start));
        let gradients = self.results().take(self.op.outputs).map(|(start, _)| (batch.gradient(), start));
        let reads: Vec<_> = inputs.chain(outputs).chain(gradients).collect();
        let needs_gradient: Vec<bool> =
            (0..batch.arity()).map(|index| batch.target(index).is_some()).collect();
        self.run((Some(mode), &needs_gradient), &reads, context, |index, staged, calls, isa| {
            if let Some(target) = batch.target(index) {
                self.moves[index][1].run(isa, staged, target.some(calls));
            }
        });
    }
}

impl Kernel for CustomKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let reads: Vec<_> = (0..batch.arity()).map(|index| (batch.operand(index), 0)).collect();
        let results: Vec<_> = self.results().collect();
        self.run((None, &vec![true; self.op.outputs]), &reads, context, |index, staged, calls, isa| {
            let (start, len) = results[index];
            Transfer::copy(len).run(isa, staged, batch.output().some(calls).skip(start));
        });
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.back(BackwardMode::Gradient, batch, context);
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.back(BackwardMode::Curvature, batch, context);
    }
}
