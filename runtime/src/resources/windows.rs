//! Registered buffers, which all ranks make together.

use std::sync::Arc;

use hocket_plan::{DataType, NicReach};

use super::shared::Resources;
use crate::calls::{Buffer, Window, bytes_of};
use crate::device::{Memory, Owner, Sharing};
use crate::error::Result;
use crate::gin::WindowList;
use crate::team::first_that_works;

/// Makes a communicator's windows, and numbers them.
///
/// Between GPUs that lack peer access, no rank can address another's memory. There the methods
/// return plain buffers.
#[derive(Default)]
pub struct Windows {
    count: u32,
    list: WindowList,
}

impl Windows {
    pub fn list(&self) -> &WindowList {
        &self.list
    }

    /// A number for a region of the network. All ranks take their numbers together.
    pub fn new_number(&mut self) -> u32 {
        self.count += 1;
        self.count
    }

    /// Makes a window in new memory.
    pub fn allocate(
        &mut self,
        resources: &Resources,
        data_type: DataType,
        len: usize,
    ) -> Result<Buffer> {
        let (device, bytes) = (resources.device(), bytes_of(data_type, len)?);
        if resources.is_staged_through_host() {
            return Ok(Buffer::new(device.clone(), device.allocate(bytes)?, None, data_type, len));
        }
        let make = |&sharing: &Sharing| device.window(resources.team(), bytes, sharing);
        let memory = shared_in_best_way(resources, make)?;
        self.publish(resources, memory, data_type, len)
    }

    /// Makes a window of the elements at `address`, which `owner` keeps alive.
    pub fn register(
        &mut self,
        resources: &Resources,
        (address, owner): (u64, Owner),
        data_type: DataType,
        len: usize,
    ) -> Result<Buffer> {
        let own = Memory::new(address, bytes_of(data_type, len)?, owner);
        if resources.is_staged_through_host() {
            return Ok(Buffer::new(resources.device().clone(), own, None, data_type, len));
        }
        let make =
            |&sharing: &Sharing| resources.device().register(resources.team(), &own, sharing);
        let window = shared_in_best_way(resources, make)?;
        let memory = Memory { owner: Arc::new((window.owner, own)), ..window };
        self.publish(resources, memory, data_type, len)
    }

    /// Gives a window its number, and registers it with the network.
    fn publish(
        &mut self,
        resources: &Resources,
        memory: Memory,
        data_type: DataType,
        len: usize,
    ) -> Result<Buffer> {
        let (group, device) = (resources.group(), resources.device());
        let (number, lease) = (self.new_number(), Arc::new(()));
        self.list.add(number, &memory, Arc::downgrade(&lease));
        if let Some(gin) = resources.gin()
            && resources.hardware().nic_reach >= NicReach::Windows
        {
            gin.register(group, device, number, &memory, Some(Arc::downgrade(&lease)))?;
            gin.deregister_dropped(device);
        }
        let is_multicast = memory.multicast != 0;
        let window = Window { group: group.id(), number, is_multicast, _lease: lease };
        Ok(Buffer::new(device.clone(), memory, Some(window), data_type, len))
    }
}

/// Makes a window as the workspace was made, but without multicast if the switch cannot take it.
fn shared_in_best_way(
    resources: &Resources,
    make: impl FnMut(&Sharing) -> Result<Memory>,
) -> Result<Memory> {
    let ways = match resources.sharing() {
        Sharing::Multicast => &[Sharing::Multicast, Sharing::Gpu][..],
        only => &[only],
    };
    first_that_works(resources.rank(), ways.iter().copied(), Sharing::to_string, make)
}
