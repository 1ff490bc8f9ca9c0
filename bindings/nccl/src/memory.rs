//! Converts the program's pointers to the runtime's views. A pointer into a window becomes a view
//! of that window, and any other pointer becomes a view of a plain buffer.

use std::sync::Arc;

use hocket_engine::{Buffer, Communicator, DataType, Error, View};
use hocket_runtime::interop::{Embedded, agree};

use crate::bytes::Bytes;
use crate::device::{Handles, Teams, abi};
use crate::failure::{Outcome, invalid, misuse};
use crate::windows::{self, Validity, WindowId, Windows};

pub struct Memory {
    /// One plain buffer that covers the whole address space.
    everywhere: Buffer,
    /// The communicator's windows, with the newest first.
    windows: Vec<Window>,
    registered: Arc<Windows>,
    handles: Handles,
    teams: Arc<Teams>,
}

struct Window {
    id: WindowId,
    start: u64,
    /// The window's validity at the start of the current call. This is a copy, because the value
    /// must not change during a call.
    validity: Validity,
    /// Whether the program has promised that all ranks use the window at equal offsets.
    is_symmetric: bool,
    /// The runtime's mapping of the same memory at other addresses, or the reason why the memory
    /// could not be shared with the peers.
    buffer: Result<Buffer, String>,
}

impl Window {
    fn view(&self, bytes: Bytes, data_type: DataType) -> Option<View<'_>> {
        (self.validity == Validity::Current).then_some(())?;
        let (offset, len) = (bytes.start.checked_sub(self.start)?, bytes.len as usize);
        self.buffer.as_ref().ok()?.elements_at(offset, data_type, len / data_type.bytes())
    }
}

impl Memory {
    pub fn new(communicator: &Communicator, registered: Arc<Windows>, teams: Arc<Teams>) -> Self {
        // SAFETY: only the ranges that the program passes to calls are accessed, and the program
        // guarantees that those are valid.
        let everywhere = unsafe { communicator.adopt(0, DataType::U8, usize::MAX, ()) };
        Self { everywhere, windows: Vec::new(), registered, handles: Handles::default(), teams }
    }

    pub fn teams(&self) -> &Teams {
        &self.teams
    }

    /// The address of the table in which kernels look up windows.
    pub fn window_table(&self) -> u64 {
        self.handles.table()
    }

    /// Returns the handle of a window that is about to be [registered](Self::register).
    pub fn add_window(&mut self, communicator: &Embedded, bytes: Bytes) -> Result<WindowId, Error> {
        let id = self.handles.unused(communicator, &self.registered)?;
        // Another thread may just have deregistered the handle's previous window.
        self.windows.retain(|window| window.id != id);
        self.registered.add(id, bytes);
        Ok(id)
    }

    pub fn remove_window(&mut self, id: WindowId) {
        self.registered.remove(id).ok();
        self.catch_up();
    }

    /// Registers memory as a window. All ranks call this together. Memory that cannot be shared is
    /// still accepted, and is used as a plain buffer. Returns what kernels know of the window.
    ///
    /// # Safety
    /// The memory stays allocated until it is deregistered.
    pub unsafe fn register(
        &mut self,
        communicator: &mut Embedded,
        id: WindowId,
        Bytes { start, len }: Bytes,
        is_symmetric: bool,
    ) -> Outcome<abi::Window> {
        let lens = communicator.host_group().allgather("register a window", &len);
        let shortest = lens.map_err(Error::from)?.into_iter().min().unwrap_or(len);
        // SAFETY: the caller's promise.
        let buffer =
            match unsafe { communicator.register(start, DataType::U8, shortest as usize, ()) } {
                Err(why) if why.allows_fallback() => {
                    tracing::warn!("a window's memory is used as a plain buffer: {why}");
                    Err(why.to_string())
                }
                buffer => Ok(buffer?),
            };
        let mapping = buffer.as_ref().ok().and_then(|it| communicator.mapping(it.view()));
        self.registered.set_mapping(id, mapping);
        self.keep(Window { id, start, validity: Validity::Current, is_symmetric, buffer });
        let (parts, bytes) =
            ((&*communicator, &*self.teams, &*self.registered), Bytes { start, len });
        let window = self.handles.describe(parts, (id, bytes), mapping.as_ref());
        // A peer's kernel may use the window as soon as that peer has returned.
        let outcome = window.as_ref().map(drop).map_err(Clone::clone);
        Ok(agree(communicator.host_group(), "describe a window", outcome).and(window)?)
    }

    fn keep(&mut self, window: Window) {
        self.windows.insert(0, window);
        // The program may have deregistered or freed the window while it was being created.
        self.review();
    }

    /// Drops the windows that the program has deregistered or freed. This never waits.
    pub fn catch_up(&mut self) {
        if self.registered.take_change() {
            self.review();
        }
    }

    fn review(&mut self) {
        self.windows.retain_mut(|window| {
            window.validity = self.registered.validity(window.id);
            window.validity != Validity::Freed
        });
    }

    fn window(&self, id: WindowId) -> Outcome<&Window> {
        self.windows.iter().find(|window| window.id == id).map_or_else(windows::unknown, Ok)
    }

    pub fn plain(&self, bytes: Bytes, data_type: DataType) -> View<'_> {
        let len = bytes.len as usize / data_type.bytes();
        self.everywhere.elements_at(bytes.start, data_type, len).expect("the buffer was checked")
    }

    /// The views of a collective's input and output.
    ///
    /// A window is mapped at other addresses than those that the program uses. So two buffers that
    /// overlap must either both use the same window or both be plain. Otherwise their views would
    /// not overlap.
    pub fn operands(
        &self,
        buffers: [Option<Bytes>; 2],
        data_type: DataType,
    ) -> [Option<View<'_>>; 2] {
        let both = match buffers {
            [Some(a), Some(b)] if a.overlaps(b) => {
                let start = a.start.min(b.start);
                Some(Bytes { start, len: a.end().max(b.end()) - start })
            }
            _ => None,
        };
        let view = |bytes: Bytes| {
            let holds = |window: &&Window| {
                window.is_symmetric && window.view(both.unwrap_or(bytes), data_type).is_some()
            };
            let shared = self.windows.iter().find(holds).and_then(|it| it.view(bytes, data_type));
            shared.unwrap_or_else(|| self.plain(bytes, data_type))
        };
        [buffers[0].map(view), buffers[1].map(view)]
    }

    /// The views of a put's source and destination. The source is looked up in the windows too,
    /// because a put over a network can read only from a window.
    pub fn ends(&self, from: Bytes, to: WindowId, offset: u64) -> Outcome<[View<'_>; 2]> {
        let source = self.windows.iter().find_map(|window| window.view(from, DataType::U8));
        let source = source.unwrap_or_else(|| self.plain(from, DataType::U8));
        match &self.window(to)?.buffer {
            Err(why) => misuse(format!("peers cannot reach this window: {why}")),
            Ok(buffer) => match buffer.elements_at(offset, DataType::U8, from.len as usize) {
                Some(destination) => Ok([source, destination]),
                None => invalid(format!("{} bytes at {offset} do not fit in the window", from.len)),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use hocket_engine::{Backend, Config, Library};

    use super::*;

    /// The CPU cannot register existing memory as a window, so this test's windows are only ranges
    /// of addresses.
    #[test]
    fn an_address_leads_only_to_the_newest_window_that_is_current() {
        let mut config = Config::default();
        config.backend = Backend::Cpu;
        let communicator =
            Embedded::from(Library::new().communicators(1, &config).unwrap().remove(0));
        let teams = Teams::new(communicator.rank(), communicator.hardware(), communicator.reach());
        let registered = Arc::<Windows>::default();
        let mut memory = Memory::new(&communicator, registered.clone(), teams.into());
        let register = |memory: &mut Memory, start, len, mapped_at| {
            // SAFETY: no call is made.
            let buffer = Ok(unsafe { communicator.adopt(mapped_at, DataType::U8, len, ()) });
            let id = memory.add_window(&communicator, Bytes { start, len: len as u64 }).unwrap();
            let validity = Validity::Current;
            memory.keep(Window { id, start, validity, is_symmetric: true, buffer });
            id
        };
        let at = |start| Bytes { start, len: 8 };
        let found = |memory: &mut Memory| {
            memory.catch_up();
            [100, 150].map(|start| {
                memory.operands([Some(at(start)), None], DataType::U8)[0].unwrap().address()
            })
        };

        let old = register(&mut memory, 100, 100, 1000);
        let new = register(&mut memory, 100, 20, 2000);
        assert_eq!(found(&mut memory), [2000, 1050]);
        registered.demote(at(150), Validity::Superseded);
        assert_eq!(found(&mut memory), [2000, 150]);
        let ends = memory.ends(at(150), old, 4).unwrap();
        assert_eq!(ends.map(|view| view.address()), [150, 1004]);

        registered.remove(new).unwrap();
        assert_eq!(found(&mut memory), [100, 150]);
        register(&mut memory, 140, 20, 3000);
        assert_eq!(found(&mut memory), [100, 3010]);
        registered.demote(at(150), Validity::Freed);
        assert_eq!(found(&mut memory), [100, 150]);
        assert!(memory.windows.is_empty() && registered.remove(old).is_ok());
    }
}
