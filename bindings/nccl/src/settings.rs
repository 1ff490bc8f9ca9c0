//! A communicator's settings. As in NCCL, an environment variable overrides the corresponding field
//! of an `ncclConfig_t`.

use std::ffi::c_int;
use std::time::Duration;

use hocket_engine::{Backend, Config, Hardware, Tuning};
use hocket_runtime::Kernels;

use crate::abi::{self, Optional};
use crate::algorithms::Algorithms;
use crate::failure::{Outcome, invalid};
use crate::transports;
use crate::variables::{self, bit, flag, number, parsed, text};

/// The default limit on a launch's blocks, which is the same as NCCL's. It leaves most of a GPU to
/// the program, and leaves room for other communicators.
const USUAL_MAX_BLOCKS: u32 = 32;

#[derive(Clone)]
pub struct Settings {
    pub config: Config,
    pub is_blocking: bool,
    pub orders_graphs: bool,
    /// Whether collectives make use of symmetric windows.
    pub uses_windows: bool,
    /// The number of contexts for one-sided calls, and the number of signals in each.
    pub signal_contexts: u32,
    pub signals: u32,
    pub blocks: Blocks,
    /// The part of `blocks` that comes from environment variables. It also overrides a call's
    /// config.
    overriding_blocks: Blocks,
    pub name: String,
    pub algorithms: Algorithms,
    /// The algorithms that `HOCKET_SELECT` names. Each of them runs all calls of its collective.
    pub selected: Vec<String>,
}

/// The requested number of blocks, cluster size and CTA policy of launches. As in NCCL, the numbers
/// are clamped to what the GPU can do.
#[derive(Clone, Copy, Default)]
pub struct Blocks {
    min: Option<u32>,
    max: Option<u32>,
    cluster: Option<u32>,
    prefers_none: Option<bool>,
}

fn field<T: TryFrom<c_int>>(value: Optional, name: &str) -> Outcome<Option<T>> {
    let convert =
        |value| T::try_from(value).or_else(|_| invalid(format!("{name} cannot be {value}")));
    value.get().map(convert).transpose()
}

impl Blocks {
    pub fn new([min, max, cluster, policy]: [Optional; 4]) -> Outcome<Self> {
        let own = Self {
            min: field(min, "minCTAs")?,
            max: field(max, "maxCTAs")?,
            cluster: field(cluster, "cgaClusterSize")?,
            prefers_none: policy.get().map(|policy| policy & abi::ZERO_BLOCKS_POLICY != 0),
        };
        match own.max {
            Some(0) => invalid("maxCTAs cannot be 0"),
            Some(max) if own.min > own.max => invalid(format!("minCTAs is above maxCTAs, {max}")),
            _ => Ok(own),
        }
    }

    fn from_variables() -> Self {
        let count = |name, least| {
            number(name, |it| (it >= least).then_some(u32::try_from(it).unwrap_or(u32::MAX)))
        };
        let prefers_none = |policy: &str| {
            let has = |word: &str| policy.split('|').any(|it| it.trim().eq_ignore_ascii_case(word));
            let prefers = policy.starts_with('2') || has("zero");
            let is_other = policy.starts_with(['0', '1']) || has("default") || has("efficiency");
            (prefers || is_other).then_some(prefers)
        };
        Self {
            min: count("NCCL_MIN_CTAS", 1),
            max: count("NCCL_MAX_CTAS", 1),
            cluster: count("NCCL_CGA_CLUSTER_SIZE", 0),
            prefers_none: parsed("NCCL_CTA_POLICY", prefers_none),
        }
    }

    fn or(self, outer: Self) -> Self {
        Self {
            min: self.min.or(outer.min),
            max: self.max.or(outer.max),
            cluster: self.cluster.or(outer.cluster),
            prefers_none: self.prefers_none.or(outer.prefers_none),
        }
    }

    fn budget(self, hardware: &Hardware) -> u32 {
        self.max.unwrap_or(USUAL_MAX_BLOCKS.max(self.min.unwrap_or(0))).min(hardware.blocks)
    }

    /// The tuning for a collective that requests `own`, on a communicator that requests `self`. The
    /// collective cannot have more blocks than its communicator allows.
    fn tuning(self, own: Self, hardware: &Hardware) -> Tuning {
        let (asked, mut tuning) = (own.or(self), Tuning::default());
        let most = self.budget(hardware).min(own.max.unwrap_or(u32::MAX));
        let has_clusters = hardware.capability.is_some_and(|own| own.has_clusters());
        let cluster = asked.cluster.filter(|_| has_clusters).unwrap_or(1).clamp(1, most.min(8));
        tuning.max_blocks = Some(most).filter(|&most| most < hardware.blocks);
        tuning.cluster = Some(1 << cluster.ilog2()).filter(|&cluster| cluster > 1);
        // The blocks are divided equally among lanes and clusters, and rounding the minimum up for
        // that could exceed the maximum. So the minimum is rounded down to a power of two.
        tuning.min_blocks = asked.min.filter(|&min| min > 1).map(|min| 1 << min.min(most).ilog2());
        tuning.zero_sm = asked.prefers_none.filter(|&prefers| prefers);
        tuning
    }

    /// The tuning for sends and receives.
    pub fn transfer_tuning(self, hardware: &Hardware) -> Tuning {
        let mut tuning = Tuning::default();
        tuning.max_blocks = Some(self.budget(hardware)).filter(|&most| most < hardware.blocks);
        tuning
    }
}

impl Settings {
    /// Reads the settings for a rank on `gpu`, or on the CPU if `gpu` is `None`.
    ///
    /// # Safety
    /// `given` is null or an `ncclConfig_t`.
    pub unsafe fn new(gpu: Option<u32>, given: *const abi::Config) -> Outcome<Self> {
        crate::logging::start();
        variables::report_unused();
        let mut config = Config::default();
        config.backend = if gpu.is_some() { Backend::Cuda } else { Backend::Cpu };
        config.gpu = gpu;
        let mut settings = Self {
            config,
            is_blocking: true,
            orders_graphs: true,
            uses_windows: true,
            signal_contexts: 1,
            signals: 1,
            blocks: Blocks::default(),
            overriding_blocks: Blocks::default(),
            name: String::new(),
            algorithms: Algorithms::default(),
            selected: Vec::new(),
        };
        // SAFETY: the caller's promise.
        let network = unsafe {
            let given = abi::Config::read(given)?;
            given.map(|given| settings.apply(&given)).transpose()?;
            given.and_then(|given| abi::string(given.network))
        };
        transports::apply_variables(&mut settings.config, network);
        settings.apply_variables()?;
        tracing::debug!("the settings are {:?}", settings.config);
        Ok(settings)
    }

    /// The tuning for a collective whose config requests `own`.
    pub fn tuning(&self, own: Blocks, hardware: &Hardware) -> Tuning {
        self.blocks.tuning(self.overriding_blocks.or(own), hardware)
    }

    /// The settings for a communicator that is split or shrunk from one with these settings. The
    /// child inherits them if `given` is null.
    ///
    /// # Safety
    /// As for `new`.
    pub unsafe fn of_child(&self, given: *const abi::Config) -> Outcome<Self> {
        match given.is_null() {
            true => Ok(self.clone()),
            // SAFETY: the caller's promise.
            false => unsafe { Self::new(self.config.gpu, given) },
        }
    }

    /// # Safety
    /// Each string in `given` is null or ends in a zero byte.
    unsafe fn apply(&mut self, given: &abi::Config) -> Outcome {
        self.is_blocking = match given.blocking.get() {
            None | Some(1) => true,
            Some(0) => false,
            Some(other) => return invalid(format!("blocking is 0 or 1, not {other}")),
        };
        self.orders_graphs = given.graph_usage.get().is_none_or(|mode| mode > 1);
        self.blocks =
            Blocks::new([given.min_blocks, given.max_blocks, given.cluster, given.policy])?;
        self.signal_contexts = field(given.signal_contexts, "numRmaCtx")?.unwrap_or(1);
        self.signals = field(given.signals, "numRmaSig")?.unwrap_or(1);
        self.config.nvls = given.nvls_mode.get().is_none_or(|mode| mode == 0);
        let class = given.traffic_class.get().and_then(|class| u8::try_from(class).ok());
        self.config.network.traffic_class = class.unwrap_or(0);
        // Within an InfiniBand subnet, only the service level distinguishes classes of traffic. So
        // the traffic class also sets the service level.
        self.config.network.service_level = class.filter(|&level| level < 16).unwrap_or(0);
        // SAFETY: the caller's promise.
        self.name = unsafe { abi::string(given.name) }.unwrap_or_default();
        Ok(())
    }

    fn apply_variables(&mut self) -> Outcome {
        self.is_blocking = bit("NCCL_COMM_BLOCKING").unwrap_or(self.is_blocking);
        self.orders_graphs = bit("NCCL_GRAPH_MIXING_SUPPORT").unwrap_or(self.orders_graphs);
        self.uses_windows = flag("NCCL_WIN_ENABLE").unwrap_or(true);
        let contexts = number("NCCL_NUM_RMA_CTX", |count| u32::try_from(count).ok());
        self.signal_contexts = contexts.unwrap_or(self.signal_contexts);
        self.config.signals = self.signal_contexts.saturating_mul(self.signals).max(1);
        self.overriding_blocks = Blocks::from_variables();
        self.blocks = self.overriding_blocks.or(self.blocks);
        self.config.function_blocks = self.blocks.max.unwrap_or(0);
        self.algorithms = Algorithms::parse(&text("NCCL_ALGO").unwrap_or_default())?;
        self.config.nvls &= self.algorithms.allows_switch();
        self.config.prefers_invariant = self.algorithms.wants_invariance();
        let names = text("HOCKET_SELECT").unwrap_or_default();
        self.selected =
            names.split(',').map(str::trim).filter(|it| !it.is_empty()).map(Into::into).collect();
        self.config.timeout = timeout()?;
        self.config.kernels = text("HOCKET_KERNELS").map_or(Ok(Kernels::Background), |name| {
            let wrong =
                |_| invalid(format!("HOCKET_KERNELS is background, wait or general, not `{name}`"));
            name.parse().or_else(wrong)
        })?;
        Ok(())
    }
}

fn timeout() -> Outcome<Option<Duration>> {
    let Some(text) = text("HOCKET_TIMEOUT") else { return Ok(None) };
    match text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) {
        Some(timeout) => Ok(Some(timeout).filter(|timeout| !timeout.is_zero())),
        None => invalid(format!("HOCKET_TIMEOUT is in seconds, and cannot be `{text}`")),
    }
}
