//! The two element types.

use fearless_simd::prelude::*;

/// The element type of a buffer or a graph, chosen at run time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Single precision, for training.
    #[default]
    F32,
    /// Double precision, for checking.
    F64,
}

/// `f32` or `f64`.
pub trait Real: SimdFloatElement + bytemuck::Pod + Send + Sync {
    /// This type as a run-time value.
    const PRECISION: Precision;

    /// The smallest positive normal number of this type.
    const MIN_NORMAL: f64;

    /// Rounds `value` to this type.
    fn of(value: f64) -> Self;

    /// The same number in double precision.
    fn wide(self) -> f64;

    /// The nearest number of another type.
    #[inline(always)]
    fn convert<U: Real>(self) -> U {
        U::of(self.wide())
    }
}

impl Real for f32 {
    const PRECISION: Precision = Precision::F32;
    const MIN_NORMAL: f64 = f32::MIN_POSITIVE as f64;

    #[inline(always)]
    fn of(value: f64) -> Self {
        value as f32
    }

    #[inline(always)]
    fn wide(self) -> f64 {
        self.into()
    }
}

impl Real for f64 {
    const PRECISION: Precision = Precision::F64;
    const MIN_NORMAL: f64 = f64::MIN_POSITIVE;

    #[inline(always)]
    fn of(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn wide(self) -> f64 {
        self
    }
}

/// Evaluates an expression with a type name standing for the [`Real`] of a [`Precision`].
#[macro_export]
macro_rules! with_real {
    ($precision:expr, $real:ident => $body:expr) => {
        match $precision {
            $crate::Precision::F32 => {
                type $real = f32;
                $body
            }
            $crate::Precision::F64 => {
                type $real = f64;
                $body
            }
        }
    };
}

/// The widest vector of `T` that the instruction set `S` has.
pub(crate) type Vector<S, T> = <T as SimdFloatElement>::Native<S>;

/// The most lanes that any [`Vector`] has.
pub(crate) const MAX_LANES: usize = 16;

#[inline(always)]
pub(crate) const fn lanes<S: Simd, T: Real>() -> usize {
    <Vector<S, T>>::LEN
}

/// [`lanes`], where the instruction set has no name.
#[inline(always)]
pub(crate) fn lanes_of<S: Simd, T: Real>(_: S) -> usize {
    lanes::<S, T>()
}

#[inline(always)]
pub(crate) fn splat<S: Simd, T: Real>(simd: S, value: f64) -> Vector<S, T> {
    <Vector<S, T>>::splat(simd, T::of(value))
}
