//! Ten thousand tiny nodes, none of which can batch: the cost of the bookkeeping alone.

use lockgrad::prelude::*;

use crate::Options;
use crate::protocol::{Tensors, run};

pub fn race(options: &Options) -> anyhow::Result<()> {
    let mut tensors = Tensors::default();
    let parameters =
        [tensors.tensor(&[16])?, tensors.tensor(&[16])?, tensors.tensor(&[16])?, tensors.tensor(&[16])?];
    run(options, (&tensors, Sgd::new(0.01)), &[()], |g, ()| {
        let [a, b, c, mut h] = parameters.each_ref().map(|parameter| g.parameter(parameter));
        for _ in 0..2500 {
            h = (h * a + b).tanh() - c;
        }
        h.pdot(h)
    })
}
