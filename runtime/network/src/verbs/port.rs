//! Lists the active ports, and opens one and reads its limits.

use std::sync::Arc;

use rdma_mummy_sys::{ibv_fork_init, ibv_port_attr, ibv_port_state, ibv_query_pkey};
use sideway::ibverbs::device::{DeviceInfo, DeviceList, GetDeviceListErrorKind, TransportType};
use sideway::ibverbs::device_context::DeviceContext;

use super::connect_info::PortInfo;
use super::error::{failed, root_cause};
use super::gid::{self, Candidate};
use super::retransmission::Retransmission;
use crate::{Error, Pkey, Result, Settings};

/// `IBV_QPF_GRH_REQUIRED`, which the bindings leave out.
const GLOBAL_HEADER_REQUIRED: u8 = 1;
/// The most requests outstanding to one peer.
const SEND_DEPTH: i32 = 256;
/// The most requests outstanding to all peers. Drivers add one and round up to a power of two.
const COMPLETION_DEPTH: i32 = 8191;

/// An open port, with the settings that its connections use.
pub struct Port {
    pub context: Arc<DeviceContext>,
    /// The port's name, in the form `device:port`.
    pub name: String,
    pub number: u8,
    pub gid_index: u8,
    pub pkey_index: u16,
    pub retransmission: Retransmission,
    pub relaxed_ordering: bool,
    pub keeps_order: bool,
    pub traffic_class: u8,
    pub service_level: u8,
    pub port_info: PortInfo,
    /// How many RDMA reads a connection may have outstanding.
    pub reads_issued: u8,
    pub send_depth: usize,
    pub completion_depth: usize,
    /// How many bytes of inline data a queue pair asks for.
    pub inline_bytes: u32,
}

/// Lists the active ports that `settings` allow, each in the form `device:port`.
pub fn devices(settings: &Settings) -> Result<Vec<String>> {
    let (mut usable, mut others) = (Vec::new(), Vec::new());
    for device in &device_list()? {
        let name = device.name();
        // EFA and iWARP are listed too, but cannot connect queue pairs this way.
        if device.transport_type() != TransportType::InfiniBand {
            others.push(format!("{name} is neither InfiniBand nor RoCE"));
            continue;
        }
        let ports = device.open().map_err(failed("open it")).and_then(|context| ports(&context));
        for (number, port) in ports.iter().flatten() {
            if !settings.allows_verbs_on(&name, Some(*number)) {
                others.push(format!("{name}:{number} is not among the chosen NICs"));
            } else if port.state != ibv_port_state::IBV_PORT_ACTIVE {
                others.push(format!(
                    "{name}:{number} is not active (check its cable, and its interface or subnet \
                     manager)"
                ));
            } else {
                usable.push(format!("{name}:{number}"));
            }
        }
        if let Err(error) = ports {
            others.push(format!("{name}: {error} (check the access to /dev/infiniband)"));
        }
    }
    match (usable.is_empty(), others.is_empty()) {
        (false, _) => Ok(usable),
        (true, false) => {
            Err(Error::Absent(format!("no RDMA port is usable: {}", others.join("; "))))
        }
        (true, true) => Err(Error::Absent(
            "there is no RDMA device; load the NIC's driver, install ibverbs-providers, and give \
             a container /dev/infiniband"
                .into(),
        )),
    }
}

fn device_list() -> Result<DeviceList> {
    // Before Linux 5.13, without this call a fork could leave the NIC using the child's copy of a
    // page. The call fails if another library has already registered memory. That is no reason to
    // give up, so its result is ignored.
    // SAFETY: `ibv_fork_init` may be called at any time, and more than once.
    unsafe { ibv_fork_init() };
    DeviceList::new().map_err(|error| {
        let code = match &error.0 {
            GetDeviceListErrorKind::Ibverbs(error) => error.raw_os_error(),
            _ => None,
        };
        Error::Absent(match code {
            Some(libc::EOPNOTSUPP) => {
                "libibverbs.so.1 is missing or the system has no RDMA; install rdma-core".into()
            }
            Some(libc::ENOSYS) => {
                "the kernel offers no RDMA; load ib_uverbs and the NIC's driver".into()
            }
            _ => format!("the RDMA devices cannot be listed: {}", root_cause(&error)),
        })
    })
}

fn ports(context: &DeviceContext) -> Result<Vec<(u8, ibv_port_attr)>> {
    let count = context.query_device().map_err(failed("query the device"))?.phys_port_cnt();
    (1..=count)
        .map(|number| {
            Ok((number, context.query_port(number).map_err(failed("query a port"))?.attr))
        })
        .collect()
}

fn pkeys(context: &DeviceContext, port: u8, count: u16) -> impl Iterator<Item = u16> {
    (0..count).map(move |index| {
        let mut key = 0;
        // SAFETY: the context is open. If the entry cannot be read, the key stays zero.
        unsafe { ibv_query_pkey(context.context().as_ptr(), port, index.into(), &mut key) };
        u16::from_be(key)
    })
}

impl Port {
    pub fn open(name: &str, settings: &Settings) -> Result<Self> {
        if settings.service_level > 15 {
            let level = settings.service_level;
            return Err(Error::System(format!("the service level is {level}, but 15 is the most")));
        }
        let absent = || Error::Absent(format!("{name} is not an active RDMA port"));
        let (device, number) = name.rsplit_once(':').ok_or_else(absent)?;
        let list = device_list()?;
        let device = list.iter().find(|found| found.name() == device).ok_or_else(absent)?;
        let context = device.open().map_err(failed("open the device"))?;
        let limits = context.query_device().map_err(failed("query the device"))?;
        let (number, port) = ports(&context)?
            .into_iter()
            .filter(|(_, port)| port.state == ibv_port_state::IBV_PORT_ACTIVE)
            .find(|&(found, _)| number.parse() == Ok(found))
            .ok_or_else(absent)?;

        let table = context.query_gid_table().map_err(failed("read the GID table"))?;
        let of_port = table.iter().filter(|entry| entry.port_num() == u32::from(number));
        let candidates = of_port.filter_map(|entry| {
            let index = entry.gid_index().try_into().ok()?;
            Some(Candidate { index, kind: entry.gid_type(), gid: entry.gid().into() })
        });
        let Candidate { index, kind, gid } = gid::choose(name, candidates, settings)?;
        let pkey_index = match settings.verbs.pkey {
            // Every port has entry 0. Skip the check, since a container may not see the table.
            Pkey::Index(0) => 0,
            pkey => pkey.index_in(pkeys(&context, number, port.pkey_tbl_len)).map_err(|why| {
                Error::System(format!("{name} has {why}; see its pkeys in /sys/class/infiniband"))
            })?,
        };

        let reads = |limit: i32| limit.clamp(0, u8::MAX.into()) as u8;
        let completion_depth = limits.max_cqe().clamp(1, COMPLETION_DEPTH);
        Ok(Self {
            context,
            name: name.into(),
            number,
            gid_index: index,
            pkey_index,
            retransmission: Retransmission::of(&settings.verbs),
            relaxed_ordering: settings.verbs.relaxed_ordering,
            keeps_order: settings.verbs.keeps_order,
            traffic_class: settings.traffic_class,
            service_level: settings.service_level,
            port_info: PortInfo {
                kind,
                gid,
                lid: port.lid,
                needs_global_header: port.flags & GLOBAL_HEADER_REQUIRED != 0,
                mtu: port.active_mtu.into(),
                message_bytes: port.max_msg_sz,
                reads_served: reads(limits.max_qp_rd_atom()),
            },
            reads_issued: reads(limits.max_qp_init_rd_atom()),
            send_depth: limits.max_qp_wr().clamp(1, SEND_DEPTH.min(completion_depth)) as usize,
            completion_depth: completion_depth as usize,
            inline_bytes: 8,
        })
    }
}
