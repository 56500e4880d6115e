//! Which part of a parameter's gradient has been written, so that the rest need not be zeroed.

use lockgrad_kernels::{Precision, Real, Room, Sink, Write, room};

use super::LowRankGradient;

const UNLISTED: usize = 0;

/// The content of a gradient's buffer: all rows, or some rows consecutively from its start. The other rows are zero.
pub(crate) struct GradientFormat {
    /// The elements in a row, which is an index of the first axis.
    pub width: usize,
    /// The rows of the parameter.
    pub height: usize,
    pub all: bool,
    /// Unless all are written, the rows that are, and for each row its position among them, counted from 1.
    pub rows: Vec<usize>,
    positions: Vec<usize>,
    is_sparse: bool,
    /// Unless they are empty, nothing is written, and the gradient is their product.
    pub factors: LowRankGradient,
}

impl GradientFormat {
    pub fn new((rows, width): (usize, usize), precision: Precision) -> Self {
        let factors = LowRankGradient::new([rows, width], precision);
        GradientFormat {
            width,
            height: rows,
            all: false,
            rows: Vec::new(),
            positions: Vec::new(),
            is_sparse: false,
            factors,
        }
    }

    /// Whether nothing is written, so that the gradient may have factors.
    pub fn is_unwritten(&self) -> bool {
        !self.all && !self.is_sparse
    }

    /// A lookup of no rows still gives its table a gradient, of zeros, as in PyTorch.
    pub fn is_empty(&self) -> bool {
        self.is_unwritten() && self.factors.is_empty()
    }

    pub fn clear(&mut self) {
        self.factors.clear();
        (self.all, self.is_sparse) = (false, false);
        self.rows.drain(..).for_each(|row| self.positions[row] = UNLISTED);
    }

    /// Makes the gradient dense, and returns the mode for a writer. The first one may overwrite it if it `fills` it.
    #[inline(always)]
    pub fn begin_dense_write<T: Real>(&mut self, values: Sink<T>, fills: bool) -> Write {
        if self.all { Write::Add } else { self.make_dense(values, fills) }
    }

    fn make_dense<T: Real>(&mut self, values: Sink<T>, fills: bool) -> Write {
        let write = if !self.factors.is_empty() {
            self.factors.multiply(values);
            self.factors.clear();
            Write::Add
        } else if !self.rows.is_empty() {
            room::need::<T>(self.rows.len() * self.width);
            let written =
                (0..self.rows.len() * self.width).map(|at| values.source().get(at)).collect::<Vec<T>>();
            values.fill(T::default());
            for (row, elements) in self.rows.iter().zip(written.chunks(self.width.max(1))) {
                elements
                    .iter()
                    .enumerate()
                    .for_each(|(at, &x)| values.put(row * self.width + at, x, Write::Overwrite));
            }
            Write::Add
        } else if fills {
            Write::Overwrite
        } else {
            values.fill(T::default());
            Write::Add
        };
        self.all = true;
        write
    }

    /// Writes the product of the factors, if there are any.
    pub fn materialize<T: Real>(&mut self, values: Sink<T>) {
        if !self.factors.is_empty() {
            self.make_dense(values, false);
        }
    }

    /// Returns the index of `row` in the buffer, for a writer that adds to it.
    #[inline]
    pub fn get_or_insert_row<T: Real>(&mut self, values: Sink<T>, row: usize) -> usize {
        if !self.all && self.positions[row] == UNLISTED {
            values.range(self.rows.len() * self.width, self.width).fill(T::default());
            self.rows.make_room(1);
            self.rows.push(row);
            self.positions[row] = self.rows.len();
        }
        if self.all { row } else { self.positions[row] - 1 }
    }

    /// Prepares the gradient for [`get_or_insert_row`](Self::get_or_insert_row).
    pub fn begin_sparse_write<T: Real>(&mut self, values: Sink<T>) {
        self.materialize(values);
        self.positions.set_length(self.height, UNLISTED);
        self.is_sparse = true;
    }

    /// How many elements of the buffer are written.
    pub fn written(&self) -> usize {
        self.width * if self.all { self.height } else { self.rows.len() }
    }
}
