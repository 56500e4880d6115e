//! Files that are written whole or not at all.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use crate::{Error, Fault, Result};

/// The longest chain of symbolic links that Linux resolves.
const MAX_SYMLINK_DEPTH: usize = 40;

/// Puts what `write` writes at `path`, once all of it is on the disk. If `write` fails or the process is killed,
/// the old file stays whole. A file that is replaced keeps its permissions, and a symbolic link is followed,
/// even if its target does not exist yet.
///
/// ```no_run
/// use std::io::Write;
/// lockgrad_data::write_atomically("loss.txt", |file| writeln!(file, "0.25"))?;
/// # Ok::<(), lockgrad_data::Error>(())
/// ```
pub fn write_atomically(
    path: impl AsRef<Path>,
    write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
) -> Result<()> {
    let path = path.as_ref();
    let replace = || {
        let target = resolve_symlinks(path)?;
        // A rename would put a file in the place of a device or a pipe.
        if target.metadata().is_ok_and(|old| !old.is_file()) {
            return Err(io::Error::other("it is not an ordinary file"));
        }
        let file = AtomicWriteFile::open(target)?;
        let mut writer = BufWriter::new(file.as_file());
        write(&mut writer)?;
        writer.flush()?;
        drop(writer);
        file.commit()
    };
    replace().map_err(|cause| Error::new(Fault::Write(cause), path))
}

/// Follows `path` to a file that is not a symbolic link. Unlike `canonicalize`, it accepts a dangling link.
fn resolve_symlinks(path: &Path) -> io::Result<PathBuf> {
    let mut target = path.to_owned();
    for _ in 0..=MAX_SYMLINK_DEPTH {
        if !target.is_symlink() {
            return Ok(target);
        }
        // A relative link is resolved from its own directory, and an absolute one replaces the whole path.
        target = target.with_file_name(target.read_link()?);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}
