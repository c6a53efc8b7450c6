//! A reliable queue pair.

use std::sync::Arc;
use std::{io, ptr};

use super::bindings::*;
use super::completions::{Completions, Work};
use super::device::Device;
use super::ports::Nic;
use super::{cannot, check};
use crate::net::ib::address::Heading;
use crate::net::ib::flow::QUEUE_DEPTH;
use crate::net::ib::greeting::{Identity, Remote};

/// For a receiver that is not ready. Seven would mean for ever.
const NOT_READY_RETRIES: u8 = 6;
/// The code for 0.64 ms.
const NOT_READY_DELAY: u8 = 12;

#[derive(Debug)]
pub(super) struct Pair {
    pub queues: Owned<Qp>,
    pub identity: Identity,
    device: Arc<Device>,
}

impl Pair {
    /// One that grants `access` to its other side, and takes receives already. It must go before `completions`.
    pub(super) fn new(nic: &Nic, completions: &Completions, access: u32) -> io::Result<Self> {
        let mut shape = QpInitAttr {
            qp_context: completions.listener(),
            send_cq: completions.queue.get(),
            recv_cq: completions.queue.get(),
            cap: QpCap {
                max_send_wr: QUEUE_DEPTH as u32,
                max_recv_wr: QUEUE_DEPTH as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: QPT_RC,
            ..QpInitAttr::default()
        };
        let (device, mut random) = (Arc::clone(&nic.device), [0; 4]);
        // SAFETY: the queue pair is new, and what it is made from outlives it.
        let queues = unsafe {
            let made = (device.api.ibv_create_qp)(device.domain.get(), &mut shape);
            Owned::new(made, device.api.ibv_destroy_qp)
        };
        let queues = queues.map_err(cannot("make a queue pair; see `ulimit -l`"))?;
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let identity = Identity {
            number: queues.qp_num,
            first_packet: u32::from_ne_bytes(random) >> 8,
        };
        let mut pair = Self {
            queues,
            identity,
            device,
        };
        let initial = QpAttr {
            qp_state: QPS_INIT,
            pkey_index: nic.options.pkey_index,
            port_num: nic.port.number,
            qp_access_flags: access,
            ..QpAttr::default()
        };
        pair.modify(
            "set up a queue pair",
            initial,
            QP_PKEY_INDEX | QP_PORT | QP_ACCESS_FLAGS,
        )?;
        Ok(pair)
    }

    fn modify(&mut self, action: &str, mut attributes: QpAttr, mask: u32) -> io::Result<()> {
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        let status = unsafe {
            (self.device.api.ibv_modify_qp)(self.queues.get(), &mut attributes, QP_STATE | mask)
        };
        check(action, status)
    }

    pub(super) fn connect(
        &mut self,
        nic: &Nic,
        peer: Identity,
        heading: Heading,
        mtu: u32,
        traffic_class: u8,
    ) -> io::Result<()> {
        let header = heading.gid.map(|gid| GlobalRoute {
            dgid: gid.octets(),
            flow_label: 0,
            sgid_index: nic.gid_index,
            hop_limit: u8::MAX,
            traffic_class: if nic.address.is_roce {
                traffic_class
            } else {
                0
            },
        });
        let receiving = QpAttr {
            qp_state: QPS_RTR,
            ah_attr: AhAttr {
                is_global: header.is_some().into(),
                grh: header.unwrap_or_default(),
                dlid: heading.lid,
                sl: nic.options.service_level,
                port_num: nic.port.number,
                ..AhAttr::default()
            },
            path_mtu: mtu,
            dest_qp_num: peer.number,
            rq_psn: peer.first_packet,
            max_dest_rd_atomic: 1,
            min_rnr_timer: NOT_READY_DELAY,
            ..QpAttr::default()
        };
        let sending = QpAttr {
            qp_state: QPS_RTS,
            sq_psn: self.identity.first_packet,
            timeout: nic.options.ack_timeout,
            retry_cnt: nic.options.retries,
            rnr_retry: NOT_READY_RETRIES,
            max_rd_atomic: 1,
            ..QpAttr::default()
        };
        let to = (heading.gid).map_or(format!("LID {}", heading.lid), |gid| gid.to_string());
        let action = format!("reach {to} from {}", nic.address.gid);
        let path = QP_AV | QP_PATH_MTU | QP_DEST_QPN;
        self.modify(
            &action,
            receiving,
            path | QP_RQ_PSN | QP_MAX_DEST_RD_ATOMIC | QP_MIN_RNR_TIMER,
        )?;
        let retries = QP_TIMEOUT | QP_RETRY_CNT | QP_RNR_RETRY;
        self.modify(&action, sending, retries | QP_SQ_PSN | QP_MAX_QP_RD_ATOMIC)
    }

    /// Posts the receive that the next immediate will take.
    pub(super) fn expect(&mut self, work: Work) -> io::Result<()> {
        let mut request = RecvWr {
            wr_id: work.id(),
            ..RecvWr::default()
        };
        // SAFETY: the queue pair is alive, and the request names no memory.
        let status = unsafe {
            (self.device.context.post_recv)(self.queues.get(), &mut request, &mut ptr::null_mut())
        };
        check("post a receive", status)
    }

    /// A write that neither side hears of, unless it fails.
    pub(super) fn write(&mut self, work: Work, from: Sge, to: Remote) -> io::Result<()> {
        self.post(WR_RDMA_WRITE, work, Some(from), to)
    }

    /// A write, maybe empty, whose immediate is the low half of the step.
    pub(super) fn announce(&mut self, work: Work, from: Option<Sge>, to: Remote) -> io::Result<()> {
        self.post(WR_RDMA_WRITE_WITH_IMM, work, from, to)
    }

    pub(super) fn read(&mut self, work: Work, from: Remote, to: Sge) -> io::Result<()> {
        self.post(WR_RDMA_READ, work, Some(to), from)
    }

    fn post(
        &mut self,
        opcode: u32,
        work: Work,
        local: Option<Sge>,
        remote: Remote,
    ) -> io::Result<()> {
        let mut request = SendWr {
            wr_id: work.id(),
            opcode,
            send_flags: if opcode == WR_RDMA_WRITE {
                0
            } else {
                SEND_SIGNALED
            },
            imm_data: (work.step as u32).to_be(),
            remote_addr: remote.address,
            rkey: remote.key,
            ..SendWr::default()
        };
        // Some NICs take a length of zero for 2 GiB.
        let mut local = local.filter(|entry| entry.length > 0);
        if let Some(entry) = &mut local {
            (request.sg_list, request.num_sge) = (entry, 1);
        }
        // SAFETY: the queue pair is alive, the request is copied before the call returns, and the NIC checks
        // the memory that it names against its key.
        let status = unsafe {
            (self.device.context.post_send)(self.queues.get(), &mut request, &mut ptr::null_mut())
        };
        check("post a work request", status)
    }
}
