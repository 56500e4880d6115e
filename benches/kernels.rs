//! The kernels by themselves, on every instruction set of this CPU.
//!
//! A product's throughput is in floating-point operations, so `Gelem/s` reads as GFLOP/s.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use lockgrad_kernels::pointwise::{Elementary, Port, Program, Terms};
use lockgrad_kernels::product::{Axis, Matrix, Packed, Product, Workspace};
use lockgrad_kernels::{Buffer, Isa, Layout, Precision, Rows, RowsMut, Transfer, Write};

fn filled(len: usize) -> Buffer {
    let mut buffer = Buffer::zeros(Precision::F32, len).unwrap();
    buffer
        .as_mut_slice::<f32>()
        .iter_mut()
        .enumerate()
        .for_each(|(index, x)| *x = (index % 61 + 1) as f32 / 32.0);
    buffer
}

fn first_rows<'a>(from: &'a Buffer, to: &'a mut Buffer) -> (Rows<'a, f32>, RowsMut<'a, f32>) {
    (
        Rows { data: from.as_slice().into(), starts: &[0] },
        RowsMut { data: to.as_sink(), starts: &[0], write: Write::Overwrite },
    )
}

/// The three products of a linear layer with `m` rows, `k` inputs and `n` outputs.
fn products(criterion: &mut Criterion) {
    fn weight<Data>(data: Data, k: usize, n: usize) -> Matrix<'static, Data> {
        Matrix { data, start: 0, rows: Axis::strided((n, k)), columns: Axis::strided((k, 1)) }
    }
    for isa in Isa::available() {
        let mut group = criterion.benchmark_group(format!("product/{isa}"));
        for (m, k, n) in [
            (1, 256, 640),
            (4, 256, 640),
            (18, 256, 640),
            (8, 50, 200),
            (3000, 20, 128),
            (64, 784, 256),
            (600, 256, 640),
            (1024, 1024, 1024),
        ] {
            let (mut x, mut w, mut y) = (filled(m * k), filled(n * k), filled(m * n));
            let [x_starts, y_starts] = [k, n].map(|width| (0..m).map(|row| row * width).collect::<Vec<_>>());
            let mut workspace = Workspace::default();
            group.throughput(Throughput::Elements((2 * m * k * n) as u64));
            for pass in ["forward", "input gradient", "weight gradient"] {
                let x = RowsMut::<f32> { data: x.as_sink(), starts: &x_starts, write: Write::Overwrite };
                let y = RowsMut { data: y.as_sink(), starts: &y_starts, ..x };
                let (read_x, read_y, w) = (x.rows().matrix(k), y.rows().matrix(n), w.as_sink());
                let product = match pass {
                    "forward" => Product::new(read_x, weight(w.source(), k, n).t(), y.matrix(n), y.write),
                    "input gradient" => Product::new(read_y, weight(w.source(), k, n), x.matrix(k), x.write),
                    _ => Product::new(read_y.t(), read_x, weight(w, k, n), Write::Overwrite),
                };
                // A weight's panels are kept, as they are between the steps of a recurrence.
                let mut packed = (pass != "weight gradient").then(Packed::default);
                group.bench_function(BenchmarkId::new(pass, format!("{m}x{k}x{n}")), |bencher| {
                    bencher.iter(|| product.run(isa, packed.as_mut(), &mut workspace));
                });
            }
        }
    }
}

fn functions(criterion: &mut Criterion) {
    const LEN: usize = 4096;
    let (x, mut y, mut registers) = (filled(LEN), filled(LEN), Buffer::default());
    for isa in Isa::available() {
        let mut group = criterion.benchmark_group(format!("function/{isa}"));
        group.throughput(Throughput::Elements(LEN as u64));
        for function in
            [Elementary::Neg, Elementary::Exp, Elementary::Ln, Elementary::Tanh, Elementary::Sigmoid]
        {
            let mut terms = Terms::default();
            let input = terms.input(0);
            let result = terms.call(function, &[input]);
            let program = Program::new(&terms, &[Port::dense(0)], &[(Port::dense(0), result)]);
            let (x, y) = first_rows(&x, &mut y);
            group.bench_function(format!("{function:?}"), |bencher| {
                bencher.iter(|| program.run(isa, (1, LEN), &(&[x][..], &[y][..]), &[], &mut registers));
            });
        }
    }
}

fn transfers(criterion: &mut Criterion) {
    const SIDE: usize = 300;
    let (x, mut y) = (filled(SIDE * SIDE), filled(SIDE * SIDE));
    for isa in Isa::available() {
        let mut group = criterion.benchmark_group(format!("transfer/{isa}"));
        group.throughput(Throughput::Elements((SIDE * SIDE) as u64));
        for (name, strides) in
            [("copy", [SIDE, 1]), ("transpose", [1, SIDE]), ("sum rows", [1, 0]), ("sum columns", [0, 1])]
        {
            let to = [SIDE; 2].into_iter().zip(strides).collect();
            let (transfer, (x, y)) =
                (Transfer::new(&Layout::contiguous(&[SIDE; 2]), &to, 1.0), first_rows(&x, &mut y));
            group.bench_function(name, |bencher| bencher.iter(|| transfer.run(isa, x, y)));
        }
    }
}

criterion_group!(benches, products, functions, transfers);
criterion_main!(benches);
