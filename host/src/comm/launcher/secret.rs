//! A secret that all of a launcher's ranks have without talking to each other.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use roundel_settings::{Variables, text};

use super::detect::Kind;
use crate::{Error, ErrorKind, Result};

const CURE: &str = "export ROUNDEL_SECRET to all ranks instead";
/// The fewest bytes of a key file. Roundel writes 64 hexadecimal digits.
const SHORTEST_KEY: usize = 32;

pub(super) fn find(kind: Option<Kind>, variables: Variables<'_>) -> Result<Vec<u8>> {
    // Open MPI up to version 4 draws this for each job.
    let drawn = || {
        (variables.text("OMPI_MCA_orte_precondition_transports"))
            .filter(|_| kind == Some(Kind::OpenMpi))
    };
    if let Some(secret) = variables.text("ROUNDEL_SECRET").or_else(drawn) {
        return Ok(secret.into_bytes());
    }
    let folder = |name| (variables.text(name).map(PathBuf::from)).filter(|path| path.is_absolute());
    let config = folder("XDG_CONFIG_HOME").or_else(|| Some(folder("HOME")?.join(".config")));
    let config = config.ok_or_else(|| {
        Error::invalid(format!(
            "neither HOME nor XDG_CONFIG_HOME names a folder for the user's key; {CURE}"
        ))
    })?;
    let (folder, path) = (config.join("roundel"), config.join("roundel/key"));
    let key = match read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            create(&folder, &path).and_then(|()| read(&path))
        }
        outcome => outcome,
    };
    key.map_err(|error| {
        let message = format!(
            "cannot use the key file {}: {error}; or {CURE}",
            path.display()
        );
        Error::new(ErrorKind::System, message)
    })
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a plain file; remove it"));
    }
    if metadata.mode() & 0o077 != 0 {
        return Err(io::Error::other(
            "other users have access to it; give it mode 600",
        ));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(4096).read_to_end(&mut bytes)?;
    // A copy that an editor has saved is the same key. One that is not text is taken as it is.
    let bytes = text::decode(&bytes).map_or(bytes, String::into_bytes);
    let key = bytes.trim_ascii();
    if key.len() < SHORTEST_KEY {
        return Err(io::Error::other(format!(
            "it has fewer than {SHORTEST_KEY} bytes; remove it to get a new one"
        )));
    }
    Ok(key.to_vec())
}

/// All ranks may do this at once, over NFS too. The file appears whole, and never replaces another.
fn create(folder: &Path, path: &Path) -> io::Result<()> {
    let mut key = [0; 32];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut key, rustix::rand::GetRandomFlags::empty())
    })?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    // Its mode is 600.
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(draft, "{}", hex::encode(key))?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    fn with(kind: Kind, pairs: &[(&str, &str)]) -> Result<Vec<u8>> {
        let value = |name: &str| Some(pairs.iter().find(|pair| pair.0 == name)?.1.to_owned());
        find(Some(kind), Variables(&value))
    }

    fn at_home(home: &Path) -> Result<Vec<u8>> {
        with(
            Kind::Srun,
            &[
                ("HOME", home.to_str().unwrap()),
                ("XDG_CONFIG_HOME", "relative"),
            ],
        )
    }

    #[test]
    fn ranks_that_race_get_one_private_key() {
        let (home, other, start) = (
            tempfile::tempdir().unwrap(),
            tempfile::tempdir().unwrap(),
            Barrier::new(16),
        );
        let rank = || {
            start.wait();
            at_home(home.path()).unwrap()
        };
        let keys = thread::scope(|scope| {
            [(); 16]
                .map(|()| scope.spawn(rank))
                .map(|rank| rank.join().unwrap())
        });
        assert!(keys.iter().all(|key| key.len() == 64 && *key == keys[0]));
        assert_ne!(at_home(other.path()).unwrap(), keys[0]);
        let folder = home.path().join(".config/roundel");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        assert_eq!(
            fs::metadata(folder.join("key")).unwrap().mode() & 0o777,
            0o600
        );
    }

    #[test]
    fn a_key_saved_by_a_windows_editor_is_the_same_key() {
        let home = tempfile::tempdir().unwrap();
        let key = at_home(home.path()).unwrap();
        let saved = format!("\u{feff}{}\r\n", str::from_utf8(&key).unwrap());
        let utf16 = Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [saved.into_bytes(), utf16] {
            fs::write(home.path().join(".config/roundel/key"), bytes).unwrap();
            assert_eq!(at_home(home.path()).unwrap(), key);
        }
    }

    #[test]
    fn an_open_or_short_key_is_refused() {
        let home = tempfile::tempdir().unwrap();
        at_home(home.path()).unwrap();
        let (path, error) = (home.path().join(".config/roundel/key"), || {
            at_home(home.path()).unwrap_err().to_string()
        });
        fs::write(&path, "short\n").unwrap();
        assert!(error().contains("fewer than 32 bytes"));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        assert!(error().contains("give it mode 600"));
    }

    #[test]
    fn variables_come_before_the_file() {
        let both = [
            ("OMPI_MCA_orte_precondition_transports", "drawn"),
            ("ROUNDEL_SECRET", "chosen"),
        ];
        assert_eq!(with(Kind::OpenMpi, &both).unwrap(), b"chosen");
        assert_eq!(with(Kind::OpenMpi, &both[..1]).unwrap(), b"drawn");
        // Each node's `torchrun` may have an `mpirun` of its own around it.
        let error = with(Kind::Torchrun, &both[..1]).unwrap_err().to_string();
        assert!(error.contains("export ROUNDEL_SECRET"), "{error}");
    }
}
