use std::net::IpAddr;

use roundel_transports::Family;

use super::detect::{Kind, detect};
use super::root::{Root, choose};
use super::*;

const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 \
    MASTER_ADDR=master MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=2 \
    OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=prterun-a-7@1";
const MPICH: &str = "PMI_RANK=3 PMI_SIZE=6 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=3";
const SBATCH: &str =
    "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=64 SLURM_JOB_NODELIST=n[01-08]";
const SRUN: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2 \
    SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[03-04]";

/// Later settings replace earlier ones.
fn under<T>(layers: &[&str], act: impl FnOnce(Variables<'_>) -> T) -> T {
    let value = |name: &str| {
        let mut settings = layers
            .iter()
            .flat_map(|layer| layer.split_whitespace())
            .rev();
        settings.find_map(|setting| Some(setting.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    act(Variables(&value))
}

fn root(kind: Kind, layers: &[&str]) -> Result<Root> {
    under(layers, |variables| Root::find(kind, "job", variables))
}

#[test]
fn the_innermost_launcher_wins() {
    for (layers, expected) in [
        (&[][..], None),
        (&[SBATCH], None),
        (&[SRUN, "SLURM_STEP_ID=4294967290"], None),
        (&[SBATCH, SRUN], Some((Kind::Srun, 1, 2, 0, false))),
        (
            &[SRUN, "SLURM_STEP_NUM_NODES=1 PMI_RANK=1 PMI_SIZE=2"],
            Some((Kind::Srun, 1, 2, 0, true)),
        ),
        (&[SBATCH, SRUN, MPICH], Some((Kind::Mpich, 3, 6, 0, false))),
        (
            &[SBATCH, SRUN, OPEN_MPI],
            Some((Kind::OpenMpi, 2, 3, 2, true)),
        ),
        (&[SRUN, TORCHRUN], Some((Kind::Torchrun, 5, 8, 1, false))),
        (
            &[OPEN_MPI, TORCHRUN],
            Some((Kind::Torchrun, 5, 8, 1, false)),
        ),
    ] {
        let found = under(layers, detect).unwrap();
        let found = found.map(|it| {
            (
                it.kind,
                it.rank,
                it.ranks,
                it.local_rank,
                it.is_on_one_machine,
            )
        });
        assert_eq!(found, expected, "{layers:?}");
    }
}

#[test]
fn a_missing_or_bad_variable_is_named() {
    for (change, message) in [
        (
            "RANK=",
            "TORCHELASTIC_RUN_ID is set, as under torchrun, but RANK is not",
        ),
        ("RANK=-1", "RANK is `-1`, but must be a whole number"),
        (
            "RANK=8",
            "RANK is 8, but must be less than WORLD_SIZE, which is 8",
        ),
        (
            "LOCAL_RANK=9",
            "LOCAL_RANK is 9, but must be less than WORLD_SIZE, which is 8",
        ),
        (
            "LOCAL_WORLD_SIZE=0",
            "LOCAL_WORLD_SIZE is 0, but must be from 1 to 8",
        ),
    ] {
        assert_eq!(
            under(&[TORCHRUN, change], detect).unwrap_err().to_string(),
            message
        );
    }
}

#[test]
fn a_job_has_one_name_on_all_ranks_and_shares_it_with_none() {
    for (kind, base, other_rank, other_job) in [
        (
            Kind::Torchrun,
            TORCHRUN,
            "RANK=0 TORCHELASTIC_RESTART_COUNT=1",
            "MASTER_PORT=29501",
        ),
        (
            Kind::OpenMpi,
            OPEN_MPI,
            "OMPI_COMM_WORLD_RANK=0",
            "PMIX_NAMESPACE=prterun-a-8@1",
        ),
        (Kind::Srun, SRUN, "SLURM_PROCID=0", "SLURM_STEP_ID=1"),
        (Kind::Srun, SRUN, "SLURM_PROCID=0", "ROUNDEL_JOB=mine"),
    ] {
        let job = |change| under(&[base, change], |variables| kind.job(variables)).unwrap();
        assert_eq!(job(""), job(other_rank));
        assert_ne!(job(""), job(other_job));
    }
    let error = under(&[OPEN_MPI, "PMIX_NAMESPACE="], |variables| {
        Kind::OpenMpi.job(variables)
    });
    assert!(
        error
            .unwrap_err()
            .to_string()
            .contains("export ROUNDEL_JOB")
    );
}

#[test]
fn the_root_comes_from_the_first_variable_that_names_it() {
    let derived = root(Kind::Srun, &[SRUN]).unwrap().port;
    assert!((20000..29400).contains(&derived));
    for (change, host, port) in [
        ("", "n03", derived),
        ("MASTER_ADDR=master", "n03", derived),
        ("MASTER_ADDR=master SLURM_STEP_NODELIST=", "master", derived),
        ("MASTER_ADDR=master ROUNDEL_ROOT=mine", "mine", derived),
        ("ROUNDEL_ROOT=mine:123", "mine", 123),
        ("ROUNDEL_ROOT=fd00::1", "fd00::1", derived),
        ("ROUNDEL_ROOT=[fd00::1]", "fd00::1", derived),
        ("ROUNDEL_ROOT=[fd00::1]:123", "fd00::1", 123),
    ] {
        let found = root(Kind::Srun, &[SRUN, change]).unwrap();
        assert_eq!((&*found.host, found.port), (host, port));
    }
    for text in [":1", "a:", "a:0", "a:65536", "[::1", "[::1]1", "tcp://a:1"] {
        let error = root(Kind::Srun, &[&format!("ROUNDEL_ROOT={text}")]).unwrap_err();
        assert!(
            error.to_string().contains("must be a host or host:port"),
            "{error}"
        );
    }
    let error = root(Kind::OpenMpi, &[SRUN, OPEN_MPI]).unwrap_err();
    assert!(
        error.to_string().contains("`mpirun -x ROUNDEL_ROOT=HOST`"),
        "{error}"
    );
}

#[test]
fn a_launchers_port_is_never_taken() {
    let usual = root(Kind::Torchrun, &[TORCHRUN]).unwrap().port;
    for (kind, name) in [
        (Kind::Torchrun, "MASTER_PORT"),
        (Kind::Srun, "SLURM_SRUN_COMM_PORT"),
    ] {
        assert_ne!(
            root(kind, &[TORCHRUN, &format!("{name}={usual}")])
                .unwrap()
                .port,
            usual
        );
    }
    let error = root(Kind::Torchrun, &[TORCHRUN, "ROUNDEL_ROOT=a:29500"]).unwrap_err();
    assert!(
        error.to_string().contains("that port is MASTER_PORT"),
        "{error}"
    );
}

/// Nothing is resolved, bound or dialled here.
#[test]
fn a_name_that_its_own_machine_takes_for_loopback_is_still_reachable() {
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    for (host, resolved, own, expected) in [
        ("node", "127.0.1.1", "192.0.2.7", ["192.0.2.7", "0.0.0.0"]),
        ("node", "127.0.1.1", "127.0.0.1", ["127.0.0.1"; 2]),
        ("node", "192.0.2.9", "192.0.2.7", ["192.0.2.9"; 2]),
        ("localhost", "127.0.0.1", "192.0.2.7", ["127.0.0.1"; 2]),
        ("::1", "::1", "192.0.2.7", ["::1"; 2]),
    ] {
        let root = Root {
            host: host.into(),
            port: 1,
            source: "ROUNDEL_ROOT",
        };
        let found = root.addresses(ip(resolved), false, || Ok(ip(own))).unwrap();
        assert_eq!([found.dial.ip(), found.listen.ip()], expected.map(ip));
    }
    let master = root(Kind::Torchrun, &["MASTER_ADDR=localhost"]).unwrap();
    let found = master.addresses(ip("127.0.0.1"), false, || Ok(ip("192.0.2.7")));
    assert_eq!(found.unwrap().listen.ip(), ip("0.0.0.0"));
    let found = master
        .addresses(ip("198.51.100.1"), true, || Ok(ip("192.0.2.7")))
        .unwrap();
    assert_eq!(
        [found.dial.ip(), found.listen.ip()],
        ["192.0.2.7", "0.0.0.0"].map(ip)
    );
    let found = ["fe80::1", "2001:db8::1", "192.0.2.9", "192.0.2.7"].map(ip);
    assert_eq!(choose(found.into_iter(), None), Some(found[3]));
    assert_eq!(choose(found.into_iter(), Some(Family::V6)), Some(found[1]));
}
