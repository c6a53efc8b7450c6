//! NCCL's variables that choose a route for data, and that Roundel has no counterpart of.

use std::collections::BTreeSet;
use std::env;

use crate::nccl::PREFIX;
use crate::{NcclFiles, Variable, Variables};

/// How their names start. Whole families are listed, so that those which NCCL adds later are named too.
const OF_ROUTES: [&str; 17] = [
    "COLLNET_",
    "FASTRAK_",
    "GDR",
    "GPUDIRECTTCPX_",
    "GRAPH_FILE",
    "HOSTID",
    "IB_",
    "MNNVL_",
    "NCHANNELS_PER_NET_PEER",
    "NET",
    "NVB_DISABLE",
    "NVLS_ENABLE",
    "OOB_NET_",
    "P2P_DIRECT_DISABLE",
    "P2P_PXN_LEVEL",
    "PXN_",
    "TUNER_PLUGIN",
];

/// Those that ask for what Roundel does anyway, with any of these values.
const MET: [(&str, &[&str]); 12] = [
    ("COLLNET_ENABLE", &["0"]),
    ("GDRCOPY_ENABLE", &["0"]),
    ("IB_PCI_RELAXED_ORDERING", &["1", "2"]),
    ("IB_ROCE_VERSION_NUM", &["2"]),
    ("IB_SPLIT_DATA_ON_QPS", &["0"]),
    ("MNNVL_ENABLE", &["0"]),
    ("NET_GDR_READ", &["1"]),
    ("NET_PLUGIN", &["none"]),
    ("NVLS_ENABLE", &["0"]),
    ("P2P_PXN_LEVEL", &["0"]),
    ("PXN_DISABLE", &["1"]),
    ("TUNER_PLUGIN", &["none"]),
];

/// A warning that names those which the environment or NCCL's files set, if there are any.
pub fn unheeded() -> Option<String> {
    let set = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    among(
        set.chain(NcclFiles::real().names().cloned()).collect(),
        Variables::REAL,
    )
}

fn among(names: BTreeSet<String>, variables: Variables<'_>) -> Option<String> {
    let describe = |name: &String| {
        let rest = name.strip_prefix(PREFIX)?;
        let value = variables.text(name)?;
        let is_met = |(known, values): &(&str, &[&str])| {
            *known == rest && values.iter().any(|met| met.eq_ignore_ascii_case(&value))
        };
        let is_of_routes = OF_ROUTES.iter().any(|start| rest.starts_with(start));
        (is_of_routes && Variable::find(name).is_none() && !MET.iter().any(is_met))
            .then(|| format!("{}={}", name.escape_debug(), value.escape_debug()))
    };
    let found = Vec::from_iter(names.iter().filter_map(describe));
    (!found.is_empty()).then(|| {
        format!(
            "Roundel does not heed {}, by which NCCL would route data",
            found.join(", ")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_would_change_a_route_is_named() {
        let warning = |set: &[(&str, &str)]| {
            let find = |name: &str| Some(set.iter().find(|pair| pair.0 == name)?.1.to_owned());
            among(
                set.iter().map(|pair| pair.0.to_owned()).collect(),
                Variables(&find),
            )
        };
        let harmless = [
            ("NCCL_IB_TC", "106"),
            ("NCCL_NET", "IB"),
            ("NCCL_VERSION", "2.28"),
            ("NCCL_NET_PLUGIN", "None"),
            ("NCCL_PXN_DISABLE", " 1"),
            ("NCCL_IB_MERGE_NICS", ""),
            ("IB_NEW", "1"),
        ];
        assert_eq!(warning(&harmless), None);
        assert_eq!(
            warning(&[("NCCL_NET_PLUGIN", "ofi"), ("NCCL_IB_NEW", "a\nb")]).unwrap(),
            "Roundel does not heed NCCL_IB_NEW=a\\nb, NCCL_NET_PLUGIN=ofi, by which NCCL would route data"
        );
    }
}
