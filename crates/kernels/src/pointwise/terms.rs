//! Expressions over elementary functions.

use std::collections::HashMap;

/// A function that the interpreter applies to each element. Arguments are named `a`, `b` and `c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Elementary {
    /// `a`.
    Copy,
    /// `−a`.
    Neg,
    /// `|a|`.
    Abs,
    /// `a`, or 0 where it is subnormal.
    Flush,
    /// `√a`.
    Sqrt,
    /// `eᵃ`.
    Exp,
    /// `ln a`.
    Ln,
    /// `tanh a`.
    Tanh,
    /// `1/(1 + e⁻ᵃ)`.
    Sigmoid,
    /// `sin a`.
    Sin,
    /// `cos a`.
    Cos,
    /// The error function of `a`.
    Erf,
    /// `Φ(a)`, the standard normal distribution.
    Normal,
    /// `aᵇ`.
    Pow,
    /// 1 where `a > b`, −1 where `a < b`, 0 where they are equal, and NaN where either is NaN.
    Compare,
    /// The greater of `a` and `b`, or NaN if either is.
    Max,
    /// The lesser of `a` and `b`, or NaN if either is.
    Min,
    /// `a + b`.
    Add,
    /// `a − b`.
    Sub,
    /// `a·b`.
    Mul,
    /// `a/b`.
    Div,
    /// `a·b`, but 0 where `a` is 0, whatever `b` is.
    MulUnlessZero,
    /// `a·b + c`, with the product rounded.
    MulAdd,
    /// `c − a·b`, with the product rounded.
    MulSubFrom,
    /// `b` where `a ≤ 0`, and `c` elsewhere, also where `a` is NaN.
    IfNotPositive,
}

/// An expression: an index into its [`Terms`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Term(pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Definition {
    Input(usize),
    Setting(usize),
    /// The bits of an `f64`.
    Constant(u64),
    /// Arguments that the function does not take repeat the first.
    Call(Elementary, [Term; 3]),
}

/// A set of expressions in which equal subexpressions are one term. Arguments precede their uses.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    pub(super) definitions: Vec<Definition>,
    known: HashMap<Definition, Term>,
}

impl Terms {
    fn define(&mut self, definition: Definition) -> Term {
        *self.known.entry(definition).or_insert_with(|| {
            self.definitions.push(definition);
            Term(self.definitions.len() - 1)
        })
    }

    /// An element of the program's input number `index`.
    pub fn input(&mut self, index: usize) -> Term {
        self.define(Definition::Input(index))
    }

    /// A number that is given each time the program runs, such as a learning rate.
    pub fn setting(&mut self, index: usize) -> Term {
        self.define(Definition::Setting(index))
    }

    /// A fixed number.
    pub fn constant(&mut self, value: f64) -> Term {
        self.define(Definition::Constant(value.to_bits()))
    }

    fn is(&self, term: Term, value: f64) -> bool {
        self.definitions[term.0] == Definition::Constant(value.to_bits())
    }

    /// `function` of one to three arguments. Products with ±1 vanish, and a product joins a sum.
    pub fn call(&mut self, function: Elementary, arguments: &[Term]) -> Term {
        use {Definition::Call, Elementary::*};
        let [a, b, c] = [0, 1, 2].map(|index| *arguments.get(index).unwrap_or(&arguments[0]));
        match (function, self.definitions[a.0], self.definitions[b.0]) {
            (Mul | MulUnlessZero, ..) if self.is(b, 1.0) => a,
            (Mul | MulUnlessZero, ..) if self.is(b, -1.0) => self.call(Neg, &[a]),
            (Add, Call(Mul, [x, y, _]), _) => self.call(MulAdd, &[x, y, b]),
            (Add, _, Call(Mul, [x, y, _])) => self.call(MulAdd, &[x, y, a]),
            (Sub, _, Call(Mul, [x, y, _])) => self.call(MulSubFrom, &[x, y, a]),
            _ => self.define(Call(function, [a, b, c])),
        }
    }

    /// The chain rule's product `gradient·derivative`. It is exactly 0 where `gradient` is 0, so an infinite derivative in
    /// a masked branch gives no NaN, and where `derivative` is the constant 0, as on the flat side of a ReLU.
    pub fn chain(&mut self, gradient: Term, derivative: Term) -> Term {
        match self.definitions[derivative.0] {
            _ if self.is(derivative, 0.0) => derivative,
            Definition::Call(Elementary::IfNotPositive, [test, below, above]) => {
                let [below, above] = [below, above].map(|branch| self.chain(gradient, branch));
                self.call(Elementary::IfNotPositive, &[test, below, above])
            }
            _ => self.call(Elementary::MulUnlessZero, &[gradient, derivative]),
        }
    }

    /// Copies the expression `term` of `other` here, with `inputs` in the place of its inputs.
    pub fn substitute(&mut self, other: &Terms, term: Term, inputs: &[Term]) -> Term {
        let mut copies = vec![term; term.0 + 1];
        for index in other.needed_by(&[term]) {
            copies[index] = match other.definitions[index] {
                Definition::Input(input) => inputs[input],
                Definition::Call(function, arguments) => self.call(function, &arguments.map(|a| copies[a.0])),
                leaf => self.define(leaf),
            };
        }
        copies[term.0]
    }

    /// The indices of the terms that `results` depend on, in an order to compute them in.
    pub(super) fn needed_by(&self, results: &[Term]) -> Vec<usize> {
        let mut needed = vec![false; self.definitions.len()];
        results.iter().for_each(|result| needed[result.0] = true);
        for index in (0..needed.len()).rev() {
            if let (true, Definition::Call(_, arguments)) = (needed[index], self.definitions[index]) {
                arguments.iter().for_each(|argument| needed[argument.0] = true);
            }
        }
        (0..needed.len()).filter(|&index| needed[index]).collect()
    }
}
