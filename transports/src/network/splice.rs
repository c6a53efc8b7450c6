//! Gives a socket the very pages of a buffer, which saves the system allocating and filling its own.

use std::os::fd::OwnedFd;
use std::ptr::null_mut;

use rustix::io::{Errno, Result};
use rustix::net::{SendFlags, send};
use rustix::pipe::{
    IoSliceRaw, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice, vmsplice,
};

/// A slot of the default size, and a page for its ragged ends.
const PIPE_LEN: usize = 512 << 10;

#[derive(Debug, Default)]
pub(super) struct Splicer {
    /// Its ends for reading and writing, from first use.
    pipe: Option<(OwnedFd, OwnedFd)>,
    /// The bytes that are in the pipe, and not yet in the socket.
    piped: usize,
    /// The system has refused, as a container's filter may, so bytes are copied instead.
    is_refused: bool,
}

impl Splicer {
    /// Gives how many bytes the socket took. The next call must start with the rest, and all must stay unchanged
    /// until the peer has read them.
    pub fn send(&mut self, socket: &OwnedFd, bytes: &[u8]) -> Result<usize> {
        if self.piped == 0 && !self.is_refused {
            match self.fill_pipe(bytes) {
                Ok(len) => self.piped = len,
                Err(error) => {
                    tracing::debug!(%error, "cannot splice, so large messages are copied");
                    self.is_refused = true;
                }
            }
        }
        let Some((pipe, _)) = self.pipe.as_ref().filter(|_| self.piped > 0) else {
            return send(socket, bytes, SendFlags::NOSIGNAL);
        };
        let len = without_sigpipe(|| {
            splice(pipe, None, socket, None, self.piped, SpliceFlags::NONBLOCK)
        })?;
        self.piped -= len;
        Ok(len)
    }

    fn fill_pipe(&mut self, bytes: &[u8]) -> Result<usize> {
        let (_, pipe) = match &mut self.pipe {
            Some(ends) => ends,
            none => {
                let ends = none.insert(pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?);
                // A smaller one only takes more calls.
                let _ = fcntl_setpipe_size(&ends.1, PIPE_LEN);
                ends
            }
        };
        // SAFETY: this is the pipe's end for writing, so the bytes are only read.
        unsafe {
            vmsplice(
                pipe,
                &[IoSliceRaw::from_slice(bytes)],
                SpliceFlags::NONBLOCK,
            )
        }
    }
}

/// `splice` has no flag against the signal, which would kill a host that does not ignore it.
fn without_sigpipe(write: impl FnOnce() -> Result<usize>) -> Result<usize> {
    // SAFETY: each call gets sets that live on this frame, and the thread's mask ends as it began.
    unsafe {
        let (mut sigpipe, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigemptyset(&raw mut sigpipe);
        libc::sigaddset(&raw mut sigpipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const sigpipe, &raw mut before);
        let outcome = write();
        // A call that first moved some bytes raises it too, and reports no error.
        libc::sigtimedwait(&raw const sigpipe, null_mut(), &std::mem::zeroed());
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, null_mut());
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{Shutdown, TcpListener, TcpStream};
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use super::*;

    fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (
            TcpStream::connect(listener.local_addr().unwrap()).unwrap(),
            listener.accept().unwrap().0,
        )
    }

    #[test]
    fn bytes_arrive_whole_whether_spliced_or_copied() {
        let bytes = Vec::from_iter((0..9_000_001_u32).map(|at| (at % 251) as u8));
        for is_refused in [false, true] {
            let (near, mut far) = pair();
            near.set_nonblocking(true).unwrap();
            let (near, mut splicer) = (
                OwnedFd::from(near),
                Splicer {
                    is_refused,
                    ..Splicer::default()
                },
            );
            let (mut sent, mut received) = (1, Vec::new());
            while sent < bytes.len() {
                match splicer.send(&near, &bytes[sent..]) {
                    Ok(len) => sent += len,
                    Err(Errno::AGAIN) => {
                        drop((&mut far).take(1000).read_to_end(&mut received).unwrap())
                    }
                    Err(error) => panic!("{error}"),
                }
            }
            drop(near);
            far.read_to_end(&mut received).unwrap();
            assert!(received == bytes[1..]);
        }
    }

    #[test]
    fn a_closed_socket_is_an_error_and_no_signal() {
        static WAS_RAISED: AtomicBool = AtomicBool::new(false);
        extern "C" fn note(_: i32) {
            WAS_RAISED.store(true, SeqCst);
        }
        // SAFETY: the handler only sets a flag, and so ignores the signal as Rust's runtime does.
        unsafe { libc::signal(libc::SIGPIPE, note as *const () as usize) };
        let (near, _far) = pair();
        near.shutdown(Shutdown::Write).unwrap();
        assert_eq!(
            Splicer::default().send(&near.into(), &[0; 5000]),
            Err(Errno::PIPE)
        );
        assert!(!WAS_RAISED.load(SeqCst));
    }
}
