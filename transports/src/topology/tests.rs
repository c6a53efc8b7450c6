use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use super::*;

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/samples/hardware-v1.json");

fn open(path: impl Into<PathBuf>) -> Result<Hardware, Fault> {
    Hardware::find(Some(&path.into()))
}

fn open_bytes(bytes: impl AsRef<[u8]>) -> Result<Hardware, Fault> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    open(file.path())
}

struct Tree(tempfile::TempDir);

impl Tree {
    fn put(&self, folder: &str, files: &[(&str, &str)]) {
        let folder = self.0.path().join("devices").join(folder);
        fs::create_dir_all(&folder).unwrap();
        for (name, text) in files {
            fs::write(folder.join(name), format!("{text}\n")).unwrap();
        }
    }

    /// Makes a device, and lists it under its bus or class.
    fn list(&self, index: &str, folder: &str, files: &[(&str, &str)]) {
        self.put(folder, files);
        let (index, folder) = (
            self.0.path().join(index),
            self.0.path().join("devices").join(folder),
        );
        fs::create_dir_all(&index).unwrap();
        symlink(&folder, index.join(folder.file_name().unwrap())).unwrap();
    }

    fn card(&self, folder: &str, vendor: &str, class: &str, node: &str) {
        let files = [
            ("vendor", vendor),
            ("class", class),
            ("numa_node", node),
            ("max_link_speed", "16.0 GT/s PCIe"),
            ("max_link_width", "16"),
        ];
        self.list("bus/pci/devices", folder, &files);
    }
}

#[test]
fn sysfs_gives_what_the_version_1_sample_holds() {
    let tree = Tree(tempfile::tempdir().unwrap());
    for (node, cores) in [
        ("node0", "0-1,4"),
        ("node1", "2-3"),
        ("node2", ""),
        ("power", ""),
    ] {
        tree.put(&format!("system/node/{node}"), &[("cpulist", cores)]);
    }
    let switch = "pci0000:10/0000:10:01.0/0000:11:00.0";
    tree.put(
        switch,
        &[
            ("max_link_speed", "8.0 GT/s PCIe"),
            ("max_link_width", "16"),
        ],
    );
    for (folder, class, node) in [
        (
            &*format!("{switch}/0000:12:00.0/0000:1a:00.0"),
            "0x030200",
            "0",
        ),
        (
            &format!("{switch}/0000:12:00.0/0000:1a:00.1"),
            "0x040300",
            "0",
        ),
        (
            &format!("{switch}/0000:12:02.0/0000:1c:00.0/0000:1d:00.0/0000:1e:00.0"),
            "0x030200",
            "0",
        ),
        ("pci0000:40/0000:40:01.0/0000:41:00.0", "0x030000", "0"),
        (
            "VMBUS:01/pci0000:80/0000:80:01.0/0000:81:00.0",
            "0x030200",
            "1",
        ),
    ] {
        tree.card(folder, "0x10de", class, node);
    }
    tree.card("pci0000:00/0000:00:02.0", "0x1a03", "0x030000", "0");
    let nic = format!("{switch}/0000:12:01.0/0000:1b:00.0");
    tree.card(&nic, "0x15b3", "0x020700", "0");
    tree.list("class/infiniband", &format!("{nic}/infiniband/mlx5_0"), &[]);
    for (port, rate) in [(1, "10 Gb/sec (4X SDR)"), (2, "200 Gb/sec (4X HDR)")] {
        tree.put(
            &format!("{nic}/infiniband/mlx5_0/ports/{port}"),
            &[("rate", rate)],
        );
    }
    tree.list("class/infiniband", "virtual/infiniband/rxe0", &[]);
    let unknown = [
        ("numa_node", "-1"),
        ("max_link_speed", "Unknown"),
        ("max_link_width", "255"),
    ];
    tree.put("pci0000:00/0000:00:03.0", &unknown);
    tree.list(
        "class/net",
        "pci0000:00/0000:00:03.0/virtio2/net/eth0",
        &[("speed", "2500")],
    );
    tree.list("class/net", "virtual/net/lo", &[]);
    fs::write(tree.0.path().join("class/net/bonding_masters"), "").unwrap();
    symlink("gone", tree.0.path().join("bus/pci/devices/0000:99:00.0")).unwrap();

    assert_eq!(sysfs::discover(tree.0.path()), open(SAMPLE).unwrap());
}

#[test]
fn a_machine_without_sysfs_is_empty() {
    let hardware = sysfs::discover(tempfile::tempdir().unwrap().path());
    assert_eq!(hardware, Hardware::default());
    assert_eq!(hardware.distance("mlx5_0", None), Distance::System);
    assert_eq!(hardware.to_string(), "No NVIDIA GPU\nNo RDMA device\n");
}

#[test]
fn distances_follow_the_tree() {
    let hardware = open(SAMPLE).unwrap();
    for (gpu, distance) in [
        ("0000:1A:00.0", Distance::Switch),
        ("00000000:1e:00.0", Distance::Switches),
        ("0000:41:00.0", Distance::Bridge),
        ("0000:81:00.0", Distance::System),
        ("0000:99:00.0", Distance::System),
        ("", Distance::System),
    ] {
        assert_eq!(hardware.distance("mlx5_0", Some(gpu)), distance, "{gpu}");
        assert_eq!(hardware.distance("rxe0", Some(gpu)), Distance::System);
    }
    let nic = hardware.rdma_devices[0].slot.as_ref().unwrap();
    assert_eq!(hardware.to_cores(nic, |core| core == 4), Distance::Bridge);
    assert_eq!(hardware.to_cores(nic, |core| core >= 3), Distance::System);
    let unknown = hardware.locate("0000:99:00.0");
    assert_eq!(unknown.distance(&unknown), Distance::System);
    let report = hardware.to_string();
    assert!(report.starts_with("NUMA node 0: cores 0-1,4\n"), "{report}");
    assert!(
        report.contains("\nGPU1    PXB     -   PHB   SYS     PXB\n"),
        "{report}"
    );
}

#[test]
fn one_processor_is_no_numa() {
    let mut hardware = open(SAMPLE).unwrap();
    assert_eq!(hardware.numa_node("0000:81:00.0"), Some((1, vec![2, 3])));
    hardware.numa_nodes.remove(0);
    assert_eq!(hardware.numa_node("0000:81:00.0"), None);
    assert_eq!(
        hardware.distance("mlx5_0", Some("0000:81:00.0")),
        Distance::Bridge
    );
    assert_eq!(hardware.distance("mlx5_0", None), Distance::Bridge);
}

#[test]
fn a_saved_file_opens_after_a_windows_editor() {
    for hardware in [open(SAMPLE).unwrap(), sysfs::discover(Path::new("/sys"))] {
        let edited = format!("\u{feff}{}", hardware.to_json().replace('\n', "\r\n"));
        let utf16 = Vec::from_iter(edited.encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(open_bytes(edited).unwrap(), hardware);
        assert_eq!(open_bytes(utf16).unwrap(), hardware);
    }
}

#[test]
fn nccls_xml_moves_what_it_lists_and_leaves_the_rest() {
    let xml = r#"<system version="1"><cpu numaid="5" affinity="1,00000003">
        <pci busid="ffff:ff:01.0">
            <pci busid="0000:1B:00.0" class="0x020700"/>
            <pci busid="0000:81:00.0" class="0x030200"><gpu dev="0"/></pci>
            <pci busid="ffff:ff:02.0"><pci busid="0000:41:00.0" class="0x030200"/></pci>
            <pci busid="0000:77:00.0"><nic><net name="rxe0"/></nic></pci>
        </pci>
        <pci busid="0000:99:00.0" class="0x030200"/>
    </cpu></system>"#;
    let hardware = file::parse(xml.as_bytes(), || open(SAMPLE).unwrap()).unwrap();
    for nic in ["mlx5_0", "rxe0"] {
        let gpus = [
            "0000:81:00.0",
            "0000:41:00.0",
            "0000:99:00.0",
            "0000:1a:00.0",
        ];
        assert_eq!(
            gpus.map(|gpu| hardware.distance(nic, Some(gpu))),
            Distance::ALL
        );
    }
    assert_eq!(
        hardware.numa_node("0000:41:00.0"),
        Some((5, vec![0, 1, 32]))
    );
    assert_eq!(open_bytes(hardware.to_json()).unwrap(), hardware);
    fuzz::text(500, &[xml], |text| {
        if let Ok(hardware) = file::parse(text.as_bytes(), Hardware::default) {
            assert!(hardware.to_string().contains("RDMA device"));
        }
    });
}

#[test]
fn a_cards_other_functions_go_with_it_unless_they_are_listed() {
    let xml = r#"<system><cpu numaid="0"><pci busid="ffff:ff:01.0">
        <pci busid="0000:3b:00.0" class="0x020700"/><pci busid="0000:3c:00.0" class="0x030200"/>
        </pci><pci busid="0000:3b:07.0" class="0x020000"/></cpu></system>"#;
    let nics =
        ["00.0", "00.1", "02.3", "07.0"].map(|end| (end.to_owned(), format!("0000:3b:{end}")));
    let hardware = Hardware::in_cloud(&nics, xml);
    let distances = nics.map(|(name, _)| hardware.distance(&name, Some("0000:3c:00.0")).name());
    assert_eq!(distances, ["PIX", "PIX", "PIX", "PHB"]);
}

#[test]
fn spaces_round_a_name_are_dropped() {
    let padded = (fs::read_to_string(SAMPLE).unwrap()).replace("mlx5_0", " mlx5_0 ");
    assert_eq!(open_bytes(padded).unwrap(), open(SAMPLE).unwrap());
}

#[test]
fn a_bad_file_is_explained() {
    let sample = fs::read_to_string(SAMPLE).unwrap();
    let edit = |from: &str, to: &str| sample.replacen(from, to, 1).into_bytes();
    for (bytes, cause) in [
        (vec![], "it is not JSON"),
        (b"<system>".to_vec(), "it is not XML"),
        (b"<graphs/>".to_vec(), "it starts with `<graphs>`"),
        (
            b"<system><cpu>\n<pci busid='3b'/></cpu></system>".to_vec(),
            "the `<pci>` at line 2 has no busid",
        ),
        (
            format!(
                "<system><cpu>{}{}</cpu></system>",
                "<pci busid='0:0:0.0'>".repeat(20),
                "</pci>".repeat(20)
            )
            .into(),
            "more than 16 switches",
        ),
        ("<a>".repeat(100_000).into(), "it is not XML"),
        (b"{\n\xe9".to_vec(), "at line 2; save it as UTF-8"),
        (vec![b'['; 100_000], "recursion limit"),
        (edit("mlx5_0", &"m".repeat(70_000)), "more than 1024 bytes"),
        (
            edit("pci0000:40/", &"pci0000:40/".repeat(100)),
            "more than 1024 bytes",
        ),
        (
            edit(
                "\"gpus\": [",
                &format!("\"gpus\": [{}", "{\"path\": \"\"},".repeat(4096)),
            ),
            "entries; the limit is 4096",
        ),
        (b"[1]".to_vec(), "it has no format_version"),
        (vec![b' '; 5 << 20], "larger than 4 MiB"),
        (
            edit("\": 1,", "\": 2, \"new\": 0,"),
            "format_version is 2, and this build reads 1",
        ),
        (edit("gpus", "gpu"), "unknown field `gpu`"),
        (edit("[2, 3]", "[2, -3]"), "at `numa_nodes[1].cores[1]`"),
        (
            edit("pci0000:40/", ""),
            "`0000:40:01.0/0000:41:00.0` is not a PCIe path",
        ),
        (
            edit("\"numa_node\": 1", "\"numa_node\": 7"),
            "0000:81:00.0 is on NUMA node 7",
        ),
    ] {
        let fault = open_bytes(bytes).unwrap_err();
        assert!(
            fault.message.starts_with("cannot use the topology file `")
                && fault.message.contains(cause),
            "{fault}"
        );
    }
    let fault = open(format!("{SAMPLE}.missing")).unwrap_err();
    assert!(fault.message.contains("cannot be read"), "{fault}");
}

#[test]
fn fuzz_files() {
    fuzz::text(1000, &[fs::read_to_string(SAMPLE).unwrap()], |text| {
        let Ok(hardware) = super::file::parse(text.as_bytes(), Hardware::default) else {
            return;
        };
        assert!(hardware.to_string().contains("RDMA device"));
        for gpu in hardware.gpus.iter().map(super::Slot::name) {
            assert_ne!(hardware.locate(gpu), super::Location::default());
            hardware.numa_node(gpu);
            hardware.distance("mlx5_0", Some(gpu));
        }
        hardware.distance("mlx5_0", None);
        let saved = super::file::parse(hardware.to_json().as_bytes(), Hardware::default).unwrap();
        assert_eq!(saved.gpus.len(), hardware.gpus.len());
    });
}
