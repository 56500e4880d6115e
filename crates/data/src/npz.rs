//! NumPy's `.npz` files: zip archives of named arrays.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, BufWriter};
use std::path::Path;

use ndarray::{ArrayD, CowArray, Dimension};
use num_traits::NumCast;
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::error::quoted;
use crate::npy::{self, WritableElement};
use crate::{Error, Fault, Limit, Result, memory, write_atomically};

/// Reads the names and arrays of a file, compressed or not, in their order. Each is converted as by [`npy::read`].
///
/// ```
/// # use lockgrad_data::npz;
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("arrays.npz");
/// npz::write(&path, [("x", ndarray::array![1, 2]), ("y", ndarray::array![3])])?;
/// let arrays = npz::read::<f32>(&path)?;
/// assert_eq!((&*arrays[1].0, arrays[1].1.sum()), ("y", 3.0));
/// # Ok::<(), lockgrad_data::Error>(())
/// ```
pub fn read<T: NumCast + Clone>(path: impl AsRef<Path>) -> Result<Vec<(String, ArrayD<T>)>> {
    read_only(path, |_| true)
}

/// Reads the arrays whose names `keep` accepts. The other entries are not decoded, so they may hold anything, such as
/// strings or pickled objects.
///
/// ```no_run
/// let arrays = lockgrad_data::npz::read_only::<f32>("digits.npz", |name| name != "class_names")?;
/// # Ok::<(), lockgrad_data::Error>(())
/// ```
pub fn read_only<T: NumCast + Clone>(
    path: impl AsRef<Path>,
    keep: impl Fn(&str) -> bool,
) -> Result<Vec<(String, ArrayD<T>)>> {
    let path = path.as_ref();
    open(path).and_then(|archive| read_arrays(archive, &keep)).map_err(|fault| Error::new(fault, path))
}

/// Writes named arrays or views, whole or not at all, and uncompressed as `numpy.savez` does.
pub fn write<'a, T: WritableElement + 'a, D: Dimension>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, impl Into<CowArray<'a, T, D>>)>,
) -> Result<()> {
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    write_atomically(path, |file| {
        let (mut archive, mut names) = (ZipWriter::new(file), HashSet::new());
        for (name, array) in arrays {
            if !names.insert(name.as_ref().to_owned()) {
                return Err(io::Error::other(format!("two arrays are named {}", quoted(name.as_ref()))));
            }
            archive.start_file(format!("{}.npy", name.as_ref()), options)?;
            npy::emit(BufWriter::new(&mut archive), array.into())?;
        }
        archive.finish()?;
        Ok(())
    })
}

type Archive = ZipArchive<BufReader<File>>;

fn open(path: &Path) -> Result<Archive, Fault> {
    let file = File::open(path).map_err(Fault::Read)?;
    // The library holds the list of entries, in a few times their bytes. This is room for 100,000 of them.
    memory::check(file.metadata().map_err(Fault::Read)?.len().min(8 << 20) * 8)?;
    let mut archive = ZipArchive::new(BufReader::new(file))
        .map_err(|error| Fault::Format(format!("this is not an NPZ file, or it is cut short: {error}")))?;
    // The library lets no entry unpack to more than the size that it states.
    let size = (0..archive.len())
        .try_fold(0, |size: u64, index| Ok(size.saturating_add(archive.by_index_raw(index)?.size())));
    Limit::ArrayFile.check(size.map_err(broken)?, "the content")?;
    Ok(archive)
}

fn read_arrays<T: NumCast + Clone>(
    mut archive: Archive,
    keep: &dyn Fn(&str) -> bool,
) -> Result<Vec<(String, ArrayD<T>)>, Fault> {
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        memory::check(0)?;
        let mut file = archive.by_index(index).map_err(broken)?;
        let name = file.name().map_err(broken)?;
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        if !keep(&name) {
            continue;
        }
        let array = npy::parse(&mut file).map_err(|fault| match fault {
            Fault::Format(cause) => Fault::Format(format!(
                "in the array {}, {cause}; `npz::read_only` reads the other arrays",
                quoted(&name)
            )),
            fault => fault,
        })?;
        memory::push(&mut arrays, (name, array))?;
    }
    Ok(arrays)
}

fn broken(error: ZipError) -> Fault {
    Fault::Format(error.to_string())
}
