//! A process per rank. This one is rank 0, and starts the others as copies of itself.
//!
//! A child reads the id from its standard input and exits when that pipe closes, as it does however the parent
//! ends. It tells its error to the parent, so that the user sees one.

use std::io::{self, Read, Write};
use std::process::{self, Child, Command, ExitCode, Stdio};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail};
use roundel::perf::{Report, Sweep};
use roundel::{Config, ErrorKind, UniqueId};

use super::{Arguments, Printer};

/// The hidden flag that gives a child its rank.
pub const CHILD_FLAG: &str = "child-rank";
/// The exit status of a child that has failed only because another rank has.
const BYSTANDER: u8 = 3;
/// How long the children get to end, and to explain why, after rank 0 has lost one.
const GRACE: Duration = Duration::from_secs(2);

enum Event {
    /// Rank 0's sweep has ended.
    Swept(Box<(Printer, roundel::Result<Report>)>),
    /// A child has closed its standard error, having written this.
    Ended { rank: usize, message: String },
}

/// The ranks from 1 up. Dropping them leaves none running.
struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        // These fail only for a child that is already gone.
        self.0.iter_mut().for_each(|child| drop(child.kill()));
        self.0.iter_mut().for_each(|child| drop(child.wait()));
    }
}

impl Children {
    fn start_next(&mut self, id: &UniqueId, events: Sender<Event>) -> io::Result<()> {
        let rank = self.0.len() + 1;
        let (mut errors, error_end) = io::pipe()?;
        let child = Command::new(env::current_exe()?)
            .arg(format!("--{CHILD_FLAG}={rank}"))
            .args(env::args_os().skip(1))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(error_end)
            .spawn()?;
        if let Some(mut input) = child.stdin.as_ref() {
            // A child too dead to read this is reported by its watcher.
            let _ = input.write_all(&id.to_bytes());
        }
        self.0.push(child);
        let watcher = move || {
            let mut bytes = Vec::new();
            let _ = errors.read_to_end(&mut bytes);
            let message = String::from_utf8_lossy(&bytes).trim().to_owned();
            let _ = events.send(Event::Ended { rank, message });
        };
        thread::Builder::new().spawn(watcher).map(drop)
    }

    /// Reaps a child that is ending. It is an error if that child is the cause of a failure.
    fn reap(&mut self, rank: usize, message: &str) -> Result<()> {
        let child = &mut self.0[rank - 1];
        // `wait` would close it, and so change the status of a child that has not quite exited.
        let _input = child.stdin.take();
        let status = child.wait()?;
        match (status.code(), message.strip_prefix("error: ")) {
            (Some(code), _) if code == 0 || code == i32::from(BYSTANDER) => Ok(()),
            (Some(_), Some(error)) => bail!("{error}"),
            _ => {
                let report = format!(
                    "rank {rank} (process {}) died, {status}\n{message}",
                    child.id()
                );
                bail!("{}", report.trim_end())
            }
        }
    }
}

fn is_echo(error: &roundel::Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Aborted)
}

pub fn run(
    config: Config,
    sweep: Sweep,
    ranks: usize,
    mut printer: Printer,
) -> Result<(Printer, roundel::Result<Report>)> {
    let id = UniqueId::new()?;
    let (sender, events) = mpsc::channel();
    let mut children = Children(Vec::new());
    for rank in 1..ranks {
        children
            .start_next(&id, sender.clone())
            .with_context(|| format!("cannot start the process of rank {rank}"))?;
    }
    printer.process_ids.push(process::id());
    printer.process_ids.extend(children.0.iter().map(Child::id));
    // On a thread, since nothing could interrupt its wait for a child that dies before joining.
    let rank_0 = move || {
        let outcome = config.init_rank(&id, 0, ranks).and_then(|comm| {
            printer.attach(&comm);
            sweep.run_rank(&comm, |row| printer.row(row))
        });
        let _ = sender.send(Event::Swept(Box::new((printer, outcome))));
    };
    thread::Builder::new()
        .spawn(rank_0)
        .context("cannot start the thread of rank 0")?;

    let (printer, outcome) = loop {
        match events.recv().context("the thread of rank 0 died")? {
            Event::Swept(result) => break *result,
            Event::Ended { rank, message } => children.reap(rank, &message)?,
        }
    };
    if printer.is_read() && outcome.as_ref().err().is_none_or(is_echo) {
        while let Ok(Event::Ended { rank, message }) = events.recv_timeout(GRACE) {
            children.reap(rank, &message)?;
        }
    }
    Ok((printer, outcome))
}

/// The whole life of a child. Rank 0 learns of its wrong elements through the communicator.
pub fn run_child(arguments: &Arguments, rank: usize) -> Result<ExitCode> {
    let mut id = [0; 128];
    io::stdin()
        .read_exact(&mut id)
        .with_context(|| format!("rank {rank} cannot read the communicator's id"))?;
    thread::Builder::new()
        .spawn(|| {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            process::exit(BYSTANDER.into());
        })
        .with_context(|| format!("rank {rank} cannot start a thread"))?;
    let outcome = arguments
        .config()?
        .init_rank(&UniqueId::from_bytes(&id)?, rank, arguments.ranks)
        .and_then(|comm| arguments.sweep().run_rank(&comm, |_| ()));
    match outcome {
        Ok(_) => Ok(ExitCode::SUCCESS),
        Err(error) if is_echo(&error) => Ok(ExitCode::from(BYSTANDER)),
        Err(error) => Err(error.into()),
    }
}
