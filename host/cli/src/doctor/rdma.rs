//! RDMA devices, their ports, and whether ranks would use them. Sockets stand in, so nothing here is a failure.

use std::fs;
use std::path::{Path, PathBuf};

use super::finding::{Finding, Verdict};

/// `usable` has the ports that a rank would use, or why it would use none.
pub(super) fn check(
    sysfs: &Path,
    usable: Result<Vec<String>, &String>,
    why_disabled: Option<String>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (device, folder) in entries(sysfs) {
        let ports = entries(&folder.join("ports")).into_iter();
        findings.extend(ports.map(|(number, folder)| port(&format!("{device}:{number}"), &folder)));
    }
    let sockets = |why: &str| format!("nodes would talk over sockets: {why}");
    findings.push(match usable {
        _ if let Some(why) = why_disabled => Finding::new(Verdict::Note, sockets(&why), "for RDMA, unset it"),
        Ok(ports) => Finding::ok(format!("ranks would use {}", ports.join(", "))),
        Err(_) if findings.is_empty() => Finding::new(
            Verdict::Note,
            sockets("there is no RDMA device"),
            "for RDMA, load the NIC's driver, and pass /dev/infiniband into any container",
        ),
        Err(why) => Finding::new(
            Verdict::Warning,
            sockets(why),
            "install ibverbs-providers, see that `ibv_devinfo` shows an active port, and check ROUNDEL_IB_HCA and \
             ROUNDEL_IB_GID_INDEX",
        ),
    });
    findings
}

fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut all = Vec::from_iter(found.map(|entry| {
        (
            entry.file_name().to_string_lossy().into_owned(),
            entry.path(),
        )
    }));
    all.sort();
    all
}

fn port(name: &str, folder: &Path) -> Finding {
    let [state, link, rate] = ["state", "link_layer", "rate"].map(|file| {
        fs::read_to_string(folder.join(file))
            .map_or("unknown".into(), |text| text.trim().to_owned())
    });
    // As in `4: ACTIVE`.
    let state = state.rsplit(' ').next().unwrap_or_default();
    let (verdict, cure) = match state {
        "ACTIVE" => (Verdict::Ok, ""),
        "INIT" | "ARMED" => (
            Verdict::Warning,
            "start a subnet manager, such as `opensm`, on the fabric",
        ),
        _ => (
            Verdict::Note,
            "if it is meant for use, check its cable and bring its link up",
        ),
    };
    Finding::new(verdict, format!("{name} is {state}: {link}, {rate}"), cure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_port_is_judged_and_idle_devices_are_a_warning() {
        let (sysfs, why) = (tempfile::tempdir().unwrap(), "the reason".to_owned());
        let report = |usable, is_disabled: bool| {
            Vec::from_iter(
                check(
                    sysfs.path(),
                    usable,
                    is_disabled.then(|| "ROUNDEL_IB_DISABLE is set".into()),
                )
                .iter()
                .map(Finding::to_string),
            )
        };
        assert!(
            report(Err(&why), false)[0]
                .starts_with("note     nodes would talk over sockets: there is no")
        );
        for (port, state) in [(1, "4: ACTIVE\n"), (2, "2: INIT\n"), (3, "1: DOWN\n")] {
            let folder = sysfs.path().join(format!("mlx5_0/ports/{port}"));
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("state"), state).unwrap();
            fs::write(folder.join("link_layer"), "InfiniBand\n").unwrap();
        }
        let idle = report(Err(&why), false);
        assert_eq!(idle[0], "ok       mlx5_0:1 is ACTIVE: InfiniBand, unknown");
        assert!(
            idle[1].contains("opensm") && idle[2].contains("cable"),
            "{idle:?}"
        );
        assert!(idle[3].starts_with("warning  nodes would talk over sockets: the reason"));
        assert!(report(Err(&why), true)[3].starts_with("note"));
        assert_eq!(
            report(Ok(vec!["mlx5_0:1".into()]), false)[3],
            "ok       ranks would use mlx5_0:1"
        );
    }
}
