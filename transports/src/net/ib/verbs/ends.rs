//! The two relays. Each feeds completions to its flow, and posts the work that comes out.
//!
//! Each posts the receive for a response before the message that leads to it, so no NIC is ever caught unready.

use std::io;

use roundel_device::wire::SLOTS;
use rustix::event::PollFd;

use super::completions::{Completion, Purpose, Work};
use super::prepared::{FLUSH_LEN, Prepared};
use crate::connection::Relay;
use crate::net::ib::flow::{Inflow, OutOfTurn, Outflow};
use crate::net::ib::greeting::Remote;

/// Above this, adaptive routing may spread a plain write over many paths, but not one with an immediate.
const SPLIT_ABOVE: usize = 8192;

impl From<OutOfTurn> for io::Error {
    fn from(OutOfTurn(step): OutOfTurn) -> Self {
        Self::new(
            io::ErrorKind::InvalidData,
            format!("step {step} came out of turn"),
        )
    }
}

/// The step that a receive was posted for, if that is the one which the peer announced.
fn announced(receive: Completion) -> Result<u64, OutOfTurn> {
    let step = receive.work.step;
    (receive.immediate == step as u32)
        .then_some(step)
        .ok_or(OutOfTurn(step))
}

#[derive(Debug)]
pub(super) struct Sender {
    end: Prepared,
    flow: Outflow,
    /// The receiver's first slot.
    target: Remote,
    failure: Option<io::Error>,
    /// The steps that went as data and then an empty immediate.
    pub splits: u64,
}

impl Sender {
    pub(super) fn new(end: Prepared, target: Remote) -> Self {
        Self {
            flow: Outflow::new(end.staging.first_step),
            end,
            target,
            failure: None,
            splits: 0,
        }
    }

    fn advance(&mut self) -> io::Result<bool> {
        let mut moved = false;
        while let Some(completion) = self.end.completions.next()? {
            completion.outcome()?;
            if completion.work.purpose == Purpose::Data {
                self.flow.on_delivered(completion.work.step)?;
                self.end.staging.set_head(self.flow.head());
            } else {
                self.flow.on_cleared(announced(completion)?)?;
            }
            moved = true;
        }
        while let Some(step) = self.flow.next_write(self.end.staging.tail()) {
            self.write(step)?;
            moved = true;
        }
        Ok(moved)
    }

    fn write(&mut self, step: u64) -> io::Result<()> {
        let end = &mut self.end;
        let response = Work {
            purpose: Purpose::Clearance,
            step: step + SLOTS,
        };
        end.lane(response.step).reverse.expect(response)?;

        let work = Work {
            purpose: Purpose::Data,
            step,
        };
        let (slot, len) = (end.staging.slot(step), end.staging.len(step));
        let from = end.slots.local(slot, len);
        let to = Remote {
            address: self.target.address.wrapping_add(slot - end.slots.start()),
            ..self.target
        };
        if end.nic.routes_adaptively() && len > SPLIT_ABOVE {
            end.lane(step).forward.write(work, from, to)?;
            self.splits += 1;
            end.lane(step).forward.announce(work, None, to)
        } else {
            end.lane(step).forward.announce(work, Some(from), to)
        }
    }
}

impl Relay for Sender {
    fn pump(&mut self) -> io::Result<bool> {
        let failure = match &self.failure {
            Some(failure) => failure,
            None => match self.advance() {
                Ok(moved) => return Ok(moved),
                Err(error) => self.failure.insert(error),
            },
        };
        Err(self.end.blame(failure))
    }

    /// A write that has only been posted would be lost if the process exited.
    fn is_flushed(&self) -> bool {
        self.flow.head() >= self.end.staging.tail()
    }

    fn is_in_flight(&self) -> bool {
        self.flow.head() < self.flow.posted()
    }

    fn interest(&self) -> Option<PollFd<'_>> {
        (!self.is_delivered()).then(|| self.end.completions.interest())?
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let steps = self.flow.posted() - self.end.staging.first_step;
        tracing::debug!(path = %self.end.path(), steps, splits = self.splits, "closing an RDMA sender");
    }
}

#[derive(Debug)]
pub(super) struct Receiver {
    end: Prepared,
    flow: Inflow,
    failure: Option<io::Error>,
    /// Why clear-to-sends do not arrive. A sender may leave once its data has, so this waits for the kernel.
    unheard: Option<io::Error>,
    /// The loop-back reads that have ended.
    pub flushes: u64,
}

impl Receiver {
    pub(super) fn new(end: Prepared) -> Self {
        Self {
            flow: Inflow::new(end.staging.first_step, end.loop_back.is_some()),
            end,
            failure: None,
            unheard: None,
            flushes: 0,
        }
    }

    fn advance(&mut self) -> io::Result<bool> {
        let mut moved = false;
        while let Some(completion) = self.end.completions.next()? {
            self.complete(completion)?;
            moved = true;
        }
        if moved {
            self.end.staging.set_tail(self.flow.tail());
            self.flush()?;
        }
        let head = self.end.staging.head();
        if let Some(error) = self.unheard.take_if(|_| self.flow.is_drained(head)) {
            return Err(error);
        }
        while self.unheard.is_none()
            && let Some(step) = self.flow.next_clearance(head)
        {
            self.clear(step)?;
            moved = true;
        }
        Ok(moved)
    }

    fn complete(&mut self, completion: Completion) -> io::Result<()> {
        let Work { purpose, step } = completion.work;
        match (purpose, completion.outcome()) {
            (Purpose::Data, Ok(())) => self.flow.on_arrived(announced(completion)?)?,
            (Purpose::Clearance, Ok(())) => self.flow.on_acknowledged(step)?,
            (Purpose::Flush, Ok(())) => {
                self.flow.on_flushed(step)?;
                self.flushes += 1;
            }
            (Purpose::Clearance, Err(error)) => _ = self.unheard.get_or_insert(error),
            (_, Err(error)) => return Err(error),
        }
        Ok(())
    }

    /// A completion in host memory can overtake data on its way to a GPU. A read by the same NIC cannot.
    fn flush(&mut self) -> io::Result<()> {
        let (Some(loop_back), Some(step)) = (&mut self.end.loop_back, self.flow.next_flush())
        else {
            return Ok(());
        };
        let from = self.end.slots.remote(self.end.staging.slot(step));
        let to = loop_back.sink.local(loop_back.sink.start(), FLUSH_LEN);
        loop_back.pair.read(
            Work {
                purpose: Purpose::Flush,
                step,
            },
            from,
            to,
        )
    }

    fn clear(&mut self, step: u64) -> io::Result<()> {
        let work = |purpose| Work { purpose, step };
        let lane = self.end.lane(step);
        lane.forward.expect(work(Purpose::Data))?;
        // The address and key of an empty write are not checked.
        lane.reverse
            .announce(work(Purpose::Clearance), None, Remote::default())
    }
}

impl Relay for Receiver {
    fn pump(&mut self) -> io::Result<bool> {
        let failure = match &self.failure {
            Some(failure) => failure,
            None => match self.advance() {
                Ok(moved) => return Ok(moved),
                Err(error) => self.failure.insert(error),
            },
        };
        Err(self.end.blame(failure))
    }

    fn is_flushed(&self) -> bool {
        true
    }

    fn interest(&self) -> Option<PollFd<'_>> {
        self.end.completions.interest()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let steps = self.flow.tail() - self.end.staging.first_step;
        tracing::debug!(path = %self.end.path(), steps, flushes = self.flushes, "closing an RDMA receiver");
    }
}
