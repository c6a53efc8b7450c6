//! An RDMA device, which a process opens once for all its ranks.

use std::ffi::{CStr, c_char};
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::{fs, io, slice};

use super::bindings::{self, Api, Context, DeviceAttr, Owned, Pd, PortAttr, TRANSPORT_IB};
use super::events::Events;
use super::registered::GpuAccess;
use super::{cannot, check};
use crate::net::ib::address::Entry;
use crate::os::lock;

/// Its fields are in the order in which they must go.
#[derive(Debug)]
pub(super) struct Device {
    /// From its first connection on.
    events: Mutex<Option<Arc<Events>>>,
    pub domain: Owned<Pd>,
    pub context: Arc<Owned<Context>>,
    pub api: &'static Api,
    pub name: String,
    /// Its folder in sysfs.
    folder: PathBuf,
    /// A forked child cannot use its parent's.
    pub process: u32,
    pub gpu_access: Mutex<GpuAccess>,
}

fn text(field: &[c_char]) -> String {
    let bytes = Vec::from_iter(field.iter().map(|letter| letter.to_ne_bytes()[0]));
    let name = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
    name.to_string_lossy().into_owned()
}

impl Device {
    /// Each device's name, with the device or why it is of no use.
    pub(super) fn all() -> io::Result<Vec<(String, io::Result<Arc<Self>>)>> {
        static OPEN: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());
        let (api, mut open, mut count) = (bindings::api()?, lock(&OPEN), 0);
        open.retain(|device| device.strong_count() > 0);
        // SAFETY: it writes the count.
        let list = unsafe { (api.ibv_get_device_list)(&mut count) };
        if list.is_null() {
            let why = io::Error::last_os_error();
            return Err(io::Error::other(format!(
                "the kernel's RDMA support is missing ({why})"
            )));
        }
        let find = |&listed: &*mut bindings::Device| {
            // SAFETY: the list keeps its devices until it is freed.
            let listed = unsafe { &*listed };
            let name = text(&listed.name);
            let is_it =
                |known: &Arc<Self>| known.name == name && known.process == std::process::id();
            let known = open.iter().filter_map(Weak::upgrade).find(is_it);
            let fresh = || Self::open(api, listed).inspect(|new| open.push(Arc::downgrade(new)));
            let device = known.map_or_else(fresh, Ok);
            (name, device)
        };
        // SAFETY: the list has so many entries. A device that has been opened outlives it.
        unsafe {
            let all = slice::from_raw_parts(list, count as usize)
                .iter()
                .map(find)
                .collect();
            (api.ibv_free_device_list)(list);
            Ok(all)
        }
    }

    fn open(api: &'static Api, listed: &bindings::Device) -> io::Result<Arc<Self>> {
        // iWARP and EFA lack writes with an immediate on reliable connections.
        if listed.transport_type != TRANSPORT_IB {
            return Err(io::Error::other("it is neither InfiniBand nor RoCE"));
        }
        // SAFETY: each object is new, and comes with its destructor.
        let (context, domain) = unsafe {
            let context = Owned::new((api.ibv_open_device)(listed), api.ibv_close_device)
                .map_err(cannot("open it"))?;
            let domain = Owned::new((api.ibv_alloc_pd)(context.get()), api.ibv_dealloc_pd)
                .map_err(cannot("make a protection domain"))?;
            (context, domain)
        };
        Ok(Arc::new(Self {
            events: Mutex::default(),
            domain,
            context: Arc::new(context),
            api,
            name: text(&listed.name),
            folder: text(&listed.ibdev_path).into(),
            process: std::process::id(),
            gpu_access: Mutex::default(),
        }))
    }

    pub(super) fn port_count(&self) -> io::Result<u8> {
        let mut attributes = DeviceAttr::default();
        // SAFETY: the context is alive, and it writes the attributes.
        let status = unsafe { (self.api.ibv_query_device)(self.context.get(), &mut attributes) };
        check("query it", status).map(|()| attributes.phys_port_cnt)
    }

    pub(super) fn port(&self, number: u8) -> io::Result<PortAttr> {
        let mut attributes = PortAttr::default();
        // SAFETY: the context is alive, and it writes the attributes.
        let status =
            unsafe { (self.api.ibv_query_port)(self.context.get(), number, &mut attributes) };
        check("query a port", status).map(|()| attributes)
    }

    /// `None` if the port has none at this index.
    pub(super) fn gid(&self, port: u8, index: u8) -> Option<Entry> {
        let mut gid = 0;
        // SAFETY: the context is alive, and it writes the GID.
        let status =
            unsafe { (self.api.ibv_query_gid)(self.context.get(), port, index.into(), &mut gid) };
        (status == 0 && gid != 0).then(|| {
            // Libraries before 2020 have no verb for the type.
            let kind = fs::read_to_string(
                self.folder
                    .join(format!("ports/{port}/gid_attrs/types/{index}")),
            );
            Entry {
                index,
                gid: Ipv6Addr::from(gid.to_ne_bytes()),
                is_roce_v2: kind.is_ok_and(|kind| kind.trim() == "RoCE v2"),
            }
        })
    }

    pub(super) fn events(&self) -> io::Result<Arc<Events>> {
        let mut events = lock(&self.events);
        match &*events {
            Some(events) => Ok(Arc::clone(events)),
            None => Ok(Arc::clone(events.insert(Arc::new(Events::start(self)?)))),
        }
    }
}
