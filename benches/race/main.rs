//! Workloads that are defined to the last weight, so that engines can be compared on them.
//!
//! `cargo bench --bench race -- WORKLOAD --batch B --threads T --seconds S --data DIR` takes ten steps untimed,
//! runs for `S` seconds, and prints one line of JSON. README.md in this folder has the definitions.

mod node_chain;
mod protocol;
mod sentences;
mod tagger;
mod text;
mod tree_lstm;
mod vision;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use lockgrad::Isa;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Workload {
    TreeLstm,
    Tagger,
    NodeChain,
    Mlp,
    Lenet,
    Convnet,
    CharLstm,
    Transformer,
    Seq2seq,
    GraphNet,
    Separable,
    InferTagger,
    InferLenet,
    InferMinilm,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Variant {
    /// With blocks and the library's cells.
    Blocks,
    /// With the cells spelt out in single nodes.
    Plain,
}

#[derive(Parser)]
struct Options {
    /// Without one, as under a bare `cargo bench`, node-chain runs: it needs no data.
    #[arg(default_value = "node-chain")]
    workload: Workload,
    #[arg(long, default_value_t = 1)]
    batch: usize,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// The folder that holds sst/, ud/, shakespeare/ and fashion-mnist/.
    #[arg(long, default_value = "data")]
    data: PathBuf,
    #[arg(long, default_value = "blocks")]
    variant: Variant,
    /// Such as avx2. The default is the widest that the CPU has.
    #[arg(long, value_parser = isa)]
    isa: Option<Isa>,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

fn isa(name: &str) -> Result<Isa, String> {
    let (all, spelt) = (Isa::available(), |isa: &Isa| isa.to_string().to_lowercase().replace('-', ""));
    let found = all.iter().find(|isa| spelt(isa) == name).copied();
    found.ok_or_else(|| format!("this CPU has {}", Vec::from_iter(all.iter().map(spelt)).join(", ")))
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    match options.workload {
        Workload::TreeLstm => tree_lstm::race(&options),
        Workload::Tagger | Workload::InferTagger => tagger::race(&options),
        Workload::NodeChain => node_chain::race(&options),
        Workload::CharLstm => text::lstm(&options),
        Workload::Transformer => text::transformer(&options),
        Workload::Seq2seq => sentences::seq2seq(&options),
        Workload::GraphNet => sentences::graph_net(&options),
        Workload::InferMinilm => sentences::minilm(&options),
        Workload::Separable => vision::separable(&options),
        Workload::Mlp => vision::race(&options, &[], &[784, 256, 128, 10]),
        Workload::Lenet | Workload::InferLenet => {
            vision::race(&options, &[[6, 1, 5, 2], [16, 6, 5, 0]], &[400, 120, 84, 10])
        }
        Workload::Convnet => vision::race(&options, &[[32, 1, 3, 1], [64, 32, 3, 1]], &[3136, 128, 10]),
    }
}
