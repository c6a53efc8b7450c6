//! Ranks across a network: over loopback, and between network namespaces.

mod faults;
mod nodes;
mod proxy;
mod scale;
mod sockets;
mod strangers;
mod support;
