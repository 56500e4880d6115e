//! The kernel of batch norm and group norm.

use lockgrad_kernels::image::{Pixels, Quadratic};
use lockgrad_kernels::{Crew, Isa, Layout, Real, Rows, RowsMut, Write, lane, room};

use crate::backend::cpu::kernel::get_lists;
use crate::backend::cpu::{Backward, BatchView, Forward, Kernel, KernelContext};
use crate::ir::GroupNorm;

/// The statistics of a set that has been multiplied by `scale`, which is 1 unless its squares are out of range.
#[derive(Clone, Copy)]
struct Statistics {
    scale: f64,
    mean: f64,
    r: f64,
}

/// After its result of `size` elements, each node saves the mean, the variance and the three [`Statistics`] of each
/// set.
pub(super) struct GroupNormKernel {
    norm: GroupNorm,
    pixels: Pixels,
    /// The offsets of the images of a node.
    starts: Layout,
    size: usize,
}

/// One channel of one image. In what follows `d = x − mean`, and `r = 1/√(variance + eps)`.
#[derive(Clone, Copy)]
struct Plane {
    node: usize,
    channel: usize,
    /// An index among the sets of all nodes of the batch.
    set: usize,
    weight: f64,
}

impl GroupNormKernel {
    pub fn new(norm: GroupNorm) -> Self {
        let pixels =
            Pixels { count: norm.pixel_count, channels: norm.channel_count, is_planar: norm.is_planar };
        let image_size = norm.pixel_count * norm.channel_count;
        let starts = Layout::from_iter([(norm.image_count, image_size)]);
        GroupNormKernel { norm, pixels, starts, size: norm.image_count * image_size }
    }

    /// The number of values in a set.
    fn get_set_size(&self) -> f64 {
        (self.norm.set_images * self.norm.set_channels * self.pixels.count) as f64
    }

    /// Every plane of the batch, image after image, which is the order of the kernels' tables.
    fn list_planes<T: Real, Pass>(&self, batch: &BatchView<T, Pass>) -> Vec<Plane> {
        let (channels, images) = (self.pixels.channels, self.starts.size());
        // A pass makes several more tables with an entry for each.
        room::need::<[Plane; 12]>(batch.node_count() * images * channels);
        let mut planes = Vec::with_capacity(batch.node_count() * images * channels);
        for image in 0..batch.node_count() * images {
            let (node, groups) = (image / images, channels / self.norm.set_channels);
            let weights = batch.operand(1).row(node, channels);
            for (group, set) in (image / self.norm.set_images * groups..).take(groups).enumerate() {
                let plane = |channel| Plane { node, channel, set, weight: weights.get(channel).wide() };
                planes.extend(
                    (group * self.norm.set_channels..(group + 1) * self.norm.set_channels).map(plane),
                );
            }
        }
        planes
    }

    /// For each set, the sums of `terms` over its planes. The order is fixed, whatever the threads did.
    fn sum_by_set<const N: usize>(
        &self,
        planes: &[Plane],
        terms: impl Fn(usize, &Plane) -> [f64; N],
    ) -> Vec<[f64; N]> {
        let mut totals = vec![[0.0; N]; planes.len() / (self.norm.set_images * self.norm.set_channels)];
        for (index, plane) in planes.iter().enumerate() {
            totals[plane.set].iter_mut().zip(terms(index, plane)).for_each(|(total, term)| *total += term);
        }
        totals
    }

    fn load_statistics<T: Real>(&self, output: Rows<T>) -> Vec<Statistics> {
        let load = |index: usize| {
            let saved = output.skip(self.size + index % self.norm.set_count);
            let [scale, mean, r] = [2, 3, 4].map(|vector| {
                saved.skip(vector * self.norm.set_count).row(index / self.norm.set_count, 1).get(0).wide()
            });
            Statistics { scale, mean, r }
        };
        (0..output.starts.len() * self.norm.set_count).map(load).collect()
    }

    /// Returns the mean and the variance of each set, after multiplying it by its entry of `scales`.
    fn compute_moments<T: Real>(
        &self,
        x: Rows<T>,
        planes: &[Plane],
        scales: &[f64],
        (isa, crew): (Isa, &mut Crew),
    ) -> Vec<[f64; 2]> {
        let plane_scales: Vec<T> = planes.iter().map(|plane| T::of(scales[plane.set])).collect();
        let spreads = self.pixels.spreads(isa, crew, x, &plane_scales);
        // Summing differences from one plane's mean makes the mean of equal elements exact.
        let mut means = vec![0.0; scales.len()];
        planes.iter().zip(&spreads).for_each(|(plane, spread)| means[plane.set] = spread[0]);
        let offsets = self.sum_by_set(planes, |index, plane| [spreads[index][0] - means[plane.set]]);
        means.iter_mut().zip(offsets).for_each(|(mean, [offset])| {
            *mean += offset / (self.norm.set_images * self.norm.set_channels) as f64
        });
        let squares = self.sum_by_set(planes, |index, plane| {
            let [mean, squares] = spreads[index];
            [squares + self.pixels.count as f64 * (mean - means[plane.set]).powi(2)]
        });
        means
            .into_iter()
            .zip(squares)
            .map(|(mean, [squares])| [mean, squares / self.get_set_size()])
            .collect()
    }

    fn save_statistics<T: Real>(
        &self,
        x: Rows<T>,
        planes: &[Plane],
        output: RowsMut<T>,
        (isa, crew): (Isa, &mut Crew),
    ) {
        let mut scales = vec![1.0; output.starts.len() * self.norm.set_count];
        let mut moments = self.compute_moments(x, planes, &scales, (isa, crew));
        let is_safe = |&[_, variance]: &[f64; 2]| lane::is_safe_square(variance + self.norm.eps);
        if !moments.iter().all(is_safe) {
            let mut magnitudes = vec![self.norm.eps.sqrt(); scales.len()];
            for (plane, magnitude) in planes.iter().zip(self.pixels.find_max_magnitudes(x)) {
                magnitudes[plane.set] = magnitudes[plane.set].max(magnitude);
            }
            scales = magnitudes.into_iter().map(lane::choose_scale::<T>).collect();
            moments = self.compute_moments(x, planes, &scales, (isa, crew));
        }
        for (index, ([mean, variance], scale)) in moments.into_iter().zip(scales).enumerate() {
            // Equal elements need no scale, under which `eps` could underflow.
            let (mean, scale) = if variance == 0.0 { (mean / scale, 1.0) } else { (mean, scale) };
            let r = (variance + self.norm.eps * scale * scale).sqrt().recip();
            let saved = output
                .skip(self.size)
                .row(index / self.norm.set_count, GroupNorm::SAVED_PER_SET * self.norm.set_count);
            for (vector, value) in
                [mean / scale, variance / scale / scale, scale, mean, r].into_iter().enumerate()
            {
                saved.put(
                    vector * self.norm.set_count + index % self.norm.set_count,
                    T::of(value),
                    Write::Overwrite,
                );
            }
        }
    }

    /// The backward and the curvature pass. With the moments `Sₖ = Σ g·dᵏ` of a plane, the bias gets `S₀`, and the
    /// weight `r·S₁` or, as curvature, `r²·S₂`. The input gets the `polynomial` of its weight, `r`, and the set's mean
    /// moments, each weighted by its plane's weight to the `power`.
    fn write_gradients<T: Real>(
        &self,
        batch: &Backward<T>,
        context: &mut KernelContext,
        power: i32,
        polynomial: impl Fn(f64, f64, [f64; 3]) -> Quadratic,
    ) {
        let ([x_list, y_list, target_list], channels) = (get_lists(&mut context.lists), self.pixels.channels);
        let operands =
            [batch.operand(0).split(&self.starts, x_list), batch.gradient().split(&self.starts, y_list)];
        let (planes, statistics) = (self.list_planes(batch), self.load_statistics(batch.output()));
        let (scales, centres): (Vec<T>, Vec<T>) = planes
            .iter()
            .map(|plane| statistics[plane.set])
            .map(|set| (T::of(set.scale), T::of(set.mean)))
            .unzip();
        let moments = self.pixels.moments(context.isa, &mut context.crew, operands, [&scales, &centres]);
        for (operand, power) in [(1, power), (2, 0)] {
            let Some(target) = batch.target(operand).map(|target| target.for_adding(channels)) else {
                continue;
            };
            for (plane, moments) in planes.iter().zip(&moments) {
                let addend = statistics[plane.set].r.powi(power) * moments[power as usize];
                target.row(plane.node, channels).put(plane.channel, T::of(addend), Write::Add);
            }
        }
        let Some(dx) = batch.target(0) else { return };
        let means = self.sum_by_set(&planes, |index, plane| {
            moments[index].map(|sum| plane.weight.powi(power) * sum / self.get_set_size())
        });
        let build_polynomial = |&Plane { set, weight, .. }: &Plane| {
            let Statistics { scale: input_scale, mean: centre, r } = statistics[set];
            // The chain rule through `input_scale·x`.
            let (scaled, factor) = (polynomial(weight, r, means[set]), input_scale.powi(power));
            let (scale, bend, free) =
                (scaled.scale * factor, scaled.bend * factor, scaled.free.map(|term| term * factor));
            Quadratic { input_scale, centre, scale, bend, free }
        };
        let polynomials: Vec<_> = planes.iter().map(build_polynomial).collect();
        let dx = dx.split(&self.starts, target_list);
        self.pixels.apply(context.isa, &mut context.crew, operands, &polynomials, dx);
    }
}

impl Kernel for GroupNormKernel {
    fn forward<T: Real>(&self, batch: &Forward<T>, context: &mut KernelContext) {
        let [x_list, y_list] = get_lists(&mut context.lists);
        let (x, y) =
            (batch.operand(0).split(&self.starts, x_list), batch.output().split(&self.starts, y_list));
        let planes = self.list_planes(batch);
        self.save_statistics(x, &planes, batch.output(), (context.isa, &mut context.crew));
        let statistics = self.load_statistics(batch.output().rows());
        let build_polynomial = |&Plane { node, channel, set, weight }: &Plane| {
            let Statistics { scale: input_scale, mean: centre, r } = statistics[set];
            let bias = batch.operand(2).row(node, self.pixels.channels).get(channel).wide();
            Quadratic { input_scale, centre, free: [bias, weight * r, 0.0], ..Quadratic::default() }
        };
        let polynomials: Vec<_> = planes.iter().map(build_polynomial).collect();
        self.pixels.apply(context.isa, &mut context.crew, [x, x], &polynomials, y);
    }

    /// `∂yⱼ/∂xᵢ = weightⱼ·r·(δᵢⱼ − (1 + r²·dᵢ·dⱼ)/n)`.
    fn backward<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        self.write_gradients(batch, context, 1, |weight, r, [m0, m1, _]| Quadratic {
            scale: weight * r,
            free: [-r * m0, -r.powi(3) * m1, 0.0],
            ..Quadratic::default()
        });
    }

    /// The square of that, multiplied out.
    fn curvature<T: Real>(&self, batch: &Backward<T>, context: &mut KernelContext) {
        let n = self.get_set_size();
        self.write_gradients(batch, context, 2, |weight, r, [m0, m1, m2]| {
            let (own, rr) = ((weight * r).powi(2), r * r);
            let free = [m0, 2.0 * rr * m1, rr * rr * m2].map(|factor| rr * factor / n);
            Quadratic {
                scale: own * (1.0 - 2.0 / n),
                bend: -2.0 * own * rr / n,
                free,
                ..Quadratic::default()
            }
        });
    }
}
