//! Reading variables, with errors that name them.

use std::fmt::Display;

use crate::table::{PREFIX, is_listed};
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
    /// A variable's [tidied](tidy) value. An empty one is as good as none.
    pub fn text(self, name: &str) -> Option<String> {
        debug_assert!(
            is_listed(name) || !name.starts_with(PREFIX),
            "{name} needs a row in the table of variables"
        );
        let text = tidy(&self.0(name)?).to_owned();
        (!text.is_empty()).then_some(text)
    }

    /// What `parse` makes of a variable. Its error must read on from "NAME is `value`, but".
    pub fn parse<T, E: Display>(
        self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, String> {
        let read =
            |text: String| parse(&text).map_err(|why| format!("{name} is `{text}`, but {why}"));
        self.text(name).map(read).transpose()
    }
}
