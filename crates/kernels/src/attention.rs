//! One head of attention, a few queries at a time, so that their scores stay in the cache between the products.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::isa::vectorized;
use crate::lane::{self, first_lanes, for_each_vector, lane_sums, map};
use crate::product::{Matrix, Packed, Product, Workspace};
use crate::real::splat;
use crate::{Buffer, Isa, Real, Sink, Source, Write, math};

type In<'a, T> = Matrix<'a, Source<'a, T>>;
type Out<'a, T> = Matrix<'a, Sink<'a, T>>;

/// The queries that are taken together.
const BLOCK: usize = 48;

/// `softmax(scale·q·kᵀ)·v`.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// What the scores are multiplied by.
    pub scale: f64,
    /// If there is one, query `i` sees the keys up to number `i + horizon`.
    pub horizon: Option<usize>,
}

/// The working memory of [`Attention`].
pub struct Desk<'a> {
    /// The instruction set.
    pub isa: Isa,
    /// For the products.
    pub products: &'a mut Workspace,
    /// For the gradient of the scores.
    pub spare: &'a mut Buffer,
    /// For the matrix that every block of queries is multiplied by.
    pub packed: &'a mut Packed,
}

impl Attention {
    /// How many of the `keys` the queries before `end` see.
    fn seen(self, end: usize, keys: usize) -> usize {
        self.horizon.map_or(keys, |horizon| keys.min(end.saturating_add(horizon)))
    }

    /// Each block as its first query, its number of queries, and the keys that they see.
    fn blocks(self, queries: usize, keys: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let step =
            if self.horizon.is_some() { BLOCK.min(queries.div_ceil(2)).next_multiple_of(16) } else { BLOCK };
        (0..queries).step_by(step.max(1)).map(move |first| {
            let rows = step.min(queries - first);
            (first, rows, self.seen(first + rows, keys))
        })
    }

    /// Writes the result to `y`, and the probabilities `[queries, keys]`, as far as each block sees, to `kept`.
    pub fn forward<T: Real>(self, desk: Desk, [q, k, v]: [In<T>; 3], kept: Sink<T>, y: Out<T>) {
        let (Desk { isa, products, packed, .. }, queries, keys) = (desk, q.rows.len(), k.rows.len());
        packed.retire();
        for (first, rows, seen) in self.blocks(queries, keys) {
            let p = Matrix::row_major(kept, first * keys, (rows, keys)).column_block(0, seen);
            let packed = self.horizon.is_none().then_some(&mut *packed);
            Product::new(q.row_block(first, rows), k.row_block(0, seen).t(), p, Write::Overwrite)
                .run(isa, packed, products);
            vectorized!(isa, simd => self.weigh(simd, kept, first..first + rows, keys));
            Product::new(p.source(), v.row_block(0, seen), y.row_block(first, rows), Write::Overwrite)
                .run(isa, None, products);
        }
    }

    /// Turns the scores of one block of queries into probabilities.
    #[inline(always)]
    fn weigh<S: Simd, T: Real>(self, simd: S, kept: Sink<T>, queries: Range<usize>, keys: usize) {
        let (scale, seen, mut totals) =
            (T::of(self.scale), self.seen(queries.end, keys), [T::default(); BLOCK]);
        // Each step goes over all the rows, so that no load has to wait for a partial store just before it.
        for (query, total) in queries.clone().zip(&mut totals) {
            let (row, visible) = (kept.range(query * keys, seen), self.seen(query + 1, keys));
            let peak = lane::peak(
                simd,
                row.source().range(0, visible),
                #[inline(always)]
                |x| x * scale,
            );
            // A query whose scores are all −∞ attends to nothing.
            let (peak, mut sum) = (
                if peak.wide() == f64::NEG_INFINITY { T::default() } else { peak },
                splat::<S, T>(simd, 0.0),
            );
            for_each_vector::<S, T>(
                seen,
                #[inline(always)]
                |at, count| {
                    let terms = math::exp(row.source().load_first(simd, at, count) * scale - peak);
                    let terms = first_lanes::<S, T>(visible.saturating_sub(at).min(count), terms, 0.0);
                    row.store_first(at, count, terms, Write::Overwrite);
                    sum += terms;
                },
            );
            *total = sum.reduce_sum();
        }
        for (query, total) in queries.zip(totals) {
            let (row, share) = (
                kept.range(query * keys, seen),
                if total == T::default() { total } else { T::of(1.0) / total },
            );
            map(
                simd,
                [row.source()],
                row,
                Write::Overwrite,
                #[inline(always)]
                |[x]| x * share,
            );
        }
    }

    /// Adds to the gradients of `q`, `k` and `v` that are wanted. If `SQUARED`, it takes a curvature back instead, and
    /// `q`, `k`, `v` and `factors` must be the squares of the operands and of `kept`. Otherwise `factors` is `kept`.
    pub fn backward<T: Real, const SQUARED: bool>(
        self,
        Desk { isa, products, spare, packed }: Desk,
        [q, k, v, dy]: [In<T>; 4],
        [kept, factors]: [Source<T>; 2],
        [dq, dk, dv]: [Option<Out<T>>; 3],
    ) {
        let (queries, keys) = (q.rows.len(), k.rows.len());
        let scale = T::of(if SQUARED { self.scale * self.scale } else { self.scale });
        packed.retire();
        for (first, rows, seen) in self.blocks(queries, keys) {
            let (dy, memory) = (dy.row_block(first, rows), spare.scratch(rows * seen));
            let scores = Matrix::row_major(memory, 0, (rows, seen));
            let packed = self.horizon.is_none().then_some(&mut *packed);
            Product::new(dy, v.row_block(0, seen).t(), scores, Write::Overwrite).run(isa, packed, products);
            vectorized!(isa, simd => for row in 0..rows {
                let (p, g) = (kept.range((first + row) * keys, seen), memory.range(row * seen, seen));
                if SQUARED {
                    lane::softmax_curvature(isa, p, g.source(), g, Write::Overwrite);
                    lane::affine(isa, g.source(), scale, T::default(), g, Write::Overwrite);
                } else {
                    let mean = lane_sums(simd, [p, g.source()], #[inline(always)] |[p, g]| p * g).reduce_sum();
                    map(simd, [p, g.source()], g, Write::Overwrite, #[inline(always)] |[p, g]| p * (g - mean) * scale);
                }
            });
            let p = Matrix::row_major(factors, first * keys, (rows, keys)).column_block(0, seen);
            let shares = [
                dq.map(|dq| (scores.source(), k.row_block(0, seen), dq.row_block(first, rows))),
                dk.map(|dk| (scores.source().t(), q.row_block(first, rows), dk.row_block(0, seen))),
                dv.map(|dv| (p.t(), dy, dv.row_block(0, seen))),
            ];
            for (a, b, c) in shares.into_iter().flatten() {
                Product::new(a, b, c, Write::Add).run(isa, None, products);
            }
        }
    }
}
