//! The checksum of a file: a sum of hashes, so that it survives a program that only puts the entries in another order.

use safetensors::Dtype;

use super::OWN;

pub(super) const KEY: &str = "lockgrad.checksum";

/// The 64-bit FNV-1a hash of the bytes so far.
#[derive(Clone, Copy)]
pub(super) struct Hash(u64);

impl Hash {
    const EMPTY: Hash = Hash(0xcbf2_9ce4_8422_2325);

    /// The start of a tensor's, which its bytes follow.
    pub fn of_tensor(name: &str, dtype: Dtype) -> Self {
        Hash::EMPTY.then(name.as_bytes()).then(dtype.to_string().as_bytes())
    }

    pub fn then(self, bytes: &[u8]) -> Self {
        Hash(bytes.iter().fold(self.0, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)))
    }
}

pub(super) fn checksum<'a>(
    texts: impl IntoIterator<Item = (&'a String, &'a String)>,
    tensors: impl IntoIterator<Item = Hash>,
) -> String {
    let own = texts.into_iter().filter(|(key, _)| key.starts_with(OWN));
    let texts = own.map(|(key, text)| Hash::EMPTY.then(key.as_bytes()).then(text.as_bytes()));
    format!("{:016x}", texts.chain(tensors).fold(0, |sum: u64, hash| sum.wrapping_add(hash.0)))
}
