//! Tiling, which is a broadcast and a copy for each axis.

use crate::Var;
use crate::ir::checked_layout;

impl Var<'_> {
    /// This tensor laid end to end `counts[i]` times along axis `i`. The shorter of the shape and `counts` gains ones
    /// in front, so a shape `[2, 3]` becomes `[2, 6]` by `[2]`, and `[4, 2, 3]` by `[4, 1, 1]`.
    #[track_caller]
    pub fn tile(self, counts: &[usize]) -> Self {
        let (own, mut tiled) = (self.extents(), self);
        let padded = |list: &[usize]| [&vec![1; own.len().max(counts.len()) - list.len()], list].concat();
        let (mut shape, counts) = (padded(&own), padded(counts));
        let result: Vec<usize> =
            shape.iter().zip(&counts).map(|(extent, &count)| extent.saturating_mul(count)).collect();
        if let Err(fault) = checked_layout(&result) {
            return self.refuse("tile", fault);
        }
        for (axis, &count) in counts.iter().enumerate().rev().filter(|(_, count)| **count != 1) {
            let [outer, inner] = [&shape[..axis], &shape[axis..]].map(|axes| axes.iter().product());
            tiled = tiled.reshape(&[outer, 1, inner]).broadcast_to(&[outer, count, inner]);
            shape[axis] *= count;
        }
        tiled.reshape(&result)
    }
}
