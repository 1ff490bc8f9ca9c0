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

            /// The item's position in its list.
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
    /// One of a rank's lanes.
    LaneId
}
id! {
    /// A step's position in its lane.
    StepId
}
id! {
    /// A buffer of a trace.
    BufferId
}
id! {
    /// A source line, as an index into a trace's or a schedule's origins.
    OriginId
}
