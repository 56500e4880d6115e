//! Kernels that are matrix products.

use std::ops::Range;

use lockgrad_kernels::product::{Axis, Matrix, Product};
use lockgrad_kernels::{Layout, Real, Write, lane};

use crate::backend::cpu::packed_weights::WeightId;
use crate::backend::cpu::{Backward, Forward, Kernel, KernelContext};
use crate::ir::TensorType;
use crate::plan::Table;

/// The rows of a batch that have the same weight are one matrix.
pub(super) struct LinearKernel {
    /// The extent and the stride of the two axes of the weight.
    outputs: (usize, usize),
    inputs: (usize, usize),
    /// `None` unless all nodes have the same weight.
    shared_weight: Option<WeightId>,
}

impl LinearKernel {
    pub fn new(weight: &TensorType) -> Self {
        let [outputs, inputs] = [0, 1].map(|axis| (weight.shape()[axis], weight.layout.strides()[axis]));
        let shared_weight = weight
            .shared
            .map(|shared| WeightId { origin: shared.origin, is_parameter: weight.is_parameter() });
        LinearKernel { outputs, inputs, shared_weight }
    }

    /// Runs a product with the weight, which stays packed if more rows are likely to follow.
    fn multiply<T: Real>(
        &self,
        product: &Product<T>,
        table: &Table,
        is_transposed: bool,
        context: &mut KernelContext,
    ) {
        let expected_rows = if context.is_inference { usize::MAX } else { table.group_row_count() };
        let packed = self.shared_weight.and_then(|weight| {
            let panels = context.packed_weights.get(weight, is_transposed, context.is_inference);
            panels.if_worth_keeping(table.row_count(), expected_rows)
        });
        product.run_on(context.isa, &mut context.crew, packed);
    }

    fn get_weight<Data>(&self, data: Data, start: usize) -> Matrix<'static, Data> {
        Matrix { data, start, rows: Axis::strided(self.outputs), columns: Axis::strided(self.inputs) }
    }

    /// Splits a batch into runs of rows with one weight. Each item is the offset of that weight, and the rows.
    fn split_by_weight<'a>(
        &self,
        offsets: &'a [usize],
    ) -> impl Iterator<Item = (usize, Range<usize>)> + use<'a> {
        let (is_shared, mut end) = (self.shared_weight.is_some(), 0);
        offsets.chunk_by(move |a, b| is_shared || a == b).map(move |run| {
            end += run.len();
            (run[0], end - run.len()..end)
        })
    }
}

impl Kernel for LinearKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let (x, weight, y) = (batch.operand(0), batch.operand(1), batch.output());
        let bias = (batch.arity() > 2).then(|| batch.operand(2));
        for (start, rows) in self.split_by_weight(weight.starts) {
            let (x, y) =
                (x.some(rows.clone()).matrix(self.inputs.0), y.some(rows.clone()).matrix(self.outputs.0));
            let product = Product::new(x, self.get_weight(weight.data, start).t(), y, Write::Overwrite);
            let product = bias.map_or(product, |bias| product.plus(bias.some(rows).matrix(self.outputs.0)));
            self.multiply(&product, &batch.table, true, context);
        }
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        let (x, weight, dy) = (batch.operand(0), batch.operand(1), batch.gradient());
        if let Some(target) = batch.target(0) {
            for (start, rows) in self.split_by_weight(weight.starts) {
                let (dy, dx) =
                    (dy.some(rows.clone()).matrix(self.outputs.0), target.some(rows).matrix(self.inputs.0));
                let product = Product::new(dy, self.get_weight(weight.data, start), dx, target.write);
                self.multiply(&product, &batch.table, false, context);
            }
        }
        if let Some(target) = batch.target(1) {
            for (start, rows) in self.split_by_weight(target.starts) {
                let (dy, x) =
                    (dy.some(rows.clone()).matrix(self.outputs.0), x.some(rows).matrix(self.inputs.0));
                let product = Product::new(dy.t(), x, self.get_weight(target.data, start), target.write);
                product.run_on(context.isa, &mut context.crew, None);
            }
        }
        if let Some(target) = batch.target(2) {
            lane::sum_rows(
                context.isa,
                dy,
                self.outputs.0,
                target,
                context.temporary.scratch(self.outputs.0),
            );
        }
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.backward(&batch.squared(), context);
    }
}

/// An operand or the result of a matrix product, as a stack of matrices.
struct MatrixStack {
    /// The offset of the matrix that belongs to each matrix of the result.
    starts: Layout,
    rows: (usize, usize),
    columns: (usize, usize),
    /// The number of elements, if any matrix is used more than once.
    broadcast_size: Option<usize>,
}

impl MatrixStack {
    /// A vector is one row if `is_left`, and otherwise one column.
    fn new(layout: &Layout, is_left: bool, outer_shape: &[usize]) -> Self {
        let (outer, last) = layout.split_last();
        let (starts, rows, columns) = match (outer.split_last(), layout.rank()) {
            ((starts, one), 1) if !is_left => (starts, last, one),
            ((starts, rows), _) => (starts, rows, last),
        };
        let starts = starts.broadcast_to(outer_shape).expect("shapes are checked while recording");
        MatrixStack { broadcast_size: starts.is_broadcast().then_some(layout.size()), starts, rows, columns }
    }

    fn get_matrix<Data>(&self, data: Data, start: usize) -> Matrix<'static, Data> {
        Matrix { data, start, rows: Axis::strided(self.rows), columns: Axis::strided(self.columns) }
    }
}

pub(super) struct MatMulKernel {
    a: MatrixStack,
    b: MatrixStack,
    c: MatrixStack,
}

impl MatMulKernel {
    pub fn new(left: &Layout, right: &Layout, result: &Layout) -> Self {
        let outer_shape = &result.shape()[..left.rank().max(right.rank()).saturating_sub(2)];
        let (a, b) = (MatrixStack::new(left, true, outer_shape), MatrixStack::new(right, false, outer_shape));
        let result = Layout::contiguous(&[outer_shape, &[a.rows.0, b.columns.0]].concat());
        MatMulKernel { a, b, c: MatrixStack::new(&result, true, outer_shape) }
    }

    /// Each item is a node, and the offsets of the three matrices of one of its products.
    fn iter_products(&self, node_count: usize) -> impl Iterator<Item = (usize, [usize; 3])> {
        (0..node_count).flat_map(move |node| {
            let offsets = self.a.starts.offsets().zip(self.b.starts.offsets()).zip(self.c.starts.offsets());
            offsets.map(move |((i, j), k)| (node, [i, j, k]))
        })
    }
}

impl Kernel for MatMulKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let (a, b, c) = (batch.operand(0), batch.operand(1), batch.output());
        for (node, [i, j, k]) in self.iter_products(batch.node_count()) {
            let (a, b) = (
                self.a.get_matrix(a.data, a.starts[node] + i),
                self.b.get_matrix(b.data, b.starts[node] + j),
            );
            let product = Product::new(a, b, self.c.get_matrix(c.data, c.starts[node] + k), Write::Overwrite);
            product.run_on(context.isa, &mut context.crew, None);
        }
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        let (a, b, dc) = (batch.operand(0), batch.operand(1), batch.gradient());
        let [da, db] = [(0, &self.a), (1, &self.b)].map(|(operand, stack)| {
            batch
                .target(operand)
                .map(|target| stack.broadcast_size.map_or(target, |size| target.for_adding(size)))
        });
        for (node, [i, j, k]) in self.iter_products(batch.node_count()) {
            let (a, b) = (
                self.a.get_matrix(a.data, a.starts[node] + i),
                self.b.get_matrix(b.data, b.starts[node] + j),
            );
            let dc = self.c.get_matrix(dc.data, dc.starts[node] + k);
            let left = da
                .map(|da| Product::new(dc, b.t(), self.a.get_matrix(da.data, da.starts[node] + i), da.write));
            let right = db
                .map(|db| Product::new(a.t(), dc, self.b.get_matrix(db.data, db.starts[node] + j), db.write));
            left.iter()
                .chain(&right)
                .for_each(|product| product.run_on(context.isa, &mut context.crew, None));
        }
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.backward(&batch.squared(), context);
    }
}

pub(super) struct DotKernel {
    pub len: usize,
}

impl Kernel for DotKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        for node in 0..batch.node_count() {
            let [a, b] = [0, 1].map(|operand| batch.operand(operand).row(node, self.len));
            batch.output().row(node, 1).put(0, lane::dot(context.isa, a, b), Write::Overwrite);
        }
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        for operand in [0, 1] {
            let Some(target) = batch.target(operand) else { continue };
            for node in 0..batch.node_count() {
                let (other, scale) =
                    (batch.operand(1 - operand).row(node, self.len), batch.gradient().row(node, 1).get(0));
                lane::affine(
                    context.isa,
                    other,
                    scale,
                    T::default(),
                    target.row(node, self.len),
                    target.write,
                );
            }
        }
    }

    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.backward(&batch.squared(), context);
    }
}
