//! Streams that never block: TCP, and Unix sockets in the abstract namespace, which pass descriptors and leave
//! no file.

use std::fmt;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType,
    sockopt,
};

use crate::os::Uninherited;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Address {
    /// A job's name and a rank, on this machine.
    Local(u128, usize),
    Tcp(SocketAddr),
    /// The same, dialled from one of this machine's addresses. Where several interfaces lead there, routes go by that.
    TcpFrom(SocketAddr, IpAddr),
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(name, rank) => write!(formatter, "roundel-{name:032x}-{rank}"),
            Self::Tcp(address) | Self::TcpFrom(address, _) => address.fmt(formatter),
        }
    }
}

impl Address {
    /// A new socket of its family, and its form for the system.
    fn socket(self) -> Result<(OwnedFd, SocketAddrAny)> {
        let address: SocketAddrAny = match self {
            Self::Local(..) => {
                SocketAddrUnix::new_abstract_name(self.to_string().as_bytes())?.into()
            }
            Self::Tcp(address) | Self::TcpFrom(address, _) => address.into(),
        };
        let socket = net::socket_with(address.address_family(), SocketType::STREAM, FLAGS, None)?;
        if address.address_family() != AddressFamily::UNIX {
            // Accepted sockets inherit it.
            sockopt::set_tcp_nodelay(&socket, true)?;
        }
        if matches!(self, Self::Tcp(address) if address.ip().is_loopback()) {
            // Loopback has no congestion, and a default such as BBR would pace it all the same. It works without this.
            let _ = sockopt::set_tcp_congestion(&socket, "reno");
        }
        Ok((socket, address))
    }

    /// Starts to connect. A failure may show only when the socket is first read.
    pub(super) fn dial(self) -> Result<OwnedFd> {
        let (socket, address) = self.socket()?;
        if let Self::TcpFrom(_, source) = self {
            net::bind(&socket, &SocketAddr::new(source, 0))?;
        }
        match (net::connect(&socket, &address), self) {
            // Anyone can take a free name, and descriptors should pass only between this user's processes.
            (Ok(()), Self::Local(..))
                if user_of_peer(&socket)? != rustix::process::geteuid().as_raw() =>
            {
                Err(Errno::ACCESS)
            }
            (Ok(()) | Err(Errno::INPROGRESS), _) => Ok(socket),
            (Err(error), _) => Err(error),
        }
    }
}

/// A peer in another PID namespace has the process id 0, which `rustix`'s form of this call cannot hold.
fn user_of_peer(socket: &OwnedFd) -> Result<u32> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: u32::MAX,
        gid: u32::MAX,
    };
    let (into, mut len) = (
        (&raw mut peer).cast(),
        size_of::<libc::ucred>() as libc::socklen_t,
    );
    // SAFETY: it writes at most `len` bytes.
    match unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            into,
            &mut len,
        )
    } {
        0 => Ok(peer.uid),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

#[derive(Debug)]
pub(crate) struct Listener(pub(super) Uninherited);

impl Listener {
    pub(crate) fn new(address: Address) -> Result<Self> {
        let (socket, bound) = address.socket()?;
        if matches!(address, Address::Tcp(address) if address.port() != 0) {
            // An earlier job's connections may linger on a fixed port.
            sockopt::set_socket_reuseaddr(&socket, true)?;
        }
        net::bind(&socket, &bound)?;
        net::listen(&socket, 4096)?;
        Ok(Self(Uninherited::new(socket)))
    }

    /// Where it listens, if that is on TCP.
    pub(crate) fn address(&self) -> Result<SocketAddr> {
        net::getsockname(&self.0)?.try_into()
    }

    pub(super) fn accept(&self) -> Result<OwnedFd> {
        net::accept_with(&self.0, FLAGS)
    }
}

/// Gives the bytes that it took.
pub(super) fn send(socket: &OwnedFd, bytes: &[u8], file: Option<&OwnedFd>) -> Result<usize> {
    let files: Vec<_> = file.iter().map(AsFd::as_fd).collect();
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(&files));
    }
    net::sendmsg(
        socket,
        &[IoSlice::new(bytes)],
        &mut control,
        SendFlags::NOSIGNAL,
    )
}

/// Extends `bytes` towards `len`, and no further, since what follows may be a connection's data.
pub(super) fn receive(
    socket: &OwnedFd,
    bytes: &mut Vec<u8>,
    len: usize,
) -> Result<Option<OwnedFd>> {
    let mut more = vec![0; (len - bytes.len()).min(64 << 10)];
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    match net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut more)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?
    .bytes
    {
        0 => return Err(Errno::CONNRESET),
        count => bytes.extend(&more[..count]),
    }
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    }))
}
