//! The result of a gradient check that passed.

use std::fmt;

/// The coverage of a gradient check that passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checked {
    /// The number of inputs and parameters.
    pub tensors: usize,
    /// The number of their elements.
    pub elements: usize,
    /// The number of directions along which the gradient agreed with differences.
    pub directions: usize,
    /// How many of those were on a kink or a discontinuity, and agreed at a nearby point.
    pub kinks: usize,
    /// Always 0: a direction along which differences do not converge is a failure.
    pub unsettled: usize,
    /// The number of custom nodes that were also checked in isolation.
    pub custom_nodes: usize,
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Checked { tensors, elements, directions, kinks, custom_nodes, .. } = self;
        write!(f, "gradients agree; tensors: {tensors}, elements: {elements}, directions: {directions}, ")?;
        write!(f, "kinks: {kinks}, custom nodes: {custom_nodes}")
    }
}
