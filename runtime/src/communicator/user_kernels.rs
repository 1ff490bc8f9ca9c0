//! What a library needs in order to let a program's own kernels reach the other ranks.

use hocket_plan::NicReach;
use hocket_plan::abi::{BoundCall, CollectiveLaunch};

use super::interop::{Allocation, Embedded};
use crate::calls::{Arguments, Call, View};
use crate::device::Memory;
use crate::error::{Result, usage};
use crate::gin::{Queues, Surroundings, UserProxy};

/// Where kernels find the copies of a window.
#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    /// The address of this rank's copy.
    pub address: u64,
    /// The length of each copy.
    pub bytes: u64,
    /// The distance to the next rank's copy in the domain. For a window that was made by
    /// [`crate::Communicator::register`], this is a multiple of 4 GiB.
    pub stride: u64,
    /// The multicast address of all copies in the domain, or zero.
    pub multicast: u64,
    /// The number by which a request to a [`UserProxy`] names the window.
    pub number: u32,
}

/// What a communicator offers to a program's kernels.
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    /// Whether kernels can address the windows of their domain.
    pub has_windows: bool,
    /// Whether a [`UserProxy`] can reach the windows of all ranks.
    pub has_proxy: bool,
    /// The multicast address of the communicator's own memory, or zero if it has no switch.
    pub multicast: u64,
    /// The address of a word in host memory that is not zero once the communicator has failed.
    pub abort_word: u64,
}

impl Embedded {
    /// What the program's kernels can do with this communicator.
    pub fn reach(&self) -> Reach {
        let (resources, hardware) = (&self.resources, self.hardware());
        let has_windows = hardware.gpus > 0 && !resources.is_staged_through_host();
        let crosses = hardware.domains.is_whole() || hardware.nic_reach >= NicReach::Windows;
        Reach {
            has_windows,
            has_proxy: has_windows && crosses,
            multicast: resources.workspace().multicast,
            abort_word: resources.status().abort_address(),
        }
    }

    /// The mapping of the whole buffer that `view` lies in, if that is a window of this
    /// communicator.
    pub fn mapping(&self, view: View) -> Option<Mapping> {
        let (number, memory) = (view.window_in(self.resources.team())?.number, view.memory());
        let Memory { address, bytes, stride, multicast, .. } = *memory;
        Some(Mapping { address, bytes, stride, multicast, number })
    }

    /// Overwrites the start of a view. Unlike [`View::write`], this waits for no call on the
    /// program's streams, and works during a capture.
    pub fn write_now(&self, view: View, data: &[u8]) -> Result<()> {
        assert!(data.len() <= view.bytes());
        // SAFETY: the bytes are inside the view.
        unsafe { self.resources.device().write_now(view.address(), data) }
    }

    /// Allocates zeroed memory that both the host and the rank's kernels can address.
    pub fn allocate_in_host(&self, bytes: u64) -> Result<Allocation> {
        self.resources.device().allocate_in_host(bytes).map(Allocation)
    }

    /// Starts a proxy for the requests of the program's kernels. All ranks call this together, with
    /// the same number of contexts. The proxy must be dropped before the communicator.
    pub fn start_proxy(&mut self, queues: Box<dyn Queues>, contexts: u32) -> Result<UserProxy> {
        self.health()?;
        if !self.reach().has_proxy {
            return usage("the network does not reach the GPUs' windows");
        }
        let (region, resources) = (self.windows.new_number(), &self.resources);
        let surroundings = Surroundings {
            team: resources.team(),
            device: resources.device(),
            status: resources.status(),
            windows: self.windows.list().clone(),
            gin: resources.gin().map(|gin| (gin, region)),
        };
        UserProxy::start(surroundings, queues, contexts)
    }

    /// Prepares a call that a device function will run, with at most `blocks` blocks and slices of
    /// `slice` elements. The result stays valid for as long as the communicator and the buffers do.
    pub fn bind(
        &mut self,
        call: &Call,
        buffers: [Option<View>; 2],
        blocks: u32,
        slice: usize,
    ) -> Result<BoundCall> {
        let Some(stream) = self.stream() else { return usage("a device function needs a GPU") };
        let mut launch = CollectiveLaunch::default();
        let plan = self.prepare(&call.bound(), buffers, &Arguments::default(), &mut launch)?;
        let mut bound =
            self.plans[plan].bind(&self.resources, &launch.work, (blocks, slice as u64))?;
        if let Some(gin) = self.resources.gin() {
            bound.work = gin.add_to_function(bound.work);
            gin.watch_rings(&bound.work);
        }
        // The table has been uploaded on this stream, and the program's kernel may run on any.
        stream.synchronize().map(|()| bound)
    }

    /// Waits for the program's own kernels, which may still need this rank's proxies.
    pub fn await_kernels(&self) -> Result<()> {
        self.resources.device().await_kernels()
    }

    /// Makes this rank's kernels give up their waits, without telling the other ranks. No more
    /// calls can be made.
    pub fn stop_kernels(&self) {
        self.resources.status().abort();
    }
}
