//! Kernels over one contiguous run of elements.

mod extremes;
mod products;
mod scaling;
mod softmax;

use fearless_simd::prelude::*;

pub use {extremes::*, products::*, scaling::*, softmax::*};

use crate::cascade::Cascade;
use crate::isa::vectorized;
use crate::real::{Vector, lanes, lanes_of, splat};
use crate::{Isa, Layout, Real, Rows, RowsMut, Sink, Source, Write};

#[inline(always)]
fn load_all<S: Simd, T: Real, const N: usize>(
    simd: S,
    inputs: [Source<T>; N],
    at: usize,
    count: usize,
) -> [Vector<S, T>; N] {
    let mut vectors = [splat::<S, T>(simd, 0.0); N];
    for (vector, input) in vectors.iter_mut().zip(inputs) {
        *vector = input.load_first(simd, at, count);
    }
    vectors
}

/// `kept` in the first `count` lanes, and `filler` in the rest.
#[inline(always)]
pub(crate) fn first_lanes<S: Simd, T: Real>(count: usize, kept: Vector<S, T>, filler: f64) -> Vector<S, T> {
    let simd = kept.token();
    let numbers = <Vector<S, T>>::from_fn(simd, |lane| T::of(lane as f64));
    numbers.simd_lt(splat::<S, T>(simd, count as u32 as f64)).select(kept, splat::<S, T>(simd, filler))
}

/// Calls `visit` with the start and the length of each vector in a run of `len` elements. For all
/// but the last the length is a constant, which takes the masks out of the loop.
#[inline(always)]
pub(crate) fn for_each_vector<S: Simd, T: Real>(len: usize, mut visit: impl FnMut(usize, usize)) {
    let lanes = lanes::<S, T>();
    let mut at = 0;
    // Worded as the bounds checks are, so that the compiler drops those of runs that are `len` long.
    while at <= len && lanes <= len - at {
        visit(at, lanes);
        at += lanes;
    }
    if !len.is_multiple_of(lanes) {
        visit(len - len % lanes, len % lanes);
    }
}

/// The first `len` elements of each input.
#[inline(always)]
pub(crate) fn cut<T: Real, const N: usize>(mut inputs: [Source<T>; N], len: usize) -> [Source<T>; N] {
    for input in &mut inputs {
        *input = input.range(0, len);
    }
    inputs
}

/// Copies `run` to the start of `target`, and fills its last vector with zeros.
#[inline(always)]
pub(crate) fn copy_padded<S: Simd, T: Real>(simd: S, run: Source<T>, target: Sink<T>) {
    let (whole, rest) = (run.len() - run.len() % lanes::<S, T>(), run.len() % lanes::<S, T>());
    map(
        simd,
        [run],
        target.range(0, whole),
        Write::Overwrite,
        #[inline(always)]
        |[x]| x,
    );
    if rest > 0 {
        target.store(whole, run.load_first(simd, whole, rest));
    }
}

/// Writes `f` of the inputs over the whole of `output`.
#[inline(always)]
pub(crate) fn map<S: Simd, T: Real, const N: usize>(
    simd: S,
    inputs: [Source<T>; N],
    output: Sink<T>,
    write: Write,
    f: impl Fn([Vector<S, T>; N]) -> Vector<S, T>,
) {
    let len = output.source().len();
    let inputs = cut(inputs, len);
    match write {
        Write::Overwrite => for_each_vector::<S, T>(
            len,
            #[inline(always)]
            |at, count| {
                output.store_first(at, count, f(load_all(simd, inputs, at, count)), Write::Overwrite);
            },
        ),
        Write::Add => for_each_vector::<S, T>(
            len,
            #[inline(always)]
            |at, count| {
                output.store_first(at, count, f(load_all(simd, inputs, at, count)), Write::Add);
            },
        ),
    }
}

/// Writes `scale` times `len` elements. Each end comes with its start and its step.
#[inline(always)]
pub(crate) fn copy_strided<S: Simd, T: Real>(
    simd: S,
    (source, from, from_step): (Source<T>, usize, usize),
    (sink, to, to_step): (Sink<T>, usize, usize),
    (len, scale): (usize, T),
    write: Write,
) {
    macro_rules! by_vectors {
        ($from_step:literal, $to_step:literal) => {
            for_each_vector::<S, T>(
                len,
                #[inline(always)]
                |at, count| {
                    let x = source.load_strided(simd, from + at * $from_step, $from_step, count);
                    sink.store_strided(to + at * $to_step, $to_step, count, x * scale, write);
                },
            )
        };
    }
    match (from_step, to_step) {
        (1, 1) => map(
            simd,
            [source.range(from, len)],
            sink.range(to, len),
            write,
            #[inline(always)]
            |[x]| x * scale,
        ),
        (0, 1) => {
            let x = <Vector<S, T>>::splat(simd, source.get(from) * scale);
            map(
                simd,
                [],
                sink.range(to, len),
                write,
                #[inline(always)]
                |[]| x,
            );
        }
        (2, 1) => by_vectors!(2, 1),
        (1, 2) => by_vectors!(1, 2),
        _ => (0..len)
            .for_each(|at| sink.put(to + at * to_step, source.get(from + at * from_step) * scale, write)),
    }
}

/// Sums `f` of the inputs, each lane by itself.
#[inline(always)]
pub(crate) fn lane_sums<S: Simd, T: Real, const N: usize>(
    simd: S,
    inputs: [Source<T>; N],
    f: impl Fn([Vector<S, T>; N]) -> Vector<S, T>,
) -> Vector<S, T> {
    let (lanes, len) = (lanes::<S, T>(), inputs[0].len());
    let inputs = cut(inputs, len);
    let mut sum = Cascade::new(splat::<S, T>(simd, 0.0));
    let mut at = 0;
    // Two vectors a term hide half of the addition's latency.
    while len - at >= 2 * lanes {
        sum.add(f(load_all(simd, inputs, at, lanes)) + f(load_all(simd, inputs, at + lanes, lanes)));
        at += 2 * lanes;
    }
    let mut total = sum.total();
    while at < len {
        total += first_lanes::<S, T>(len - at, f(load_all(simd, inputs, at, len - at)), 0.0);
        at += lanes;
    }
    total
}

/// `Σ xᵢ`.
pub fn sum<T: Real>(isa: Isa, x: Source<T>) -> T {
    vectorized!(isa, simd => lane_sums(simd, [x], #[inline(always)] |[x]| x).reduce_sum())
}

/// `Σ aᵢ·bᵢ`.
pub fn dot<T: Real>(isa: Isa, a: Source<T>, b: Source<T>) -> T {
    vectorized!(isa, simd => lane_sums(simd, [a, b], #[inline(always)] |[a, b]| a * b).reduce_sum())
}

/// `Σ factor·weightsᵢ·xᵢ`, without the terms of weight 0, where `x` may be infinite. `None` means weights of 1.
pub fn sum_weighted<T: Real>(isa: Isa, x: Source<T>, weights: Option<Source<T>>, factor: f64) -> T {
    let factor = T::of(factor);
    vectorized!(isa, simd => match weights {
        None => lane_sums(simd, [x], #[inline(always)] |[x]| x * factor),
        Some(weights) => lane_sums(simd, [x, weights], #[inline(always)] |[x, weight]| {
            weight.simd_eq(T::default()).select(weight, weight * factor * x)
        }),
    }
    .reduce_sum())
}

/// `Σ xᵢ²`.
pub fn sum_of_squares<T: Real>(isa: Isa, x: Source<T>) -> T {
    vectorized!(isa, simd => lane_sums(simd, [x], #[inline(always)] |[x]| x * x).reduce_sum())
}

/// Sends each of `rows` to the same row of `targets`. Neighbours with one target are summed first, on three levels, which
/// keeps a long sum accurate. `spare` must hold a row.
pub fn sum_rows<T: Real>(isa: Isa, rows: Rows<T>, len: usize, targets: RowsMut<T>, spare: Sink<T>) {
    const FEW: usize = 8;
    const MANY: usize = 64 * FEW;
    vectorized!(isa, simd => {
        let (mut first, spare) = (0, spare.range(0, len));
        for run in targets.starts.chunk_by(|a, b| a == b) {
            let (target, end) = (targets.data.range(run[0], len), first + run.len());
            for (round, many) in rows.starts[first..end].chunks(MANY).enumerate() {
                let write = if round == 0 { targets.write } else { Write::Add };
                if many.len() <= FEW {
                    sum_few(simd, Rows { starts: many, ..rows }, target, write);
                    continue;
                }
                for (index, few) in many.chunks(FEW).enumerate() {
                    sum_few(simd, Rows { starts: few, ..rows }, spare, if index == 0 { Write::Overwrite } else { Write::Add });
                }
                map(simd, [spare.source()], target, write, #[inline(always)] |[x]| x);
            }
            first = end;
        }
    });
}

#[inline(always)]
fn sum_few<S: Simd, T: Real>(simd: S, rows: Rows<T>, target: Sink<T>, write: Write) {
    for_each_vector::<S, T>(
        target.source().len(),
        #[inline(always)]
        |at, count| {
            let mut sum = splat::<S, T>(simd, 0.0);
            for start in rows.starts {
                sum += rows.data.load_first(simd, start + at, count);
            }
            target.store_first(at, count, sum, write);
        },
    );
}

/// Copies the first `len` elements of each of `rows` to `target`, `pitch` apart, which must be whole vectors.
pub fn gather_rows<T: Real>(isa: Isa, rows: Rows<T>, len: usize, target: Sink<T>, pitch: usize) {
    vectorized!(isa, simd => for row in 0..rows.starts.len() {
        copy_padded(simd, rows.row(row, len), target.range(row * pitch, pitch));
    });
}

/// Writes the first `len` elements of each of `rows` in reverse order.
pub fn reverse_rows<T: Real>(isa: Isa, rows: Rows<T>, len: usize, targets: RowsMut<T>) {
    vectorized!(isa, simd => for row in 0..rows.starts.len() {
        let (x, y, lanes) = (rows.row(row, len), targets.row(row, len), lanes_of::<_, T>(simd));
        for end in (1..=len / lanes).map(|vector| vector * lanes) {
            y.store_first(end - lanes, lanes, x.load(simd, len - end).reverse(), targets.write);
        }
        (0..len % lanes).for_each(|at| y.put(len - 1 - at, x.get(at), targets.write));
    });
}

/// Writes `scale·xᵢ + shift`.
pub fn affine<T: Real>(isa: Isa, x: Source<T>, scale: T, shift: T, output: Sink<T>, write: Write) {
    vectorized!(isa, simd => map(simd, [x], output, write, #[inline(always)] |[x]| x * scale + shift));
}

/// Writes `scale·xᵢ²`.
pub fn scaled_square<T: Real>(isa: Isa, x: Source<T>, scale: T, output: Sink<T>, write: Write) {
    vectorized!(isa, simd => map(simd, [x], output, write, #[inline(always)] |[x]| x * x * scale));
}

/// Writes 0 with probability `rate` and `1/(1 − rate)` otherwise.
///
/// Each element is a hash of `key` and its row-major index, so every precision, vector width and layout agrees. `indices`
/// has the axes of `output` in memory order, with the strides of that index.
pub fn dropout_mask<T: Real>(isa: Isa, key: u64, rate: f64, indices: &Layout, output: Sink<T>) {
    /// The finalizer of MurmurHash3.
    #[inline(always)]
    fn scramble(bits: u32) -> u32 {
        let bits = (bits ^ bits >> 16).wrapping_mul(0x85EB_CA6B);
        let bits = (bits ^ bits >> 13).wrapping_mul(0xC2B2_AE35);
        bits ^ bits >> 16
    }
    let (threshold, kept) = ((rate * 2f64.powi(31)) as u32, T::of(1.0 / (1.0 - rate)));
    let (runs, (len, step)) = indices.split_last();
    vectorized!(isa, _simd => for (run, first) in output.cells().chunks(len.max(1)).zip(runs.offsets()) {
        let mut counter = (first as u32).wrapping_add(key as u32);
        for cell in run {
            let draw = scramble(scramble(counter) ^ (key >> 32) as u32);
            cell.set(if draw >> 1 < threshold { T::default() } else { kept });
            counter = counter.wrapping_add(step as u32);
        }
    });
}
