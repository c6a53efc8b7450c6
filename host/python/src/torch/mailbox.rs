//! Any thread posts sends and receives here, and one thread of the package's carries them out.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use roundel::Error;
use roundel::raw::Buffer;
use roundel::{AbortHandle, Config, ErrorKind, UniqueId};
use roundel_foreign::lock;

use super::header::TypeName;
use super::matching::{Matcher, Post};
use super::raise;
use crate::blocking::blocking;

struct Inbox {
    posts: Vec<Post>,
    heeded: Vec<u64>,
    timeout: Duration,
    is_closed: bool,
}

/// It has a communicator of its own, so that its messages and the collectives never wait for each other.
#[pyclass(frozen)]
pub struct Mailbox {
    matcher: Mutex<Option<Matcher>>,
    inbox: Mutex<Inbox>,
    has_news: AtomicBool,
    news: Condvar,
    abort: AbortHandle,
}

impl Mailbox {
    fn tell(&self, change: impl FnOnce(&mut Inbox)) {
        let mut inbox = lock(&self.inbox);
        change(&mut inbox);
        self.has_news.store(true, Relaxed);
        self.news.notify_one();
    }

    fn work(&self, matcher: &mut Matcher) -> Result<(), Error> {
        while matcher.ended.is_empty() {
            let inbox = self.news.wait_while(lock(&self.inbox), |_| {
                matcher.is_idle() && !self.has_news.load(Relaxed)
            });
            let mut inbox = inbox.unwrap_or_else(PoisonError::into_inner);
            if inbox.is_closed {
                return Err(Error::new(
                    ErrorKind::Aborted,
                    "the process group has been destroyed",
                ));
            }
            self.has_news.store(false, Relaxed);
            let (posts, timeout) = (std::mem::take(&mut inbox.posts), inbox.timeout);
            let heeded = std::mem::take(&mut inbox.heeded);
            drop(inbox);
            // SAFETY: the package holds each tensor until its ticket has ended, or `progress` has raised.
            posts
                .into_iter()
                .for_each(|post| unsafe { matcher.post(post) });
            for ticket in heeded {
                matcher.unheeded.remove(&ticket);
            }
            if matcher.ended.is_empty() && !matcher.is_idle() {
                // A receive from any rank awaits none of them, so only a check finds one that has died.
                let checks = matcher.awaits_any_rank();
                let check = || if checks { self.abort.check() } else { Ok(()) };
                matcher.advance(timeout, || self.has_news.load(Relaxed) || check().is_err())?;
            }
        }
        Ok(())
    }
}

#[pymethods]
impl Mailbox {
    #[new]
    fn new(
        python: Python<'_>,
        id: &[u8],
        rank: usize,
        ranks: usize,
        timeout: Duration,
    ) -> PyResult<Self> {
        let id = UniqueId::from_bytes(id).map_err(raise)?;
        let join = || Config::new().timeout(timeout).init_rank(&id, rank, ranks);
        let comm = blocking(python, join)?.map_err(raise)?;
        Ok(Self {
            abort: comm.abort_handle(),
            matcher: Mutex::new(Some(Matcher::new(comm))),
            inbox: Mutex::new(Inbox {
                posts: Vec::new(),
                heeded: Vec::new(),
                timeout,
                is_closed: false,
            }),
            has_news: AtomicBool::new(false),
            news: Condvar::new(),
        })
    }

    fn post(
        &self,
        ticket: u64,
        is_send: bool,
        peer: Option<usize>,
        tag: i64,
        tensor: (usize, usize, PyBackedStr),
        timeout: Duration,
    ) {
        let (address, len, data_type) = tensor;
        self.tell(|inbox| {
            inbox.posts.push(Post {
                ticket,
                is_send,
                peer,
                tag,
                data_type: TypeName::new(&data_type),
                buffer: Buffer { address, len },
            });
            inbox.timeout = timeout;
        });
    }

    /// Starts a ticket's timeout.
    fn heed(&self, ticket: u64) {
        self.tell(|inbox| inbox.heeded.push(ticket));
    }

    /// Works until some tickets have ended, and gives each with its sender or its error. Once it has raised, no buffer is
    /// in use and the rank has left.
    fn progress(&self, python: Python<'_>) -> PyResult<Vec<(u64, Py<PyAny>)>> {
        let ended = python.detach(|| {
            let mut slot = lock(&self.matcher);
            let mut matcher = slot
                .take()
                .ok_or_else(|| Error::invalid("the mailbox has stopped"))?;
            self.work(&mut matcher)?;
            Ok::<_, Error>(slot.insert(matcher).take_ended())
        });
        let show = |outcome: Result<usize, Error>| match outcome {
            Ok(sender) => pyo3::types::PyInt::new(python, sender).into_any().unbind(),
            Err(failure) => raise(failure).into_value(python).into_any(),
        };
        Ok(ended
            .map_err(raise)?
            .into_iter()
            .map(|(ticket, outcome)| (ticket, show(outcome)))
            .collect())
    }

    fn close(&self) {
        self.tell(|inbox| inbox.is_closed = true);
    }

    fn abort(&self, python: Python<'_>) {
        python.detach(|| self.abort.abort());
    }
}
