//! What the two ends of a connection tell each other. No I/O happens here.

use serde::{Deserialize, Serialize};

use super::address::Address;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Greeting {
    pub shape: Shape,
    pub address: Address,
    pub mtu: u32,
    /// Forward, then reverse.
    pub lanes: Vec<[Identity; 2]>,
    /// A receiver's first slot.
    pub slots: Option<Remote>,
}

/// What both ends must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Shape {
    pub lanes: usize,
    pub slot_len: u32,
    pub first_step: u64,
}

/// What the other side of a queue pair must know of it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Identity {
    pub number: u32,
    /// Random, so that late packets for an earlier holder of the number are not taken for this one's.
    pub first_packet: u32,
}

/// A place in registered memory, as the other side of a queue pair names it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Remote {
    pub address: u64,
    pub key: u32,
}

impl Greeting {
    /// A peer's, if it suits this end.
    pub(super) fn read(bytes: &[u8], own: &Shape, is_sender: bool) -> Result<Self, String> {
        // Beyond this, the addresses of later slots could overflow.
        let is_address = |slots: Remote| slots.address <= u64::MAX - (1 << 40);
        let peer = postcard::from_bytes::<Self>(bytes)
            .ok()
            .filter(|peer| {
                peer.lanes.len() == peer.shape.lanes && peer.slots.is_none_or(is_address)
            })
            .ok_or("the peer's greeting is malformed")?;
        if peer.slots.is_some() != is_sender {
            return Err("a connection needs one sender and one receiver".into());
        }
        if peer.shape != *own {
            return Err(format!(
                "this end has {own:?}, but its peer has {:?}",
                peer.shape
            ));
        }
        Ok(peer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_greetings() {
        let shape = Shape {
            lanes: 2,
            slot_len: 1 << 19,
            first_step: 0,
        };
        let gid = "::ffff:192.0.2.1".parse().unwrap();
        let address = Address {
            is_roce: true,
            needs_header: true,
            lid: 0,
            gid,
        };
        let sample = |slots: Option<u64>| {
            let identity = Identity {
                number: 17,
                first_packet: 0xabcdef,
            };
            let (lanes, slots) = (
                vec![[identity; 2]; 2],
                slots.map(|address| Remote { address, key: 9 }),
            );
            postcard::to_stdvec(&Greeting {
                shape,
                address,
                mtu: 4,
                lanes,
                slots,
            })
            .unwrap()
        };
        let samples = [None, Some(0x7f00_0000_0000), Some(u64::MAX)].map(sample);
        let read = |bytes: &[u8], is_sender| Greeting::read(bytes, &shape, is_sender);
        assert!(read(&samples[0], false).is_ok() && read(&samples[1], true).is_ok());
        fuzz::bytes(2000, &samples, |bytes| {
            for is_sender in [false, true] {
                if let Ok(peer) = read(bytes, is_sender) {
                    assert_eq!((peer.lanes.len(), peer.slots.is_some()), (2, is_sender));
                    assert!(
                        peer.slots
                            .is_none_or(|slots| slots.address.checked_add(256 << 20).is_some())
                    );
                    assert!(address.heading(&peer.address).is_err() || peer.address.is_roce);
                }
            }
        });
    }
}
