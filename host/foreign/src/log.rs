//! `ROUNDEL_DEBUG` and `ROUNDEL_DEBUG_FILE`, for programs that cannot install a `tracing` subscriber.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, OnceLock};
use std::{fmt, process};

use roundel_settings::{Variables, value};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::registry::LookupSpan;

/// How much is logged. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verbosity {
    /// Nothing.
    None,
    /// Long waits, and communicators that fail.
    Usual,
    /// Roundel's version.
    Version,
    /// Every call that fails.
    Warn,
    /// Start-up, and plans.
    Info,
    /// All that there is.
    Trace,
}

/// Starts the log, the first time.
#[inline]
pub fn start() -> Verbosity {
    static STARTED: OnceLock<Verbosity> = OnceLock::new();
    *STARTED.get_or_init(install)
}

fn install() -> Verbosity {
    use Verbosity::*;
    let names = [
        ("NONE", None),
        ("VERSION", Version),
        ("WARN", Warn),
        ("INFO", Info),
        ("ABORT", Info),
        ("TRACE", Trace),
    ];
    let chosen = Variables::REAL.parse("ROUNDEL_DEBUG", |text| value::choice(text, &names));
    let verbosity = chosen.clone().ok().flatten().unwrap_or(Usual);
    let host = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned();
    let file = Variables::REAL.parse("ROUNDEL_DEBUG_FILE", |pattern| open(pattern, &host));
    let complaints = [chosen.err(), file.as_ref().err().cloned()];
    let writer = match file {
        Ok(Some(writer)) => writer,
        // NCCL's log goes to the standard output, but only when it is asked for.
        _ if verbosity > Usual => BoxMakeWriter::new(io::stdout),
        _ => BoxMakeWriter::new(io::stderr),
    };
    let prefix = Prefix(host);
    if verbosity >= Version {
        let line = format!("{prefix} version {}\n", env!("CARGO_PKG_VERSION"));
        drop(writer.make_writer().write_all(line.as_bytes()));
    }
    let level = match verbosity {
        None => LevelFilter::OFF,
        Usual | Version | Warn => LevelFilter::WARN,
        Info => LevelFilter::INFO,
        Trace => LevelFilter::TRACE,
    };
    let subscriber = tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(level)
        .with_writer(writer)
        .event_format(prefix);
    // A Rust program that links this in may have its own.
    drop(tracing::subscriber::set_global_default(subscriber.finish()));
    (complaints.iter().flatten()).for_each(|complaint| tracing::warn!("{complaint}"));
    verbosity
}

fn open(pattern: &str, host: &str) -> Result<BoxMakeWriter, String> {
    Ok(match pattern {
        // Opening these would empty the file that they are redirected to.
        "/dev/stdout" => BoxMakeWriter::new(io::stdout),
        "/dev/stderr" => BoxMakeWriter::new(io::stderr),
        _ => {
            let path = pattern
                .replace("%p", &process::id().to_string())
                .replace("%h", host);
            let file = File::create(&path)
                .map_err(|error| format!("{path} cannot be written: {error}"))?;
            BoxMakeWriter::new(Arc::new(file))
        }
    })
}

/// Starts each line with the host and the process, since a launcher mixes the lines of all.
struct Prefix(String);

impl fmt::Display for Prefix {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{} Roundel", self.0, process::id())
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for Prefix
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        write!(writer, "{self} {} ", event.metadata().level())?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
