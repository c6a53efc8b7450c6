//! NCCL's syntax for choosing interfaces and RDMA ports.

use std::fmt;

/// Prefixes with commas between them, each with an optional `:port`. A leading `^` excludes them, and a leading
/// `=` makes them whole names.
#[derive(Clone, Debug)]
pub struct Filter {
    text: String,
    excludes: bool,
    is_exact: bool,
    names: Vec<String>,
}

impl Filter {
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        let rest = text.strip_prefix('^').unwrap_or(text);
        let list = rest.strip_prefix('=').unwrap_or(rest);
        let names = Vec::from_iter(
            list.split(',')
                .map(str::trim)
                .filter(|name| !name.is_empty())
                .map(String::from),
        );
        if names.is_empty() {
            return Err("it names nothing");
        }
        Ok(Self {
            text: text.into(),
            excludes: rest != text,
            is_exact: list != rest,
            names,
        })
    }

    /// Whether it lets through an interface, or one port of a device.
    pub fn admits(&self, name: &str, port: Option<u8>) -> bool {
        let matches = |listed: &String| {
            // An interface's own name may have a colon.
            let (listed, listed_port) = match listed.split_once(':').filter(|_| port.is_some()) {
                Some((device, number)) => (device, number.parse().ok()),
                None => (listed.as_str(), port),
            };
            listed_port == port
                && if self.is_exact {
                    name == listed
                } else {
                    name.starts_with(listed)
                }
        };
        self.names.iter().any(matches) != self.excludes
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_whole_names_exclusions_and_ports() {
        let all = [
            ("eth1", None),
            ("eth10", None),
            ("ib0", None),
            ("mlx5_1", Some(1)),
            ("mlx5_10", Some(2)),
        ];
        for (text, expected) in [
            ("eth", "eth1 eth10"),
            ("=eth1, ib0", "eth1 ib0"),
            ("^eth,mlx", "ib0"),
            ("^=eth1,mlx5_1", "eth10 ib0 mlx5_10"),
            ("mlx5:2", "mlx5_10"),
            ("=mlx5_1:1,mlx5_10:1", "mlx5_1"),
        ] {
            let filter = Filter::parse(text).unwrap();
            let admitted = all.iter().filter(|(name, port)| filter.admits(name, *port));
            assert_eq!(
                Vec::from_iter(admitted.map(|(name, _)| *name)).join(" "),
                expected
            );
        }
    }
}
