//! A file of collectives, and errors that point into it.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::Path;
use std::{env, io};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use anyhow::{Context, Result, anyhow, bail, ensure};
use proc_macro2::Span;
use roundel::raw::plugin_file::{self, Contents};
use roundel_dsl::parse::{self, Definition};

use crate::output;

/// The most Rust source.
const MOST_BYTES: u64 = 16 << 20;

pub(crate) struct Source {
    pub path: String,
    /// As the parser sees it, so that its offsets apply: with no byte order mark and no CRLF.
    pub text: String,
}

impl Source {
    /// Reads a Rust file, or the source that a plugin holds.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| {
                file.take(plugin_file::MOST_BYTES + 1)
                    .read_to_end(&mut bytes)
            })
            .with_context(|| format!("cannot read {}", path.display()))?;
        let path = path.display().to_string();
        if bytes.starts_with(plugin_file::MAGIC) {
            let contents =
                Contents::decode(&bytes).map_err(|why| anyhow!("cannot read {path}: {why}"))?;
            return Ok(Self {
                path,
                text: contents.source,
            });
        }
        ensure!(
            bytes.len() as u64 <= MOST_BYTES,
            "{path} is larger than {} MiB",
            MOST_BYTES >> 20
        );
        if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            bail!("{path} is UTF-16, but Rust source must be saved as UTF-8");
        }
        if bytes.contains(&b'\r') && !bytes.contains(&b'\n') {
            bail!("the lines of {path} end in CR, but those of Rust source must end in LF or CRLF");
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        match str::from_utf8(bytes) {
            Ok(text) => Ok(Self {
                path,
                text: text.replace("\r\n", "\n"),
            }),
            Err(error) => {
                let before = String::from_utf8_lossy(&bytes[..error.valid_up_to()]);
                let line = before.split('\n').count();
                let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
                let byte = bytes[error.valid_up_to()];
                bail!(
                    "{path}:{line}:{column}: byte {byte:#04x} is not UTF-8, which Rust source must be saved as"
                )
            }
        }
    }

    /// Each collective, or why it does not parse. There is at least one.
    pub(crate) fn definitions(&self) -> Result<Vec<syn::Result<Definition>>> {
        let definitions = parse::file(&self.text).unwrap_or_else(|error| vec![Err(error)]);
        ensure!(
            !definitions.is_empty(),
            "{} has no collective: no function outside a macro or a comment is marked `#[collective(..)]`",
            self.path
        );
        Ok(definitions)
    }

    /// As `file:line:column`.
    pub(crate) fn place(&self, span: Span) -> String {
        let start = span.start();
        format!("{}:{}:{}", self.path, start.line, start.column + 1)
    }

    /// Writes each of the errors to the standard error, as the compiler would.
    pub(crate) fn report(&self, errors: syn::Error) {
        let is_coloured = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none();
        let renderer = if is_coloured {
            Renderer::styled()
        } else {
            Renderer::plain()
        };
        for error in errors {
            let snippet = Snippet::source(&self.text)
                .path(&self.path)
                .annotation(AnnotationKind::Primary.span(error.span().byte_range()));
            let title = Level::ERROR.primary_title(error.to_string());
            output::complain(renderer.render(&[title.element(snippet)]) + "\n");
        }
    }
}

/// Such as "all_reduce `ring`".
pub(crate) fn title(definition: &Definition) -> String {
    let program = &definition.program;
    format!("{} `{}`", program.collective, program.name)
}
