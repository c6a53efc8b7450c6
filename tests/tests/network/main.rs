//! Ranks across a network: over loopback, and between network namespaces.

mod faults;
mod launched;
mod nodes;
mod proxy;
mod scale;
mod sockets;
mod strangers;
mod support;
