//! Scaled dot-product attention.
//!
//! It is a composition. Without dropout, a mask tensor or axes that broadcast, one kernel does the same.

use lockgrad_kernels::{Layout, Precision};

use crate::error::require;
use crate::ir::{LoweredOp, Primitive, TensorType, checked_layout};
use crate::op::{Op, VjpContext};
use crate::{Axes, Fault, Var};

/// Which keys each query attends to. One that may attend to none gives zeros.
#[derive(Clone, Copy, Debug, Default)]
pub enum Mask<'g> {
    /// All of them.
    #[default]
    None,
    /// Query `i` attends to keys 0 to `i`.
    Causal,
    /// Query `i` attends to keys 0 to `i` plus this number, as when that many keys come from earlier steps.
    CausalAfter(usize),
    /// Those where this is not 0. It broadcasts to `[.., queries, keys]`.
    Allowed(Var<'g>),
    /// All, with this added to the scores. It broadcasts to `[.., queries, keys]`, and −∞ forbids.
    Added(Var<'g>),
}

/// The options of [`Var::attention`]. A [`Mask`] alone converts to it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attention<'g> {
    /// Which keys each query attends to.
    pub mask: Mask<'g>,
    /// The factor of the scores. The default is `1/√width`.
    pub scale: Option<f64>,
    /// The rate at which probabilities are dropped when training.
    pub dropout: f64,
}

impl<'g> From<Mask<'g>> for Attention<'g> {
    fn from(mask: Mask<'g>) -> Self {
        Attention { mask, ..Attention::default() }
    }
}

impl Mask<'_> {
    fn causal_offset(self) -> Option<usize> {
        match self {
            Mask::Causal => Some(0),
            Mask::CausalAfter(earlier) => Some(earlier),
            _ => None,
        }
    }
}

impl<'g> Var<'g> {
    /// `softmax(scale·self·keysᵀ)·values`, for these queries `[.., L, E]`, `keys` `[.., S, E]` and `values`
    /// `[.., S, V]`. The result is `[.., L, V]`. The leading axes, such as heads, broadcast.
    ///
    /// `options` is a [`Mask`], or an [`Attention`] that also has a scale and a rate of dropout.
    ///
    /// ```
    /// # use lockgrad_graph::{Graph, Mask};
    /// # use ndarray::array;
    /// let g = Graph::new();
    /// // All the scores are equal, so each query takes the mean of the values that it sees.
    /// let (queries, keys, values) = (g.zeros(&[2, 4]), g.zeros(&[2, 4]), g.constant(&array![[2.0], [4.0]]));
    /// assert_eq!(queries.attention(keys, values, Mask::None).elements()?, [3.0, 3.0]);
    /// assert_eq!(queries.attention(keys, values, Mask::Causal).elements()?, [2.0, 3.0]);
    /// let second_key = Mask::Allowed(g.constant(&[0.0, 1.0]));
    /// assert_eq!(queries.attention(keys, values, second_key).elements()?, [4.0, 4.0]);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[doc(alias = "scaled_dot_product_attention")]
    #[track_caller]
    pub fn attention(self, keys: Self, values: Self, options: impl Into<Attention<'g>>) -> Self {
        let (Attention { mask, scale, dropout }, mut operands) = (options.into(), [self, keys, values]);
        let shapes = operands.map(Var::extents);
        let (width, is_plain) = match check(shapes.each_ref().map(|shape| &shape[..])) {
            Ok(checked) => checked,
            Err(fault) => return self.graph.refuse("attention", fault, &operands),
        };
        let scale = scale.unwrap_or(1.0 / (width.max(1) as f64).sqrt());
        let drops =
            dropout != 0.0 && (self.graph.settings().mode.is_training() || !(0.0..=1.0).contains(&dropout));
        if drops || !is_plain || matches!(mask, Mask::Allowed(_) | Mask::Added(_)) {
            return composed(operands, mask, scale, dropout);
        }
        for operand in &mut operands {
            *operand = operand.in_rows();
        }
        self.graph.record(
            &Attend { scale_bits: scale.to_bits(), causal_offset: mask.causal_offset() },
            &operands,
            &[],
        )
    }

    /// A view of `[.., len, heads·width]` as `[.., heads, len, width]`.
    #[track_caller]
    pub fn split_heads(self, heads: usize) -> Self {
        match self.extents()[..] {
            [ref batch @ .., _, all @ (1..)] if heads > 0 && all % heads == 0 => self
                .windows(batch.len() + 1, all / heads, all / heads)
                .transpose(batch.len(), batch.len() + 1),
            _ => self.refuse(
                "split_heads",
                Fault::Shape(format!("expected [.., len, width] with a width that {heads} heads divide")),
            ),
        }
    }

    /// Undoes [`split_heads`](Self::split_heads): `[.., heads, len, width]` becomes `[.., len, heads·width]`.
    #[track_caller]
    pub fn join_heads(self) -> Self {
        match self.extents()[..] {
            [ref batch @ .., heads, len, width] => {
                self.transpose(batch.len(), batch.len() + 1).reshape(&[batch, &[len, heads * width]].concat())
            }
            _ => self.refuse("join_heads", Fault::Shape("expected [.., heads, len, width]".into())),
        }
    }
}

/// The width of a query, and whether nothing broadcasts or is empty.
fn check(shapes: [&[usize]; 3]) -> Result<(usize, bool), Fault> {
    let [[heads @ .., _, width], [key_heads @ .., keys, key_width], [value_heads @ .., values, _]] = shapes
    else {
        return Err(Fault::Shape(
            "expected queries [.., L, E], keys [.., S, E] and values [.., S, V]".into(),
        ));
    };
    require!(width == key_width, Shape, "the queries have a width of {width} but the keys of {key_width}");
    require!(keys == values, Shape, "there are {keys} keys but {values} values");
    Ok((*width, heads == key_heads && heads == value_heads && !shapes.iter().any(|shape| shape.contains(&0))))
}

#[track_caller]
fn composed<'g>([q, k, v]: [Var<'g>; 3], mask: Mask<'g>, scale: f64, dropout: f64) -> Var<'g> {
    let (g, rank) = (q.graph, k.extents().len());
    let scores = (q * scale).matmul(k.transpose(rank - 2, rank - 1));
    let shape = scores.extents();
    let &[.., queries, keys] = &shape[..] else { return scores };
    let scores = match (mask, mask.causal_offset()) {
        _ if keys == 0 => scores,
        (Mask::Added(bias), _) => return weigh(scores + bias.broadcast_to(&shape), v, dropout),
        (Mask::Allowed(allowed), _) => {
            return weigh(
                allowed.broadcast_to(&shape).if_else(scores, g.full(&[], f64::NEG_INFINITY)),
                v,
                dropout,
            );
        }
        (_, Some(causal_offset)) => {
            let allowed =
                g.indicator([queries, keys], |query, key| key <= causal_offset.saturating_add(query));
            allowed.if_else(scores, g.full(&[], f64::NEG_INFINITY))
        }
        (_, None) => scores,
    };
    scores.softmax(shape.len() - 1).dropout(dropout).matmul(v)
}

/// The same for scores of which a whole row may be −∞, where softmax would give NaN.
#[track_caller]
fn weigh<'g>(scores: Var<'g>, values: Var<'g>, dropout: f64) -> Var<'g> {
    let (g, last) = (scores.graph, scores.extents().len().saturating_sub(1));
    let lowest = if g.settings().precision == Precision::F32 { f32::MIN.into() } else { f64::MIN };
    let is_blind = g.full(&[], lowest).greater(scores.without_gradient().max(Axes::from(last).keepdim()));
    // It must be the softmax node, since its parts would take back another curvature than the kernel does.
    let zero = g.zeros(&[]);
    is_blind.if_else(zero, is_blind.if_else(zero, scores).softmax(last)).dropout(dropout).matmul(values)
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Attend {
    scale_bits: u64,
    causal_offset: Option<usize>,
}

impl Op for Attend {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn lower(&self, operands: &[&TensorType]) -> Result<LoweredOp, Fault> {
        let [q, k, v] = [0, 1, 2].map(|index| operands[index].shape());
        let ([heads @ .., query_count, width], [.., key_count, _], [.., value_width]) = (q, k, v) else {
            unreachable!("the ranks are checked before recording")
        };
        let shape = [heads, &[*query_count, *value_width]].concat();
        // The heads of a query lie side by side, so joining them again needs no copy.
        let (rank, mut order) = (shape.len(), checked_layout(&shape)?.order());
        order.swap(rank.saturating_sub(3), rank - 2);
        let result = Layout::dense(&shape, &order);
        let saved = checked_layout(&[heads.iter().product(), *query_count, *key_count])?.size();
        let flops = saved.saturating_mul(2 * (width + value_width));
        let primitive = Primitive::Attention {
            scale: f64::from_bits(self.scale_bits),
            causal_offset: self.causal_offset,
        };
        Ok(LoweredOp { saved, flops, ..LoweredOp::computed(result, primitive) })
    }

    fn record_vjp(&self, vjp: &mut VjpContext) {
        let (operands, mask) = (
            [0, 1, 2].map(|index| vjp.operands[index]),
            self.causal_offset.map_or(Mask::None, Mask::CausalAfter),
        );
        vjp.accumulate_into(composed(operands, mask, f64::from_bits(self.scale_bits), 0.0), vjp.gradient);
    }
}
