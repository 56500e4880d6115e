//! Convolution, without an im2col matrix.
//!
//! A few images at a time are copied to a [`stage`], in their padding, and a [`Method`] works from there. A layer with few
//! outputs has a [`planar`] stage instead.

mod depthwise;
mod direct;
mod planar;
mod stage;
mod transform;
mod winograd;

use std::ops::Range;

use depthwise::Classes;
use planar::Planar;
use stage::{Frame, Stage, Upcoming, Weight};

use super::Slide;
use crate::crew::Desk;
use crate::{Buffer, Crew, Isa, Layout, Real, Rows, RowsMut, Sink, Source, Transfer, Write, lane};

/// How many multiply-adds take as long as streaming one element.
const PRODUCTS_PER_ELEMENT: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Direct,
    Depthwise,
    Winograd,
}

impl Method {
    /// Returns this method, or the direct one if this would lose the accuracy of `images`.
    fn restrict_to<'a, T: Real>(self, isa: Isa, mut images: impl Iterator<Item = Source<'a, T>>) -> Self {
        if self != Method::Winograd || images.all(|image| winograd::is_well_scaled(isa, image)) {
            self
        } else {
            Method::Direct
        }
    }
}

/// Chooses the method for each run of images, since Winograd's suits only well-scaled operands.
struct MethodSelector {
    isa: Isa,
    fastest: Method,
    /// The fastest method that suits the latest weight, and the method of the latest run.
    for_weight: Method,
    latest: Method,
}

impl MethodSelector {
    fn new(isa: Isa, fastest: Method) -> Self {
        MethodSelector { isa, fastest, for_weight: fastest, latest: fastest }
    }

    /// Returns the method for `images` and `weight`. After a change of method the weight is new, so that it is packed again.
    fn select<'a, T: Real>(
        &mut self,
        weight: &mut Weight<T>,
        images: impl Iterator<Item = Source<'a, T>>,
    ) -> Method {
        if weight.is_new && self.fastest == Method::Winograd {
            let is_accurate = winograd::is_weight_well_scaled(self.isa, weight.data);
            self.for_weight = if is_accurate { Method::Winograd } else { Method::Direct };
        }
        let method = self.for_weight.restrict_to(self.isa, images);
        weight.is_new |= std::mem::replace(&mut self.latest, method) != method;
        method
    }
}

/// The three products among an image `x`, a weight and a result `y`.
///
/// `x` is `[C, H, W]` in any layout. The weight is `[kh, kw, C/groups, O]` and `y` is `[nh, nw, O]`, both
/// contiguous. Every operand has a row for each image.
#[derive(Clone)]
pub struct Convolution {
    frame: Frame,
    planar: Option<Planar>,
    classes: Classes,
    /// From a result to its bias.
    sum_pixels: Transfer,
    image_span: usize,
    may_subtract: bool,
}

impl Convolution {
    /// Plans the products for an image of this layout.
    pub fn new(image: &Layout, slides: [Slide; 2], outputs: usize, groups: usize) -> Self {
        let frame = Frame::new(image, slides, outputs, groups);
        let [result, bias] = [outputs, 0].map(|step| Layout::from_iter([(frame.grid(), step), (outputs, 1)]));
        Convolution {
            planar: Planar::of(image, &frame),
            frame,
            classes: Classes::default(),
            sum_pixels: Transfer::new(&result, &bias, 1.0),
            image_span: image.span(),
            may_subtract: true,
        }
    }

    /// The same products as plain sums, so that terms of one sign give a result of that sign.
    pub fn without_cancellation(&self) -> Self {
        Convolution { may_subtract: false, ..self.clone() }
    }

    /// Whether [`input_gradient`](Self::input_gradient) writes every element. If not, it can only add.
    pub fn covers_image(&self) -> bool {
        self.frame.covers_image
    }

    /// `y = x ⋆ weight + bias`. With a bias, `y` must be overwritten.
    pub fn forward<T: Real>(
        &self,
        isa: Isa,
        crew: &mut Crew,
        [x, weight]: [Rows<T>; 2],
        bias: Option<Rows<T>>,
        y: RowsMut<T>,
    ) {
        let (frame, method, has_bias) = (&self.frame, self.method(weight.starts), bias.is_some());
        let bias = bias.map_or((weight, 0), |bias| (bias, frame.outputs));
        let inputs = [(x, self.image_span), (weight, frame.weight_size()), bias];
        crew.share(self.cost(), inputs, [(y, frame.result_size())], |desk, _, [x, weight, bias], [y]| {
            let bias_of = |image| has_bias.then(|| bias.row(image, frame.outputs));
            if let Some(planar) = self.planar::<T>(isa) {
                let (mut planes, _) = planar.planes(isa, desk);
                for image in 0..x.starts.len() {
                    planes.upcoming = self.after(&(image..image + 1), x, y.rows());
                    planes.load(x.some(image..image + 1));
                    let (weight, result) =
                        (weight.row(image, frame.weight_size()), y.row(image, frame.result_size()));
                    planes.forward(weight, bias_of(image), result, y.write);
                }
                return;
            }
            let (mut stage, _) = Stage::new(isa, frame, desk, y.starts.len());
            let mut selector = MethodSelector::new(isa, method);
            for (images, is_new) in
                frame.crowds(y.starts.len(), |image| (weight.starts[image], bias.starts[image]))
            {
                stage.upcoming = self.after(&images, x, y.rows());
                let mut weight = Weight { data: weight.row(images.start, frame.weight_size()), is_new };
                let (bias, x, y) = (bias_of(images.start), x.some(images.clone()), y.some(images));
                stage.load(x);
                match selector.select(&mut weight, stage.iter_frames(x.starts.len())) {
                    Method::Direct => direct::forward(&mut stage, x, weight, bias, y),
                    Method::Depthwise => {
                        let (inputs, y) =
                            ([stage.cells_of(x), weight.data], (y.row(0, frame.result_size()), y.write));
                        depthwise::forward((&stage, &self.classes), inputs, bias, y);
                    }
                    Method::Winograd => winograd::forward(&mut stage, weight, bias, y),
                }
            }
        });
    }

    /// The adjoint for `x`, which is the transposed convolution. Each pixel of `dy` is spread over its window.
    pub fn input_gradient<T: Real>(
        &self,
        isa: Isa,
        crew: &mut Crew,
        [dy, weight]: [Rows<T>; 2],
        dx: RowsMut<T>,
    ) {
        let (frame, method) = (&self.frame, self.method(weight.starts));
        let inputs = [(dy, frame.result_size()), (weight, frame.weight_size())];
        crew.share(self.cost(), inputs, [(dx, self.image_span)], |desk, _, [dy, weight], [dx]| {
            let (mut stage, _) = Stage::new(isa, frame, desk, dy.starts.len());
            let mut selector = MethodSelector::new(isa, method);
            for (images, is_new) in frame.crowds(dy.starts.len(), |image| weight.starts[image]) {
                stage.upcoming = self.after(&images, dx.rows(), dy);
                let mut weight = Weight { data: weight.row(images.start, frame.weight_size()), is_new };
                let (dy, dx) = (dy.some(images.clone()), dx.some(images));
                match selector.select(&mut weight, self.iter_results(dy)) {
                    Method::Direct if frame.is_in_place => direct::project_back(&mut stage, weight, dy, dx),
                    Method::Direct => direct::spread(&mut stage, weight, dy),
                    Method::Depthwise => {
                        let inputs = [dy.row(0, frame.result_size()), weight.data];
                        depthwise::spread((&stage, &self.classes), inputs, stage.gradient_of(dx));
                    }
                    Method::Winograd => winograd::spread(&mut stage, weight, dy),
                }
                stage.unload(dx);
            }
        });
    }

    /// The adjoint for the weight. Neighbouring images that have the same one are summed before it is written.
    ///
    /// The gradient of a `bias` that all the images share is added to on the way, while `dy` is in the cache.
    pub fn weight_gradient<T: Real>(
        &self,
        isa: Isa,
        crew: &mut Crew,
        [x, dy]: [Rows<T>; 2],
        gradient: RowsMut<T>,
        bias: Option<Sink<T>>,
    ) {
        let (frame, size, has_bias, mut next) = (&self.frame, self.frame.weight_size(), bias.is_some(), 0);
        for run in gradient.starts.chunk_by(|a, b| a == b) {
            let (images, method) = (next..next + run.len(), self.method(run));
            next = images.end;
            let (inputs, mut planar) = ([x, dy].map(|rows| rows.some(images.clone())), self.planar::<T>(isa));
            let mut desks = self.sum_weight_gradient(isa, crew, (planar, method), inputs, has_bias);
            // The planar form also multiplies pixels by the zeros between rows of results, which spreads a NaN to all taps.
            let is_finite =
                |desk: &Desk| desk.sums.as_slice::<T>()[..size].iter().all(|sum| sum.wide().is_finite());
            if planar.is_some() && !desks.iter().all(is_finite) {
                planar = None;
                desks = self.sum_weight_gradient(isa, crew, (planar, method), inputs, has_bias);
            }
            let total = gradient.some(images.start..images.start + 1).for_adding(size);
            let turned = planar.map(|_| {
                let shape = [frame.terms(), frame.outputs];
                Transfer::new(&Layout::dense(&shape, &[1, 0]), &Layout::contiguous(&shape), 1.0)
            });
            for sums in desks.iter().map(|desk| Source::from(desk.sums.as_slice::<T>())) {
                turned.as_ref().unwrap_or(&Transfer::copy(size)).run(
                    isa,
                    Rows { data: sums, starts: &[0] },
                    total,
                );
                if let Some(bias) = bias {
                    lane::affine(
                        isa,
                        sums.range(size, frame.outputs),
                        T::of(1.0),
                        T::default(),
                        bias,
                        Write::Add,
                    );
                }
            }
        }
    }

    /// Leaves a part of the gradients of the weight and the bias in the `sums` of each thread.
    fn sum_weight_gradient<'a, T: Real>(
        &self,
        isa: Isa,
        crew: &'a mut Crew,
        (planar, method): (Option<&Planar>, Method),
        [x, dy]: [Rows<T>; 2],
        has_bias: bool,
    ) -> &'a [Desk] {
        let inputs = [(x, self.image_span), (dy, self.frame.result_size())];
        crew.share(self.cost(), inputs, [], |desk, _, [x, dy], []| {
            let Some(planar) = planar else {
                return self.correlate(
                    Stage::new(isa, &self.frame, desk, x.starts.len()),
                    method,
                    [x, dy],
                    has_bias,
                );
            };
            let (mut planes, sums) = planar.planes(isa, desk);
            let sums = self.zeroed(sums);
            for (image, result) in self.iter_results(dy).enumerate() {
                planes.upcoming = self.after(&(image..image + 1), x, dy);
                planes.load(x.some(image..image + 1));
                planes.correlate(result, sums);
            }
        })
    }

    fn iter_results<'a, T: Real>(&self, results: Rows<'a, T>) -> impl Iterator<Item = Source<'a, T>> {
        (0..results.starts.len()).map(move |image| results.row(image, self.frame.result_size()))
    }

    /// Leaves the gradient of the weight in `sums`, and after it that of the bias.
    fn correlate<T: Real>(
        &self,
        (mut stage, sums): (Stage<T>, &mut Buffer),
        method: Method,
        [x, dy]: [Rows<T>; 2],
        has_bias: bool,
    ) {
        let (frame, sums) = (&self.frame, self.zeroed(sums));
        let mut has_used_winograd = false;
        for (images, _) in frame.crowds(x.starts.len(), |_| ()) {
            stage.upcoming = self.after(&images, x, dy);
            let (x, dy) = (x.some(images.clone()), dy.some(images));
            stage.load(x);
            match method
                .restrict_to(stage.isa, stage.iter_frames(x.starts.len()).chain(self.iter_results(dy)))
            {
                Method::Direct => direct::correlate(&mut stage, x, dy, sums),
                Method::Depthwise => {
                    let inputs = [stage.cells_of(x), dy.row(0, frame.result_size())];
                    depthwise::correlate((&stage, &self.classes), inputs, sums);
                }
                Method::Winograd => {
                    winograd::correlate(&mut stage, dy, !std::mem::replace(&mut has_used_winograd, true))
                }
            }
            for image in (0..dy.starts.len()).filter(|_| has_bias) {
                let bias = RowsMut { data: sums, starts: &[frame.weight_size()], write: Write::Add };
                self.sum_pixels.run(stage.isa, dy.some(image..image + 1), bias);
            }
        }
        if has_used_winograd {
            winograd::add_weight_gradient(&mut stage, sums);
        }
    }

    /// The images and results that come after those in hand.
    fn after<'a, T: Real>(
        &self,
        in_hand: &Range<usize>,
        images: Rows<'a, T>,
        results: Rows<'a, T>,
    ) -> Upcoming<'a, T> {
        Upcoming::after(in_hand, [(images, self.image_span), (results, self.frame.result_size())])
    }

    /// Zeros for the gradients of a weight and a bias.
    fn zeroed<'a, T: Real>(&self, buffer: &'a mut Buffer) -> Sink<'a, T> {
        let len = self.frame.weight_size() + self.frame.outputs;
        let sums = buffer.scratch(len).range(0, len);
        sums.fill(T::default());
        sums
    }

    /// The planar form, which serves the result and the weight's gradient, if it is the fastest.
    fn planar<T: Real>(&self, isa: Isa) -> Option<&Planar> {
        self.planar.as_ref().filter(|planar| planar.pays::<T>(isa))
    }

    /// The fastest method for images whose weights start at these offsets.
    fn method(&self, weights: &[usize]) -> Method {
        let images_of_a_weight = weights.chunk_by(|a, b| a == b).next().map_or(0, <[_]>::len);
        if self.frame.is_depthwise {
            Method::Depthwise
        } else if self.may_subtract && winograd::pays(&self.frame, images_of_a_weight) {
            Method::Winograd
        } else {
            Method::Direct
        }
    }

    fn cost(&self) -> usize {
        self.frame.result_size().saturating_mul(1 + self.frame.terms() / PRODUCTS_PER_ELEMENT)
    }
}
