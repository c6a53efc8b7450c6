//! Reading variables, with errors that name them.

use std::fmt::Display;

use crate::nccl;
use crate::nccl_files::NcclFiles;
use crate::table::{PREFIX, Variable};
use crate::value::tidy;

/// The environment, or a stand-in for it.
#[derive(Clone, Copy)]
pub struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'static> {
    /// This process's environment, and behind it NCCL's configuration files.
    pub const REAL: Self = Self(&|name| match std::env::var_os(name) {
        Some(value) => Some(value.to_string_lossy().into_owned()),
        None if name.starts_with(nccl::PREFIX) => NcclFiles::real().value(name),
        None => None,
    });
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
        self.parse_noting(name, parse, |_, _| ())
    }

    /// [`Self::parse`], which gives `note` the name by which the variable is set, and any warning about it.
    ///
    /// Under NCCL's name a number, or a value that `parse` refuses, means what it does to NCCL. Clusters and
    /// frameworks set those for every job, and rely on NCCL to clamp or ignore them.
    pub fn parse_noting<'n, T, E: Display>(
        self,
        own_name: &'n str,
        parse: impl Fn(&str) -> Result<T, E>,
        note: impl FnOnce(&'n str, Option<String>),
    ) -> Result<Option<T>, String> {
        let Some((name, text)) = self.find(own_name) else {
            return Ok(None);
        };
        let (number, is_number) = nccl::integer(&text);
        let taken = match name == own_name || !is_number && parse(&text).is_ok() {
            true => Some(text.clone()),
            false => nccl::equivalent(name, &text),
        };
        let value = match taken.as_deref().map(parse).transpose() {
            Err(why) if name == own_name || nccl::refuses(name) => {
                return Err(format!("{name} is `{text}`, but {why}"));
            }
            value => value.ok().flatten(),
        };
        let warning = match taken.filter(|_| value.is_some()) {
            None => Some(format!("{name} is `{text}`, which is ignored")),
            Some(taken) if taken == text || is_number && taken == number.to_string() => None,
            Some(taken) => Some(format!("{name} is `{text}`, which is taken as `{taken}`")),
        };
        note(name, warning);
        Ok(value)
    }
}
