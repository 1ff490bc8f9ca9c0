//! Typed indices, so that a rank cannot be passed where a lane is meant.

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl $name {
            /// The id of the item at `index`.
            pub fn at(index: usize) -> Self {
                Self(u32::try_from(index).expect("the limits keep ids within 32 bits"))
            }

            /// Returns the id as an index into the list of its items.
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// A participant in a collective, numbered from 0.
    Rank
}
id! {
    /// The number of a lane on its rank. A lane is a sequence of steps that run in order.
    LaneId
}
id! {
    /// A step's position in its lane.
    StepId
}
id! {
    /// The number of a buffer in a [`Trace`](crate::Trace).
    BufferId
}
id! {
    /// A source line, as an index into a trace's or a schedule's origins.
    OriginId
}
id! {
    /// One destination of one operation of a [`Trace`](crate::Trace). The ids rise in the order of
    /// the operations.
    WriteId
}
id! {
    /// An index into a trace's or a schedule's formulas.
    FormulaId
}
id! {
    /// A node's position in its [`Formula`](crate::Formula).
    NodeId
}
