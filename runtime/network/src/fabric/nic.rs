//! Opens the libfabric objects that make up one endpoint, and wraps the calls on them.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use rand::TryRng;
use rand::rngs::SysRng;

use super::library::sys::*;
use super::library::{Object, call, text};
use super::offers::Info;
use crate::{Error, Key, Placement, Result};

/// A size that is enough for the address of any provider.
const NAME_BYTES: usize = 256;

/// `FI_OPT_ENDPOINT` and `FI_OPT_CUDA_API_PERMITTED`, which the headers of 1.17 lack.
const CUDA_OPTION: (c_int, c_int) = (0, 10);

/// `FI_MR_DMABUF`, which the headers of 1.17 lack too.
const AS_DMA_BUF: u64 = 1 << 40;

/// `fi_mr_dmabuf`. The region starts `offset` bytes into the dma-buf, which is mapped at `base`.
#[repr(C)]
struct DmaBuf {
    file: c_int,
    offset: u64,
    bytes: usize,
    base: u64,
}

/// A structure followed by zeros. Later versions of the API have appended fields to some
/// structures, and the library uses those fields whichever headers Hocket was built with.
#[derive(Default)]
#[repr(C)]
struct Padded<T>(T, [u64; 8]);

pub const LOCAL_ACCESS: u32 = FI_READ | FI_WRITE;
pub const REMOTE_ACCESS: u32 = FI_REMOTE_READ | FI_REMOTE_WRITE;

/// Registered memory.
pub struct Memory {
    _registration: Object<fid_mr>,
    pub descriptor: *mut c_void,
    pub key: Key,
    address: u64,
    bytes: u64,
}

impl Memory {
    pub fn holds(&self, address: u64, bytes: u32) -> bool {
        let end = address.checked_sub(self.address).and_then(|at| at.checked_add(bytes.into()));
        end.is_some_and(|end| end <= self.bytes)
    }
}

/// One read or write. It may be passed to the provider only if it is within the provider's size
/// limit.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub is_read: bool,
    pub peer: fi_addr_t,
    pub local: u64,
    pub descriptor: *mut c_void,
    pub remote: u64,
    pub token: u64,
    pub bytes: usize,
}

pub enum Completions {
    Done(usize),
    /// The context of an operation that failed, and the reason.
    Failed(*mut c_void, String),
}

/// The libfabric objects of one endpoint. They must be closed in the order of the fields.
pub struct Nic {
    endpoint: Option<Object<fid_ep>>,
    queue: Object<fid_cq>,
    addresses: Object<fid_av>,
    domain: Object<fid_domain>,
    _fabric: Object<fid_fabric>,
    pub info: Info,
    reaches_gpus: bool,
}

/// Tells the provider not to call CUDA, and returns whether it agreed. A CUDA copy could wait for
/// the very kernel that is waiting for the copy's data, which would deadlock.
fn forbid_cuda_calls(endpoint: &Object<fid_ep>) -> bool {
    let ((level, name), is_permitted) = (CUDA_OPTION, false);
    let value = (&raw const is_permitted).cast();
    // SAFETY: the endpoint is open, and the option is a `bool`.
    unsafe { call!(endpoint.raw(), ops.setopt(level, name, value, size_of::<bool>())) == 0 }
}

impl Nic {
    pub fn open(info: Info) -> Result<Self> {
        let library = info.library;
        // SAFETY: the entry is valid, and has all its attributes.
        let fabric = library.open("open the fabric", |out| unsafe {
            (library.fabric)((*info.raw()).fabric_attr, out, null_mut())
        })?;
        // SAFETY: the fabric is open, and was made from this entry.
        let domain = library.open("open the NIC", |out| unsafe {
            call!(fabric.raw(), ops.domain(info.raw(), out, null_mut()))
        })?;
        let mut attributes = fi_av_attr { type_: FI_AV_TABLE, ..Default::default() };
        // SAFETY: the domain is open.
        let addresses = library.open("open an address table", |out| unsafe {
            call!(domain.raw(), ops.av_open(&mut attributes, out, null_mut()))
        })?;
        let (size, format) = (info.queue_length(), FI_CQ_FORMAT_CONTEXT);
        let mut attributes = fi_cq_attr { size, format, ..Default::default() };
        // SAFETY: the domain is open.
        let queue = library.open("open a completion queue", |out| unsafe {
            call!(domain.raw(), ops.cq_open(&mut attributes, out, null_mut()))
        })?;
        // SAFETY: the domain is open, and was made from this entry.
        let endpoint = library.open("open an endpoint", |out| unsafe {
            call!(domain.raw(), ops.endpoint(info.raw(), out, null_mut()))
        })?;
        let reaches_gpus = info.offers_gpus() && forbid_cuda_calls(&endpoint);
        library.check("bind the address table", endpoint.bind(&addresses, 0))?;
        library.check("bind the completion queue", endpoint.bind(&queue, FI_SEND | FI_RECV))?;
        library.check("enable the endpoint", endpoint.enable())?;
        Ok(Self {
            endpoint: Some(endpoint),
            queue,
            addresses,
            domain,
            _fabric: fabric,
            info,
            reaches_gpus,
        })
    }

    /// Closes the endpoint, which is the only way to stop its transfers.
    pub fn stop(&mut self) {
        self.endpoint = None;
    }

    fn endpoint(&self) -> Result<&Object<fid_ep>> {
        self.endpoint.as_ref().ok_or_else(|| {
            Error::System("a region was deregistered in the middle of a transfer".into())
        })
    }

    pub fn name(&self) -> Result<Vec<u8>> {
        let (endpoint, mut name, mut bytes) = (self.endpoint()?, vec![0; NAME_BYTES], NAME_BYTES);
        // SAFETY: the endpoint is open, and `name` has room for `bytes`.
        let status =
            unsafe { call!(endpoint.raw(), cm.getname(name.as_mut_ptr().cast(), &mut bytes)) };
        self.info.library.check("name the endpoint", status)?;
        name.truncate(bytes);
        Ok(name)
    }

    /// Adds a peer's address to the address table. Returns `None` if the provider does not accept
    /// it.
    pub fn resolve(&mut self, name: &[u8]) -> Option<fi_addr_t> {
        // The provider is not told the length. It reads as many bytes as it expects, or a string up
        // to its NUL, so give it an aligned copy that is padded with zeros.
        let mut padded = [0u64; NAME_BYTES / 8 + 1];
        let room = &mut bytemuck::cast_slice_mut::<_, u8>(&mut padded)[..NAME_BYTES];
        room.get_mut(..name.len())?.copy_from_slice(name);
        let (name, mut address) = (padded.as_ptr().cast(), 0);
        // SAFETY: the table is open, and the padding covers the longest name.
        let inserted = unsafe {
            call!(self.addresses.raw(), ops.insert(name, 1, &mut address, 0, null_mut()))
        };
        (inserted == 1).then_some(address)
    }

    /// # Safety
    /// The memory and the `Nic` must both outlive the result.
    pub unsafe fn register(
        &self,
        address: u64,
        bytes: u64,
        placement: Placement,
        access: u32,
    ) -> Result<Memory> {
        let (info, library) = (&self.info, self.info.library);
        let mut attributes =
            fi_mr_attr { iov_count: 1, access: access.into(), ..Default::default() };
        if let Placement::Gpu { device, .. } = placement {
            if !self.reaches_gpus {
                return Err(Error::System(format!(
                    "libfabric's {} provider cannot reach GPU memory here; use host memory",
                    info.provider()
                )));
            }
            attributes.iface = FI_HMEM_CUDA;
            attributes.device.cuda = device as c_int;
        }
        if !info.requires(FI_MR_PROV_KEY) {
            let random = SysRng.try_next_u64();
            let random =
                random.map_err(|why| Error::System(format!("cannot draw a key: {why}")))?;
            attributes.requested_key = random >> (64 - 8 * info.key_bytes().clamp(1, 8));
        }
        let register = |range: *const c_void, flags| {
            let mut padded = Padded(attributes, Default::default());
            let attributes = (&raw mut padded).cast::<fi_mr_attr>();
            // SAFETY: the range is the first field, whose name differs between versions of the
            // headers. The domain is open, and the caller keeps the memory valid.
            library.open("register memory", |out| unsafe {
                attributes.cast::<*const c_void>().write(range);
                call!(self.domain.raw(), mr.regattr(attributes, flags, out))
            })
        };
        let by_address = || {
            let range = iovec { iov_base: address as *mut c_void, iov_len: bytes as usize };
            register((&raw const range).cast(), 0)
        };
        let registration = match placement {
            Placement::Gpu { dma_buf: Some(file), .. } if library.takes_dma_bufs() => {
                let (file, offset) =
                    (file.as_raw_fd(), address % rustix::param::page_size() as u64);
                let range = DmaBuf { file, offset, bytes: bytes as usize, base: address - offset };
                register((&raw const range).cast(), AS_DMA_BUF).or_else(|_| by_address())
            }
            _ => by_address(),
        }?;
        if info.requires(FI_MR_ENDPOINT) {
            library.check("bind memory", registration.bind(self.endpoint()?, 0))?;
            library.check("enable memory", registration.enable())?;
        }
        // SAFETY: the registration is open, and its key is final once it is enabled.
        let fid_mr { mem_desc: descriptor, key: token, .. } = unsafe { *registration.raw() };
        let key = Key { base: if info.requires(FI_MR_VIRT_ADDR) { address } else { 0 }, token };
        Ok(Memory { _registration: registration, descriptor, key, address, bytes })
    }

    /// Starts a transfer, and returns the provider's status.
    ///
    /// # Safety
    /// The local memory and `context` must stay valid until the transfer completes or the endpoint
    /// is stopped.
    pub unsafe fn start(&self, transfer: Transfer, context: *mut fi_context2) -> Result<c_int> {
        let Transfer { is_read, peer, local, mut descriptor, remote, token, bytes } = transfer;
        let local = iovec { iov_base: local as *mut c_void, iov_len: bytes };
        let remote = fi_rma_iov { addr: remote, len: bytes, key: token };
        let message = fi_msg_rma {
            msg_iov: &local,
            desc: &mut descriptor,
            iov_count: 1,
            addr: peer,
            rma_iov: &remote,
            rma_iov_count: 1,
            context: context.cast(),
            data: 0,
        };
        let endpoint = self.endpoint()?.raw();
        // SAFETY: the endpoint is open, and the caller keeps the memory and the context valid.
        let status = unsafe {
            if is_read {
                call!(endpoint, rma.readmsg(&message, FI_COMPLETION.into()))
            } else {
                call!(
                    endpoint,
                    rma.writemsg(&message, (FI_COMPLETION | FI_DELIVERY_COMPLETE).into())
                )
            }
        };
        Ok(status as c_int)
    }

    /// Reads completions. A provider with manual progress also does its work during this call.
    pub fn poll(&mut self, entries: &mut [fi_cq_entry]) -> Result<Completions> {
        self.endpoint()?;
        let (library, queue) = (self.info.library, self.queue.raw());
        // SAFETY: the queue is open, and was created with the format of `fi_cq_entry`.
        let count = unsafe { call!(queue, ops.read(entries.as_mut_ptr().cast(), entries.len())) };
        let mut status = count as c_int;
        let mut padded = Padded::<fi_cq_err_entry>::default();
        let has_failure = status == -(FI_EAVAIL as c_int);
        if has_failure {
            // SAFETY: the queue is open.
            status = unsafe { call!(queue, ops.readerr((&raw mut padded).cast(), 0)) } as c_int;
        }
        if status == -libc::EAGAIN {
            return Ok(Completions::Done(0));
        }
        library.check("read completions", status)?;
        if !has_failure {
            return Ok(Completions::Done(status as usize));
        }
        let (Padded(failure, _), mut room) = (padded, [0; 512]);
        // SAFETY: the failure's data lasts until the next read, and the text is a C string.
        let detail = unsafe {
            (*(*queue).ops).strerror.map_or_else(String::new, |describe| {
                let (code, data) = (failure.prov_errno, failure.err_data);
                text(describe(queue, code, data, room.as_mut_ptr(), room.len() - 1))
            })
        };
        let why = format!("{} (the provider says: {detail})", library.describe(failure.err));
        Ok(Completions::Failed(failure.op_context, why))
    }
}
