//! Ranks across a network: over loopback, and between network namespaces.

mod cluster;
mod faults;
mod interfaces;
mod launched;
mod nodes;
mod proxy;
mod rails;
mod scale;
mod signals;
mod sockets;
mod strangers;
mod support;
mod trees;
mod unequal;
