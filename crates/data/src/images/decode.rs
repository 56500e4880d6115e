//! From the bytes of a file to upright pixels.

use std::io::Cursor;

use image::codecs::bmp::BmpDecoder;
use image::{DynamicImage, GenericImageView, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::{Fault, Limit, input, memory};

/// Twice what PNG, the densest of the formats, can pack: eight pixels to a byte, deflated 1,032 to 1.
const MOST_PIXELS_A_BYTE: u64 = 1 << 14;

pub(super) fn decode(bytes: &[u8]) -> Result<DynamicImage, Fault> {
    let format = image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled);
    let format = format.ok_or_else(|| Fault::format("this is not a PNG, JPEG, BMP or GIF image"))?;
    let broken = |error: ImageError| Fault::Format(format!("the image cannot be decoded: {error}"));
    // For a copy of the file, a row, and metadata, which may be packed.
    let (len, mut reader) = (bytes.len() as u64, ImageReader::with_format(Cursor::new(bytes), format));
    let overhead = 2 * len + (4 << 20);
    reader.limits(allow(overhead)?);
    let mut decoder = reader.into_decoder().map_err(broken)?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    Limit::Pixels.check(pixels, format_args!("an image of {width} by {height}"))?;
    if pixels == 0 {
        return Err(Fault::format("the image has no pixels"));
    }
    if pixels > MOST_PIXELS_A_BYTE * len || format == ImageFormat::Jpeg && jpeg_is_cut_short(bytes) {
        return Err(input::cut_short());
    }
    // Beside the image there may be a turned copy, a GIF's frame, or a JPEG's coefficients of two bytes each.
    decoder.set_limits(allow(overhead + 2 * decoder.total_bytes())?).map_err(broken)?;
    let orientation = decoder.orientation().map_err(broken)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(broken)?;
    image.apply_orientation(orientation);
    // The decoders expand a palette to RGB, even a grey one.
    let is_grey = |[red, green, blue, _]: [u8; 4]| red == green && green == blue;
    if has_palette(bytes, format) && image.pixels().all(|(_, _, pixel)| is_grey(pixel.0)) {
        image = image.into_luma_alpha8().into();
    }
    Ok(image)
}

fn has_palette(bytes: &[u8], format: ImageFormat) -> bool {
    const PNG_COLOR_TYPE_OFFSET: usize = 25;
    const PNG_INDEXED_COLOR: u8 = 3;
    match format {
        ImageFormat::Bmp => BmpDecoder::new(Cursor::new(bytes)).is_ok_and(|bmp| bmp.get_palette().is_some()),
        ImageFormat::Png => bytes.get(PNG_COLOR_TYPE_OFFSET) == Some(&PNG_INDEXED_COLOR),
        _ => format == ImageFormat::Gif,
    }
}

/// Limits that keep a decoder to these `bytes`, if twice as many can be had.
fn allow(bytes: u64) -> Result<Limits, Fault> {
    memory::check(2 * bytes)?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(bytes);
    Ok(limits)
}

/// The decoder would fill in the missing part without a word.
fn jpeg_is_cut_short(bytes: &[u8]) -> bool {
    // Segments are passed over by their lengths, since one may hold a thumbnail with an end mark of its own.
    let mut rest = &bytes[2..];
    while let &[0xff, 0xc0..=0xfe, high, low, ..] = rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.array_windows().any(|mark| mark == &[0xff, 0xd9])
}
