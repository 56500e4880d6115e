//! PNG, JPEG, BMP and GIF files, as arrays `[C, H, W]` from 0 to 1.
//!
//! The content shows the format. An image is turned as its EXIF orientation says, what is transparent becomes
//! white, and 16 bits a channel keep their precision.

mod decode;
mod folder;

use std::path::Path;

pub use folder::Folder;
use image::DynamicImage;
use image::imageops::{self, FilterType};
use ndarray::Array3;

use crate::{Fault, Limit, Result, input, memory};

/// The bytes of a pixel that is being worked on.
const PIXEL_SIZE: u64 = size_of::<[f32; 4]>() as u64;

/// What an image is made into. By default it stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Its channels.
    pub channels: Channels,
    /// Its height and width. The largest centre with these proportions is scaled to them.
    pub size: Option<[usize; 2]>,
}

/// The channels of an image that has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Channels {
    /// One if the file is grey, and otherwise three. A file with a palette is grey if all its pixels are.
    #[default]
    AsStored,
    /// One: 0.299 red + 0.587 green + 0.114 blue.
    Grey,
    /// Red, green and blue.
    Rgb,
}

/// Reads an image at its own size, with one channel if the file is grey and otherwise three.
pub fn read(path: impl AsRef<Path>) -> Result<Array3<f32>> {
    read_with(path, Options::default())
}

/// Reads an image with the channels and the size of `options`.
///
/// ```no_run
/// use lockgrad_data::images::{self, Channels, Options};
///
/// let cat = images::read_with("cat.jpg", Options { channels: Channels::Rgb, size: Some([224, 224]) })?;
/// assert_eq!(cat.dim(), (3, 224, 224));
/// # Ok::<(), lockgrad_data::Error>(())
/// ```
pub fn read_with(path: impl AsRef<Path>, options: Options) -> Result<Array3<f32>> {
    input::read(path.as_ref(), Limit::File, |input| {
        let mut bytes = Vec::new();
        input::take(input, u64::MAX, &mut bytes)?;
        Ok(to_array(decode::decode(&bytes)?, options)?)
    })
}

fn to_array(mut image: DynamicImage, options: Options) -> Result<Array3<f32>, Fault> {
    let [height, width] = options.size.unwrap_or([image.height() as usize, image.width() as usize]);
    let area = height.saturating_mul(width) as u64;
    Limit::Pixels.check(area, format_args!("the size {:?}", [height, width]))?;
    if area == 0 {
        return Err(Fault::Argument(format!("the size {:?} has no pixels", [height, width])));
    }
    let has_colour = image.color().has_color();
    if options.size.is_some() {
        memory::check(image.as_bytes().len() as u64)?;
        image = centre(&image, height as f64 / width as f64);
    }
    memory::check(PIXEL_SIZE * u64::from(image.height()) * u64::from(image.width()))?;
    // Before scaling, which would mix in the colours that transparent pixels hide.
    let mut pixels = image.into_rgba32f();
    for pixel in pixels.pixels_mut() {
        pixel.0 = pixel.0.map(|value| value * pixel[3] + (1.0 - pixel[3]));
    }
    if options.size.is_some() {
        // The columns are scaled first, and then the rows.
        memory::check(PIXEL_SIZE * (height as u64 * u64::from(pixels.width()) + area))?;
        pixels = imageops::resize(&pixels, width as u32, height as u32, FilterType::Triangle);
    }
    let channel_count = match options.channels {
        Channels::AsStored if has_colour => 3,
        Channels::AsStored | Channels::Grey => 1,
        Channels::Rgb => 3,
    };
    let (pixels, mut values) =
        (pixels.as_chunks::<4>().0, memory::with_capacity(channel_count * height * width)?);
    if has_colour && channel_count == 1 {
        values.extend(
            pixels.iter().map(|[red, green, blue, _]| (0.299 * red + 0.587 * green + 0.114 * blue).min(1.0)),
        );
    } else {
        (0..channel_count).for_each(|channel| values.extend(pixels.iter().map(|pixel| pixel[channel])));
    }
    Ok(Array3::from_shape_vec((channel_count, height, width), values)
        .expect("there is a value per pixel and channel"))
}

/// Cropping comes before scaling, so that a long thin image is never blown up.
fn centre(image: &DynamicImage, height_per_width: f64) -> DynamicImage {
    let (height, width) = (image.height(), image.width());
    let rows = ((f64::from(width) * height_per_width).round() as u32).max(1).min(height);
    let columns = ((f64::from(height) / height_per_width).round() as u32).max(1).min(width);
    image.crop_imm((width - columns) / 2, (height - rows) / 2, columns, rows)
}
