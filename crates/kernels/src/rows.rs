//! Operands: rows scattered over a buffer.

use std::ops::Range;

use crate::{Layout, Real, Sink, Source};

/// What a kernel does with the elements that its output already holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Write {
    /// Ignores them.
    #[default]
    Overwrite,
    /// Adds to them.
    Add,
}

/// Rows to read. They may repeat and overlap.
#[derive(Clone, Copy)]
pub struct Rows<'a, T> {
    /// The buffer that holds them.
    pub data: Source<'a, T>,
    /// Where each row starts.
    pub starts: &'a [usize],
}

/// Rows to write. With [`Write::Add`] they may repeat and overlap.
#[derive(Clone, Copy)]
pub struct RowsMut<'a, T> {
    /// The buffer that holds them.
    pub data: Sink<'a, T>,
    /// Where each row starts.
    pub starts: &'a [usize],
    /// Whether results replace what is there.
    pub write: Write,
}

impl<'a, T: Real> Rows<'a, T> {
    /// Some of the rows.
    #[inline]
    pub fn some(self, range: Range<usize>) -> Self {
        Rows { starts: &self.starts[range], ..self }
    }

    /// The first `len` elements of one row.
    #[inline(always)]
    pub fn row(self, index: usize, len: usize) -> Source<'a, T> {
        self.data.range(self.starts[index], len)
    }

    /// Part number `part` of one row, which is cut into parts of `len` elements.
    #[inline(always)]
    pub fn part(self, index: usize, part: usize, len: usize) -> Source<'a, T> {
        self.data.range(self.starts[index] + part * len, len)
    }

    /// The same rows without their first `count` elements.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        Rows { data: self.data.range(count, self.data.len() - count), ..self }
    }

    /// Splits each row into the shorter rows that start at the offsets of `outer`.
    #[inline]
    pub fn split(self, outer: &Layout, list: &'a mut Vec<usize>) -> Self {
        Rows { starts: outer.spread(self.starts, list), ..self }
    }
}

impl<'a, T: Real> RowsMut<'a, T> {
    /// Some of the rows.
    #[inline]
    pub fn some(self, range: Range<usize>) -> Self {
        RowsMut { starts: &self.starts[range], ..self }
    }

    /// The first `len` elements of one row.
    #[inline(always)]
    pub fn row(self, index: usize, len: usize) -> Sink<'a, T> {
        self.data.range(self.starts[index], len)
    }

    /// Part number `part` of one row, which is cut into parts of `len` elements.
    #[inline(always)]
    pub fn part(self, index: usize, part: usize, len: usize) -> Sink<'a, T> {
        self.data.range(self.starts[index] + part * len, len)
    }

    /// The same rows, for reading.
    #[inline(always)]
    pub fn rows(self) -> Rows<'a, T> {
        Rows { data: self.data.source(), starts: self.starts }
    }

    /// The same rows without their first `count` elements.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        RowsMut { data: self.data.cells()[count..].into(), ..self }
    }

    /// Splits each row into the shorter rows that start at the offsets of `outer`.
    #[inline]
    pub fn split(self, outer: &Layout, list: &'a mut Vec<usize>) -> Self {
        RowsMut { starts: outer.spread(self.starts, list), ..self }
    }

    /// Makes rows of `len` elements ready for a kernel that skips some elements or visits them twice.
    #[inline]
    pub fn for_adding(self, len: usize) -> Self {
        if self.write == Write::Overwrite {
            (0..self.starts.len()).for_each(|index| self.row(index, len).fill(T::default()));
        }
        RowsMut { write: Write::Add, ..self }
    }
}
