//! A weight's gradient as two thin matrices, `dyᵀ·x`, which have a row for each use of the weight.
//!
//! In a small batch they are far smaller than their product. An update multiplies them a few rows at a time, so the
//! gradient never leaves the cache, and threads join theirs instead of adding them.

use std::ops::Range;

use lockgrad_kernels::product::{Axis, Matrix, Packed, Product, Workspace, odd_pitch};
use lockgrad_kernels::{
    Buffer, Isa, OutOfMemory, Precision, Real, Rows, Sink, Source, Write, lane, with_real,
};

use crate::ir::CACHE_LINE_ELEMENTS;

/// One of the two matrices.
struct Factor {
    values: Buffer,
    width: usize,
}

impl Factor {
    fn row_stride(&self) -> usize {
        odd_pitch(self.width, CACHE_LINE_ELEMENTS)
    }

    fn matrix<T: Real>(&self, rows: usize, columns: Range<usize>) -> Matrix<'_, Source<'_, T>> {
        let (data, start) = (self.values.as_slice().into(), columns.start);
        Matrix {
            data,
            start,
            rows: Axis::strided((rows, self.row_stride())),
            columns: Axis::strided((columns.len(), 1)),
        }
    }

    fn elements<T: Real>(&self, rows: usize) -> Source<'_, T> {
        self.values.as_slice()[..rows * self.row_stride()].into()
    }
}

pub(crate) struct LowRankGradient {
    /// The gradients of the outputs, and the inputs.
    sides: [Factor; 2],
    rows: usize,
    isa: Isa,
}

/// Memory that multiplying reuses. It keeps a copy of the factors that it was last used on.
#[derive(Default)]
pub(crate) struct Multiplier {
    inputs: Packed,
    scaled: Buffer,
    workspace: Workspace,
}

impl LowRankGradient {
    /// Returns empty factors for a weight of this `shape`.
    pub fn new(shape: [usize; 2], precision: Precision) -> Self {
        let sides = shape.map(|width| Factor { values: Buffer::new(precision), width });
        LowRankGradient { sides, rows: 0, isa: Isa::default() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    /// Whether several threads should multiply them. Otherwise the weight should stay in the cache of one.
    pub fn are_worth_sharing(&self) -> bool {
        const MIN_PRODUCTS: usize = 1 << 23;
        // Streaming a weight takes as long as this many rows.
        const MIN_ROWS: usize = 16;
        self.rows.max(MIN_ROWS).saturating_mul(self.sides[0].width * self.sides[1].width) >= MIN_PRODUCTS
    }

    pub fn count_bytes(&self) -> usize {
        let element_size = with_real!(self.sides[0].values.precision(), T => size_of::<T>());
        self.sides.iter().map(|side| self.rows * side.row_stride() * element_size).sum()
    }

    pub fn clear(&mut self) {
        self.rows = 0;
    }

    /// Adds a row to each side for each of `rows`, unless they would then be over half as large as their product.
    pub fn push<T: Real>(&mut self, isa: Isa, rows: [Rows<T>; 2]) -> bool {
        let (total, [outputs, inputs]) =
            (self.rows + rows[0].starts.len(), self.sides.each_ref().map(|side| side.width));
        if total.saturating_mul(2 * (outputs + inputs)) >= outputs * inputs
            || self.try_reserve(total).is_err()
        {
            return false;
        }
        for (side, rows) in self.sides.iter_mut().zip(rows) {
            let row_stride = side.row_stride();
            let target = side.values.as_sink().range(self.rows * row_stride, rows.starts.len() * row_stride);
            lane::gather_rows(isa, rows, side.width, target, row_stride);
        }
        (self.rows, self.isa) = (total, isa);
        true
    }

    /// Adds the rows of `other`, in any precision.
    pub fn join(&mut self, other: &LowRankGradient) -> Result<(), OutOfMemory> {
        self.try_reserve(self.rows + other.rows)?;
        for (side, from) in self.sides.iter_mut().zip(&other.sides) {
            let row_stride = side.row_stride();
            with_real!(from.values.precision(), T => {
                side.values.write(self.rows * row_stride, &from.values.as_slice::<T>()[..other.rows * row_stride]);
            });
        }
        (self.rows, self.isa) = (self.rows + other.rows, other.isa);
        Ok(())
    }

    fn try_reserve(&mut self, rows: usize) -> Result<(), OutOfMemory> {
        self.sides.iter_mut().try_for_each(|side| side.values.grow(rows * side.row_stride()))
    }

    /// Returns the product of the two sides' norms, which no element of their product exceeds.
    pub fn multiply_norms<T: Real>(&self) -> f64 {
        let compute_norm =
            |side: &Factor| lane::SquaredNorm::new::<T>(self.isa, side.elements(self.rows)).to_root(1.0);
        self.sides.iter().map(compute_norm).product()
    }

    /// Writes all of the product to `target`.
    pub fn multiply<T: Real>(&self, target: Sink<T>) {
        self.multiply_rows(0..self.sides[0].width, target, &mut Multiplier::default());
    }

    /// Writes some `rows` of the product to `target`.
    pub fn multiply_rows<T: Real>(&self, rows: Range<usize>, target: Sink<T>, multiplier: &mut Multiplier) {
        let Multiplier { inputs, workspace, .. } = multiplier;
        self.product(self.sides[0].matrix(self.rows, rows), target, Write::Overwrite).run(
            self.isa,
            Some(inputs),
            workspace,
        );
    }

    /// Adds `scale` times some `rows` of the product to `target`.
    pub fn add_scaled<T: Real>(
        &self,
        rows: Range<usize>,
        scale: T,
        target: Sink<T>,
        multiplier: &mut Multiplier,
    ) {
        let (Multiplier { inputs, scaled, workspace }, outputs) = (multiplier, &self.sides[0]);
        let len = self.rows * outputs.row_stride();
        let scaled = scaled.scratch(len).range(0, len);
        lane::affine(self.isa, outputs.elements(self.rows), scale, T::default(), scaled, Write::Overwrite);
        let outputs = Matrix { data: scaled.source(), ..outputs.matrix::<T>(self.rows, rows) };
        self.product(outputs, target, Write::Add).run(self.isa, Some(inputs), workspace);
    }

    fn product<'a, T: Real>(
        &'a self,
        outputs: Matrix<'a, Source<'a, T>>,
        target: Sink<'a, T>,
        write: Write,
    ) -> Product<'a, T> {
        let (inputs, width) = (&self.sides[1], self.sides[1].width);
        let target = Matrix::row_major(target, 0, (outputs.columns.len(), width));
        Product::new(outputs.t(), inputs.matrix(self.rows, 0..width), target, write)
    }
}

impl Multiplier {
    /// Prepares it for other factors.
    pub fn restart(&mut self) {
        self.inputs.retire();
        self.inputs.expect(usize::MAX);
    }
}
