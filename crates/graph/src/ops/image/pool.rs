//! Max and average pooling.

use lockgrad_kernels::image::{MaxPool, Slide};

use super::{Sides, Window};
use crate::error::require;
use crate::ir::{ArgMaxRule, AxisMap, Images, LoweredOp, Primitive, TensorType};
use crate::op::{Op, VjpContext};
use crate::{Fault, Var};

/// The settings of a pooling. A [`Window`] converts into them, and so does a size, as [`Window::tiles`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pool {
    /// It may pad by half its size at most.
    pub window: Window,
    /// Whether an average counts the padding as zeros, which it does by default, or leaves it out.
    pub count_include_pad: bool,
}

impl From<Window> for Pool {
    fn from(window: Window) -> Self {
        Pool { window, count_include_pad: true }
    }
}

impl<Size: Sides> From<Size> for Pool {
    fn from(size: Size) -> Self {
        Window::tiles(size).into()
    }
}

impl Var<'_> {
    /// As [`max_pool2d`](Self::max_pool2d), for `[C, L]` or `[N, C, L]`.
    #[track_caller]
    pub fn max_pool1d(self, pool: impl Into<Pool>) -> Self {
        self.max_pool(pool.into().window, 1)
    }

    /// The greatest cell of each window, from `[C, H, W]` to `[C, nh, nw]`, or for a batch of those. Padding never
    /// wins, NaN always does, and the first of equals takes the gradient.
    ///
    /// A bare size is also the stride, whereas a [`Window`] has a stride of 1 unless it is given another.
    ///
    /// ```
    /// # use lockgrad_graph::{Graph, Window};
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// let image = g.constant(&array![[[1.0, 5.0, 2.0, 0.0], [3.0, 4.0, 8.0, 7.0]]]);
    /// assert_eq!(image.max_pool2d(2).elements()?, [5.0, 8.0]);
    /// assert_eq!(image.max_pool2d(Window::new(2)).elements()?, [5.0, 8.0, 8.0]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn max_pool2d(self, pool: impl Into<Pool>) -> Self {
        self.max_pool(pool.into().window, 2)
    }

    /// As [`avg_pool2d`](Self::avg_pool2d), for `[C, L]` or `[N, C, L]`.
    #[track_caller]
    pub fn avg_pool1d(self, pool: impl Into<Pool>) -> Self {
        self.avg_pool("avg_pool1d", pool.into(), 1)
    }

    /// The mean of each window, with the shapes and strides of [`max_pool2d`](Self::max_pool2d).
    #[track_caller]
    pub fn avg_pool2d(self, pool: impl Into<Pool>) -> Self {
        self.avg_pool("avg_pool2d", pool.into(), 2)
    }

    /// The means of a grid of this `size`, from `[C, H, W]` to `[C, size[0], size[1]]`, or for a batch of those. Of `n`
    /// windows over `L` cells, number `i` runs from `⌊i·L/n⌋` to `⌈(i + 1)·L/n⌉`.
    #[track_caller]
    pub fn adaptive_avg_pool2d(self, size: impl Sides) -> Self {
        let size = size.sides();
        self.resample_image("adaptive_avg_pool2d", 2, &|_| Ok(size.map(|len| AxisMap::Adaptive { len })))
    }

    #[track_caller]
    fn max_pool(self, window: Window, spatial: usize) -> Self {
        self.graph.record(
            &Max { window: window.over(spatial), spatial },
            &[self.with_channels_last(spatial)],
            &[],
        )
    }

    /// A window's mean is the mean of its rows' means, so this is one map along each axis.
    #[track_caller]
    fn avg_pool(self, name: &'static str, Pool { window, count_include_pad }: Pool, spatial: usize) -> Self {
        self.resample_image(name, spatial, &|size| {
            Ok(slides(window.over(spatial), size)?.map(|slide| AxisMap::Average { slide, count_include_pad }))
        })
    }
}

fn slides(window: Window, size: [usize; 2]) -> Result<[Slide; 2], Fault> {
    let slides = window.slides(size)?;
    for Slide { before, after, size, .. } in &slides {
        let padding = *before.max(after);
        require!(
            padding <= *size as i64 / 2,
            Argument,
            "a padding of {padding} is more than half a window of {size}"
        );
    }
    Ok(slides)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Max {
    window: Window,
    spatial: usize,
}

impl Op for Max {
    fn name(&self) -> &'static str {
        if self.spatial == 1 { "max_pool1d" } else { "max_pool2d" }
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let x = Images::of(&operands[0].layout, self.spatial)?;
        let slides = slides(self.window, x.size())?;
        let (cells, most) = (slides[0].size.saturating_mul(slides[1].size), MaxPool::MOST_CELLS);
        require!(cells <= most, Argument, "a window has {cells} cells, and the most is {most}");
        let (result, _) = x.resized(x.channels(), slides.each_ref().map(|slide| slide.count))?;
        Ok(LoweredOp {
            saved: result.size(),
            ..LoweredOp::computed(result, Primitive::MaxPool { slides, spatial: self.spatial })
        })
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (x, y) = (vjp.operands[0], vjp.output.extents());
        let (images, [height, width]) = (
            x.inspect(|tensor| Images::of(&tensor.layout, self.spatial)).expect("it was checked"),
            self.window.size(),
        );
        let (planes, windows) =
            (images.batch.size() * images.channels(), y[y.len() - self.spatial..].iter().product());
        let (g, shape) = (x.graph, [planes, images.size()[0], images.size()[1]]);
        let [cells, is_pixel] = [x.reshape(&shape), g.full(&shape, 1.0)].map(|image| {
            image.unfold(self.window).reshape(&[planes, height * width, windows]).transpose(1, 2).contiguous()
        });
        let is_argmax = g.record(&ArgMaxRule::FirstMaximum, &[cells.without_gradient(), is_pixel], &[]);
        vjp.accumulate_into(is_argmax.if_else(cells, g.zeros(&[])).sum(2).reshape(&y), vjp.gradient);
    }
}
