//! What is timed for a case of the table.

use std::time::Instant;

use lockgrad::ndarray::ArrayD;
use lockgrad::nn::{Adadelta, Adagrad, RmsProp};
use lockgrad::prelude::*;
use lockgrad::{Mode, Precision, Result, Settings, Threads};

use crate::table::{Case, Operand};
use crate::{Timer, calls};

/// An operand of one node, or a weight of all.
enum Leaf {
    /// With the order of the axes that gives the operand.
    Parameter(Parameter, Option<Vec<usize>>),
    /// Nodes with different parameters do not batch, so each of many nodes has variables.
    Variable(ArrayD<f32>),
    Constant(ArrayD<f32>),
}

impl Leaf {
    fn new(case: &Case, node: usize, index: usize) -> Result<Self> {
        let operand @ Operand { shape, is_weight, is_constant, .. } = &case.operands[index];
        let (mut values, mut order) = (operand.values(index + 5 * node), None);
        if case.is_strided && index == 0 {
            // A matrix is stored transposed, and images with their channels last.
            let (last, moved) = (shape.len() - 1, shape.len().saturating_sub(3));
            values = values.permuted_axes(Vec::from_iter((0..moved).chain(moved + 1..=last).chain([moved])));
            order = Some((0..moved).chain([last]).chain(moved..last).collect());
        }
        Ok(match (is_constant, case.nodes == 1 || *is_weight) {
            (true, _) => Leaf::Constant(values),
            (_, false) => Leaf::Variable(values),
            _ => Leaf::Parameter(Parameter::new("operand", &values)?.copy(precision(case))?, order),
        })
    }

    fn on<'g>(&self, g: &'g Graph) -> Var<'g> {
        match self {
            Leaf::Parameter(parameter, None) => g.parameter(parameter),
            Leaf::Parameter(parameter, Some(order)) => g.parameter(parameter).permute(order),
            Leaf::Variable(values) => g.variable(values),
            Leaf::Constant(values) => g.constant(values),
        }
    }
}

fn precision(case: &Case) -> Precision {
    if case.is_f64 { Precision::F64 } else { Precision::F32 }
}

/// The leaves of each node. The weights are those of the first.
fn record<'g>(g: &'g Graph, case: &Case, leaves: &[Vec<Leaf>]) -> Vec<Vec<Var<'g>>> {
    let leaf = |node: usize, index: usize| {
        leaves[if case.operands[index].is_weight { 0 } else { node }][index].on(g)
    };
    (0..case.nodes).map(|node| (0..case.operands.len()).map(|index| leaf(node, index)).collect()).collect()
}

/// A timer, and the sum of the squares of the op's results.
pub fn prepare(case: &Case) -> Result<(Timer<'_>, f64)> {
    let mode = Mode::Train { seed: 1 };
    let mut g = Graph::with(Settings { mode, precision: precision(case), ..Settings::default() });
    g.set_threads(&Threads::new(1));
    if case.pass == "update" {
        return Ok((update(case, g)?, 0.0));
    }
    let call = calls::of(case)?;
    let leaves = |node| (0..case.operands.len()).map(|index| Leaf::new(case, node, index)).collect();
    let leaves = (0..case.nodes).map(leaves).collect::<Result<Vec<Vec<_>>>>()?;
    let results = record(&g, case, &leaves).into_iter().flat_map(|x| call(&g, &x));
    let results = results.map(Var::value).collect::<Result<Vec<_>>>()?;
    let squares = results.iter().flatten().map(|&x| f64::from(x).powi(2)).sum();
    g.clear();

    let timer = move || {
        let operands = record(&g, case, &leaves);
        let start = Instant::now();
        let outputs: Vec<Var> = operands.iter().flat_map(|x| call(&g, x)).collect();
        match case.pass {
            "forward" => g.evaluate(outputs)?,
            // A sum is cheaper than copying a large seed in, and a small seed is cheaper than a node.
            "backward" if results[0].len() > 256 => g.padd(outputs.iter().map(|y| y.sum(..))).backward()?,
            "backward" => {
                g.backward_from(&Vec::from_iter(outputs.into_iter().zip(results.iter().map(|y| y.view()))))?
            }
            "second" => {
                let gradient = outputs[0].pdot(outputs[0]).gradient(operands[0][0]);
                gradient.pdot(gradient).backward()?;
            }
            "curvature" => {
                let loss = outputs[0].mse_loss(g.zeros(results[0].shape()), Reduction::Sum);
                loss.backward()?;
                loss.backward_curvature()?;
            }
            _ => drop(gradcheck_model(|g| call(g, &record(g, case, &leaves)[0])[0])?),
        }
        g.clear();
        Ok(start.elapsed())
    };
    Ok((Box::new(timer), squares))
}

fn update(case: &Case, mut g: Graph) -> Result<Timer<'_>> {
    let mut optimizer = match case.op {
        "Sgd" => Optimizer::new(Sgd::new(1e-3)),
        "Momentum" => Optimizer::new(Sgd { momentum: 0.9, ..Sgd::new(1e-3) }),
        "Adagrad" => Optimizer::new(Adagrad::new(1e-3)),
        "Adadelta" => Optimizer::new(Adadelta::new(1e-3)),
        "RmsProp" => Optimizer::new(RmsProp::new(1e-3)),
        "Adam" => Optimizer::new(Adam::new(1e-3)),
        "AdamW" => Optimizer::new(AdamW::new(1e-3)),
        op => panic!("no optimizer is called {op}"),
    };
    let parameter = |node| Parameter::new(format!("tensor {node}"), &case.operands[0].values(node));
    let parameters = (0..case.nodes).map(parameter).collect::<Result<Vec<_>>>()?;
    let threads = Threads::new(1);
    Ok(Box::new(move || {
        g.padd(parameters.iter().map(|parameter| g.parameter(parameter).sum(..))).backward()?;
        g.finish();
        let start = Instant::now();
        optimizer.step_graph(&mut g, 1, &threads)?;
        Ok(start.elapsed())
    }))
}
