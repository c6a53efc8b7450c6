//! Reading a launcher's variables, with errors that name them.

use std::fmt::Display;

use crate::{Error, Result};

/// The environment, or a test's stand-in for it.
#[derive(Clone, Copy)]
pub(super) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'static> {
    pub const REAL: Self =
        Self(&|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()));
}

impl Variables<'_> {
    /// An empty value is as good as none.
    pub fn text(self, name: &str) -> Option<String> {
        let text = self.0(name)?.trim().to_owned();
        (!text.is_empty()).then_some(text)
    }

    pub fn parse<T, E: Display>(
        self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let read = |text: String| {
            parse(&text).map_err(|why| Error::invalid(format!("{name} is `{text}`, but {why}")))
        };
        self.text(name).map(read).transpose()
    }

    pub fn number(self, name: &str) -> Result<Option<usize>> {
        self.parse(name, |text| {
            text.parse().map_err(|_| "must be a whole number")
        })
    }
}
