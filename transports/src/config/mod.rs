//! What a rank is given to start with: its job's id, its own variables, and the settings that all ranks share.

mod fifo;
mod filter;
pub(crate) mod id;
mod options;
mod settings;

pub use self::fifo::{FifoLayout, SendLimits};
pub use self::filter::Filter;
pub(crate) use self::options::IbOptions;
pub use self::options::{Family, Options, ReducerSecret};
pub use self::settings::{ServerList, Settings, Transport};
