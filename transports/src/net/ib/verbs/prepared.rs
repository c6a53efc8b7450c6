//! Makes one end's resources, and joins them to the other end's.

use std::io;

use roundel_device::wire::SLOTS;

use super::bindings::{ACCESS_REMOTE_READ, ACCESS_REMOTE_WRITE};
use super::completions::{Completions, Purpose, Work};
use super::ends::{Receiver, Sender};
use super::pair::Pair;
use super::ports::Nic;
use super::registered::Registered;
use crate::connection::{Relay, Staging};
use crate::local::memory::{HostMemory, Memory};
use crate::net::ib::EndParams;
use crate::net::ib::address::Address;
use crate::net::ib::greeting::{Greeting, Remote, Shape};

/// The bytes that a flush reads.
pub(super) const FLUSH_LEN: usize = 4;

/// A logical channel. Clear-to-sends have a queue pair to themselves, so that they never wait behind data.
#[derive(Debug)]
pub(super) struct LogicalChannel {
    pub forward: Pair,
    pub reverse: Pair,
}

/// A queue pair that is connected to itself, and where its reads land.
#[derive(Debug)]
pub(super) struct LoopBack {
    pub pair: Pair,
    pub sink: Registered,
}

/// An end with its memory registered and its queue pairs made, which has not met its peer.
#[derive(Debug)]
pub(crate) struct Prepared {
    // The queue pairs go first, so that nothing is in flight when the memory goes.
    lanes: Vec<LogicalChannel>,
    pub(super) loop_back: Option<LoopBack>,
    pub(super) completions: Completions,
    pub(super) slots: Registered,
    pub(super) staging: Staging,
    pub(super) nic: Nic,
    is_sender: bool,
    /// Once they have met.
    peer: Option<Address>,
}

impl LoopBack {
    fn new(nic: &Nic, completions: &Completions) -> io::Result<Self> {
        let sink = HostMemory
            .allocate(FLUSH_LEN, &[])
            .map_err(|fault| io::Error::other(fault.message))?;
        let sink = Registered::new(nic, &sink, FLUSH_LEN, None, 0)?;
        let mut pair = Pair::new(nic, completions, ACCESS_REMOTE_READ)?;
        let heading = nic
            .address
            .heading(&nic.address)
            .map_err(io::Error::other)?;
        pair.connect(
            nic,
            pair.identity,
            heading,
            nic.mtu,
            nic.options.traffic_class,
        )?;
        Ok(Self { pair, sink })
    }
}

impl Prepared {
    pub(super) fn new(nic: &Nic, staging: Staging, params: EndParams) -> io::Result<Self> {
        if !(1..=SLOTS as usize).contains(&params.lanes) {
            let message = format!("a connection has 1 to {SLOTS} lanes, not {}", params.lanes);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let flushes = params.flushes && !params.is_sender;
        let (closed, writable) = (0, ACCESS_REMOTE_WRITE);
        let (forward, reverse) = if params.is_sender {
            (closed, writable)
        } else {
            (writable, closed)
        };
        let access = if flushes {
            forward | ACCESS_REMOTE_READ
        } else {
            forward
        };
        let slots = Registered::new(
            nic,
            &staging.slots,
            SLOTS as usize * staging.stride(),
            staging.on_gpu.as_ref(),
            access,
        )?;
        let completions = Completions::new(&nic.device)?;
        let lane = |_| {
            Ok(LogicalChannel {
                forward: Pair::new(nic, &completions, forward)?,
                reverse: Pair::new(nic, &completions, reverse)?,
            })
        };
        let mut end = Self {
            lanes: (0..params.lanes).map(lane).collect::<io::Result<_>>()?,
            loop_back: flushes
                .then(|| LoopBack::new(nic, &completions))
                .transpose()?,
            completions,
            slots,
            staging,
            nic: nic.clone(),
            is_sender: params.is_sender,
            peer: None,
        };
        if !end.is_sender {
            // With these posted, the greeting is the first lap's clear-to-send.
            for step in end.staging.first_step..end.staging.first_step + SLOTS {
                end.lane(step).forward.expect(Work {
                    purpose: Purpose::Data,
                    step,
                })?;
            }
        }
        Ok(end)
    }

    /// What the other end must be told.
    pub(crate) fn greeting(&self) -> Vec<u8> {
        let identities = |lane: &LogicalChannel| [lane.forward.identity, lane.reverse.identity];
        let greeting = Greeting {
            shape: self.shape(),
            address: self.nic.address,
            mtu: self.nic.mtu,
            lanes: self.lanes.iter().map(identities).collect(),
            slots: (!self.is_sender).then(|| self.slots.remote(self.slots.start())),
        };
        postcard::to_stdvec(&greeting).expect("plain data always serialises")
    }

    /// The receiver connects first, and its greeting then travels back to the sender.
    pub(crate) fn connect(mut self, greeting: &[u8]) -> io::Result<Box<dyn Relay>> {
        Ok(
            match self
                .meet(greeting)
                .map_err(|error| self.nic.blame(&error))?
            {
                Some(slots) => Box::new(Sender::new(self, slots)),
                None => Box::new(Receiver::new(self)),
            },
        )
    }

    /// Connects the lanes, and finds the peer's slots if it is the receiver.
    pub(super) fn meet(&mut self, greeting: &[u8]) -> io::Result<Option<Remote>> {
        let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
        let peer = Greeting::read(greeting, &self.shape(), self.is_sender).map_err(invalid)?;
        let heading = self.nic.address.heading(&peer.address).map_err(invalid)?;
        let (mtu, of_data) = (self.nic.mtu.min(peer.mtu), self.nic.options.traffic_class);
        let of_clearances = self.nic.options.clearance_class.unwrap_or(of_data);
        for (lane, [forward, reverse]) in self.lanes.iter_mut().zip(peer.lanes) {
            lane.forward
                .connect(&self.nic, forward, heading, mtu, of_data)?;
            lane.reverse
                .connect(&self.nic, reverse, heading, mtu, of_clearances)?;
        }
        self.peer = Some(peer.address);
        Ok(peer.slots)
    }

    /// This end's port, and its peer's GID.
    pub(super) fn path(&self) -> String {
        match self.peer {
            Some(peer) => format!("{} to {}", self.nic, peer.gid),
            None => self.nic.to_string(),
        }
    }

    /// Names the path in an error, and what the device has reported of it.
    pub(super) fn blame(&self, error: &io::Error) -> io::Error {
        let mut message = format!("{}: {error}", self.path());
        let reports = self.completions.reports(self.nic.port.number);
        if !reports.is_empty() {
            message += &format!("; the device has reported: {}", reports.join("; "));
        }
        io::Error::new(error.kind(), message)
    }

    /// The lane that carries a step and its clear-to-send.
    pub(super) fn lane(&mut self, step: u64) -> &mut LogicalChannel {
        let index = step % self.lanes.len() as u64;
        &mut self.lanes[index as usize]
    }

    fn shape(&self) -> Shape {
        Shape {
            lanes: self.lanes.len(),
            slot_len: self.staging.slot_len,
            first_step: self.staging.first_step,
        }
    }
}
