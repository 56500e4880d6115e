//! From a checkpoint to a safetensors file. That crate's own writers want the whole file in memory, or a path.

use std::convert::Infallible;
use std::io::Write;
use std::path::Path;

use lockgrad_graph::{OutOfMemory, Parameter, Precision, Real, Result, at_caller};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::checksum::{self, Hash, checksum};
use super::{Cause, Checkpoint, LONGEST_HEADER, VERSION, VERSION_KEY, json};

/// How many elements are turned into bytes at a time.
const PIECE: usize = 1 << 15;

impl Checkpoint {
    /// Writes a safetensors file. Until the new one is whole and on the disk, any old one stays as it was.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        // The wider elements come first, so that all are aligned.
        let tensors = [Dtype::F64, Dtype::F32]
            .into_iter()
            .flat_map(|wanted| self.tensors.iter().filter(move |(_, tensor)| dtype(tensor) == wanted));
        let header =
            self.header(tensors.clone()).map_err(|cause| cause.fault(&path.as_ref().display().to_string()));
        let header = at_caller("save", header)?;
        let written = lockgrad_data::write_atomically(path, |file| {
            let len = header.len().next_multiple_of(8);
            file.write_all(&(len as u64).to_le_bytes())?;
            file.write_all(header.as_bytes())?;
            file.write_all(&[b' '; 8][..len - header.len()])?;
            tensors.into_iter().try_for_each(|(_, tensor)| encode(tensor, &mut |bytes| file.write_all(bytes)))
        });
        crate::filed("save", written)
    }

    fn header<'a>(
        &self,
        tensors: impl Iterator<Item = (&'a String, &'a Parameter)>,
    ) -> Result<String, Cause> {
        // Each name and text is copied a few times on its way, into maps of about this size an entry.
        const ENTRY: usize = 2048;
        let strings = self.tensors.keys().chain(self.texts.keys()).chain(self.texts.values());
        OutOfMemory::check(strings.map(|string| 3 * string.len() + ENTRY).sum())?;
        let (mut infos, mut hashes, mut end) = (Vec::new(), Vec::new(), 0);
        for (name, tensor) in tensors {
            let (dtype, start) = (dtype(tensor), end);
            end += tensor.shape().iter().product::<usize>() * (dtype.bitsize() / 8);
            hashes.push(hash_tensor(name, tensor));
            infos.push((
                name.clone(),
                TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets: (start, end) },
            ));
        }
        let mut texts = self.texts.clone();
        texts.extend([("format".into(), "pt".into()), (VERSION_KEY.into(), VERSION.into())]);
        texts.insert(checksum::KEY.into(), checksum(&texts, hashes));
        let metadata =
            Metadata::new(Some(texts.into_iter().collect()), infos).map_err(|cause| cause.to_string())?;
        // By way of a sorted map, so that equal checkpoints are equal files.
        let mut header = serde_json::to_value(metadata).map_err(|cause| cause.to_string())?;
        header.sort_all_objects();
        let header = json::text(&header)?;
        match header.len() as u64 {
            ..=LONGEST_HEADER => Ok(header),
            len => Err(format!(
                "its names and values take {len} bytes, which is past the limit of {LONGEST_HEADER}"
            )
            .into()),
        }
    }
}

fn dtype(tensor: &Parameter) -> Dtype {
    if tensor.precision() == Precision::F32 { Dtype::F32 } else { Dtype::F64 }
}

pub(super) fn hash_tensor(name: &str, tensor: &Parameter) -> Hash {
    let mut hash = Hash::of_tensor(name, dtype(tensor));
    let Ok(()) = encode::<Infallible>(tensor, &mut |bytes| {
        hash = hash.then(bytes);
        Ok(())
    });
    hash
}

type Sink<'a, E> = &'a mut dyn FnMut(&[u8]) -> Result<(), E>;

/// Hands the bytes of `tensor` to `sink`, a piece at a time.
fn encode<E>(tensor: &Parameter, sink: Sink<E>) -> Result<(), E> {
    fn elements<T: Real, E, const N: usize>(
        tensor: &Parameter,
        bytes: impl Fn(T) -> [u8; N],
        sink: Sink<E>,
    ) -> Result<(), E> {
        let piece = |piece: &[T]| sink(Vec::from_iter(piece.iter().map(|&x| bytes(x))).as_flattened());
        tensor.with_elements(|all| all.chunks(PIECE).try_for_each(piece)).expect("they are not copied")
    }
    match tensor.precision() {
        Precision::F32 => elements(tensor, f32::to_le_bytes, sink),
        Precision::F64 => elements(tensor, f64::to_le_bytes, sink),
    }
}
