//! Communicators: how they start, split, shrink and end, and the typed calls that programs make on them.
//!
//! [`Rank`] does all of that for either backend. The two public communicators only give it their types.

mod abort;
mod background;
mod config;
mod cpu;
pub mod cuda;
mod group;
mod init;
mod input_copy;
mod launcher;
mod methods;
mod rank;
mod reducer;
mod shorthands;
mod split;
mod staging;
mod transfers;
mod unique_id;

pub use self::abort::AbortHandle;
pub use self::background::{Background, Pending};
pub use self::config::Config;
pub use self::cpu::Communicator;
pub use self::group::Group;
pub use self::launcher::Launcher;
pub use self::methods::AnyCommunicator;
pub use self::rank::Rank;
pub use self::reducer::Reducer;
pub(crate) use self::staging::Staging;
pub use self::transfers::Transfers;
pub use self::unique_id::UniqueId;
