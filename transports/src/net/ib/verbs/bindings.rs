//! As much of libibverbs as Roundel calls. It is loaded at run time, so neither a build nor a machine needs it.
//!
//! Each type stands for the `ibv_` struct of its name. One that only the library makes is cut short after the last
//! field that is read. `tests/layout.rs` compares them all with `infiniband/verbs.h`.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::LazyLock;

use libloading::Library;

/// Gives each constant its value, and lists them for the comparison with the header, where they start with `IBV_`.
macro_rules! constants {
    ($($name:ident = $value:expr;)*) => {
        $(pub(super) const $name: u32 = $value;)*
        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

constants! {
    TRANSPORT_IB = 0;
    PORT_ACTIVE = 4;
    LINK_LAYER_ETHERNET = 2;
    QPF_GRH_REQUIRED = 1;
    ACCESS_LOCAL_WRITE = 1;
    ACCESS_REMOTE_WRITE = 1 << 1;
    ACCESS_REMOTE_READ = 1 << 2;
    ACCESS_RELAXED_ORDERING = 1 << 20;
    QPT_RC = 2;
    QPS_INIT = 1;
    QPS_RTR = 2;
    QPS_RTS = 3;
    QP_STATE = 1;
    QP_ACCESS_FLAGS = 1 << 3;
    QP_PKEY_INDEX = 1 << 4;
    QP_PORT = 1 << 5;
    QP_AV = 1 << 7;
    QP_PATH_MTU = 1 << 8;
    QP_TIMEOUT = 1 << 9;
    QP_RETRY_CNT = 1 << 10;
    QP_RNR_RETRY = 1 << 11;
    QP_RQ_PSN = 1 << 12;
    QP_MAX_QP_RD_ATOMIC = 1 << 13;
    QP_MIN_RNR_TIMER = 1 << 15;
    QP_SQ_PSN = 1 << 16;
    QP_MAX_DEST_RD_ATOMIC = 1 << 17;
    QP_DEST_QPN = 1 << 20;
    WR_RDMA_WRITE = 0;
    WR_RDMA_WRITE_WITH_IMM = 1;
    WR_RDMA_READ = 4;
    SEND_SIGNALED = 1 << 1;
    WC_SUCCESS = 0;
    WC_LOC_PROT_ERR = 4;
    WC_WR_FLUSH_ERR = 5;
    WC_LOC_ACCESS_ERR = 8;
    WC_REM_INV_REQ_ERR = 9;
    WC_REM_ACCESS_ERR = 10;
    WC_REM_OP_ERR = 11;
    WC_RETRY_EXC_ERR = 12;
    WC_RNR_RETRY_EXC_ERR = 13;
    EVENT_CQ_ERR = 0;
    EVENT_QP_FATAL = 1;
    EVENT_QP_REQ_ERR = 2;
    EVENT_QP_ACCESS_ERR = 3;
    EVENT_DEVICE_FATAL = 8;
    EVENT_PORT_ACTIVE = 9;
    EVENT_PORT_ERR = 10;
    EVENT_LID_CHANGE = 11;
    EVENT_PKEY_CHANGE = 12;
    EVENT_GID_CHANGE = 18;
}

#[repr(C)]
pub(super) struct Device {
    ops: [usize; 2],
    node_type: c_int,
    pub transport_type: u32,
    pub name: [c_char; 64],
    dev_name: [c_char; 64],
    dev_path: [c_char; 256],
    pub ibdev_path: [c_char; 256],
}

/// With its `ops` spelt out. The header's functions for the data path call these.
#[repr(C)]
pub(super) struct Context {
    device: *mut Device,
    before: [usize; 11],
    pub poll_cq: unsafe extern "C" fn(*mut Cq, c_int, *mut Wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut Cq, c_int) -> c_int,
    between: [usize; 12],
    pub post_send: unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int,
    pub post_recv: unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int,
    after: [usize; 5],
    cmd_fd: c_int,
    pub async_fd: c_int,
}

#[derive(Default)]
#[repr(C, align(8))]
pub(super) struct DeviceAttr {
    before: [[u8; 32]; 7],
    max_pkeys: u16,
    local_ca_ack_delay: u8,
    pub phys_port_cnt: u8,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct PortAttr {
    pub state: u32,
    max_mtu: u32,
    pub active_mtu: u32,
    pub gid_tbl_len: c_int,
    before: [u32; 4],
    pub pkey_tbl_len: u16,
    pub lid: u16,
    between: [u8; 10],
    pub link_layer: u8,
    pub flags: u8,
    /// With room for what later versions add.
    after: [u32; 8],
}

#[repr(C)]
pub(super) struct Pd {
    context: *mut Context,
}

#[repr(C)]
pub(super) struct Mr {
    before: [usize; 4],
    handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub(super) struct CompChannel {
    context: *mut Context,
    pub fd: c_int,
}

#[repr(C)]
pub(super) struct Cq {
    context: *mut Context,
    channel: *mut CompChannel,
    pub cq_context: *const c_void,
}

#[repr(C)]
pub(super) struct Qp {
    context: *mut Context,
    pub qp_context: *const c_void,
    between: [usize; 4],
    handle: u32,
    pub qp_num: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct AsyncEvent {
    /// A queue pair, a completion queue or a port's number, as the type says.
    pub element: *const c_void,
    pub event_type: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct QpCap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct QpInitAttr {
    pub qp_context: *const c_void,
    pub send_cq: *mut Cq,
    pub recv_cq: *mut Cq,
    pub srq: *mut c_void,
    pub cap: QpCap,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

#[derive(Default)]
#[repr(C, align(8))]
pub(super) struct GlobalRoute {
    pub dgid: [u8; 16],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct AhAttr {
    pub grh: GlobalRoute,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct QpAttr {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub path_mtu: u32,
    pub path_mig_state: u32,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: QpCap,
    pub ah_attr: AhAttr,
    pub alt_ah_attr: AhAttr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

/// With the `rdma` member of its union.
#[derive(Default)]
#[repr(C)]
pub(super) struct SendWr {
    pub wr_id: u64,
    pub next: *mut Self,
    pub sg_list: *mut Sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    pub imm_data: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    pub after: [u32; 19],
}

#[derive(Default)]
#[repr(C)]
pub(super) struct RecvWr {
    pub wr_id: u64,
    pub next: *mut Self,
    pub sg_list: *mut Sge,
    pub num_sge: c_int,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Wc {
    pub wr_id: u64,
    pub status: u32,
    opcode: u32,
    pub vendor_err: u32,
    byte_len: u32,
    pub imm_data: u32,
    after: [u32; 5],
}

macro_rules! functions {
    (
        $($(#[$mark:meta])? $name:ident($($parameter:ty),*) $(-> $result:ty)?;)*
        @optional $($later:ident($($later_parameter:ty),*) -> $later_result:ty;)*
    ) => {
        /// The library's functions.
        pub(super) struct Api {
            $($(#[$mark])? pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
            $(pub $later: Option<unsafe extern "C" fn($($later_parameter),*) -> $later_result>,)*
            _library: Library,
        }

        impl Api {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: these are the functions' types, and the library stays loaded for as long as they are kept.
                unsafe {
                    let library = Library::new("libibverbs.so.1")?;
                    Ok(Self {
                        $($(#[$mark])? $name: *library.get(stringify!($name))?,)*
                        $($later: library.get(stringify!($later)).ok().map(|found| *found),)*
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut Device;
    ibv_free_device_list(*mut *mut Device);
    ibv_open_device(*const Device) -> *mut Context;
    ibv_close_device(*mut Context) -> c_int;
    ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
    ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
    ibv_query_gid(*mut Context, u8, c_int, *mut u128) -> c_int;
    ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
    ibv_ack_async_event(*mut AsyncEvent);
    ibv_event_type_str(u32) -> *const c_char;
    ibv_alloc_pd(*mut Context) -> *mut Pd;
    ibv_dealloc_pd(*mut Pd) -> c_int;
    ibv_reg_mr(*mut Pd, usize, usize, u32) -> *mut Mr;
    ibv_dereg_mr(*mut Mr) -> c_int;
    ibv_create_comp_channel(*mut Context) -> *mut CompChannel;
    ibv_destroy_comp_channel(*mut CompChannel) -> c_int;
    ibv_create_cq(*mut Context, c_int, *const c_void, *mut CompChannel, c_int) -> *mut Cq;
    ibv_destroy_cq(*mut Cq) -> c_int;
    ibv_get_cq_event(*mut CompChannel, *mut *mut Cq, *mut *const c_void) -> c_int;
    ibv_ack_cq_events(*mut Cq, u32);
    ibv_create_qp(*mut Pd, *mut QpInitAttr) -> *mut Qp;
    ibv_modify_qp(*mut Qp, *mut QpAttr, u32) -> c_int;
    ibv_destroy_qp(*mut Qp) -> c_int;
    #[cfg(test)]
    ibv_query_qp(*mut Qp, *mut QpAttr, u32, *mut QpInitAttr) -> c_int;
    @optional
    ibv_reg_mr_iova2(*mut Pd, usize, usize, u64, u32) -> *mut Mr;
    ibv_reg_dmabuf_mr(*mut Pd, u64, usize, u64, c_int, u32) -> *mut Mr;
}

impl std::fmt::Debug for Api {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("libibverbs")
    }
}

/// The library, or why it cannot be had.
pub(super) fn api() -> io::Result<&'static Api> {
    static API: LazyLock<Result<Api, String>> = LazyLock::new(|| {
        let api = Api::load().map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            format!("libibverbs cannot be loaded ({cause})")
        })?;
        // Before Linux 5.12, a fork would leave the NIC with pages that the parent no longer has. The call does
        // nothing on later kernels, and fails if the program has registered memory without it.
        // SAFETY: only one thread makes the call.
        let outcome = unsafe { (api.ibv_fork_init)() };
        tracing::debug!(outcome, "ibv_fork_init");
        Ok(api)
    });
    API.as_ref().map_err(|why| io::Error::other(why.clone()))
}

/// An object of the library's, which is destroyed on drop. Its holder keeps alive whatever it was made from.
pub(super) struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: libibverbs lets any thread use its objects, and locks them itself.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: the library locks them.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a verb has just returned, which is null if it has set `errno`.
    ///
    /// # Safety
    ///
    /// Nothing else owns the object, and `destroy` is its destructor.
    pub(super) unsafe fn new(
        made: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let made = NonNull::new(made).ok_or_else(io::Error::last_os_error)?;
        Ok(Self(made, destroy))
    }

    pub(super) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> std::ops::Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: it is alive, and its type here is cut short before any field that the library changes.
        unsafe { self.0.as_ref() }
    }
}

impl<T> std::fmt::Debug for Owned<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is its one owner.
        let status = unsafe { self.1(self.get()) };
        if status != 0 {
            tracing::debug!(status, "cannot destroy {}", std::any::type_name::<T>());
        }
    }
}
