//! What a check reports when it cannot verify a gradient, and the text of its errors.

use lockgrad::{Check, Checked, Fault, Mismatch, Pointwise, Result, gradcheck};

use crate::closure_node::{make_node, map_indices};

fn get_mismatch(result: Result<Checked>) -> Mismatch {
    match result.unwrap_err().fault() {
        Fault::Mismatch(mismatch) => (**mismatch).clone(),
        other => panic!("expected a mismatch, got {other}"),
    }
}

#[test]
fn a_check_that_verifies_no_direction_fails() {
    let absorbed = gradcheck([&[0.3, -0.8]], |_, [x]| x * x + 1e30);
    let cancelling_kinks = gradcheck([&[0.0, 0.0]], |_, [x]| x.relu() - (-x).relu());
    let discontinuous = gradcheck([&[0.0]], |g, [x]| x.greater(g.scalar(0.0)) + x);
    for result in [absorbed, cancelling_kinks, discontinuous] {
        assert_eq!(get_mismatch(result).check, Check::Resolution);
    }
}

#[test]
fn a_kink_is_verified_by_its_one_sided_derivatives() -> Result<()> {
    let checked = gradcheck([&[0.0, 0.0, 1.0]], |_, [x]| x.relu())?;
    assert_eq!((checked.directions, checked.kinks), (3, 2));
    Ok(())
}

#[test]
fn one_direction_that_does_not_converge_fails_the_check() {
    let add_noise = |x: f64| x + (x.to_bits().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as f64 * 1e-8;
    let node = make_node(
        move |x| map_indices(4, |i| if i == 2 { add_noise(x[0][i]) } else { x[0][i] }),
        |context| vec![context.upstream.clone()],
    );
    let mismatch = get_mismatch(gradcheck([&[0.3, -0.8, 1.1, 0.6]], |_, [x]| node.apply([x])));
    assert_eq!((mismatch.check, &mismatch.element[..]), (Check::Smoothness, &[2][..]));
}

#[test]
fn the_message_has_the_ratio() {
    let cube = Pointwise::new("cube", |[x]| x * x * x, |[x], _| [-1.5 * x * x]);
    let message = gradcheck([&[0.5]], |_, [x]| cube.apply([x])).unwrap_err().to_string();
    assert!(message.contains("(ratio -0.500"), "{message}");
}

#[test]
fn a_node_that_asserts_its_domain_passes() -> Result<()> {
    let compute_log = |x: f64| {
        assert!(x > 0.0, "x must be positive, got {x}");
        x.ln()
    };
    let log = make_node(
        move |x| x[0].iter().copied().map(compute_log).collect(),
        |context| vec![map_indices(2, |i| context.upstream[i] / context.inputs[0][i])],
    );
    gradcheck([&[2.0, 0.01]], |_, [x]| log.apply([x])).map(drop)
}

#[test]
fn scales_and_offsets_neither_hide_an_error_of_one_percent_nor_cause_one() {
    let input_transforms =
        [(1e-9, 0.0), (1e9, 0.0), (1e15, 0.0), (1.0, 3e5), (1.0, 1.7e9)].map(|input| (input, (1.0, 0.0)));
    let output_transforms = [(1e-20, 0.0), (1e20, 0.0), (1.0, 1e9)].map(|output| ((1.0, 0.0), output));
    for transform @ ((scale, offset), (output_scale, output_offset)) in
        input_transforms.into_iter().chain(output_transforms)
    {
        for (seed, factor) in (0..20).zip([1.0, 1.01].into_iter().cycle()) {
            let function = Pointwise::new(
                "sine",
                |[x]| ((x - offset) / scale).sin() * output_scale + output_offset,
                |[x], _| [((x - offset) / scale).cos() * (factor * output_scale / scale)],
            );
            let input = [0.3, -0.8, 1.1].map(|x| x * scale + offset);
            let result =
                lockgrad::Gradcheck { seed, second_order: false }.run([&input], |_, [x]| function.apply([x]));
            assert_eq!(result.is_ok(), factor == 1.0, "{transform:?}, seed {seed}: {result:?}");
        }
    }
}
