//! The gradient of one parameter.

use lockgrad_kernels::{Buffer, Isa, OutOfMemory, Precision, Real, Write, lane, with_real};

use super::GradientFormat;
use crate::Threads;
use crate::storage::WeakParameter;

pub(crate) struct Gradient {
    pub parameter: WeakParameter,
    pub id: u64,
    pub name: String,
    /// As large as the parameter, but the pages past those that are written cost no memory.
    pub values: Buffer,
    pub format: GradientFormat,
}

impl Gradient {
    pub fn new(
        (parameter, id, name): (WeakParameter, u64, &str),
        size: (usize, usize),
        precision: Precision,
    ) -> Self {
        Gradient {
            parameter,
            id,
            name: name.to_owned(),
            values: Buffer::new(precision),
            format: GradientFormat::new(size, precision),
        }
    }

    /// The product of its factors, if it has any, for a reader that cannot modify it.
    pub fn product(&self) -> Option<Buffer> {
        (!self.format.factors.is_empty()).then(|| {
            let mut product = Buffer::default();
            with_real!(self.values.precision(), T => {
                self.format.factors.multiply(product.scratch::<T>(self.values.len()));
            });
            product
        })
    }

    /// Multiplies out its factors, if it has any.
    pub fn materialize(&mut self) {
        with_real!(self.values.precision(), T => self.format.materialize(self.values.as_sink::<T>()));
    }

    /// Prepares it for a writer that adds to some rows, or to all. Generic callers use this, so that no product is
    /// compiled in their crates.
    pub fn open(&mut self, rows_only: bool) {
        with_real!(self.values.precision(), T => match rows_only {
            true => self.format.begin_sparse_write(self.values.as_sink::<T>()),
            false => drop(self.format.begin_dense_write(self.values.as_sink::<T>(), false)),
        });
    }

    /// The elements that may not be zero.
    pub fn elements<'a, T: Real>(&'a self, product: &'a Option<Buffer>) -> &'a [T] {
        product.as_ref().map_or_else(|| &self.values.as_slice()[..self.format.written()], Buffer::as_slice)
    }

    pub fn norm<T: Real>(&self, isa: Isa) -> f64 {
        lane::SquaredNorm::new(isa, self.elements::<T>(&self.product()).into()).to_root(1.0)
    }

    /// Returns at least the [`norm`](Self::norm), without multiplying out factors whose product cannot overflow.
    pub fn compute_upper_bound<T: Real>(&self, isa: Isa) -> f64 {
        let factors = &self.format.factors;
        let bound = (!factors.is_empty()).then(|| factors.multiply_norms::<T>());
        bound.filter(|&bound| bound < f64::from(f32::MAX) / 2.0).unwrap_or_else(|| self.norm::<T>(isa))
    }

    /// Calls `read` with the written values in the given precision.
    pub fn with_values<T: Real>(&self, read: impl FnOnce(&[T])) -> Result<(), OutOfMemory> {
        let converted =
            (self.values.precision() != T::PRECISION).then(|| self.values.converted(T::PRECISION));
        read(converted.transpose()?.as_ref().unwrap_or(&self.values).as_slice());
        Ok(())
    }

    pub fn add<T: Real>(
        &mut self,
        other: &mut Gradient,
        isa: Isa,
        threads: &Threads,
    ) -> Result<(), OutOfMemory> {
        if self.format.is_unwritten() && !other.format.factors.is_empty() {
            return self.format.factors.join(&other.format.factors);
        }
        other.materialize();
        let add = |from: &[T], to: &mut [T], write| {
            lane::affine(isa, from.into(), T::of(1.0), T::default(), to.into(), write);
        };
        other.with_values(|addend: &[T]| {
            if other.format.all {
                let write = self.format.begin_dense_write(self.values.as_sink::<T>(), true);
                let share = threads.share_of(addend.len());
                let parts = addend.chunks(share).zip(self.values.as_mut_slice().chunks_mut(share));
                threads.for_each(parts, |(from, to)| add(from, to, write));
            } else {
                let width = self.format.width;
                self.open(true);
                for (&row, from) in other.format.rows.iter().zip(addend.chunks(width.max(1))) {
                    let index = self.format.get_or_insert_row(self.values.as_sink::<T>(), row);
                    add(from, &mut self.values.as_mut_slice()[index * width..][..width], Write::Add);
                }
            }
        })
    }
}
