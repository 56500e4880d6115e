//! An allocator of ranges in the arena. It only computes offsets, and owns no memory.

use std::ops::Range;

use foldhash::HashMap;
use lockgrad_kernels::Room;

use crate::ir::CACHE_LINE_ELEMENTS;

/// From this number of elements on, free ranges are merged and split. Smaller ones are reused only by size class, which
/// takes constant time.
const MIN_MERGED_LEN: usize = 1 << 12;

#[derive(Default)]
pub(super) struct ArenaAllocator {
    /// The end of the highest range in use.
    pub len: usize,
    /// The maximum of `len` before any [`truncate`](Self::truncate).
    pub previous_peak: usize,
    /// The starts of the small free ranges, by length.
    small_ranges: HashMap<usize, Vec<usize>>,
    /// Sorted, and not adjacent.
    large_ranges: Vec<Range<usize>>,
}

impl ArenaAllocator {
    pub fn clear(&mut self) {
        (self.len, self.previous_peak) = (0, 0);
        self.small_ranges.retain(|_, starts| !starts.is_empty());
        self.small_ranges.values_mut().for_each(Vec::clear);
        self.large_ranges.clear();
    }

    pub fn get_peak_len(&self) -> usize {
        self.len.max(self.previous_peak)
    }

    /// Takes `len` elements from the end of the arena, and returns their offset.
    #[inline]
    pub fn append(&mut self, len: usize) -> usize {
        let start = if len < CACHE_LINE_ELEMENTS { self.len } else { align(self.len) };
        // After an overflow, the request for the arena's memory fails.
        self.len = start.saturating_add(len);
        start
    }

    /// Frees an appended `range`, if it is still at the end of the arena.
    pub fn truncate(&mut self, range: Range<usize>) {
        if range.end == self.len {
            (self.previous_peak, self.len) = (self.get_peak_len(), range.start);
        }
    }

    /// Returns a range of at least `len` elements, which is a freed one if possible.
    pub fn allocate(&mut self, len: usize) -> Range<usize> {
        let len = round_to_size_class(len);
        let start = if len < MIN_MERGED_LEN {
            // The most recently freed range is the most likely to be in the cache.
            self.small_ranges.get_mut(&len).and_then(Vec::pop).unwrap_or_else(|| self.append(len))
        } else {
            self.allocate_large(len)
        };
        start..start.saturating_add(len)
    }

    /// Best fit. If no free range is large enough, one at the end of the arena is extended.
    fn allocate_large(&mut self, len: usize) -> usize {
        let fitting = self.large_ranges.iter().enumerate().filter(|(_, range)| range.len() >= len);
        let Some((index, range)) = fitting.min_by_key(|(_, range)| range.len()) else {
            if let Some(last) = self.large_ranges.pop_if(|last| last.end == self.len) {
                self.len = last.start;
            }
            return self.append(len);
        };
        let start = range.start;
        self.large_ranges[index].start += len;
        if self.large_ranges[index].is_empty() {
            self.large_ranges.remove(index);
        }
        start
    }

    /// Frees an [allocated](Self::allocate) range, or a part of one that is aligned to cache lines.
    pub fn free(&mut self, mut range: Range<usize>) {
        let index = self.large_ranges.partition_point(|other| other.start < range.start);
        let mut merged = index..index;
        if index > 0 && self.large_ranges[index - 1].end == range.start {
            (range.start, merged.start) = (self.large_ranges[index - 1].start, index - 1);
        }
        if let Some(next) = self.large_ranges.get(index).filter(|next| next.start == range.end) {
            (range.end, merged.end) = (next.end, index + 1);
        }
        if range.len() < MIN_MERGED_LEN && merged.is_empty() {
            let starts = self.small_ranges.entry(range.len()).or_default();
            starts.make_room(1);
            starts.push(range.start);
        } else {
            self.large_ranges.splice(merged, [range]);
        }
    }
}

/// Rounds `len` up to whole cache lines.
pub(super) fn align(len: usize) -> usize {
    len.checked_next_multiple_of(CACHE_LINE_ELEMENTS).unwrap_or(len)
}

/// Rounds a small `len` up by at most an eighth, so that similar lengths can reuse each other's memory.
fn round_to_size_class(len: usize) -> usize {
    if len < MIN_MERGED_LEN {
        align(len.next_multiple_of(1 << len.max(1).ilog2().saturating_sub(3)))
    } else {
        align(len)
    }
}
