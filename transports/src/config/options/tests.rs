use roundel_settings::{Scope, names_in};

use super::*;

fn with(name: &str, value: &str) -> Result<Options, Fault> {
    Options::read(|wanted| (wanted == name).then(|| value.to_owned()))
}

#[test]
fn just_the_variables_in_the_table_are_read() {
    let asked = RefCell::new(Vec::new());
    let note = |name: &str| {
        asked.borrow_mut().push(name.to_owned());
        None
    };
    Options::read(note).unwrap();
    let (mut asked, mut listed) = (asked.take(), Vec::from_iter(names_in(Scope::Communicator)));
    asked.sort();
    listed.sort_unstable();
    assert_eq!(asked, listed);
}

#[test]
fn nccls_names_and_values_work_and_ours_win() {
    let level = |text| {
        with("NCCL_NET_GDR_LEVEL", text)
            .unwrap()
            .gdr_level
            .map(Distance::name)
    };
    assert_eq!(
        ["0", "1", "2", "3", "4", "9"].map(level),
        [
            None,
            Some("PIX"),
            Some("PXB"),
            Some("PHB"),
            Some("SYS"),
            Some("SYS")
        ]
    );
    assert_eq!(
        ["-1", "3"].map(|text| with("NCCL_IB_GID_INDEX", text).unwrap().gid_index),
        [None, Some(3)]
    );
    assert_eq!(
        ["", "22", "32"].map(|text| with("NCCL_IB_TIMEOUT", text).unwrap().ib.ack_timeout),
        [20, 22, 0]
    );
    assert_eq!(with("NCCL_MAX_NCHANNELS", "112").unwrap().channels, 1..=64);
    let fault = with("NCCL_PROTO", "^LL12").unwrap_err();
    assert_eq!(
        fault.message,
        "NCCL_PROTO is `^LL12`, but `LL12` is not one of Simple, LL, LL128"
    );
    let both = Options::read(|name| match name {
        "NCCL_NTHREADS" => Some("junk".into()),
        "ROUNDEL_NTHREADS" => Some("128".into()),
        _ => None,
    });
    assert_eq!(both.unwrap().most_threads, 128);
}

#[test]
fn a_value_that_nccl_clamps_or_ignores_means_the_same_here_with_a_warning() {
    for (name, text, same_as) in [
        ("NTHREADS", "1", "512"),
        ("NTHREADS", "32", "64"),
        ("NTHREADS", "1024", "512"),
        ("NTHREADS", "-1", ""),
        ("MIN_NCHANNELS", "-1", "0"),
        ("MAX_NCHANNELS", "-1", "1"),
        ("MAX_NCHANNELS", "-2", ""),
        ("BUFFSIZE", "1000000", "999424"),
        ("LL_BUFFSIZE", "0", ""),
        ("LL128_BUFFSIZE", "4294967296", "268435456"),
        ("P2P_DISABLE", "3", "0"),
        ("P2P_LEVEL", "far", ""),
        ("SHM_DISABLE", "never", "0"),
        ("SOCKET_FAMILY", "AF_UNIX", ""),
        ("SOCKET_IFNAME", "^", ""),
        ("IB_DISABLE", "2", "1"),
        ("IB_HCA", "=mlx5_0:1:0:2,mlx5_1:", "=mlx5_0:1,mlx5_1"),
        ("IB_GID_INDEX", "-3", "-1"),
        ("IB_TIMEOUT", "3600", "16"),
        ("IB_ADAPTIVE_ROUTING", "5", "1"),
        ("IB_RETRY_CNT", "13", "7"),
        ("IB_TC", "-1", ""),
        ("IB_SL", "17", "1"),
        ("IB_QPS_PER_CONNECTION", "32", "8"),
        ("SOCKET_NTHREADS", "0", ""),
        ("NSOCKS_PERTHREAD", "64", "16"),
        ("NET", "AWS Libfabric", ""),
        ("TOPO_FILE", "/absent/topo.xml", ""),
        ("CROSS_NIC", "3", ""),
        ("NET_GDR_LEVEL", "NVL", "LOC"),
        ("NET_GDR_LEVEL", "PXN", "PXB"),
    ] {
        let twin = format!("NCCL_{name}");
        let own = Variable::find(&twin).unwrap().name;
        let settings = |options: Options| {
            let (warnings, names) = Default::default();
            format!(
                "{:?}",
                Options {
                    warnings,
                    names,
                    ..options
                }
            )
        };
        let found = with(&twin, text).unwrap();
        let warning = match same_as {
            "" => format!("{twin} is `{text}`, which is ignored"),
            _ => format!("{twin} is `{text}`, which is taken as `{same_as}`"),
        };
        assert_eq!(found.warnings, [warning]);
        assert_eq!(settings(found), settings(with(own, same_as).unwrap()));
    }
    for (name, text) in [
        ("NCCL_BUFFSIZE", "0x400000"),
        ("NCCL_BUFFSIZE", "4M"),
        ("NCCL_IB_DISABLE", "on"),
    ] {
        assert_eq!(with(name, text).unwrap().warnings, [""; 0], "{name}");
    }
    for (name, text) in [
        ("NTHREADS", "1"),
        ("IB_TIMEOUT", "3600"),
        ("GDR_LEVEL", "NVL"),
    ] {
        assert!(with(&format!("ROUNDEL_{name}"), text).is_err(), "{name}");
    }
}

#[test]
fn fuzz_nccls_values() {
    let lenient = names_in(Scope::Communicator).filter(|name| name.starts_with("NCCL_"));
    let lenient = Vec::from_iter(
        lenient.filter(|name| !matches!(*name, "NCCL_ALGO" | "NCCL_PROTO" | "NCCL_COMM_ID")),
    );
    fuzz::text(
        500,
        &["-12", "0x7fffffff", "PXB", "^=mlx5_0:1,eth"],
        |text| {
            for name in &lenient {
                assert!(with(name, text).is_ok(), "{name}={text:?}");
            }
        },
    );
}

#[test]
fn the_p2p_level_takes_nccls_names_and_numbers() {
    let level = |text| {
        with("NCCL_P2P_LEVEL", text)
            .unwrap()
            .p2p_level
            .unwrap_or_default()
            .name()
    };
    assert_eq!(
        ["", "0", "1", "3", "5", "LOC", "nvl", "NVB", "PXN", "SYS"].map(level),
        [
            "PXB", "LOC", "PIX", "PHB", "SYS", "LOC", "NVL", "NVL", "PXB", "SYS"
        ]
    );
    let fault = with("ROUNDEL_P2P_LEVEL", "far").unwrap_err();
    assert!(
        fault.message.contains("LOC, NVL, PIX, PXB, PHB, SYS"),
        "{fault}"
    );
}

#[test]
fn nccls_threads_and_sockets_give_the_streams() {
    for (threads, each, streams) in [
        ("", "", (1, 2)),
        ("4", "", (4, 8)),
        ("2", "3", (2, 6)),
        ("8", "8", (8, 16)),
    ] {
        let options = Options::read(|name| match name {
            "NCCL_SOCKET_NTHREADS" => Some(threads.into()),
            "NCCL_NSOCKS_PERTHREAD" => Some(each.into()),
            _ => None,
        });
        assert_eq!(
            options.map(|found| (found.socket_threads, found.streams)),
            Ok(streams)
        );
    }
}

#[test]
fn values_may_be_typed_loosely() {
    assert_eq!(
        with("ROUNDEL_REDUCERS", " Red-0:7000, [::1]:7001,")
            .unwrap()
            .reducers,
        ["red-0:7000", "[::1]:7001"]
    );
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
        with("ROUNDEL_CROSS_NIC", "'Off'").unwrap().cross_nic,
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
            "must be one of 1, 0, on, off, yes, no, true, false, auto, 2",
        ),
        ("ROUNDEL_SOCKET_IFNAME", "^=", "it names nothing"),
        (
            "ROUNDEL_REDUCERS",
            "a:1, b",
            "`b` must be host:port, with a port from 1 to 65535",
        ),
        (
            "ROUNDEL_IB_HCA",
            "^mlx5_0:one",
            "a port must be from 1 to 255",
        ),
        (
            "ROUNDEL_LL_BUFFSIZE",
            "1000",
            "must be a multiple of 1024 from 1024 to 268435456",
        ),
        (
            "ROUNDEL_NODE",
            &"n".repeat(256),
            "must have at most 255 bytes",
        ),
    ] {
        assert_eq!(
            with(name, value).unwrap_err().message,
            format!("{name} is `{value}`, but {cure}")
        );
    }
}
