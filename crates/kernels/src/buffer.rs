//! Owned, aligned storage whose element type is chosen at run time.

use std::cell::Cell;

use crate::{OutOfMemory, Precision, Real, Sink, room, with_real};

pub(crate) const CACHE_LINE: usize = 64;

const HUGE_PAGE: usize = 2 << 20;

/// A batch's rows lie all over the arena, and with small pages many of them miss the address cache.
fn ask_for_huge_pages(_words: &mut [u64]) {
    #[cfg(target_os = "linux")]
    // SAFETY: the memory is borrowed, and this advice changes neither its content nor its rights. It may be ignored.
    unsafe {
        libc::madvise(_words.as_mut_ptr().cast(), size_of_val(_words), libc::MADV_HUGEPAGE);
    }
}

/// A growable run of `f32` or `f64` that starts on a cache line.
#[derive(Debug, Default)]
pub struct Buffer {
    // Aligned by hand: the allocator gives lazily zeroed pages only for small alignments, and
    // the gradient of an embedding table touches few of its pages.
    words: Vec<u64>,
    skipped: usize,
    len: usize,
    /// The length that it can reach without moving. The elements past `len` are zeros.
    room: usize,
    precision: Precision,
}

impl Buffer {
    /// An empty buffer.
    pub fn new(precision: Precision) -> Self {
        Buffer { precision, ..Buffer::default() }
    }

    /// A buffer of `len` zeros.
    pub fn zeros(precision: Precision, len: usize) -> Result<Self, OutOfMemory> {
        let bytes = len.saturating_mul(with_real!(precision, T => size_of::<T>()));
        // A huge page is resident as a whole, so one that is partly used may waste at most a third of the size.
        let huge_bytes = bytes.saturating_add((bytes / 3).min(HUGE_PAGE - 1)) / HUGE_PAGE * HUGE_PAGE;
        let alignment = if huge_bytes == 0 { CACHE_LINE } else { HUGE_PAGE };
        let words = bytes.max(huge_bytes).saturating_add(alignment).div_ceil(size_of::<u64>());
        room::check::<u64>(words)?;
        let mut words: Vec<u64> = bytemuck::try_zeroed_vec(words).map_err(|()| OutOfMemory { bytes })?;
        let skipped = words.as_ptr().align_offset(alignment);
        if alignment == HUGE_PAGE {
            ask_for_huge_pages(&mut words[skipped..][..huge_bytes / size_of::<u64>()]);
        }
        Ok(Buffer { skipped, words, len, room: len, precision })
    }

    /// A copy, in the given precision.
    pub fn converted(&self, precision: Precision) -> Result<Self, OutOfMemory> {
        let mut copy = Buffer::zeros(precision, self.len)?;
        with_real!(self.precision, T => copy.write(0, self.as_slice::<T>()));
        Ok(copy)
    }

    /// The element type.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// How many elements it has.
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the size of its elements in bytes.
    pub fn count_bytes(&self) -> usize {
        self.len * with_real!(self.precision, T => size_of::<T>())
    }

    /// Adds zeros until it has at least `len` elements.
    #[inline]
    pub fn grow(&mut self, len: usize) -> Result<(), OutOfMemory> {
        if len <= self.len { Ok(()) } else { self.lengthen(len, len) }
    }

    /// As [`grow`](Self::grow), for a buffer that is likely to grow again. While it moves, its contents take memory
    /// twice.
    #[inline]
    pub fn grow_with_headroom(&mut self, len: usize) -> Result<(), OutOfMemory> {
        if len <= self.len { Ok(()) } else { self.lengthen(len, len.saturating_mul(3)) }
    }

    #[cold]
    fn lengthen(&mut self, len: usize, min_capacity: usize) -> Result<(), OutOfMemory> {
        if len > self.room {
            // Pages cost nothing until they are touched, but each move touches them all again.
            let mut larger = Buffer::zeros(self.precision, min_capacity.max(self.room.saturating_mul(4)))
                .or_else(|_| Buffer::zeros(self.precision, len))?;
            with_real!(self.precision, T => larger.write(0, self.as_slice::<T>()));
            *self = larger;
        }
        self.len = len;
        Ok(())
    }

    /// Stores `values` from `start` on, converting them to the buffer's precision.
    pub fn write<'a, U: Real>(&mut self, start: usize, values: impl IntoIterator<Item = &'a U>) {
        with_real!(self.precision, T => {
            let slots = &mut self.as_mut_slice::<T>()[start..];
            slots.iter_mut().zip(values).for_each(|(slot, value)| *slot = value.convert());
        });
    }

    /// The elements. Panics if `T` is not the buffer's precision.
    #[inline]
    pub fn as_slice<T: Real>(&self) -> &[T] {
        assert_eq!(T::PRECISION, self.precision);
        &bytemuck::cast_slice(&self.words[self.skipped..])[..self.len]
    }

    /// The elements, for writing. Panics if `T` is not the buffer's precision.
    #[inline]
    pub fn as_mut_slice<T: Real>(&mut self) -> &mut [T] {
        assert_eq!(T::PRECISION, self.precision);
        &mut bytemuck::cast_slice_mut(&mut self.words[self.skipped..])[..self.len]
    }

    /// The elements, for kernels that read and write rows of one buffer.
    #[inline]
    pub fn as_sink<T: Real>(&mut self) -> Sink<'_, T> {
        Sink::from(Cell::from_mut(self.as_mut_slice()).as_slice_of_cells())
    }

    /// At least `len` elements of working space, which must be written before they are read. A refusal is
    /// [thrown](room::throw).
    #[inline]
    pub fn scratch<T: Real>(&mut self, len: usize) -> Sink<'_, T> {
        self.reopen::<T>(len);
        self.poison(len);
        self.as_sink()
    }

    /// As [`scratch`](Self::scratch), but holding what was last written there.
    #[inline]
    pub(crate) fn reopen<T: Real>(&mut self, len: usize) -> Sink<'_, T> {
        if T::PRECISION != self.precision {
            *self = Buffer::new(T::PRECISION);
        }
        self.grow(len).unwrap_or_else(|refusal| room::throw(refusal));
        self.as_sink()
    }

    /// In a debug build, fills up to `len` elements with NaN, so that a kernel that reads what it should have written
    /// fails the tests.
    #[inline]
    pub fn poison(&mut self, len: usize) {
        if cfg!(debug_assertions) {
            let len = len.min(self.len);
            with_real!(self.precision, T => self.as_mut_slice()[..len].fill(T::NAN));
        }
    }
}
