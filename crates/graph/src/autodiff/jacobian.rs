//! What follows from gradients as nodes: Hessian-vector products, Jacobians and Jacobian-vector products.

use crate::ir::checked_layout;
use crate::{Fault, Var};

impl<'g> Var<'g> {
    /// The gradient of this value, which must have one element, for `input`. It is a node like any other.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// let g = Graph::new();
    /// let x = g.scalar(2.0);
    /// let slope = (x * x * x).gradient(x);
    /// assert_eq!((slope.scalar()?, slope.gradient(x).scalar()?), (12.0, 12.0));
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn gradient(self, input: Self) -> Self {
        self.gradients(&[input])[0]
    }

    /// [`gradient`](Self::gradient) for each of `inputs`, which share the work.
    #[track_caller]
    pub fn gradients(self, inputs: &[Self]) -> Vec<Self> {
        let shape = self.extents();
        if shape.iter().any(|&extent| extent != 1) {
            self.refuse(
                "gradients",
                Fault::Shape("expected one element; for more, take the jacobian or a sum".into()),
            );
        }
        self.graph.gradients(&[(self, self.graph.full(&shape, 1.0))], inputs)
    }

    /// The Hessian of this value, which must have one element, over all the inputs together, times their directions.
    /// The result has a part for each `(input, direction)`, and all three have one shape.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// let g = Graph::new();
    /// let x = g.constant(&[1.0, 2.0]);
    /// // The Hessian of `Σ x³` has `6x` on its diagonal.
    /// let products = (x * x * x).sum(..).hvp(&[(x, g.constant(&[1.0, 10.0]))]);
    /// assert_eq!(products[0].elements()?, [6.0, 120.0]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn hvp(self, directions: &[(Self, Self)]) -> Vec<Self> {
        let (inputs, directions): (Vec<_>, Vec<_>) = directions.iter().copied().unzip();
        self.graph
            .gradients(&self.gradients(&inputs).into_iter().zip(directions).collect::<Vec<_>>(), &inputs)
    }

    /// How fast this value changes when each `(input, direction)` moves its input: the Jacobian-vector product
    /// `Σ (∂self/∂input)·direction`. A direction has its input's shape, and the result has this value's.
    #[track_caller]
    pub fn jvp(self, directions: &[(Self, Self)]) -> Self {
        // The gradient for a seed is linear in that seed, and its own gradient there is the transposed map.
        let (inputs, directions): (Vec<_>, Vec<_>) = directions.iter().copied().unzip();
        let seed = self.graph.constant(&ndarray::arr0(0.0f32)).broadcast_to(&self.extents());
        let gradients = self.graph.gradients(&[(self, seed)], &inputs);
        self.graph.gradients(&gradients.into_iter().zip(directions).collect::<Vec<_>>(), &[seed])[0]
    }

    /// The derivative of each element of this value by each of `input`'s. Its axes are this value's and then the
    /// input's. It records a gradient for each element, and those run as one batch.
    ///
    /// ```
    /// # use lockgrad_graph::Graph;
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// let x = g.constant(&[2.0, 3.0]);
    /// // `[x₀², x₀² + x₁²]`
    /// let y = (x * x).cumsum(0);
    /// assert_eq!(y.jacobian(x).value()?, array![[4.0, 0.0], [4.0, 6.0]].into_dyn());
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn jacobian(self, input: Self) -> Self {
        let (own, size) = (self.extents(), self.inspect(|tensor| tensor.layout.size()));
        let shape = [&own[..], &input.extents()[..]].concat();
        if let Err(fault) = checked_layout(&shape) {
            return self.refuse("jacobian", fault);
        }
        // Each seed is a window on one list that has a 1 in the middle.
        let ones = self.graph.indicator([1, 2 * size], |_, at| at == size).flatten();
        let mut rows = Vec::new();
        for index in (0..size).take_while(|_| self.graph.engine.borrow().recorder.error.is_none()) {
            let seed = ones.narrow(0, size - index, size).reshape(&own);
            rows.push(self.graph.gradients(&[(self, seed)], &[input])[0].flatten());
        }
        self.graph.concat(rows).reshape(&shape)
    }
}
