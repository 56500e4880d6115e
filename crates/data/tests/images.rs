//! Image files, and folders of them.

#![cfg(feature = "images")]

mod common;

use std::io::Cursor;

use common::{assert_error, gzip, in_a_file};
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, GrayImage, ImageBuffer, ImageEncoder, ImageFormat, Luma, RgbImage, RgbaImage};
use lockgrad_data::Vocabulary;
use lockgrad_data::images::{self, Channels, Folder, Options};
use ndarray::{Array3, array};

fn encode(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn read(bytes: &[u8], channels: Channels, size: Option<[usize; 2]>) -> Array3<f32> {
    in_a_file(bytes, |path| images::read_with(path, Options { channels, size })).unwrap()
}

#[track_caller]
fn assert_near(got: Array3<f32>, want: Array3<f32>, tolerance: f32) {
    assert!(got.dim() == want.dim() && (&got - &want).iter().all(|gap| gap.abs() <= tolerance), "{got}");
}

#[test]
fn channels_come_first_and_run_from_0_to_1() {
    let colours = RgbImage::from_raw(2, 1, vec![255, 0, 51, 0, 255, 0]).unwrap();
    for format in [ImageFormat::Png, ImageFormat::Bmp, ImageFormat::Gif] {
        let bytes = encode(colours.clone(), format);
        assert_near(
            in_a_file(&bytes, images::read).unwrap(),
            array![[[1., 0.]], [[0., 1.]], [[0.2, 0.]]],
            1e-6,
        );
        assert_near(read(&bytes, Channels::Grey, None), array![[[0.3218, 0.587]]], 1e-6);
    }
    let deep = encode(ImageBuffer::from_pixel(1, 1, Luma([1000u16])), ImageFormat::Png);
    assert_near(read(&deep, Channels::AsStored, None), array![[[1000.0 / 65535.0]]], 1e-7);
    assert_near(read(&deep, Channels::Rgb, None), Array3::from_elem((3, 1, 1), 1000.0 / 65535.0), 1e-7);
    let clear = encode(RgbaImage::from_raw(2, 1, vec![9, 9, 9, 0, 0, 0, 0, 51]).unwrap(), ImageFormat::Png);
    assert_near(read(&clear, Channels::Grey, None), array![[[1.0, 0.8]]], 1e-6);
}

#[test]
fn a_size_takes_the_centre_and_scales_it() {
    let band = GrayImage::from_fn(12, 4, |column, _| Luma([if (4..8).contains(&column) { 51 } else { 255 }]));
    let bytes = encode(band, ImageFormat::Png);
    for [height, width] in [[2, 2], [9, 9], [2, 1]] {
        let got = read(&bytes, Channels::Grey, Some([height, width]));
        assert_near(got, Array3::from_elem((1, height, width), 0.2), 1e-6);
    }
    for (size, expected) in [
        ([0, 4], "the size [0, 4] has no pixels"),
        ([usize::MAX; 2], "is past the limit of 134217728 pixels"),
    ] {
        let options = Options { size: Some(size), ..Options::default() };
        assert_error(in_a_file(&bytes, |path| images::read_with(path, options)), expected);
    }
}

#[test]
fn a_photograph_is_turned_upright_and_must_be_whole() {
    let mut bytes = Vec::new();
    let mut encoder = JpegEncoder::new_with_quality(&mut bytes, 100);
    // One entry: the orientation 6, a quarter turn clockwise.
    encoder
        .set_exif_metadata(b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0".to_vec())
        .unwrap();
    encoder
        .encode_image(&GrayImage::from_fn(16, 8, |column, _| Luma([if column < 8 { 255 } else { 0 }])))
        .unwrap();
    let white_above = Array3::from_shape_fn((1, 16, 8), |(_, row, _)| f32::from(row < 8));
    assert_near(in_a_file(&bytes, images::read).unwrap(), white_above, 0.01);
    let error = in_a_file(&bytes[..bytes.len() - 4], images::read).unwrap_err();
    assert!(error.to_string().ends_with("the file is cut short"), "{error}");
}

#[test]
fn broken_images_name_their_cause() {
    let [png, bmp] = [ImageFormat::Png, ImageFormat::Bmp].map(|format| encode(RgbImage::new(9, 9), format));
    let claiming = |side: u32| [&bmp[..18], &side.to_le_bytes(), &side.to_le_bytes(), &bmp[26..]].concat();
    for (bytes, cause) in [
        (&b"<html>"[..], "not a PNG"),
        (&png[..50], "cannot be decoded"),
        (&claiming(20_000), "an image of 20000 by 20000 is past the limit of 134217728 pixels"),
        (&claiming(10_000), "the file is cut short"),
    ] {
        let error = in_a_file(bytes, images::read).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_folder_has_a_class_for_each_subfolder() {
    let root = tempfile::tempdir().unwrap();
    let refusal = || Folder::open(&root).unwrap_err().to_string();
    assert!(refusal().ends_with("expected a subfolder of images for each class"));
    let images = [("cat/a.PNG", 0), ("cat/more/b.jpeg", 0), ("dog/a.png", 1)];
    let clutter = ["cat/Thumbs.db", "cat/._a.PNG", ".cache/a.png", "__MACOSX/cat/a.png", "cover.png"];
    for name in images.iter().rev().map(|image| image.0).chain(clutter) {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, encode(GrayImage::new(3, 5), ImageFormat::Png)).unwrap();
    }
    let folder = Folder::open(&root).unwrap();
    assert_eq!(folder.classes, Vocabulary::from_iter(["cat", "dog"]));
    assert_eq!(folder.files, images.map(|(name, class)| (root.path().join(name), class)));
    let loaded = folder.load(Options { channels: Channels::Rgb, size: Some([2, 2]) }).unwrap();
    assert_eq!(loaded, [0, 0, 1].map(|class| (Array3::zeros((3, 2, 2)), class)));
    std::fs::create_dir(root.path().join("eel")).unwrap();
    assert!(refusal().ends_with("eel: this class has no images"));
    assert!(Folder::open("absent").unwrap_err().to_string().starts_with("cannot read absent: "));
}

#[test]
fn grey_palette_gives_one_channel() {
    let grey = DynamicImage::from(GrayImage::from_raw(2, 1, vec![51, 255]).unwrap());
    for bytes in [encode(grey.clone(), ImageFormat::Bmp), encode(grey.to_rgb8(), ImageFormat::Gif)] {
        assert_near(in_a_file(&bytes, images::read).unwrap(), array![[[0.2, 1.0]]], 1e-6);
    }
    assert_eq!(in_a_file(&encode(grey.to_rgb8(), ImageFormat::Bmp), images::read).unwrap().dim(), (3, 1, 2));
}

#[test]
fn folder_lists_images_by_extension_or_signature() {
    let (root, png) = (tempfile::tempdir().unwrap(), encode(GrayImage::new(1, 1), ImageFormat::Png));
    let class_directory = root.path().join("car");
    std::fs::create_dir(&class_directory).unwrap();
    let images = [("a", png.clone()), ("b.png.gz", gzip(&png)), ("c.png_large", png), ("d.jxl", vec![0; 9])];
    let others = [("notes.txt", b"BMW, mostly\n".to_vec()), ("labels.zip", b"PK\x03\x04".to_vec())];
    for (name, bytes) in images.iter().chain(&others) {
        std::fs::write(class_directory.join(name), bytes).unwrap();
    }
    let folder = Folder::open(&root).unwrap();
    assert_eq!(folder.files, images.map(|(name, _)| (class_directory.join(name), 0)));
    assert_error(folder.load(Options::default()), "d.jxl: this is not a PNG, JPEG, BMP or GIF image");
}
