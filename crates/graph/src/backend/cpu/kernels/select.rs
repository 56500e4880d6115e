//! Kernels that select the largest or smallest elements along the last axis. They have no gradient.

use std::cmp::Ordering;

use lockgrad_kernels::{Layout, Real, Room, Source, Write, lane};

use crate::backend::cpu::kernel::get_lists;
use crate::backend::cpu::{Forward, Kernel, KernelContext};
use crate::ir::ArgMaxRule;

/// Up to this `k`, the best elements are kept sorted by insertion. Above it, periodic selection is faster.
const MAX_INSERTION_K: usize = 16;

pub(super) struct TopKKernel {
    run_count: usize,
    len: usize,
    k: usize,
    largest: bool,
}

impl TopKKernel {
    pub fn new(operand: &Layout, result: &Layout, largest: bool) -> Self {
        let ((runs, (len, _)), (_, (k, _))) = (operand.split_last(), result.split_last());
        TopKKernel { run_count: runs.size(), len, k, largest }
    }

    /// Leaves the indices of the best `k` elements of `x` at the start of `order`.
    fn select_indices<T: Real>(&self, x: Source<T>, order: &mut Vec<usize>) {
        let TopKKernel { len, k, largest, .. } = *self;
        let compare = |&i: &usize, &j: &usize| -> Ordering {
            let (a, b) = (x.get(i).wide(), x.get(j).wide());
            let ascending = a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
            if largest { ascending.reverse() } else { ascending }.then(i.cmp(&j))
        };
        order.clear();
        order.make_room(2 * k + 1);
        let (mut threshold, sign, mut next) = (f64::NAN, if largest { 1.0 } else { -1.0 }, 0);
        // Most elements are below the best `k` so far, and cost only one comparison.
        while let Some(index) = (next..len)
            .find(|&at| (x.get(at).wide() * sign).partial_cmp(&threshold).is_none_or(Ordering::is_gt))
        {
            next = index + 1;
            order.push(index);
            if k <= MAX_INSERTION_K {
                let mut position = order.len() - 1;
                while position > 0 && compare(&index, &order[position - 1]).is_lt() {
                    (order[position], position) = (order[position - 1], position - 1);
                }
                order[position] = index;
                order.truncate(k);
                threshold = order.get(k - 1).map_or(threshold, |&last| x.get(last).wide() * sign);
            } else if order.len() == 2 * k {
                threshold = x.get(*order.select_nth_unstable_by(k - 1, compare).1).wide() * sign;
                order.truncate(k);
            }
        }
        if k > MAX_INSERTION_K {
            order.select_nth_unstable_by(k - 1, compare);
            order[..k].sort_unstable_by(compare);
        }
    }
}

impl Kernel for TopKKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let [order] = get_lists(&mut context.lists);
        for node in 0..batch.node_count() {
            for run in 0..self.run_count {
                self.select_indices(batch.operand(0).part(node, run, self.len), order);
                let indices = batch.output().part(node, run, self.k);
                (0..self.k).for_each(|at| indices.put(at, T::of(order[at] as f64), Write::Overwrite));
            }
        }
    }
}

pub(super) struct ArgMaxMaskKernel {
    rule: ArgMaxRule,
    run_count: usize,
    len: usize,
}

impl ArgMaxMaskKernel {
    pub fn new(rule: ArgMaxRule, layout: &Layout) -> Self {
        let (runs, (len, _)) = layout.split_last();
        ArgMaxMaskKernel { rule, run_count: runs.size(), len }
    }
}

impl Kernel for ArgMaxMaskKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let (one, sign) = (T::of(1.0), T::of(if self.rule == ArgMaxRule::AllMinima { -1.0 } else { 1.0 }));
        for (node, run) in
            (0..batch.node_count()).flat_map(|node| (0..self.run_count).map(move |run| (node, run)))
        {
            let (x, y) =
                (batch.operand(0).part(node, run, self.len), batch.output().part(node, run, self.len));
            if self.rule == ArgMaxRule::FirstMaximum {
                let is_pixel = batch.operand(1).part(node, run, self.len);
                let is_better = |next: f64, best: f64| next > best || next.is_nan();
                let argmax =
                    (0..self.len).filter(|&index| is_pixel.get(index) == one).reduce(|best, next| {
                        if is_better(x.get(next).wide(), x.get(best).wide()) { next } else { best }
                    });
                y.fill(T::default());
                argmax.into_iter().for_each(|index| y.put(index, one, Write::Overwrite));
            } else {
                lane::share(context.isa, x, lane::extreme(context.isa, x, sign), one, y, Write::Overwrite);
            }
        }
    }
}
