//! Machines with interfaces that lead nowhere.

use std::cell::LazyCell;

use roundel::Transport;
use roundel_tests::{Nodes, in_processes};

use crate::support::*;

/// Every machine has the same addresses on these. They come before `eth0`, which moves to a later index.
const DECOYS: &str = "PATH=$PATH:/usr/sbin:/sbin; set -e
    ip link add docker0 type veth peer name tunnel0
    ip address add 172.17.0.1/16 dev docker0
    ip address add 169.254.7.1/16 dev tunnel0
    ip link set docker0 up
    ip link set tunnel0 up
    ip link set eth0 down
    ip address flush dev eth0
    ip link set eth0 name uplink up
    ip link add eth0 type bridge
    ip link set uplink master eth0
    ip address add 10.77.$0.2/24 dev eth0
    ip link set eth0 up
    ip route add default via 10.77.$0.1
    for name in docker0 tunnel0 eth0; do
        timeout 20 sh -c \"until ip link show $name | grep -q 'state UP'; do sleep 0.02; done\"
    done
    exec \"$@\"";

#[test]
#[cfg_attr(not(has_namespaces), ignore = "needs network namespaces")]
fn eth0_is_chosen_over_loopback_a_bridge_and_a_link_local_tunnel() {
    let nodes = LazyCell::new(|| Nodes::new(2, None).unwrap());
    let command = |node: usize, program: &std::path::Path| {
        let mut command = nodes.command(node, "sh");
        command.args(["-c", DECOYS, &node.to_string()]).arg(program);
        command
    };
    in_processes(2, command, |process| {
        let error = config()
            .variable("ROUNDEL_SOCKET_IFNAME", "eth1")
            .unique_id()
            .unwrap_err();
        let listed = "lo 127.0.0.1, tunnel0 169.254.7.1, docker0 172.17.0.1, eth0 10.77.";
        assert!(error.to_string().contains(listed), "{error}");

        // An id with any other address would lead rank 1 back to its own machine.
        let config = config().timeout(std::time::Duration::from_secs(30));
        let comm = config
            .init_rank(&process.share(|| config.unique_id()), process.index, 2)
            .unwrap();
        assert_eq!(comm.transport(1 - process.index), Some(Transport::Socket));
        all_reduce(&comm, 100_000).unwrap();
    });
}
