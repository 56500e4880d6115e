//! Kernels that copy rows or elements by their indices, and their adjoints.

use lockgrad_kernels::{Layout, Real, Room, Rows, RowsMut, Sink, Source, Transfer, Write};

use crate::backend::cpu::kernel::get_lists;
use crate::backend::cpu::{Backward, Forward, Kernel, KernelContext};

pub(super) struct GatherRowsKernel {
    /// The offsets of the rows in one node's result.
    rows: Layout,
    width: usize,
    copy: Transfer,
    table_size: usize,
    has_sparse_gradient: bool,
}

impl GatherRowsKernel {
    pub fn new(row_count: usize, table_shape: &[usize], has_sparse_gradient: bool) -> Self {
        let width = table_shape[1..].iter().product();
        let (rows, table_size) = (Layout::from_iter([(row_count, width)]), table_shape[0] * width);
        GatherRowsKernel { rows, width, copy: Transfer::copy(width), table_size, has_sparse_gradient }
    }

    fn gather_rows<T: Real>(
        &self,
        table: Rows<T>,
        indices: &[usize],
        rows: RowsMut<T>,
        context: &mut KernelContext,
    ) {
        let [source_list, target_list] = get_lists(&mut context.lists);
        let source = Rows { starts: self.list_offsets(table.starts, indices, source_list), ..table };
        self.copy.run(context.isa, source, rows.split(&self.rows, target_list));
    }

    fn scatter_rows<T: Real>(
        &self,
        rows: Rows<T>,
        indices: &[usize],
        table: RowsMut<T>,
        context: &mut KernelContext,
    ) {
        let ([source_list, target_list], table) =
            (get_lists(&mut context.lists), table.for_adding(self.table_size));
        let target = RowsMut { starts: self.list_offsets(table.starts, indices, target_list), ..table };
        self.copy.run(context.isa, rows.split(&self.rows, source_list), target);
    }

    /// Returns the offset of the row at each of `indices`, given that of each node's table.
    fn list_offsets<'a>(&self, tables: &[usize], indices: &[usize], list: &'a mut Vec<usize>) -> &'a [usize] {
        list.clear();
        list.make_room(indices.len());
        for (table, indices) in tables.iter().zip(indices.chunks(self.rows.size().max(1))) {
            list.extend(indices.iter().map(|index| table + index * self.width));
        }
        list
    }
}

impl Kernel for GatherRowsKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        self.gather_rows(batch.operand(0), batch.immediates(), batch.output(), context);
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        if let Some(table) = batch.target(0) {
            let indices = if self.has_sparse_gradient { batch.pass.row_indices } else { batch.immediates() };
            self.scatter_rows(batch.gradient(), indices, table, context);
        }
    }
}

pub(super) struct ScatterRowsKernel(GatherRowsKernel);

impl ScatterRowsKernel {
    pub fn new(row_count: usize, table_shape: &[usize]) -> Self {
        ScatterRowsKernel(GatherRowsKernel::new(row_count, table_shape, false))
    }
}

impl Kernel for ScatterRowsKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        self.0.scatter_rows(batch.operand(0), batch.immediates(), batch.output(), context);
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        if let Some(rows) = batch.target(0) {
            self.0.gather_rows(batch.gradient(), batch.immediates(), rows, context);
        }
    }
}

/// Each node has `run_count` runs of `len` elements, with `index_count` indices into each.
pub(super) struct GatherKernel {
    run_count: usize,
    len: usize,
    index_count: usize,
    /// Whether the forward pass gathers. Otherwise it scatters.
    is_gather: bool,
}

impl GatherKernel {
    pub fn new(indexed: &Layout, indices: &Layout, is_gather: bool) -> Self {
        let ((runs, (len, _)), (_, (index_count, _))) = (indexed.split_last(), indices.split_last());
        GatherKernel { run_count: runs.size(), len, index_count, is_gather }
    }

    fn copy_elements<T: Real>(
        &self,
        is_gather: bool,
        sources: Rows<T>,
        indices: Rows<T>,
        targets: RowsMut<T>,
    ) {
        let GatherKernel { run_count, len, index_count, .. } = *self;
        let targets = if is_gather { targets } else { targets.for_adding(run_count * len) };
        let (source_len, target_len) = if is_gather { (len, index_count) } else { (index_count, len) };
        for node in 0..indices.starts.len() {
            for run in 0..run_count {
                let (source, target) =
                    (sources.part(node, run, source_len), targets.part(node, run, target_len));
                let indices = indices.part(node, run, index_count);
                if is_gather {
                    (0..index_count)
                        .for_each(|at| target.put(at, source.get(to_index(indices.get(at))), targets.write));
                } else {
                    scatter_elements([source, indices], index_count, target);
                }
            }
        }
    }
}

/// A load may wait for the addresses of earlier stores, so those are computed a block ahead.
#[inline(always)]
fn scatter_elements<T: Real>([source, indices]: [Source<T>; 2], count: usize, target: Sink<T>) {
    const BLOCK_LEN: usize = 32;
    let mut block = [0; BLOCK_LEN];
    for first in (0..count).step_by(BLOCK_LEN) {
        let len = BLOCK_LEN.min(count - first);
        let (indices, source) = (indices.range(first, len), source.range(first, len));
        (0..len).for_each(|at| block[at] = to_index(indices.get(at)));
        (0..len).for_each(|at| target.put(block[at], source.get(at), Write::Add));
    }
}

/// Adding 2⁵² leaves an integer in the low bits, which is faster than the saturating conversion of `as`.
#[inline(always)]
fn to_index<T: Real>(index: T) -> usize {
    (index.wide() + (1u64 << 52) as f64).to_bits() as u32 as usize
}

impl Kernel for GatherKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, _: &mut KernelContext) {
        self.copy_elements(self.is_gather, batch.operand(0), batch.operand(1), batch.output());
    }

    fn backward<T: Real>(&self, batch: &Backward<T>, _: &mut KernelContext) {
        if let Some(target) = batch.target(0) {
            self.copy_elements(!self.is_gather, batch.gradient(), batch.operand(1), target);
        }
    }
}
