//! Convolution to so few channels that a pixel's would leave much of a vector empty. Vectors run along the rows instead.
//!
//! An image is staged as padded *planes*, one for each channel and each phase of the strides. Under one tap, the cells
//! of all the windows are then one run of a plane. The *places* of that run are the results, but for a few at the end of each row.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::stage::{Frame, Upcoming};
use crate::crew::Desk;
use crate::image::Slide;
use crate::isa::{outlined, unrolled, vectorized};
use crate::product::{Axis, Matrix, Product, Workspace, has_32_registers};
use crate::real::{MAX_LANES, Vector, lanes, lanes_of, splat};
use crate::transpose::{self, FEW};
use crate::{Buffer, Isa, Layout, Real, Rows, RowsMut, Sink, Source, Transfer, Write, lane};

/// The most outputs, and vectors of places, whose sums are in registers together.
const OUTPUTS: usize = 6;
const VECTORS: usize = 4;
/// The most places that one pass over the taps computes.
const STRIP: usize = VECTORS * MAX_LANES;
/// Rows are taken together up to this many places, whose results then stay in L1.
const BAND: usize = 1024;
/// A longer stride would make too many planes.
const LONGEST_STRIDE: usize = 4;

#[derive(Clone)]
pub(super) struct Planar {
    slides: [Slide; 2],
    /// The rows and columns of a result.
    grid: [usize; 2],
    /// The channels of an image, and of a result.
    depth: usize,
    outputs: usize,
    /// The elements of a plane's row, of a plane, and of all the planes.
    pitch: usize,
    plane: usize,
    size: usize,
    /// For each phase: where its cells start, in the image and in the planes, and their copy.
    phases: Vec<(usize, usize, Transfer)>,
}

/// One thread's planes, and its working memory.
pub(super) struct Planes<'a, T> {
    isa: Isa,
    plan: &'a Planar,
    cells: Sink<'a, T>,
    /// Where the run of each term starts, in the order of the weight's rows.
    taps: &'a [usize],
    /// A band of places for each output, `band_step` apart.
    band: Sink<'a, T>,
    products: &'a mut Workspace,
    pub upcoming: Upcoming<'a, T>,
}

impl Planar {
    /// The planar form of `frame`, if it has one.
    pub fn of(image: &Layout, frame: &Frame) -> Option<Self> {
        let &Frame { ref slides, depth, outputs, groups, .. } = frame;
        let has_phases = |slide: &Slide| slide.stride.1 == 1 && slide.stride.0 <= LONGEST_STRIDE;
        if groups > 1 || depth == 0 || !(1..=FEW).contains(&outputs) || !slides.iter().all(has_phases) {
            return None;
        }
        let [down, along] = slides.each_ref().map(|slide| slide.stride.0);
        let [height, pitch] = slides.each_ref().map(|slide| slide.reach().div_ceil(slide.stride.0));
        let (plane, steps) = (height * pitch, image.strides());
        let phase = |phase: usize| {
            let (top, row, rows) = cells_in_phase(&slides[0], phase / along)?;
            let (left, column, columns) = cells_in_phase(&slides[1], phase % along)?;
            let shape = [depth, rows, columns].into_iter();
            let from = shape.clone().zip([steps[0], down * steps[1], along * steps[2]]).collect();
            let to = shape.zip([down * along * plane, pitch, 1]).collect();
            Some((
                top * steps[1] + left * steps[2],
                phase * plane + row * pitch + column,
                Transfer::new(&from, &to, 1.0),
            ))
        };
        Some(Planar {
            grid: slides.each_ref().map(|slide| slide.count),
            outputs,
            pitch,
            size: depth * down * along * plane,
            phases: (0..down * along).filter_map(phase).collect(),
            slides: slides.clone(),
            plane,
            depth,
        })
    }

    /// Whether it fills vectors so much better than a pixel's channels that it repays turning the results.
    pub fn pays<T: Real>(&self, isa: Isa) -> bool {
        let lanes = vectorized!(isa, simd => lanes_of::<_, T>(simd));
        let places = self.places(self.grid[0]).next_multiple_of(STRIP);
        10 * places * self.outputs <= 9 * self.grid[0] * self.grid[1] * lanes && self.outputs < lanes
    }

    /// The places of this many rows of results.
    fn places(&self, rows: usize) -> usize {
        (rows - 1) * self.pitch + self.grid[1]
    }

    fn band_rows(&self) -> usize {
        (BAND / self.pitch).clamp(1, self.grid[0])
    }

    /// An odd number of cache lines keeps the outputs in different sets.
    fn band_step(&self) -> usize {
        self.places(self.band_rows()).next_multiple_of(STRIP) + MAX_LANES
    }

    fn bands(&self) -> impl Iterator<Item = Range<usize>> {
        let (rows, most) = (self.grid[0], self.band_rows());
        (0..rows).step_by(most).map(move |first| first..rows.min(first + most))
    }

    /// Planes of zeros.
    pub fn planes<'a, T: Real>(&'a self, isa: Isa, desk: &'a mut Desk) -> (Planes<'a, T>, &'a mut Buffer) {
        let Desk { lists: [taps, ..], stage, sums, products, .. } = desk;
        let (size, band) = (self.size + STRIP, self.outputs * self.band_step());
        let memory = stage.scratch(band + size).range(0, band + size);
        memory.fill(T::default());
        let ([rows, columns], [down, along]) =
            (&self.slides, self.slides.each_ref().map(|slide| slide.stride.0));
        taps.clear();
        for row in (0..rows.size).map(|tap| tap * rows.dilation) {
            for column in (0..columns.size).map(|tap| tap * columns.dilation) {
                let first = (row % down * along + column % along) * self.plane
                    + row / down * self.pitch
                    + column / along;
                taps.extend((0..self.depth).map(|channel| first + channel * down * along * self.plane));
            }
        }
        (
            Planes {
                isa,
                plan: self,
                cells: memory.range(band, size),
                taps,
                band: memory.range(0, band),
                products,
                upcoming: Upcoming::none(),
            },
            sums,
        )
    }
}

/// Of the staged cells that leave this remainder by the stride: the first, its index in its plane, and their number.
fn cells_in_phase(slide: &Slide, phase: usize) -> Option<(usize, usize, usize)> {
    let (stride, margin, cells) = (slide.stride.0, slide.before.max(0) as usize, slide.reached());
    let skipped = (phase + stride - margin % stride) % stride;
    let count = cells.len().saturating_sub(skipped).div_ceil(stride);
    (count > 0).then_some((cells.start + skipped, (margin + skipped) / stride, count))
}

impl<T: Real> Planes<'_, T> {
    /// Stages the only row of `x`.
    pub fn load(&self, x: Rows<T>) {
        for &(from, to, ref copy) in &self.plan.phases {
            copy.run(
                self.isa,
                x.skip(from),
                RowsMut { data: self.cells, starts: &[to], write: Write::Overwrite },
            );
        }
    }

    /// `y = x ⋆ weight + bias`.
    pub fn forward(&self, weight: Source<T>, bias: Option<Source<T>>, y: Sink<T>, write: Write) {
        let plan @ &Planar { grid: [_, width], outputs, pitch, .. } = self.plan;
        let (step, most) = (plan.band_step(), outputs.div_ceil(outputs.div_ceil(OUTPUTS)));
        vectorized!(self.isa, simd => for rows in plan.bands() {
            let places = rows.start * pitch..rows.start * pitch + plan.places(rows.len());
            for first in (0..outputs).step_by(most) {
                let operands = (weight, bias, first, places.clone());
                match most.min(outputs - first) {
                    6 => self.strips::<_, 6>(simd, operands),
                    5 => self.strips::<_, 5>(simd, operands),
                    4 => self.strips::<_, 4>(simd, operands),
                    3 => self.strips::<_, 3>(simd, operands),
                    2 => self.strips::<_, 2>(simd, operands),
                    _ => self.strips::<_, 1>(simd, operands),
                }
            }
            for (index, row) in rows.enumerate() {
                let pixels = y.range(row * width * outputs, width * outputs);
                transpose::interleave(simd, (self.band.source(), index * pitch, step), pixels, (outputs, width), T::of(1.0), write);
            }
        });
    }

    /// Computes some places of `N` outputs, from number `first` on, to the band.
    #[inline(always)]
    fn strips<S: Simd, const N: usize>(
        &self,
        simd: S,
        (weight, bias, first, places): (Source<T>, Option<Source<T>>, usize, Range<usize>),
    ) {
        outlined!(simd, {
            let (lanes, vectors) =
                (lanes::<S, T>(), if has_32_registers::<S>() { VECTORS } else { VECTORS / 2 });
            let (runs, factors) = (self.cells.source().ranges(vectors * lanes), weight.ranges(N));
            let (taps, band, outputs, step) =
                (self.taps, self.band, self.plan.outputs, self.plan.band_step());
            let (upcoming, strips) =
                (self.upcoming, self.plan.places(self.plan.grid[0]).div_ceil(vectors * lanes));
            for place in places.clone().step_by(vectors * lanes) {
                upcoming.fetch(place / (vectors * lanes), strips);
                let mut sums = [[splat::<S, T>(simd, 0.0); VECTORS]; N];
                for (output, sums) in sums.iter_mut().enumerate() {
                    *sums = [<Vector<S, T>>::splat(
                        simd,
                        bias.map_or(T::default(), |bias| bias.get(first + output)),
                    ); VECTORS];
                }
                for (term, tap) in taps.iter().enumerate() {
                    let (run, factors, mut x) = (runs(tap + place), factors(term * outputs + first), sums[0]);
                    for (vector, x) in x.iter_mut().enumerate().take(vectors) {
                        *x = run.load(simd, vector * lanes);
                    }
                    for (output, sums) in sums.iter_mut().enumerate() {
                        let factor = <Vector<S, T>>::splat(simd, factors.get(output));
                        for vector in 0..vectors {
                            sums[vector] = x[vector].mul_add(factor, sums[vector]);
                        }
                    }
                }
                unrolled!(output in ..N, of [0 1 2 3 4 5], {
                    let target = band.range((first + output) * step + place - places.start, vectors * lanes);
                    for (vector, &sum) in sums[output].iter().enumerate().take(vectors) {
                        target.store(vector * lanes, sum);
                    }
                });
            }
        });
    }

    /// Adds the gradient of the weight, transposed, to `sums`, and after it that of the bias.
    pub fn correlate(&mut self, dy: Source<T>, sums: Sink<T>) {
        let (plan @ &Planar { grid: [_, width], outputs, pitch, .. }, terms) = (self.plan, self.taps.len());
        let (band, step) = (self.band, plan.band_step());
        for rows in plan.bands() {
            // The places that are not results keep their zeros.
            vectorized!(self.isa, simd => for (index, row) in rows.clone().enumerate() {
                self.upcoming.fetch(row, plan.grid[0]);
                let pixels = dy.range(row * width * outputs, width * outputs);
                transpose::deinterleave(simd, pixels, (band, index * pitch, step), (outputs, width), T::of(1.0), Write::Overwrite);
            });
            let places = Axis::strided((plan.places(rows.len()), 1));
            let a = Matrix {
                data: band.source(),
                start: 0,
                rows: Axis::strided((outputs, step)),
                columns: places,
            };
            let b = Matrix {
                data: self.cells.source(),
                start: rows.start * pitch,
                rows: places,
                columns: Axis::Listed(self.taps),
            };
            Product::new(a, b, Matrix::row_major(sums, 0, (outputs, terms)), Write::Add).run(
                self.isa,
                None,
                self.products,
            );
            for output in 0..outputs {
                let total = lane::sum(self.isa, band.source().range(output * step, places.len()));
                sums.put(outputs * terms + output, total, Write::Add);
            }
        }
    }
}
