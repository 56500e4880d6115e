//! Compares one analytic derivative with a sequence of finite differences.
//!
//! A residual at one step size proves nothing: small steps have rounding error, and large ones have truncation error or
//! cross a kink. A residual that is the same at two consecutive step sizes, a *plateau*, is neither.

/// The relative tolerance of agreement. A mismatch must exceed it by a factor of [`MARGIN`].
const RELATIVE_TOLERANCE: f64 = 1e-6;
/// The factor by which a residual must exceed its error estimate.
const MARGIN: f64 = 10.0;
/// The largest error bound, relative to the derivative or else absolute, that still verifies it.
const MAX_ERROR_BOUND: f64 = 1e-3;
/// A smaller residual counts only on a smooth plateau that extends down to the rounding error. It is PyTorch's `atol`.
const ABSOLUTE_TOLERANCE: f64 = 1e-5;

/// The result of a comparison. The maximum over a direction's output groups is the result for that direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verdict {
    /// The output is so large that its rounding error hides the derivative.
    Absorbed,
    Agree,
    /// The one-sided derivatives differ, and the analytic derivative lies between them.
    Kink,
    /// The differences do not converge.
    Unresolved,
    /// The one-sided derivatives differ, and the analytic derivative does not lie between them.
    OutsideKink,
    /// The differences converge to another number.
    Mismatch,
    /// They do so at small steps only, as for a function that is computed in `f32`.
    Quantized,
}

/// The finite differences of a weighted sum of outputs at one step size.
#[derive(Clone, Copy)]
pub(super) struct Difference {
    pub step: f64,
    pub analytic: f64,
    pub central: f64,
    /// The sum over the outputs of the absolute difference between the left and the right derivative.
    pub spread: f64,
    /// The error of `central` from rounding the outputs.
    pub rounding_error: f64,
}

/// Rounding error that the magnitudes of the outputs do not show, because it arises before a cancellation.
#[derive(Clone, Copy)]
pub(super) struct NoiseFloor {
    /// A bound on the error of the value.
    pub value: f64,
    /// The smallest residual that counts below that bound, if the differences show no sign of such an error.
    pub derivative: f64,
}

impl Difference {
    pub fn residual(&self) -> f64 {
        self.central - self.analytic
    }

    /// Whether the residual, with its rounding error, is much smaller than `other_residual`.
    fn agrees_within(&self, other_residual: f64) -> bool {
        MARGIN * (self.residual().abs() + self.rounding_error) < other_residual
    }

    /// Whether this difference alone confirms a nonzero derivative.
    pub fn confirms_nonzero(&self) -> bool {
        let magnitude = self.analytic.abs();
        magnitude.is_finite()
            && self.residual().abs() <= RELATIVE_TOLERANCE * magnitude + self.rounding_error
            && self.rounding_error < MARGIN * RELATIVE_TOLERANCE * magnitude
            && self.spread < 0.1 * magnitude
    }

    /// Whether both derivatives are 0, up to a negligible rounding error.
    pub fn confirms_zero(&self) -> bool {
        self.analytic.abs() + self.central.abs() + self.spread <= self.rounding_error
            && self.rounding_error < 1e-11
    }
}

/// Returns the verdict for `differences`, which are in ascending order of step, and the difference that it rests on.
pub(super) fn classify_differences(differences: &[Difference], floor: NoiseFloor) -> (Verdict, Difference) {
    let sequence = Sequence { differences, floor };
    let plateau = (1..differences.len()).find_map(|index| Some((sequence.classify_plateau(index)?, index)));
    plateau.map_or_else(
        || sequence.classify_best_step(),
        |(verdict, index)| (verdict, sequence.refine_plateau(index)),
    )
}

struct Sequence<'a> {
    differences: &'a [Difference],
    floor: NoiseFloor,
}

impl Sequence<'_> {
    /// The change of the residual from the step before `index`.
    fn compute_drift(&self, index: usize) -> f64 {
        (self.differences[index].residual() - self.differences[index - 1].residual()).abs()
    }

    fn estimate_error(&self, index: usize) -> f64 {
        self.compute_drift(index) + self.differences[index].rounding_error
    }

    fn compute_noise(&self, difference: &Difference) -> f64 {
        difference.rounding_error + self.floor.value / difference.step
    }

    /// Whether the error never grows much faster than truncation error does, by a factor of 100 per step. A function
    /// that is quantized by an internal cancellation has a jump instead.
    fn is_smooth(&self) -> bool {
        (2..self.differences.len()).all(|index| {
            let previous = self.compute_drift(index - 1) + self.differences[index - 2].rounding_error;
            self.compute_drift(index) <= 500.0 * previous
        })
    }

    /// Returns a verdict if the steps at `index - 1` and `index` form a plateau that contradicts the analytic
    /// derivative.
    fn classify_plateau(&self, index: usize) -> Option<Verdict> {
        let (fine, coarse) = (&self.differences[index - 1], &self.differences[index]);
        if !coarse.analytic.is_finite() {
            let tolerance = MAX_ERROR_BOUND * (coarse.central.abs() + coarse.spread) + fine.rounding_error;
            let is_bounded =
                (fine.central - coarse.central).abs() + (fine.spread - coarse.spread).max(0.0) <= tolerance;
            return (is_bounded && fine.rounding_error < MAX_ERROR_BOUND * coarse.central.abs().max(1.0))
                .then_some(Verdict::Mismatch);
        }
        let (residual, error) = (coarse.residual().abs(), self.estimate_error(index));
        if residual <= MARGIN * (RELATIVE_TOLERANCE * coarse.central.abs() + error) {
            return None;
        }
        let exceeds_floor = residual * coarse.step > self.floor.value;
        let is_noise_free = || {
            let min_residual = (MAX_ERROR_BOUND * coarse.central.abs()).max(error / MAX_ERROR_BOUND);
            coarse.central != 0.0 && residual > min_residual.max(self.floor.derivative) && self.is_smooth()
        };
        // If a smaller step agrees, the plateau only describes the function farther from the point.
        let agrees_when_finer = self.differences[..index].iter().any(|finer| finer.agrees_within(residual));
        let leaves_plateau = |finer: &Difference| {
            (finer.residual() - coarse.residual()).abs() > finer.rounding_error + residual / MARGIN
        };
        let is_negligible = residual < ABSOLUTE_TOLERANCE
            && (MARGIN * coarse.spread > residual || self.differences[..index].iter().any(leaves_plateau));
        if agrees_when_finer || is_negligible || !(exceeds_floor || is_noise_free()) {
            return None;
        }
        // The spread of a smooth function is proportional to the step. That of a kink is constant.
        let spread_change = (fine.spread - coarse.spread).abs();
        let half_width = 0.5 * (1.0 + MAX_ERROR_BOUND) * coarse.spread + spread_change + error;
        if spread_change < 0.5 * coarse.spread && coarse.spread > 0.01 * residual {
            return Some(if residual <= half_width { Verdict::Kink } else { Verdict::OutsideKink });
        }
        // If a larger step agrees, the plateau is one level of a staircase, which rounding excuses only if it is low.
        let agrees_when_coarser = (index + 1..self.differences.len()).any(|coarser| {
            MARGIN * (self.differences[coarser].residual().abs() + self.estimate_error(coarser)) < residual
        });
        match agrees_when_coarser {
            true if !exceeds_floor || residual < 1e5 * coarse.rounding_error => None,
            true if coarse.analytic != 0.0 => Some(Verdict::Quantized),
            _ => Some(Verdict::Mismatch),
        }
    }

    /// Returns the first difference of the plateau at `index`, with the derivatives of its most accurate step.
    fn refine_plateau(&self, index: usize) -> Difference {
        let improvements = (index + 1..self.differences.len())
            .take_while(|&i| self.estimate_error(i) < self.estimate_error(i - 1));
        let Difference { analytic, central, .. } = self.differences[improvements.last().unwrap_or(index)];
        Difference { analytic, central, ..self.differences[index - 1] }
    }

    /// Without a plateau, the step with the smallest bound on the error of the analytic derivative decides.
    fn classify_best_step(&self) -> (Verdict, Difference) {
        let compute_bound =
            |difference: &Difference| difference.residual().abs() + self.compute_noise(difference);
        let best = self.differences.iter().min_by(|a, b| compute_bound(a).total_cmp(&compute_bound(b)));
        let best = *best.expect("there is at least one difference");
        let residual = best.residual().abs();
        let bound = residual + best.rounding_error;
        let is_noise = residual <= MARGIN * (self.compute_noise(&best) + 100.0 * best.rounding_error);
        let verdict = if bound < MAX_ERROR_BOUND * best.analytic.abs() + ABSOLUTE_TOLERANCE
            || (is_noise && bound < MAX_ERROR_BOUND)
        {
            Verdict::Agree
        } else if is_noise {
            Verdict::Absorbed
        } else if self.differences.iter().any(|other| other.step < best.step && other.agrees_within(residual))
        {
            // A kink is too close to the point for the smaller step to be conclusive.
            Verdict::Kink
        } else {
            Verdict::Unresolved
        };
        (verdict, best)
    }
}
