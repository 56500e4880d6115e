//! The stage: a few images, channels last, each in a frame of zeros.
//!
//! There, element `(pixel, tap)` of the im2col matrix lies at the pixel's offset plus the tap's, with no test for
//! the border. A method that needs no padding uses an image with its channels last where it lies.

use std::ops::Range;

use crate::buffer::CACHE_LINE;
use crate::crew::Desk;
use crate::image::Slide;
use crate::product::{Axis, Matrix, Packed, Workspace};
use crate::{Buffer, Isa, Layout, Real, Room, Rows, RowsMut, Sink, Source, Transfer, Write};

/// Small images are staged together until they have this many pixels, so that a product has rows enough.
const LEAST_PIXELS: usize = 192;
/// But no more than this many elements, as a long stride can give a large frame a small grid.
const MOST_ELEMENTS: usize = 1 << 17;
/// More of an operand than this, fetched ahead, would drive what is in use from the cache.
const MOST_UPCOMING: usize = 1 << 15;

/// The geometry of one staged image.
#[derive(Clone)]
pub(super) struct Frame {
    pub slides: [Slide; 2],
    pub groups: usize,
    /// If each output reads one channel, that channel is staged once for each of its outputs.
    pub is_depthwise: bool,
    /// Whether an image is used where it lies: its channels are last, and the filter is depthwise or of one pixel.
    pub is_in_place: bool,
    /// The channels of a staged pixel, of one group's share of it, and of a result.
    pub channels: usize,
    pub depth: usize,
    pub outputs: usize,
    /// The elements of a row, and of the whole frame.
    pub pitch: usize,
    pub size: usize,
    /// Whether every element of the image is staged.
    pub covers_image: bool,
    /// Where the cells that are staged start, in the image and in the frame.
    corners: (usize, usize),
    inward: Transfer,
    outward: Transfer,
}

impl Frame {
    pub fn new(image: &Layout, slides: [Slide; 2], outputs: usize, groups: usize) -> Self {
        let (&[inputs, ..], &[channel_step, row_step, column_step]) = (image.shape(), image.strides()) else {
            panic!("an image has three axes")
        };
        let is_depthwise = groups > 1 && groups == inputs;
        let copies = if is_depthwise { outputs / inputs } else { 1 };
        // Winograd's method takes windows in pairs.
        let [rows, columns] =
            slides.each_ref().map(|slide| slide.reach() + if slide.size == 3 { slide.count % 2 } else { 0 });
        let (channels, pitch) = (inputs * copies, columns * inputs * copies);
        let [(top, height), (left, width)] =
            slides.each_ref().map(|slide| (slide.visible.start, slide.reached().len()));
        let shape = [height, width, inputs, copies].into_iter();
        let from: Layout = shape.clone().zip([row_step, column_step, channel_step, 0]).collect();
        let to: Layout = shape.zip([pitch, channels, copies, 1]).collect();
        let [above, beside] = slides.each_ref().map(|slide| slide.before.max(0) as usize);
        let corners = (top * row_step + left * column_step, above * pitch + beside * channels);
        let is_pixelwise = groups == 1 && slides.iter().all(|slide| slide.size == 1 && slide.tiles());
        let is_in_place =
            (is_pixelwise || (is_depthwise && copies == 1)) && image.permuted(&[1, 2, 0]).is_contiguous();
        Frame {
            slides,
            groups,
            is_depthwise,
            is_in_place,
            channels,
            depth: inputs / groups,
            outputs,
            pitch: if is_in_place { image.shape()[2] * channels } else { pitch },
            size: if is_in_place { 0 } else { rows * pitch },
            covers_image: [height, width] == image.shape()[1..] && channels > 0,
            corners: if from.size() == 0 { (0, 0) } else { corners },
            inward: Transfer::new(&from, &to, 1.0),
            outward: Transfer::new(&to, &from, 1.0),
        }
    }

    /// The pixels of a result.
    pub fn grid(&self) -> usize {
        self.slides[0].count * self.slides[1].count
    }

    pub fn result_size(&self) -> usize {
        self.grid() * self.outputs
    }

    /// The products that make one element of a result.
    pub fn terms(&self) -> usize {
        self.slides[0].size * self.slides[1].size * self.depth
    }

    pub fn weight_size(&self) -> usize {
        self.terms() * self.outputs
    }

    /// How many images are staged together.
    fn crowd(&self) -> usize {
        let wanted = if self.is_depthwise { 1 } else { LEAST_PIXELS.div_ceil(self.grid()) };
        wanted.min(MOST_ELEMENTS / self.size.max(1)).max(1)
    }

    /// The runs of images to stage together, each with whether its `key` differs from the last run's.
    pub fn crowds<Key: PartialEq>(
        &self,
        images: usize,
        key: impl Fn(usize) -> Key,
    ) -> impl Iterator<Item = (Range<usize>, bool)> {
        let (crowd, mut next) = (self.crowd(), 0);
        std::iter::from_fn(move || {
            let (first, most) = (next, images.min(next + crowd));
            next = (first..most).find(|&image| key(image) != key(first)).unwrap_or(most);
            (first < images).then(|| (first..next, first == 0 || key(first - 1) != key(first)))
        })
    }

    /// Images with the results' grid and these `channels`, as a matrix with a row for each pixel.
    pub fn pixels<'a, Data>(
        &self,
        (data, images): (Data, &'a [usize]),
        channels: usize,
        list: &'a mut Vec<usize>,
    ) -> Matrix<'a, Data> {
        let (start, rows) =
            match images.array_windows().all(|&[this, next]| next == this + self.grid() * channels) {
                true => (images[0], Axis::strided((images.len() * self.grid(), channels))),
                false => (0, Axis::Listed(Layout::from_iter([(self.grid(), channels)]).spread(images, list))),
            };
        Matrix { data, start, rows, columns: Axis::strided((channels, 1)) }
    }
}

/// The weight of the staged images, and whether the last ones had another.
#[derive(Clone, Copy)]
pub(super) struct Weight<'a, T> {
    pub data: Source<'a, T>,
    pub is_new: bool,
}

/// The operands of the images that are staged next, each with the span of an image.
///
/// A method asks for them bit by bit as it computes. Otherwise it would wait for memory and compute by turns.
#[derive(Clone, Copy)]
pub(super) struct Upcoming<'a, T>([(Rows<'a, T>, usize); 2]);

impl<'a, T: Real> Upcoming<'a, T> {
    pub fn none() -> Self {
        Upcoming([(Rows { data: Source::default(), starts: &[] }, 0); 2])
    }

    /// As many images as `staged` has, after those.
    pub fn after(staged: &Range<usize>, operands: [(Rows<'a, T>, usize); 2]) -> Self {
        Upcoming(operands.map(|(rows, span)| {
            let count = if staged.len() * span <= MOST_UPCOMING { staged.len() } else { 0 };
            (rows.some(staged.end..rows.starts.len().min(staged.end + count)), span)
        }))
    }

    /// Asks for one of several equal parts.
    #[inline(always)]
    pub fn fetch(self, part: usize, parts: usize) {
        let line = CACHE_LINE / size_of::<T>();
        for (rows, span) in self.0 {
            let lines = span.div_ceil(line * parts);
            for start in rows.starts {
                (part * lines..(part + 1) * lines).for_each(|at| rows.data.prefetch_far(start + at * line));
            }
        }
    }
}

/// One thread's stage, with the working memory of the methods.
pub(super) struct Stage<'a, T> {
    pub isa: Isa,
    pub frame: &'a Frame,
    pub cells: Sink<'a, T>,
    /// Where each window starts.
    pub pixels: &'a [usize],
    /// Where the first group's terms lie in a window, in the order of the weight's rows.
    pub taps: &'a [usize],
    pub lists: [&'a mut Vec<usize>; 2],
    pub spares: &'a mut [Buffer; 2],
    pub products: &'a mut Workspace,
    pub packed: &'a mut Vec<Packed>,
    pub upcoming: Upcoming<'a, T>,
}

impl<'a, T: Real> Stage<'a, T> {
    /// A stage of zeros for a call on this many images, and the desk's buffer for sums.
    pub fn new(isa: Isa, frame: &'a Frame, desk: &'a mut Desk, images: usize) -> (Self, &'a mut Buffer) {
        let Desk { lists: [pixels, taps, first, second], stage, sums, spares, products, packed, .. } = desk;
        let (Frame { slides: [rows, columns], channels, depth, pitch, size, .. }, crowd) =
            (frame, frame.crowd().min(images));
        let cells = stage.scratch(crowd * size).range(0, crowd * size);
        cells.fill(T::default());
        pixels.clear();
        for image in (0..crowd).filter(|_| !frame.is_in_place && !frame.is_depthwise) {
            pixels.make_room(frame.grid());
            for row in (0..rows.count).map(|row| image * size + rows.start(row) * pitch) {
                pixels.extend((0..columns.count).map(|column| row + columns.start(column) * channels));
            }
        }
        let window =
            [(rows.size, rows.dilation * pitch), (columns.size, columns.dilation * channels), (*depth, 1)];
        let taps = Layout::from_iter(window).spread(&[0], taps);
        let upcoming = Upcoming::none();
        (
            Stage {
                isa,
                frame,
                cells,
                pixels,
                taps,
                lists: [first, second],
                spares,
                products,
                packed,
                upcoming,
            },
            sums,
        )
    }

    pub fn load(&self, x: Rows<T>) {
        let Frame { size, corners, inward, is_in_place, .. } = self.frame;
        for image in (0..x.starts.len()).filter(|_| !is_in_place) {
            let staged =
                RowsMut { data: self.cells, starts: &[image * size + corners.1], write: Write::Overwrite };
            inward.run(self.isa, x.some(image..image + 1).skip(corners.0), staged);
        }
    }

    /// The adjoint of [`load`](Self::load). It leaves zeros behind.
    pub fn unload(&self, dx: RowsMut<T>) {
        let Frame { size, corners, outward, is_in_place, .. } = self.frame;
        for image in (0..dx.starts.len()).filter(|_| !is_in_place) {
            let staged = Rows { data: self.cells.source(), starts: &[image * size + corners.1] };
            outward.run(self.isa, staged, dx.some(image..image + 1).skip(corners.0));
        }
        self.cells.fill(T::default());
    }

    /// Returns the frame of each of the first `count` images that are loaded.
    pub fn iter_frames(&self, count: usize) -> impl Iterator<Item = Source<'a, T>> {
        (0..count).map(|image| self.cells.source().range(image * self.frame.size, self.frame.size))
    }

    /// The cells of the only image of `x`, once it is loaded, from the first that is staged on.
    pub fn cells_of(&self, x: Rows<'a, T>) -> Source<'a, T> {
        let Frame { corners, is_in_place, .. } = *self.frame;
        let (cells, first) =
            if is_in_place { (x.data, x.starts[0] + corners.0) } else { (self.cells.source(), corners.1) };
        cells.range(first, cells.len() - first)
    }

    /// Where their gradient goes, before it is unloaded.
    pub fn gradient_of(&self, dx: RowsMut<'a, T>) -> (Sink<'a, T>, Write) {
        let Frame { corners, is_in_place, .. } = *self.frame;
        let (cells, first, write) = if is_in_place {
            (dx.data, dx.starts[0] + corners.0, dx.write)
        } else {
            (self.cells, corners.1, Write::Overwrite)
        };
        (cells.cells()[first..].into(), write)
    }

    /// Where each window of this many images starts.
    pub fn windows(&self, images: &[usize]) -> &'a [usize] {
        &self.pixels[..images.len() * self.frame.grid()]
    }
}

/// The packed parts of a weight, which are forgotten if it `is_new`.
pub(super) fn panels(packed: &mut Vec<Packed>, count: usize, is_new: bool) -> &mut [Packed] {
    packed.resize_with(count.max(packed.len()), Packed::default);
    packed.iter_mut().take(count).filter(|_| is_new).for_each(Packed::retire);
    &mut packed[..count]
}
