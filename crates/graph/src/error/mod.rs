//! What can go wrong, and where.

mod mismatch;

use std::fmt;
use std::panic::Location;

use lockgrad_kernels::{MAX_RANK, OutOfMemory};
pub use mismatch::{Check, Mismatch};

/// The line of a user's program that called an op.
pub(crate) type CallSite = &'static Location<'static>;

/// The result of reading a value or running backward.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of an error.
#[doc(alias = "ErrorKind")]
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The operands' shapes do not fit the op or each other.
    #[error("{0}")]
    Shape(String),
    /// An axis that the operand does not have.
    #[error("there is no axis {axis} among {rank}")]
    Axis {
        /// The axis asked for.
        axis: usize,
        /// How many there are.
        rank: usize,
    },
    /// An index past the end of an axis.
    #[error("index {index} is out of range for a length of {len}")]
    Index {
        /// The index asked for.
        index: usize,
        /// The length of the axis.
        len: usize,
    },
    /// A label that names no class.
    #[error("label {label} is out of range for {classes} classes")]
    Label {
        /// The label given.
        label: usize,
        /// How many classes there are.
        classes: usize,
    },
    /// An argument other than an operand is impossible.
    #[error("{0}")]
    Argument(String),
    /// Handles of two graphs met in one op.
    #[error("an operand belongs to another graph")]
    ForeignHandle,
    /// A result with more axes than [`MAX_RANK`].
    #[error("the result would have {0} axes, and the most is {MAX_RANK}")]
    TooManyAxes(usize),
    /// A tensor past [`MAX_ELEMENTS`](crate::MAX_ELEMENTS).
    #[error("the result would have more than {} elements", crate::MAX_ELEMENTS)]
    TooManyElements,
    /// A tape past [`MAX_NODES`](crate::MAX_NODES).
    #[error("a tape holds at most {} nodes, operands and indices", crate::MAX_NODES)]
    TapeFull,
    /// An allocation failed.
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),
    /// The gradient of something other than a variable or a parameter was read.
    #[error("only variables, and parameters that are not frozen, keep their gradients")]
    NoGradient,
    /// A backward pass was requested from a graph in [`Mode::Infer`](crate::Mode::Infer).
    #[error("a graph for inference does not keep the values that a pass back needs; use Graph::new")]
    Inference,
    /// Another process of a data-parallel job has failed, has left, or is out of step.
    #[error("{0}")]
    Peer(String),
    /// A block's function read a value, which it cannot have while it is being traced.
    #[error("a block cannot read values, because it is traced once for all its calls")]
    ReadInBlock,
    /// A curvature pass from a loss found no loss node to start at.
    #[error(
        "curvature starts at a loss node, such as cross_entropy or mse_loss, and this value depends on none"
    )]
    NoLossNode,
    /// A node was asked for a derivative that it does not have.
    #[error("this node has no {0}")]
    MissingPass(&'static str),
    /// A derivative that [`gradcheck`](crate::gradcheck()) found to be wrong.
    #[error("{0}")]
    Mismatch(Box<Mismatch>),
    /// A gradient check was given a function without an input or a parameter.
    #[error("the function has no input and uses no parameter, so there is no gradient to check")]
    NothingToCheck,
    /// The first NaN or infinity, as [`Var::check_finite`](crate::Var::check_finite) finds it.
    #[error("{place} has {value} at {element:?}")]
    NonFinite {
        /// The node's value, or the gradient that it gives one of its operands.
        place: String,
        /// The index of the element.
        element: Vec<usize>,
        /// What it is.
        value: f64,
    },
    /// A node panicked, and left the values of its tape unfinished.
    #[error("a node panicked on this tape, which must be cleared")]
    Interrupted,
    /// A loss that training cannot use.
    #[error("the loss is {0}")]
    NonFiniteLoss(f64),
    /// The gradient of the parameter with this name has a NaN or an infinity.
    #[error("the gradient of {0:?} is not finite; Var::check_finite finds the node that makes it so")]
    NonFiniteGradient(String),
    /// A file could not be read or written, or its content does not fit. The text names the file and the cause.
    #[error("{0}")]
    File(String),
}

/// An operand of a failed op.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Its shape.
    pub shape: Vec<usize>,
    /// The op and the line that made it, or the parameter's name.
    pub origin: String,
}

/// An error: the op, the caller's line, the [`Fault`] and the operands.
///
/// ```text
/// matmul at src/tagger.rs:41:22: the left side has 128 columns but the right side has 64 rows
///   [32, 128]  Tanh at src/tagger.rs:38:17
///   [64, 128]  parameter "output.weight"
/// ```
#[derive(Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(Box<Report>);

#[derive(Clone)]
struct Report {
    op: &'static str,
    site: CallSite,
    fault: Fault,
    operands: Vec<Operand>,
    /// The block that the op is in, and the op's own line there.
    block: Option<(&'static str, CallSite)>,
}

impl Error {
    /// An error of `op` at the caller's line.
    #[track_caller]
    pub fn new(op: &'static str, fault: impl Into<Fault>) -> Self {
        Error::at(Location::caller(), op, fault.into(), Vec::new())
    }

    pub(crate) fn at(site: CallSite, op: &'static str, fault: Fault, operands: Vec<Operand>) -> Self {
        Error(Box::new(Report { op, site, fault, operands, block: None }))
    }

    /// The same error at another line, for code that runs in a closure on its caller's behalf.
    #[doc(hidden)]
    pub fn located_at(mut self, location: &'static Location<'static>) -> Self {
        self.0.site = location;
        self
    }

    /// Moves the error to the line that called `block`, since the op's own line may be deep in a library.
    pub(crate) fn blame_call(&mut self, block: &'static str, call: CallSite) {
        self.0.block = Some((block, std::mem::replace(&mut self.0.site, call)));
    }

    /// The name of the op that failed.
    pub fn op(&self) -> &'static str {
        self.0.op
    }

    /// The line that called it.
    pub fn location(&self) -> &'static Location<'static> {
        self.0.site
    }

    /// The cause.
    pub fn fault(&self) -> &Fault {
        &self.0.fault
    }

    /// Its operands.
    pub fn operands(&self) -> &[Operand] {
        &self.0.operands
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN: usize = 8;
        write!(f, "{} at {}: {}", self.op, self.site, self.fault)?;
        if let Some((block, site)) = self.block {
            write!(f, "\n  inside block {block:?}, at {site}")?;
        }
        for Operand { shape, origin } in self.operands.iter().take(MAX_SHOWN) {
            write!(f, "\n  {shape:?}  {origin}")?;
        }
        if self.operands.len() > MAX_SHOWN {
            write!(f, "\n  and {} more", self.operands.len() - MAX_SHOWN)?;
        }
        Ok(())
    }
}

/// The same text as `Display`, because this is what `unwrap` and `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Returns a [`Fault`] with a formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $fault:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Fault::$fault(format!($($message)+)));
        }
    };
}

pub(crate) use require;

/// An outcome of `op` whose fault, if it has one, becomes an error at the caller's line.
#[doc(hidden)]
#[track_caller]
pub fn at_caller<T>(op: &'static str, outcome: Result<T, Fault>) -> Result<T> {
    // Not `map_err`: a closure would lose the caller's line.
    match outcome {
        Ok(value) => Ok(value),
        Err(fault) => Err(Error::new(op, fault)),
    }
}
