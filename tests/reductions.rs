//! Reductions against plain loops, at lengths and in layouts that the reference cases do not reach.

#[path = "support/arrays.rs"]
mod arrays;

use approx::assert_relative_eq;
use arrays::{Rng, for_each_seed, random};
use lockgrad::ndarray::{ArrayD, ArrayView1, Axis};
use lockgrad::{Graph, Var};
use rand::RngExt;
use rand::seq::SliceRandom;

/// A function of a lane: its value and its slopes.
type Plain = fn(ArrayView1<f64>) -> (f64, Vec<f64>);

fn extreme(lane: ArrayView1<f64>, pick: fn(f64, f64) -> f64) -> (f64, Vec<f64>) {
    let best = lane.iter().copied().reduce(pick).unwrap();
    let ties = lane.iter().filter(|&&x| x == best).count() as f64;
    (best, lane.iter().map(|&x| f64::from(x == best) / ties).collect())
}

/// Checks the value, the gradient and the gradient as a node. The axes lie in memory in a random order.
fn assert_plain<'g>(rng: &mut Rng, g: &'g Graph, reduce: fn(Var<'g>, usize) -> Var<'g>, plain: Plain) {
    let (shape, axis, mut order) =
        ([4, 40, 20].map(|most| rng.random_range(1..most)), rng.random_range(0..3), vec![0, 1, 2]);
    order.shuffle(rng);
    // Few values, so that there are ties and zeros.
    let stored = (random(rng, &shape) * 8.0).round() / 4.0;
    let x = stored.view().permuted_axes(order.clone());
    let want = x.map_axis(Axis(axis), |lane| plain(lane).0);
    let (dy, mut dx) = (random(rng, want.shape()), ArrayD::zeros(x.shape()));
    for ((mut slopes, lane), dy) in dx.lanes_mut(Axis(axis)).into_iter().zip(x.lanes(Axis(axis))).zip(&dy) {
        slopes.iter_mut().zip(plain(lane).1).for_each(|(slot, slope)| *slot = slope * dy);
    }
    let leaf = g.variable(&stored);
    let y = reduce(leaf.permute(&order), axis);
    let as_node = y.pdot(g.constant(&dy)).gradient(leaf).value_as::<f64>().unwrap();
    g.backward_from(&[(y, dy.view())]).unwrap();
    assert_relative_eq!(&y.value_as().unwrap(), &want, max_relative = 1e-12);
    for gradient in [leaf.grad_as().unwrap(), as_node] {
        assert_relative_eq!(&gradient.permuted_axes(order.clone()), &dx, max_relative = 1e-12);
    }
}

#[test]
fn extremes_products_and_lengths_equal_plain_loops() {
    for_each_seed(60, |rng, g| {
        assert_plain(rng, g, |x, axis| x.max(axis), |lane| extreme(lane, f64::max));
        assert_plain(rng, g, |x, axis| x.min(axis), |lane| extreme(lane, f64::min));
        assert_plain(
            rng,
            g,
            |x, axis| x.prod(axis),
            |lane| {
                let others = |own| lane.indexed_iter().filter(|&(at, _)| at != own).map(|(_, x)| x).product();
                (lane.product(), (0..lane.len()).map(others).collect())
            },
        );
        assert_plain(
            rng,
            g,
            |x, axis| x.norm(axis),
            |lane| {
                let length = lane.dot(&lane).sqrt();
                (length, lane.iter().map(|x| if length == 0.0 { 0.0 } else { x / length }).collect())
            },
        );
    });
}

#[test]
fn nan_wins_in_its_own_column() {
    for_each_seed(12, |rng, g| {
        let (mut x, at) = (random(rng, &[5, 19]), [5, 19].map(|len| rng.random_range(0..len)));
        x[at] = f64::NAN;
        for y in [g.constant(&x).max(0), g.constant(&x).min(0)] {
            let is_nan = y.value().unwrap().mapv(f32::is_nan);
            assert_eq!(is_nan, ArrayD::from_shape_fn(vec![19], |column| column[0] == at[1]));
        }
    });
}

#[test]
fn topk_equals_a_stable_sort() {
    for_each_seed(100, |rng, g| {
        let (len, largest) = (rng.random_range(1..150), rng.random());
        let (k, mut x) = (rng.random_range(1..=len.min(40)), (random(rng, &[len]) * 9.0).round() + 0.0);
        for special in [f64::NAN, f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            x[rng.random_range(0..len)] = special;
        }
        let mut want: Vec<usize> = (0..len).collect();
        want.sort_by(|&a, &b| if largest { x[b].total_cmp(&x[a]) } else { x[a].total_cmp(&x[b]) });
        let got = g.constant(&x).topk(k, 0, largest).indices.value().unwrap();
        assert_eq!(Vec::from_iter(got.iter().map(|&index| index as usize)), want[..k]);
    });
}
