//! Trainable tensors, which outlive any graph.

mod transaction;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockWriteGuard, Weak};

use lockgrad_kernels::{Buffer, Layout, OutOfMemory, Precision, Real, with_real};
use ndarray::{ArrayD, AsArray, Dimension};

pub(crate) use self::transaction::ConsistentView;
pub use self::transaction::Transaction;
use self::transaction::{UndoCell, Versioned};
use crate::error::at_caller;
use crate::ir::checked_layout;
use crate::storage::StreamPosition;
use crate::{Fault, Result};

/// A number that no other parameter, block or activation of this process has.
pub(crate) fn new_identity() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A named, trainable tensor. Clones are handles to the same one, which is how weights are tied.
///
/// A graph works on a snapshot, taken when it first uses the parameter. Changing the parameter meanwhile is
/// safe, but costs a copy; [`Graph::finish`](crate::Graph::finish) lets go of the snapshots first. If a load or an
/// optimizer's step changes several parameters, a tape that has used one of them keeps the old values of them all.
///
/// ```
/// # use lockgrad_graph::{Graph, Parameter};
/// # use ndarray::array;
/// let (mut g, weight) = (Graph::new(), Parameter::new("weight", &[1.0f32, 2.0])?);
/// g.parameter(&weight).powf(2.0).sum(..).backward()?;
/// let gradient = g.finish().get::<f32>(&weight).expect("the loss depends on it");
/// weight.set(&(weight.value() - gradient * 0.25))?;
/// assert_eq!(weight.value(), array![0.5, 1.0].into_dyn());
/// # Ok::<(), lockgrad_graph::Error>(())
/// ```
#[derive(Clone)]
pub struct Parameter(Arc<Inner>);

struct Inner {
    id: u64,
    name: String,
    layout: Layout,
    values: RwLock<Arc<Buffer>>,
    /// Locked before `values`, by snapshots and transactions.
    undo_cell: RwLock<UndoCell>,
    /// How often the values have changed. It moves only under their lock.
    version: AtomicU64,
    is_frozen: AtomicBool,
    is_buffer: AtomicBool,
    last_masks: Mutex<Option<StreamPosition>>,
}

/// A parameter as it was when a tape first used it, if it has.
pub(crate) type Snapshot = Option<Arc<Buffer>>;

/// A handle that does not keep its parameter alive.
#[derive(Clone)]
pub(crate) struct WeakParameter(Weak<Inner>);

impl WeakParameter {
    pub fn upgrade(&self) -> Option<Parameter> {
        self.0.upgrade().map(Parameter)
    }

    pub fn is_dropped(&self) -> bool {
        self.0.strong_count() == 0
    }
}

impl Parameter {
    /// A parameter that starts as a copy of `array`, and has its precision.
    #[track_caller]
    pub fn new<'a, T: Real, D: Dimension>(
        name: impl Into<String>,
        array: impl AsArray<'a, T, D>,
    ) -> Result<Self> {
        let array = array.into();
        let mut values = array.iter().copied();
        Parameter::from_fn(name, array.shape(), || values.next().unwrap_or_default())
    }

    /// A parameter whose elements come from `next`, in row-major order.
    #[track_caller]
    pub fn from_fn<T: Real>(
        name: impl Into<String>,
        shape: &[usize],
        next: impl FnMut() -> T,
    ) -> Result<Self> {
        let parameter = at_caller("parameter", Parameter::zeros(name.into(), shape, T::PRECISION))?;
        parameter.lock().expect("nothing else holds it").values().as_mut_slice().fill_with(next);
        Ok(parameter)
    }

    pub(crate) fn zeros(name: String, shape: &[usize], precision: Precision) -> Result<Self, Fault> {
        let layout = checked_layout(shape)?;
        let values = Buffer::zeros(precision, layout.size())?;
        Ok(Parameter::with_buffer(name, layout, Arc::new(values)))
    }

    fn with_buffer(name: String, layout: Layout, values: Arc<Buffer>) -> Self {
        Parameter(Arc::new(Inner {
            id: new_identity(),
            name,
            layout,
            values: RwLock::new(values),
            undo_cell: RwLock::default(),
            version: AtomicU64::new(0),
            is_frozen: AtomicBool::new(false),
            is_buffer: AtomicBool::new(false),
            last_masks: Mutex::default(),
        }))
    }

    /// Another parameter with the values that this one has now, in the given precision. In the same precision nothing
    /// is copied until one of the two changes.
    #[track_caller]
    pub fn copy(&self, precision: Precision) -> Result<Self> {
        let values = at_caller("parameter", self.snapshot(precision).map_err(Fault::from))?;
        Ok(Parameter::with_buffer(self.name().to_owned(), self.layout().clone(), values))
    }

    /// Takes the values that `other` has now, which must have this shape. In the same precision nothing is allocated.
    #[track_caller]
    pub fn assign(&self, other: &Parameter) -> Result<()> {
        *self.write() = at_caller("assign", self.convert_source(other))?;
        Ok(())
    }

    /// Returns the values of `source` in this parameter's precision, if the shapes are equal.
    fn convert_source(&self, source: &Parameter) -> Result<Arc<Buffer>, Fault> {
        if source.shape() != self.shape() {
            return Err(Fault::Shape(format!("{self:?} cannot take the values of {source:?}")));
        }
        Ok(source.snapshot(self.precision())?)
    }

    /// While it is frozen, graphs take it for a constant: it gets no gradient, so no optimizer changes it, and the
    /// backward pass skips what only it would need.
    pub fn set_frozen(&self, is_frozen: bool) {
        self.0.is_frozen.store(is_frozen, Ordering::Relaxed);
    }

    /// Whether it is [frozen](Self::set_frozen). A [buffer](Self::into_buffer) always is.
    pub fn is_frozen(&self) -> bool {
        self.0.is_frozen.load(Ordering::Relaxed) || self.is_buffer()
    }

    /// Marks it as a buffer, such as a running mean: model state that stays frozen, even after `set_frozen(false)`.
    pub fn into_buffer(self) -> Self {
        self.0.is_buffer.store(true, Ordering::Relaxed);
        self
    }

    /// Whether it is a [buffer](Self::into_buffer).
    pub fn is_buffer(&self) -> bool {
        self.0.is_buffer.load(Ordering::Relaxed)
    }

    /// The name in errors and listings.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.layout.shape()
    }

    /// A copy of the current values.
    pub fn value(&self) -> ArrayD<f32> {
        self.value_as()
    }

    /// As [`value`](Self::value), in `f32` or `f64`.
    pub fn value_as<U: Real>(&self) -> ArrayD<U> {
        let values = self.current();
        let values =
            with_real!(values.precision(), T => values.as_slice::<T>().iter().map(|x| x.convert()).collect());
        ArrayD::from_shape_vec(self.shape(), values).expect("it has that many elements")
    }

    /// Shows the current values to `visit`, in row-major order. In their own precision they are not copied.
    ///
    /// ```
    /// let weight = lockgrad_graph::Parameter::new("weight", &[1.0f32, 2.0])?;
    /// assert_eq!(weight.with_elements(|all: &[f32]| all[0] + all[1])?, 3.0);
    /// # Ok::<(), lockgrad_graph::Error>(())
    /// ```
    #[track_caller]
    pub fn with_elements<U: Real, R>(&self, visit: impl FnOnce(&[U]) -> R) -> Result<R> {
        let values = at_caller("with_elements", self.snapshot(U::PRECISION).map_err(Fault::from))?;
        Ok(visit(values.as_slice()))
    }

    /// Replaces the values with those of `array`, which must have the same shape.
    #[track_caller]
    pub fn set<'a, T: Real, D: Dimension>(&self, array: impl AsArray<'a, T, D>) -> Result<()> {
        let array = array.into();
        let outcome = if array.shape() == self.shape() {
            self.lock().map(|mut locked| locked.values().write(0, &array)).map_err(Fault::from)
        } else {
            Err(Fault::Shape(format!("{self:?} cannot take an array of shape {:?}", array.shape())))
        };
        at_caller("set", outcome)
    }

    /// A number that no other parameter of this process has.
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// Locks the stream position of the dropout masks in its last update.
    pub(crate) fn lock_last_masks(&self) -> MutexGuard<'_, Option<StreamPosition>> {
        self.0.last_masks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn downgrade(&self) -> WeakParameter {
        WeakParameter(Arc::downgrade(&self.0))
    }

    /// The element type of its values.
    pub fn precision(&self) -> Precision {
        self.current().precision()
    }

    fn current(&self) -> Arc<Buffer> {
        self.read_versioned().1
    }

    fn read_versioned(&self) -> Versioned {
        let values = self.0.values.read().unwrap_or_else(PoisonError::into_inner);
        (self.0.version.load(Ordering::Relaxed), values.clone())
    }

    fn write(&self) -> RwLockWriteGuard<'_, Arc<Buffer>> {
        let values = self.0.values.write().unwrap_or_else(PoisonError::into_inner);
        self.0.version.fetch_add(1, Ordering::Relaxed);
        values
    }

    /// The current values, which are shared rather than copied if they have this precision.
    fn snapshot(&self, precision: Precision) -> Result<Arc<Buffer>, OutOfMemory> {
        convert_buffer(self.current(), precision)
    }

    /// Copies the values if anything else holds them, so that a later [`lock`](Self::lock) allocates nothing.
    pub(crate) fn make_unique(&self) -> Result<(), OutOfMemory> {
        let is_shared = Arc::strong_count(&self.0.values.read().unwrap_or_else(PoisonError::into_inner)) > 1;
        if is_shared { self.lock().map(drop) } else { Ok(()) }
    }

    /// The values, to be changed in place. If a graph still holds a snapshot, they are a copy.
    pub(crate) fn lock(&self) -> Result<Locked<'_>, OutOfMemory> {
        let mut values = self.write();
        if Arc::get_mut(&mut values).is_none() {
            *values = Arc::new(values.converted(values.precision())?);
        }
        Ok(Locked(values))
    }
}

/// Returns `buffer` in `precision`. It is copied only if it has the other precision.
fn convert_buffer(buffer: Arc<Buffer>, precision: Precision) -> Result<Arc<Buffer>, OutOfMemory> {
    if buffer.precision() == precision { Ok(buffer) } else { Ok(Arc::new(buffer.converted(precision)?)) }
}

/// A parameter's values, which nothing else holds.
pub(crate) struct Locked<'a>(RwLockWriteGuard<'a, Arc<Buffer>>);

impl Locked<'_> {
    pub fn values(&mut self) -> &mut Buffer {
        Arc::get_mut(&mut self.0).expect("no snapshot can be taken under the lock")
    }
}

/// Handles are equal when they are to the same parameter, whatever its values.
impl PartialEq for Parameter {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Parameter {}

impl Hash for Parameter {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id().hash(hasher);
    }
}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "parameter {:?} of shape {:?}", self.name(), self.shape())
    }
}
