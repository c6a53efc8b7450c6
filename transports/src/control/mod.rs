//! The control plane: one question and one answer per short-lived socket.
//!
//! No rank holds a socket to another, so descriptors do not grow with the job, and a refused connection is
//! the sign that a rank is gone.

mod desk;
mod server;
mod socket;

pub(crate) use desk::Desk;
use serde::{Deserialize, Serialize};
pub(crate) use server::Server;
pub(crate) use socket::{Reply, ask};

use crate::connection::{Route, Settings};
use crate::fault::Fault;
use crate::history::{Lane, Record};
use crate::members::{Member, Path};
use crate::memory::Ticket;

/// A question, with who asks. The first two fields keep their place in every wire version.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub secret: u128,
    pub version: u32,
    pub rank: usize,
    pub question: Question,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Question {
    /// To rank 0, at start-up.
    Join { member: Member, settings: Settings },
    /// From a sender, for the memory of its connection.
    Connect(Route, Path),
    /// From a rank that has waited long: what were your recent calls in this lane?
    Compare(Lane),
    /// The communicator has failed.
    Fail(Fault),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    /// First, so that any version can read it.
    Failed(Fault),
    Absent(Vec<usize>),
    Roster(Vec<Member>),
    /// The descriptor comes with it.
    Connected(Ticket),
    Calls(Vec<Record>),
}
