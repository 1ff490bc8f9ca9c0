//! Prints a rank's table, for `hocket compile --emit table`.
//!
//! The text is decoded from the entries themselves, in the way in which a kernel reads them, so it
//! also shows any mistake of the encoder's. `docs/schedules.md` describes the text.

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;
use strum::VariantArray;

use super::entry::{Entry, EntryKind, PAGE_ENTRIES, flags};
use super::program::RankProgram;
use super::routing::RoutedEntry;
use super::shape::Walk;
use crate::{Area, Place, Presence, Rank};

impl RankProgram {
    /// Returns the table as text, with a numbered line for each entry.
    pub fn print_table(&self) -> String {
        let domain = self.domains.beside(self.rank, self.collective.ranks).collect_vec();
        let own_position = domain.partition_point(|&rank| rank < self.rank) as u32;
        Listing { program: self, domain, own_position }.to_string()
    }
}

struct Listing<'a> {
    program: &'a RankProgram,
    /// The ranks of the table's domain in order, and the position of the table's rank among them.
    domain: Vec<Rank>,
    own_position: u32,
}

impl Display for Listing<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let RankProgram { name, rank, table, lanes, shape, .. } = self.program;
        let walk = if matches!(shape.walk(), Walk::Unrolled(_)) { "unrolled" } else { "looped" };
        writeln!(f, "table of {name} for rank {rank}: {} entries, {walk}", table.len())?;
        let directory = table[..*lanes as usize].iter().map(|entry| {
            let (start, body) = (entry.distance as usize, (entry.distance + entry.index) as usize);
            (start..body, body..body + entry.detail as usize)
        });
        for (lane, (peers, body)) in directory.clone().enumerate() {
            self.line(f, lane, &format!("lane {lane}: peers {peers:?}, stages {body:?}"), &[])?;
        }
        for (lane, (peers, body)) in directory.enumerate() {
            writeln!(f, "lane {lane}")?;
            for at in peers {
                let notes = set_flags(table[at], &[(flags::AGREE_FIRST, "agree first")]);
                self.line(f, at, &format!("peer: rank {}", table[at].index), &notes)?;
            }
            let mut at = body.start;
            while at < body.end {
                let ends_page = table[at].tag & flags::ENDS_PAGE != 0;
                at = self.stage(f, at)?;
                if ends_page {
                    at = body.start + (at - body.start).next_multiple_of(PAGE_ENTRIES);
                }
            }
        }
        Ok(())
    }
}

impl Listing<'_> {
    /// Writes the stage whose header is entry `start`, and returns the number of the next entry.
    fn stage(&self, f: &mut Formatter<'_>, start: usize) -> Result<usize, fmt::Error> {
        let header = self.program.table[start];
        let halves = |word: u32| ((word & 0xffff) as usize, (word >> 16) as usize);
        let ((waits, signals), (sources, destinations)) =
            (halves(header.distance), halves(header.detail));
        let notes = set_flags(
            header,
            &[
                (flags::BARRIER, "barrier"),
                (flags::FLUSHES, "flush"),
                (flags::POSTS_MOVES, "network moves"),
                (flags::FENCES, "fence"),
                (flags::POSTS_SIGNALS, "network signals"),
                (flags::ONLY_CREDITS, "only credits"),
                (flags::ENDS_PAGE, "ends page"),
            ],
        );
        let counts = format!("stage: waits {waits}, moves {}, signals {signals}", header.index);
        self.line(f, start, &counts, &notes)?;

        let mut entries = start + 1..;
        entries.by_ref().take(waits).try_for_each(|at| self.wait(f, at))?;
        let is_posted = header.tag & flags::POSTS_MOVES != 0;
        for _ in 0..header.index {
            for (position, at) in entries.by_ref().take(sources).enumerate() {
                let notes = match position {
                    0 => first_source_notes(self.program.table[at], sources, is_posted),
                    _ => Vec::new(),
                };
                self.place(f, at, "read", notes)?;
            }
            for at in entries.by_ref().take(destinations) {
                let notes =
                    set_flags(self.program.table[at], &[(flags::MULTICAST_TO, "multicast")]);
                self.place(f, at, "write", notes)?;
            }
        }
        entries.by_ref().take(signals).try_for_each(|at| self.signal(f, at))?;
        Ok(entries.start)
    }

    fn wait(&self, f: &mut Formatter<'_>, at: usize) -> fmt::Result {
        let entry @ Entry { tag, index: rank, detail: step, .. } = self.program.table[at];
        let text = match tag & flags::KIND == EntryKind::Agree as u32 {
            true => format!("  agree with rank {rank}"),
            false => {
                format!("  wait for rank {rank}, lane {}, step {step}", tag >> flags::LANE_SHIFT)
            }
        };
        let names = [
            (flags::AWAITS_CREDIT, "credit"),
            (flags::LAST_TILE, "last tile"),
            (flags::FROM_NETWORK, "network"),
        ];
        self.line(f, at, &text, &set_flags(entry, &names))
    }

    fn signal(&self, f: &mut Formatter<'_>, at: usize) -> fmt::Result {
        let entry = self.program.table[at];
        let text = format!("  signal step {} to rank {}", entry.detail, self.owner(entry));
        self.line(f, at, &text, &set_flags(entry, &[(flags::GIVES_CREDIT, "credit")]))
    }

    fn place(
        &self,
        f: &mut Formatter<'_>,
        at: usize,
        verb: &str,
        mut notes: Vec<String>,
    ) -> fmt::Result {
        let (mut entry, signature) = (self.program.table[at], self.program.collective.signature());
        if self.program.shape.is_routed() {
            let Presence { home, routed_to } = RoutedEntry::take(&mut entry);
            let ranks = routed_to.map(|it| format!(" for ranks {} to {}", it.first, it.last));
            notes.push(format!("tokens of rank {home}{}", ranks.unwrap_or_default()));
        }
        let area = Area::VARIANTS[(entry.tag & flags::KIND) as usize];
        let [mut index, piece] =
            [entry.index, entry.detail].map(|word| word & ((1 << flags::TYPED_SHIFT) - 1));
        if let Some(signature) = signature.filter(|_| area.is_callers()) {
            let first = if area == Area::Input { 0 } else { signature.inputs.len() };
            let operand = (entry.index >> flags::TYPED_SHIFT) as usize - first;
            index += signature.side(area).nth(operand).map_or(0, |(_, parts)| parts.start);
        }
        let chunk = if area.is_callers() { index * self.program.pieces + piece } else { index };
        if !area.is_callers() && self.program.pieces > 1 {
            notes.push(format!("piece {piece}"));
        }
        let place = Place { area, rank: self.owner(entry), chunk };
        self.line(f, at, &format!("  {verb} {place}"), &notes)
    }

    /// Returns the rank in whose memory the place or the counter of `entry` lies.
    fn owner(&self, entry: Entry) -> Rank {
        match entry.tag & flags::REMOTE {
            0 => self.domain[self.own_position.wrapping_add(entry.distance) as usize],
            _ => Rank(entry.distance),
        }
    }

    fn line(&self, f: &mut Formatter<'_>, at: usize, text: &str, notes: &[String]) -> fmt::Result {
        write!(f, "{at:4}  {text}")?;
        if !notes.is_empty() {
            write!(f, " ({})", notes.join(", "))?;
        }
        // A source line is shown only where it differs from that of the entry before.
        let origin = |at| self.program.blame(at).1;
        match origin(at).filter(|own| at.checked_sub(1).and_then(origin).as_ref() != Some(own)) {
            Some(origin) => writeln!(f, "  # {origin}"),
            None => writeln!(f),
        }
    }
}

/// Returns the notes on a whole move, whose flags are stored in the move's first source.
fn first_source_notes(entry: Entry, sources: usize, is_posted: bool) -> Vec<String> {
    let names = [(flags::MULTICAST_FROM, "multicast"), (flags::COMPLETES, "completes")];
    let mut notes = set_flags(entry, &names);
    if is_posted {
        let slots = (entry.tag >> flags::MORE_SLOTS_SHIFT) + 1;
        notes.extend((slots > 1).then(|| format!("{slots} slots")));
    } else {
        let turn = sources - 1 - (entry.tag >> flags::LAST_TURN_SHIFT) as usize;
        notes.extend((turn + 1 != sources).then(|| format!("last source is operand {turn}")));
    }
    notes
}

fn set_flags(entry: Entry, names: &[(u32, &str)]) -> Vec<String> {
    names.iter().filter(|&(flag, _)| entry.tag & flag != 0).map(|&(_, name)| name.into()).collect()
}
