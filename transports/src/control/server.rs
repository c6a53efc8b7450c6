//! The control thread.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use super::{Answer, Desk, socket};
use crate::fault::{ErrorKind, Fault};

/// Beyond this many callers that have said nothing, the oldest is dropped. A real peer then asks again.
const MOST_SILENT_CALLERS: usize = 64;

/// Answers questions until dropped.
#[derive(Debug)]
pub(crate) struct Server {
    listener: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(desk: Arc<Desk>) -> Result<Self, Fault> {
        let rank = desk.rank;
        let listener = Arc::new(socket::listen(&desk.id, rank).map_err(|error| match error {
            Errno::ADDRINUSE => Fault::new(
                ErrorKind::InvalidArgument,
                format!("rank {rank} of this unique id is already taken"),
            ),
            error => Fault::system("open the control socket", error),
        })?);
        let shared = Arc::clone(&listener);
        let thread = std::thread::Builder::new()
            .name(format!("roundel-ctl-{rank}"))
            .spawn(move || serve(&desk, &shared))
            .map_err(|error| Fault::system("start the control thread", error))?;
        Ok(Self {
            listener,
            thread: Some(thread),
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This wakes the thread, and refuses later callers even if a forked child holds the socket too.
        if net::shutdown(&self.listener, Shutdown::Both).is_ok()
            && let Some(thread) = self.thread.take()
        {
            drop(thread.join());
        }
    }
}

fn serve(desk: &Desk, listener: &OwnedFd) {
    let mut callers = VecDeque::new();
    loop {
        let sockets = std::iter::once(listener).chain(&callers);
        let mut watched: Vec<_> = sockets
            .map(|socket| PollFd::new(socket, PollFlags::IN))
            .collect();
        if poll(&mut watched, None).is_ok() && watched[0].revents().contains(PollFlags::HUP) {
            return;
        }
        match net::accept_with(listener, socket::FLAGS) {
            Ok(caller) => callers.push_back(caller),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(error) => {
                desk.fault.get_or_init(|| {
                    Fault::system(&format!("accept a peer on rank {}", desk.rank), error)
                });
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        callers.retain(|caller| is_silent_after_serving(desk, caller));
        if callers.len() > MOST_SILENT_CALLERS {
            callers.pop_front();
        }
    }
}

fn is_silent_after_serving(desk: &Desk, caller: &OwnedFd) -> bool {
    match socket::receive(caller) {
        Ok((message, _)) => {
            if let Some((asker, answer, file)) = desk.answer(&message)
                && socket::send(caller, &answer, file.as_deref()).is_ok()
                && matches!(answer, Answer::Roster(_))
            {
                desk.roster().mark_informed(asker);
            }
            false
        }
        Err(error) => matches!(error, Errno::AGAIN | Errno::INTR),
    }
}
