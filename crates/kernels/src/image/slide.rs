//! Where windows lie along one axis. Convolution, pooling, Fold, Unfold and FlatMerge all ask this.

use std::ops::Range;

/// `count` windows of `size` taps. Tap `u` of window `i` is cell `⌊i·stride⌋ + u·dilation − before`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slide {
    /// The cells that the axis has.
    pub len: usize,
    /// The cells that are not cropped away. Any other is padding.
    pub visible: Range<usize>,
    /// The margins. A positive one pads, and a negative one crops.
    pub before: i64,
    /// The margin at the end.
    pub after: i64,
    /// The taps of a window.
    pub size: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// The distance between windows, as a numerator and a denominator. A float would drift to the wrong cell.
    pub stride: (usize, usize),
    /// The number of windows.
    pub count: usize,
}

impl Slide {
    /// Where a window starts, counted from the start of the margin.
    #[inline]
    pub fn start(&self, window: usize) -> usize {
        let (numerator, denominator) = self.stride;
        let product = window as u128 * numerator as u128;
        // Saturated far past any image, where every tap is padding.
        (if denominator == 1 { product } else { product / denominator as u128 }).min(usize::MAX as u128 / 4)
            as usize
    }

    /// The distance from the start of the margin to the end of the last window.
    pub fn reach(&self) -> usize {
        self.start(self.count - 1) + self.extent()
    }

    /// The visible cells before the end of the last window.
    pub fn reached(&self) -> Range<usize> {
        let Range { start, end } = self.visible;
        start..(self.reach() as i64 - self.before).clamp(start as i64, end as i64) as usize
    }

    /// The distance that one window covers.
    pub fn extent(&self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// The cell under a tap, which may lie outside the axis.
    #[inline]
    pub fn cell(&self, window: usize, tap: usize) -> i64 {
        (self.start(window) + tap * self.dilation) as i64 - self.before
    }

    /// The taps of a window that lie among `cells`.
    #[inline]
    pub fn taps_within(&self, window: usize, cells: Range<i64>) -> Range<usize> {
        let first = self.cell(window, 0);
        let taps_before = |cell: i64| ((cell - first).max(0) as usize).div_ceil(self.dilation).min(self.size);
        taps_before(cells.start)..taps_before(cells.end)
    }

    /// The taps of a window that are not padding.
    #[inline]
    pub fn taps(&self, window: usize) -> Range<usize> {
        self.taps_within(window, self.visible.start as i64..self.visible.end as i64)
    }

    /// The cells under [`taps`](Self::taps).
    #[inline]
    pub fn cells(&self, window: usize) -> impl DoubleEndedIterator<Item = usize> {
        self.taps(window).map(move |tap| self.cell(window, tap) as usize)
    }

    /// Whether the windows cover each cell once, and no padding.
    pub fn tiles(&self) -> bool {
        let abut = self.stride == (self.size, 1) && (self.dilation == 1 || self.size == 1);
        abut && self.before == 0 && self.visible.end == self.len && self.count * self.size == self.len
    }
}
