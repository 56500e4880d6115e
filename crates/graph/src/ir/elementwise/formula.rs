//! A program of elementwise functions over one shape, and its reverse-mode differentiation.

use std::sync::Arc;

use lockgrad_kernels::Layout;
use lockgrad_kernels::pointwise::{Elementary, Term, Terms};

use super::Function;
use crate::ir::{BackwardMode, BackwardReads, LoweredOp, Primitive, aligned_stride};

/// An operand, or a view of one.
#[derive(Clone, PartialEq)]
pub(crate) struct Input {
    pub operand: usize,
    pub offset: usize,
    pub layout: Layout,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Value {
    Input(usize),
    Constant(f64),
    Step(usize),
}

#[derive(Clone)]
pub(crate) struct Formula {
    /// The dense layout of the value of each step.
    pub layout: Layout,
    pub inputs: Vec<Input>,
    pub steps: Vec<(Arc<Function>, Vec<Value>)>,
    /// Several outputs are one [`aligned_stride`] apart in a flat result.
    pub outputs: Vec<Value>,
}

impl Formula {
    pub fn new(layout: Layout) -> Self {
        Formula { layout, inputs: Vec::new(), steps: Vec::new(), outputs: Vec::new() }
    }

    /// Adds an input, whose shape must broadcast to that of the formula.
    pub fn add_input(&mut self, input: Input) -> Value {
        let layout =
            input.layout.broadcast_to(self.layout.shape()).expect("shapes are checked while recording");
        let input = Input { layout, ..input };
        Value::Input(self.inputs.iter().position(|known| *known == input).unwrap_or_else(|| {
            self.inputs.push(input);
            self.inputs.len() - 1
        }))
    }

    pub fn add_step(&mut self, function: Arc<Function>, arguments: Vec<Value>) -> Value {
        self.steps.push((function, arguments));
        Value::Step(self.steps.len() - 1)
    }

    pub fn lower(self, outputs: Vec<Value>) -> LoweredOp {
        let size = self.layout.size();
        let layout = match outputs.len() {
            1 => self.layout.clone(),
            count => Layout::contiguous(&[count * aligned_stride(size)]),
        };
        let is_loss = self.steps.iter().all(|(function, _)| function.second_derivatives.is_some());
        let flops = size * self.steps.len();
        LoweredOp {
            is_loss,
            flops,
            ..LoweredOp::computed(layout, Primitive::Elementwise(Formula { outputs, ..self }))
        }
    }

    /// Returns an expression for each output, in terms of the inputs.
    pub fn build_outputs(&self, terms: &mut Terms) -> Vec<Term> {
        let steps = self.build_steps(terms, &[]);
        self.outputs.iter().map(|&output| get_term(terms, &steps, output)).collect()
    }

    /// Returns an expression for the gradient of each input, in terms of the inputs, then the outputs, and then their
    /// gradients. Steps that are not outputs are recomputed, which in L1 costs about as much as a store and a load.
    pub fn build_gradients(&self, terms: &mut Terms, mode: BackwardMode) -> Vec<Term> {
        let steps = self.build_steps(terms, &self.outputs);
        let mut adjoints =
            Adjoints { inputs: vec![None; self.inputs.len()], steps: vec![None; self.steps.len()] };
        for (index, &output) in self.outputs.iter().enumerate() {
            let upstream = terms.input(self.inputs.len() + self.outputs.len() + index);
            adjoints.add(terms, output, upstream);
        }
        for (step, (function, arguments)) in self.steps.iter().enumerate().rev() {
            let Some(adjoint) = adjoints.steps[step] else { continue };
            let mut inputs: Vec<Term> =
                arguments.iter().map(|&argument| get_term(terms, &steps, argument)).collect();
            inputs.extend([steps[step], adjoint]);
            for (index, &argument) in arguments.iter().enumerate() {
                let (local_terms, product) = function.build_vjp(index, mode);
                let addend = terms.substitute(&local_terms, product, &inputs);
                adjoints.add(terms, argument, addend);
            }
        }
        adjoints.inputs.into_iter().map(|adjoint| adjoint.unwrap_or_else(|| terms.constant(0.0))).collect()
    }

    /// `needs_gradient` has an entry for each operand.
    pub fn find_backward_reads(&self, needs_gradient: &[bool]) -> BackwardReads {
        let mut reads =
            BackwardReads { operands: vec![false; needs_gradient.len()], result: false, saved: false };
        let mut terms = Terms::default();
        let gradients = self.build_gradients(&mut terms, BackwardMode::Gradient);
        let needed =
            gradients.into_iter().zip(&self.inputs).filter(|(_, input)| needs_gradient[input.operand]);
        for index in needed.flat_map(|(gradient, _)| terms.inputs_of(gradient)) {
            match self.inputs.get(index) {
                Some(input) => reads.operands[input.operand] = true,
                None => reads.result |= index < self.inputs.len() + self.outputs.len(),
            }
        }
        reads
    }

    /// Returns an expression for each step. Those in `stored` are loaded, as the inputs after those of the formula.
    fn build_steps(&self, terms: &mut Terms, stored: &[Value]) -> Vec<Term> {
        let mut steps = Vec::new();
        for (step, (function, arguments)) in self.steps.iter().enumerate() {
            let arguments: Vec<Term> =
                arguments.iter().map(|&argument| get_term(terms, &steps, argument)).collect();
            steps.push(match stored.iter().position(|&output| output == Value::Step(step)) {
                Some(output) => terms.input(self.inputs.len() + output),
                None => terms.substitute(&function.terms, function.value, &arguments),
            });
        }
        steps
    }
}

fn get_term(terms: &mut Terms, steps: &[Term], value: Value) -> Term {
    match value {
        Value::Input(index) => terms.input(index),
        Value::Constant(number) => terms.constant(number),
        Value::Step(index) => steps[index],
    }
}

struct Adjoints {
    inputs: Vec<Option<Term>>,
    steps: Vec<Option<Term>>,
}

impl Adjoints {
    fn add(&mut self, terms: &mut Terms, value: Value, addend: Term) {
        let total = match value {
            Value::Input(index) => &mut self.inputs[index],
            Value::Step(index) => &mut self.steps[index],
            Value::Constant(_) => return,
        };
        *total = Some(total.map_or(addend, |total| terms.call(Elementary::Add, &[total, addend])));
    }
}
