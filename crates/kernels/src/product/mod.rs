//! The matrix product, `C = addend + A·B`, on rows that may lie anywhere.
//!
//! A register tile of `C` is built from broadcast elements of `A` and vectors along the rows of `B`.
//! `B` is rearranged into panels when enough rows of `A` pass it to repay the copy. A weight keeps its
//! panels in a [`Packed`], so that the many small products of a recurrence share one copy.

mod dots;
mod matrix;
mod pack;
mod panel_buffer;
mod share;
mod tile;
mod turn;

use fearless_simd::prelude::*;

pub use matrix::{Axis, Matrix};
pub use pack::odd_pitch;
use panel_buffer::PanelBuffer;
pub use share::Shares;
pub(crate) use tile::has_32_registers;
use tile::{Evenly, Listed, Panel, TILE_ROWS, panel_width};

use crate::isa::{outlined, vectorized};
use crate::real::lanes;
use crate::{Buffer, Isa, Real, Sink, Source, Write};

/// The most terms of each sum that one pass adds, so that a panel stays near the core.
const DEPTH_BLOCK: usize = 256;
/// The rows of `A` that stay in L2 while the panels pass them.
const ROW_BLOCK: usize = 24 * TILE_ROWS;
/// A `B` whose rows are already vectors is packed only for its locality, which takes this many rows to repay.
const ROWS_TO_REPAY_A_COPY: usize = 48;
/// A transposing copy costs as much as the horizontal sums of [`dots`] for one row in this many of depth.
const DEPTH_PER_ROW_OF_DOTS: usize = 6;

type In<'a, T> = Matrix<'a, Source<'a, T>>;
type Out<'a, T> = Matrix<'a, Sink<'a, T>>;

/// The panels of one right-hand matrix, kept between products. [Retire](Self::retire) them when it changes.
#[derive(Debug, Default)]
pub struct Packed {
    panels: PanelBuffer,
    filled: bool,
    rows_served: usize,
    rows_expected: usize,
}

impl Packed {
    /// Forgets the matrix, and keeps the memory.
    pub fn retire(&mut self) {
        (self.filled, self.rows_served, self.rows_expected) = (false, 0, 0);
    }

    /// Has products choose whether to pack the matrix as if this many rows had passed it.
    pub fn expect(&mut self, rows: usize) {
        self.rows_expected = self.rows_expected.max(rows);
    }
}

/// Memory that products reuse.
#[derive(Debug, Default)]
pub struct Workspace {
    left: Buffer,
    right: Buffer,
    turned: Buffer,
}

/// One product, ready to [`run`](Self::run).
#[derive(Clone, Copy)]
pub struct Product<'a, T> {
    a: In<'a, T>,
    b: In<'a, T>,
    c: Out<'a, T>,
    addend: Option<In<'a, T>>,
}

impl<'a, T: Real> Product<'a, T> {
    /// `c = a·b`, or `c += a·b`. Either the rows or the columns of `c` must be contiguous.
    #[inline]
    pub fn new(a: In<'a, T>, b: In<'a, T>, c: Out<'a, T>, write: Write) -> Self {
        assert!(a.rows.len() == c.rows.len() && b.columns.len() == c.columns.len());
        assert_eq!(a.columns.len(), b.rows.len());
        Product { a, b, c, addend: (write == Write::Add).then_some(c.source()) }
    }

    /// Makes it `c = addend + a·b`, for an `addend` whose rows are contiguous.
    #[inline]
    pub fn plus(self, addend: In<'a, T>) -> Self {
        assert!(self.addend.is_none() && addend.columns.is_dense() && self.c.columns.is_dense());
        Product { addend: Some(addend), ..self }
    }

    /// Computes it. `packed` must belong to this `b` and this instruction set, or be retired.
    pub fn run(&self, isa: Isa, mut packed: Option<&mut Packed>, workspace: &mut Workspace) {
        let Product { a, b, c, addend } = *self;
        if c.rows.len() == 0 || c.columns.len() == 0 {
            return;
        }
        // Vectors run along the rows of `c`, so a lone column is better computed as a row.
        let lone_column = c.columns.len() == 1 && c.rows.len() > 1 && c.rows.is_dense();
        let can_turn = addend.is_none_or(|addend| addend.rows.is_dense())
            && !matches!((a.rows, a.columns), (Axis::Listed(_), Axis::Listed(_)));
        if !c.columns.is_dense() || (lone_column && can_turn) {
            assert!(c.rows.is_dense(), "a product's result must have contiguous rows or columns");
            let transposed = Product { a: b.t(), b: a.t(), c: c.t(), addend: addend.map(Matrix::t) };
            return transposed.run(isa, None, workspace);
        }
        let rows_served = packed.as_deref_mut().map_or(a.rows.len(), |packed| {
            packed.rows_served += a.rows.len();
            packed.rows_served.max(packed.rows_expected)
        });
        let depth = a.columns.len();
        let too_few_to_transpose =
            rows_served < ROWS_TO_REPAY_A_COPY.min(depth / DEPTH_PER_ROW_OF_DOTS) || c.columns.len() == 1;
        if depth == 0 {
            self.copy_addend();
        } else if a.columns.is_dense() && b.rows.is_dense() && too_few_to_transpose {
            vectorized!(isa, simd => dots::multiply(simd, self));
        } else if packed.is_none() && self.is_better_turned() {
            self.run_turned(isa, workspace);
        } else {
            vectorized!(isa, simd => self.run_blocks(simd, rows_served, packed, workspace));
        }
    }

    fn copy_addend(&self) {
        for row in 0..self.c.rows.len() {
            for column in 0..self.c.columns.len() {
                self.put(row, column, T::default());
            }
        }
    }

    /// Finishes one element of `c`, given that of `a·b`.
    #[inline(always)]
    fn put(&self, row: usize, column: usize, sum: T) {
        let total = self.addend.map_or(sum, |addend| addend.data.get(addend.offset(row, column)) + sum);
        self.c.data.put(self.c.offset(row, column), total, Write::Overwrite);
    }

    /// The terms from `first` to `first + len` of each sum, added to those before them.
    #[inline(always)]
    fn depth_block(&self, first: usize, len: usize) -> Self {
        let addend = if first == 0 { self.addend } else { Some(self.c.source()) };
        Product { a: self.a.column_block(first, len), b: self.b.row_block(first, len), c: self.c, addend }
    }

    #[inline(always)]
    fn run_blocks<S: Simd>(
        &self,
        simd: S,
        rows_served: usize,
        packed: Option<&mut Packed>,
        workspace: &mut Workspace,
    ) {
        let (depth, columns) = (self.b.rows.len(), self.b.columns.len());
        let padded = columns.next_multiple_of(lanes::<S, T>());
        let block = if depth <= DEPTH_BLOCK { depth } else { depth.div_ceil(depth.div_ceil(DEPTH_BLOCK)) };
        let whole_vectors = self.b.columns.is_dense() && padded == columns;
        let in_place = match self.b.rows {
            // Rows as close as a panel's are one already.
            Axis::Strided { step, .. }
                if whole_vectors && (rows_served < ROWS_TO_REPAY_A_COPY || step <= panel_width::<S, T>()) =>
            {
                Some(step)
            }
            _ => None,
        };
        // Kept panels hold every depth block; a product by itself needs one at a time.
        let (panels, filled, kept) = match packed {
            _ if in_place.is_some() => (Sink::default(), true, false),
            Some(packed) => (
                packed.panels.get_elements(depth * padded),
                std::mem::replace(&mut packed.filled, true),
                true,
            ),
            None => (workspace.right.scratch(block * padded), false, false),
        };

        let mut first = 0;
        while first < depth {
            let len = block.min(depth - first);
            let part = self.depth_block(first, len);
            let base = if kept { first * padded } else { 0 };
            if !filled {
                outlined!(simd, pack::panels(simd, part.b, panels.range(base, len * padded)));
            }
            let done = match (in_place, part.a.columns) {
                (Some(step), Axis::Strided { len, step: along }) => {
                    let whole = Panel { data: part.b.data, start: part.b.start, step, next: part.b.start };
                    tile::multiply_widely(simd, &part, Evenly { len, step: along }, whole)
                }
                _ => 0,
            };
            part.run_panels(
                simd,
                done,
                &mut workspace.left,
                #[inline(always)]
                |column| match in_place {
                    Some(step) => {
                        Panel { data: part.b.data, start: part.b.start + column, step, next: part.b.start }
                    }
                    None => Panel {
                        data: panels.source(),
                        start: base + column * len,
                        next: base + padded.min(column + panel_width::<S, T>()) * len,
                        step: panel_width::<S, T>().min(padded - column),
                    },
                },
            );
            first += len;
        }
    }

    #[inline(always)]
    fn run_panels<'p, S: Simd>(
        &self,
        simd: S,
        first: usize,
        left: &mut Buffer,
        panel_at: impl Fn(usize) -> Panel<'p, T>,
    ) {
        let (rows, columns) = (self.c.rows.len(), self.c.columns.len());
        for row in (0..rows).step_by(ROW_BLOCK) {
            let height = ROW_BLOCK.min(rows - row);
            let mut a = self.a.row_block(row, height);
            // A copy would take longer than the product with a narrow `B`.
            if matches!(a.columns, Axis::Listed(_))
                && a.rows.is_dense()
                && 2 * columns > panel_width::<S, T>()
            {
                a = outlined!(simd, pack::gathered(simd, a.t(), left)).t();
            }
            let addend = self.addend.map(|addend| addend.row_block(row, height));
            let block = Product { a, b: self.b, c: self.c.row_block(row, height), addend };
            for column in (first..columns).step_by(panel_width::<S, T>()) {
                match a.columns {
                    Axis::Strided { len, step } => {
                        tile::multiply(simd, &block, Evenly { len, step }, panel_at(column), column)
                    }
                    Axis::Listed(offsets) => {
                        tile::multiply(simd, &block, Listed::new(offsets), panel_at(column), column)
                    }
                }
            }
        }
    }
}
