//! Asks one question.

use std::os::fd::OwnedFd;
use std::time::Duration;

use roundel_device::wire;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{self, Errno};

use super::frame::{self, GREETING_LEN, LONGEST_ANSWER, Rebuff, Session};
use super::socket::{self, Address};
use super::{Answer, Envelope};
use crate::fault::{ErrorKind, Fault};
use crate::id::{JobId, random};

/// How often a wait for an answer asks whether to go on.
const PATIENCE_STEP: Duration = Duration::from_millis(5);

/// What came of a question.
pub(crate) enum Reply {
    /// With the descriptor that came with it; or after [`Answer::Yes`], the socket itself.
    Answered(Answer, Option<OwnedFd>),
    /// Nobody of this job listens: the rank has not started, or is gone.
    Nobody,
    /// The asker gave up.
    Silence,
}

/// Asks for as long as `is_patient` says.
pub(crate) fn ask(
    id: &JobId,
    address: Address,
    envelope: &Envelope,
    is_patient: impl Fn() -> bool,
) -> Result<Reply, Fault> {
    let Envelope { from, to, .. } = envelope;
    let mismatch = |what: String| {
        Err(Fault::new(
            ErrorKind::Mismatch,
            format!("rank {from} and rank {to} at {address} {what}"),
        ))
    };
    loop {
        match exchange(id, address, envelope, random()?.to_le_bytes(), &is_patient) {
            Ok(Ending::Answered(answer, file)) => return Ok(Reply::Answered(answer, file)),
            Ok(Ending::Rebuffed(Rebuff::Stranger)) | Err(Errno::CONNREFUSED) => {
                return Ok(Reply::Nobody);
            }
            // Another user's rank is on another node, and can be found through the directory.
            Err(Errno::ACCESS) if id.spans_machines() && matches!(address, Address::Local(..)) => {
                return Ok(Reply::Nobody);
            }
            Ok(Ending::Rebuffed(Rebuff::WrongSecret)) => {
                return mismatch(
                    "have different secrets; give every rank the same ROUNDEL_SECRET".into(),
                );
            }
            Ok(Ending::OtherVersion(version)) => {
                return mismatch(format!(
                    "speak wire versions {} and {version}",
                    wire::VERSION
                ));
            }
            // A full backlog, a listener that hung up, or a network that may mend. A rank that is going away
            // refuses the next try.
            Err(
                Errno::AGAIN
                | Errno::INTR
                | Errno::CONNRESET
                | Errno::PIPE
                | Errno::TIMEDOUT
                | Errno::HOSTUNREACH
                | Errno::NETUNREACH,
            ) => {
                if !is_patient() {
                    return Ok(Reply::Silence);
                }
                std::thread::sleep(PATIENCE_STEP);
            }
            Err(error) => {
                return Err(Fault::system(
                    &format!("reach rank {to} at {address} from rank {from}"),
                    error,
                ));
            }
        }
    }
}

enum Ending {
    Answered(Answer, Option<OwnedFd>),
    Rebuffed(Rebuff),
    OtherVersion(u32),
}

fn exchange(
    id: &JobId,
    address: Address,
    envelope: &Envelope,
    nonce: frame::Nonce,
    is_patient: &impl Fn() -> bool,
) -> io::Result<Ending> {
    let (socket, mut bytes) = (address.dial()?, Vec::new());
    while bytes.len() < GREETING_LEN {
        retry(&socket, PollFlags::IN, is_patient, || {
            socket::receive(&socket, &mut bytes, GREETING_LEN)
        })?;
    }
    let (session, question) = match frame::read_greeting(&bytes) {
        Some((wire::VERSION, theirs)) => Session::ask(id, [theirs, nonce], envelope),
        Some((version, _)) => return Ok(Ending::OtherVersion(version)),
        None => return Ok(Ending::Rebuffed(Rebuff::Stranger)),
    };
    let mut unsent = &question[..];
    while !unsent.is_empty() {
        unsent = &unsent[retry(&socket, PollFlags::OUT, is_patient, || {
            socket::send(&socket, unsent, None)
        })?..];
    }
    let (mut bytes, mut file) = (Vec::new(), None);
    while let Some(len) = frame::frame_len(&bytes, LONGEST_ANSWER).filter(|&len| bytes.len() < len)
    {
        file = retry(&socket, PollFlags::IN, is_patient, || {
            socket::receive(&socket, &mut bytes, len)
        })?
        .or(file);
    }
    Ok(match session.read_answer(&bytes) {
        Ok(Answer::Yes) => Ending::Answered(Answer::Yes, Some(socket)),
        Ok(answer) => Ending::Answered(answer, file),
        Err(rebuff) => Ending::Rebuffed(rebuff),
    })
}

/// Tries until the socket is ready.
fn retry<T>(
    socket: &OwnedFd,
    event: PollFlags,
    is_patient: &impl Fn() -> bool,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let step = Timespec::try_from(PATIENCE_STEP).map_err(|_| Errno::INVAL)?;
    loop {
        match attempt() {
            Err(Errno::AGAIN | Errno::INTR) => {}
            outcome => return outcome,
        }
        if matches!(
            poll(&mut [PollFd::new(socket, event)], Some(&step)),
            Ok(0) | Err(_)
        ) && !is_patient()
        {
            return Err(Errno::TIMEDOUT);
        }
    }
}
