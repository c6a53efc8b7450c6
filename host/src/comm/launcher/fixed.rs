//! Ids that each rank makes for itself, from the address in `ROUNDEL_COMM_ID` or `NCCL_COMM_ID`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use roundel_settings::Variables;
use roundel_transports::{Directory, InitParams, JobId, Options, is_interrupted, lock, warn_once};

use super::root::{Addresses, Root};
use super::secret;
use crate::{Error, ErrorKind, Result, UniqueId};

/// What sets these ids apart from all others.
const NAME: &[u8] = b"a fixed address";

fn addresses(options: &Options, is_here: bool) -> Result<Option<Addresses>> {
    let resolve = |(host, port)| {
        let source = options.name("ROUNDEL_COMM_ID");
        let (root, started) = (Root { host, port, source }, Instant::now());
        // A pod's name resolves only once that pod has started.
        loop {
            match root.resolve(options, is_here) {
                Err(error)
                    if error.kind() == ErrorKind::System
                        && started.elapsed() < options.timeout
                        && !is_interrupted() =>
                {
                    warn_once(&format!(
                        "{error}; trying again for up to {:?}",
                        options.timeout
                    ));
                    std::thread::sleep(Duration::from_secs(1).min(options.timeout));
                }
                outcome => return outcome,
            }
        }
    };
    options.fixed_address.clone().map(resolve).transpose()
}

impl UniqueId {
    /// The id that all ranks with these options make alike, if the options have an address.
    pub(in crate::comm) fn fixed(options: &Options) -> Result<Option<Self>> {
        let Some(Addresses { dial, .. }) = addresses(options, false)? else {
            return Ok(None);
        };
        let secret = secret::find(None, Variables::REAL)?;
        Ok(Some(Self(JobId::derive(NAME, &secret, Some(dial)))))
    }

    pub(in crate::comm) fn is_fixed(&self) -> bool {
        self.0.is_named(NAME)
    }

    /// Gives `join` the id of the next communicator at this one's address, where rank 0 listens meanwhile.
    pub(in crate::comm) fn complete<T>(
        &self,
        rank: usize,
        params: &InitParams,
        join: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        /// What each rank of this process last joined at each address.
        static LAST: Mutex<BTreeMap<(Option<SocketAddr>, usize), JobId>> =
            Mutex::new(BTreeMap::new());
        let (address, started) = (self.0.directory(), Instant::now());
        if let (0, Some(dial)) = (rank, address) {
            let listen = addresses(&params.options, true)?.map_or(dial, |own| own.listen);
            let (_directory, id) = Directory::host_launched(listen, &self.0).map_err(|fault| {
                let name = params.options.name("ROUNDEL_COMM_ID");
                Error::new(
                    fault.kind,
                    format!("{fault}; {name} must give a free port on rank 0's machine"),
                )
            })?;
            return join(&Self(id));
        }
        // Rank 0 may still be serving the last communicator's slower ranks.
        while started.elapsed() < params.options.timeout && !is_interrupted() {
            let id = self.0.fetch(rank, params).map_err(Error::from_fault)?;
            if lock(&LAST).insert((address, rank), id) != Some(id) {
                return join(&Self(id));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        let message = format!(
            "rank 0 did not start another communicator within {:?}",
            params.options.timeout
        );
        Err(Error::new(ErrorKind::Timeout, message))
    }
}
