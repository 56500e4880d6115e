//! The product as dot products, for a few rows against a matrix that tiles could read only transposed.

use fearless_simd::prelude::*;

use super::Product;
use super::tile::has_32_registers;
use crate::isa::{outlined, unrolled};
use crate::lane::{cut, for_each_vector};
use crate::real::{MAX_LANES, lanes, splat};
use crate::{Real, Source};

/// The columns of `B` that are read together.
const COLUMNS: usize = 4;
/// The most terms that are added before a sum goes to `C`, which keeps the rows of `A` in L1.
const DEPTH_BLOCK: usize = 1024;

/// Needs contiguous rows in `A` and contiguous columns in `B`.
#[inline(always)]
pub(super) fn multiply<S: Simd, T: Real>(simd: S, product: &Product<T>) {
    let (rows, depth) = (product.a.rows.len(), product.a.columns.len());
    for first in (0..depth).step_by(DEPTH_BLOCK) {
        let part = product.depth_block(first, DEPTH_BLOCK.min(depth - first));
        let mut row = 0;
        while row < rows {
            let most = if has_32_registers::<S>() { 4 } else { 3 };
            let height = (rows - row).div_ceil((rows - row).div_ceil(most));
            match height {
                4 if const { has_32_registers::<S>() } => tiles::<S, T, 4>(simd, &part, row),
                3 => tiles::<S, T, 3>(simd, &part, row),
                2 => tiles::<S, T, 2>(simd, &part, row),
                _ => tiles::<S, T, 1>(simd, &part, row),
            }
            row += height;
        }
    }
}

/// Computes `ROWS` whole rows of `C`. Those of `A` stay in L1 while `B` streams past.
#[inline(always)]
fn tiles<S: Simd, T: Real, const ROWS: usize>(simd: S, product: &Product<T>, row: usize) {
    outlined!(simd, {
        let Product { a, c, .. } = product;
        let mut left = [a.data; ROWS];
        for (index, left) in left.iter_mut().enumerate() {
            *left = left.range(a.start + a.rows.at(row + index), a.columns.len());
        }
        for column in (0..c.columns.len()).step_by(COLUMNS) {
            tile(simd, product, left, row, column);
        }
    });
}

#[inline(always)]
fn tile<S: Simd, T: Real, const ROWS: usize>(
    simd: S,
    product: &Product<T>,
    left: [Source<T>; ROWS],
    row: usize,
    column: usize,
) {
    let Product { b, c, addend, .. } = product;
    let (lanes, depth) = (lanes::<S, T>(), left[0].len());
    let width = COLUMNS.min(c.columns.len() - column);
    let (left, mut right) = (cut(left, depth), [b.data; COLUMNS]);
    for (index, right) in right.iter_mut().enumerate() {
        *right = right.range(b.start + b.columns.at(column + index.min(width - 1)), depth);
    }

    let zero = splat::<S, T>(simd, 0.0);
    let mut sums = [zero; MAX_LANES];
    for_each_vector::<S, T>(
        depth,
        #[inline(always)]
        |at, count| {
            let mut a = [zero; ROWS];
            for index in 0..ROWS {
                a[index] = left[index].load_first(simd, at, count);
            }
            for j in 0..COLUMNS {
                let b = right[j].load_first(simd, at, count);
                for i in 0..ROWS {
                    sums[i * COLUMNS + j] = a[i].mul_add(b, sums[i * COLUMNS + j]);
                }
            }
        },
    );

    // Each round adds neighbouring lanes and packs two vectors into one, until each lane is a total.
    let mut vectors = ROWS * COLUMNS;
    unrolled!(_round in ..lanes.ilog2() as usize, {
        vectors = vectors.div_ceil(2);
        for pair in 0..MAX_LANES / 2 {
            if pair < vectors {
                let (even, odd) = sums[2 * pair].deinterleave(sums[2 * pair + 1]);
                sums[pair] = even + odd;
            }
        }
    });
    let totals: [T; MAX_LANES] = std::array::from_fn(
        #[inline(always)]
        |index| sums[index / lanes][index % lanes],
    );

    for index in 0..ROWS {
        let mut totals: [T; COLUMNS] = std::array::from_fn(|j| totals[index * COLUMNS + j]);
        if width < COLUMNS {
            (0..width).for_each(|j| product.put(row + index, column + j, totals[j]));
            continue;
        }
        if let Some(addend) = addend {
            let addend = addend.data.range(addend.start + addend.rows.at(row + index) + column, COLUMNS);
            (0..COLUMNS).for_each(|j| totals[j] += addend.get(j));
        }
        let target = c.data.range(c.start + c.rows.at(row + index) + column, COLUMNS);
        (0..COLUMNS).for_each(|j| target.cells()[j].set(totals[j]));
    }
}
