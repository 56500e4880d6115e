//! The operands that a sample runs on.

use lockgrad::ndarray::ArrayD;
use rand::rngs::Xoshiro256PlusPlus as Rng;
use rand::{RngExt, SeedableRng};

use crate::samples::{Domain, Sample};

/// The examples that have operands of their own. One more repeats the first, as a common subexpression.
pub const EXAMPLE_COUNT: usize = 3;

/// What is done to ordinary random values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Regime {
    Ordinary,
    /// Every element of every operand is this number.
    Equal(f64),
    /// One operand is multiplied by a factor.
    Scaled {
        operand: usize,
        factor: f64,
    },
    /// One element of one operand, in the first example, is replaced.
    Outlier {
        operand: usize,
        value: f64,
    },
}

impl Regime {
    /// Returns the regimes with zero, equal, huge and tiny elements.
    pub fn list_extreme(sample: &Sample) -> Vec<Regime> {
        let scale =
            |operand| [0.0, 1e-30, 1e-20, 1e20, 1e30].map(|factor| Regime::Scaled { operand, factor });
        [0.0, 0.7, 10.1]
            .map(Regime::Equal)
            .into_iter()
            .chain((0..sample.operands.len()).flat_map(scale))
            .collect()
    }

    pub fn list_non_finite(sample: &Sample) -> Vec<Regime> {
        let replace = |operand| {
            [f64::INFINITY, f64::NEG_INFINITY, f64::NAN].map(|value| Regime::Outlier { operand, value })
        };
        (0..sample.operands.len()).flat_map(replace).collect()
    }
}

/// Every element is exact in `f32`, so both precisions compute the same function.
#[derive(Clone)]
pub struct Inputs {
    /// For each operand, an array for each example, or one that the examples share as a parameter.
    pub operands: Vec<Vec<ArrayD<f64>>>,
}

impl Inputs {
    /// If `has_parameters`, the operands after the first are parameters, or the first if it is the only one.
    pub fn generate(sample: &Sample, regime: Regime, has_parameters: bool) -> Self {
        let rng = &mut Rng::seed_from_u64(sample.source.len() as u64);
        let mut operands = Vec::new();
        for (index, &(shape, domain)) in sample.operands.iter().enumerate() {
            let is_parameter = has_parameters && (index > 0 || sample.operands.len() == 1);
            let range = if domain == Domain::Positive { 0.1..1.0 } else { -2.0..2.0 };
            let generate_array = |example| {
                let mut array = ArrayD::from_shape_simple_fn(shape, || rng.random_range(range.clone()));
                match regime {
                    Regime::Equal(value) => array.fill(value),
                    Regime::Scaled { operand, factor } if operand == index => array *= factor,
                    Regime::Outlier { operand, value } if (operand, example) == (index, 0) => {
                        let elements = array.as_slice_mut().unwrap();
                        elements[elements.len() * 5 / 7] = value;
                    }
                    _ => {}
                }
                array.mapv(|x| f64::from(x as f32))
            };
            operands.push((0..if is_parameter { 1 } else { EXAMPLE_COUNT }).map(generate_array).collect());
        }
        Inputs { operands }
    }
}

/// Returns the upstream gradient of an example's result, in row-major order. Its elements are exact in `f32`, and
/// neither they nor the sums of two examples' are 0.
pub fn generate_seed(example: usize, shape: &[usize]) -> ArrayD<f64> {
    let rng = &mut Rng::seed_from_u64(example as u64);
    ArrayD::from_shape_simple_fn(shape, || {
        f64::from(rng.random_range(-64..64) * 2 + 1) / 128.0 + (example % 4) as f64 / 1024.0
    })
}
