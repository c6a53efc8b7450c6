//! The two ends of a [rendezvous](crate::launch::rendezvous). A block's first warp holds it, and lane `i` tends rank `i`.
//!
//! The whole warp calls each function, for a work that has peer infos.

use core::mem::offset_of;

use super::{block, runner};
use crate::arch::nvptx::reduction::Reduction;
use crate::arch::nvptx::wait::{self, Outcome};
use crate::arch::nvptx::work::{self, Fields, Here, InParameter, InShared, field, routed};
use crate::arch::nvptx::{Uses, multimem, ptx};
use crate::launch::rendezvous::{GUARDS, Lent, MAX_RANKS, PEER_INFOS, PeerInfo};
use crate::launch::{Cause, Link};
use crate::schedule::Schedule;
use crate::wire::{self, ll, mailbox};

/// A rank that fails gives its peers so many naps, over a second, to leave its buffers. They wait for nothing there.
const MOST_NAPS: u32 = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Direct,
    Declined,
    Failed,
}

/// One lane's part.
#[derive(Clone, Copy)]
pub struct Meeting {
    /// Both are zero unless the lane has a peer.
    inbox: u64,
    outbox: u64,
    window: u64,
    number: u64,
}

/// What a peer has said so far. A lane without one hears only good news.
struct News {
    digest: u64,
    lent: [Lent; 2],
    factor: u64,
    state: u64,
    has_arrived: bool,
    has_declined: bool,
}

impl Meeting {
    pub const NONE: Self = Self {
        inbox: 0,
        outbox: 0,
        window: 0,
        number: 0,
    };

    /// Counts one more meeting.
    #[inline(always)]
    pub unsafe fn next(work: InParameter) -> Self {
        let (lane, ranks) = (ptx::lane(), field!(work, work.routes.ranks) as u32);
        let index = work::channel(work) * ranks + lane;
        let info = field!(work, work.routes.sequences)
            + u64::from(PEER_INFOS as u32 + index * size_of::<PeerInfo>() as u32);
        // SAFETY: the channel has a peer info for each rank, which only this lane uses.
        unsafe {
            let [inbox, outbox] = ptx::load_pair_if(lane < ranks, info);
            let [window, count] =
                ptx::load_pair_if(lane < ranks, info + offset_of!(PeerInfo, window) as u64);
            ptx::store_within::<{ offset_of!(PeerInfo, count) as u32 }>(
                info,
                if lane < ranks { i32::MAX } else { 0 },
                count + 1,
            );
            Self {
                inbox,
                outbox,
                window,
                number: count + 1,
            }
        }
    }

    #[inline(always)]
    fn has_peer(self) -> bool {
        self.inbox != 0
    }

    /// Even a rank that declines writes every line, so that none grows old enough for its flag to come round.
    #[inline(always)]
    pub unsafe fn decline(self) {
        // SAFETY: the caller's promise.
        unsafe { self.announce(0, [Lent::NOTHING; 2], 0) }
    }

    #[inline(always)]
    unsafe fn announce(self, digest: u64, [input, output]: [Lent; 2], factor: u64) {
        let send = #[inline(always)]
        |line: u64, word: u64| {
            // SAFETY: the peer info names the mailbox.
            unsafe {
                ptx::send_pair(
                    self.has_peer().into(),
                    self.outbox + line,
                    ll::encode(word, self.number as u32),
                )
            }
        };
        send(mailbox::INPUT, input.0);
        send(mailbox::OUTPUT, output.0);
        send(mailbox::FACTOR, factor);
        send(mailbox::DIGEST, digest);
    }

    #[inline(always)]
    unsafe fn listen(self) -> News {
        let flag = self.number as u32;
        let ([mut digest, mut input, mut output, mut factor], mut state) = (
            [ll::encode(Lent::UNUSED.0, flag); 4],
            mailbox::finished(self.number),
        );
        if self.has_peer() {
            // SAFETY: the peer info names the mailbox.
            unsafe {
                input = ptx::poll_pair(self.inbox + mailbox::INPUT);
                output = ptx::poll_pair(self.inbox + mailbox::OUTPUT);
                factor = ptx::poll_pair(self.inbox + mailbox::FACTOR);
                state = ptx::load_relaxed(self.inbox + mailbox::STATE);
                digest = ptx::acquire_pair(self.inbox + mailbox::DIGEST);
            }
        }
        // A peer cannot leave a direct call without this rank. So one that is further on has taken the FIFOs.
        let is_ahead = ((input[0] >> 32) as u32).wrapping_sub(flag) as i32 > 0;
        let lent = [Lent(ll::decode(input)), Lent(ll::decode(output))];
        News {
            digest: ll::decode(digest),
            lent,
            factor: ll::decode(factor),
            state,
            has_arrived: ll::has_arrived(digest, flag)
                & ll::has_arrived(input, flag)
                & ll::has_arrived(output, flag)
                & ll::has_arrived(factor, flag),
            has_declined: is_ahead | ll::has_arrived(input, flag) & (lent[0] == Lent::NOTHING),
        }
    }

    /// The rank of the first lane that is `at_fault`.
    #[inline(always)]
    fn culprit(at_fault: bool) -> u32 {
        let lane = ptx::ballot(at_fault).trailing_zeros();
        match field!(InShared, work.routes.ranks) {
            // The ends of a send are numbered 0 and 1, whatever their ranks.
            2 => routed!(Here::new(InShared).link(1), Link.rank),
            _ => lane,
        }
    }

    /// Shows the host a long wait for the lanes that are late, and looks whether the kernel must stop.
    #[inline(always)]
    fn must_stop(self, cause: Cause, is_late: bool) -> bool {
        let (peer, step) = (Self::culprit(is_late), self.number as u32);
        ptx::any(ptx::lane() == 0 && wait::record(InShared, 0, cause, peer, step).is_err())
    }

    #[inline(always)]
    fn blame(self, cause: Cause, at_fault: bool) {
        wait::fault(InShared, cause, Self::culprit(at_fault), self.number as u32);
    }

    /// Waits until every peer has lent its buffers, or one has declined.
    #[inline(always)]
    unsafe fn gather(self, digest: u64) -> (Verdict, News) {
        /// A poll here is several loads.
        const PATIENCE: u32 = wait::PATIENCE / 8;
        let mut polls = 0_u32;
        loop {
            polls = polls.wrapping_add(1);
            // SAFETY: the caller's promise.
            let news = unsafe { self.listen() };
            let has_withdrawn = news.state == mailbox::withdrawn(self.number);
            let differs = self.has_peer() & news.has_arrived & (news.digest != digest);
            if !ptx::any(!news.has_arrived | news.has_declined | has_withdrawn | differs) {
                return (Verdict::Direct, news);
            }
            if ptx::any(news.has_declined) {
                return (Verdict::Declined, news);
            }
            if ptx::any(differs | has_withdrawn) {
                core::hint::cold_path();
                match ptx::any(differs) {
                    true => self.blame(Cause::Mismatch, differs),
                    false => self.blame(Cause::BadRegistration, has_withdrawn),
                }
            } else if !(polls.is_multiple_of(PATIENCE)
                && self.must_stop(Cause::AwaitsRegistration, !news.has_arrived))
            {
                continue;
            }
            // SAFETY: as above.
            unsafe {
                ptx::store_relaxed_if(
                    self.has_peer(),
                    self.outbox + mailbox::STATE,
                    mailbox::withdrawn(self.number),
                );
                self.outstay();
            }
            return (Verdict::Failed, news);
        }
    }

    /// After a failure, waits for the peers that may be in this rank's buffers, since the program is free to reuse those
    /// once the kernel ends. A peer that has yet to start will find the withdrawal.
    #[inline(always)]
    unsafe fn outstay(self) {
        ptx::fence_system();
        for _ in 0..MOST_NAPS {
            // This also lets the lines land of a peer that has just started.
            ptx::nap();
            // SAFETY: the caller's promise.
            let news = unsafe { self.listen() };
            let may_be_inside = news.has_arrived & (news.state < mailbox::finished(self.number));
            if ptx::any(news.has_declined) || !ptx::any(may_be_inside) {
                return;
            }
        }
    }

    /// Tells the peers that the block has finished, and waits until theirs have. A barrier has followed its accesses.
    #[inline(always)]
    pub unsafe fn close(self, has_written: bool) -> Outcome {
        let (finished, mut polls) = (mailbox::finished(self.number), 0);
        // Loads need no fence, since stores have used their values.
        if has_written {
            ptx::fence_system();
        }
        // SAFETY: the peer info names the mailboxes.
        unsafe {
            ptx::store_relaxed_if(self.has_peer(), self.outbox + mailbox::STATE, finished);
            loop {
                let state = if self.has_peer() {
                    ptx::load_acquire(self.inbox + mailbox::STATE)
                } else {
                    finished
                };
                let (is_late, has_withdrawn) =
                    (state < finished, state == mailbox::withdrawn(self.number));
                if !ptx::any(is_late | has_withdrawn) {
                    if cfg!(sm_90) {
                        multimem::fence();
                    }
                    return Ok(());
                }
                if ptx::any(has_withdrawn) {
                    core::hint::cold_path();
                    self.blame(Cause::BadRegistration, has_withdrawn);
                } else if !(wait::is_long(&mut polls) && self.must_stop(Cause::AwaitsData, is_late))
                {
                    continue;
                }
                self.outstay();
                return Err(wait::Stop);
            }
        }
    }
}

/// Lends the rank's buffers. If all its peers do too, it fills the block's shared memory and counts the call.
#[inline(always)]
pub unsafe fn open<S: Schedule + Uses, R: Reduction>(work: InParameter) -> (Meeting, Verdict) {
    let (here, latch) = (Here::new(work), field!(work, latch));
    let (input, input_guard) = field!(work, work.lent.input).unguarded();
    let (output, output_guard) = field!(work, work.lent.output).unguarded();
    // SAFETY: the work names all this memory, and nothing is using the block's.
    unsafe {
        let has_failed = ptx::load_relaxed_u32(latch) != 0;
        let guards = [
            ptx::load_byte(latch + GUARDS as u64 + input_guard),
            ptx::load_byte(latch + GUARDS as u64 + output_guard),
        ];
        let sequence = ptx::load(here.sequence());
        work.share(R::FOLDS);
        let meeting = Meeting::next(work);
        // The FIFOs' code knows what to do after a fault.
        if ptx::any(has_failed | (guards[0] | guards[1] != 0)) {
            meeting.decline();
            return (meeting, Verdict::Declined);
        }
        ptx::sync_warp();
        let digest = wire::digest(field!(work, work.signature_hash), sequence);
        let is_scaled = R::FOLDS && field!(work, work.arithmetic.scaled);
        let factor = if is_scaled {
            R::new().factor(InShared)
        } else {
            0
        };
        meeting.announce(
            digest,
            [Lent(input.0 + runner::offered::<S>(&here)), output],
            factor,
        );

        let (verdict, news) = meeting.gather(digest);
        let lent = news.lent;
        if verdict == Verdict::Direct {
            let (lane, own) = (ptx::lane(), field!(work, work.routes.rank) as u32);
            // One multicast address stands for all the ranks' buffers only if they lie at one offset.
            let is_alike = !meeting.has_peer() | (lent[0] == input) & (lent[1] == output);
            let is_symmetric = !ptx::any(!is_alike) & input.suits_switch() & output.suits_switch();
            let own_lent = [input, output];
            unroll!(buffer < 2, {
                let has_switch = is_symmetric & (own_lent[buffer] != Lent::UNUSED);
                let multicast = if has_switch {
                    own_lent[buffer].locate(meeting.window)
                } else {
                    0
                };
                let address = if lane == own {
                    multicast
                } else {
                    lent[buffer].locate(meeting.window)
                };
                block().buffers[lane as usize % MAX_RANKS][buffer].set(address);
            });
            block().factors[lane as usize % MAX_RANKS].set(if lane == own {
                factor
            } else {
                news.factor
            });
            ptx::store_within::<0>(here.sequence(), (lane == 0).into(), sequence + 1);
        }
        (meeting, verdict)
    }
}
