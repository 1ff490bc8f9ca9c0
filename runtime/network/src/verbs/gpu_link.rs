//! A connection whose queues the GPU drives. libmlx5 creates them as it does for the host, and
//! reveals where they are. This has never run on an mlx5 NIC.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use hocket_plan::Rank;
use hocket_plan::abi::{NicQueue, Queue};
use libloading::Library;
use sideway::ibverbs::completion::{BasicCompletionQueue, CompletionQueue};
use sideway::ibverbs::protection_domain::ProtectionDomain;

use super::error::failed;
use super::link::Link;
use super::port::Port;
use crate::{Error, GpuQueue, Result};

/// `mlx5dv_qp`, without the fields that are filled only on request.
#[derive(Default)]
#[repr(C)]
struct RevealedPair {
    record: u64,
    entries: u64,
    entry_slots: u32,
    entry_bytes: u32,
    receive_queue: [u64; 2],
    doorbell: u64,
    doorbell_bytes: u32,
    requested: u64,
}

/// `mlx5dv_cq`.
#[derive(Default)]
#[repr(C)]
struct RevealedCompletions {
    completions: u64,
    record: u64,
    slots: u32,
    slot_bytes: u32,
    register: u64,
    number: u32,
    requested: u64,
}

/// `MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ`, which are the first two pairs of pointers in an `mlx5dv_obj`.
const PAIR_AND_COMPLETIONS: u64 = 3;

/// libmlx5, which has been found to drive a port.
#[derive(Clone, Copy)]
pub struct Mlx5 {
    reveal: unsafe extern "C" fn(*mut [*mut c_void; 4], u64) -> c_int,
}

impl Mlx5 {
    pub fn of(port: &Port) -> Result<Self> {
        static LIBRARY: LazyLock<std::result::Result<Library, libloading::Error>> =
            // SAFETY: libibverbs loads the same library as its driver.
            LazyLock::new(|| unsafe { Library::new("libmlx5.so.1") });
        let absent = |why: &libloading::Error| Error::System(format!("cannot use libmlx5: {why}"));
        let library = LIBRARY.as_ref().map_err(absent)?;
        // SAFETY: the types are those of `mlx5dv.h`, and the library is never unloaded.
        let (reveal, is_mlx5) = unsafe {
            let drives =
                library.get::<unsafe extern "C" fn(*mut c_void) -> bool>(b"mlx5dv_is_supported");
            let device = port.context.context().as_ref().device;
            (library.get(b"mlx5dv_init_obj"), drives.map_err(|it| absent(&it))?(device.cast()))
        };
        if !is_mlx5 {
            return Err(Error::System(format!("{} is not an mlx5 NIC", port.name)));
        }
        // Queues share doorbells. The host would otherwise write whole entries to a doorbell, in
        // several stores, and a GPU's store could come between them.
        if std::env::var_os("MLX5_SHUT_UP_BF").is_none_or(|value| value == "0") {
            return Err(Error::System("MLX5_SHUT_UP_BF=1 must be set".into()));
        }
        Ok(Self { reveal: *reveal.map_err(|it| absent(&it))? })
    }
}

pub struct GpuLink {
    link: Arc<Mutex<Link>>,
    pub queue: GpuQueue,
}

impl GpuLink {
    pub fn new(
        mlx5: Mlx5,
        port: &Port,
        domain: &Arc<ProtectionDomain>,
        peer: Rank,
    ) -> Result<Self> {
        let mut builder = port.context.create_cq_builder();
        let built = builder.setup_cqe(Queue::DEPTH as u32).build();
        let completions: Arc<BasicCompletionQueue> =
            built.map_err(failed("create a completion queue"))?;
        let link = Link::new(port, domain, &completions, peer)?;
        let (mut pair, mut found) = (RevealedPair::default(), RevealedCompletions::default());
        // SAFETY: both queues are alive, and the library fills only the two structures.
        let code = unsafe {
            let mut objects = [
                link.as_raw().cast(),
                (&raw mut pair).cast(),
                completions.cq().as_ptr().cast(),
                (&raw mut found).cast(),
            ];
            (mlx5.reveal)(&raw mut objects, PAIR_AND_COMPLETIONS)
        };
        if code != 0 {
            return Err(failed("reveal a queue")(std::io::Error::from_raw_os_error(code.abs())));
        }
        if [pair.entry_bytes, found.slot_bytes].map(u64::from) != [NicQueue::SLOT_BYTES; 2] {
            return Err(Error::System(
                "completions must have 64 bytes; set MLX5_CQE_SIZE=64".into(),
            ));
        }
        let layout = NicQueue {
            number: link.connect_info().queue_pair.into(),
            entries: pair.entries,
            entry_slots: pair.entry_slots.into(),
            completions: found.completions,
            completion_slots: found.slots.into(),
            posted_record: pair.record,
            completed_record: found.record,
            doorbell: pair.doorbell,
        };
        let link = Arc::new(Mutex::new(link));
        // SAFETY: the link owns its queue pair, and that owns its completion queue.
        Ok(Self { queue: unsafe { GpuQueue::mlx5(&port.name, layout, link.clone()) }, link })
    }

    pub fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock().expect("nothing panics under it")
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::gpu_queue::{OUTCOME, SYNDROME, VENDOR_CODE};

    #[test]
    fn the_structures_are_those_of_rdma_core() {
        if !std::path::Path::new("/usr/include/infiniband/mlx5dv.h").exists() {
            hocket_testing::ignore("libibverbs-dev is not installed");
        }
        let offsets = [
            ("mlx5dv_qp, dbrec", offset_of!(RevealedPair, record)),
            ("mlx5dv_qp, sq.buf", offset_of!(RevealedPair, entries)),
            ("mlx5dv_qp, sq.wqe_cnt", offset_of!(RevealedPair, entry_slots)),
            ("mlx5dv_qp, sq.stride", offset_of!(RevealedPair, entry_bytes)),
            ("mlx5dv_qp, bf.reg", offset_of!(RevealedPair, doorbell)),
            ("mlx5dv_qp, comp_mask", offset_of!(RevealedPair, requested)),
            ("mlx5dv_cq, buf", offset_of!(RevealedCompletions, completions)),
            ("mlx5dv_cq, dbrec", offset_of!(RevealedCompletions, record)),
            ("mlx5dv_cq, cqe_cnt", offset_of!(RevealedCompletions, slots)),
            ("mlx5dv_cq, cqe_size", offset_of!(RevealedCompletions, slot_bytes)),
            ("mlx5dv_cq, comp_mask", offset_of!(RevealedCompletions, requested)),
            ("mlx5dv_obj, cq.out", 24),
            ("mlx5_err_cqe, vendor_err_synd", VENDOR_CODE as usize),
            ("mlx5_err_cqe, syndrome", SYNDROME as usize),
            ("mlx5_cqe64, op_own", OUTCOME as usize),
        ];
        let claims = offsets.map(|(field, at)| format!("offsetof(struct {field}) == {at}"));
        let kinds = format!("(MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ) == {PAIR_AND_COMPLETIONS}");
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-include", "infiniband/mlx5dv.h", "-x", "c", "-"]);
        let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
        for claim in claims.iter().chain([&kinds]) {
            writeln!(compiler.stdin.as_ref().unwrap(), "_Static_assert({claim}, \"{claim}\");")
                .unwrap();
        }
        assert!(compiler.wait().unwrap().success());
    }
}
