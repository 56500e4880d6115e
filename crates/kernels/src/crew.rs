//! Splitting one kernel call among threads.

use std::ops::Range;

use arrayvec::ArrayVec;

use crate::product::{Packed, Workspace};
use crate::{Buffer, Real, Rows, RowsMut, Sink, Source, Threads, Write, room};

/// The threads that a kernel may use, and the working memory of each.
#[derive(Debug, Default)]
pub struct Crew {
    /// They may be changed between calls.
    pub threads: Threads,
    desks: Vec<Desk>,
}

/// One thread's working memory, which lasts from call to call.
#[derive(Debug, Default)]
pub(crate) struct Desk {
    pub lists: [Vec<usize>; 4],
    pub stage: Buffer,
    pub sums: Buffer,
    pub spares: [Buffer; 2],
    pub totals: Vec<f64>,
    pub products: Workspace,
    pub packed: Vec<Packed>,
}

impl Crew {
    /// The threads, and a desk for each of `count`.
    #[inline]
    pub(crate) fn seats(&mut self, count: usize) -> (&Threads, &mut [Desk]) {
        if self.desks.len() < count {
            self.desks.resize_with(count, Desk::default);
        }
        (&self.threads, &mut self.desks[..count])
    }

    /// Cuts the rows into a run for each thread, calls `work` on each run, and returns the desks in that order.
    ///
    /// Every operand comes with the span of one of its rows, and a row takes as long as streaming `cost` elements.
    /// If the runs' memory would overlap, as the gradients of a shared operand do, there is only one run.
    ///
    /// `work` must call no code from outside this crate: see the safety comment on [`Part`].
    pub(crate) fn share<T: Real, const I: usize, const O: usize>(
        &mut self,
        cost: usize,
        inputs: [(Rows<T>, usize); I],
        outputs: [(RowsMut<T>, usize); O],
        work: impl Fn(&mut Desk, Range<usize>, [Rows<T>; I], [RowsMut<T>; O]) + Sync,
    ) -> &[Desk] {
        self.share_slices(cost, &inputs, &outputs, &|desk, rows, inputs, outputs| {
            let operands = inputs.try_into().ok().zip(outputs.try_into().ok());
            let (inputs, outputs) = operands.expect("they are those that were given");
            work(desk, rows, inputs, outputs)
        })
    }

    /// The part of [`share`](Self::share) that is compiled once for all kernels.
    fn share_slices<T: Real>(
        &mut self,
        cost: usize,
        inputs: &[(Rows<T>, usize)],
        outputs: &[(RowsMut<T>, usize)],
        work: &Work<T>,
    ) -> &[Desk] {
        let rows = inputs[0].0.starts.len();
        let count = self.threads.worth_using(rows.saturating_mul(cost)).min(rows).max(1);
        self.seats(count);
        room::need::<usize>(if count > 1 { rows * (inputs.len() + outputs.len()) } else { 0 });
        let part = |index| Part::new(index * rows / count..(index + 1) * rows / count, inputs, outputs);
        let parts: Vec<_> = (0..count).filter(|_| count > 1).map(part).collect();
        let clash = |(index, part): (usize, &Part<T>)| parts[..index].iter().any(|other| part.clashes(other));
        if parts.is_empty() || parts.iter().enumerate().any(clash) {
            let inputs: Few<_> = inputs.iter().map(|input| input.0).collect();
            let outputs: Few<_> = outputs.iter().map(|output| output.0).collect();
            work(&mut self.desks[0], 0..rows, &inputs, &outputs);
            return &self.desks[..1];
        }
        self.threads.for_each(parts.into_iter().zip(&mut self.desks), |(part, desk)| {
            let inputs: Few<_> =
                part.inputs.iter().map(|&(data, ref starts)| Rows { data, starts }).collect();
            let outputs: Few<_> = part
                .outputs
                .iter()
                .map(|&(data, ref starts, write)| RowsMut { data, starts, write })
                .collect();
            work(desk, part.rows.clone(), &inputs, &outputs);
        });
        &self.desks[..count]
    }
}

type Work<'a, T> = dyn Fn(&mut Desk, Range<usize>, &[Rows<T>], &[RowsMut<T>]) + Sync + 'a;

/// The inputs or the outputs of one kernel.
type Few<T> = ArrayVec<T, 3>;

/// A run of rows, with each buffer cut down to what those rows span.
struct Part<'a, T> {
    rows: Range<usize>,
    inputs: Few<(Source<'a, T>, Vec<usize>)>,
    outputs: Few<(Sink<'a, T>, Vec<usize>, Write)>,
}

// SAFETY: parts go to other threads only if none writes what another can reach, and `share` returns after all have been
// used. Meanwhile the calling thread must not touch those cells through another view. `work` cannot capture one, because
// it is `Sync`, but a thread-local could hold one. So `share` is private to this crate, whose kernels use no
// thread-locals and take tables, never callbacks, from their callers.
unsafe impl<T: Real> Send for Part<'_, T> {}

impl<'a, T: Real> Part<'a, T> {
    fn new(rows: Range<usize>, inputs: &[(Rows<'a, T>, usize)], outputs: &[(RowsMut<'a, T>, usize)]) -> Self {
        let rebased = |starts: &[usize], span: usize| {
            let starts = &starts[rows.clone()];
            let (first, last) =
                starts.iter().fold((usize::MAX, 0), |(first, last), &at| (at.min(first), at.max(last)));
            (first, last - first + span, starts.iter().map(|start| start - first).collect())
        };
        let inputs = inputs.iter().map(|&(input, span)| {
            let (first, len, starts) = rebased(input.starts, span);
            (input.data.range(first, len), starts)
        });
        let outputs = outputs.iter().map(|&(output, span)| {
            let (first, len, starts) = rebased(output.starts, span);
            (output.data.range(first, len), starts, output.write)
        });
        Part { inputs: inputs.collect(), outputs: outputs.collect(), rows }
    }

    fn clashes(&self, other: &Self) -> bool {
        let disturbs = |writer: &Self, reader: &Self| {
            let outputs = reader.outputs.iter().map(|output| output.0.source());
            let mut reached = reader.inputs.iter().map(|input| input.0).chain(outputs);
            reached.any(|cells| writer.outputs.iter().any(|output| cells.overlaps(output.0.source())))
        };
        disturbs(self, other) || disturbs(other, self)
    }
}
