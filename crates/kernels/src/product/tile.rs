//! The register tile, where nearly all the time of a large model goes.

use fearless_simd::prelude::*;

use super::{Axis, Product};
use crate::isa::{outlined, unrolled};
use crate::real::{Vector, lanes, splat};
use crate::{Real, Source, Write};

/// With the vectors of a panel, this many rows leave just enough registers for the operands.
pub(super) const TILE_ROWS: usize = 6;

/// A tile with this many terms takes long enough to fetch its part of `C` meanwhile.
const PREFETCH_FROM: usize = 48;
/// A shorter one fetches for a later tile.
const ROWS_AHEAD: usize = 6 * TILE_ROWS;

/// AVX-512 and NEON have 32 vector registers, and the others 16.
#[inline(always)]
pub(crate) const fn has_32_registers<S: Simd>() -> bool {
    lanes::<S, f32>() == 16 || cfg!(target_arch = "aarch64")
}

/// The columns of `B` that one tile covers.
#[inline(always)]
pub(super) const fn panel_width<S: Simd, T: Real>() -> usize {
    lanes::<S, T>() * if has_32_registers::<S>() { 4 } else { 2 }
}

/// Some columns of `B`, in whole vectors, with row `k` at `start + k·step`.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a, T> {
    pub data: Source<'a, T>,
    pub start: usize,
    pub step: usize,
    /// Where the panel that will be read next starts.
    pub next: usize,
}

/// Where the elements of a row of `A` lie. Every offset is less than the span.
pub(super) trait Terms: Copy {
    fn len(self) -> usize;
    fn span(self) -> usize;
    fn offsets(self) -> impl Iterator<Item = usize>;
}

#[derive(Clone, Copy)]
pub(super) struct Evenly {
    pub len: usize,
    pub step: usize,
}

impl Terms for Evenly {
    #[inline(always)]
    fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    fn span(self) -> usize {
        span(self.len, self.step, 1)
    }

    #[inline(always)]
    fn offsets(self) -> impl Iterator<Item = usize> {
        (0..self.len).map(move |k| k * self.step)
    }
}

/// The cells of a window, which makes the product a convolution.
#[derive(Clone, Copy)]
pub(super) struct Listed<'a> {
    offsets: &'a [usize],
    last: usize,
}

impl<'a> Listed<'a> {
    #[inline(always)]
    pub fn new(offsets: &'a [usize]) -> Self {
        Listed { offsets, last: offsets.iter().fold(0, |last, &offset| last.max(offset)) }
    }
}

impl Terms for Listed<'_> {
    #[inline(always)]
    fn len(self) -> usize {
        self.offsets.len()
    }

    #[inline(always)]
    fn span(self) -> usize {
        self.last.saturating_add(1)
    }

    #[inline(always)]
    fn offsets(self) -> impl Iterator<Item = usize> {
        self.offsets.iter().copied()
    }
}

/// Computes one panel's columns of `product.c`, from `column` on.
#[inline(always)]
pub(super) fn multiply<S: Simd, T: Real>(
    simd: S,
    product: &Product<T>,
    terms: impl Terms,
    panel: Panel<T>,
    column: usize,
) {
    let width = panel_width::<S, T>().min(product.c.columns.len() - column);
    let operands = (product, terms, panel);
    match width.div_ceil(lanes::<S, T>()) {
        4 if const { has_32_registers::<S>() } => tiles::<S, T, 4>(simd, operands, column, width),
        3 if const { has_32_registers::<S>() } => tiles::<S, T, 3>(simd, operands, column, width),
        2 => tiles::<S, T, 2>(simd, operands, column, width),
        _ => tiles::<S, T, 1>(simd, operands, column, width),
    }
}

/// Computes the first columns of a product of one or two rows, and returns how many. Such a product waits for `B`, which
/// comes faster in longer runs than a panel has.
#[inline(always)]
pub(super) fn multiply_widely<S: Simd, T: Real>(
    simd: S,
    product: &Product<T>,
    terms: Evenly,
    whole: Panel<T>,
) -> usize {
    match product.c.rows.len() {
        1 if const { has_32_registers::<S>() } => wide_tiles::<S, T, 1, 16>(simd, product, terms, whole),
        2 if const { has_32_registers::<S>() } => wide_tiles::<S, T, 2, 8>(simd, product, terms, whole),
        1 if const { !has_32_registers::<S>() } => wide_tiles::<S, T, 1, 8>(simd, product, terms, whole),
        _ => 0,
    }
}

#[inline(always)]
fn wide_tiles<S: Simd, T: Real, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    product: &Product<T>,
    terms: Evenly,
    whole: Panel<T>,
) -> usize {
    let (width, mut column) = (VECTORS * lanes::<S, T>(), 0);
    while width <= product.c.columns.len() - column {
        let operands = (product, terms, Panel { start: whole.start + column, ..whole });
        outlined!(simd, tile::<S, T, ROWS, VECTORS>(simd, operands, (0, column), width));
        column += width;
    }
    column
}

#[inline(always)]
fn tiles<S: Simd, T: Real, const VECTORS: usize>(
    simd: S,
    operands: (&Product<T>, impl Terms, Panel<T>),
    column: usize,
    width: usize,
) {
    outlined!(simd, {
        // It takes eight sums to hide the latency of a multiply-add.
        let (rows, most) = (operands.0.c.rows.len(), if VECTORS == 1 { 8 } else { TILE_ROWS });
        let mut row = 0;
        while row < rows {
            // Two tiles of four rows are faster than one of six and one of two.
            let left = rows - row;
            let height = if (most + 1..2 * most).contains(&left) { left / 2 } else { left.min(most) };
            match height {
                8 if const { VECTORS == 1 } => tile::<S, T, 8, VECTORS>(simd, operands, (row, column), width),
                7 if const { VECTORS == 1 } => tile::<S, T, 7, VECTORS>(simd, operands, (row, column), width),
                6 => tile::<S, T, 6, VECTORS>(simd, operands, (row, column), width),
                5 => tile::<S, T, 5, VECTORS>(simd, operands, (row, column), width),
                4 => tile::<S, T, 4, VECTORS>(simd, operands, (row, column), width),
                3 => tile::<S, T, 3, VECTORS>(simd, operands, (row, column), width),
                2 => tile::<S, T, 2, VECTORS>(simd, operands, (row, column), width),
                _ => tile::<S, T, 1, VECTORS>(simd, operands, (row, column), width),
            }
            row += height;
        }
    });
}

/// The distance from the first of `count` runs of `len` elements, `step` apart, to the end of the last.
#[inline(always)]
fn span(count: usize, step: usize, len: usize) -> usize {
    (count - 1).saturating_mul(step).saturating_add(len)
}

#[inline(always)]
fn tile<S: Simd, T: Real, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    (Product { a, c, addend, .. }, terms, panel): (&Product<T>, impl Terms, Panel<T>),
    (row, column): (usize, usize),
    width: usize,
) {
    let lanes = lanes::<S, T>();
    let depth @ 1.. = terms.len() else { unreachable!("a product without terms has no tiles") };
    let right = panel.data.range(panel.start, span(depth, panel.step, VECTORS * lanes));
    let left = some_rows::<_, ROWS>(a.data.ranges(terms.span()), a.start, a.rows, row);
    let width = width.clamp((VECTORS - 1) * lanes + 1, VECTORS * lanes);
    if depth >= PREFETCH_FROM {
        for target in c.rows.some::<ROWS>(row) {
            c.data.source().prefetch(c.start + target + column, VECTORS * lanes);
        }
    } else if let Axis::Strided { step, .. } = c.rows {
        for later in (0..ROWS).map(|index| row + ROWS_AHEAD + index) {
            c.data.source().prefetch(c.start + later * step + column, VECTORS * lanes);
        }
    }

    // The first panel is the first to meet each row of `A`.
    if column == 0 && VECTORS == 4 && terms.span() == depth {
        for next in row + ROWS..a.rows.len().min(row + 2 * ROWS) {
            a.data.prefetch(a.start + a.rows.at(next), depth);
        }
    }

    let zero = splat::<S, T>(simd, 0.0);
    let mut sums = [[zero; VECTORS]; ROWS];
    // The first few tiles each fetch a part of the next panel, a vector for each term.
    let coming = panel.next + (row / TILE_ROWS).min(VECTORS - 1) * depth * lanes;
    for (k, offset) in terms.offsets().enumerate() {
        if (2..=4).contains(&VECTORS) {
            panel.data.prefetch_far(coming + k * lanes);
        }
        let mut b = [zero; VECTORS];
        for (vector, b) in b.iter_mut().enumerate() {
            // SAFETY: `right` spans `depth` rows of `VECTORS` vectors.
            *b = unsafe { right.load_unchecked(simd, k * panel.step + vector * lanes) };
        }
        for index in 0..ROWS {
            // SAFETY: each of `left` spans the terms.
            let a = <Vector<S, T>>::splat(simd, unsafe { left[index].get_unchecked(offset) });
            for vector in 0..VECTORS {
                sums[index][vector] = a.mul_add(b[vector], sums[index][vector]);
            }
        }
    }

    let targets = some_rows::<_, ROWS>(c.data.ranges(width), c.start + column, c.rows, row);
    let addends = addend.map(
        #[inline(always)]
        |addend| some_rows::<_, ROWS>(addend.data.ranges(width), addend.start + column, addend.rows, row),
    );
    // Row by row, because a row of `C` may come twice when it is being added to.
    unrolled!(index in ..ROWS, of [0 1 2 3 4 5 6 7], {
        let mut sums = sums[index];
        if let Some(addends) = addends {
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum += addends[index].load_first(simd, vector * lanes, width - vector * lanes);
            }
        }
        for (vector, &sum) in sums.iter().enumerate() {
            targets[index].store_first(vector * lanes, width - vector * lanes, sum, Write::Overwrite);
        }
    });
}

/// The `range` at each of `N` rows, from number `first` on.
#[inline(always)]
fn some_rows<R: Copy + Default, const N: usize>(
    range: impl Fn(usize) -> R,
    start: usize,
    rows: Axis,
    first: usize,
) -> [R; N] {
    let mut ranges = [R::default(); N];
    match rows {
        Axis::Strided { step, .. } => {
            unrolled!(index in ..N, of [0 1 2 3 4 5 6 7], { ranges[index] = range(start + (first + index) * step) });
        }
        Axis::Listed(all) => {
            let offsets = &all[first..][..N];
            unrolled!(index in ..N, of [0 1 2 3 4 5 6 7], { ranges[index] = range(start + offsets[index]) });
        }
    }
    ranges
}
