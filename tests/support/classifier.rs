//! A small model with dropout, whose examples differ in length and in the weights that they use.
//!
//! tests/checkpoints/version-1.safetensors holds a run of it, so it must stay as it is.

use lockgrad::Result;
use lockgrad::ndarray::ArrayD;
use lockgrad::prelude::*;

pub type Example = (Vec<usize>, usize);

pub fn examples() -> Vec<Example> {
    (0..11).map(|n| ((0..n % 5).map(|at| (n * n + 3 * at) % 7).collect(), n % 3)).collect()
}

pub struct Classifier {
    pub parameters: Parameters,
    words: Embedding,
    reader: Gru,
    output: Linear,
}

impl Classifier {
    pub fn new(seed: u64) -> Result<Self> {
        let mut parameters = Parameters::new(seed);
        let words = Embedding::new(&mut parameters, "words", 7, 3)?;
        let reader = Gru::new(&mut parameters, "reader", 3, 4)?;
        let output = Linear::new(&mut parameters, "output", 4, 3)?;
        Ok(Classifier { parameters, words, reader, output })
    }

    pub fn loss<'g>(&self, g: &'g Graph, (words, label): &Example) -> Var<'g> {
        let summary = self.reader.last(g, words.iter().map(|&word| self.words.lookup(g, word).dropout(0.2)));
        self.output.apply(summary.dropout(0.2)).cross_entropy(*label)
    }

    pub fn values(&self) -> Vec<ArrayD<f32>> {
        self.parameters.iter().map(Parameter::value).collect()
    }
}
