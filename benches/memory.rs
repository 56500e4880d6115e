//! The peak memory of training steps on batch-norm networks. Each runs in a process of its own. Linux only.
//!
//!     cargo bench --bench memory

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use lockgrad::ndarray::Array4;
use lockgrad::prelude::*;

/// The name, the number of images, their side, and the width of each residual block or layer.
const NETWORKS: [(&str, usize, usize, &[usize]); 4] = [
    ("resnet-18", 16, 224, &[64, 64, 128, 128, 256, 256, 512, 512]),
    ("resnet-20", 128, 32, &[16, 16, 16, 32, 32, 32, 64, 64, 64]),
    ("resnet-20", 1280, 32, &[16, 16, 16, 32, 32, 32, 64, 64, 64]),
    ("plain", 64, 64, &[32, 32, 64, 64, 128, 128]),
];

/// A convolution without a bias, and its batch norm.
struct NormedConv(Conv2d, BatchNorm);

impl NormedConv {
    fn new(
        parameters: &mut Parameters,
        [inputs, outputs]: [usize; 2],
        size: usize,
        stride: usize,
    ) -> Result<Self> {
        let name = parameters.iter().count().to_string();
        let weight =
            parameters.add(&format!("{name}.conv"), &[outputs, inputs, size, size], Init::KaimingNormal)?;
        let conv = Window::new(size).stride(stride).padding(size / 2).into();
        Ok(NormedConv(
            Conv2d { weight, bias: None, conv },
            BatchNorm::for_images(parameters, &name, outputs)?,
        ))
    }

    fn apply<'g>(&self, x: Var<'g>) -> Var<'g> {
        self.1.apply(self.0.apply(x))
    }
}

fn train_network((name, image_count, side, widths): (&str, usize, usize, &[usize])) -> Result<()> {
    let (parameters, is_large, is_residual) = (&mut Parameters::new(1), side > 64, name != "plain");
    let stem =
        NormedConv::new(parameters, [3, widths[0]], if is_large { 7 } else { 3 }, 1 + usize::from(is_large))?;
    let mut blocks = Vec::new();
    for (&inputs, &outputs) in widths[..1].iter().chain(widths).zip(widths) {
        let stride = if inputs == outputs { 1 } else { 2 };
        let first = NormedConv::new(parameters, [inputs, outputs], 3, stride)?;
        let second = is_residual.then(|| NormedConv::new(parameters, [outputs; 2], 3, 1)).transpose()?;
        let shortcut =
            (is_residual && stride > 1).then(|| NormedConv::new(parameters, [inputs, outputs], 1, 2));
        blocks.push((first, second, shortcut.transpose()?));
    }
    let head = Linear::new(parameters, "head", widths[widths.len() - 1], if is_large { 1000 } else { 10 })?;
    let images =
        Array4::from_shape_fn((image_count, 3, side, side), |(n, c, y, x)| ((n + c * y + x * x) % 17) as f32);
    let labels = Vec::from_iter((0..image_count).map(|index| index % 10));
    let (mut trainer, mut seconds) = (Trainer::new(Sgd { momentum: 0.9, ..Sgd::new(0.01) }), f64::INFINITY);
    for _ in 0..3 {
        let start = Instant::now();
        trainer.step_batch(&labels, |g, labels| {
            let mut x = stem.apply(g.constant(&images)).relu();
            if is_large {
                x = x.max_pool2d(Window::new(3).stride(2).padding(1));
            }
            for (first, second, shortcut) in &blocks {
                let (hidden, shortcut) =
                    (first.apply(x).relu(), shortcut.as_ref().map_or(x, |conv| conv.apply(x)));
                x = second.as_ref().map_or(hidden, |second| (second.apply(hidden) + shortcut).relu());
            }
            head.apply(x.mean([2, 3])).cross_entropy(labels)
        })?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
    }
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .context("no VmHWM in /proc/self/status")?;
    let megabytes = peak.trim().trim_end_matches(" kB").parse::<usize>()? * 1024 / 1_000_000;
    println!("{name:10} {image_count:5} × {side}²  {megabytes:5} MB  {seconds:.3} s");
    Ok(())
}

fn main() -> Result<()> {
    if let Some(index) = std::env::args().find_map(|argument| argument.parse::<usize>().ok()) {
        return train_network(*NETWORKS.get(index).context("the network index is out of range")?);
    }
    for index in 0..NETWORKS.len() {
        ensure!(
            Command::new(std::env::current_exe()?).arg(index.to_string()).status()?.success(),
            "network {index} failed"
        );
    }
    Ok(())
}
