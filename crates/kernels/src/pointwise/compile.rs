//! From expressions to instructions over registers.

use super::terms::Definition;
use super::{Elementary, Term, Terms};

/// The elements that all the registers together should not exceed: 32 KiB of `f32`.
const CACHED: usize = 8192;

/// Where a program reads or writes: a contiguous run in each row of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// Which of the program's inputs or outputs holds the rows.
    pub operand: usize,
    /// The distance from the start of a row to the run.
    pub offset: usize,
    /// Whether the run's first element stands for all of it. Only an input may repeat.
    pub repeats: bool,
}

impl Port {
    /// Whole rows of an operand.
    pub fn dense(operand: usize) -> Self {
        Port { operand, offset: 0, repeats: false }
    }

    /// The distance between elements.
    #[inline(always)]
    pub(super) fn step(self) -> usize {
        usize::from(!self.repeats)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Instruction {
    pub function: Elementary,
    pub arguments: [usize; 3],
    pub result: usize,
    /// The store that takes this result, if it may be written there at once.
    pub store: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Uniform {
    Constant(f64),
    Setting(usize),
}

/// Straight-line pointwise code: loads, then arithmetic, then stores.
///
/// Load `i` fills register `i`. The uniforms come next, and then the working registers.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub(super) loads: Vec<Port>,
    pub(super) uniforms: Vec<Uniform>,
    pub(super) instructions: Vec<Instruction>,
    pub(super) stores: Vec<(Port, usize)>,
    pub(super) registers: usize,
    /// The elements in a register.
    pub(super) tile: usize,
}

impl Program {
    /// Compiles what `stores` depend on. [`Terms::input`] number `i` is read from `inputs[i]`.
    ///
    /// Output number `i` may be the very rows of input number `i`, if no store is of a bare input.
    pub fn new(terms: &Terms, inputs: &[Port], stores: &[(Port, Term)]) -> Self {
        let results: Vec<Term> = stores.iter().map(|store| store.1).collect();
        let mut order = terms.needed_by(&results);
        order.sort_by_key(|&index| match terms.definitions[index] {
            Definition::Input(_) => 0,
            Definition::Constant(_) | Definition::Setting(_) => 1,
            Definition::Call(..) => 2,
        });

        let mut last_use = vec![0; terms.definitions.len()];
        for &index in &order {
            if let Definition::Call(_, arguments) = terms.definitions[index] {
                arguments.iter().for_each(|argument| last_use[argument.0] = index);
            }
        }
        results.iter().for_each(|result| last_use[result.0] = usize::MAX);

        let mut program = Program::default();
        let mut register_of = vec![0; terms.definitions.len()];
        let (mut free, mut loaded) = (Vec::new(), Vec::new());
        for index in order {
            let definition = terms.definitions[index];
            if let Definition::Call(_, arguments) = definition {
                for Term(argument) in arguments {
                    let working = matches!(terms.definitions[argument], Definition::Call(..));
                    if working && last_use[argument] == index && !free.contains(&register_of[argument]) {
                        free.push(register_of[argument]);
                    }
                }
            }
            let result = free.pop().unwrap_or_else(|| {
                program.registers += 1;
                program.registers - 1
            });
            register_of[index] = result;
            match definition {
                Definition::Input(input) => {
                    program.loads.push(inputs[input]);
                    loaded.push(index);
                }
                Definition::Setting(setting) => program.uniforms.push(Uniform::Setting(setting)),
                Definition::Constant(bits) => program.uniforms.push(Uniform::Constant(f64::from_bits(bits))),
                Definition::Call(function, arguments) => {
                    let is_read_later = |port: Port| {
                        let mut loads = program.loads.iter().zip(&loaded);
                        loads.any(|(load, &input): (_, &usize)| {
                            load.operand == port.operand && last_use[input] > index
                        })
                    };
                    let store =
                        stores.iter().position(|&(port, term)| term.0 == index && !is_read_later(port));
                    let arguments = arguments.map(|argument| register_of[argument.0]);
                    program.instructions.push(Instruction { function, arguments, result, store });
                }
            }
        }
        program.stores = stores.iter().map(|&(port, term)| (port, register_of[term.0])).collect();
        program.tile = 1 << (CACHED / (program.registers + stores.len()).max(1)).clamp(256, 2048).ilog2();
        program
    }
}
