//! Nodes without operands: arrays, numbers and parameters.

use std::panic::Location;

use lockgrad_kernels::{
    Buffer, MAX_RANK, OutOfMemory, Real, Rows, RowsMut, Shape, Source, Transfer, Write, with_real,
};
use ndarray::{ArrayView, AsArray, Dimension, aview0};

use crate::ir::{LoweredOp, OpProperty, Primitive, TensorType, ValueSource, checked_layout};
use crate::op::Op;
use crate::{Fault, Graph, Parameter, Var};

impl Graph {
    /// A copy of `array` that needs no gradient. It may be any `ndarray` array or view, or a slice.
    #[track_caller]
    pub fn constant<'a, T: Real, D: Dimension>(&self, array: impl AsArray<'a, T, D>) -> Var<'_> {
        self.store(array.into(), false)
    }

    /// A copy of `array` whose gradient [`Var::grad`] can read after a backward pass.
    #[track_caller]
    pub fn variable<'a, T: Real, D: Dimension>(&self, array: impl AsArray<'a, T, D>) -> Var<'_> {
        self.store(array.into(), true)
    }

    /// A constant of rank 0.
    #[track_caller]
    pub fn scalar(&self, value: f64) -> Var<'_> {
        if self.engine.borrow().recorder.tape.is_trace {
            return self.full(&[], value);
        }
        self.store(aview0(&value), false)
    }

    /// A constant with `value` everywhere. It is recorded once however often it is asked for, and ops on
    /// different ones do not batch together; for a number that varies, use [`scalar`](Self::scalar).
    #[track_caller]
    pub fn full(&self, shape: &[usize], value: f64) -> Var<'_> {
        match Shape::try_from(shape) {
            // In a benchmark it may be a dummy input, and a shared one would merge the examples.
            Ok(_) if !shape.is_empty() && self.is_recording_benchmark() => {
                self.filled(shape, |values, start| {
                    let len = shape.iter().product();
                    with_real!(values.precision(), T => values.as_mut_slice::<T>()[start..][..len].fill(T::of(value)))
                })
            }
            Ok(shape) => self.record(&Full { shape, bits: value.to_bits() }, &[], &[]),
            Err(_) => self.refuse("full", Fault::TooManyAxes(shape.len()), &[]),
        }
    }

    fn is_recording_benchmark(&self) -> bool {
        let engine = self.engine.borrow();
        engine.is_benchmark && !engine.recorder.tape.is_trace
    }

    /// A constant of zeros.
    #[track_caller]
    pub fn zeros(&self, shape: &[usize]) -> Var<'_> {
        self.full(shape, 0.0)
    }

    /// The node of `parameter`. Every call on one tape gives the same node, and nothing is copied.
    #[track_caller]
    pub fn parameter(&self, parameter: &Parameter) -> Var<'_> {
        let engine = &mut *self.engine.borrow_mut();
        let trainable = !parameter.is_frozen();
        let twin = engine
            .gradcheck_overrides
            .as_mut()
            .filter(|_| trainable)
            .map(|overrides| overrides.get_f64_copy(parameter))
            .transpose();
        let twin = twin.unwrap_or_else(|error| engine.recorder.error.replace(error).and(None));
        let parameter = twin.as_ref().unwrap_or(parameter);
        let slot = engine.storage.gradients.slot(parameter);
        let known = engine.parameter_signatures.get(slot).and_then(|kinds| kinds[usize::from(trainable)]);
        if let Some(&Some(node)) =
            known.and_then(|signature| engine.recorder.tape.shared.get(signature as usize))
        {
            return Var { graph: self, node };
        }
        if let Err(fault) =
            engine.recorder.try_reserve([1, 0, 0]).and_then(|()| Ok(engine.storage.bind_parameter(slot)?))
        {
            return Var {
                graph: self,
                node: engine.record_error("parameter", fault, &[], Location::caller()),
            };
        }
        if engine.parameter_signatures.len() <= slot {
            engine.parameter_signatures.resize(slot + 1, [None; 2]);
        }
        let signature = *engine.parameter_signatures[slot][usize::from(trainable)].get_or_insert_with(|| {
            let leaf = LoweredOp::new(parameter.layout().clone(), ValueSource::Parameter(slot));
            engine.recorder.signatures.add("parameter", LoweredOp { trainable, ..leaf }, &[])
        });
        Var { graph: self, node: engine.recorder.push_fixed(signature, [], [], Location::caller()) }
    }

    #[track_caller]
    fn store<T: Real, D: Dimension>(&self, array: ArrayView<T, D>, trainable: bool) -> Var<'_> {
        let start = self.engine.borrow_mut().store_array(&array);
        self.record_stored(array.shape(), trainable, start)
    }

    /// A constant matrix that has 1 where `holds` of the row and the column, and 0 elsewhere.
    #[track_caller]
    pub(crate) fn indicator(
        &self,
        shape @ [rows, columns]: [usize; 2],
        holds: impl Fn(usize, usize) -> bool,
    ) -> Var<'_> {
        self.filled(&shape, |values, start| {
            with_real!(values.precision(), T => for row in 0..rows {
                let line = &mut values.as_mut_slice::<T>()[start + row * columns..][..columns];
                line.iter_mut().enumerate().for_each(|(column, x)| *x = T::from(holds(row, column)));
            })
        })
    }

    /// A constant whose elements `write` puts in a buffer, from a start on.
    #[track_caller]
    pub(crate) fn filled(&self, shape: &[usize], write: impl FnOnce(&mut Buffer, usize)) -> Var<'_> {
        let len = shape.iter().fold(1, |len: usize, &extent| len.saturating_mul(extent));
        let start = self.engine.borrow_mut().store_with(len, write);
        self.record_stored(shape, false, start)
    }

    /// A leaf with a copy of what a kernel was given, which has this graph's precision.
    pub(crate) fn leaf_from<T: Real>(
        &self,
        elements: Source<T>,
        shape: &[usize],
        trainable: bool,
    ) -> Var<'_> {
        let mut engine = self.engine.borrow_mut();
        let (len, isa) = (shape.iter().product(), engine.settings.isa);
        let start = engine.store_with(len, |values, start| {
            let to = RowsMut { data: values.as_sink(), starts: &[start], write: Write::Overwrite };
            Transfer::copy(len).run(isa, Rows { data: elements, starts: &[0] }, to);
        });
        drop(engine);
        self.record_stored(shape, trainable, start)
    }

    /// Not generic, so that recording is compiled here and not in the user's crate.
    #[track_caller]
    fn record_stored(&self, shape: &[usize], trainable: bool, start: Result<usize, OutOfMemory>) -> Var<'_> {
        let op = Stored { shape: shape.iter().take(MAX_RANK).copied().collect(), trainable };
        match start {
            _ if shape.len() > MAX_RANK => self.refuse(op.name(), Fault::TooManyAxes(shape.len()), &[]),
            Ok(start) => self.record(&op, &[], &[start]),
            Err(refusal) => self.refuse(op.name(), refusal.into(), &[]),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Stored {
    shape: Shape,
    trainable: bool,
}

impl Op for Stored {
    fn name(&self) -> &'static str {
        if self.trainable { "variable" } else { "constant" }
    }

    fn lower(&self, _: &[&TensorType]) -> Result<LoweredOp, Fault> {
        Ok(LoweredOp {
            immediates: 1,
            trainable: self.trainable,
            ..LoweredOp::new(checked_layout(&self.shape)?, ValueSource::Stored)
        })
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Full {
    shape: Shape,
    bits: u64,
}

impl Op for Full {
    fn name(&self) -> &'static str {
        if self.bits == 0 { "zeros" } else { "full" }
    }

    fn lower(&self, _: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let property = OpProperty::Constant(f64::from_bits(self.bits));
        Ok(LoweredOp {
            property,
            ..LoweredOp::computed(checked_layout(&self.shape)?, Primitive::Fill(f64::from_bits(self.bits)))
        })
    }
}
