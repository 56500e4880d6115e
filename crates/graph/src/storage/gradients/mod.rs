//! The gradients of parameters: dense, sparse by rows, or low-rank.

mod format;
mod gradient;
mod low_rank;

use foldhash::HashMap;
pub(crate) use format::GradientFormat;
pub(crate) use gradient::Gradient;
use lockgrad_kernels::{Isa, OutOfMemory, Precision, Real, Room, Sink, Write, lane, room, with_real};
pub(crate) use low_rank::{LowRankGradient, Multiplier};
use ndarray::ArrayD;
use smallvec::SmallVec;

use crate::error::{at_caller, require};
use crate::storage::{AverageUpdate, StreamPosition, new_identity};
use crate::{Error, Fault, Parameter, Result, Threads};

/// The gradients of the parameters that a graph has used, from [`Graph::finish`](crate::Graph::finish).
///
/// A table that was only looked up has a sparse gradient: the rows that were not used cost nothing.
pub struct Gradients {
    pub(crate) identity: u64,
    pub(super) precision: Precision,
    /// The instruction set of sums, norms and updates, which is that of the graph that computed the gradients.
    pub(crate) isa: Isa,
    /// By slot.
    pub(crate) entries: Vec<Gradient>,
    pub(super) slots: HashMap<u64, usize>,
    pub(crate) average_updates: Vec<(AverageUpdate, Vec<f64>)>,
    pub(crate) mask_position: Option<StreamPosition>,
    /// Whether a pass stopped halfway, which leaves them invalid.
    pub(crate) is_incomplete: bool,
}

impl std::fmt::Debug for Gradients {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.all_written().map(|entry| &entry.name)).finish()
    }
}

impl Gradients {
    /// No gradients. Others can be [absorbed](Self::absorb) into it.
    pub fn new(precision: Precision) -> Self {
        Gradients::with_isa(precision, Isa::default())
    }

    pub(crate) fn with_isa(precision: Precision, isa: Isa) -> Self {
        Gradients {
            identity: new_identity(),
            precision,
            isa,
            is_incomplete: false,
            entries: Vec::new(),
            slots: HashMap::default(),
            average_updates: Vec::new(),
            mask_position: None,
        }
    }

    pub(crate) fn all_written(&self) -> impl Iterator<Item = &Gradient> {
        self.entries.iter().filter(|entry| !entry.format.is_empty())
    }

    pub(crate) fn written(&self, id: u64) -> Option<&Gradient> {
        self.slots.get(&id).map(|&slot| &self.entries[slot]).filter(|entry| !entry.format.is_empty())
    }

    pub(crate) fn written_mut(&mut self, id: u64) -> Option<&mut Gradient> {
        self.slots.get(&id).map(|&slot| &mut self.entries[slot]).filter(|entry| !entry.format.is_empty())
    }

    /// The parameters that have a gradient.
    pub fn parameters(&self) -> impl Iterator<Item = Parameter> {
        self.all_written().filter_map(|entry| entry.parameter.upgrade())
    }

    /// A dense copy of the gradient of `parameter`, or `None` if no loss has depended on it.
    pub fn get<T: Real>(&self, parameter: &Parameter) -> Option<ArrayD<T>> {
        self.written(parameter.id())?;
        let mut array = ArrayD::default(parameter.shape());
        let target = array.as_slice_mut()?;
        let read = || {
            self.read(parameter.id(), target);
            Ok::<_, OutOfMemory>(())
        };
        room::catch(read).expect("a copy of a gradient needs memory");
        Some(array)
    }

    /// The rows of `parameter` that have a gradient, in order of first use, if its gradient is sparse.
    pub fn sparse_rows(&self, parameter: &Parameter) -> Option<&[usize]> {
        let format = &self.written(parameter.id())?.format;
        (!format.all && format.factors.is_empty()).then_some(&format.rows)
    }

    /// Removes the gradient of `parameter`, and appends its elements to `elements`: those of its
    /// [sparse rows](Self::sparse_rows) if `rows_only`, and otherwise all, with zeros for those that it lacks.
    #[track_caller]
    pub fn take<T: Real>(
        &mut self,
        parameter: &Parameter,
        rows_only: bool,
        elements: &mut Vec<T>,
    ) -> Result<()> {
        let outcome = room::catch(|| {
            if !rows_only {
                let start = elements.len();
                elements.set_length(start + parameter.layout().size(), T::default());
                self.read(parameter.id(), &mut elements[start..]);
            }
            let Some(gradient) = self.written_mut(parameter.id()) else { return Ok(()) };
            if rows_only {
                gradient.materialize();
                elements.make_room(gradient.format.written());
                with_real!(gradient.values.precision(), U => {
                    elements.extend(gradient.elements::<U>(&None).iter().map(|x| x.convert::<T>()));
                });
            }
            gradient.format.clear();
            Ok(())
        });
        at_caller("take", outcome)
    }

    /// Adds the first of `elements` to the gradient of `parameter`, in these `rows` or in all, and returns the rest.
    #[track_caller]
    pub fn add<'a, T: Real>(
        &mut self,
        parameter: &Parameter,
        rows: Option<&[usize]>,
        elements: &'a [T],
    ) -> Result<&'a [T]> {
        let slot = self.slot(parameter);
        let outcome = room::catch(|| {
            self.allocate(slot)?;
            let gradient = &mut self.entries[slot];
            let format = &gradient.format;
            let (len, whole) = (format.height, [0]);
            let (starts, width) = rows.map_or((&whole[..], len * format.width), |rows| (rows, format.width));
            if let Some(&index) = rows.into_iter().flatten().find(|&&row| row >= len) {
                return Err(Fault::Index { index, len });
            }
            require!(
                starts.len() * width <= elements.len(),
                Shape,
                "{} elements are too few for {parameter:?}",
                elements.len()
            );
            gradient.open(rows.is_some());
            let Gradient { values, format, .. } = gradient;
            with_real!(values.precision(), U => {
                for (&row, given) in starts.iter().zip(elements.chunks(width.max(1))) {
                    let index = format.get_or_insert_row(values.as_sink::<U>(), row);
                    let totals = values.as_mut_slice::<U>()[index * width..][..width].iter_mut();
                    totals.zip(given).for_each(|(total, element)| *total += element.convert::<U>());
                }
            });
            Ok(&elements[starts.len() * width..])
        });
        at_caller("add", outcome)
    }

    /// Whether `parameter` has a gradient.
    pub fn contains(&self, parameter: &Parameter) -> bool {
        self.written(parameter.id()).is_some()
    }

    /// Whether no parameter has a gradient.
    pub fn is_empty(&self) -> bool {
        self.all_written().next().is_none()
    }

    /// The Euclidean length of all the gradients together. One with a NaN or an infinity is an error that names it.
    #[track_caller]
    pub fn norm(&self) -> Result<f64> {
        let mut norms = SmallVec::<f64, 32>::new();
        for entry in self.all_written() {
            match at_caller(
                "step",
                room::catch(|| Ok(with_real!(self.precision, T => entry.norm::<T>(self.isa)))),
            )? {
                norm if norm.is_finite() => norms.push(norm),
                _ => return Err(Error::new("step", Fault::NonFiniteGradient(entry.name.clone()))),
            }
        }
        // The order of the slots depends on what the graph has seen before, and the bits must not.
        norms.sort_unstable_by(f64::total_cmp);
        Ok(norms.into_iter().fold(0.0, f64::hypot))
    }

    /// The error of [`norm`](Self::norm), if it has one. This can take much less time.
    #[track_caller]
    pub fn check_finite(&self) -> Result<()> {
        self.compute_upper_bound().map(drop)
    }

    /// Returns a number that no element exceeds in magnitude, or the error of [`check_finite`](Self::check_finite).
    #[track_caller]
    pub fn compute_upper_bound(&self) -> Result<f64> {
        let compute_bound =
            |entry: &Gradient| with_real!(self.precision, T => entry.compute_upper_bound::<T>(self.isa));
        match at_caller("step", room::catch(|| Ok(self.all_written().map(compute_bound).sum::<f64>())))? {
            bound if bound.is_finite() => Ok(bound),
            _ => self.norm(),
        }
    }

    /// Scales the gradients so that their [`norm`](Self::norm) is at most `limit`, and returns what it was.
    #[doc(alias = "clip_grad_norm")]
    #[track_caller]
    pub fn clip_norm(&mut self, limit: f64) -> Result<f64> {
        if limit.is_nan() || limit < 0.0 {
            return Err(Error::new(
                "clip_norm",
                Fault::Argument(format!("the limit must not be negative, but it is {limit}")),
            ));
        }
        at_caller("clip_norm", self.materialize())?;
        let norm = self.norm()?;
        // The margin is PyTorch's.
        let factor = limit / (norm + 1e-6);
        if factor < 1.0 {
            self.scale(factor)?;
        }
        Ok(norm)
    }

    /// Multiplies every gradient by `factor`.
    #[track_caller]
    pub fn scale(&mut self, factor: f64) -> Result<()> {
        at_caller("scale", self.materialize())?;
        for Gradient { values, format, .. } in &mut self.entries {
            with_real!(self.precision, T => {
                let part = values.as_sink::<T>().range(0, format.written());
                lane::affine(self.isa, part.source(), T::of(factor), 0.0, part, Write::Overwrite);
            });
        }
        Ok(())
    }

    /// Multiplies out the low-rank gradients.
    fn materialize(&mut self) -> Result<(), Fault> {
        room::catch(|| {
            self.entries.iter_mut().for_each(Gradient::materialize);
            Ok(())
        })
    }

    /// Forgets every gradient.
    pub fn clear(&mut self) {
        for Gradient { values, format, .. } in &mut self.entries {
            values.poison(format.written());
            format.clear();
        }
        self.average_updates.clear();
        self.mask_position = None;
    }

    /// As [`clear`](Self::clear), but keeps the pending updates of running averages.
    pub(crate) fn set_zero(&mut self) {
        let average_updates = std::mem::take(&mut self.average_updates);
        self.clear();
        self.average_updates = average_updates;
    }

    /// Adds the gradients of `other` to these, and clears it.
    #[track_caller]
    pub fn absorb(&mut self, other: &mut Gradients, threads: &Threads) -> Result<()> {
        for addend in other.entries.iter_mut().filter(|entry| !entry.format.is_empty()) {
            let Some(parameter) = addend.parameter.upgrade() else { continue };
            let slot = self.slot(&parameter);
            let add = || {
                self.allocate(slot)?;
                Ok(with_real!(self.precision, T => self.entries[slot].add::<T>(addend, self.isa, threads))?)
            };
            at_caller("absorb", room::catch(add))?;
        }
        self.average_updates.append(&mut other.average_updates);
        self.mask_position = other.mask_position.or(self.mask_position);
        other.clear();
        Ok(())
    }

    /// The slot of `parameter`, which is assigned on first use.
    #[inline]
    pub(crate) fn slot(&mut self, parameter: &Parameter) -> usize {
        *self.slots.entry(parameter.id()).or_insert_with(|| {
            let (rows, rest) = parameter.shape().split_first().unwrap_or((&1, &[]));
            let names = (parameter.downgrade(), parameter.id(), parameter.name());
            self.entries.push(Gradient::new(names, (*rows, rest.iter().product()), self.precision));
            self.entries.len() - 1
        })
    }

    /// Gives each parameter of `other` the slot that it has there.
    pub(crate) fn copy_slots_from(&mut self, other: &Gradients) {
        for (slot, Gradient { parameter, id, name, format, .. }) in other.entries.iter().enumerate() {
            let old = self.slots.get(id).copied().unwrap_or_else(|| {
                let size = (format.height, format.width);
                self.entries.push(Gradient::new((parameter.clone(), *id, name), size, self.precision));
                self.entries.len() - 1
            });
            self.entries.swap(slot, old);
            self.slots.extend([old, slot].map(|slot| (self.entries[slot].id, slot)));
        }
    }

    pub(crate) fn parameter(&self, slot: usize) -> Option<Parameter> {
        self.entries[slot].parameter.upgrade()
    }

    pub(crate) fn name(&self, slot: usize) -> &str {
        &self.entries[slot].name
    }

    pub(crate) fn allocate(&mut self, slot: usize) -> Result<(), OutOfMemory> {
        let Gradient { values, format, .. } = &mut self.entries[slot];
        values.grow(format.height * format.width)
    }

    pub(crate) fn targets<T: Real>(&mut self) -> impl Iterator<Item = (Sink<'_, T>, &mut GradientFormat)> {
        self.entries.iter_mut().map(|entry| (entry.values.as_sink(), &mut entry.format))
    }

    /// Writes the gradient of the parameter `id` to `target`, which holds zeros.
    pub(crate) fn read<U: Real>(&self, id: u64, target: &mut [U]) {
        let Some(gradient) = self.written(id) else { return };
        let (product, GradientFormat { all, rows, width, .. }) = (gradient.product(), &gradient.format);
        let (rows, width) =
            if *all || product.is_some() { (&[0][..], target.len()) } else { (&rows[..], *width) };
        with_real!(self.precision, T => for (row, part) in rows.iter().zip(gradient.elements::<T>(&product).chunks(width.max(1))) {
            target[row * width..].iter_mut().zip(part).for_each(|(slot, value)| *slot = value.convert());
        });
    }

    /// Removes the entries of parameters that no longer exist. Returns whether slots have moved.
    pub(crate) fn remove_dropped_parameters(&mut self) -> bool {
        let before = self.entries.len();
        self.entries.retain(|entry| !entry.parameter.is_dropped());
        if self.entries.len() < before {
            self.slots = self.entries.iter().enumerate().map(|(slot, entry)| (entry.id, slot)).collect();
        }
        self.entries.len() < before
    }
}
