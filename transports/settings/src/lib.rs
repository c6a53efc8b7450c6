//! Roundel's variables, and the parsers of what people type. The build, the library and the command share them.

mod nccl;
mod nccl_files;
mod selection;
mod summation;
mod table;
pub mod text;
mod unheeded;
mod unknown;
pub mod value;
mod variables;

pub use nccl_files::NcclFiles;
pub use selection::{List, Selection};
pub use summation::Summation;
pub use table::{Scope, VARIABLES, Variable, names_in};
pub use unheeded::unheeded;
pub use unknown::Unknown;
pub use variables::Variables;
