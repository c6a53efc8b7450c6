//! Every `ROUNDEL_` variable. `docs/settings.md` describes each.

pub(crate) const PREFIX: &str = "ROUNDEL_";

/// What reads a variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Each new communicator.
    Communicator,
    /// A rank that joins a launcher's job.
    Launcher,
    /// The build script.
    Build,
    /// This repository's tests.
    Tests,
    /// Build scripts set it, and cargo passes it on to the programs that it runs.
    Internal,
}

/// Each variable's name and scope, in the manual's order.
pub const VARIABLES: &[(&str, Scope)] = &[
    ("ROUNDEL_TIMEOUT", Scope::Communicator),
    ("ROUNDEL_BUFFSIZE", Scope::Communicator),
    ("ROUNDEL_LL_BUFFSIZE", Scope::Communicator),
    ("ROUNDEL_LL128_BUFFSIZE", Scope::Communicator),
    ("ROUNDEL_NODE", Scope::Communicator),
    ("ROUNDEL_TOPOLOGY", Scope::Communicator),
    ("ROUNDEL_SOCKET_IFNAME", Scope::Communicator),
    ("ROUNDEL_SOCKET_FAMILY", Scope::Communicator),
    ("ROUNDEL_SOCKET_STREAMS", Scope::Communicator),
    ("ROUNDEL_IB_DISABLE", Scope::Communicator),
    ("ROUNDEL_IB_HCA", Scope::Communicator),
    ("ROUNDEL_IB_GID_INDEX", Scope::Communicator),
    ("ROUNDEL_IB_ADAPTIVE_ROUTING", Scope::Communicator),
    ("ROUNDEL_IB_FLUSH", Scope::Communicator),
    ("ROUNDEL_CROSS_NIC", Scope::Communicator),
    ("ROUNDEL_GDR_LEVEL", Scope::Communicator),
    ("ROUNDEL_ROOT", Scope::Launcher),
    ("ROUNDEL_SECRET", Scope::Launcher),
    ("ROUNDEL_JOB", Scope::Launcher),
    ("ROUNDEL_PTX_TARGETS", Scope::Build),
    ("ROUNDEL_REQUIRE_PTX", Scope::Build),
    ("ROUNDEL_CACHE_DIR", Scope::Build),
    ("ROUNDEL_TEST_SAMPLE", Scope::Tests),
    ("ROUNDEL_TEST_LAUNCHERS", Scope::Tests),
    ("ROUNDEL_PTX_TABLE", Scope::Internal),
    ("ROUNDEL_PTXAS", Scope::Internal),
    ("ROUNDEL_BUILD_SCRIPT", Scope::Internal),
];

/// The names of one scope's variables.
pub fn names_in(scope: Scope) -> impl Iterator<Item = &'static str> {
    let own = VARIABLES.iter().filter(move |row| row.1 == scope);
    own.map(|row| row.0)
}

pub(crate) fn is_listed(name: &str) -> bool {
    VARIABLES.iter().any(|row| row.0 == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_a_row_for_each_variable_under_its_scope() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
        let (page, mut documented) = (std::fs::read_to_string(path).unwrap(), Vec::new());
        for section in page.split("\n## ") {
            let scope = match section.lines().next().unwrap() {
                "Communicators" => Scope::Communicator,
                "Launchers" => Scope::Launcher,
                "Builds" => Scope::Build,
                "Tests" => Scope::Tests,
                _ => Scope::Internal,
            };
            let rows = section
                .lines()
                .filter(|line| line.starts_with("| `ROUNDEL_"));
            documented.extend(rows.map(|row| (row.split('`').nth(1).unwrap(), scope)));
        }
        assert_eq!(documented, VARIABLES);
    }
}
