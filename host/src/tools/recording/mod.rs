//! Reads the files of a run.

mod perfetto;

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use roundel_settings::text;
use roundel_transports::Lane;
use rustc_hash::FxHashMap;

pub(crate) use self::perfetto::{Perfetto, Track};
use super::sim::cannot_write;
use crate::plan::stored::{Versioned, refusal};
use crate::plan::{Forced, Key, MOST_RANKS, Registry};
use crate::trace::{EXTENSION, Entry, FORMAT_VERSION, Header, MOST_BYTES, Slice};
use crate::{Collective, Error, Result};

/// The nanoseconds since the last group, and each call with those since this one began.
type RecordedGroup = (f64, Vec<(f64, Key)>);

/// The calls that one communicator's ranks made under `ROUNDEL_RECORD`, with their times.
#[derive(Clone, Debug)]
pub struct Recording {
    job: String,
    ranks: usize,
    /// By rank. A machine's files may be missing.
    files: BTreeMap<usize, RankFile>,
}

#[derive(Clone, Debug)]
struct RankFile {
    header: Header,
    /// In the order in which they started.
    entries: Vec<Entry>,
}

impl RankFile {
    /// One of its times, as nanoseconds since 1970.
    fn absolute(&self, time: u64) -> u64 {
        self.header.origin_ns.saturating_add(time)
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() as u64 > MOST_BYTES {
            return Err(format!("it is larger than {} GiB", MOST_BYTES >> 30));
        }
        let text = text::decode(bytes)?;
        let mut lines = (1..)
            .zip(text.split_inclusive('\n'))
            .filter(|(_, line)| !line.trim().is_empty());
        let (_, first) = lines.next().ok_or("it is empty")?;
        let in_header = |error| format!("its first line is not a header: {error}");
        serde_json::from_str::<Versioned>(first)
            .map_err(in_header)?
            .check(FORMAT_VERSION)?;
        let header: Header = serde_json::from_str(first).map_err(in_header)?;
        if header.rank >= header.ranks || header.ranks > MOST_RANKS {
            return Err(format!(
                "there is no rank {} of {}",
                header.rank, header.ranks
            ));
        }
        let mut entries = Vec::new();
        for (number, line) in lines {
            match serde_json::from_str::<Entry>(line) {
                Ok(entry) => entries.push_mut(entry).check(&header),
                // The rank may have been killed as it wrote.
                Err(error) if error.is_eof() && !line.ends_with('\n') => Ok(()),
                Err(error) => Err(error.to_string().replace("at line 1 column", "at column")),
            }
            .map_err(|why| format!("in line {number}, {why}"))?;
        }
        entries.sort_by_key(|entry| entry.start_ns);
        Ok(Self { header, entries })
    }
}

impl Entry {
    /// A custom collective is known by its algorithm, so that alone is not planned afresh.
    fn key_for(&self, registry: &Registry) -> Result<Key> {
        let name = self.plan.as_ref().filter(|_| self.collective.is_custom());
        let algorithm = name
            .map(|ran| registry.find(self.collective, &ran.algorithm))
            .transpose()?;
        let force = algorithm.map(|_| Forced {
            algorithm,
            ..Forced::default()
        });
        Ok(Key {
            force,
            ..self.key()
        })
    }

    fn check(&self, header: &Header) -> Result<(), String> {
        Err(match self.pair {
            _ if self.end_ns < self.start_ns => "the call ends before it starts",
            _ if self.root
                >= if self.collective.is_rooted() {
                    header.ranks
                } else {
                    1
                } =>
            {
                "the root is out of range"
            }
            pair if pair.is_some() != (self.collective == Collective::SendRecv) => {
                "send_recv needs a pair, and nothing else has one"
            }
            Some(pair)
                if !pair.contains(&header.rank) || pair.iter().any(|&end| end >= header.ranks) =>
            {
                "the pair must be this rank and one of its peers"
            }
            _ => return Ok(()),
        }
        .into())
    }
}

impl Recording {
    /// Every communicator that has files in a folder, in the order in which they started. There is at least one.
    pub fn read_all(folder: &Path) -> Result<Vec<Self>> {
        let listed = fs::read_dir(folder).and_then(|all| {
            all.map(|entry| Ok(entry?.path()))
                .collect::<io::Result<Vec<PathBuf>>>()
        });
        let mut paths = listed
            .map_err(|error| refusal(folder, format_args!("it cannot be listed: {error}")))?;
        paths.retain(|path| path.extension().is_some_and(|ending| ending == EXTENSION));
        // A rank may have died before its first line.
        paths.retain(|path| !fs::metadata(path).is_ok_and(|found| found.len() == 0));
        paths.sort();
        let mut all = BTreeMap::<_, Self>::new();
        for path in paths {
            let file =
                text::read_at_most(&path, MOST_BYTES).and_then(|bytes| RankFile::parse(&bytes));
            let file = file.map_err(|why| refusal(&path, why))?;
            let Header {
                job, rank, ranks, ..
            } = file.header.clone();
            let recording = all.entry(job.clone()).or_insert(Self {
                job,
                ranks,
                files: BTreeMap::new(),
            });
            if recording.ranks != ranks || recording.files.insert(rank, file).is_some() {
                return Err(refusal(
                    &path,
                    "another file of its job has the same rank, or another number of ranks",
                ));
            }
        }
        let mut all = Vec::from_iter(all.into_values());
        all.sort_by_key(Self::origin);
        match all.is_empty() {
            true => Err(refusal(
                folder,
                format_args!("it has no .{EXTENSION} file; ROUNDEL_RECORD makes a job write them"),
            )),
            false => Ok(all),
        }
    }

    fn origin(&self) -> Option<u64> {
        self.files.values().map(|file| file.header.origin_ns).min()
    }

    /// What tells its communicator from the others, and starts the names of its files.
    pub fn job(&self) -> &str {
        &self.job
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The collectives, sends and receives of all ranks together.
    pub fn calls(&self) -> usize {
        self.files.values().map(|file| file.entries.len()).sum()
    }

    /// When the first call of any rank started.
    fn start(&self) -> u64 {
        let starts = self
            .files
            .values()
            .filter_map(|file| Some(file.absolute(file.entries.first()?.start_ns)));
        starts.min().unwrap_or(0)
    }

    /// From the start of the first call to the end of the last, less the time that recording took between them.
    pub fn microseconds(&self) -> f64 {
        let length = |file: &RankFile| {
            let last = file.absolute(file.entries.iter().map(|entry| entry.end_ns).max()?);
            Some(
                file.entries
                    .iter()
                    .fold(last - self.start(), |left, entry| {
                        left.saturating_sub(entry.writing_ns)
                    }),
            )
        };
        self.files.values().filter_map(length).max().unwrap_or(0) as f64 / 1e3
    }

    /// By rank. Calls that overlapped count as one group, within which each keeps the time at which it started.
    ///
    /// If some ranks' files stop early, the calls that they lack are left out for all.
    pub(crate) fn groups(&self, registry: &Registry) -> Result<Vec<Vec<RecordedGroup>>> {
        let (lengths, start) = (self.common_lengths()?, self.start());
        let groups = |file: &RankFile| {
            let (mut groups, mut counts) = (
                Vec::<RecordedGroup>::new(),
                FxHashMap::<Lane, usize>::default(),
            );
            let [mut began, mut ended] = [start; 2];
            for entry in &file.entries {
                let (key, posted) = (entry.key_for(registry)?, file.absolute(entry.start_ns));
                let count = counts.entry(key.lane).or_default();
                *count += 1;
                if *count > lengths[&key.lane] {
                    continue;
                }
                match groups.last_mut() {
                    Some((_, keys)) if posted < ended => keys.push(((posted - began) as f64, key)),
                    _ => {
                        groups.push((
                            (posted - ended).saturating_sub(entry.writing_ns) as f64,
                            vec![(0.0, key)],
                        ));
                        began = posted;
                    }
                }
                ended = ended.max(file.absolute(entry.end_ns));
            }
            Ok(groups)
        };
        self.files.values().map(groups).collect()
    }

    /// By lane, how many calls all its ranks have. They must agree on those.
    fn common_lengths(&self) -> Result<FxHashMap<Lane, usize>> {
        if let Some(rank) = (0..self.ranks).find(|rank| !self.files.contains_key(rank)) {
            return Err(Error::invalid(format!(
                "job {} lacks the file of rank {rank}; gather every machine's in one folder",
                self.job
            )));
        }
        let mut lanes = FxHashMap::<Lane, BTreeMap<usize, Vec<Key>>>::default();
        for (&rank, file) in &self.files {
            for key in file.entries.iter().map(Entry::key) {
                lanes
                    .entry(key.lane)
                    .or_default()
                    .entry(rank)
                    .or_default()
                    .push(key);
            }
        }
        let length = |(lane, by_rank): (Lane, BTreeMap<usize, Vec<Key>>)| {
            let members = lane.pair().map_or(self.ranks, |[sender, receiver]| {
                1 + usize::from(sender != receiver)
            });
            let mut length = if by_rank.len() == members {
                usize::MAX
            } else {
                0
            };
            for ((first, own), (other, theirs)) in
                by_rank.first_key_value().into_iter().cycle().zip(&by_rank)
            {
                if let Some(place) = own.iter().zip(theirs).position(|(a, b)| a != b) {
                    let what = if lane == Lane::COLLECTIVES {
                        "collective"
                    } else {
                        "send"
                    };
                    return Err(Error::invalid(format!(
                        "ranks {first} and {other} of job {} disagree on {what} {}",
                        self.job,
                        place + 1
                    )));
                }
                length = length.min(theirs.len());
            }
            Ok((lane, length))
        };
        lanes.into_iter().map(length).collect()
    }

    /// Writes a trace that Perfetto opens, of these communicators together. Machines' clocks are taken as they are.
    pub fn write_trace(all: &[Self], out: impl Write) -> Result<()> {
        let origin = all.iter().filter_map(Self::origin).min().unwrap_or(0);
        let mut trace = Perfetto::new(out);
        for (process, file) in all
            .iter()
            .flat_map(|recording| recording.files.values())
            .enumerate()
        {
            file.trace(&mut trace, process, origin, all.len() > 1);
        }
        trace.finish().map_err(cannot_write)
    }
}

impl RankFile {
    fn trace(
        &self,
        trace: &mut Perfetto<impl Write>,
        process: usize,
        origin: u64,
        names_job: bool,
    ) {
        let Header {
            job,
            rank,
            origin_ns,
            ..
        } = &self.header;
        trace.name_rank(
            process,
            &if names_job {
                format!("rank {rank} of job {job}")
            } else {
                format!("rank {rank}")
            },
        );
        let (owner, shifted) = ([process, *rank], |times: [u64; 2]| {
            times.map(|time| (origin_ns - origin) as f64 + time as f64)
        });
        for entry in &self.entries {
            let plan = entry
                .plan
                .as_ref()
                .map(|ran| (&*ran.algorithm, ran.protocol, ran.channels));
            trace.call(
                owner,
                &entry.key(),
                plan,
                shifted([entry.start_ns, entry.end_ns]),
            );
            for Slice(channel, role, name, start, end) in &entry.slices {
                let track = Track {
                    pair: entry.pair,
                    channel: Some(*channel),
                    role: *role,
                };
                trace.span(owner, track, name, shifted([*start, *end]));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_records() {
        let sample = include_bytes!("../../../samples/run-v1/sample-0.jsonl").to_vec();
        fuzz::bytes(1000, &[sample], |bytes| {
            let Ok(file) = RankFile::parse(bytes) else {
                return;
            };
            let (job, ranks) = (String::new(), file.header.ranks);
            let recording = Recording {
                job,
                ranks,
                files: [(file.header.rank, file)].into(),
            };
            assert!(recording.microseconds() >= 0.0);
            Recording::write_trace(&[recording], io::sink()).unwrap();
        });
    }
}
