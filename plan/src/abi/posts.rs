//! The puts and gets that a step *posts*, which means that it hands them to the network.

use itertools::Itertools;

use crate::{Area, Element, Move, OriginId, Place, Schedule};

/// The most slots that one post can carry. A table has 16 bits for this number.
const MAX_SLOTS: u32 = 1 << 16;

/// One put or get as the network makes it. It can carry the chunks of several moves.
#[derive(Clone, Copy)]
pub struct Post {
    /// The first source.
    pub from: Place,
    /// The first destination.
    pub to: Place,
    /// The number of consecutive slots that the post carries. All slots but the last are sent
    /// whole, including their padding.
    pub slots: u32,
    /// The lowest piece number among the slots. That piece is the longest, so its length suits them
    /// all.
    pub piece: u32,
    /// The type of the chunks.
    pub element: Element,
    /// The source line of the post's first move.
    pub origin: OriginId,
}

impl Post {
    fn is_followed_by(&self, next: &Self) -> bool {
        let follows = |first: Place, next: Place| {
            first.area == Area::Network
                && next == Place { chunk: first.chunk + self.slots, ..first }
        };
        self.slots < MAX_SLOTS
            && self.element == next.element
            && follows(self.from, next.from)
            && follows(self.to, next.to)
    }
}

/// Turns moves that cross the network into posts. Consecutive moves become one post if both their
/// sources and their destinations are consecutive slots of the network's scratch. The slots of
/// a routed schedule are not full, so each of them is a post.
pub fn posts<'a>(
    schedule: &Schedule,
    moves: impl Iterator<Item = &'a Move>,
) -> impl Iterator<Item = Post> {
    let singles = moves.flat_map(|one| {
        let element = schedule.plain_element(one).unwrap_or_default();
        one.to.iter().enumerate().map(move |(position, &to)| {
            let origin = one.origin_of_destination(position);
            Post { from: one.from[0], to, slots: 1, piece: one.piece, element, origin }
        })
    });
    let are_full = !schedule.collective.is_routed();
    singles.coalesce(move |run, next| match are_full && run.is_followed_by(&next) {
        true => Ok(Post { slots: run.slots + 1, piece: run.piece.min(next.piece), ..run }),
        false => Err((run, next)),
    })
}
