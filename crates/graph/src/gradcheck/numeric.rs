//! Seeded weights and statistics of magnitudes.

use crate::record::split_mix;

/// Returns random numbers of either sign with magnitudes in [0.5, 1.5], so that none is negligible.
pub(super) fn draw_weights(seed: u64) -> impl Iterator<Item = f64> {
    let uniform = (split_mix(seed) >> 1..).map(|state| split_mix(state) as i64 as f64 / i64::MAX as f64);
    uniform.map(|draw| draw + 0.5f64.copysign(draw))
}

/// Returns the largest finite magnitude, or 0.
pub(super) fn max_magnitude<'a>(values: impl IntoIterator<Item = &'a f64>) -> f64 {
    values.into_iter().filter(|value| value.is_finite()).fold(0.0, |max, value| value.abs().max(max))
}

/// Returns the lower quartile of the finite nonzero magnitudes, or 1. Masks and zeros do not affect it.
pub(super) fn typical_magnitude(values: &[f64]) -> f64 {
    let sample = values.iter().step_by(values.len() / 1000 + 1);
    let mut magnitudes: Vec<f64> =
        sample.filter(|value| value.is_normal()).map(|value| value.abs()).collect();
    magnitudes.sort_by(f64::total_cmp);
    magnitudes.get(magnitudes.len() / 4).copied().unwrap_or(1.0)
}

/// Returns the dot product, in which a term with a weight of 0 is 0 even if its value is not finite.
pub(super) fn weighted_sum(weights: &[f64], values: &[f64]) -> f64 {
    weights
        .iter()
        .zip(values)
        .filter(|(weight, _)| **weight != 0.0)
        .map(|(weight, value)| weight * value)
        .sum()
}
