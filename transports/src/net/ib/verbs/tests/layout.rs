//! The bindings beside the header that they stand for.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::super::bindings::*;

/// C's conditions for the fields' offsets. A field has the same name in C, unless another follows it.
macro_rules! offsets {
    ($($rust:ty as $c:literal: $($field:ident $(= $path:literal)?),*;)*) => {
        [$($(format!(
            "offsetof(struct ibv_{}, {}) == {}",
            $c,
            [$($path,)? stringify!($field)][0],
            offset_of!($rust, $field)
        )),*),*]
    };
}

#[test]
#[ignore = "needs libibverbs' header: run scripts/check-verbs"]
fn the_bindings_match_the_header() {
    let offsets = offsets! {
        Device as "device": transport_type, name, ibdev_path;
        Context as "context": poll_cq = "ops.poll_cq", req_notify_cq = "ops.req_notify_cq", post_send = "ops.post_send",
            post_recv = "ops.post_recv", async_fd;
        DeviceAttr as "device_attr": phys_port_cnt;
        PortAttr as "port_attr": state, active_mtu, gid_tbl_len, pkey_tbl_len, lid, link_layer, flags;
        Mr as "mr": lkey, rkey;
        CompChannel as "comp_channel": fd;
        Cq as "cq": cq_context;
        Qp as "qp": qp_context, qp_num;
        AsyncEvent as "async_event": element, event_type;
        QpCap as "qp_cap": max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
        QpInitAttr as "qp_init_attr": qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all;
        GlobalRoute as "global_route": dgid, flow_label, sgid_index, hop_limit, traffic_class;
        AhAttr as "ah_attr": grh, dlid, sl, is_global, port_num;
        QpAttr as "qp_attr": qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr, pkey_index,
            max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry;
        Sge as "sge": addr, length, lkey;
        SendWr as "send_wr": wr_id, next, sg_list, num_sge, opcode, send_flags, imm_data,
            remote_addr = "wr.rdma.remote_addr", rkey = "wr.rdma.rkey";
        RecvWr as "recv_wr": wr_id, next, sg_list, num_sge;
        Wc as "wc": wr_id, status, vendor_err, imm_data;
    };
    // The library reads or writes these whole.
    let sizes = [
        ("device_attr", size_of::<DeviceAttr>()),
        ("port_attr", size_of::<PortAttr>()),
        ("async_event", size_of::<AsyncEvent>()),
        ("qp_init_attr", size_of::<QpInitAttr>()),
        ("qp_attr", size_of::<QpAttr>()),
        ("send_wr", size_of::<SendWr>()),
        ("recv_wr", size_of::<RecvWr>()),
        ("wc", size_of::<Wc>()),
    ];
    let conditions = (offsets.into_iter())
        .chain(sizes.map(|(name, size)| format!("sizeof(struct ibv_{name}) <= {size}")))
        .chain(
            CONSTANTS
                .iter()
                .map(|(name, value)| format!("IBV_{name} == {value}")),
        );
    let source =
        String::from_iter(conditions.map(|each| format!("_Static_assert({each}, \"{each}\");\n")));
    let mut compiler = Command::new("cc")
        .args([
            "-fsyntax-only",
            "-include",
            "infiniband/verbs.h",
            "-x",
            "c",
            "-",
        ])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler
        .stdin
        .take()
        .unwrap()
        .write_all(source.as_bytes())
        .unwrap();
    assert!(compiler.wait().unwrap().success());
}
