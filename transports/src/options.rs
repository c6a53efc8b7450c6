//! The `ROUNDEL_` variables that say how to use the network.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use crate::fault::{ErrorKind, Fault};
use crate::filter::Filter;
use crate::hardware::Distance;

/// An IP version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

/// One rank's choices. `docs/network.md` describes each variable.
#[derive(Clone, Debug)]
pub struct Options {
    /// `ROUNDEL_NODE`
    pub node: Option<String>,
    /// `ROUNDEL_TOPOLOGY`
    pub topology: Option<PathBuf>,
    /// `ROUNDEL_SOCKET_IFNAME`
    pub interfaces: Option<Filter>,
    /// `ROUNDEL_SOCKET_FAMILY`
    pub family: Option<Family>,
    /// `ROUNDEL_SOCKET_STREAMS`
    pub streams: u32,
    /// `ROUNDEL_IB_DISABLE`
    pub ib_is_disabled: bool,
    /// `ROUNDEL_IB_HCA`
    pub ib_devices: Option<Filter>,
    /// `ROUNDEL_IB_GID_INDEX`
    pub gid_index: Option<u8>,
    /// `ROUNDEL_IB_ADAPTIVE_ROUTING`
    pub adaptive_routing: Option<bool>,
    /// `ROUNDEL_IB_FLUSH`
    pub flush: Option<bool>,
    /// `ROUNDEL_CROSS_NIC`
    pub cross_nic: Option<bool>,
    /// `ROUNDEL_GDR_LEVEL`: the furthest that a NIC may be from a GPU for GPUDirect RDMA, or nothing for never.
    pub gdr_level: Option<Distance>,
}

impl Options {
    /// Reads the variables through `find`.
    pub fn read(find: impl Fn(&str) -> Option<String>) -> Result<Self, Fault> {
        let variables = Variables(&find);
        let levels = Distance::ALL.map(|level| (level.name(), Some(level)));
        let families = [
            ("AF_INET", Family::V4),
            ("4", Family::V4),
            ("AF_INET6", Family::V6),
            ("6", Family::V6),
        ];
        Ok(Self {
            node: variables.text("ROUNDEL_NODE"),
            topology: variables.text("ROUNDEL_TOPOLOGY").map(PathBuf::from),
            interfaces: variables.parse("ROUNDEL_SOCKET_IFNAME", Filter::parse)?,
            family: variables.choice("ROUNDEL_SOCKET_FAMILY", &families)?,
            streams: variables
                .number("ROUNDEL_SOCKET_STREAMS", 1..=16)?
                .unwrap_or(2)
                .into(),
            ib_is_disabled: variables.switch("ROUNDEL_IB_DISABLE")?.unwrap_or(false),
            ib_devices: variables.parse("ROUNDEL_IB_HCA", Filter::parse)?,
            gid_index: variables.number("ROUNDEL_IB_GID_INDEX", 0..=255)?,
            adaptive_routing: variables.switch("ROUNDEL_IB_ADAPTIVE_ROUTING")?,
            flush: variables.switch("ROUNDEL_IB_FLUSH")?,
            cross_nic: variables.switch("ROUNDEL_CROSS_NIC")?,
            gdr_level: variables
                .choice(
                    "ROUNDEL_GDR_LEVEL",
                    &[&[("LOC", None)], &levels[..]].concat(),
                )?
                .unwrap_or(Some(Distance::Switches)),
        })
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// An empty value is as good as none.
    fn text(&self, name: &str) -> Option<String> {
        self.0(name)
            .map(|text| text.trim().to_owned())
            .filter(|text| !text.is_empty())
    }

    fn parse<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Fault> {
        let read = |text: String| {
            parse(&text).map_err(|why| {
                Fault::new(
                    ErrorKind::InvalidArgument,
                    format!("{name} is `{text}`, but {why}"),
                )
            })
        };
        self.text(name).map(read).transpose()
    }

    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>, Fault> {
        self.parse(name, |text| {
            let found = choices
                .iter()
                .find(|(known, _)| known.eq_ignore_ascii_case(text));
            let names = || Vec::from_iter(choices.iter().map(|(known, _)| *known)).join(", ");
            found
                .map(|&(_, value)| value)
                .ok_or_else(|| format!("must be one of {}", names()))
        })
    }

    /// Nothing for `auto`, which NCCL spells 2.
    fn switch(&self, name: &str) -> Result<Option<bool>, Fault> {
        let (yes, no) = (Some(true), Some(false));
        let choices = [
            ("0", no),
            ("1", yes),
            ("false", no),
            ("true", yes),
            ("2", None),
            ("auto", None),
        ];
        self.choice(name, &choices).map(Option::flatten)
    }

    fn number(&self, name: &str, range: RangeInclusive<u8>) -> Result<Option<u8>, Fault> {
        self.parse(name, |text| {
            let number = text.parse().ok().filter(|number| range.contains(number));
            number.ok_or_else(|| format!("must be from {} to {}", range.start(), range.end()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Options, Fault> {
        Options::read(|wanted| (wanted == name).then(|| value.to_owned()))
    }

    #[test]
    fn values_may_be_typed_loosely() {
        assert_eq!(
            with("ROUNDEL_SOCKET_FAMILY", " af_inet6\r").unwrap().family,
            Some(Family::V6)
        );
        assert_eq!(with("ROUNDEL_GDR_LEVEL", "loc").unwrap().gdr_level, None);
        assert_eq!(
            with("ROUNDEL_GDR_LEVEL", "").unwrap().gdr_level,
            Some(Distance::Switches)
        );
        assert_eq!(
            with("ROUNDEL_CROSS_NIC", "False").unwrap().cross_nic,
            Some(false)
        );
    }

    #[test]
    fn a_bad_value_is_named() {
        for (name, value, cure) in [
            ("ROUNDEL_SOCKET_STREAMS", "0", "must be from 1 to 16"),
            (
                "ROUNDEL_IB_FLUSH",
                "often",
                "must be one of 0, 1, false, true, 2, auto",
            ),
            ("ROUNDEL_SOCKET_IFNAME", "^=", "it names nothing"),
        ] {
            assert_eq!(
                with(name, value).unwrap_err().message,
                format!("{name} is `{value}`, but {cure}")
            );
        }
    }
}
