//! Sparse linear maps along one axis: averages, interpolation, and padding with copies.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::isa::vectorized;
use crate::lane::{for_each_vector, map};
use crate::real::splat;
use crate::{Crew, Isa, Real, Rows, RowsMut, Sink, Source, Write};

/// The map `y[i, ..] = Σ weight·x[j, ..]`, over the terms `(j, weight)` of each `i`.
#[derive(Clone, Debug)]
pub struct Resampling {
    /// The length of the axis in `x`.
    sources: usize,
    /// Where the terms of each `i` start, and then where the last ones end.
    bounds: Vec<usize>,
    terms: Vec<(usize, f64)>,
    /// The runs of `i` in which each has the terms of the one before, moved on by one. A run is one loop.
    runs: Vec<Range<usize>>,
}

impl Resampling {
    /// The map from `sources` to `targets` with the entries `(i, j, weight)`. Those that meet are added.
    pub fn new(
        (sources, targets): (usize, usize),
        entries: impl IntoIterator<Item = (usize, usize, f64)>,
    ) -> Self {
        let mut entries: Vec<_> = entries.into_iter().filter(|entry| entry.2 != 0.0).collect();
        entries.sort_by_key(|&(target, source, _)| (target, source));
        let (mut bounds, mut terms) = (vec![0; targets + 1], Vec::new());
        for equal in entries.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            bounds[equal[0].0 + 1] += 1;
            terms.push((equal[0].1, equal.iter().map(|entry| entry.2).sum()));
        }
        (0..targets).for_each(|target| bounds[target + 1] += bounds[target]);
        let mut map = Resampling { sources, bounds, terms, runs: Vec::new() };
        for target in 0..targets {
            let moved_on = |&(source, weight): &(usize, f64)| (source + 1, weight);
            let continues = target > 0
                && map.terms_of(target - 1).iter().map(moved_on).eq(map.terms_of(target).iter().copied());
            match map.runs.last_mut() {
                Some(run) if continues => run.end += 1,
                _ => map.runs.push(target..target + 1),
            }
        }
        map
    }

    /// The transposed map, which takes gradients back.
    pub fn adjoint(&self) -> Self {
        let swapped = (0..self.targets()).flat_map(|target| {
            self.terms_of(target).iter().map(move |&(source, weight)| (source, target, weight))
        });
        Resampling::new((self.targets(), self.sources), swapped)
    }

    /// The map with each weight squared.
    pub fn squared(&self) -> Self {
        Resampling {
            terms: self.terms.iter().map(|&(source, weight)| (source, weight * weight)).collect(),
            ..self.clone()
        }
    }

    /// Applies the map to each row of `x`, in which `width` elements follow each index of the axis.
    pub fn run<T: Real>(&self, isa: Isa, crew: &mut Crew, width: usize, x: Rows<T>, y: RowsMut<T>) {
        let (from, to) = (self.sources * width, self.targets() * width);
        crew.share(from.max(to), [(x, from)], [(y, to)], |_, _, [x], [y]| {
            vectorized!(isa, simd => for index in 0..x.starts.len() {
                let (source, target) = (x.row(index, from), y.row(index, to));
                for run in &self.runs {
                    let target = target.range(run.start * width, run.len() * width);
                    blend(simd, (source, width), self.terms_of(run.start), target, y.write);
                }
            });
        });
    }

    fn targets(&self) -> usize {
        self.bounds.len() - 1
    }

    #[inline(always)]
    fn terms_of(&self, target: usize) -> &[(usize, f64)] {
        &self.terms[self.bounds[target]..self.bounds[target + 1]]
    }
}

#[inline(always)]
fn blend<S: Simd, T: Real>(
    simd: S,
    (x, width): (Source<T>, usize),
    terms: &[(usize, f64)],
    y: Sink<T>,
    write: Write,
) {
    let len = y.source().len();
    match *terms {
        // Padding and interpolation have no more terms than this.
        [(source, weight)] => map(
            simd,
            [x.range(source * width, len)],
            y,
            write,
            #[inline(always)]
            |[x]| x * T::of(weight),
        ),
        [(first, a), (second, b)] => {
            let inputs = [x.range(first * width, len), x.range(second * width, len)];
            map(
                simd,
                inputs,
                y,
                write,
                #[inline(always)]
                |[first, second]| second.mul_add(splat::<S, T>(simd, b), first * T::of(a)),
            );
        }
        _ => for_each_vector::<S, T>(
            len,
            #[inline(always)]
            |at, count| {
                // Adding to −0 changes nothing, so the sign of a zero is kept.
                let mut sum = splat::<S, T>(simd, if terms.is_empty() { 0.0 } else { -0.0 });
                for &(source, weight) in terms {
                    sum = x
                        .load_first(simd, source * width + at, count)
                        .mul_add(splat::<S, T>(simd, weight), sum);
                }
                y.store_first(at, count, sum, write);
            },
        ),
    }
}
