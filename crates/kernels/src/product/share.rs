//! One product on several threads, each with its own columns of `B` and `C`.

use super::{Axis, Matrix, Packed, Product};
use crate::{Crew, Isa, Real, Source};

/// How many multiply-adds take as long as streaming one element.
const PRODUCTS_PER_ELEMENT: usize = 32;
/// A product of fewer rows than this waits for `B` rather than for its arithmetic.
const LEAST_ROWS: usize = 4;
/// Shares are whole panels, on any instruction set.
const COLUMNS: usize = 64;

struct Part<'a, T>(Product<'a, T>);

// SAFETY: a product is cut into parts only if it `is_separable`, so none writes what another can reach. `run_on`
// returns after all have been used, and shows its threads nothing else.
unsafe impl<T: Real> Send for Part<'_, T> {}

impl<T: Real> Product<'_, T> {
    /// As [`run`](Self::run), on as many of the crew's threads as are worth it. Each keeps its own panels in `packed`.
    pub fn run_on(&self, isa: Isa, crew: &mut Crew, packed: Option<&mut Shares>) {
        let (rows, depth, columns) = (self.c.rows.len(), self.b.rows.len(), self.c.columns.len());
        let cost = rows.max(LEAST_ROWS).saturating_mul(depth).saturating_mul(columns) / PRODUCTS_PER_ELEMENT;
        let panels = columns.div_ceil(COLUMNS);
        let most = crew.threads.count().min(panels);
        let count = if most > 1 && rows > 0 && crew.threads.worth_using(cost) > 1 && self.is_separable() {
            most
        } else {
            1
        };
        let (threads, desks) = crew.seats(count);
        let mut packed = packed.map(|shares| shares.for_threads(count).iter_mut());
        let mut next = || packed.as_mut().and_then(Iterator::next);
        if count == 1 {
            return self.run(isa, next(), &mut desks[0].products);
        }
        let part = |index: usize| {
            let [first, end] = [index, index + 1].map(|index| columns.min(index * panels / count * COLUMNS));
            let Product { a, b, c, addend } = *self;
            let addend = addend.map(|addend| addend.column_block(first, end - first));
            (
                Part(Product {
                    a,
                    b: b.column_block(first, end - first),
                    c: c.column_block(first, end - first),
                    addend,
                }),
                next(),
            )
        };
        let parts: Vec<_> = (0..count).map(part).collect();
        threads.for_each(parts.into_iter().zip(desks), |((part, packed), desk)| {
            part.0.run(isa, packed, &mut desk.products)
        });
    }

    /// Whether the elements of `C` are all different cells, and apart from what is read.
    fn is_separable(&self) -> bool {
        let (c, columns) = (self.c.source(), self.c.columns.len());
        let rows_are_apart = match c.rows {
            Axis::Strided { len, step } => len <= 1 || step >= columns,
            Axis::Listed(starts) => starts.is_sorted_by(|above, below| above + columns <= *below),
        };
        let is_apart = |other: Matrix<Source<T>>| !other.cells().overlaps(c.cells());
        c.columns.is_dense()
            && rows_are_apart
            && is_apart(self.a)
            && is_apart(self.b)
            && self.addend.is_none_or(|addend| is_apart(addend) || addend.is_same(c))
    }
}

/// The panels of one right-hand matrix, whole for one thread and in shares for several.
#[derive(Debug, Default)]
pub struct Shares {
    whole: Packed,
    parts: Vec<Packed>,
    /// Whether a product has used the matrix since they were retired, with or without them.
    is_used: bool,
    expected_rows: usize,
}

impl Shares {
    /// Forgets the matrix, and keeps the memory.
    pub fn retire(&mut self) {
        self.is_used = false;
        self.parts.iter_mut().chain([&mut self.whole]).for_each(Packed::retire);
    }

    /// Returns the memory of the panels.
    pub fn count_bytes(&self) -> usize {
        self.parts.iter().chain([&self.whole]).map(|packed| packed.panels.count_bytes()).sum()
    }

    /// These, for a product of some `rows` among the `expected` ones, unless it seems to be the only one. Panels that
    /// are made a block at a time and then dropped stay in the cache.
    pub fn if_worth_keeping(&mut self, rows: usize, expected: usize) -> Option<&mut Self> {
        self.expected_rows = expected;
        (std::mem::replace(&mut self.is_used, true) || rows < expected).then_some(self)
    }

    fn for_threads(&mut self, count: usize) -> &mut [Packed] {
        if count > 1 && count != self.parts.len() {
            self.parts = (0..count).map(|_| Packed::default()).collect();
        }
        let packed = if count == 1 { std::slice::from_mut(&mut self.whole) } else { &mut self.parts };
        packed.iter_mut().for_each(|packed| packed.expect(self.expected_rows));
        packed
    }
}
