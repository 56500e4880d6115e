//! Transposing through registers: squares, and a few long runs to and from short groups.

use fearless_simd::prelude::*;

use crate::isa::unrolled;
use crate::real::{MAX_LANES, Vector, lanes, splat};
use crate::{Real, Sink, Source, Write};

/// The most runs that can be [interleaved](interleave).
pub(crate) const FEW: usize = 8;

/// Reads `width` elements at each of `height` row starts, and hands each column to `store` with its number.
/// Neither size counts beyond a vector; missing elements are zero.
#[inline(always)]
pub(crate) fn columns<S: Simd, T: Real>(
    simd: S,
    (data, start_of_row): (Source<T>, impl Fn(usize) -> usize),
    (height, width): (usize, usize),
    store: impl Fn(usize, Vector<S, T>),
) {
    let lanes = lanes::<S, T>();
    let mut square = [splat::<S, T>(simd, 0.0); MAX_LANES];
    unrolled!(index in ..lanes, {
        if index < height {
            square[index] = data.load_first(simd, start_of_row(index), width);
        }
    });
    square = shuffled::<S, T>(square, lanes);
    unrolled!(index in ..lanes, {
        if index < width {
            store(index, square[index]);
        }
    });
}

/// Evaluates `$body` for each vector's worth of `$len` groups of `$count`. It sees the constant number of lanes that a
/// group is padded to, the groups in a vector, and the lanes that are not padding.
macro_rules! for_each_group {
    ($simd:ident, $count:ident, $len:ident, |$at:ident, $side:ident, $each:ident, $is_used:ident| $body:block) => {
        assert!($count <= FEW.min(lanes::<S, T>()));
        if const { lanes::<S, T>() > FEW } && $count <= FEW / 2 {
            for_each_group!(@ FEW / 2, $simd, $count, $len, $at, $side, $each, $is_used, $body);
        } else {
            for_each_group!(@ FEW.min(lanes::<S, T>()), $simd, $count, $len, $at, $side, $each, $is_used, $body);
        }
    };
    (@ $width:expr, $simd:ident, $count:ident, $len:ident, $at:ident, $side:ident, $each:ident, $is_used:ident, $body:block) => {
        let ($side, $each) = ($width, lanes::<S, T>() / $width);
        let $is_used = <Vector<S, T>>::from_fn($simd, |lane| T::of((lane % $side) as f64)).simd_lt(T::of($count as u32 as f64));
        for $at in (0..$len).step_by(lanes::<S, T>()) $body
    };
}

/// Merges `count` runs of `len` elements, given by their start and their distance, into `len` groups of `count`, as
/// planes become pixels. There may be neither more than [`FEW`] nor more than a vector has lanes.
#[inline(always)]
pub(crate) fn interleave<S: Simd, T: Real>(
    simd: S,
    (runs, start, step): (Source<T>, usize, usize),
    groups: Sink<T>,
    (count, len): (usize, usize),
    scale: T,
    write: Write,
) {
    for_each_group!(simd, count, len, |at, side, each, is_used| {
        let mut rows = [splat::<S, T>(simd, 0.0); MAX_LANES];
        unrolled!(index in ..side, of [0 1 2 3 4 5 6 7], {
            if index < count {
                rows[index] = runs.load_loosely(simd, start + index * step + at) * scale;
            }
        });
        rows = shuffled::<S, T>(rows, side);
        unrolled!(index in ..side, of [0 1 2 3 4 5 6 7], {
            let group = at + index * each;
            if group < len {
                let vector = if each > 1 { rows[index].compress(is_used) } else { rows[index] };
                match write {
                    Write::Overwrite => groups.store_loosely(group * count, vector),
                    Write::Add => groups.store_first(group * count, each.min(len - group) * count, vector, write),
                }
            }
        });
    });
}

/// The inverse of [`interleave`].
#[inline(always)]
pub(crate) fn deinterleave<S: Simd, T: Real>(
    simd: S,
    groups: Source<T>,
    (runs, start, step): (Sink<T>, usize, usize),
    (count, len): (usize, usize),
    scale: T,
    write: Write,
) {
    for_each_group!(simd, count, len, |at, side, each, is_used| {
        let mut rows = [splat::<S, T>(simd, 0.0); MAX_LANES];
        unrolled!(index in ..side, of [0 1 2 3 4 5 6 7], {
            let group = at + index * each;
            if group < len {
                let vector = groups.load_loosely(simd, group * count);
                rows[index] = if each > 1 { vector.expand(is_used) } else { vector };
            }
        });
        unrolled!(_round in ..side.ilog2() as usize, of [0 1 2], {
            let before = rows;
            for index in 0..side / 2 {
                (rows[index], rows[index + side / 2]) = before[2 * index].deinterleave(before[2 * index + 1]);
            }
        });
        unrolled!(index in ..side, of [0 1 2 3 4 5 6 7], {
            if index < count {
                runs.store_first(start + index * step + at, len - at, rows[index] * scale, write);
            }
        });
    });
}

/// The columns of the first `count` rows, one after another. `count` must be a constant power of two.
#[inline(always)]
fn shuffled<S: Simd, T: Real>(
    mut rows: [Vector<S, T>; MAX_LANES],
    count: usize,
) -> [Vector<S, T>; MAX_LANES] {
    // A perfect shuffle rotates the bits of (row, column) by one place; log₂ of them swap the two.
    unrolled!(_round in ..count.ilog2() as usize, of [0 1 2 3], {
        let before = rows;
        for index in 0..count / 2 {
            (rows[2 * index], rows[2 * index + 1]) = before[index].interleave(before[index + count / 2]);
        }
    });
    rows
}
