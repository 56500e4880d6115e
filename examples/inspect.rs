//! Looks inside a small recurrent classifier: its summary, a profile of one step, and pictures of its tape and plan.
//!
//!     cargo run --release --example inspect
//!     cargo run --release --example inspect -- DIR    # also writes tape.dot, plan.dot and trace.json there

use std::path::PathBuf;

use anyhow::{Context, Result};
use lockgrad::prelude::*;

const WIDTH: usize = 128;

struct Classifier {
    words: Embedding,
    recur: Linear,
}

impl Classifier {
    /// A plain recurrent network, whose last state is the scores.
    fn loss<'g>(&self, g: &'g Graph, sentence: &[usize]) -> Var<'g> {
        let first = self.words.lookup(g, sentence[0]);
        let step = |state: Var<'g>, &word: &usize| {
            state.linear(g.parameter(&self.recur.weight), self.words.lookup(g, word)).tanh()
        };
        sentence[1..].iter().fold(first, step).cross_entropy(0)
    }
}

fn main() -> Result<()> {
    let parameters = &mut Parameters::new(1);
    let model = Classifier {
        words: Embedding::new(parameters, "words", 1000, WIDTH)?,
        recur: Linear::without_bias(parameters, "recur", WIDTH, WIDTH)?,
    };
    println!("{parameters}\n");

    let batch: Vec<Vec<usize>> = (0..32).map(|index| (index..2 * index + 5).collect()).collect();
    let mut optimizer = Optimizer::new(Sgd::new(0.001));
    let benchmark = Benchmark::new(|g| g.padd(batch.iter().map(|sentence| model.loss(g, sentence))));
    let profile = benchmark.with_update(|gradients| optimizer.step(gradients)).profile()?;
    println!("{profile}");

    if let Some(folder) = std::env::args_os().nth(1).map(PathBuf::from) {
        let g = Graph::new();
        g.padd([&[1, 2, 3][..], &[4, 5]].map(|sentence| model.loss(&g, sentence))).backward()?;
        for (name, text) in [
            ("tape.dot", g.tape_to_dot()),
            ("plan.dot", g.plan_to_dot()),
            ("trace.json", profile.chrome_trace()),
        ] {
            std::fs::write(folder.join(name), text)
                .with_context(|| format!("cannot write {name} in {}", folder.display()))?;
        }
    }
    Ok(())
}
