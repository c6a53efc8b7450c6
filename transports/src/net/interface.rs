//! Chooses the addresses at which a rank listens.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use if_addrs::IfAddr;

use crate::config::{Family, Options};
use crate::fault::{ErrorKind, Fault};
use crate::topology::Hardware;

const IFNAME: &str = "ROUNDEL_SOCKET_IFNAME";
const FAMILY: &str = "ROUNDEL_SOCKET_FAMILY";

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

/// One address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub(crate) name: String,
    pub(crate) address: IpAddr,
    /// The bits of the address that name its subnet.
    pub(crate) prefix_len: u8,
}

impl Interface {
    /// What counts against it, the gravest first. The first three make it unlikely to reach another machine.
    fn demerits(&self) -> [Option<&'static str>; 5] {
        let is_link_local = matches!(self.address, IpAddr::V4(address) if address.is_link_local());
        let is_virtual = VIRTUAL.iter().any(|prefix| self.name.starts_with(prefix));
        [
            self.address.is_loopback().then_some("loopback"),
            is_link_local.then_some("link-local"),
            is_virtual.then_some("a bridge or tunnel"),
            (!self.name.starts_with("ib")).then_some("not InfiniBand"),
            self.address.is_ipv6().then_some("IPv6"),
        ]
    }

    /// What it is, if other machines are unlikely to reach it.
    pub fn drawback(&self) -> Option<&'static str> {
        self.demerits()[..3].iter().find_map(|demerit| *demerit)
    }

    /// Why it may not be chosen at all.
    fn bar(&self, options: &Options) -> Option<String> {
        let filter = options.interfaces.as_ref();
        if filter.is_some_and(|filter| !filter.admits(&self.name, None)) {
            return Some(format!("left out by {}", options.name(IFNAME)));
        }
        if !admits(options.family, self.address) {
            return Some(format!("left out by {}", options.name(FAMILY)));
        }
        // Such an address means nothing without its interface's number, which differs between machines.
        matches!(self.address, IpAddr::V6(address) if address.is_unicast_link_local())
            .then(|| "link-local".to_owned())
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.name, self.address)
    }
}

/// The interface by which other machines are likeliest to reach this one.
#[derive(Clone, Debug)]
pub struct InterfaceChoice {
    /// The best that the options admit.
    pub chosen: Interface,
    /// The others, each with why it lost.
    pub passed_over: Vec<(Interface, String)>,
    /// Those among which streams take turns, if there are several. Only a filter admits more than one, since a
    /// machine's other interfaces may face networks that should see neither a port nor the data.
    pub for_streams: Vec<Interface>,
}

impl InterfaceChoice {
    /// Among this machine's interfaces.
    pub fn new(options: &Options, hardware: &Hardware) -> Result<Self, Fault> {
        let all = if_addrs::get_if_addrs()
            .map_err(|error| Fault::system("list the network interfaces", error))?;
        // Loopback's state is "unknown", as is that of some tunnels.
        let up = all
            .into_iter()
            .filter(|interface| interface.is_oper_up() || interface.is_loopback())
            .map(|interface| Interface {
                address: interface.ip(),
                prefix_len: match interface.addr {
                    IfAddr::V4(address) => address.prefixlen,
                    IfAddr::V6(address) => address.prefixlen,
                },
                name: interface.name,
            });
        Self::among(&Vec::from_iter(up), options, |name| hardware.speed(name))
    }

    fn among(
        all: &[Interface],
        options: &Options,
        speed: impl Fn(&str) -> Option<f64>,
    ) -> Result<Self, Fault> {
        let usable = all.iter().filter(|each| each.bar(options).is_none());
        let Some(chosen) = usable.clone().min_by_key(|each| each.demerits()) else {
            let listed = Vec::from_iter(all.iter().map(Interface::to_string)).join(", ");
            let filter = options
                .interfaces
                .as_ref()
                .map_or("unset".into(), |filter| format!("`{filter}`"));
            let [name, family] = [IFNAME, FAMILY].map(|name| options.name(name));
            let family = (options.family).map_or(String::new(), |_| format!(" and {family}"));
            let message = format!(
                "no interface suits {name}, which is {filter}{family}; this machine has {listed}"
            );
            return Err(Fault::new(ErrorKind::InvalidArgument, message));
        };
        let is_as_good = |other: &&Interface| {
            options.interfaces.is_some() && other.demerits() == chosen.demerits()
        };
        let mut for_streams = Vec::from_iter(usable.filter(is_as_good).cloned());
        for_streams.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
        for_streams.dedup_by(|later, first| later.name == first.name);
        // Channels are equally long, so a slower link would hold them all up.
        let fastest = for_streams
            .iter()
            .filter_map(|each| speed(&each.name))
            .reduce(f64::max);
        for_streams.retain(|each| speed(&each.name) == fastest);
        if for_streams.iter().all(|each| each.name == chosen.name) {
            for_streams.clear();
        }
        let explain = |other: &Interface| {
            let mut pairs = other.demerits().into_iter().zip(chosen.demerits());
            let worse = pairs.find_map(|(theirs, own)| theirs.filter(|_| own.is_none()));
            let reason = worse.unwrap_or(match options.interfaces {
                None if other.name != chosen.name => {
                    "as good, but only ROUNDEL_SOCKET_IFNAME can ask for several"
                }
                _ => "as good, but listed later",
            });
            (other.clone(), other.bar(options).unwrap_or(reason.into()))
        };
        Ok(Self {
            passed_over: Vec::from_iter(all.iter().filter(|&other| other != chosen).map(explain)),
            chosen: chosen.clone(),
            for_streams,
        })
    }
}

/// The address of the [`InterfaceChoice`].
pub fn default_address(options: &Options) -> Result<IpAddr, Fault> {
    InterfaceChoice::new(options, &Hardware::default()).map(|choice| choice.chosen.address)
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

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(interfaces: &str, family: &str) -> Result<InterfaceChoice, Fault> {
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
        let all = all.map(|(name, address)| Interface {
            name: name.into(),
            address: address.parse().unwrap(),
            prefix_len: 24,
        });
        InterfaceChoice::among(&all, &Options::read(find).unwrap(), |_| None)
    }

    fn chosen(interfaces: &str, family: &str) -> Result<String, String> {
        choice(interfaces, family)
            .map(|choice| choice.chosen.address.to_string())
            .map_err(|fault| fault.message)
    }

    #[test]
    fn streams_take_several_interfaces_only_if_a_filter_admits_them_and_they_are_as_fast() {
        let all = ["eth10", "eth2", "eth0", "eth2", "docker0"].map(|name| Interface {
            name: name.into(),
            address: [192, 0, 2, name.len() as u8].into(),
            prefix_len: 24,
        });
        for (filter, expected) in [
            ("", &[][..]),
            ("=eth10", &[]),
            ("^lo", &["eth2", "eth10"]),
            ("eth0,eth2", &["eth2"; 0]),
        ] {
            let options = Options::read(|name| (name == IFNAME).then(|| filter.into())).unwrap();
            let speed = |name: &str| Some(if name == "eth0" { 1.0 } else { 100.0 });
            let found = InterfaceChoice::among(&all, &options, speed)
                .unwrap()
                .for_streams;
            assert_eq!(
                Vec::from_iter(found.iter().map(|each| &*each.name)),
                expected,
                "{filter}"
            );
        }
    }

    #[test]
    fn each_loser_has_its_reason() {
        let reasons = |filter| {
            let losers = choice(filter, "").unwrap().passed_over;
            Vec::from_iter(losers.into_iter().map(|(_, reason)| reason))
        };
        assert_eq!(
            reasons(""),
            [
                "loopback",
                "a bridge or tunnel",
                "link-local",
                "link-local",
                "IPv6"
            ]
        );
        assert_eq!(reasons("=lo"), ["left out by ROUNDEL_SOCKET_IFNAME"; 5]);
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
