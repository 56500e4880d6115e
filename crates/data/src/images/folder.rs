//! Images that are sorted into a folder for each class.

use std::io;
use std::path::{Path, PathBuf};

use image::ImageFormat;
use ndarray::Array3;
use walkdir::{DirEntry, WalkDir};

use super::{Options, read_with};
use crate::{Error, Fault, Limit, Result, Vocabulary, input, memory};

/// Image formats that [`ImageFormat`] does not know. They are listed, so that loading fails instead of omitting them.
const OTHER_EXTENSIONS: &[&str] = &[
    "arw", "cr2", "cr3", "dcm", "dib", "dng", "eps", "fits", "heic", "heif", "icns", "j2k", "jif", "jp2",
    "jpe", "jpf", "jpx", "jxl", "jxr", "nef", "orf", "pcx", "pfm", "psd", "raf", "ras", "raw", "rw2", "sgi",
    "svg", "wbmp", "xbm", "xcf", "xpm",
];

/// How many bytes are read to identify a file by its signature.
const SIGNATURE_LENGTH: u64 = 32;

/// The images under a folder that has a subfolder for each class, such as `pets/cat/1.png`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Folder {
    /// The names of the subfolders, sorted.
    pub classes: Vocabulary,
    /// Each image with the number of its class, sorted.
    pub files: Vec<(PathBuf, usize)>,
}

impl Folder {
    /// Lists the images at any depth in each subfolder, and decodes none. A file is an image if its extension or its
    /// signature says so, even in a format that cannot be loaded. Hidden files are skipped. A class without
    /// images is an error.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut classes, mut files) = (path.as_ref(), Vocabulary::new(), Vec::new());
        for subfolder in find(path, 1, |entry| Ok(entry.file_type().is_dir()))? {
            let class = classes.len();
            if !classes.try_add(&subfolder.file_name().unwrap_or_default().to_string_lossy())? {
                let cause =
                    "the name is not UTF-8, and decodes to that of another class; rename the directory";
                return Err(Error::new(Fault::format(cause), &subfolder));
            }
            let images = find(&subfolder, usize::MAX, is_image)?;
            if images.is_empty() {
                return Err(Error::new(Fault::format("this class has no images"), &subfolder));
            }
            images.into_iter().try_for_each(|image| memory::push(&mut files, (image, class)))?;
        }
        if classes.is_empty() {
            return Err(Error::new(Fault::format("expected a subfolder of images for each class"), path));
        }
        Ok(Folder { classes, files })
    }

    /// Reads each image, and gives it with the number of its class.
    pub fn load(&self, options: Options) -> Result<Vec<(Array3<f32>, usize)>> {
        memory::collect(self.files.iter().map(|(path, class)| Ok((read_with(path, options)?, *class))))
    }
}

/// The sorted paths of the entries that `filter` accepts and that are not hidden, down to this `depth`.
fn find(folder: &Path, depth: usize, filter: fn(&DirEntry) -> Result<bool>) -> Result<Vec<PathBuf>> {
    let is_hidden = |name: &[u8]| name.starts_with(b".") || name == b"__MACOSX" || name == b"Thumbs.db";
    let walk = WalkDir::new(folder).min_depth(1).max_depth(depth).follow_links(true);
    let mut paths = Vec::new();
    for entry in walk.into_iter().filter_entry(|entry| !is_hidden(entry.file_name().as_encoded_bytes())) {
        let entry = entry.map_err(|error| {
            let path = error.path().unwrap_or(folder).to_owned();
            let cause =
                error.into_io_error().unwrap_or_else(|| io::Error::other("it links to a folder above it"));
            Error::new(Fault::Read(cause), &path)
        })?;
        if filter(&entry)? {
            memory::push(&mut paths, entry.into_path())?;
            memory::check(0)?;
        }
    }
    paths.sort_unstable();
    Ok(paths)
}

fn is_image(entry: &DirEntry) -> Result<bool> {
    let extension = entry.path().extension().unwrap_or_default();
    let has_image_extension = ImageFormat::from_extension(extension).is_some()
        || OTHER_EXTENSIONS.iter().any(|other| extension.eq_ignore_ascii_case(other));
    Ok(entry.file_type().is_file() && (has_image_extension || has_image_signature(entry.path())?))
}

fn has_image_signature(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    match input::read(path, Limit::File, |input| Ok(input::take(input, SIGNATURE_LENGTH, &mut start)?)) {
        // A `Format` or `TooLarge` fault means an archive, or another file that is not an image.
        Err(error) if matches!(error.fault(), Fault::Read(_) | Fault::OutOfMemory) => Err(error),
        // Some signatures are plain letters, such as `BM`, with which a text file may start.
        _ => Ok(image::guess_format(&start).is_ok()
            && start.iter().any(|byte| !byte.is_ascii_graphic() && !byte.is_ascii_whitespace())),
    }
}
