//! The primitives that have names.

use std::fmt::{self, Display, Formatter};

use super::{Buffer, Inbound, Outbound, Primitive};

const SOURCE: Option<Buffer> = Some(Buffer::Input);
const TARGET: Option<Buffer> = Some(Buffer::Output);
const RECV: Option<Inbound> = Some(Inbound::Fifo);
const WRITTEN: Option<Inbound> = Some(Inbound::Written);
const READ: Option<Inbound> = Some(Inbound::Read);
const SEND: Option<Outbound> = Some(Outbound::Fifo);
const WRITE: Option<Outbound> = Some(Outbound::Write);
const OFFER: Option<Outbound> = Some(Outbound::Offer);

/// The primitive `copy`.
pub const COPY: Primitive = of(None, SOURCE, TARGET, None);
/// The primitive `recvSend`.
pub const RELAY: Primitive = of(RECV, None, None, SEND);

/// Each primitive as it is before any modifier.
pub const NAMED: [(&str, Primitive); 23] = [
    ("send", of(None, SOURCE, None, SEND)),
    ("recv", of(RECV, None, TARGET, None)),
    ("copy", COPY),
    ("reduce", of(Some(Inbound::Held), SOURCE, TARGET, None)),
    ("copySend", of(None, SOURCE, TARGET, SEND)),
    ("recvSend", RELAY),
    ("recvCopySend", of(RECV, None, TARGET, SEND)),
    ("recvReduceSend", of(RECV, SOURCE, None, SEND)),
    ("recvReduceCopy", of(RECV, SOURCE, TARGET, None)),
    ("recvReduceCopySend", of(RECV, SOURCE, TARGET, SEND)),
    ("directSend", of(None, SOURCE, None, WRITE)),
    ("directRecv", of(WRITTEN, None, TARGET, None)),
    ("directCopySend", of(None, SOURCE, TARGET, WRITE)),
    ("directRecvCopySend", of(WRITTEN, None, TARGET, WRITE)),
    ("directRecvReduceCopySend", of(RECV, SOURCE, TARGET, WRITE)),
    ("offer", of(None, SOURCE, None, OFFER)),
    ("read", of(READ, None, TARGET, None)),
    ("readReduceSend", of(READ, SOURCE, None, SEND)),
    ("readReduceCopy", of(READ, SOURCE, TARGET, None)),
    ("readReduceCopySend", of(READ, SOURCE, TARGET, SEND)),
    ("directReadCopySend", of(READ, None, TARGET, WRITE)),
    ("directReadReduceSend", of(READ, SOURCE, None, WRITE)),
    ("directReadReduceCopySend", of(READ, SOURCE, TARGET, WRITE)),
];

const fn of(
    inbound: Option<Inbound>,
    source: Option<Buffer>,
    target: Option<Buffer>,
    outbound: Option<Outbound>,
) -> Primitive {
    Primitive {
        inbound,
        source,
        target,
        outbound,
        wide: false,
    }
}

impl Primitive {
    /// Whether it folds a local operand with another.
    pub fn reduces(self) -> bool {
        self.inbound.is_some() && self.source.is_some()
    }

    /// Whether it takes anything from peers.
    pub fn receives(self) -> bool {
        self.inbound.is_some() && !self.folds_target()
    }

    /// Whether its source is folded with what its target holds.
    pub fn folds_target(self) -> bool {
        self.inbound == Some(Inbound::Held)
    }

    /// Whether it reads or writes this buffer.
    pub fn uses(self, buffer: Buffer) -> bool {
        [self.source, self.target].contains(&Some(buffer))
    }

    /// Its name in the language. Only IR that the parser did not make can lack one.
    pub fn name(self) -> Option<&'static str> {
        let plain = of(
            self.inbound,
            self.source.and(SOURCE),
            self.target.and(TARGET),
            self.outbound,
        );
        let (name, _) = NAMED.iter().find(|(_, named)| *named == plain)?;
        Some(name)
    }
}

impl Display for Buffer {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Input => "input",
            Self::Output => "output",
            Self::Scratch => "scratch",
            Self::Accumulator => "accumulator",
        })
    }
}
