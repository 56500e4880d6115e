//! Winograd's F(2×2, 3×3), after Lavin and Gray (2016): 16 products for four pixels instead of 36.
//!
//! For a *tile* of 2×2 results, with the 4×4 cells `d` under it and a filter `g`, `y = Aᵀ[(G·g·Gᵀ) ⊙ (Bᵀ·d·B)]A`.
//! Over many tiles and channels, each of the 16 *points* of `⊙` is a matrix product. The gradients are the same
//! steps, transposed. Only sums, differences and halves are taken, so it rounds about as well as the direct method,
//! as long as its operands pass [`is_well_scaled`].

use arrayvec::ArrayVec;

use super::stage::{Frame, Stage, Upcoming, Weight, panels};
use super::transform::{Adjoint, Cells, Filter, Results, Square, transform};
use crate::product::{Matrix, Product, odd_pitch};
use crate::real::MAX_LANES;
use crate::{Buffer, Isa, Real, Rows, RowsMut, Sink, Source, Write, lane};

const POINTS: usize = 16;
/// The tiles that are transformed together, and so the rows of a product.
const BLOCK: usize = 60;
const SAMPLE_SIZE: usize = 32;

/// Whether the products that are saved repay the transforms, when this many images have one weight.
pub(super) fn pays(frame: &Frame, images: usize) -> bool {
    let plain = frame
        .slides
        .iter()
        .all(|slide| (slide.size, slide.dilation, slide.stride) == (3, 1, (1, 1)) && slide.count >= 4);
    plain && frame.groups == 1 && frame.depth.min(frame.outputs) >= 24 && images * frame.grid() >= 192
}

/// Whether the transforms keep the accuracy of an image, a result's gradient or a weight.
///
/// They add terms that later cancel, so the error of a result is relative to the largest element of its window times the
/// largest tap, even where that element meets a tap of 0, and an infinity becomes NaN. So no element may be near overflow,
/// or far above the lower quartile of the nonzero ones, which a sample estimates.
pub(super) fn is_well_scaled<T: Real>(isa: Isa, elements: Source<T>) -> bool {
    /// The error in `f32` then stays below a thousandth of a typical term.
    const MAX_RATIO: f64 = (1 << 14) as f64;
    const MAX_MAGNITUDE: f64 = (1u64 << 48) as f64;
    let mut sample: ArrayVec<f64, SAMPLE_SIZE> = sample_magnitudes(elements).filter(|&x| x != 0.0).collect();
    sample.sort_unstable_by(f64::total_cmp);
    let limit = sample
        .get(sample.len() / 4)
        .map_or(MAX_MAGNITUDE, |quartile| MAX_MAGNITUDE.min(quartile * MAX_RATIO));
    lane::find_max_magnitude(isa, elements) <= limit
}

/// As [`is_well_scaled`]. A weight with a mask is rejected too, so that a masked tap contributes exactly nothing.
pub(super) fn is_weight_well_scaled<T: Real>(isa: Isa, weight: Source<T>) -> bool {
    sample_magnitudes(weight).all(|magnitude| magnitude != 0.0) && is_well_scaled(isa, weight)
}

/// Steps through `elements` by the golden ratio, which falls in step with no channel, row or tap.
fn sample_magnitudes<T: Real>(elements: Source<T>) -> impl Iterator<Item = f64> {
    (1..=SAMPLE_SIZE as u64).map(move |number| {
        let fraction = number.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        elements.get(((u128::from(fraction) * elements.len() as u128) >> 64) as usize).wide().abs()
    })
}

pub(super) fn forward<T: Real>(
    stage: &mut Stage<T>,
    weight: Weight<T>,
    bias: Option<Source<T>>,
    y: RowsMut<T>,
) {
    let (isa, frame, [filters, spare]) = (stage.isa, stage.frame, &mut *stage.spares);
    let filters = transformed_filters(isa, frame, weight, filters);
    for (index, tiles) in Tiles::blocks(frame, y.starts).enumerate() {
        let (cells, results) = tiles.points(spare);
        tiles.lift(isa, stage.cells.source(), cells);
        for (point, packed) in
            panels(stage.packed, POINTS, weight.is_new && index == 0).iter_mut().enumerate()
        {
            tiles.fetch(stage.upcoming, point);
            let product =
                Product::new(cells.read(point), filters.read(point), results.write(point), Write::Overwrite);
            product.run(isa, Some(packed), stage.products);
        }
        let from = (results.data.source(), y.data);
        transform::<T, Results>(
            isa,
            from,
            tiles.each(|tile| (results.of(tile), tile.results)),
            frame.outputs,
            bias,
            y.write,
        );
    }
}

/// Adds the gradient of the cells to the stage.
pub(super) fn spread<T: Real>(stage: &mut Stage<T>, weight: Weight<T>, dy: Rows<T>) {
    let (isa, frame, [filters, spare]) = (stage.isa, stage.frame, &mut *stage.spares);
    let filters = transformed_filters(isa, frame, weight, filters);
    for (index, tiles) in Tiles::blocks(frame, dy.starts).enumerate() {
        let (cells, results) = tiles.points(spare);
        tiles.pull_back(isa, dy.data, results);
        for (point, packed) in
            panels(stage.packed, POINTS, weight.is_new && index == 0).iter_mut().enumerate()
        {
            tiles.fetch(stage.upcoming, point);
            let product = Product::new(
                results.read(point),
                filters.read(point).t(),
                cells.write(point),
                Write::Overwrite,
            );
            product.run(isa, Some(packed), stage.products);
        }
        let from = (cells.data.source(), stage.cells);
        transform::<T, Adjoint<Cells>>(
            isa,
            from,
            tiles.each(|tile| (cells.of(tile), tile.cells)),
            frame.depth,
            None,
            Write::Add,
        );
    }
}

/// Adds up the gradient of the transformed filters, from the first call on.
pub(super) fn correlate<T: Real>(stage: &mut Stage<T>, dy: Rows<T>, is_first: bool) {
    let (isa, frame, [filters, spare]) = (stage.isa, stage.frame, &mut *stage.spares);
    let filters = Points::of_filters(frame, filters);
    for (index, tiles) in Tiles::blocks(frame, dy.starts).enumerate() {
        let (cells, results) = tiles.points(spare);
        tiles.lift(isa, stage.cells.source(), cells);
        tiles.pull_back(isa, dy.data, results);
        let write = if is_first && index == 0 { Write::Overwrite } else { Write::Add };
        for point in 0..POINTS {
            tiles.fetch(stage.upcoming, point);
            Product::new(cells.read(point).t(), results.read(point), filters.write(point), write).run(
                isa,
                None,
                stage.products,
            );
        }
    }
}

/// Transforms what [`correlate`] has added up to the gradient of the weight, and adds that to `sums`.
pub(super) fn add_weight_gradient<T: Real>(stage: &mut Stage<T>, sums: Sink<T>) {
    let (filters, len) =
        (Points::of_filters(stage.frame, &mut stage.spares[0]), stage.frame.depth * stage.frame.outputs);
    let squares = [(filters.square(0), Square::dense(3, len))].into_iter();
    transform::<T, Adjoint<Filter>>(stage.isa, (filters.data.source(), sums), squares, len, None, Write::Add);
}

fn transformed_filters<'a, T: Real>(
    isa: Isa,
    frame: &Frame,
    weight: Weight<T>,
    buffer: &'a mut Buffer,
) -> Points<'a, T> {
    let (filters, len) = (Points::of_filters(frame, buffer), frame.depth * frame.outputs);
    if weight.is_new {
        let squares = [(Square::dense(3, len), filters.square(0))].into_iter();
        transform::<T, Filter>(isa, (weight.data, filters.data), squares, len, None, Write::Overwrite);
    }
    filters
}

/// A matrix for each of the 16 points.
#[derive(Clone, Copy)]
struct Points<'a, T> {
    data: Sink<'a, T>,
    shape: (usize, usize),
}

impl<'a, T: Real> Points<'a, T> {
    /// The distance between matrices, which keeps a tile's points in different sets.
    fn step((rows, columns): (usize, usize)) -> usize {
        odd_pitch(rows * columns, MAX_LANES)
    }

    fn of_filters(frame: &Frame, buffer: &'a mut Buffer) -> Self {
        let shape = (frame.depth, frame.outputs);
        Points { data: buffer.reopen(POINTS * Self::step(shape)), shape }
    }

    fn write(self, point: usize) -> Matrix<'a, Sink<'a, T>> {
        Matrix::row_major(self.data, point * Self::step(self.shape), self.shape)
    }

    fn read(self, point: usize) -> Matrix<'a, Source<'a, T>> {
        self.write(point).source()
    }

    #[inline(always)]
    fn square(self, row: usize) -> Square {
        Square { start: row * self.shape.1, ..Square::dense(4, Self::step(self.shape)) }
    }

    #[inline(always)]
    fn of(self, tile: Tile) -> Square {
        self.square(tile.number)
    }
}

/// Some tiles of the staged images, counted through all of those.
#[derive(Clone, Copy)]
struct Tiles<'a> {
    frame: &'a Frame,
    /// Where the result of each image starts.
    images: &'a [usize],
    first: usize,
    len: usize,
    /// Which block this is, of how many.
    block: (usize, usize),
}

#[derive(Clone, Copy)]
struct Tile {
    /// Within its block.
    number: usize,
    cells: Square,
    results: Square,
}

impl<'a> Tiles<'a> {
    fn blocks(frame: &'a Frame, images: &'a [usize]) -> impl Iterator<Item = Self> {
        let all = frame.slides.iter().fold(images.len(), |tiles, slide| tiles * slide.count.div_ceil(2));
        let size = all.div_ceil(all.div_ceil(BLOCK));
        (0..all).step_by(size).map(move |first| Tiles {
            frame,
            images,
            first,
            len: size.min(all - first),
            block: (first / size, all.div_ceil(size)),
        })
    }

    /// Asks for the share of `upcoming` that goes with one product.
    fn fetch<T: Real>(self, upcoming: Upcoming<T>, point: usize) {
        upcoming.fetch(self.block.0 * POINTS + point, self.block.1 * POINTS);
    }

    /// Room for the points of these tiles' cells, and of their results.
    fn points<T: Real>(self, buffer: &mut Buffer) -> (Points<'_, T>, Points<'_, T>) {
        let shapes = [self.frame.depth, self.frame.outputs].map(|channels| (self.len, channels));
        let [first, second] = shapes.map(|shape| POINTS * Points::<T>::step(shape));
        let data = buffer.scratch(first + second);
        (
            Points { data: data.range(0, first), shape: shapes[0] },
            Points { data: data.range(first, second), shape: shapes[1] },
        )
    }

    #[inline(always)]
    fn each<R>(self, visit: impl Fn(Tile) -> R) -> impl Iterator<Item = R> {
        let &Frame { slides: [ref rows, ref columns], depth, outputs, pitch, size, .. } = self.frame;
        let (down, along) = (rows.count.div_ceil(2), columns.count.div_ceil(2));
        let (mut image, mut row, mut column) =
            (self.first / (down * along), self.first / along % down * 2, self.first % along * 2);
        (0..self.len).map(
            #[inline(always)]
            move |number| {
                let cells = Square {
                    start: image * size + row * pitch + column * depth,
                    steps: [pitch, depth],
                    size: [4; 2],
                };
                let start = self.images[image] + (row * columns.count + column) * outputs;
                let results = Square {
                    start,
                    steps: [columns.count * outputs, outputs],
                    size: [rows.count - row, columns.count - column],
                };
                (image, row, column) = match () {
                    _ if column + 2 < columns.count => (image, row, column + 2),
                    _ if row + 2 < rows.count => (image, row + 2, 0),
                    _ => (image + 1, 0, 0),
                };
                visit(Tile { number, cells, results })
            },
        )
    }

    /// Takes the staged `cells` to their points.
    fn lift<T: Real>(self, isa: Isa, cells: Source<T>, points: Points<T>) {
        let squares = self.each(|tile| (tile.cells, points.of(tile)));
        transform::<T, Cells>(isa, (cells, points.data), squares, self.frame.depth, None, Write::Overwrite);
    }

    /// Takes the gradient of the results back to that of their points.
    fn pull_back<T: Real>(self, isa: Isa, dy: Source<T>, points: Points<T>) {
        let squares = self.each(|tile| (tile.results, points.of(tile)));
        transform::<T, Adjoint<Results>>(
            isa,
            (dy, points.data),
            squares,
            self.frame.outputs,
            None,
            Write::Overwrite,
        );
    }
}
