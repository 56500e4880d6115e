//! The two steps of a normalization: sums over the pixels of each channel, and a polynomial in each element.
//!
//! Each image is summed by itself, and the caller combines the images. So no result depends on the threads.

use fearless_simd::prelude::*;

use crate::isa::vectorized;
use crate::lane::{first_lanes, for_each_vector};
use crate::real::{Vector, lanes, splat};
use crate::{Crew, Isa, Real, Rows, RowsMut, Source};

/// The pixels that are summed in the elements' own precision, before their total is added in `f64`.
const BLOCK: usize = 128;

/// The shape of a contiguous image. A table for such images is `[images, channels]`.
#[derive(Clone, Copy)]
pub struct Pixels {
    /// How many there are.
    pub count: usize,
    /// The elements of each.
    pub channels: usize,
    /// Whether it lies as `[channels, pixels]`, rather than as `[pixels, channels]`.
    pub is_planar: bool,
}

/// `w·(scale + bend·d²) + free[0] + free[1]·d + free[2]·d²`, for an element `x` with weight `w`, and
/// `d = input_scale·x − centre`.
#[derive(Clone, Copy, Default)]
pub struct Quadratic {
    /// The power of two that keeps the powers of `d` in range.
    pub input_scale: f64,
    /// What `d` is measured from.
    pub centre: f64,
    /// The factor of `w`.
    pub scale: f64,
    /// The factor of `w·d²`.
    pub bend: f64,
    /// The factors of the powers of `d`.
    pub free: [f64; 3],
}

impl Pixels {
    /// The table of means and of sums of squared deviations, for `x` multiplied by the table of `scales`. Two passes keep
    /// a large mean from cancelling the variance.
    pub fn spreads<T: Real>(self, isa: Isa, crew: &mut Crew, x: Rows<T>, scales: &[T]) -> Vec<[f64; 2]> {
        let (size, count) = (self.count * self.channels, self.count as f64);
        let desks = crew.share(2 * size, [(x, size)], [], |desk, images, [x], []| {
            desk.totals.clear();
            let (centres, mut sums) = (desk.stage.scratch::<T>(self.channels), Vec::new());
            for (row, image) in images.enumerate() {
                let (x, centres) = (x.row(row, size), centres.range(0, self.channels));
                let tables = [self.get_image_entries(scales, image), centres.source()];
                centres.fill(T::default());
                self.sum(isa, x, None, tables, &mut sums);
                centres
                    .cells()
                    .iter()
                    .zip(&sums[self.channels..])
                    .for_each(|(centre, sum)| centre.set(T::of(sum / count)));
                self.sum(isa, x, None, tables, &mut sums);
                for (channel, centre) in centres.cells().iter().enumerate() {
                    let [first, second] = [1, 2].map(|power| sums[power * self.channels + channel]);
                    desk.totals.extend([centre.get().wide() + first / count, second - first * first / count]);
                }
            }
        });
        desks.iter().flat_map(|desk| desk.totals.as_chunks().0).copied().collect()
    }

    /// Returns the table of the greatest `|x|`. It is a scalar loop, for the rare inputs that need scaling.
    pub fn find_max_magnitudes<T: Real>(self, x: Rows<T>) -> Vec<f64> {
        let (size, mut table) = (self.count * self.channels, vec![0.0; x.starts.len() * self.channels]);
        for (image, magnitudes) in table.chunks_mut(self.channels).enumerate() {
            for index in 0..size {
                let channel = if self.is_planar { index / self.count } else { index % self.channels };
                magnitudes[channel] = x.row(image, size).get(index).wide().abs().max(magnitudes[channel]);
            }
        }
        table
    }

    fn get_image_entries<T: Real>(self, table: &[T], image: usize) -> Source<'_, T> {
        table[image * self.channels..][..self.channels].into()
    }

    /// The table of `Σ w`, `Σ w·d` and `Σ w·d²`, for `d = scale·x − centre` and the tables of `scales` and `centres`.
    pub fn moments<T: Real>(
        self,
        isa: Isa,
        crew: &mut Crew,
        [x, weights]: [Rows<T>; 2],
        [scales, centres]: [&[T]; 2],
    ) -> Vec<[f64; 3]> {
        let size = self.count * self.channels;
        let desks =
            crew.share(2 * size, [(x, size), (weights, size)], [], |desk, images, [x, weights], []| {
                desk.totals.clear();
                let mut sums = Vec::new();
                for (row, image) in images.enumerate() {
                    let tables = [scales, centres].map(|table| self.get_image_entries(table, image));
                    self.sum(isa, x.row(row, size), Some(weights.row(row, size)), tables, &mut sums);
                    for channel in 0..self.channels {
                        desk.totals.extend([0, 1, 2].map(|power| sums[power * self.channels + channel]));
                    }
                }
            });
        desks.iter().flat_map(|desk| desk.totals.as_chunks().0).copied().collect()
    }

    /// Writes each element's polynomial, from the table of `polynomials`.
    pub fn apply<T: Real>(
        self,
        isa: Isa,
        crew: &mut Crew,
        [x, weights]: [Rows<T>; 2],
        polynomials: &[Quadratic],
        y: RowsMut<T>,
    ) {
        let (size, channels) = (self.count * self.channels, self.channels);
        crew.share(size, [(x, size), (weights, size)], [(y, size)], |desk, images, [x, weights], [y]| {
            let factors = desk.stage.scratch::<T>(7 * channels);
            for (row, image) in images.enumerate() {
                for channel in 0..channels {
                    let Quadratic { input_scale, centre, scale, bend, free: [a, b, c] } =
                        polynomials[image * channels + channel];
                    for (index, factor) in [input_scale, centre, scale, bend, a, b, c].into_iter().enumerate()
                    {
                        factors.cells()[index * channels + channel].set(T::of(factor));
                    }
                }
                self.evaluate(
                    isa,
                    [x.row(row, size), weights.row(row, size), factors.source()],
                    y.some(row..row + 1),
                );
            }
        });
    }

    fn evaluate<T: Real>(self, isa: Isa, inputs: [Source<T>; 3], y: RowsMut<T>) {
        vectorized!(isa, simd => self.evaluate_with(simd, inputs, y));
    }

    #[inline(always)]
    fn evaluate_with<S: Simd, T: Real>(self, simd: S, [x, weights, factors]: [Source<T>; 3], y: RowsMut<T>) {
        let (channels, write, y) = (self.channels, y.write, y.row(0, x.len()));
        self.for_each_strip::<S, T>(
            if self.is_planar { usize::MAX } else { 16 },
            #[inline(always)]
            |strip| {
                let mut loaded = [splat::<S, T>(simd, 0.0); 7];
                for (index, factor) in loaded.iter_mut().enumerate() {
                    *factor = strip.load_channels(simd, factors.range(index * channels, channels));
                }
                let [input_scale, centre, scale, bend, a, b, c] = loaded;
                for at in strip.starts() {
                    let [x, w] =
                        [x.load_first(simd, at, strip.width), weights.load_first(simd, at, strip.width)];
                    let d = x.mul_add(input_scale, -centre);
                    let value = w.mul_add((bend * d).mul_add(d, scale), c.mul_add(d, b).mul_add(d, a));
                    y.store_first(at, strip.width, value, write);
                }
            },
        );
    }

    /// Sets `sums`, which is `[3, channels]`, to the moments of one image. Without weights each is 1.
    fn sum<T: Real>(
        self,
        isa: Isa,
        x: Source<T>,
        weights: Option<Source<T>>,
        tables: [Source<T>; 2],
        sums: &mut Vec<f64>,
    ) {
        sums.clear();
        sums.resize(3 * self.channels, 0.0);
        vectorized!(isa, simd => self.sum_with(simd, (x, weights, tables), sums));
    }

    #[inline(always)]
    fn sum_with<S: Simd, T: Real>(
        self,
        simd: S,
        (x, weights, [scales, centres]): (Source<T>, Option<Source<T>>, [Source<T>; 2]),
        sums: &mut [f64],
    ) {
        self.for_each_strip::<S, T>(
            BLOCK,
            #[inline(always)]
            |strip| {
                let (scale, centre) = (strip.load_channels(simd, scales), strip.load_channels(simd, centres));
                let ones = first_lanes::<S, T>(strip.width, splat::<S, T>(simd, 1.0), 0.0);
                let mut moments: [Vector<S, T>; 3] = [splat::<S, T>(simd, 0.0); 3];
                for at in strip.starts() {
                    let d = x.load_first(simd, at, strip.width).mul_add(scale, -centre);
                    let w = match weights {
                        Some(weights) => weights.load_first(simd, at, strip.width),
                        None => ones,
                    };
                    moments = [moments[0] + w, moments[1] + w * d, moments[2] + w * d * d];
                }
                for (power, moment) in moments.iter().enumerate() {
                    let sums = &mut sums[power * self.channels + strip.channel..];
                    if strip.is_one_channel {
                        sums[0] += moment.reduce_sum().wide();
                    } else {
                        let terms = &moment.as_slice()[..strip.width];
                        sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term.wide());
                    }
                }
            },
        );
    }

    /// Cuts the image into strips of at most `block` vectors.
    #[inline(always)]
    fn for_each_strip<S: Simd, T: Real>(self, block: usize, mut visit: impl FnMut(Strip)) {
        let Pixels { count, channels, is_planar } = self;
        // A plane is taken as rows of one vector each, and a row of what is left.
        let (planes, size, step) =
            if is_planar { (channels, count, lanes::<S, T>()) } else { (1, count * channels, channels) };
        for plane in 0..planes {
            let mut done = 0;
            while done < size {
                let (len, rows) = (step.min(size - done), ((size - done) / step).clamp(1, block));
                for_each_vector::<S, T>(
                    len,
                    #[inline(always)]
                    |at, width| {
                        let start = plane * size + done + at;
                        visit(Strip {
                            start,
                            rows,
                            step,
                            width,
                            channel: plane + at,
                            is_one_channel: is_planar,
                        });
                    },
                );
                done += rows * len;
            }
        }
    }
}

/// Evenly spaced vectors of an image, in which each lane keeps to one channel.
#[derive(Clone, Copy)]
struct Strip {
    start: usize,
    rows: usize,
    step: usize,
    /// The lanes in use.
    width: usize,
    /// That of the first lane. The others have the same one, or those that follow it.
    channel: usize,
    is_one_channel: bool,
}

impl Strip {
    #[inline(always)]
    fn starts(self) -> impl Iterator<Item = usize> {
        (0..self.rows).map(move |row| self.start + row * self.step)
    }

    /// The entry of `table` for the channel of each lane.
    #[inline(always)]
    fn load_channels<S: Simd, T: Real>(self, simd: S, table: Source<T>) -> Vector<S, T> {
        match self.is_one_channel {
            true => <Vector<S, T>>::splat(simd, table.get(self.channel)),
            false => table.load_first(simd, self.channel, self.width),
        }
    }
}
