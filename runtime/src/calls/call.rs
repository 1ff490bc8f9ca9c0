//! The description of one collective call.

use std::time::Duration;

use hocket_plan::{DataType, Kind, Operator, Rank};

use super::buffer::{Element, View};
use super::routing::Routing;
use crate::tuning::Tuning;

/// What a call computes.
#[derive(Clone, Copy, Debug, strum::Display)]
pub enum Subject<'a> {
    #[strum(to_string = "{0}")]
    Standard(Kind),
    #[strum(to_string = "{0}")]
    Algorithm(&'a str),
    #[strum(to_string = "{kind} by {name}")]
    StandardBy { kind: Kind, name: &'a str },
}

/// What a pre-multiplied sum multiplies by.
#[derive(Clone, Copy, Debug)]
pub struct Factor {
    /// The element's bits, or its address on the rank's device.
    pub(crate) word: u64,
    pub(crate) is_address: bool,
    pub(crate) bytes: usize,
}

impl Factor {
    /// A factor with the given bytes. An element has at most 8 bytes.
    pub fn of(element: &[u8]) -> Self {
        let mut bits = [0; 8];
        bits[..element.len()].copy_from_slice(element);
        Self { word: u64::from_le_bytes(bits), is_address: false, bytes: element.len() }
    }

    /// A factor that is read from `address` each time that a call runs.
    ///
    /// # Safety
    /// The address is aligned, and the rank's device can read it while those calls run.
    pub unsafe fn at(address: u64, data_type: DataType) -> Self {
        Self { word: address, is_address: true, bytes: data_type.bytes() }
    }
}

/// What a call gives for a name in the header of its collective.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Given<'a> {
    /// The elements of an operand or of a row, or the one f32 that holds a scalar.
    Elements(View<'a>),
    /// The tensors of an operand that is declared `list`, each with the number of elements that it
    /// has in every part. If a tensor is too short to fill all parts, the rest is read as zeros and
    /// is not written. A single tensor that fills its parts can also be given as its elements.
    List(&'a [(View<'a>, usize)]),
    /// The value of a scalar.
    Scalar(f32),
    /// The number of elements from the start of one row to the start of the next, in an operand
    /// that is declared `strided` or `columns`. Without this, there is no gap between rows.
    RowStride(usize),
    /// The routing of a collective with a `routed` or `weighted` operand. Its name is `routing`.
    Routing(Routing<'a>),
}

impl<'a> From<Routing<'a>> for Given<'a> {
    fn from(routing: Routing<'a>) -> Self {
        Self::Routing(routing)
    }
}

impl<'a> From<View<'a>> for Given<'a> {
    fn from(view: View<'a>) -> Self {
        Self::Elements(view)
    }
}

impl From<f32> for Given<'_> {
    fn from(number: f32) -> Self {
        Self::Scalar(number)
    }
}

/// Everything that a call of a collective with a signature passes besides its input and output.
#[derive(Clone, Copy, Default)]
pub struct Arguments<'a> {
    /// The number of elements in a row of a part, or zero if the collective has no use for rows.
    pub row: usize,
    /// The further operands and the arguments, by their names in the collective's header.
    pub named: &'a [(&'a str, Given<'a>)],
}

/// The counts of an uneven call whose parts follow each other without gaps. They are read on the
/// device when the call runs, and count *rows*.
#[derive(Clone, Copy)]
pub struct Counts<'a> {
    /// An i64 for each part of this rank's input.
    pub sent: View<'a>,
    /// If this is given, the call writes an i64 here for each part of this rank's output.
    pub received: Option<View<'a>>,
    /// The number of elements in a row, which is the same on all ranks.
    pub row: usize,
    /// The greatest count that any rank may give, which is the same on all ranks.
    pub capacity: usize,
}

/// A collective with its arguments other than the buffers.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Call<'a> {
    pub(crate) subject: Subject<'a>,
    pub(crate) operator: Operator,
    pub(crate) root: Rank,
    pub(crate) factor: Option<Factor>,
    /// Most calls force nothing, and `None` saves them merging this with the communicator's tuning.
    tuning: Option<Tuning>,
    pub(crate) tag: &'a str,
    /// Whether another algorithm may run the call if the named one cannot.
    may_fall_back: bool,
    /// Whether the call sends and receives in separate launches.
    pub(crate) is_split: bool,
    /// Whether a device function runs the call, so that it needs no kernel of its own.
    pub(crate) is_bound: bool,
}

impl<'a> Call<'a> {
    fn of(subject: Subject<'a>) -> Self {
        Self {
            subject,
            operator: Operator::Sum,
            root: Rank(0),
            factor: None,
            tuning: None,
            tag: "",
            may_fall_back: false,
            is_split: false,
            is_bound: false,
        }
    }

    /// A standard collective that sums and has rank 0 as its root. Unless the communicator has been
    /// given an algorithm for this collective, Hocket chooses one that suits the size.
    pub fn new(kind: Kind) -> Self {
        Self::of(Subject::Standard(kind))
    }

    /// A call of the named algorithm, whichever collective that algorithm computes.
    pub fn algorithm(name: &'a str) -> Self {
        Self::of(Subject::Algorithm(name))
    }

    /// Forces an algorithm, which has to compute the collective that [`Call::new`] was given.
    pub fn by(self, name: &'a str) -> Self {
        let subject = match self.subject {
            Subject::Standard(kind) | Subject::StandardBy { kind, .. } => {
                Subject::StandardBy { kind, name }
            }
            Subject::Algorithm(_) => Subject::Algorithm(name),
        };
        Self { subject, may_fall_back: false, ..self }
    }

    /// Like [`Call::by`], but if that algorithm cannot run the call, Hocket chooses another.
    pub fn preferably_by(self, name: &'a str) -> Self {
        Self { may_fall_back: true, ..self.by(name) }
    }

    /// The call to make instead, if this one's algorithm is only a preference.
    pub(crate) fn fallback(&self) -> Option<Self> {
        match self.subject {
            Subject::StandardBy { kind, .. } if self.may_fall_back => {
                Some(Self { subject: Subject::Standard(kind), ..*self })
            }
            _ => None,
        }
    }

    pub(crate) fn split(self) -> Self {
        Self { is_split: true, ..self }
    }

    pub(crate) fn bound(self) -> Self {
        let tuning = Tuning { engine: Some(hocket_plan::Engine::Threads), ..Tuning::default() };
        Self { is_bound: true, tuning: Some(tuning), ..self }
    }

    /// Sets how elements are reduced.
    pub fn operator(self, operator: Operator) -> Self {
        Self { operator, ..self }
    }

    /// Sets the root.
    pub fn root(self, root: Rank) -> Self {
        Self { root, ..self }
    }

    /// Makes the call a sum in which this rank's input is first multiplied by `factor`. `T` must be
    /// as wide as an element.
    pub fn premultiplied<T: Element>(self, factor: T) -> Self {
        self.premultiplied_by(Factor::of(bytemuck::bytes_of(&factor)))
    }

    /// Like [`Call::premultiplied`], for a factor that has no Rust type or is in device memory.
    pub fn premultiplied_by(self, factor: Factor) -> Self {
        Self { operator: Operator::PreMulSum, factor: Some(factor), ..self }
    }

    /// Sets the text that logs and profilers show for the call.
    pub fn tag(self, tag: &'a str) -> Self {
        Self { tag, ..self }
    }

    /// Forces some of the choices that are otherwise made by size.
    pub fn tuning(self, tuning: Tuning) -> Self {
        Self { tuning: Some(tuning), ..self }
    }

    /// The call's own tuning, with its gaps filled from `outer`.
    #[inline]
    pub(crate) fn tuning_over(&self, outer: &Tuning) -> Tuning {
        match self.tuning {
            Some(own) => own.or(*outer),
            None => *outer,
        }
    }

    /// The timeout in the call's own tuning.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.tuning.as_ref()?.timeout
    }
}

/// A member of a group. Sends and receives between two ranks match in order, and a send must have
/// the same length and type as its receive.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Operation<'a> {
    /// Sends these elements to a rank.
    Send(View<'a>, Rank),
    /// Receives these elements from a rank.
    Receive(View<'a>, Rank),
    /// Makes a call with this input and output.
    Collective(Call<'a>, Option<View<'a>>, Option<View<'a>>),
}
