//! The kernel of fused attention.

use lockgrad_kernels::attention::{Attention, Desk};
use lockgrad_kernels::product::{Axis, Matrix};
use lockgrad_kernels::{Layout, Real, Rows};

use crate::backend::cpu::{Backward, Forward, Kernel, KernelContext};
use crate::ir::TensorType;

/// A tensor as a matrix for each head.
struct Heads {
    starts: Layout,
    rows: (usize, usize),
    width: usize,
}

impl Heads {
    fn of(layout: &Layout) -> Self {
        let (outer, (width, _)) = layout.split_last();
        let (starts, rows) = outer.split_last();
        Heads { starts, rows, width }
    }

    fn size(&self) -> usize {
        self.starts.size() * self.rows.0 * self.width
    }

    fn get_matrix<Data>(&self, data: Data, start: usize, head: usize) -> Matrix<'static, Data> {
        let start = start + self.starts.offset_of(head);
        Matrix { data, start, rows: Axis::strided(self.rows), columns: Axis::strided((self.width, 1)) }
    }
}

/// After its result, each node saves the probabilities of each head.
pub(super) struct AttentionKernel {
    attention: Attention,
    /// The queries, keys, values and result.
    tensors: [Heads; 4],
}

impl AttentionKernel {
    pub fn new(scale: f64, causal_offset: Option<usize>, operands: &[&TensorType], result: &Layout) -> Self {
        let tensors = [&operands[0].layout, &operands[1].layout, &operands[2].layout, result].map(Heads::of);
        AttentionKernel { attention: Attention { scale, horizon: causal_offset }, tensors }
    }

    /// Each item is a node, the index of one of its heads, and the offset and the size of that head's probabilities.
    fn iter_heads(&self, node_count: usize) -> impl Iterator<Item = (usize, usize, (usize, usize))> {
        let ([q, k, _, y], heads) = (&self.tensors, self.tensors[0].starts.size());
        let size = q.rows.0 * k.rows.0;
        (0..node_count * heads)
            .map(move |index| (index / heads, index % heads, (y.size() + index % heads * size, size)))
    }

    fn write_gradients<T: Real, const SQUARED: bool>(
        &self,
        batch: &Backward<T>,
        context: &mut KernelContext,
    ) {
        let factors = if SQUARED { batch.squared() } else { Backward { ..*batch } };
        let inputs = [factors.operand(0), factors.operand(1), factors.operand(2), batch.gradient()];
        let targets = [0, 1, 2]
            .map(|index| batch.target(index).map(|target| target.for_adding(self.tensors[index].size())));
        for (node, head, (start, size)) in self.iter_heads(batch.node_count()) {
            let input = |index: usize| {
                self.tensors[index].get_matrix(inputs[index].data, inputs[index].starts[node], head)
            };
            let target = |index: usize| {
                targets[index].map(|rows| self.tensors[index].get_matrix(rows.data, rows.starts[node], head))
            };
            let probabilities =
                [batch.output(), factors.output()].map(|rows: Rows<T>| rows.skip(start).row(node, size));
            self.attention.backward::<T, SQUARED>(
                get_scratch(context),
                [0, 1, 2, 3].map(input),
                probabilities,
                [0, 1, 2].map(target),
            );
        }
    }
}

fn get_scratch(context: &mut KernelContext) -> Desk<'_> {
    let KernelContext { isa, gemm_workspace, temporary, packed_head, .. } = context;
    Desk { isa: *isa, products: gemm_workspace, spare: temporary, packed: packed_head }
}

impl Kernel for AttentionKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let output = batch.output();
        for (node, head, (start, size)) in self.iter_heads(batch.node_count()) {
            let input = |index: usize| {
                self.tensors[index].get_matrix(
                    batch.operand(index).data,
                    batch.operand(index).starts[node],
                    head,
                )
            };
            let y = self.tensors[3].get_matrix(output.data, output.starts[node], head);
            self.attention.forward(
                get_scratch(context),
                [0, 1, 2].map(input),
                output.skip(start).row(node, size),
                y,
            );
        }
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.write_gradients::<T, false>(batch, context);
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.write_gradients::<T, true>(batch, context);
    }
}
