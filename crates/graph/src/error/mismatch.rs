//! The failure of a gradient check.

use std::fmt;

/// One of the tests of a gradient check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Check {
    /// The gradient, against finite differences. A small input is perturbed one element at a time, and a large one
    /// along random directions.
    Gradient,
    /// That differences converge: the value is piecewise smooth, repeatable, and computed in `f64`.
    Smoothness,
    /// That a second backward pass adds to the gradient, and adds the same amount.
    Accumulation,
    /// Values with batching and fusion, against those without.
    BatchedValue,
    /// The same for gradients.
    BatchedGradient,
    /// The same for curvatures.
    BatchedCurvature,
    /// A custom node's curvature, if it has one, against its squared Jacobian.
    Curvature,
    /// On request, the gradient as a node, against that of the backward pass.
    RecordedGradient,
    /// On request, the derivative of that gradient, against finite differences.
    SecondOrder,
    /// That differences verify at least one direction at the given inputs.
    Resolution,
    /// A node's total gradient for tied elements, against the differences from shifting all elements equally.
    Ties,
    /// That a custom node's backward pass is linear in the upstream gradient, also where that is tiny, huge or zero.
    Linearity,
    /// That a custom node's gradient for one operand is the same when other operands need no gradient.
    PartialGradient,
    /// A custom node's gradient where elements of its operands are 0, 1 or -1.
    SpecialValue,
}

impl Check {
    /// Returns the failure, and the sources of the actual and of the expected number.
    fn describe_failure(self) -> [&'static str; 3] {
        const BACKWARD: &str = "the backward pass gives";
        const DIFFERENCES: &str = "differences give";
        const BATCHED: &str = "the batched pass gives";
        const UNBATCHED: &str = "the unbatched pass gives";
        match self {
            Check::Gradient => ["the gradient is wrong", BACKWARD, DIFFERENCES],
            Check::Smoothness => ["differences do not converge", BACKWARD, "one step size gives"],
            Check::Accumulation => {
                ["the gradient does not accumulate", "two backward passes give", "twice one is"]
            }
            Check::BatchedValue => ["the value is different in a batch", BATCHED, UNBATCHED],
            Check::BatchedGradient => ["the gradient is different in a batch", BATCHED, UNBATCHED],
            Check::BatchedCurvature => ["the curvature is different in a batch", BATCHED, UNBATCHED],
            Check::Curvature => ["the curvature is wrong", "its pass gives", "the squared Jacobian gives"],
            Check::RecordedGradient => ["the gradient is different as a node", "the node gives", BACKWARD],
            Check::SecondOrder => ["the second derivative is wrong", BACKWARD, DIFFERENCES],
            Check::Resolution => ["no direction could be verified", BACKWARD, DIFFERENCES],
            Check::Ties => ["the total gradient at a tie is wrong", BACKWARD, DIFFERENCES],
            Check::Linearity => {
                ["the gradient is not linear in the upstream gradient", BACKWARD, "linearity requires"]
            }
            Check::PartialGradient => {
                ["the gradient is wrong when another operand needs none", BACKWARD, "the expected value is"]
            }
            Check::SpecialValue => ["the gradient is wrong at a special value", BACKWARD, DIFFERENCES],
        }
    }
}

/// An element that failed a test.
#[derive(Clone, Debug, PartialEq)]
pub struct Mismatch {
    /// The test.
    pub check: Check,
    /// The tensor of the element: an operand or the result of the wrong node, or else an input or a parameter.
    pub tensor: String,
    /// The index of the element.
    pub element: Vec<usize>,
    /// The number that was computed.
    #[doc(alias = "actual")]
    pub got: f64,
    /// The number that it was compared with.
    pub expected: f64,
    /// Whether one node fails in isolation. That node is then the op of the error.
    pub is_blamed: bool,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Mismatch { check, tensor, element, got: actual, expected, is_blamed } = self;
        let [failure, actual_source, expected_source] = check.describe_failure();
        write!(f, "{failure}: for {tensor} at {element:?} {actual_source} {actual:.7e}, ")?;
        write!(f, "but {expected_source} {expected:.7e} (ratio {:.6})", actual / expected)?;
        let hint = match check {
            Check::Smoothness => "the value may be random, quantized, or computed in f32",
            Check::Resolution => {
                "every input is on a discontinuity or a kink, or its effect is below the rounding error of the result; \
                 check at other inputs, or remove the large term from the result"
            }
            _ if !is_blamed => {
                "the failure was not reproduced on a single node; the function may use a number that it read from the \
                 graph, or a node may depend on state outside its operands"
            }
            _ => return Ok(()),
        };
        write!(f, "\n  {hint}")
    }
}
