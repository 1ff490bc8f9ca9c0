//! The *shape* of a program, which is what a kernel is specialised for. A shape holds no rank and
//! no offset, so ranks that do the same kind of work share a kernel.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::{Area, DataType, Element, Formula, Move, Place, Sides};

/// The most places on one side of a move for which the code is unrolled. A side with more places is
/// handled by a loop.
const MAX_UNROLLED_PLACES: usize = 8;

/// The way in which data is stored together with the flags that announce its arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Format {
    /// Data without flags, which is called *bare*.
    Bare,
    /// The format of [`Area::Packets`].
    Packets,
    /// The format of [`Area::Lines`].
    Lines,
}

impl Format {
    /// Returns the bytes of data in one unit of this format, and then the bytes that the unit
    /// occupies.
    pub const fn unit_bytes(self) -> (u64, u64) {
        match self {
            Self::Bare => (16, 16),
            Self::Packets => (8, 16),
            Self::Lines => (112, 128),
        }
    }

    /// The format of data in `area`.
    pub fn of(area: Area) -> Self {
        match area {
            Area::Packets => Self::Packets,
            Area::Lines => Self::Lines,
            _ => Self::Bare,
        }
    }
}

/// The number of places on one side of a move, as far as a kernel's code depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Fan {
    /// A fixed number of places. The table lists the flagged places before the bare ones.
    Few {
        /// The number of places of packets or lines.
        flagged: u8,
        /// The number of places without flags.
        bare: u8,
    },
    /// Any number of flagged and bare places. The table lists them in the schedule's order.
    Many,
}

impl Fan {
    fn of(places: &[Place]) -> Self {
        let flagged = places.iter().filter(|place| place.area.is_flagged()).count();
        match places.len() {
            total @ ..=MAX_UNROLLED_PLACES => {
                Self::Few { flagged: flagged as u8, bare: (total - flagged) as u8 }
            }
            _ => Self::Many,
        }
    }

    fn code(self) -> u32 {
        match self {
            Self::Few { flagged, bare } => u32::from(flagged) << 4 | u32::from(bare),
            Self::Many => 0xff,
        }
    }
}

/// Everything about a move that the code of its inner loop depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MoveShape {
    /// The format of the move's flagged places, or [`Format::Bare`] if it has none.
    pub format: Format,
    /// The number of the move's sources.
    pub sources: Fan,
    /// The number of the move's destinations.
    pub destinations: Fan,
    /// The sides that an NVLink switch may read or write.
    pub multicast: Sides,
    /// The position of the moves' [`Routine`](super::Routine) in the kernel's typing, unless they
    /// are plain moves in the call's type.
    pub routine: Option<u32>,
}

impl MoveShape {
    /// The position of the format in a [`code`](Self::code).
    pub const FORMAT_SHIFT: u32 = 16;
    /// The position, in a [`code`](Self::code), of the bit for multicast destinations. The bit for
    /// multicast sources is the next higher one.
    pub const MULTICAST_SHIFT: u32 = 18;

    /// Returns the shape of a copy from one place to another. The source is in `format` if
    /// `is_source_flagged` is true, and otherwise the destination is. The other place is bare.
    pub fn copy(format: Format, is_source_flagged: bool) -> Self {
        let [bare, flagged] = [0, 1].map(|flagged| Fan::Few { flagged, bare: 1 - flagged });
        let (sources, destinations) = match format {
            Format::Bare => (bare, bare),
            _ if is_source_flagged => (flagged, bare),
            _ => (bare, flagged),
        };
        Self { format, sources, destinations, multicast: Sides::default(), routine: None }
    }

    /// Returns the shape of a move. A step makes its moves in one batch for each shape.
    pub fn of(one: &Move) -> Self {
        let formats = one.from.iter().chain(&one.to).map(|place| Format::of(place.area));
        let sources = match Fan::of(&one.from) {
            // Unrolled code can insert one bare source among flagged ones at the right position in
            // the order of reduction, but not two.
            Fan::Few { flagged: 1.., bare: 2.. } => Fan::Many,
            sources => sources,
        };
        let format = formats.max().expect("a verified move has places");
        let multicast = if format == Format::Bare { one.multicast } else { Sides::default() };
        Self { format, sources, destinations: Fan::of(&one.to), multicast, routine: None }
    }

    /// Returns this shape for a table that lists the places in the schedule's order.
    pub(super) fn in_schedule_order(self) -> Self {
        Self { sources: Fan::Many, destinations: Fan::Many, ..self }
    }

    /// Returns the number by which a table names this shape. It is never zero.
    pub fn code(self) -> u32 {
        let multicast = u32::from(self.multicast.from) << 1 | u32::from(self.multicast.to);
        let (format, rest) = match self.routine {
            // No format has the number 3.
            Some(routine) => (3, routine),
            None => (self.format as u32, self.sources.code() << 8 | self.destinations.code()),
        };
        multicast << Self::MULTICAST_SHIFT | format << Self::FORMAT_SHIFT | rest
    }

    /// Whether a move of this shape can have more than one source.
    pub fn reduces(self) -> bool {
        !matches!(self.sources, Fan::Few { flagged, bare } if flagged + bare == 1)
    }
}

/// The unit in which a kernel runs a step. A stage waits, makes moves that all have one shape, and
/// signals. A step takes several stages if its moves differ in shape or are too many.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stage {
    /// The number of waits.
    pub waits: u32,
    /// Whether the block's threads pass a barrier before the moves.
    pub has_barrier: bool,
    /// The shape of the moves, if there are any.
    pub shape: Option<MoveShape>,
    /// The number of moves.
    pub moves: u32,
    /// The number of sources of each move.
    pub sources: u32,
    /// The number of destinations of each move.
    pub destinations: u32,
    /// The number of signals.
    pub signals: u32,
    /// Whether a fence precedes the signals.
    pub fences: bool,
    /// Whether all signals are credits, so that the last tiles of a call send none of them.
    pub only_credits: bool,
    /// Whether the block waits, before the moves, until its ring is empty.
    pub flushes: bool,
    /// Whether the moves are puts and gets, which have no shape.
    pub posts_moves: bool,
    /// Whether the signals go to other domains, over the network.
    pub posts_signals: bool,
    /// Whether a split call leaves the stage of its last tile to the [second
    /// launch](super::Stages).
    pub receives: bool,
}

impl Stage {
    /// Returns the number of entries that the stage takes in a table, including its header.
    pub fn entries(&self) -> u32 {
        1 + self.waits + self.moves * (self.sources + self.destinations) + self.signals
    }
}

/// The only lane of a rank, when that lane is short enough to be compiled into straight-line code.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Unrolled {
    /// The number of peers.
    pub peers: u32,
    /// The stages.
    pub stages: Vec<Stage>,
}

/// How a kernel gets from stage to stage.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Walk {
    /// The stages are compiled in, which saves small calls a few hundred nanoseconds.
    Unrolled(Unrolled),
    /// A loop reads the stages from the table. The code then holds each shape of move once, however
    /// long the lanes are.
    Looped(BTreeSet<MoveShape>),
}

/// Everything about a verified rank program that a kernel's code depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KernelShape {
    pub(super) walk: Walk,
    pub(super) uses_network: bool,
    pub(super) agrees_first: bool,
    pub(super) has_many_peers: bool,
    pub(super) typing: Option<Typing>,
}

impl KernelShape {
    /// Returns whether the kernel's stages are unrolled or read from the table.
    pub fn walk(&self) -> &Walk {
        &self.walk
    }

    /// Whether the stages are compiled in. Otherwise a loop reads them from the table.
    pub fn is_unrolled(&self) -> bool {
        matches!(self.walk, Walk::Unrolled(_))
    }

    /// Whether the rank has a peer in another domain.
    pub fn uses_network(&self) -> bool {
        self.uses_network
    }

    /// Whether any lane checks, before its first step, that a peer is making the same call.
    pub fn agrees_first(&self) -> bool {
        self.agrees_first
    }

    /// Whether the rank uses the network, and has more peers than
    /// [one batch](super::Ring::PEERS_IN_BATCH).
    pub fn has_many_peers(&self) -> bool {
        self.has_many_peers
    }

    /// The types and the routines, if the program is typed.
    pub fn typing(&self) -> Option<&Typing> {
        self.typing.as_ref()
    }

    /// Whether the program's collective is routed.
    pub fn is_routed(&self) -> bool {
        self.typing.as_ref().is_some_and(|typing| typing.is_routed)
    }

    /// Whether there is a kernel of this shape for a data type.
    pub fn takes(&self, data_type: DataType) -> bool {
        self.typing.is_none() || Element::CALL_TYPES.contains(&data_type)
    }

    /// Returns the distinct shapes of the kernel's moves.
    pub fn moves(&self) -> BTreeSet<MoveShape> {
        match &self.walk {
            Walk::Unrolled(lane) => lane.stages.iter().filter_map(|stage| stage.shape).collect(),
            Walk::Looped(shapes) => shapes.clone(),
        }
    }

    /// Returns the shape of a looped kernel that has no code for any move yet.
    pub(super) fn without_moves() -> Self {
        let all = Self::looping_over([]);
        Self { uses_network: false, agrees_first: false, has_many_peers: false, ..all }
    }

    /// Makes this the shape of a looped kernel that can also run the tables of `other`.
    pub(super) fn include(&mut self, other: &Self) {
        self.walk = Walk::Looped(&self.moves() | &other.moves());
        self.uses_network |= other.uses_network;
        self.agrees_first |= other.agrees_first;
        self.has_many_peers |= other.has_many_peers;
    }

    /// Returns the shape of a kernel that can run any table whose moves have these `shapes`.
    pub(super) fn looping_over(shapes: impl IntoIterator<Item = MoveShape>) -> Self {
        let walk = Walk::Looped(shapes.into_iter().collect());
        Self { walk, uses_network: true, agrees_first: true, has_many_peers: true, typing: None }
    }
}

/// How a move that is not plain reaches one of its places.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// The elements are consecutive and have no flags.
    Dense,
    /// The place holds packets.
    Packets,
    /// The place holds lines.
    Lines,
    /// The place is in the operand at this position, whose rows may be any distance apart.
    Strided(usize),
    /// The place has one element for each row.
    PerRow,
    /// The place is in the operand at this position, which is a list of [`Tensor`](super::Tensor)s.
    List(usize),
    /// The place is in the operand at this position, which is [routed](crate::Layout::Routed).
    Routed(usize),
    /// The place is in the operand at this position, which is [weighted](crate::Layout::Weighted).
    Weighted(usize),
}

impl Access {
    /// Whether the place holds packets or lines.
    pub fn is_flagged(self) -> bool {
        matches!(self, Self::Packets | Self::Lines)
    }
}

/// The code that runs the moves of one [`MoveShape`], other than plain moves in the call's type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Routine {
    /// Copies or reduces chunks that all have this type.
    Plain(Element),
    /// Applies a formula.
    Formula {
        /// The formula.
        formula: Formula,
        /// How each source is read.
        from: Vec<Access>,
        /// How each destination is written.
        to: Vec<Access>,
        /// The exception to `from`, if there is one.
        own: Option<OwnSource>,
    },
}

/// Says that one of the sources of a reduction is the rank's own operand, and is read in another
/// way than the others. It has a different position on each rank, which the table gives. So all
/// ranks share a kernel, and still reduce in one order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OwnSource {
    /// The positions of the reduction's sources.
    pub among: Range<u32>,
    /// How the own operand is read.
    pub access: Access,
}

/// The part of a kernel's shape that only typed programs have.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Typing {
    /// The type of each operand. The list is empty if the collective has no signature.
    pub operands: Vec<Element>,
    /// For each argument that is a row, the type of its elements.
    pub arguments: Vec<Option<Element>>,
    /// Whether a call gives the length of a row.
    pub has_rows: bool,
    /// Whether an operand is a list, so that the kernel takes a [`ListLaunch`](super::ListLaunch).
    pub has_lists: bool,
    /// Whether the collective is routed.
    pub is_routed: bool,
    /// The routed operands that peers address. If there is one, the tokens of a slice are
    /// consecutive, so that their rows in that operand are too.
    pub registered: crate::Registered,
    /// The routines, each with the shape that its moves would have without it.
    pub routines: Vec<(MoveShape, Routine)>,
}
