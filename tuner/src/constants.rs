//! The constants of the simulator: what it knows about hardware, apart from the nominal rates and
//! latencies that a topology gives.
//!
//! Times are in microseconds, and rates are in GB/s. `docs/simulation.md` says how the values were
//! obtained.

use hocket_plan::Capability;
use hocket_topology::LinkKind;

/// All the constants for one machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Constants {
    /// The constants of the GPU or CPU that runs the ranks.
    pub processor: Processor,
    /// The fractions of their nominal rates that links achieve.
    pub efficiency: Efficiency,
    /// The constants of the proxy thread, which passes puts and gets to the network.
    pub proxy: Proxy,
}

/// The constants of a GPU or of a host's CPU. Several ranks may share one processor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Processor {
    /// The time from the end of one call to the first step of the next.
    pub launch: f64,
    /// The time that each further rank on the same processor adds to `launch`.
    pub shared_launch: f64,
    /// The time that each further rank adds on top of that, if a call uses so many blocks that the
    /// next kernel cannot be loaded while the call runs.
    pub late_launch: f64,
    /// The duration of a call at which half of `late_launch` is hidden. In a longer call the ranks
    /// drift apart, so their launches overlap with each other's work.
    pub launch_overlap: f64,
    /// The time to compute the addresses for a tile.
    pub tile: f64,
    /// The latency of the first memory access in a batch, which is a step's moves of one shape.
    pub batch: f64,
    /// The time from storing a flag until a peer has seen the flag.
    pub flag: f64,
    /// The time from sending a signal until a peer has seen it, including the block barriers on
    /// both sides.
    pub signal: f64,
    /// The time of a memory fence.
    pub fence: f64,
    /// The extra time of a fence if more than two ranks share the processor.
    pub shared_fence: f64,
    /// The rate at which one block reads.
    pub block_read: f64,
    /// The rate at which one block writes.
    pub block_write: f64,
    /// The rate at which one block reads or writes the memory of other GPUs.
    pub block_link: f64,
    /// The total rate at which the processor reads from its cache.
    pub cache_read: f64,
    /// The total rate at which the processor writes to its cache.
    pub cache_write: f64,
    /// The total rate at which the processor reads data that is not in its cache.
    pub memory_read: f64,
    /// The total rate at which the processor writes data that is not in its cache.
    pub memory_write: f64,
    /// The size of a call's data, in megabytes, at which half of the first accesses to the caller's
    /// buffers miss the cache.
    pub cache: f64,
    /// The size of a tile's data, in megabytes, at which half of the other accesses miss the cache.
    pub tile_cache: f64,
    /// The fraction by which a block's time grows if all its accesses miss the cache.
    pub block_miss: f64,
    /// The fraction of a block's own time during which it makes no memory requests.
    pub stall: f64,
    /// The total rate at which the processor reads packets and lines, which may have to be polled
    /// several times.
    pub polled_read: f64,
    /// The total rate at which the processor writes packets and lines.
    pub polled_write: f64,
    /// The memory's time for a byte of packets, relative to its time for a byte of lines.
    pub packet_polling: f64,
    /// A block's time for a byte of packets or lines, relative to its time for a byte of bulk data.
    pub flag_work: f64,
    /// The time that a batch of lines needs to gather each line's words from the threads of a warp.
    pub line_batch: f64,
    /// The extra time of a step that reduces lines.
    pub line_reduction: f64,
    /// How evenly the blocks that share a memory advance: 0 if they are served one after another,
    /// and 1 if they all finish together.
    pub lockstep: f64,
    /// How evenly the blocks that share a link advance, on the same scale as `lockstep`.
    pub link_lockstep: f64,
}

/// The fraction of its nominal rate that each kind of link delivers as data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Efficiency {
    /// NVLink and xGMI.
    pub fabric: f64,
    /// NVLink, for data that a switch reduces or multicasts.
    pub multicast: f64,
    /// PCIe, and the links between CPUs.
    pub bus: f64,
    /// The network.
    pub network: f64,
}

/// The constants of the host thread that serves a rank's puts, gets and signals to other domains.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Proxy {
    /// The time that the proxy adds to the latency of a route.
    pub latency: f64,
    /// The proxy's time for each put or get. Each block issues its own puts and gets.
    pub message: f64,
    /// The rate at which the proxy copies data. It is infinite for RDMA, which needs no copy.
    pub copy: f64,
    /// The rate at which a GPU's block writes to the host memory that the proxy copies from.
    pub staging: f64,
}

impl Constants {
    /// The constants for H100s with RDMA between nodes.
    pub const GPU: Self =
        Self { processor: Processor::H100, efficiency: Efficiency::FITTED, proxy: Proxy::RDMA };

    /// The constants for a machine whose links reach their nominal rates, and on which nothing else
    /// takes any time.
    pub(crate) const IDEAL: Self = Self {
        processor: Processor::FREE,
        efficiency: Efficiency { fabric: 1.0, multicast: 1.0, bus: 1.0, network: 1.0 },
        proxy: Proxy { latency: 0.0, message: 0.0, copy: f64::INFINITY, staging: f64::INFINITY },
    };
}

impl Processor {
    pub(crate) const H100: Self = Self {
        launch: 1.1,
        shared_launch: 0.139,
        late_launch: 0.401,
        launch_overlap: 1.0,
        tile: 0.56,
        batch: 0.16,
        flag: 0.776,
        signal: 0.676,
        fence: 1.37,
        shared_fence: 0.828,
        block_read: 209.0,
        block_write: 77.2,
        block_link: 44.0,
        cache_read: 15800.0,
        cache_write: 6120.0,
        memory_read: 2980.0,
        memory_write: 2940.0,
        cache: 24.5,
        tile_cache: 91.1,
        block_miss: 0.155,
        stall: 0.182,
        polled_read: 3850.0,
        polled_write: 4780.0,
        packet_polling: 1.22,
        flag_work: 1.37,
        line_batch: 0.0435,
        line_reduction: 0.124,
        lockstep: 0.861,
        link_lockstep: 0.33,
    };

    /// The constants for a generation of GPUs. They are the H100's, with the memory's rates and the
    /// cache's size scaled by the data sheet of the generation's usual GPU.
    pub(crate) fn gpu(capability: Capability) -> Self {
        // The memory's rate in GB/s, and the size of the L2 cache in MB.
        let data_sheet = |capability: Capability| match capability.number() {
            ..75 => (900.0, 6.0),        // V100
            75..80 => (320.0, 4.0),      // T4
            80..86 => (2039.0, 40.0),    // A100
            86..89 => (600.0, 6.0),      // A10
            89 => (864.0, 96.0),         // L40S
            90..100 => (3350.0, 50.0),   // H100
            100..120 => (8000.0, 126.0), // B200
            120.. => (1792.0, 128.0),    // RTX PRO 6000
        };
        let (own, fitted) = (data_sheet(capability), data_sheet(Capability::HOPPER));
        let (speed, size, h100) = (own.0 / fitted.0, own.1 / fitted.1, Self::H100);
        Self {
            block_link: if capability >= Capability::BLACKWELL { 55.0 } else { h100.block_link },
            cache_read: h100.cache_read * speed,
            cache_write: h100.cache_write * speed,
            memory_read: h100.memory_read * speed,
            memory_write: h100.memory_write * speed,
            polled_read: h100.polled_read * speed,
            polled_write: h100.polled_write * speed,
            cache: h100.cache * size,
            tile_cache: h100.tile_cache * size,
            ..h100
        }
    }

    pub(crate) const CPU: Self = Self {
        launch: 0.22,
        shared_launch: 0.02,
        tile: 0.3,
        batch: 0.12,
        flag: 0.16,
        signal: 0.16,
        block_read: 63.0,
        block_write: 38.0,
        memory_read: 12.0,
        memory_write: 14.0,
        cache: 42.0,
        tile_cache: 32.0,
        flag_work: 4.0,
        lockstep: 1.0,
        link_lockstep: 1.0,
        ..Self::FREE
    };

    const FREE: Self = Self {
        launch: 0.0,
        shared_launch: 0.0,
        late_launch: 0.0,
        launch_overlap: f64::INFINITY,
        tile: 0.0,
        batch: 0.0,
        flag: 0.0,
        signal: 0.0,
        fence: 0.0,
        shared_fence: 0.0,
        block_read: f64::INFINITY,
        block_write: f64::INFINITY,
        block_link: f64::INFINITY,
        cache_read: f64::INFINITY,
        cache_write: f64::INFINITY,
        memory_read: f64::INFINITY,
        memory_write: f64::INFINITY,
        cache: f64::INFINITY,
        tile_cache: f64::INFINITY,
        block_miss: 0.0,
        stall: 0.0,
        polled_read: f64::INFINITY,
        polled_write: f64::INFINITY,
        packet_polling: 1.0,
        flag_work: 1.0,
        line_batch: 0.0,
        line_reduction: 0.0,
        lockstep: 0.0,
        link_lockstep: 0.0,
    };
}

impl Efficiency {
    const FITTED: Self = Self { fabric: 0.76, multicast: 0.69, bus: 0.85, network: 0.93 };

    pub(crate) fn of(&self, kind: LinkKind) -> f64 {
        match kind {
            LinkKind::Nvlink | LinkKind::Xgmi => self.fabric,
            LinkKind::Pcie | LinkKind::Smp => self.bus,
            LinkKind::Network => self.network,
        }
    }
}

impl Proxy {
    const RDMA: Self =
        Self { latency: 3.0, message: 0.3, copy: f64::INFINITY, staging: f64::INFINITY };
    pub(crate) const TCP: Self = Self { latency: 14.5, message: 10.7, copy: 4.7, staging: 0.77 };
}

/// The microseconds that a byte takes at a rate in GB/s.
pub(crate) fn per_byte(rate: f64) -> f64 {
    1e-3 / rate
}
