//! The state by which a graph under a gradient check differs from any other.

use foldhash::HashMap;
use ndarray::ArrayD;

use crate::record::NodeId;
use crate::{Parameter, Result};

/// Substitutes an `f64` copy for each parameter, and a constant for each detached value.
#[derive(Default)]
pub(crate) struct GradcheckOverrides {
    /// The index in `parameters`, by the ID of a parameter or of its copy.
    indices: HashMap<u64, usize>,
    /// Each parameter that the function used, with the copy that the check perturbs.
    pub parameters: Vec<[Parameter; 2]>,
    /// The detached nodes of the current tape.
    pub detached_nodes: Vec<NodeId>,
    /// Their values at the point where the gradient was computed.
    pub detached_values: Vec<ArrayD<f64>>,
}

impl GradcheckOverrides {
    /// Returns the `f64` copy of `parameter`, which is created on first use.
    pub fn get_f64_copy(&mut self, parameter: &Parameter) -> Result<Parameter> {
        if !self.indices.contains_key(&parameter.id()) {
            let copy = Parameter::new(parameter.name(), &parameter.value_as::<f64>())?;
            self.indices.extend([parameter.id(), copy.id()].map(|id| (id, self.parameters.len())));
            self.parameters.push([parameter.clone(), copy]);
        }
        Ok(self.parameters[self.indices[&parameter.id()]][1].clone())
    }

    /// Registers a detached `node`, and returns the constant that replaces it, if there is one of this `shape`.
    pub fn register_detached(&mut self, node: NodeId, shape: &[usize]) -> Option<ArrayD<f64>> {
        self.detached_nodes.push(node);
        self.detached_values
            .get(self.detached_nodes.len() - 1)
            .filter(|value| value.shape() == shape)
            .cloned()
    }
}
