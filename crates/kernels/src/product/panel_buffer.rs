//! Memory for packed panels.
//!
//! A model streams all its panels in each step, so small pages cost many TLB misses. One weight is usually too small to
//! fill huge pages of its own, so panels are allocated consecutively from shared chunks.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use crate::buffer::CACHE_LINE;
use crate::{Buffer, OutOfMemory, Precision, Real, Sink, room};

const CHUNK_BYTES: usize = 16 << 20;

/// Smaller panels have a chunk of their own, so that a small model does not make a huge page resident.
const MIN_SHARED_BYTES: usize = 256 << 10;

/// The latest shared chunk, and the number of its words that have been allocated. It stays allocated, so that
/// short-lived buffers reuse it.
static LATEST_CHUNK: Mutex<Option<(Arc<Chunk>, usize)>> = Mutex::new(None);

/// It is freed with the last of its buffers.
#[derive(Debug)]
struct Chunk {
    start: NonNull<f64>,
    /// Owns the memory, which is accessed only through `start`.
    _memory: Buffer,
}

// SAFETY: a chunk is only an address. Its memory is accessed through buffers, which do not overlap and need `&mut
// self`.
unsafe impl Send for Chunk {}
// SAFETY: as above.
unsafe impl Sync for Chunk {}

impl Chunk {
    fn new(word_count: usize) -> Result<Arc<Self>, OutOfMemory> {
        let mut memory = Buffer::zeros(Precision::F64, word_count)?;
        Ok(Arc::new(Chunk { start: NonNull::from_mut(memory.as_mut_slice::<f64>()).cast(), _memory: memory }))
    }
}

/// The words from `offset` to `offset + word_count` of a chunk.
#[derive(Debug, Default)]
pub(super) struct PanelBuffer {
    chunk: Option<Arc<Chunk>>,
    offset: usize,
    word_count: usize,
}

impl PanelBuffer {
    pub fn count_bytes(&self) -> usize {
        self.word_count * size_of::<f64>()
    }

    /// Returns at least `len` elements, which keep their contents unless the buffer has to grow. Running out of memory
    /// is [thrown](room::throw).
    #[inline]
    pub fn get_elements<T: Real>(&mut self, len: usize) -> Sink<'_, T> {
        let bytes = len.saturating_mul(size_of::<T>());
        if bytes > self.count_bytes() {
            // A buffer that grows would leave holes in a shared chunk.
            let buffer = PanelBuffer::allocate(bytes, self.chunk.is_none());
            *self = buffer.unwrap_or_else(|error| room::throw(error));
        }
        let Some(chunk) = &self.chunk else { return Sink::default() };
        // SAFETY: `allocate` gave this range of the chunk to no other live buffer, and the chunk lives as long as
        // `self`.
        let words =
            unsafe { NonNull::slice_from_raw_parts(chunk.start.add(self.offset), self.word_count).as_mut() };
        Sink::from(Cell::from_mut(bytemuck::cast_slice_mut(words)).as_slice_of_cells())
    }

    #[cold]
    fn allocate(bytes: usize, may_share: bool) -> Result<Self, OutOfMemory> {
        const CHUNK_WORDS: usize = CHUNK_BYTES / size_of::<f64>();
        let word_count = bytes.div_ceil(CACHE_LINE) * (CACHE_LINE / size_of::<f64>());
        if !may_share || !(MIN_SHARED_BYTES..=CHUNK_BYTES / 2).contains(&bytes) {
            return Ok(PanelBuffer { chunk: Some(Chunk::new(word_count)?), offset: 0, word_count });
        }
        let mut latest = LATEST_CHUNK.lock().unwrap_or_else(PoisonError::into_inner);
        // `get_mut` also orders the writes of the dropped buffers before those of the new one.
        let (chunk, offset) = match latest.take() {
            Some((mut chunk, used_count)) => match Arc::get_mut(&mut chunk) {
                Some(_) => (chunk, 0),
                None if used_count + word_count <= CHUNK_WORDS => (chunk, used_count),
                None => (Chunk::new(CHUNK_WORDS)?, 0),
            },
            None => (Chunk::new(CHUNK_WORDS)?, 0),
        };
        *latest = Some((chunk.clone(), offset + word_count));
        Ok(PanelBuffer { chunk: Some(chunk), offset, word_count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_do_not_overlap_and_outlive_each_other() {
        let lens = [0, 5, 70_000, 1_000_000, 2_000_000, 65_537, 2_000_000, 3_000_000, 100_000];
        let mut buffers = lens.map(|len| (len, PanelBuffer::default()));
        for (index, (len, buffer)) in buffers.iter_mut().enumerate() {
            buffer.get_elements(*len).fill(index as f32);
        }
        for (index, (len, mut buffer)) in buffers.into_iter().enumerate() {
            let elements = buffer.get_elements::<f32>(len).source();
            assert!((0..len).all(|at| elements.get(at) == index as f32), "buffer {index}");
        }
    }
}
