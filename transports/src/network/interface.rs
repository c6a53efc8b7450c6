//! Chooses the address at which a rank listens.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use crate::fault::{ErrorKind, Fault};
use crate::options::{Family, Options};

/// Bridges, tunnels and the like, which seldom reach another machine.
const VIRTUAL: [&str; 10] = [
    "docker",
    "br-",
    "virbr",
    "veth",
    "cni",
    "flannel",
    "tun",
    "tap",
    "wg",
    "tailscale",
];

/// The address by which other machines are likeliest to reach this one.
pub fn default_address(options: &Options) -> Result<IpAddr, Fault> {
    let all = if_addrs::get_if_addrs()
        .map_err(|error| Fault::system("list the network interfaces", error))?;
    // Loopback's state is "unknown", as is that of some tunnels.
    let up = all
        .into_iter()
        .filter(|interface| interface.is_oper_up() || interface.is_loopback());
    choose(
        &Vec::from_iter(up.map(|interface| (interface.name.clone(), interface.ip()))),
        options,
    )
}

/// Unless the options choose, it is the one that leads to the directory. With none, the job is on one machine.
pub(crate) fn own_address(
    options: &Options,
    directory: Option<SocketAddr>,
) -> Result<IpAddr, Fault> {
    match (&options.interfaces, directory) {
        (None, None) if options.family == Some(Family::V6) => Ok(Ipv6Addr::LOCALHOST.into()),
        (None, None) => Ok(Ipv4Addr::LOCALHOST.into()),
        (None, Some(directory)) if admits(options.family, directory.ip()) => {
            source_towards(directory).map_err(|error| {
                Fault::system(
                    &format!("find a route to the job's address, {directory}"),
                    error,
                )
            })
        }
        _ => default_address(options),
    }
}

/// Connecting a UDP socket sends nothing.
fn source_towards(target: SocketAddr) -> std::io::Result<IpAddr> {
    let any: IpAddr = if target.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(target)?;
    Ok(socket.local_addr()?.ip())
}

fn admits(family: Option<Family>, address: IpAddr) -> bool {
    family.is_none_or(|family| (family == Family::V4) == address.is_ipv4())
}

fn choose(all: &[(String, IpAddr)], options: &Options) -> Result<IpAddr, Fault> {
    let is_usable = |(name, address): &&(String, IpAddr)| {
        // Such an address means nothing without its interface's number, which differs between machines.
        let needs_scope = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        let is_wanted = options
            .interfaces
            .as_ref()
            .is_none_or(|filter| filter.admits(name, None));
        is_wanted && admits(options.family, *address) && !needs_scope
    };
    let demerit = |(name, address): &&(String, IpAddr)| {
        let is_link_local = matches!(address, IpAddr::V4(address) if address.is_link_local());
        let is_virtual = VIRTUAL.iter().any(|prefix| name.starts_with(prefix));
        (
            address.is_loopback(),
            is_link_local,
            is_virtual,
            !name.starts_with("ib"),
            address.is_ipv6(),
        )
    };
    all.iter().filter(is_usable).min_by_key(demerit).map(|(_, address)| *address).ok_or_else(|| {
        let listed = Vec::from_iter(all.iter().map(|(name, address)| format!("{name} {address}"))).join(", ");
        let filter = options.interfaces.as_ref().map_or("unset".into(), |filter| format!("`{filter}`"));
        let family = options.family.map_or("", |_| " and ROUNDEL_SOCKET_FAMILY");
        let message = format!("no interface suits ROUNDEL_SOCKET_IFNAME, which is {filter}{family}; this machine has {listed}");
        Fault::new(ErrorKind::InvalidArgument, message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(interfaces: &str, family: &str) -> Result<String, String> {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("link0", "169.254.3.4"),
            ("eth0", "fe80::1"),
            ("eth0", "2001:db8::5"),
            ("eth0", "192.0.2.5"),
        ];
        let find = |name: &str| match name {
            "ROUNDEL_SOCKET_IFNAME" => Some(interfaces.into()),
            "ROUNDEL_SOCKET_FAMILY" => Some(family.into()),
            _ => None,
        };
        let all = all.map(|(name, address)| (name.into(), address.parse().unwrap()));
        choose(&all, &Options::read(find).unwrap())
            .map(|address| address.to_string())
            .map_err(|fault| fault.message)
    }

    #[test]
    fn a_real_interface_wins_unless_another_is_asked_for() {
        for (interfaces, family, expected) in [
            ("", "", "192.0.2.5"),
            ("", "AF_INET6", "2001:db8::5"),
            ("^eth", "", "172.17.0.1"),
            ("=lo", "", "127.0.0.1"),
        ] {
            assert_eq!(chosen(interfaces, family).as_deref(), Ok(expected));
        }
        let message = chosen("eth1", "").unwrap_err();
        assert!(
            message.contains("which is `eth1`") && message.contains("eth0 192.0.2.5"),
            "{message}"
        );
    }
}
