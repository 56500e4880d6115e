//! The rule of `torch.autograd.gradcheck` with its default arguments, as an oracle that shares no code with
//! `gradcheck`.

use lockgrad::ndarray::Array1;
use lockgrad::{Graph, Precision, Settings, Var};

const EPS: f64 = 1e-6;
const ATOL: f64 = 1e-5;
const RTOL: f64 = 1e-3;

/// A function of two vectors that returns a vector.
pub type Function = dyn for<'g> Fn(Var<'g>, Var<'g>) -> Var<'g>;

/// Whether every entry of the Jacobian satisfies `|analytic - numeric| <= ATOL + RTOL * |numeric|`.
pub fn passes_pytorch_rule(function: &Function, inputs: &[Vec<f64>; 2]) -> bool {
    let mut graph = Graph::with(Settings { precision: Precision::F64, ..Settings::default() });
    let mut evaluate = |inputs: &[Vec<f64>; 2], row: Option<usize>| -> [Vec<f64>; 3] {
        graph.clear();
        let [a, b] = inputs.each_ref().map(|input| graph.variable(input));
        let output = function(a, b).flatten();
        let value = output.value_as::<f64>().unwrap();
        if let Some(row) = row {
            let one_hot = Array1::from_shape_fn(value.len(), |index| f64::from(index == row));
            graph.backward_from(&[(output, one_hot.view())]).unwrap();
        }
        [a.grad_as().unwrap(), b.grad_as().unwrap(), value].map(Vec::from_iter)
    };
    let row_count = evaluate(inputs, None)[2].len();
    let rows: Vec<_> = (0..row_count).map(|row| evaluate(inputs, Some(row))).collect();
    (0..2).flat_map(|input| (0..inputs[input].len()).map(move |index| (input, index))).all(
        |(input, index)| {
            let [[.., below], [.., above]] = [-EPS, EPS].map(|step| {
                let mut perturbed = inputs.clone();
                perturbed[input][index] += step;
                evaluate(&perturbed, None)
            });
            (0..row_count).all(|row| {
                let numeric = (above[row] - below[row]) / (2.0 * EPS);
                (rows[row][input][index] - numeric).abs() <= ATOL + RTOL * numeric.abs()
            })
        },
    )
}
