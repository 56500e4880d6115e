//! From a safetensors file to a checkpoint.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use half::{bf16, f16};
use lockgrad_graph::{Fault, OutOfMemory, Parameter, Real, Result};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::checksum::{self, Hash, checksum};
use super::{Cause, Checkpoint, LONGEST_HEADER, VERSION, VERSION_KEY, json};
use crate::{Trainer, at_caller};

/// The number of bytes that are read to identify the type of a file.
const PREFIX_LEN: usize = 4096;

const BROKEN: &str = "it is cut short, damaged, or not safetensors";

impl Checkpoint {
    /// Reads a safetensors file, whether lockgrad or PyTorch wrote it. Half precision becomes `f32`, and integers
    /// `f64`.
    #[track_caller]
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Checkpoint::from_file(path.as_ref(), read(File::open(&path)))
    }

    /// The checkpoint at `path`, if there is one. In a data-parallel job only rank 0 needs to have it, and it sends it
    /// to the others, which must all make this call.
    #[track_caller]
    pub fn find(path: impl AsRef<Path>, trainer: &mut Trainer) -> Result<Option<Self>> {
        let is_there =
            |file: &io::Result<File>| !file.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::NotFound);
        let mut file = trainer.is_leader().then(|| File::open(&path)).filter(is_there).map(read);
        if let Some(job) = &mut trainer.job {
            let outcome =
                job.leaders("open", file.as_ref().map(|file| file.as_ref().map(drop).map_err(Cause::clone)))?;
            let bytes =
                at_caller("open", job.gather(&file.and_then(Result::ok).unwrap_or_default()))?.swap_remove(0);
            file = outcome.map(|outcome| outcome.and(Ok(bytes)));
        }
        let Some(bytes) = file else { return Ok(None) };
        Checkpoint::from_file(path.as_ref(), bytes).map(Some)
    }

    #[track_caller]
    fn from_file(path: &Path, bytes: Result<Vec<u8>, Cause>) -> Result<Self> {
        let empty = Checkpoint { origin: Some(path.display().to_string()), ..Checkpoint::default() };
        empty.check("open", bytes.and_then(|bytes| empty.clone().with_content(&bytes)))
    }

    fn with_content(mut self, bytes: &[u8]) -> Result<Self, Cause> {
        let after_len = bytes.get(8..).unwrap_or_default();
        let (header, data) = after_len.split_at_checked(header_len(bytes)? as usize).ok_or(BROKEN)?;
        json::check_room(header)?;
        // `SafeTensors::read_metadata` would add these lengths up, and can overflow.
        let header: Metadata =
            serde_json::from_slice(header).map_err(|cause| format!("{BROKEN}: {cause}"))?;
        let (stated, found) = (header.data_len(), data.len());
        if stated != found {
            return Err(format!("{BROKEN}: its tensors take {stated} bytes, and there are {found}").into());
        }
        self.texts.extend(header.metadata().clone().unwrap_or_default());
        if let Some(version) = self.texts.get(VERSION_KEY).filter(|version| *version != VERSION) {
            return Err(format!(
                "its format is version {version:.20}, and this lockgrad reads up to {VERSION}"
            )
            .into());
        }
        let (stated, names) = (self.texts.remove(checksum::KEY), header.offset_keys());
        self.tensors.reserve(names.len());
        let stored = names.iter().map(|name| {
            let info = header.info(name).expect("the header has listed it");
            (name, info, &data[info.data_offsets.0..info.data_offsets.1])
        });
        let hashes = stored.clone().map(|(name, info, bytes)| Hash::of_tensor(name, info.dtype).then(bytes));
        if stated.is_some_and(|stated| stated != checksum(&self.texts, hashes)) {
            return Err("it is damaged, or another program has changed it: its checksum is wrong".into());
        }
        for (name, info, bytes) in stored {
            OutOfMemory::check(2 * name.len())?;
            let tensor = decode(name, &info.shape, info.dtype, bytes).map_err(|fault| match fault {
                Fault::OutOfMemory(refusal) => refusal.into(),
                fault => Cause::File(format!("{name:?}: {fault}")),
            })?;
            self.tensors.insert(name.clone(), tensor);
        }
        Ok(self)
    }
}

/// A file of another kind is refused by its first bytes, however long it is.
fn read(file: io::Result<File>) -> Result<Vec<u8>, Cause> {
    let complaint = |cause: io::Error| Cause::File(cause.to_string());
    let (mut file, mut bytes) = (file.map_err(complaint)?, Vec::new());
    file.by_ref().take(PREFIX_LEN as u64).read_to_end(&mut bytes).map_err(complaint)?;
    header_len(&bytes)?;
    let len = file.metadata().map_err(complaint)?.len() as usize;
    file.read_to_end(&mut bytes).map_err(|cause| match cause.kind() {
        ErrorKind::OutOfMemory => Cause::Memory(len.max(bytes.len())),
        _ => complaint(cause),
    })?;
    Ok(bytes)
}

fn header_len(file: &[u8]) -> Result<u64, Cause> {
    let (&len, header) = file.split_first_chunk().ok_or(BROKEN)?;
    match (u64::from_le_bytes(len), header) {
        (len @ ..=LONGEST_HEADER, [b'{' | b' ' | b'\t' | b'\r' | b'\n', ..]) => Ok(len),
        _ if file.starts_with(b"PK\x03\x04") => {
            Err("this is a zip archive, such as an npz file or one from torch.save, and not safetensors"
                .into())
        }
        _ if file.starts_with(b"version https://git-lfs") => {
            Err("this is a Git LFS pointer, not the weights; download them with `git lfs pull`".into())
        }
        _ if is_shard_index(file) => {
            Err("this is a shard index, not the weights; open each file in its \"weight_map\" \
                                          and call load_some"
                .into())
        }
        (len, [b'{', ..]) => {
            Err(format!("a header of {len} bytes is past the limit of {LONGEST_HEADER}").into())
        }
        _ => Err(BROKEN.into()),
    }
}

/// Whether `file` starts like the `model.safetensors.index.json` of a model in several files.
fn is_shard_index(file: &[u8]) -> bool {
    let prefix = String::from_utf8_lossy(&file[..file.len().min(PREFIX_LEN)]);
    prefix.trim_start().starts_with('{') && prefix.contains("\"weight_map\"")
}

fn decode(name: &str, shape: &[usize], dtype: Dtype, bytes: &[u8]) -> Result<Parameter, Fault> {
    let stored = Stored { name, shape, bytes, size: dtype.bitsize() / 8 };
    match dtype {
        Dtype::F32 => stored.floats(f32::from_le_bytes),
        Dtype::F64 => stored.floats(f64::from_le_bytes),
        Dtype::F16 => stored.floats(|bytes| f16::from_le_bytes(bytes).to_f32()),
        Dtype::BF16 => stored.floats(|bytes| bf16::from_le_bytes(bytes).to_f32()),
        Dtype::BOOL | Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => stored.integers(false),
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => stored.integers(true),
        other => Err(Fault::Argument(format!("elements of the type {other} are not supported"))),
    }
}

/// A tensor as the file has it.
struct Stored<'a> {
    name: &'a str,
    shape: &'a [usize],
    bytes: &'a [u8],
    /// The bytes of an element.
    size: usize,
}

impl Stored<'_> {
    fn floats<T: Real, const N: usize>(&self, number: impl Fn([u8; N]) -> T) -> Result<Parameter, Fault> {
        self.holding(self.bytes.as_chunks().0.iter().map(|&bytes| number(bytes)))
    }

    fn integers(&self, is_signed: bool) -> Result<Parameter, Fault> {
        self.holding(self.bytes.chunks(self.size).map(|bytes| {
            let sign = -i128::from(is_signed && bytes[self.size - 1] >= 0x80);
            bytes.iter().rfold(sign, |number, &byte| number << 8 | i128::from(byte)) as f64
        }))
    }

    fn holding<T: Real>(&self, mut elements: impl Iterator<Item = T>) -> Result<Parameter, Fault> {
        Parameter::from_fn(self.name, self.shape, || elements.next().unwrap_or_default())
            .map_err(|error| error.fault().clone())
    }
}
