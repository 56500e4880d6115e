//! Backward passes inside a trainer's loss closure, which must neither add to the step's gradients nor erase them.

use crate::Gradients;
use crate::storage::Storage;

#[derive(Default)]
pub(super) enum Isolation {
    #[default]
    Off,
    /// Most closures only record, so nothing is moved until one reads or changes a derivative.
    Requested,
    /// The accumulated gradients and curvatures, where there were any.
    Active(Box<[Option<Gradients>; 2]>),
}

impl Storage {
    pub fn request_isolation(&mut self) {
        self.isolation = Isolation::Requested;
    }

    pub fn is_isolated(&self) -> bool {
        !matches!(self.isolation, Isolation::Off)
    }

    /// Call this before any access to gradients or curvatures.
    #[inline]
    pub fn activate_isolation(&mut self) {
        if let Isolation::Requested = self.isolation {
            let saved = [&mut self.gradients, &mut self.curvatures].map(Gradients::replace_by_zeros);
            self.isolation = Isolation::Active(Box::new(saved));
        }
    }

    /// Restores the derivatives from before the isolation. Returns whether that was active.
    pub fn end_isolation(&mut self) -> bool {
        let Isolation::Active(saved) = std::mem::take(&mut self.isolation) else { return false };
        let [gradients, curvatures] = *saved;
        self.gradients.restore_saved(gradients);
        self.curvatures.restore_saved(curvatures);
        true
    }
}

impl Gradients {
    /// Replaces them with zeros in the same slots, and returns them.
    fn replace_by_zeros(&mut self) -> Option<Gradients> {
        (!self.is_empty()).then(|| {
            let mut scratch =
                Gradients { identity: self.identity, ..Gradients::with_isa(self.precision, self.isa) };
            scratch.copy_slots_from(self);
            std::mem::replace(self, scratch)
        })
    }

    fn restore_saved(&mut self, saved: Option<Gradients>) {
        self.set_zero();
        if let Some(mut saved) = saved {
            saved.copy_slots_from(self);
            saved.average_updates.append(&mut self.average_updates);
            saved.is_incomplete = self.is_incomplete;
            *self = saved;
        }
    }
}
