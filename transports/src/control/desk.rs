//! What a rank shares with its control thread, and how that thread answers. No I/O happens here.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use roundel_device::wire;

use super::{Answer, Envelope, Question};
use crate::bootstrap::Roster;
use crate::connection::Settings;
use crate::fault::{ErrorKind, Fault};
use crate::history::History;
use crate::id::JobId;
use crate::inbox::Inbox;
use crate::memory::Memory;

#[derive(Debug)]
pub(crate) struct Desk {
    pub id: JobId,
    pub rank: usize,
    pub settings: Settings,
    /// The abort flag. The first fault is the cause, and stays.
    pub fault: OnceLock<Fault>,
    pub history: History,
    roster: Mutex<Roster>,
    inbox: Mutex<Inbox>,
}

/// No update under these locks can be left half done, so poison means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Desk {
    pub fn new(id: JobId, rank: usize, settings: Settings, memory: Arc<dyn Memory>) -> Self {
        let roster = Mutex::new(Roster::new(if rank == 0 { settings.ranks } else { 0 }));
        Self {
            id,
            rank,
            settings,
            fault: OnceLock::new(),
            roster,
            inbox: Mutex::new(Inbox::new(rank, settings, memory)),
            history: History::default(),
        }
    }

    pub fn roster(&self) -> MutexGuard<'_, Roster> {
        lock(&self.roster)
    }

    pub fn inbox(&self) -> MutexGuard<'_, Inbox> {
        lock(&self.inbox)
    }

    /// Answers one message, and returns who asked. A stranger gets nothing.
    pub fn answer(&self, message: &[u8]) -> Option<(usize, Answer, Option<Arc<OwnedFd>>)> {
        let ((secret, version), _) = postcard::take_from_bytes::<(u128, u32)>(message).ok()?;
        if secret != self.id.secret {
            return None;
        }
        if version != wire::VERSION {
            let message = format!(
                "rank {} speaks wire version {}, and a peer {version}",
                self.rank,
                wire::VERSION
            );
            return Some((
                self.rank,
                Answer::Failed(Fault::new(ErrorKind::Mismatch, message)),
                None,
            ));
        }
        let Envelope { rank, question, .. } = postcard::from_bytes(message).ok()?;
        Some(
            match self
                .fault
                .get()
                .cloned()
                .map_or_else(|| self.consider(rank, question), Err)
            {
                Ok((answer, file)) => (rank, answer, file),
                Err(fault) => (
                    rank,
                    Answer::Failed(self.fault.get_or_init(|| fault).clone()),
                    None,
                ),
            },
        )
    }

    fn consider(
        &self,
        asker: usize,
        question: Question,
    ) -> Result<(Answer, Option<Arc<OwnedFd>>), Fault> {
        match question {
            Question::Join { member, settings } => Ok((
                self.roster()
                    .join(asker, member, &settings, &self.settings)?,
                None,
            )),
            Question::Connect(route, path) => {
                let (ticket, file) = self.inbox().open(asker, route, path)?.ticket.take().unzip();
                Ok((Answer::Connected(ticket.unwrap_or_default()), file))
            }
            Question::Compare(lane) => Ok((Answer::Calls(self.history.of_lane(lane)), None)),
            Question::Fail(fault) => Err(fault),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn desk() -> Desk {
        let settings = Settings {
            ranks: 2,
            max_blocks: None,
            transport: None,
            direct: true,
            slot_lens: [256; 3],
            first_step: 0,
        };
        Desk::new(
            JobId::new().unwrap(),
            0,
            settings,
            Arc::new(crate::HostMemory),
        )
    }

    fn failure(secret: u128, version: u32) -> Vec<u8> {
        let question = Question::Fail(Fault::new(ErrorKind::Aborted, "rank 1 aborted"));
        postcard::to_stdvec(&Envelope {
            secret,
            version,
            rank: 1,
            question,
        })
        .unwrap()
    }

    #[test]
    fn only_a_holder_of_the_secret_is_heard() {
        let desk = desk();
        for stray in [
            &[][..],
            &[1, 2, 3],
            &failure(!desk.id.secret, wire::VERSION),
        ] {
            assert!(desk.answer(stray).is_none());
        }
        assert_eq!(desk.fault.get(), None);
        desk.answer(&failure(desk.id.secret, wire::VERSION));
        assert_eq!(desk.fault.get().unwrap().kind, ErrorKind::Aborted);
    }

    #[test]
    fn another_wire_version_is_named() {
        let desk = desk();
        let Some((_, Answer::Failed(fault), _)) = desk.answer(&failure(desk.id.secret, 99)) else {
            panic!("accepted")
        };
        assert!(fault.message.ends_with("and a peer 99"), "{fault}");
    }
}
