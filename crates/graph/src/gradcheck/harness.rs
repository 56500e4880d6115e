//! Evaluates the function under test and its gradient, at a point that can be perturbed.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use lockgrad_kernels::Precision;
use ndarray::{ArrayD, ArrayViewD};

use super::numeric::draw_weights;
use crate::engine::GradcheckOverrides;
use crate::error::CallSite;
use crate::ir::NodeClass;
use crate::{Graph, Mode, Parameter, Result, Settings, Var};

pub(super) type Function<'a> = dyn for<'g> Fn(&'g Graph, &[Var<'g>]) -> Var<'g> + 'a;

/// The default work limit of one test, in the units of [`Harness::cost`].
pub(super) const BUDGET: usize = 1 << 24;

/// An input or a parameter.
pub(super) struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// The indices of its elements in the point and in a gradient.
    pub range: Range<usize>,
    /// An input without this flag is recorded as a constant, and its gradient reads as 0.
    pub needs_gradient: bool,
    /// The parameter and its `f64` copy.
    pub parameter: Option<[Parameter; 2]>,
}

/// The function's result, and a derivative of its weighted sum for each element of the point.
pub(super) struct Evaluation {
    pub shape: Vec<usize>,
    pub value: Vec<f64>,
    pub gradient: Vec<f64>,
}

pub(super) struct Harness<'a> {
    pub function: &'a Function<'a>,
    /// The inputs, followed by the parameters.
    pub tensors: Vec<Tensor>,
    /// The elements of all tensors, concatenated.
    point: Vec<f64>,
    pub seed: u64,
    pub site: CallSite,
    /// Runs without batching or fusion.
    pub graph: Graph,
    /// An estimate of the work of one evaluation, in elements.
    pub cost: usize,
    pub budget: usize,
    /// Whether the function is one node of a larger tape.
    pub is_single_node: bool,
}

/// Returns a graph for training in `f64`, with both batching and fusion if it `is_batched`.
pub(super) fn make_graph(seed: u64, is_batched: bool) -> Graph {
    Graph::with(Settings {
        mode: Mode::Train { seed },
        precision: Precision::F64,
        batching: is_batched,
        fusion: is_batched,
        ..Settings::default()
    })
}

pub(super) fn view_as<'a>(shape: &[usize], elements: &'a [f64]) -> ArrayViewD<'a, f64> {
    ArrayViewD::from_shape(shape, elements).expect("the element count matches the shape")
}

/// Appends the elements of `array` in row-major order.
fn append_elements(elements: &mut Vec<f64>, array: &ArrayD<f64>) {
    elements.extend_from_slice(array.as_standard_layout().as_slice().expect("the layout is standard"));
}

pub(super) fn read_value(var: Var) -> Result<Vec<f64>> {
    let mut elements = Vec::new();
    append_elements(&mut elements, &var.value_as()?);
    Ok(elements)
}

impl<'a> Harness<'a> {
    /// Runs `function` forward and backward once, to find its parameters. That tape stays on [`Self::graph`].
    pub fn new(
        function: &'a Function<'a>,
        inputs: Vec<(String, ArrayD<f64>)>,
        seed: u64,
        site: CallSite,
    ) -> Result<Self> {
        let mut harness = Harness {
            function,
            tensors: Vec::new(),
            point: Vec::new(),
            seed,
            site,
            graph: make_graph(seed, false),
            cost: 0,
            budget: BUDGET,
            is_single_node: false,
        };
        harness.graph.engine.get_mut().gradcheck_overrides = Some(GradcheckOverrides::default());
        inputs.into_iter().for_each(|(name, values)| harness.add_tensor(name, &values, None));
        harness.evaluate()?;
        for pair @ [_, copy] in &harness.get_overrides().parameters.clone() {
            harness.add_tensor(format!("parameter {:?}", copy.name()), &copy.value_as(), Some(pair.clone()));
        }
        let recorder = &harness.graph.engine.get_mut().recorder;
        let computed = recorder.tape.nodes.iter().filter(|node| node.class == NodeClass::Computed);
        let kinds = computed.map(|node| recorder.signatures.get(node.signature));
        harness.cost = 1
            + harness.point.len()
            + kinds.map(|signature| 200 + signature.size + signature.flops / 8).sum::<usize>();
        Ok(harness)
    }

    fn add_tensor(&mut self, name: String, values: &ArrayD<f64>, parameter: Option<[Parameter; 2]>) {
        let range = self.point.len()..self.point.len() + values.len();
        append_elements(&mut self.point, values);
        self.tensors.push(Tensor {
            name,
            shape: values.shape().to_vec(),
            range,
            needs_gradient: true,
            parameter,
        });
    }

    fn get_overrides(&mut self) -> &mut GradcheckOverrides {
        self.graph.engine.get_mut().gradcheck_overrides.as_mut().expect("the graph has overrides")
    }

    pub fn point(&self) -> &[f64] {
        &self.point
    }

    /// The number of evaluations that fit in the budget.
    pub fn max_evaluation_count(&self) -> usize {
        self.budget / self.cost
    }

    /// Calls `action` while the point's elements from index `start` on are replaced by `values`.
    pub fn with_point<T>(
        &mut self,
        start: usize,
        mut values: Vec<f64>,
        action: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.swap_point(start, &mut values)?;
        let result = action(self);
        self.swap_point(start, &mut values).and(result)
    }

    /// [`with_point`](Self::with_point) for a point that may be outside the function's domain. Returns `None` if
    /// `action` panics, since a node may assert its domain.
    pub fn try_with_point<T>(
        &mut self,
        start: usize,
        values: Vec<f64>,
        action: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        self.with_point(start, values, |harness| {
            catch_unwind(AssertUnwindSafe(|| action(harness))).ok().transpose()
        })
    }

    fn swap_point(&mut self, start: usize, values: &mut [f64]) -> Result<()> {
        let end = start + values.len();
        self.graph.clear();
        self.point[start..end].swap_with_slice(values);
        for Tensor { shape, range, parameter, .. } in &self.tensors {
            if let Some([_, copy]) = parameter
                && (range.start < end && start < range.end)
            {
                copy.set(view_as(shape, &self.point[range.clone()]))?;
            }
        }
        Ok(())
    }

    /// Records the function on `graph`. Returns its result and the leaf of each input.
    pub fn record<'g>(&self, graph: &'g Graph) -> Result<(Var<'g>, Vec<Var<'g>>)> {
        graph.begin_batch(0);
        let record_input = |tensor: &Tensor| {
            let values = view_as(&tensor.shape, &self.point[tensor.range.clone()]);
            let leaf = if tensor.needs_gradient { graph.variable(values) } else { graph.constant(values) };
            graph.engine.borrow_mut().recorder.tape.nodes[leaf.node as usize].site = self.site;
            leaf
        };
        let inputs: Vec<Var> =
            self.tensors.iter().filter(|tensor| tensor.parameter.is_none()).map(record_input).collect();
        let result = (self.function)(graph, &inputs);
        graph.check("gradcheck", &result)?;
        Ok((result, inputs))
    }

    /// Returns the leaf of each tensor: `inputs`, followed by the parameters.
    pub fn list_leaves<'g>(&self, graph: &'g Graph, inputs: &[Var<'g>]) -> Vec<Var<'g>> {
        let parameters = self.tensors.iter().filter_map(|tensor| tensor.parameter.as_ref());
        inputs.iter().copied().chain(parameters.map(|[parameter, _]| graph.parameter(parameter))).collect()
    }

    /// Collects the value of a recorded `result`, and the derivative that `read` returns for each leaf.
    pub fn read_evaluation(
        &self,
        (result, inputs): &(Var, Vec<Var>),
        read: fn(Var) -> Result<ArrayD<f64>>,
    ) -> Result<Evaluation> {
        let mut gradient = Vec::with_capacity(self.point.len());
        for (tensor, leaf) in self.tensors.iter().zip(self.list_leaves(result.graph, inputs)) {
            if tensor.needs_gradient {
                append_elements(&mut gradient, &read(leaf)?);
            }
            gradient.resize(tensor.range.end, 0.0);
        }
        Ok(Evaluation { shape: result.shape()?.to_vec(), value: read_value(*result)?, gradient })
    }

    /// Returns the default upstream gradient for a result of this `value`. It is 0 for a non-finite element.
    pub fn make_upstream(&self, value: &[f64]) -> Vec<f64> {
        let weights = draw_weights(self.seed).zip(value);
        weights.map(|(weight, element)| if element.is_finite() { weight } else { 0.0 }).collect()
    }

    /// Records on `graph`, and runs one backward pass for each of `upstreams`, where `None` is the default.
    pub fn run_backward(&self, graph: &Graph, upstreams: &[Option<&[f64]>]) -> Result<Evaluation> {
        let recorded @ (result, _) = &self.record(graph)?;
        let default = self.make_upstream(&read_value(*result)?);
        for upstream in upstreams {
            graph.backward_from(&[(*result, view_as(result.shape()?, upstream.unwrap_or(&default)))])?;
        }
        self.read_evaluation(recorded, |leaf| leaf.grad_as())
    }

    /// [`run_backward`](Self::run_backward) on a new tape of [`Self::graph`]. Until the next call, detached values are
    /// fixed at those of this tape.
    pub fn evaluate_with(&mut self, upstreams: &[Option<&[f64]>]) -> Result<Evaluation> {
        self.get_overrides().detached_values.clear();
        self.clear_tape();
        let evaluation = self.run_backward(&self.graph, upstreams)?;
        let (nodes, graph) = (self.get_overrides().detached_nodes.clone(), &self.graph);
        self.get_overrides().detached_values =
            nodes.into_iter().map(|node| Var { graph, node }.value_as()).collect::<Result<_>>()?;
        Ok(evaluation)
    }

    /// [`evaluate_with`](Self::evaluate_with) the default upstream gradient.
    pub fn evaluate(&mut self) -> Result<Evaluation> {
        self.evaluate_with(&[None])
    }

    pub fn compute_gradient(&mut self, upstream: &[f64]) -> Result<Vec<f64>> {
        Ok(self.evaluate_with(&[Some(upstream)])?.gradient)
    }

    /// Runs the forward pass only, with detached values fixed.
    pub fn compute_value(&mut self) -> Result<Vec<f64>> {
        self.clear_tape();
        read_value(self.record(&self.graph)?.0)
    }

    /// Returns an error at the first node that produces a NaN or an infinity, forward or backward.
    pub fn check_finite(&mut self) -> Result<()> {
        self.get_overrides().detached_values.clear();
        self.clear_tape();
        self.record(&self.graph)?.0.check_finite()
    }

    fn clear_tape(&mut self) {
        self.graph.clear();
        self.get_overrides().detached_nodes.clear();
    }
}
