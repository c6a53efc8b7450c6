//! Finds the ports that a rank may use.

use std::sync::Arc;
use std::{fmt, io};

use super::Prepared;
use super::bindings::{LINK_LAYER_ETHERNET, PORT_ACTIVE, QPF_GRH_REQUIRED};
use super::device::Device;
use crate::config::{IbOptions, Options};
use crate::connection::Staging;
use crate::net::ib::address::Address;
use crate::net::ib::{EndParams, address};
use crate::topology::Port;

/// A rank's RDMA devices.
#[derive(Debug)]
pub(crate) struct Verbs {
    pub(super) nics: Vec<Nic>,
}

/// An active port of an open device.
#[derive(Clone, Debug)]
pub(super) struct Nic {
    pub port: Port,
    pub device: Arc<Device>,
    pub address: Address,
    pub gid_index: u8,
    /// As libibverbs numbers them, the smallest first.
    pub mtu: u32,
    pub options: IbOptions,
}

impl fmt::Display for Nic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.port.device, self.port.number)
    }
}

impl Verbs {
    /// Those with an active port that the options admit, or why there is none.
    pub(crate) fn open(options: &Options) -> Result<Self, String> {
        if let Some(why) = options.why_no_ib() {
            return Err(why);
        }
        let (mut nics, mut reasons) = (Vec::new(), Vec::new());
        for (name, device) in Device::all().map_err(|error| error.to_string())? {
            let open = |device: Arc<Device>| {
                let numbers = 1..=device.port_count()?;
                Ok(numbers
                    .map(|number| Nic::open(&device, number, options))
                    .collect())
            };
            let ports = device
                .and_then(open)
                .unwrap_or_else(|error| vec![Err(error)]);
            for port in ports {
                match port {
                    Ok(nic) => nics.push(nic),
                    Err(why) => reasons.push(format!("{name}: {why}")),
                }
            }
        }
        if !nics.is_empty() {
            for reason in reasons {
                tracing::debug!("passing over {reason}");
            }
            // Ranks pair their NICs by position, and libibverbs promises no order.
            nics.sort_by_key(|nic| {
                (
                    nic.port.device.len(),
                    nic.port.device.clone(),
                    nic.port.number,
                )
            });
            Ok(Self { nics })
        } else if reasons.is_empty() {
            Err("there is no RDMA device".into())
        } else {
            reasons.sort();
            Err(format!("no RDMA port is usable ({})", reasons.join("; ")))
        }
    }

    pub(crate) fn ports(&self) -> Vec<Port> {
        self.nics.iter().map(|nic| nic.port.clone()).collect()
    }

    /// Why the port at this index cannot reach a GPU's memory, once that has been found.
    pub(crate) fn refusal_of_gpus(&self, port: usize) -> Option<String> {
        crate::os::lock(&self.nics.get(port)?.device.gpu_access).refusal()
    }

    /// Fails if the NIC cannot register the slots, as when they are a GPU's and GPUDirect is missing.
    pub(crate) fn prepare(&self, staging: Staging, params: EndParams) -> io::Result<Prepared> {
        let missing =
            || io::Error::other(format!("there is no RDMA port at index {}", params.port));
        let nic = self.nics.get(params.port).ok_or_else(missing)?;
        Prepared::new(nic, staging, params).map_err(|error| nic.blame(&error))
    }
}

impl Nic {
    /// Names this port in an error.
    pub(super) fn blame(&self, error: &io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{self}: {error}"))
    }

    /// A port of a device, or why it is of no use.
    fn open(device: &Arc<Device>, number: u8, options: &Options) -> io::Result<Self> {
        let refuse = |why: String| Err(io::Error::other(why));
        if let Some(filter) = &options.ib_devices
            && !filter.admits(&device.name, Some(number))
        {
            let name = options.name("ROUNDEL_IB_HCA");
            return refuse(format!("{name}={filter} leaves out port {number}"));
        }
        let attributes = device.port(number)?;
        if attributes.state != PORT_ACTIVE {
            return refuse(format!("port {number} is not active"));
        }
        if options.ib.pkey_index >= attributes.pkey_tbl_len {
            let (name, index) = (options.name("ROUNDEL_IB_PKEY"), options.ib.pkey_index);
            return refuse(format!(
                "port {number} has no partition key at {name}={index}"
            ));
        }
        let is_roce = u32::from(attributes.link_layer) == LINK_LAYER_ETHERNET;
        // A queue pair names its GID in one byte, and only the first two of InfiniBand's are ever chosen.
        let indices = (0..=if is_roce { u8::MAX } else { 1 }).take(attributes.gid_tbl_len as usize);
        let table = Vec::from_iter(indices.filter_map(|index| device.gid(number, index)));
        let Some(entry) = address::choose(&table, is_roce, options.gid_index) else {
            let name = options.name("ROUNDEL_IB_GID_INDEX");
            let asked = options.gid_index.filter(|_| is_roce);
            let place = asked.map_or(String::new(), |index| format!(" at {name}={index}"));
            return refuse(format!("port {number} has no GID{place}"));
        };
        let address = Address {
            is_roce,
            needs_header: u32::from(attributes.flags) & QPF_GRH_REQUIRED != 0,
            lid: attributes.lid,
            gid: entry.gid,
        };
        Ok(Self {
            port: Port {
                device: device.name.clone(),
                number,
                fabric: address.fabric(),
            },
            device: Arc::clone(device),
            address,
            gid_index: entry.index,
            mtu: attributes.active_mtu,
            options: options.ib,
        })
    }

    pub(super) fn routes_adaptively(&self) -> bool {
        self.options
            .adaptive_routing
            .unwrap_or(!self.address.is_roce)
    }
}
