//! A convolutional network that classifies texts (Kim, 2014).
//!
//!     cargo run --release --example text_cnn
//!     cargo run --release --example text_cnn -- --train reviews.csv
//!
//! A convolution is a linear layer on each word's window. Written so, it batches over texts of any length.

mod texts;

use anyhow::Result;
use clap::Parser;
use lockgrad::data::labelled::Example;
use lockgrad::nn::context_windows;
use lockgrad::prelude::*;
use metrics::Confusion;

const WORD_WIDTH: usize = 64;
/// How many words the filters of each layer see.
const WINDOWS: [usize; 3] = [3, 4, 5];
const FILTERS: usize = 96;
const DROPOUT: f64 = 0.5;
const BATCH: usize = 32;
const RATE: f64 = 0.003;

/// Trains a convolutional network to classify texts. A tenth of the training texts is held out, and chooses the epoch.
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    source: texts::Source,
    /// How many times to go through the training texts
    #[arg(long, default_value_t = 8)]
    epochs: usize,
    /// Decides the first weights, the order of the texts and the dropout masks
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// A text as numbers, and its label.
type Encoded = (Vec<usize>, String);

struct TextCnn {
    labels: Vocabulary,
    words: Embedding,
    filters: Vec<Linear>,
    output: Linear,
}

impl TextCnn {
    fn new(parameters: &mut Parameters, words: usize, labels: Vocabulary) -> lockgrad::Result<Self> {
        let filters = |size| Linear::new(parameters, &format!("filters.{size}"), size * WORD_WIDTH, FILTERS);
        Ok(TextCnn {
            filters: WINDOWS.into_iter().map(filters).collect::<lockgrad::Result<_>>()?,
            words: Embedding::with_init(parameters, "words", words, WORD_WIDTH, Init::Normal(0.1))?,
            output: Linear::new(parameters, "output", WINDOWS.len() * FILTERS, labels.len())?,
            labels,
        })
    }

    /// A score for each label, from each filter's strongest response anywhere in the text.
    fn scores<'g>(&self, g: &'g Graph, text: &[usize]) -> Var<'g> {
        let words = self.words.lookup(g, text).dropout(DROPOUT);
        let strongest = self.filters.iter().zip(WINDOWS).map(|(filters, size)| {
            Pooling::Max.apply(filters.apply(context_windows(words, (size - 1) / 2, size / 2)))
        });
        self.output.apply(g.concat(strongest).relu().dropout(DROPOUT))
    }

    fn loss<'g>(&self, g: &'g Graph, (text, label): &Encoded) -> Var<'g> {
        self.scores(g, text).cross_entropy(self.labels.get_or_unknown(label))
    }

    fn score<'a>(
        &'a self,
        trainer: &mut Trainer,
        examples: &'a [Encoded],
    ) -> lockgrad::Result<Confusion<&'a str>> {
        let scores = trainer.predict(examples, |g, (text, _)| self.scores(g, text))?;
        let guesses = scores.iter().filter_map(|scores| self.labels.entry(metrics::argmax(scores)));
        Ok(examples.iter().map(|(_, label)| label.as_str()).zip(guesses).collect())
    }
}

/// The runs of letters and digits, in lower case.
fn split(example: &Example) -> impl Iterator<Item = String> {
    example.text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(str::to_lowercase)
}

fn main() -> Result<()> {
    let options = Options::parse();
    let ([train, test], labels) = options.source.load()?;
    let (train, dev) = train.split_at(train.len() * 9 / 10);
    let words = Vocabulary::with_unknown(train.iter().flat_map(split), 2);
    let encode = |example: &Example| -> Encoded {
        (split(example).map(|word| words.get_or_unknown(&word)).collect(), example.label.clone())
    };
    let [train, dev, test] = [train, dev, &test].map(|part| part.iter().map(encode).collect::<Vec<_>>());

    let mut parameters = Parameters::new(options.seed);
    let model = TextCnn::new(&mut parameters, words.len(), labels)?;
    println!("training {} weights on {} texts", parameters.elements(), train.len());

    let fit = Fit::new(options.epochs, BATCH)
        .seed(options.seed)
        .validate(|trainer| Ok([("dev accuracy", model.score(trainer, &dev)?.accuracy())]))
        .stop_early(Best::Highest, options.epochs);
    let optimizer = Optimizer::new(Adam::new(RATE).used_rows_only())
        .with_schedule(Schedule::decay(fit.steps(train.len())));
    let mut trainer = Trainer::new(optimizer).with_seed(options.seed);
    fit.run(&mut trainer, &parameters, &train, |g, example| model.loss(g, example))?;

    let confusion = model.score(&mut trainer, &test)?;
    println!("{confusion}\ntest accuracy: {:.4}", confusion.accuracy());
    Ok(())
}
