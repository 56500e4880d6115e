//! Optimizers' arithmetic, written as pointwise expressions.

use std::cell::RefCell;

use lockgrad_kernels::pointwise::{Elementary, Port, Program};
use lockgrad_kernels::{Buffer, Isa, OutOfMemory, Real, Rows, RowsMut, Sink, Write, adam, room, with_real};
use smallvec::SmallVec;

use crate::error::{at_caller, require};
use crate::storage::{Gradient, LowRankGradient, Multiplier};
use crate::{Expr, Fault, Gradients, Parameter, Result, Threads};

/// Which rows of a table an update visits when only some have a gradient.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reach {
    /// All of them, with a gradient of zero for the others. This is the dense result.
    #[default]
    AllRows,
    /// Only those with a gradient. It is much faster for a large table, but momentum and decay then stand
    /// still in the other rows.
    UsedRows,
}

/// How an optimizer changes each weight, and the states that it keeps beside each. It runs as one SIMD pass.
///
/// ```
/// # use lockgrad_graph::{Graph, Parameter, Reach, Threads, UpdateRule};
/// let momentum = UpdateRule::new(["velocity"], |weight, gradient, [velocity], [rate]| {
///     let velocity = 0.9 * velocity + gradient;
///     (weight - rate * velocity, [velocity])
/// });
/// let (mut graph, weight) = (Graph::new(), Parameter::new("weight", &[1.0f32])?);
/// let states = momentum.new_states(&weight)?;
/// (graph.parameter(&weight) * 2.0).backward()?;
/// momentum.apply(graph.finish(), (&weight, &states), &[0.25], Reach::AllRows, &Threads::new(1))?;
/// assert_eq!((weight.value()[0], states[0].value()[0]), (0.5, 2.0));
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct UpdateRule {
    /// Its outputs are the weight and the states, and its inputs are those and the gradient. Adam has a kernel instead.
    program: Option<Program>,
    states: Vec<&'static str>,
    settings: usize,
    /// Whether it only takes the first setting times the gradient from the weight.
    is_descent: bool,
}

impl UpdateRule {
    /// Traces `rule`, which takes a weight, its gradient, its states and the settings, and gives the new weight and
    /// states. The states go by their `names` in checkpoints.
    pub fn new<const STATES: usize, const SETTINGS: usize>(
        names: [&'static str; STATES],
        rule: impl for<'e> FnOnce(
            Expr<'e>,
            Expr<'e>,
            [Expr<'e>; STATES],
            [Expr<'e>; SETTINGS],
        ) -> (Expr<'e>, [Expr<'e>; STATES]),
    ) -> Self {
        let terms = RefCell::default();
        let input = |index| Expr::input(&terms, index);
        let settings = std::array::from_fn(|index| Expr::setting(&terms, index));
        let (weight, states) =
            rule(input(0), input(1 + STATES), std::array::from_fn(|index| input(1 + index)), settings);
        let descent = input(0) - Expr::setting(&terms, 0) * input(1 + STATES);
        let is_descent = STATES == 0 && weight.term() == descent.term();
        // An input that is passed through would be read after it has been overwritten.
        let safe = |result: Expr<'_>| match (0..2 + STATES).any(|index| input(index).term() == result.term())
        {
            true => result.call(Elementary::Copy, []).term(),
            false => result.term(),
        };
        let results = [weight].into_iter().chain(states).enumerate();
        let changed = results.filter(|(index, result)| input(*index).term() != result.term());
        let stores: Vec<_> = changed.map(|(index, result)| (Port::dense(index), safe(result))).collect();
        let program =
            Program::new(&terms.borrow(), &(0..2 + STATES).map(Port::dense).collect::<Vec<_>>(), &stores);
        UpdateRule { program: Some(program), states: names.to_vec(), settings: SETTINGS, is_descent }
    }

    /// Adam's rule, with the settings `[step, first, second, unbias, eps, decay, kept]`:
    ///
    /// ```text
    /// g          = gradient + decay·weight
    /// exp_avg    = first·exp_avg + (1 − first)·g
    /// exp_avg_sq = second·exp_avg_sq + (1 − second)·g²
    /// weight     = kept·weight − step·exp_avg/(unbias·√exp_avg_sq + eps)
    /// ```
    pub fn adam() -> Self {
        UpdateRule { program: None, states: vec!["exp_avg", "exp_avg_sq"], settings: 7, is_descent: false }
    }

    /// The names of its states.
    pub fn states(&self) -> &[&'static str] {
        &self.states
    }

    /// The states that `parameter` starts with, which are zeros.
    #[track_caller]
    pub fn new_states(&self, parameter: &Parameter) -> Result<Vec<Parameter>> {
        let zeros = |&name: &&str| Parameter::zeros(name.into(), parameter.shape(), parameter.precision());
        at_caller("update", self.states.iter().map(zeros).collect())
    }

    /// Updates a parameter and its states by its entry in `gradients`, if it has one.
    #[track_caller]
    pub fn apply(
        &self,
        gradients: &mut Gradients,
        (parameter, states): (&Parameter, &[Parameter]),
        settings: &[f64],
        reach: Reach,
        threads: &Threads,
    ) -> Result<()> {
        let tensors: SmallVec<_, 4> = [parameter].into_iter().chain(states).collect();
        at_caller("update", self.update_tensors(gradients, parameter, &tensors, settings, reach, threads))
    }

    /// Makes the large allocations of [`apply`](Self::apply) without changing a value, so that a step cannot run out of
    /// memory after its first update. Returns the bytes of scratch memory that `apply` will still need on each thread.
    #[doc(hidden)]
    #[track_caller]
    pub fn reserve_memory(
        &self,
        gradients: &mut Gradients,
        (parameter, states): (&Parameter, &[Parameter]),
        reach: Reach,
    ) -> Result<usize> {
        let reserve = || {
            let Some(gradient) = gradients.written_mut(parameter.id()) else { return Ok(0) };
            // A tensor that a checkpoint or a tape still holds is copied now.
            [parameter].into_iter().chain(states).try_for_each(Parameter::make_unique)?;
            convert_format(gradient, parameter, reach);
            let is_converted = gradient.values.precision() != parameter.precision();
            Ok(if is_converted {
                2 * gradient.values.count_bytes()
            } else {
                gradient.format.factors.count_bytes()
            })
        };
        at_caller("update", room::catch(reserve))
    }

    /// Returns an error unless this many `bytes` of scratch memory are available.
    #[doc(hidden)]
    #[track_caller]
    pub fn check_scratch_memory(bytes: usize) -> Result<()> {
        at_caller("update", room::check::<u8>(bytes).map_err(Fault::from))
    }

    /// Tries [`apply`](Self::apply) on copies, and returns an error if it would make a finite weight or state infinite
    /// or NaN. A finite gradient can do that, for example when the rule squares it.
    #[track_caller]
    pub fn check_overflow(
        &self,
        gradients: &mut Gradients,
        (parameter, states): (&Parameter, &[Parameter]),
        settings: &[f64],
        reach: Reach,
        threads: &Threads,
    ) -> Result<()> {
        let originals = || [parameter].into_iter().chain(states);
        let copies = originals().map(|tensor| tensor.copy(tensor.precision())).collect::<Result<Vec<_>>>()?;
        let tensors = Vec::from_iter(&copies);
        at_caller("update", self.update_tensors(gradients, parameter, &tensors, settings, reach, threads))?;
        let count_finite = |tensor: &Parameter| with_real!(tensor.precision(), T => tensor.with_elements(|all: &[T]| all.iter().filter(|x| x.is_finite()).count()));
        for ((original, copy), name) in originals().zip(&copies).zip(["value"].iter().chain(&self.states)) {
            if count_finite(copy)? < count_finite(original)? {
                let message = format!(
                    "the update would overflow the {name} of {parameter:?}; clip the gradients, or lower the learning rate"
                );
                return at_caller("step", Err(Fault::Argument(message)));
            }
        }
        Ok(())
    }

    /// Updates `tensors`, a weight and its states, by the gradient of `parameter`.
    fn update_tensors(
        &self,
        gradients: &mut Gradients,
        parameter: &Parameter,
        tensors: &[&Parameter],
        settings: &[f64],
        reach: Reach,
        threads: &Threads,
    ) -> Result<(), Fault> {
        room::catch(|| {
            self.check(tensors, settings)?;
            let pass = Pass { rule: self, settings, isa: gradients.isa };
            let Some(gradient) = gradients.written_mut(parameter.id()) else { return Ok(()) };
            convert_format(gradient, parameter, reach);
            Ok(with_real!(parameter.precision(), T => pass.update::<T>(tensors, gradient, threads))?)
        })
    }

    fn check(&self, tensors: &[&Parameter], settings: &[f64]) -> Result<(), Fault> {
        require!(
            settings.len() == self.settings,
            Argument,
            "the rule takes {} settings, not {}",
            self.settings,
            settings.len()
        );
        let is_valid_state = |index: usize| {
            let (state, weight) = (tensors[index], tensors[0]);
            state.shape() == weight.shape()
                && state.precision() == weight.precision()
                && !tensors[..index].contains(&state)
        };
        let fits = tensors.len() == 1 + self.states.len() && (1..tensors.len()).all(is_valid_state);
        require!(fits, Argument, "these are not the states {:?} of {:?}", self.states, tensors[0]);
        Ok(())
    }
}

/// Makes `gradient` dense, unless the update of `parameter` can use it as it is.
fn convert_format(gradient: &mut Gradient, parameter: &Parameter, reach: Reach) {
    let needs_dense = match gradient.format.factors.is_empty() {
        true => reach == Reach::AllRows,
        false => gradient.values.precision() != parameter.precision(),
    };
    if needs_dense {
        gradient.open(false);
    }
}

/// About how many elements of a gradient are multiplied out at a time.
const BLOCK_LEN: usize = 4096;

/// A rule with its settings.
struct Pass<'a> {
    rule: &'a UpdateRule,
    settings: &'a [f64],
    isa: Isa,
}

impl Pass<'_> {
    fn update<T: Real>(
        &self,
        tensors: &[&Parameter],
        gradient: &Gradient,
        threads: &Threads,
    ) -> Result<(), OutOfMemory> {
        let (format, mut locked) = (
            &gradient.format,
            tensors.iter().map(|tensor| tensor.lock()).collect::<Result<SmallVec<_, 4>, _>>()?,
        );
        let tensors = locked.iter_mut().map(|locked| locked.values().as_mut_slice::<T>());
        if !format.factors.is_empty() {
            let (width, len) = (format.width, gradient.values.len());
            let part_len = if format.factors.are_worth_sharing() { threads.share_of(len) } else { len };
            let part_len = part_len.next_multiple_of(width);
            let mut tensors: SmallVec<_, 4> = tensors.map(|tensor| tensor.chunks_mut(part_len)).collect();
            let firsts = (0..format.height).step_by(part_len / width);
            let parts = firsts.map(|first| (first, tensors.iter_mut().flat_map(Iterator::next).collect()));
            threads.for_each(parts, |(first, tensors)| {
                self.run_on_factors(&format.factors, (first, width), tensors)
            });
            return Ok(());
        }
        gradient.with_values(|gradient: &[T]| {
            if format.all {
                let part_len = threads.share_of(gradient.len());
                let mut tensors: SmallVec<_, 4> = tensors.map(|tensor| tensor.chunks_mut(part_len)).collect();
                let parts = gradient
                    .chunks(part_len)
                    .map(|part| (part, tensors.iter_mut().flat_map(Iterator::next).collect()));
                threads.for_each(parts, |(part, tensors)| self.run(part, tensors, [&[0]; 2], part.len()));
            } else {
                room::need::<[usize; 2]>(format.rows.len());
                let starts: SmallVec<_, 64> = format.rows.iter().map(|row| row * format.width).collect();
                let gradient_starts: SmallVec<_, 64> =
                    (0..starts.len()).map(|index| index * format.width).collect();
                self.run(gradient, tensors.collect(), [&gradient_starts, &starts], format.width);
            }
        })
    }

    /// Updates `tensors`, which are the rows of this `width` from number `first` on.
    fn run_on_factors<T: Real>(
        &self,
        factors: &LowRankGradient,
        (first, width): (usize, usize),
        mut tensors: SmallVec<&mut [T], 4>,
    ) {
        thread_local!(static MEMORY: RefCell<(Multiplier, Buffer)> = RefCell::default());
        MEMORY.with_borrow_mut(|(multiplier, block)| {
            let (height, at_once) =
                (tensors[0].len() / width, (BLOCK_LEN / width).max(1).next_multiple_of(12));
            multiplier.restart();
            if self.rule.is_descent {
                let weights = Sink::from(&mut *tensors[0]);
                return factors.add_scaled(
                    first..first + height,
                    T::of(-self.settings[0]),
                    weights,
                    multiplier,
                );
            }
            for row in (0..height).step_by(at_once) {
                let rows = at_once.min(height - row);
                factors.multiply_rows(
                    first + row..first + row + rows,
                    block.scratch::<T>(rows * width),
                    multiplier,
                );
                let tensors = tensors.iter_mut().map(|tensor| &mut tensor[row * width..]).collect();
                self.run(block.as_slice(), tensors, [&[0]; 2], rows * width);
            }
        });
    }

    /// Updates the runs of `len` elements at `starts`, whose gradients are at `gradient_starts`.
    fn run<T: Real>(
        &self,
        gradient: &[T],
        tensors: SmallVec<&mut [T], 4>,
        [gradient_starts, starts]: [&[usize]; 2],
        len: usize,
    ) {
        thread_local!(static REGISTERS: RefCell<Buffer> = RefCell::default());
        let in_place = |tensor| RowsMut { data: Sink::from(tensor), starts, write: Write::Overwrite };
        let outputs: SmallVec<RowsMut<T>, 4> = tensors.into_iter().map(in_place).collect();
        let gradient = Rows { data: gradient.into(), starts: gradient_starts };
        let Some(program) = &self.rule.program else {
            let settings = self.settings.try_into().expect("they were counted");
            return adam::update(self.isa, settings, gradient, [outputs[0], outputs[1], outputs[2]], len);
        };
        let inputs: SmallVec<_, 5> = outputs.iter().map(|output| output.rows()).chain([gradient]).collect();
        REGISTERS.with_borrow_mut(|registers| {
            program.run(
                self.isa,
                (starts.len(), len),
                &(&inputs[..], &outputs[..]),
                self.settings,
                registers,
            );
        });
    }
}
