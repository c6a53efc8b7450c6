//! Unix sockets in the abstract namespace, which keep message boundaries, pass descriptors and leave no file.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use roundel_device::wire;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;

use super::{Answer, Desk, Envelope, Question};
use crate::fault::Fault;
use crate::id::JobId;

/// Holds the roster of the largest communicator.
const LONGEST_MESSAGE: usize = 96 << 10;
/// How often a wait for an answer asks whether to go on.
const PATIENCE_STEP: Duration = Duration::from_millis(5);
pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn address(id: &JobId, rank: usize) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("roundel-{:032x}-{rank}", id.name).as_bytes())
}

fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

pub(super) fn listen(id: &JobId, rank: usize) -> Result<OwnedFd> {
    let listener = socket()?;
    net::bind(&listener, &address(id, rank)?)?;
    net::listen(&listener, 4096)?;
    Ok(listener)
}

pub(super) fn send(
    socket: &OwnedFd,
    message: &impl Serialize,
    file: Option<&OwnedFd>,
) -> Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(|_| Errno::INVAL)?;
    let files: Vec<_> = file.iter().map(AsFd::as_fd).collect();
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&files));
    }
    net::sendmsg(
        socket,
        &[IoSlice::new(&bytes)],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .map(drop)
}

/// The next message, which is empty if the other end has closed.
pub(super) fn receive(socket: &OwnedFd) -> Result<(Vec<u8>, Option<OwnedFd>)> {
    let mut bytes = vec![0; LONGEST_MESSAGE];
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let len = net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut bytes)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?
    .bytes;
    bytes.truncate(len);
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((bytes, file))
}

/// What came of a question.
pub(crate) enum Reply {
    Answered(Answer, Option<OwnedFd>),
    /// Nobody listens: the rank has not started, or is gone.
    Nobody,
    /// The asker gave up.
    Silence,
}

/// Asks a peer's control thread, for as long as `is_patient` says.
pub(crate) fn ask(
    desk: &Desk,
    peer: usize,
    question: Question,
    is_patient: impl Fn() -> bool,
) -> std::result::Result<Reply, Fault> {
    let envelope = Envelope {
        secret: desk.id.secret,
        version: wire::VERSION,
        rank: desk.rank,
        question,
    };
    loop {
        match exchange(&desk.id, peer, &envelope, &is_patient) {
            Ok(reply) => return Ok(reply),
            Err(Errno::CONNREFUSED) => return Ok(Reply::Nobody),
            // A full backlog, or a listener that hung up. If it is going away, the next try is refused.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET | Errno::PIPE) if is_patient() => {
                std::thread::sleep(PATIENCE_STEP)
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET | Errno::PIPE) => {
                return Ok(Reply::Silence);
            }
            Err(error) => {
                return Err(Fault::system(
                    &format!("reach rank {peer} from rank {}", desk.rank),
                    error,
                ));
            }
        }
    }
}

fn exchange(
    id: &JobId,
    peer: usize,
    envelope: &Envelope,
    is_patient: &impl Fn() -> bool,
) -> Result<Reply> {
    let socket = socket()?;
    net::connect(&socket, &address(id, peer)?)?;
    // Anyone can take a free name, so the secret goes only to this user's processes.
    if net::sockopt::socket_peercred(&socket)?.uid != rustix::process::geteuid() {
        return Err(Errno::ACCESS);
    }
    send(&socket, envelope, None)?;
    let step = Timespec::try_from(PATIENCE_STEP).map_err(|_| Errno::INVAL)?;
    while let Ok(0) | Err(Errno::INTR) =
        poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&step))
    {
        if !is_patient() {
            return Ok(Reply::Silence);
        }
    }
    let (bytes, file) = receive(&socket)?;
    if bytes.is_empty() {
        return Err(Errno::CONNRESET);
    }
    Ok(Reply::Answered(
        postcard::from_bytes(&bytes).map_err(|_| Errno::BADMSG)?,
        file,
    ))
}
