//! What the Rust peers share: the protocol, data and initial weights of benches/race/README.md, and the index
//! arithmetic of batching by hand, which does not depend on the framework.

use std::collections::HashMap;
use std::hash::Hash;
use std::io::Read;
use std::path::PathBuf;
use std::time::Instant;

#[cfg(feature = "mimalloc")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

pub const SGD_RATE: f64 = 0.01;
pub const ADAM_RATE: f64 = 0.001;
/// Positions in one example of the text workloads.
pub const CONTEXT: usize = 64;
/// GELU's tanh form is `x * sigmoid(x * (GELU[0] + GELU[1] * x * x))`.
pub const GELU: [f64; 2] = [1.595_769_121_605_731, 0.071_354_816_272_600];

pub struct Args {
    pub workload: String,
    batch: usize,
    threads: usize,
    seconds: f64,
    data: PathBuf,
}

fn parse_args() -> Option<Args> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let option = |name| words.windows(2).find(|pair| pair[0] == name).map(|pair| &pair[1]);
    Some(Args {
        workload: words.first()?.clone(),
        batch: option("--batch")?.parse().ok().filter(|&n| n > 0)?,
        threads: option("--threads")?.parse().ok().filter(|&n| n > 0)?,
        seconds: option("--seconds")?.parse().ok()?,
        data: option("--data")?.into(),
    })
}

/// Parses the command line, sets up the threads and calls `run`.
pub fn launch<T: Send>(run: fn(&Args) -> T) -> T {
    let Some(args) = parse_args() else {
        eprintln!("usage: WORKLOAD --batch B --threads T --seconds S --data DIR");
        std::process::exit(2);
    };
    for name in ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"] {
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var(name, args.threads.to_string()) };
    }
    // Training runs on one of rayon's own threads, so a parallel kernel starts without a hand-off.
    // The stack is large because graphs are walked and dropped recursively.
    rayon::ThreadPoolBuilder::new().stack_size(256 << 20).build_global().expect("thread pool");
    rayon::scope(|_| run(&args))
}

pub fn unsupported(args: &Args) -> ! {
    eprintln!("unsupported workload: {}", args.workload);
    std::process::exit(3)
}

/// Times `train`, which takes one step on the given examples, out of `count`, and returns its loss.
pub fn race<E>(args: &Args, count: usize, mut train: impl FnMut(&[usize]) -> Result<f32, E>) -> Result<(), E> {
    let mut step = |s: usize| {
        let draw = |j| (mix((s * args.batch + j) as u64) % count as u64) as usize;
        train(&(0..args.batch).map(draw).collect::<Vec<_>>())
    };
    let losses = (0..10).map(&mut step).collect::<Result<Vec<_>, E>>()?;
    let (start, mut steps) = (Instant::now(), 0);
    while steps == 0 || start.elapsed().as_secs_f64() < args.seconds {
        step(10 + steps)?;
        steps += 1;
    }
    let speed = (steps * args.batch) as f64 / start.elapsed().as_secs_f64();
    println!(r#"{{"examples_per_s": {speed}, "loss_first": {}, "loss_tenth": {}}}"#, losses[0], losses[9]);
    Ok(())
}

fn mix(x: u64) -> u64 {
    let z = x.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// Hands out the numbered tensors.
#[derive(Default)]
pub struct Weights(u64);

impl Weights {
    pub fn values(&mut self, shape: &[usize]) -> Vec<f32> {
        self.0 += 1;
        let len: usize = shape.iter().product();
        let fan = if shape.len() == 1 { len } else { len / shape[0] };
        let uniform = |i| (mix(self.0 << 32 | i as u64) >> 40) as f64 / (1 << 24) as f64;
        (0..len).map(|i| ((2.0 * uniform(i) - 1.0) / (fan as f64).sqrt()) as f32).collect()
    }

    /// A weight `[outputs, inputs]` laid out as `[inputs, outputs]`, so that no step has to transpose it.
    pub fn transposed(&mut self, outputs: usize, inputs: usize) -> Vec<f32> {
        let values = self.values(&[outputs, inputs]);
        (0..values.len()).map(|n| values[n % outputs * inputs + n / outputs]).collect()
    }

    /// The transposed `Wx` and `Wh` and the bias of two LSTMs, each stacked along a new first axis.
    pub fn bilstm(&mut self, hidden: usize, inputs: usize) -> [(Vec<f32>, [usize; 3]); 3] {
        let [mut wx, mut wh, mut bias] = [inputs, hidden, 1].map(|rows| (vec![], [2, rows, 4 * hidden]));
        for _ in 0..2 {
            wx.0.extend(self.transposed(4 * hidden, inputs));
            wh.0.extend(self.transposed(4 * hidden, hidden));
            bias.0.extend(self.values(&[4 * hidden]));
        }
        [wx, wh, bias]
    }
}

/// A word embedding kept outside the framework. Neither has sparse gradients, so the rows of a batch enter
/// the graph as a leaf of their own and only those rows are updated.
pub struct WordTable(Vec<f32>);

impl WordTable {
    pub const WIDTH: usize = 128;

    pub fn new(weights: &mut Weights, words: usize) -> Self {
        Self(weights.values(&[words, Self::WIDTH]))
    }

    pub fn rows(&self, words: &[u32]) -> Vec<f32> {
        let rows: Vec<_> = words.iter().map(|&w| &self.0[w as usize * Self::WIDTH..][..Self::WIDTH]).collect();
        rows.concat()
    }

    pub fn descend(&mut self, words: &[u32], gradient: &[f32]) {
        for (&word, gradient) in words.iter().zip(gradient.chunks(Self::WIDTH)) {
            for (value, g) in self.0[word as usize * Self::WIDTH..].iter_mut().zip(gradient) {
                *value -= SGD_RATE as f32 * g;
            }
        }
    }
}

fn read(args: &Args, name: &str) -> Vec<u8> {
    let path = args.data.join(name);
    std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn read_utf8(args: &Args, name: &str) -> String {
    String::from_utf8(read(args, name)).expect("UTF-8 text")
}

fn intern<K: Hash + Eq>(vocabulary: &mut HashMap<K, u32>, key: K) -> u32 {
    let next = vocabulary.len() as u32;
    *vocabulary.entry(key).or_insert(next)
}

/// A leaf has height 0 and a word; any other node has children, which come earlier in its tree.
#[derive(Default)]
pub struct Node {
    height: usize,
    label: u32,
    word: u32,
    children: [usize; 2],
}

/// The trees and the number of distinct words.
pub fn read_trees(args: &Args) -> (Vec<Vec<Node>>, usize) {
    fn parse<'a>(rest: &mut &'a str, nodes: &mut Vec<Node>, words: &mut HashMap<&'a str, u32>) -> usize {
        let (label, body) = rest.trim_start_matches([' ', '(']).split_once(' ').expect("a label");
        let mut node = Node { label: label.parse().expect("a numeric label"), ..Node::default() };
        *rest = body;
        if body.starts_with('(') {
            node.children = [parse(rest, nodes, words), parse(rest, nodes, words)];
            node.height = 1 + nodes[node.children[0]].height.max(nodes[node.children[1]].height);
        }
        let (word, after) = rest.split_once(')').expect("a closing bracket");
        if node.height == 0 {
            node.word = intern(words, word);
        }
        *rest = after;
        nodes.push(node);
        nodes.len() - 1
    }
    let text = read_utf8(args, "sst/train.txt");
    let (mut trees, mut words) = (vec![], HashMap::new());
    for mut line in text.lines() {
        let mut nodes = vec![];
        parse(&mut line, &mut nodes, &mut words);
        trees.push(nodes);
    }
    (trees, words.len())
}

/// A batch of trees, scheduled by height. States wait in a pool, which starts as the leaves.
pub struct Forest {
    pub words: Vec<u32>,
    pub levels: Vec<Level>,
    /// The labels of the leaves, then those of each level.
    pub labels: Vec<u32>,
}

/// Rows of the pool. The next pool is the `waiting` rows followed by this level's nodes.
pub struct Level {
    /// The left and the right child of each node in turn.
    pub children: Vec<u32>,
    pub waiting: Vec<u32>,
}

impl Forest {
    pub fn new(trees: &[Vec<Node>], batch: &[usize]) -> Self {
        // Each node with its number in the batch and the number of its tree's first node.
        let (mut by_height, mut total) = (Vec::<Vec<(&Node, usize, usize)>>::new(), 0);
        for tree in batch.iter().map(|&n| &trees[n]) {
            for (i, node) in tree.iter().enumerate() {
                by_height.resize(by_height.len().max(node.height + 1), vec![]);
                by_height[node.height].push((node, total + i, total));
            }
            total += tree.len();
        }
        let (mut pool, mut row, mut levels) = (vec![], vec![None; total], vec![]);
        for pair in by_height.windows(2) {
            pool.extend(pair[0].iter().map(|&(_, number, _)| number));
            pool.iter().zip(0..).for_each(|(&number, r)| row[number] = Some(r));
            let children = pair[1].iter().flat_map(|&(node, _, first)| node.children.map(|c| first + c));
            let children = children.filter_map(|number| row[number].take()).collect();
            pool.retain(|&number| row[number].is_some());
            levels.push(Level { children, waiting: pool.iter().filter_map(|&number| row[number]).collect() });
        }
        let words = by_height[0].iter().map(|(node, ..)| node.word).collect();
        Self { words, levels, labels: by_height.iter().flatten().map(|(node, ..)| node.label).collect() }
    }
}

pub struct Token {
    word: u32,
    form: String,
    tag: u32,
}

/// The sentences and the number of distinct words.
pub fn read_sentences(args: &Args) -> (Vec<Vec<Token>>, usize) {
    let text = read_utf8(args, "ud/en_ewt-ud-dev.conllu");
    let (mut sentences, mut words, mut tags) = (vec![], HashMap::new(), HashMap::new());
    for block in text.split("\n\n") {
        let rows = block.lines().map(|line| line.split('\t').collect::<Vec<_>>());
        let tokens: Vec<_> = rows
            .filter(|row| row[0].parse::<u32>().is_ok())
            .map(|row| Token { word: intern(&mut words, row[1]), form: row[1].into(), tag: intern(&mut tags, row[3]) })
            .collect();
        if !tokens.is_empty() {
            sentences.push(tokens);
        }
    }
    (sentences, words.len())
}

/// Sequences of unequal length arranged for a BiLSTM: time-major and longest first, the forward direction
/// and then the backward one. The batch shrinks as sequences end, so no work goes into padding or masks.
pub struct Packed {
    /// How many sequences are still running at each time.
    pub sizes: Vec<usize>,
    /// The input row that each packed row reads.
    pub inputs: Vec<u32>,
    /// The packed rows wanted as output, forward and backward in turn.
    pub outputs: Vec<u32>,
}

impl Packed {
    /// For sequences laid end to end; the outputs are the states at every item.
    fn every_state(lengths: &[usize]) -> Self {
        let (mut spans, mut total) = (vec![], 0);
        for &length in lengths {
            spans.push(total..total + length);
            total += length;
        }
        spans.sort_by_key(|span| std::cmp::Reverse(span.len()));
        let sizes: Vec<_> = (0..spans[0].len()).map(|t| spans.partition_point(|span| span.len() > t)).collect();
        let steps = sizes.iter().enumerate().flat_map(|(t, &size)| spans[..size].iter().map(move |span| (t, span)));
        let (mut inputs, mut outputs) = (vec![0; 2 * total], vec![0; 2 * total]);
        for (row, (t, span)) in steps.enumerate() {
            for (direction, item) in [span.start + t, span.end - 1 - t].into_iter().enumerate() {
                inputs[direction * total + row] = item as u32;
                outputs[2 * item + direction] = (direction * total + row) as u32;
            }
        }
        Self { sizes, inputs, outputs }
    }

    /// The inputs are byte values; the outputs are the last states of each word.
    fn spellings(words: &[&[u8]]) -> Self {
        let (bytes, lengths) = (words.concat(), words.iter().map(|word| word.len()).collect::<Vec<_>>());
        let all = Self::every_state(&lengths);
        let (mut outputs, mut start) = (vec![], 0);
        for length in lengths {
            outputs.extend([all.outputs[2 * (start + length - 1)], all.outputs[2 * start + 1]]);
            start += length;
        }
        Self { inputs: all.inputs.iter().map(|&i| bytes[i as usize].into()).collect(), outputs, sizes: all.sizes }
    }
}

/// A batch of sentences, their words laid end to end.
pub struct Sentences {
    pub words: Vec<u32>,
    pub tags: Vec<u32>,
    pub spelling: Packed,
    pub context: Packed,
}

impl Sentences {
    pub fn new(sentences: &[Vec<Token>], batch: &[usize]) -> Self {
        let tokens = || batch.iter().flat_map(|&n| &sentences[n]);
        Self {
            words: tokens().map(|token| token.word).collect(),
            tags: tokens().map(|token| token.tag).collect(),
            spelling: Packed::spellings(&tokens().map(|token| token.form.as_bytes()).collect::<Vec<_>>()),
            context: Packed::every_state(&batch.iter().map(|&n| sentences[n].len()).collect::<Vec<_>>()),
        }
    }
}

pub struct Images {
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

impl Images {
    pub fn read(args: &Args) -> Self {
        let payload = |name, header| {
            let mut bytes = vec![];
            flate2::read::GzDecoder::new(&read(args, name)[..]).read_to_end(&mut bytes).expect("gzip data");
            bytes.split_off(header)
        };
        Self {
            pixels: payload("fashion-mnist/train-images-idx3-ubyte.gz", 16),
            labels: payload("fashion-mnist/train-labels-idx1-ubyte.gz", 8),
        }
    }

    pub fn count(&self) -> usize {
        self.labels.len()
    }

    /// Pixels `[batch, 784]` and labels.
    pub fn batch(&self, batch: &[usize]) -> (Vec<f32>, Vec<u32>) {
        let mut pixels = Vec::with_capacity(batch.len() * 784);
        for &n in batch {
            pixels.extend(self.pixels[n * 784..][..784].iter().map(|&p| f32::from(p) / 255.0));
        }
        (pixels, batch.iter().map(|&n| self.labels[n].into()).collect())
    }
}

/// A convolution on square images of `side` pixels, followed by 2×2 max-pooling.
pub struct ConvShape {
    pub outputs: usize,
    pub inputs: usize,
    pub kernel: usize,
    pub padding: usize,
    pub side: usize,
}

impl ConvShape {
    /// For an input `[channel * y * x, batch]`, the rows that make up its patches, in the order
    /// `[channel, kernel y, kernel x, corner of the pooling window, pooled y, pooled x]`; `None` is padding.
    pub fn patches(&self) -> Vec<Option<u32>> {
        let Self { inputs, kernel, padding, side, .. } = *self;
        let pooled = (side + 2 * padding + 1 - kernel) / 2;
        let grid = |n: usize| (0..n * n).map(move |i| (i / n, i % n));
        let inside = |at: usize| at.checked_sub(padding).filter(|&at| at < side);
        let mut rows = vec![];
        for channel in 0..inputs {
            for (dy, dx) in grid(kernel).flat_map(|(ky, kx)| grid(2).map(move |(y, x)| (ky + y, kx + x))) {
                let row = |(y, x)| Some(((channel * side + inside(2 * y + dy)?) * side + inside(2 * x + dx)?) as u32);
                rows.extend(grid(pooled).map(row));
            }
        }
        rows
    }
}

/// The convolutions of an image workload and the widths of the layers after them.
pub fn vision_shapes(args: &Args) -> (Vec<ConvShape>, &'static [usize]) {
    let conv = |outputs, inputs, kernel, padding, side| ConvShape { outputs, inputs, kernel, padding, side };
    match args.workload.as_str() {
        "lenet" => (vec![conv(6, 1, 5, 2, 28), conv(16, 6, 5, 0, 14)], &[400, 120, 84, 10]),
        "convnet" => (vec![conv(32, 1, 3, 1, 28), conv(64, 32, 3, 1, 14)], &[3136, 128, 10]),
        _ => (vec![], &[784, 256, 128, 10]),
    }
}

pub struct Text {
    ids: Vec<u32>,
    pub symbols: usize,
}

impl Text {
    pub fn read(args: &Args) -> Self {
        let mut symbols = HashMap::new();
        let ids = read(args, "shakespeare/input.txt").into_iter().map(|byte| intern(&mut symbols, byte)).collect();
        Self { ids, symbols: symbols.len() }
    }

    pub fn count(&self) -> usize {
        (self.ids.len() - 1) / CONTEXT
    }

    /// Inputs and targets, each `[batch, time]`.
    pub fn by_example(&self, batch: &[usize]) -> [Vec<u32>; 2] {
        [0, 1].map(|shift| batch.iter().flat_map(|n| &self.ids[n * CONTEXT + shift..][..CONTEXT]).copied().collect())
    }

    /// Inputs and targets, each `[time, batch]`.
    pub fn by_time(&self, batch: &[usize]) -> [Vec<u32>; 2] {
        let column = |t| batch.iter().map(move |n| self.ids[n * CONTEXT + t]);
        [0, 1].map(|shift| (shift..shift + CONTEXT).flat_map(column).collect())
    }
}

/// `[time, time]`, to be added to attention scores.
pub fn causal_mask() -> Vec<f32> {
    (0..CONTEXT * CONTEXT).map(|n| if n % CONTEXT > n / CONTEXT { f32::NEG_INFINITY } else { 0.0 }).collect()
}
