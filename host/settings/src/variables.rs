//! Reading variables, with errors that name them.

use std::fmt::Display;

use crate::table::{PREFIX, Variable};
use crate::value::tidy;

/// The environment, or a stand-in for it.
#[derive(Clone, Copy)]
pub struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'static> {
    /// This process's environment.
    pub const REAL: Self =
        Self(&|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()));
}

impl Variables<'_> {
    /// The name by which a variable is set, its own or else its twin, and its [tidied](tidy) value. An empty one is
    /// as good as none.
    pub fn find(self, name: &str) -> Option<(&str, String)> {
        let known = Variable::find(name);
        debug_assert!(
            known.is_some() || !name.starts_with(PREFIX),
            "{name} needs a row in the table of variables"
        );
        let twin = known.and_then(|known| known.twin);
        [name].into_iter().chain(twin).find_map(|name| {
            let text = tidy(&self.0(name)?).to_owned();
            (!text.is_empty()).then_some((name, text))
        })
    }

    /// The value that [`Self::find`] gives.
    pub fn text(self, name: &str) -> Option<String> {
        self.find(name).map(|(_, text)| text)
    }

    /// What `parse` makes of a variable. Its error must read on from "NAME is `value`, but".
    pub fn parse<T, E: Display>(
        self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, String> {
        let read = |(name, text): (&str, String)| {
            parse(&text).map_err(|why| format!("{name} is `{text}`, but {why}"))
        };
        self.find(name).map(read).transpose()
    }
}
