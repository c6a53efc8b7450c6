//! Ranks across a network: over loopback, and between network namespaces.

mod faults;
mod interfaces;
mod launched;
mod nodes;
mod proxy;
mod scale;
mod signals;
mod sockets;
mod strangers;
mod support;
mod unequal;
