//! Defects that appear only at some upstream gradients, operand flags, input values or scales. Each must be rejected
//! and attributed to its node, and the same node without the defect must pass.

use lockgrad::{Custom, CustomGradient, Expr, Fault, Gradcheck, Pointwise, Var};

use crate::closure_node::{Context, NODE_NAME, make_node, map_indices};
use crate::pytorch_rule::{Function, passes_pytorch_rule};

struct Defect {
    name: &'static str,
    inputs: [Vec<f64>; 2],
    /// Builds the function, with the defect if the argument is `true`.
    build: Box<dyn Fn(bool) -> Box<Function>>,
}

const A: &[f64] = &[0.3, -0.8, 1.1, 0.6];
const B: &[f64] = &[0.7, 1.3, -0.4, 0.9];

fn define(
    name: &'static str,
    inputs: [&[f64]; 2],
    build: impl Fn(bool) -> Box<Function> + 'static,
) -> Defect {
    Defect { name, inputs: inputs.map(<[f64]>::to_vec), build: Box::new(build) }
}

fn apply_node(node: Custom) -> Box<Function> {
    Box::new(move |a, b| node.apply([a, b]))
}

fn compute_product_gradients(Context { inputs, upstream, .. }: &Context) -> Vec<Vec<f64>> {
    [1, 0].map(|other| map_indices(upstream.len(), |i| upstream[i] * inputs[other][i])).into()
}

/// An elementwise product, whose correct gradients `corrupt` edits.
fn make_product(is_defective: bool, corrupt: fn(&Context, &mut [Vec<f64>])) -> Custom {
    make_node(
        |x| map_indices(x[0].len(), |i| x[0][i] * x[1][i]),
        move |context| {
            let mut gradients = compute_product_gradients(context);
            if is_defective {
                corrupt(context, &mut gradients);
            }
            gradients
        },
    )
}

fn define_product(name: &'static str, inputs: [&[f64]; 2], corrupt: fn(&Context, &mut [Vec<f64>])) -> Defect {
    define(name, inputs, move |is_defective| apply_node(make_product(is_defective, corrupt)))
}

/// An elementwise `Node`. `derivatives` takes both elements and `is_defective`.
fn define_elementwise(
    name: &'static str,
    inputs: [&[f64]; 2],
    value: fn(f64, f64) -> f64,
    derivatives: fn(f64, f64, bool) -> [f64; 2],
) -> Defect {
    define(name, inputs, move |is_defective| {
        apply_node(make_node(
            move |x| map_indices(x[0].len(), |i| value(x[0][i], x[1][i])),
            move |Context { inputs: x, upstream, .. }| {
                let compute = |operand: usize, i| derivatives(x[0][i], x[1][i], is_defective)[operand];
                [0, 1]
                    .map(|operand| map_indices(upstream.len(), |i| upstream[i] * compute(operand, i)))
                    .into()
            },
        ))
    })
}

/// A `Pointwise` function of the first input. `derivative` takes the element, the value and `is_defective`.
fn define_pointwise(
    name: &'static str,
    input: &[f64],
    value: fn(Expr) -> Expr,
    derivative: for<'e> fn(Expr<'e>, Expr<'e>, bool) -> Expr<'e>,
) -> Defect {
    define(name, [input, &[1.0]], move |is_defective| {
        let function = Pointwise::new(NODE_NAME, |[x]| value(x), |[x], y| [derivative(x, y, is_defective)]);
        Box::new(move |a, _| function.apply([a]))
    })
}

/// A `CustomGradient` for `a * b`, whose upstream gradient passes through `corrupt`.
fn define_custom_gradient(
    name: &'static str,
    inputs: [&[f64]; 2],
    corrupt: for<'g> fn(Var<'g>, Var<'g>) -> Var<'g>,
) -> Defect {
    define(name, inputs, move |is_defective| {
        let function = CustomGradient::new(
            NODE_NAME,
            |[a, b]| [a * b],
            move |[a, b], _, [upstream]| {
                let upstream = if is_defective { corrupt(upstream, a) } else { upstream };
                [upstream * b, upstream * a]
            },
        );
        Box::new(move |a, b| function.call([a, b])[0])
    })
}

fn zero_where(gradients: &mut [Vec<f64>], condition: impl Fn(usize) -> bool) {
    for gradient in gradients {
        (0..gradient.len()).filter(|&i| condition(i)).for_each(|i| gradient[i] = 0.0);
    }
}

fn list_upstream_defects() -> Vec<Defect> {
    vec![
        define_product("skips upstream below 1e-8", [A, B], |c, g| {
            zero_where(g, |i| c.upstream[i].abs() < 1e-8)
        }),
        define_product("skips upstream below 1e-30", [A, B], |c, g| {
            zero_where(g, |i| c.upstream[i].abs() < 1e-30)
        }),
        define_product("saturates at the f16 maximum", [A, B], |_, g| {
            g[0].iter_mut().for_each(|g| *g = g.clamp(-65504.0, 65504.0))
        }),
        define_product("rounds to fixed point", [A, B], |_, g| {
            g[1].iter_mut().for_each(|g| *g = (*g * 1e12).round() / 1e12)
        }),
        define_product("drops upstream far below the largest", [A, B], |c, g| {
            let largest = c.upstream.iter().fold(0.0, |largest, g| g.abs().max(largest));
            zero_where(g, |i| c.upstream[i].abs() < 1e-4 * largest)
        }),
        define_product("returns early if the first upstream element is 0", [A, B], |c, g| {
            zero_where(g, |_| c.upstream[0] == 0.0)
        }),
        define_product("has a wrong fast path for uniform upstream", [A, B], |c, g| {
            if c.upstream.iter().all(|&upstream| upstream == c.upstream[0]) {
                g[0].fill(c.upstream[0]);
            }
        }),
        define_product("divides by the upstream norm", [A, B], |c, g| {
            let norm = c.upstream.iter().map(|g| g * g).sum::<f64>().sqrt();
            g[0].iter_mut().for_each(|g| *g = *g / norm * norm);
        }),
        define_product("clips only in a batch", [A, B], |c, g| {
            if c.batch_size > 1 {
                g[0].iter_mut().for_each(|g| *g = g.clamp(-1e3, 1e3));
            }
        }),
        define_custom_gradient("soft-clips upstream", [A, B], |upstream, _| (upstream / 1e6).tanh() * 1e6),
        define_custom_gradient("adds an epsilon to upstream", [A, B], |upstream, _| upstream + 1e-12),
        define("clips a large upstream gradient inside a model", [A, B], |is_defective| {
            let node = make_product(is_defective, |c, g| zero_where(g, |i| c.upstream[i].abs() > 100.0));
            Box::new(move |a, b| node.apply([a, b]) * 1e4)
        }),
    ]
}

fn list_needs_gradient_defects() -> Vec<Defect> {
    vec![
        define_product("returns early unless operand 0 needs a gradient", [A, B], |c, g| {
            zero_where(g, |_| !c.needs_gradient[0])
        }),
        define_product("tests the other operand's flag", [A, B], |c, g| {
            zero_where(&mut g[..1], |_| !c.needs_gradient[1])
        }),
        define_product("packs the needed gradients at the front", [A, B], |c, g| {
            if !c.needs_gradient[0] {
                g.swap(0, 1);
            }
        }),
        define_product("requires every flag only in a batch", [A, B], |c, g| {
            zero_where(g, |_| c.batch_size > 1 && c.needs_gradient.contains(&false))
        }),
    ]
}

fn list_special_value_defects() -> Vec<Defect> {
    let with_zeros: &[f64] = &[0.0, 0.5, 0.0, -2.0];
    let with_ties: &[f64] = &[0.3, 0.5, 1.1, -2.0];
    vec![
        define_product("skips zero inputs", [with_zeros, B], |c, g| zero_where(g, |i| c.inputs[0][i] == 0.0)),
        define_product("skips zero inputs, given none", [A, B], |c, g| {
            zero_where(g, |i| c.inputs[0][i] == 0.0)
        }),
        define_product("skips zero outputs", [B, with_zeros], |c, g| zero_where(g, |i| c.output[i] == 0.0)),
        define_product("skips factors of 1", [A, &[1.0, 0.5, 2.0, 1.0]], |c, g| {
            zero_where(g, |i| c.inputs[1][i] == 1.0)
        }),
        define_product("skips inputs below 1e-9", [&[1e-11, 0.5, 1.0, 2.0], B], |c, g| {
            zero_where(g, |i| c.inputs[0][i].abs() < 1e-9)
        }),
        define_product("treats equal operands as aliases", [A, with_ties], |c, g| {
            zero_where(&mut g[1..], |i| c.inputs[0][i] == c.inputs[1][i])
        }),
        define_custom_gradient("masks by the sign's square", [with_zeros, B], |upstream, a| {
            upstream * (a * a / (a * a + 1e-300))
        }),
        define_elementwise("max gives a tie to both", [A, with_ties], f64::max, |a, b, is_defective| {
            [a >= b, b > a || (is_defective && a == b)].map(f64::from)
        }),
        define_elementwise("max gives a tie to neither", [A, with_ties], f64::max, |a, b, is_defective| {
            [a > b || (!is_defective && a == b), b > a].map(f64::from)
        }),
        define_elementwise(
            "leaky ReLU adds both branches at 0",
            [with_zeros, B],
            |a, _| a.max(0.1 * a),
            |a, _, is_defective| {
                [f64::from(a >= 0.0) + 0.1 * f64::from(a < 0.0 || (is_defective && a == 0.0)), 0.0]
            },
        ),
        define_elementwise(
            "abs is NaN at 0",
            [with_zeros, B],
            |a, _| a.abs(),
            |a, _, is_defective| [if is_defective { a / a.abs() } else { a.signum() }, 0.0],
        ),
        define_elementwise(
            "Huber loss omits its threshold",
            [&[1.0, 0.2, -3.0, -1.0], B],
            |a, _| if a.abs() < 1.0 { 0.5 * a * a } else { a.abs() - 0.5 },
            |a, _, is_defective| [if is_defective && a.abs() == 1.0 { 0.0 } else { a.clamp(-1.0, 1.0) }, 0.0],
        ),
        define_elementwise(
            "logaddexp halves twice at a tie",
            [A, with_ties],
            |a, b| (a.exp() + b.exp()).ln(),
            |a, b, is_defective| {
                [b - a, a - b].map(|d| if is_defective && d == 0.0 { 0.25 } else { 1.0 / (1.0 + d.exp()) })
            },
        ),
        define_pointwise(
            "swish divides by its input, given no zero",
            A,
            |x| x * x.sigmoid(),
            |x, y, is_defective| y + if is_defective { y / x } else { x.sigmoid() } * (1.0 - y),
        ),
        define_pointwise(
            "ReLU has the derivative -1 at 0",
            with_zeros,
            |x| x.if_positive(x, x.constant(0.0)),
            |x, _, is_defective| {
                let at_zero = x.constant(-f64::from(is_defective));
                x.if_positive(x.constant(1.0), (-x).if_positive(x.constant(0.0), at_zero))
            },
        ),
        define("skips zero inputs in the tenth call only", [A, B], |is_defective| {
            let node = make_product(is_defective, |c, g| zero_where(g, |i| c.inputs[0][i] == 0.3 + 9.0));
            Box::new(move |a, b| a.graph().concat((0..12).map(|offset| node.apply([a + offset, b]))))
        }),
    ]
}

/// 1 for the correct node, and `factor` for the defective one.
fn select_factor(is_defective: bool, factor: f64) -> f64 {
    if is_defective { factor } else { 1.0 }
}

fn list_scale_defects() -> Vec<Defect> {
    let long_input = map_indices(600, |i| (i as f64).sin() + 2.0);
    vec![
        define_elementwise(
            "has the wrong sign beside a huge output",
            [A, &[0.0, 0.0, 0.0, -1e30]],
            |a, b| a * a + b,
            |a, _, is_defective| [2.0 * a * select_factor(is_defective, -1.0), 1.0],
        ),
        define_elementwise(
            "is wrong in the small outputs of exp",
            [&[60.0, -1.0, 0.5, 0.0], B],
            |a, _| a.exp(),
            |a, _, is_defective| [a.exp() * select_factor(is_defective && a < 0.0, 1.1), 0.0],
        ),
        define_elementwise(
            "omits the gradient of a timestamp",
            [&A.iter().map(|a| a + 1.7e9).collect::<Vec<_>>(), B],
            |a, b| (a - 1.7e9).tanh() * b,
            |a, b, is_defective| {
                let y = (a - 1.7e9).tanh();
                [(1.0 - y * y) * b * select_factor(is_defective, 0.0), y]
            },
        ),
        define_elementwise(
            "ignores a dead zone of 1e-4",
            [&[5e-5, 0.5, -1.0, 2.0], B],
            |a, _| a - a.clamp(-1e-4, 1e-4),
            |a, _, is_defective| [f64::from(is_defective || a.abs() > 1e-4), 0.0],
        ),
        define_elementwise(
            "omits the epsilon of a square root",
            [&[1e-7, 0.5, 1.0, 2.0], B],
            |a, _| (a * a + 1e-14).sqrt(),
            |a, _, is_defective| [a / (a * a + 1e-14 * select_factor(is_defective, 0.0)).sqrt(), 0.0],
        ),
        define_pointwise(
            "is 1% wrong at an output scale of 1e-20",
            A,
            |x| x.sin() * 1e-20,
            |x, _, is_defective| x.cos() * (1e-20 * select_factor(is_defective, 1.01)),
        ),
        define_pointwise(
            "is 1% wrong at an output offset of 1e9",
            A,
            |x| x.sin() + 1e9,
            |x, _, is_defective| x.cos() * select_factor(is_defective, 1.01),
        ),
        define_pointwise(
            "is 1% wrong at a frequency of 1e6",
            A,
            |x| (x * 1e6).sin(),
            |x, _, is_defective| (x * 1e6).cos() * (1e6 * select_factor(is_defective, 1.01)),
        ),
        define("omits a small Jacobian entry beside a large one", [&[0.0], &[1.0]], |is_defective| {
            apply_node(make_node(
                |x| vec![1e4 * x[0][0] + x[1][0], 1e-4 * x[0][0] + x[1][0]],
                move |Context { upstream: g, .. }| {
                    vec![vec![1e4 * g[0] + 1e-4 * g[1] * select_factor(is_defective, 0.0)], vec![g[0] + g[1]]]
                },
            ))
        }),
        define("is 0.2% wrong in one small element of 600", [&long_input, &long_input], |is_defective| {
            let compute_scale = |i| if i == 123 { 0.02 } else { 1.0 };
            apply_node(make_node(
                move |x| map_indices(600, |i| compute_scale(i) * x[0][i] + x[1][i]),
                move |Context { upstream: g, .. }| {
                    let compute =
                        |i| compute_scale(i) * g[i] * select_factor(is_defective && i == 123, 1.002);
                    vec![map_indices(600, compute), g.clone()]
                },
            ))
        }),
        define("is wrong in a branch weighted by 1e-12", [A, B], |is_defective| {
            let node = make_product(is_defective, |c, g| zero_where(g, |i| c.inputs[0][i] > 6.0));
            Box::new(move |a, b| a + a.graph().padd((0..8).map(|offset| node.apply([a + offset, b]))) * 1e-12)
        }),
    ]
}

#[test]
fn each_defect_is_attributed_to_its_node_and_each_correct_version_passes() {
    let defects = [
        list_upstream_defects(),
        list_needs_gradient_defects(),
        list_special_value_defects(),
        list_scale_defects(),
    ];
    let (mut failures, mut rejected_count, mut pytorch_rejected_count) = (Vec::new(), 0, 0);
    for Defect { name, inputs: inputs @ [a, b], build } in defects.iter().flatten() {
        let [correct, defective] = [false, true].map(build);
        for seed in 0..5 {
            let check = |function: &Function| {
                Gradcheck { seed, second_order: false }.run([a, b], |_, [a, b]| function(a, b))
            };
            if let Err(error) = check(&correct) {
                failures.push(format!("{name}, seed {seed}: false alarm: {error}"));
            }
            let result = check(&defective);
            rejected_count += usize::from(seed == 0 && result.is_err());
            match result {
                Err(error) if error.op() == NODE_NAME && matches!(error.fault(), Fault::Mismatch(_)) => {}
                other => failures.push(format!("{name}, seed {seed}: not attributed: {other:?}")),
            }
        }
        pytorch_rejected_count += usize::from(!passes_pytorch_rule(&defective, inputs));
    }
    let defect_count = defects.iter().flatten().count();
    println!(
        "of {defect_count} defects, gradcheck rejects {rejected_count}, and PyTorch's rule {pytorch_rejected_count}"
    );
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
