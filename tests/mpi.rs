//! Data-parallel training under `mpirun`, on this machine. Each test starts this program again as the ranks of a job.

use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Result, ensure};
use approx::assert_relative_eq;
use lockgrad::nn::{Mpi, Peers};
use lockgrad::prelude::*;

const WORDS: usize = 50_000;
const BATCH: usize = 6;

/// Trains, with a mishap in the last rank at step 8 if one is named, and has rank 0 print the result.
fn rank(folder: &Path, mishap: &str) -> Result<()> {
    let mut peers = Mpi::join()?;
    let (rank, is_last) = (peers.rank(), peers.rank() + 1 == peers.count());
    if mishap == "length" {
        peers.sum_f32(&mut vec![0.0; 1 + rank])?;
    }
    if mishap == "threads" {
        println!("{}", Trainer::new(Sgd::new(0.1)).with_peers(peers, &Parameters::new(1)).thread_count());
        return Ok(());
    }
    let mut parameters = Parameters::new(if mishap == "seed" { rank as u64 } else { 1 });
    let words = Embedding::new(&mut parameters, "words", WORDS, 8)?;
    let (reader, output) =
        (BiLstm::new(&mut parameters, "reader", 8, 8)?, Linear::new(&mut parameters, "output", 16, 2)?);
    // One example uses this, so most ranks have no gradient for it. The last batch has fewer examples than there are
    // ranks.
    let rare = Linear::new(&mut parameters, "rare", 2, 2)?;
    let examples: Vec<Vec<usize>> = (0..5 * BATCH + 1)
        .map(|index| (0..1 + index % 7).map(|at| (index * at) % 23 * 1000).collect())
        .collect();

    let optimizer = Optimizer::new(Adam::new(0.02).used_rows_only()).with_clipping(0.5);
    let (mut trainer, mut losses) =
        (Trainer::new(optimizer).with_threads(2).with_peers(peers, &parameters), Vec::new());
    // Only rank 0 has a folder, as on machines that share no disk.
    let path = folder.join(if rank == 0 { "run.safetensors" } else { "nowhere/run.safetensors" });
    let fit = Fit::new(3, BATCH).quiet().checkpoint(path, Checkpoint::default()).save_every(1);
    // Each rank has scores of its own, and all must follow those of rank 0.
    let fit = fit
        .validate(|trainer| Ok([("score", trainer.steps() as f64 * (1.0 - rank as f64))]))
        .stop_early(Best::Highest, 1);
    fit.run_steps(&mut trainer, &parameters, &examples, |trainer, batch| {
        let mishap = if is_last && trainer.steps() == 8 { mishap } else { "" };
        ensure!(mishap != "return", "this rank gives up");
        losses.push(trainer.step(batch, |g, sentence| {
            match mishap {
                "abort" => std::process::abort(),
                "panic" => panic!("this rank panics"),
                _ => {}
            }
            let vectors: Vec<Var> = sentence.iter().map(|&word| words.lookup(g, word).dropout(0.2)).collect();
            let scores = output.apply(reader.last(g, &vectors));
            let scores = if **sentence == examples[3] { rare.apply(scores) } else { scores };
            scores.cross_entropy(if mishap == "label" { 2 } else { sentence.len() % 2 })
        })?);
        Ok(losses[losses.len() - 1])
    })?;
    if trainer.is_leader() {
        println!("{}", serde_json::json!((losses, trainer.bytes_sent())));
    }
    Ok(())
}

fn job(ranks: usize, folder: &Path, mishap: &str) -> Result<Output> {
    let mut mpirun = Command::new("mpirun");
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "--timeout", "60"]);
    mpirun.args(["--bind-to", "none", "-n", &ranks.to_string()]);
    Ok(mpirun.arg(std::env::current_exe()?).arg("--rank").arg(folder).arg(mishap).output()?)
}

/// The loss of each step, and the bytes that rank 0 sent.
fn finish(ranks: usize, folder: &Path) -> Result<(Vec<f64>, usize)> {
    let output = job(ranks, folder, "none")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn main() -> Result<()> {
    if let [_, flag, folder, mishap] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == "--rank"
    {
        return rank(folder.as_ref(), mishap);
    }
    let core_count = std::thread::available_parallelism()?.get();
    for rank_count in [1, 2, 4] {
        let stdout = job(rank_count, Path::new("."), "threads")?.stdout;
        let expected = format!("{}\n", (core_count / rank_count).max(1)).repeat(rank_count);
        assert_eq!(String::from_utf8(stdout)?, expected);
    }
    println!("the ranks of a machine divide its {core_count} cores");

    let fresh = |ranks| finish(ranks, tempfile::tempdir()?.path());
    let (alone, two, four) = (fresh(1)?.0, fresh(2)?, fresh(4)?);
    assert_eq!(alone.len(), 18);
    for (ranks, (losses, bytes)) in [(2, &two), (4, &four)] {
        assert_relative_eq!(losses[..], alone[..], epsilon = 1e-4);
        assert!(bytes / losses.len() < WORDS * 8 * 4 / 100, "the table went as a whole: {bytes} bytes");
        let worst = losses.iter().zip(&alone).fold(0.0, |worst, (a, b)| (a - b).abs().max(worst));
        println!("{ranks} ranks give the losses of one, to {worst:.1e}");
    }

    let mishaps = [
        ("abort", "signal 6"),
        ("panic", "rank 1 has left"),
        ("return", "rank 1 has left"),
        ("label", "rank 1 failed: cross_entropy"),
    ];
    for (mishap, complaint) in mishaps {
        let folder = tempfile::tempdir()?;
        let Output { status, stderr, .. } = job(2, folder.path(), mishap)?;
        let stderr = String::from_utf8_lossy(&stderr);
        assert!(!status.success() && stderr.contains(complaint), "{mishap}: {stderr}");
        // Rank 0 may have been stopped while it saved step 8.
        let mut resumed = finish(2, folder.path())?.0;
        assert_eq!(resumed.remove(0), two.0[0], "a resume starts with a dry run of the first step");
        assert!((10..=11).contains(&resumed.len()) && two.0.ends_with(&resumed), "{mishap}: {resumed:?}");
        println!("{mishap}: the job ends with an error, and resumes with the same bits");
    }
    for (mishap, complaint) in [("seed", "rank 1 has other weights"), ("length", "[1, 2] elements to sum")] {
        let Output { status, stderr, .. } = job(2, tempfile::tempdir()?.path(), mishap)?;
        assert!(!status.success() && String::from_utf8_lossy(&stderr).contains(complaint), "{mishap}");
    }
    Ok(())
}
