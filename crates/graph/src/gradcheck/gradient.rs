//! Checks a gradient along every direction, and again at nearby points where differences cannot decide.

use super::Checked;
use super::convergence::Verdict;
use super::direction::Direction;
use super::harness::Harness;
use super::linearization::Linearization;
use super::numeric::{draw_weights, typical_magnitude};
use super::probe::Probe;
use crate::{Check, Mismatch, Result};

/// The relative distances of the nearby points. A positive one moves away from 0, and moves 0 itself upward.
const NEARBY_OFFSETS: [f64; 6] = [1e-6, -2e-5, 1e-3, -1e-3, 1e-2, -1e-2];
/// A direction fails without further attempts once it is a mismatch at this many of them.
const MAX_MISMATCH_COUNT: usize = 5;

/// What the gradient tests of one check have covered.
#[derive(Default)]
pub(super) struct Coverage {
    pub checked: Checked,
    /// Whether a direction was verified only at a nearby point, so that the nodes must be checked at the point itself.
    pub needs_node_checks: bool,
}

/// A direction that must still agree at a nearby point.
struct Retry {
    /// The result at the original point.
    original: Probe,
    agreement_count: usize,
    mismatch_count: usize,
}

impl Harness<'_> {
    /// Compares the gradient with finite differences. A failure is reported as one of `check`.
    pub fn check_gradient(&mut self, check: Check, coverage: &mut Coverage) -> Result<Option<Mismatch>> {
        let (base, mut probes) = (self.linearize(check)?, Vec::new());
        for direction in self.list_directions() {
            let probe = self.probe(&base, direction)?;
            if let Some(mismatch) = self.confirm_mismatch(check, &base, &probe)? {
                return Ok(Some(mismatch));
            }
            probes.push(probe);
        }
        if let Some(kink) = probes.iter().find(|probe| probe.verdict == Verdict::Kink)
            && (self.is_single_node && check == Check::Gradient)
            && let Some(mismatch) = self.check_ties(&base, kink)?
        {
            return Ok(Some(mismatch));
        }
        let undecided: Vec<Probe> =
            probes.iter().filter(|probe| probe.verdict >= Verdict::Kink).cloned().collect();
        coverage.checked.directions +=
            probes.iter().filter(|probe| probe.verdict != Verdict::Absorbed).count();
        coverage.checked.kinks += undecided.len();
        coverage.needs_node_checks |= undecided.iter().any(|probe| probe.verdict > Verdict::Kink);
        if let Some(mismatch) = self.retry_nearby(check, &base, undecided)? {
            return Ok(Some(mismatch));
        }
        let is_verified = |probe: &Probe| matches!(probe.verdict, Verdict::Agree | Verdict::Kink);
        let is_inconclusive = !self.is_single_node && !probes.iter().any(is_verified);
        Ok(probes
            .first()
            .filter(|_| is_inconclusive)
            .map(|probe| self.report_probe(Check::Resolution, probe)))
    }

    /// Returns the mismatch of `probe` if no kink can explain it.
    ///
    /// In a composition, the kinks of correct nodes can cancel, as in `relu(x) - relu(-x)` at 0. So only a non-finite
    /// derivative is final there, and any other is left to the nearby points and to the checks of the nodes.
    pub fn confirm_mismatch(
        &mut self,
        check: Check,
        base: &Linearization,
        probe: &Probe,
    ) -> Result<Option<Mismatch>> {
        let is_finite = probe.difference.analytic.is_finite();
        if !probe.is_mismatch() || (is_finite && !(self.is_single_node && check != Check::SecondOrder)) {
            return Ok(None);
        }
        let probe = self.bisect(base, probe.clone())?;
        // Rounding errors can form a plateau by chance, but not at two sets of step sizes.
        let repeated =
            self.probe(base, Direction { seed: !probe.direction.seed, ..probe.direction.clone() })?;
        let is_wrong = repeated.is_mismatch() && !(is_finite && self.is_subgradient(base, &probe)?);
        Ok(is_wrong.then(|| self.report_probe(check, &probe)))
    }

    /// Shifts all elements equally, which preserves ties. That verifies the total gradient of the tied elements.
    fn check_ties(&mut self, base: &Linearization, kink: &Probe) -> Result<Option<Mismatch>> {
        let probe =
            self.probe(base, Direction { is_uniform: true, ..self.make_direction(0..self.point().len()) })?;
        let mismatch = self.confirm_mismatch(Check::Ties, base, &probe)?;
        Ok(mismatch.map(|Mismatch { check, got, expected, .. }| {
            self.make_mismatch(check, kink.direction.range.start, got, expected)
        }))
    }

    /// Returns a mismatch unless each of `probes` agrees at a nearby point. A single node is checked on both sides.
    fn retry_nearby(
        &mut self,
        check: Check,
        base: &Linearization,
        probes: Vec<Probe>,
    ) -> Result<Option<Mismatch>> {
        let make_retry = |original| Retry { original, agreement_count: 0, mismatch_count: 0 };
        let mut retries: Vec<Retry> = probes.into_iter().map(make_retry).collect();
        let count_finite = |at: &Linearization| at.value.iter().filter(|value| value.is_finite()).count();
        for (attempt, offset) in (1..).zip(NEARBY_OFFSETS) {
            if retries.is_empty() {
                break;
            }
            let failure = self.try_with_point(0, self.make_nearby_point(offset, attempt), |harness| {
                let nearby = harness.linearize(check)?;
                let is_in_domain = count_finite(&nearby) >= count_finite(base);
                if is_in_domain { harness.retry_directions(check, &nearby, &mut retries) } else { Ok(None) }
            })?;
            match failure.flatten() {
                // The numbers at the caller's own point are the more useful ones.
                Some((original, _)) if original.is_mismatch() => {
                    return self.report_original(check, original);
                }
                Some((_, mismatch)) => return Ok(Some(mismatch)),
                None => retries.retain(|retry| retry.agreement_count <= usize::from(self.is_single_node)),
            }
        }
        match retries.into_iter().find(|retry| retry.agreement_count == 0) {
            Some(Retry { original, .. }) if original.is_mismatch() => self.report_original(check, original),
            Some(Retry { original, .. }) => self.report_original(Check::Smoothness, original),
            None => Ok(None),
        }
    }

    /// Probes `retries` at the current point. Returns the first that fails, with its result at the original point.
    fn retry_directions(
        &mut self,
        check: Check,
        nearby: &Linearization,
        retries: &mut [Retry],
    ) -> Result<Option<(Probe, Mismatch)>> {
        for retry in retries {
            let probe = self.probe(nearby, retry.original.direction.clone())?;
            retry.agreement_count += usize::from(probe.verdict <= Verdict::Agree);
            retry.mismatch_count += usize::from(probe.verdict >= Verdict::Mismatch);
            let mismatch = if retry.mismatch_count == MAX_MISMATCH_COUNT {
                let probe = self.bisect(nearby, probe)?;
                Some(self.report_probe(check, &probe))
            } else {
                self.confirm_mismatch(check, nearby, &probe)?
            };
            if let Some(mismatch) = mismatch {
                return Ok(Some((retry.original.clone(), mismatch)));
            }
        }
        Ok(None)
    }

    fn report_original(&mut self, check: Check, probe: Probe) -> Result<Option<Mismatch>> {
        let base = self.linearize(check)?;
        let probe = self.bisect(&base, probe)?;
        Ok(Some(self.report_probe(check, &probe)))
    }

    /// Perturbs each element by about `offset` times its magnitude. No nonzero element changes its sign.
    fn make_nearby_point(&self, offset: f64, attempt: u64) -> Vec<f64> {
        let (mut point, mut weights) = (self.point().to_vec(), draw_weights(self.seed ^ attempt << 56));
        for tensor in &self.tensors {
            let values = &mut point[tensor.range.clone()];
            let min_magnitude = typical_magnitude(values).clamp(offset.abs(), 1.0);
            for (value, weight) in values.iter_mut().zip(&mut weights).filter(|(value, _)| value.is_finite())
            {
                let shift = offset * weight.abs() * value.abs().max(min_magnitude);
                let would_cross_zero = *value != 0.0 && value.abs() < -2.0 * shift;
                *value += value.signum() * if would_cross_zero { -shift } else { shift };
            }
        }
        point
    }
}
