//! The memory that a communicator's window handles point to, and the table that lists them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use hocket_engine::{Buffer, DataType, Error, Rank};
use hocket_runtime::interop::{Embedded, Mapping};

use super::abi::{Window, WindowTable};
use super::teams::Teams;
use crate::bytes::Bytes;
use crate::windows::{Validity, WindowId, Windows};

/// One link of the table, with the descriptions of its windows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Contents {
    table: WindowTable,
    windows: [Window; WindowTable::ENTRIES],
}

struct Link {
    buffer: Buffer,
    contents: Box<Contents>,
    /// Whether the device has yet to get the latest contents.
    is_stale: bool,
}

#[derive(Default)]
pub struct Handles {
    links: Vec<Link>,
    /// The ranks' distances for each stride, which windows share.
    distances: BTreeMap<u64, Buffer>,
}

impl Link {
    fn ids(&self) -> impl Iterator<Item = WindowId> + use<> {
        let first = self.buffer.view().address() as usize + offset_of!(Contents, windows);
        (first..).step_by(size_of::<Window>()).take(WindowTable::ENTRIES).map(WindowId)
    }
}

impl Handles {
    /// Returns a handle that none of the `windows` has.
    pub fn unused(
        &mut self,
        communicator: &Embedded,
        windows: &Windows,
    ) -> Result<WindowId, Error> {
        if let Some(id) = windows.first_unused(self.links.iter().flat_map(Link::ids)) {
            return Ok(id);
        }
        let buffer = communicator.allocate(DataType::U8, size_of::<Contents>())?;
        if let Some(last) = self.links.last_mut() {
            (last.contents.table.next, last.is_stale) = (buffer.view().address(), true);
        }
        self.links.push(Link { buffer, contents: Box::new(Contents::zeroed()), is_stale: true });
        self.unused(communicator, windows)
    }

    /// The address of the table, once there is a handle.
    pub fn table(&self) -> u64 {
        self.links.first().map_or(0, |link| link.buffer.view().address())
    }

    /// Makes a handle describe a window, and returns the description. Without a `mapping`, a kernel
    /// that uses the handle gets null addresses.
    pub fn describe(
        &mut self,
        (communicator, teams, windows): (&Embedded, &Teams, &Windows),
        (id, bytes): (WindowId, Bytes),
        mapping: Option<&Mapping>,
    ) -> Result<Window, Error> {
        let stride = mapping.map_or(0, |it| it.stride >> 32);
        let window = Window {
            first: mapping.map_or(0, |it| teams.copy_at(it, 0)),
            lsa_rank: teams.lsa.rank,
            rank: teams.world.rank,
            stride: stride as u32,
            multicast_offset: mapping.and_then(|it| teams.multicast_offset(it)).unwrap_or(0),
            numbers: [mapping.map_or(u32::MAX, |it| it.number).into(); 4],
            segment_count: 1,
            distances: self.distances(communicator, teams, stride)?,
            ..Window::default()
        };
        for link in &mut self.links {
            for (index, own) in link.ids().enumerate() {
                let entry = &mut link.contents.table.entries[index];
                if own == id {
                    *entry = [bytes.start, bytes.len, id.0 as u64];
                    (link.contents.windows[index], link.is_stale) = (window, true);
                } else if entry[2] != 0 && windows.validity(own) != Validity::Current {
                    // An old entry matters only once its addresses are in a window again.
                    (*entry, link.is_stale) = ([0; 3], true);
                }
            }
        }
        // A link must be complete before the one before it points there.
        for link in self.links.iter_mut().rev().filter(|link| link.is_stale) {
            communicator.write_now(link.buffer.view(), bytemuck::bytes_of(&*link.contents))?;
            link.is_stale = false;
        }
        Ok(window)
    }

    fn distances(
        &mut self,
        communicator: &Embedded,
        teams: &Teams,
        stride: u64,
    ) -> Result<u64, Error> {
        if let Entry::Vacant(entry) = self.distances.entry(stride) {
            let distance = |rank| teams.position(Rank(rank)).map(|it| (it * stride as i64) as i32);
            let all = (0..communicator.ranks()).map(|rank| distance(rank).unwrap_or(i32::MIN));
            let all: Vec<i32> = all.collect();
            let buffer = communicator.allocate(DataType::I32, all.len())?;
            communicator.write_now(buffer.view(), bytemuck::cast_slice(&all))?;
            entry.insert(buffer);
        }
        Ok(self.distances[&stride].view().address())
    }
}
