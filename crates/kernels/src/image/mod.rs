//! Kernels over images. Each takes a row for each image, or for each plane, and shares them among a [`Crew`](crate::Crew).
//!
//! Most want the channels last, so that vectors run across the channels of one pixel whatever the stride, the
//! dilation or the size of the image.

mod convolve;
mod moments;
mod patches;
mod pool;
mod resample;
mod slide;

pub use convolve::Convolution;
pub use moments::{Pixels, Quadratic};
pub use patches::Patches;
pub use pool::MaxPool;
pub use resample::Resampling;
pub use slide::Slide;
