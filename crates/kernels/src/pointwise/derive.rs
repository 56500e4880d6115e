//! Symbolic differentiation of expressions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Elementary::*;
use super::terms::Definition;
use super::{Term, Terms};

impl Terms {
    /// The numbers of the inputs that `term` reads, in order.
    pub fn inputs_of(&self, term: Term) -> Vec<usize> {
        let input = |index: usize| {
            if let Definition::Input(input) = self.definitions[index] { Some(input) } else { None }
        };
        let mut inputs: Vec<usize> = self.needed_by(&[term]).into_iter().filter_map(input).collect();
        inputs.sort_unstable();
        inputs
    }

    /// The derivative of `term` by input number `input`. The slope of `|a|` at 0 is 0.
    pub fn derivative(&mut self, term: Term, input: usize) -> Term {
        let (zero, one) = (self.constant(0.0), self.constant(1.0));
        let mut slopes = vec![zero; term.0 + 1];
        for index in self.needed_by(&[term]) {
            slopes[index] = match self.definitions[index] {
                Definition::Input(other) if other == input => one,
                Definition::Call(IfNotPositive, [test, below, above])
                    if slopes[below.0] != slopes[above.0] =>
                {
                    self.call(IfNotPositive, &[test, slopes[below.0], slopes[above.0]])
                }
                Definition::Call(IfNotPositive, [_, below, _]) => slopes[below.0],
                Definition::Call(function, arguments) => {
                    let mut sum = zero;
                    for (partial, argument) in
                        self.partials(function, arguments, Term(index)).into_iter().zip(arguments)
                    {
                        let share = self.chain(partial, slopes[argument.0]);
                        sum = if share == zero {
                            sum
                        } else if sum == zero {
                            share
                        } else {
                            self.call(Add, &[sum, share])
                        };
                    }
                    sum
                }
                _ => zero,
            };
        }
        slopes[term.0]
    }

    /// The slope of `y = function(a, b, c)` for each argument that it takes.
    fn partials(&mut self, function: super::Elementary, [a, b, _]: [Term; 3], y: Term) -> Vec<Term> {
        let [zero, half, one, minus_one] = [0.0, 0.5, 1.0, -1.0].map(|number| self.constant(number));
        let [minus_a, minus_b, minus_y] = [a, b, y].map(|term| self.call(Neg, &[term]));
        match function {
            Copy | Flush => vec![one],
            Neg => vec![minus_one],
            Abs => {
                let not_positive = self.call(IfNotPositive, &[minus_a, zero, minus_one]);
                vec![self.call(IfNotPositive, &[a, not_positive, one])]
            }
            Sqrt => vec![self.call(Div, &[half, y])],
            Exp => vec![y],
            Ln => vec![self.call(Div, &[one, a])],
            Tanh => vec![self.call(MulSubFrom, &[y, y, one])],
            Sigmoid => vec![self.call(MulSubFrom, &[y, y, y])],
            Sin => vec![self.call(Cos, &[a])],
            Cos => vec![self.call(Sin, &[minus_a])],
            Erf | Normal => {
                let (rate, height) = if function == Erf { (-1.0, 1.0) } else { (-0.5, 0.5 * FRAC_1_SQRT_2) };
                let [rate, height] = [rate, height * FRAC_2_SQRT_PI].map(|number| self.constant(number));
                let square = self.call(Mul, &[a, a]);
                let exponent = self.call(Mul, &[square, rate]);
                let bell = self.call(Exp, &[exponent]);
                vec![self.call(Mul, &[bell, height])]
            }
            Pow => {
                // Where a factor is 0 the other may be infinite, and the power is flat.
                let (lower, log) = (self.call(Sub, &[b, one]), self.call(Ln, &[a]));
                let (power, size) = (self.call(Pow, &[a, lower]), self.call(Abs, &[y]));
                let log = self.call(IfNotPositive, &[size, zero, log]);
                vec![self.call(MulUnlessZero, &[b, power]), self.call(Mul, &[y, log])]
            }
            Compare => vec![zero, zero],
            Max | Min => {
                let order = self.call(Compare, &if function == Max { [a, b] } else { [b, a] });
                vec![
                    self.call(IfNotPositive, &[order, zero, one]),
                    self.call(IfNotPositive, &[order, one, zero]),
                ]
            }
            Add => vec![one, one],
            Sub => vec![one, minus_one],
            Mul | MulUnlessZero => vec![b, a],
            Div => vec![self.call(Div, &[one, b]), self.call(Div, &[minus_y, b])],
            MulAdd => vec![b, a, one],
            MulSubFrom => vec![minus_b, minus_a, one],
            IfNotPositive => unreachable!("a choice takes the slope of what it chose"),
        }
    }
}
