//! What a rank waits for before it leaves.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Endpoint;
use crate::control::{BRIEFLY, Need, Request, Wait};
use crate::fault::Fault;
use crate::health::inspect::Finding;
use crate::health::stall::Stall;
use crate::job::history::Lane;
use crate::net::Proxy;
use crate::os::Moment;
use crate::rank::Handle;

impl Endpoint {
    /// Waits until `awaited` names no peer that has yet to take this rank's data. It names this rank if it
    /// cannot tell yet.
    fn await_delivery(&self, mut awaited: impl FnMut() -> Option<usize>) -> Result<(), Fault> {
        let (started, mut next_inquiry, mut stall) = (Moment::now(), BRIEFLY, None);
        while let Some(peer) = awaited() {
            self.handle().check()?;
            let waited = started.elapsed();
            if waited >= next_inquiry && peer != self.handle().rank() {
                let stall = stall.get_or_insert_with(|| self.stall(started));
                stall.inquire(&[Wait::outside_calls(peer, Need::Delivery)], false)?;
                next_inquiry = started.elapsed() + Stall::PAUSE;
            }
            std::thread::sleep((waited / 16).min(Duration::from_millis(1)));
        }
        Ok(())
    }

    /// Waits until all that the rank's finished kernels have sent has left.
    pub fn flush(&self, proxy: &Proxy) -> Result<(), Fault> {
        proxy.flush(|awaited| self.await_delivery(awaited))
    }

    /// Does what dropping would wait for, and tells how that went.
    pub fn leave(&self) -> Result<(), Fault> {
        self.handle().check()?;
        if self.has_left.swap(true, Relaxed) {
            return Ok(());
        }
        self.compare_last_calls()
            .map_err(|fault| self.handle().fail(fault))?;
        // A peer that found this rank gone would give up on data that is still on its way.
        self.await_delivery(|| self.handle().0.network.undelivered())
    }

    /// A rank whose last calls only sent has yet to learn whether the others made the same. Of two neighbours, the
    /// one that makes those calls later finds out.
    fn compare_last_calls(&self) -> Result<(), Fault> {
        let (handle, ranks) = (self.handle(), self.settings().ranks);
        handle.compare_with_leavers()?;
        let calls = handle.0.history.window(Lane::COLLECTIVES, u64::MAX);
        // A call that needs every rank's data has shown that all made it.
        if calls
            .iter()
            .all(|call| handle.0.call_formatter.needs_all(call))
        {
            return Ok(());
        }
        let mut peers = Vec::from_iter([1, ranks - 1].map(|hop| (handle.rank() + hop) % ranks));
        peers.dedup();
        peers.retain(|&peer| peer != handle.rank());
        let farewell = |&peer: &usize| {
            handle.query(peer, Request::Farewell(calls.clone()), handle.briefly(peer))
        };
        let findings = handle.inspect(&Vec::from_iter(peers.iter().map(farewell)), || true)?;
        for (peer, finding) in peers.into_iter().zip(findings) {
            if let Finding::Status(status) = finding {
                handle.compare(peer, &status.calls, None)?;
            }
        }
        handle.compare_with_leavers()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // A forked child has none of the rank's threads, and must not speak for it.
            return std::mem::forget(self.threads.take());
        }
        if !std::thread::panicking()
            && let Err(fault) = Handle::unheard(|| self.leave())
        {
            tracing::debug!(%fault, "leaving after a fault");
        }
    }
}
