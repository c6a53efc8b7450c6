//! What `roundel perf` prints: a table as the rows come, or JSON at the end.

use anyhow::Result;
use roundel::perf::{Report, Row, Step, Timing};
use roundel::raw::Rank;
use roundel::{AbortHandle, Plan, Transport};
use serde_json::{Value, json};

use super::Arguments;
use crate::backend::Backend;
use crate::calls::Sizes;
use crate::chart::{self, Point};
use crate::output::{self, Reader};

/// Rises when a field goes or changes its meaning.
const FORMAT_VERSION: u32 = 1;

pub(super) struct Printer {
    arguments: Arguments,
    pub backend: Backend,
    transport: Option<Transport>,
    abort: Option<AbortHandle>,
    /// By rank, if each has a process.
    pub process_ids: Vec<u32>,
    /// The rows so far.
    report: Report,
    /// How the last write went.
    reader: Result<Reader>,
}

impl Printer {
    pub(super) fn new(arguments: &Arguments, backend: Backend) -> Self {
        Self {
            arguments: arguments.clone(),
            backend,
            transport: None,
            abort: None,
            process_ids: Vec::new(),
            report: Report::default(),
            reader: Ok(Reader::Present),
        }
    }

    /// Takes rank 0's communicator, to describe it, and to abort it once nobody reads the rows.
    pub(super) fn attach(&mut self, comm: &Rank) {
        self.transport = comm.transport(1);
        self.abort = Some(comm.abort_handle());
    }

    /// The header waits for the first row, so that a refused sweep prints nothing but its error.
    pub(super) fn row(&mut self, row: &Row) {
        self.report.rows.push(*row);
        if self.arguments.json || !self.is_read() {
            return;
        }
        self.reader = match self.report.rows.len() {
            1 => output::print(format_args!("{}\n{}\n{row}", self.preamble(), Row::HEADER)),
            _ => output::print(row),
        };
        if let Some(abort) = self.abort.as_ref().filter(|_| !self.is_read()) {
            abort.abort();
        }
    }

    pub(super) fn is_read(&self) -> bool {
        matches!(self.reader, Ok(Reader::Present))
    }

    /// Returns the rows that were measured. After a failed write, `outcome` only tells of this printer's abort.
    pub(super) fn finish(self, outcome: roundel::Result<Report>) -> Result<Report> {
        if !self.is_read() {
            return self.reader.map(|_| self.report);
        }
        let report = outcome?;
        if self.arguments.json {
            output::print(format_args!("{:#}", self.document(&report)))?;
        } else {
            output::print(report.footer())?;
        }
        self.draw(&report).map(|()| report)
    }

    /// The calls out of place.
    fn draw(&self, report: &Report) -> Result<()> {
        let Arguments {
            collective,
            ranks,
            pictures,
            ..
        } = &self.arguments;
        let Some(path) = &pictures.chart else {
            return Ok(());
        };
        let machine = self.backend.device(0).map_or("the CPU", |(_, name)| name);
        let source = if self.backend.is_modelled() {
            "modelled"
        } else {
            "measured"
        };
        let title = format!(
            "{}, {source}: {ranks} ranks on {machine}, over {}",
            collective.name(),
            self.transport.map_or("nothing", Transport::name)
        );
        let point = |&Row {
                         size,
                         out_of_place:
                             Timing {
                                 microseconds,
                                 bus_bandwidth,
                                 ..
                             },
                         plan,
                         is_rival,
                         ..
                     }| {
            Point {
                size,
                microseconds,
                bus_bandwidth,
                plan,
                is_rival,
            }
        };
        chart::write(path, &title, &Vec::from_iter(report.rows.iter().map(point)))
    }

    fn preamble(&self) -> String {
        let Arguments {
            sizes: Sizes {
                minbytes, maxbytes, ..
            },
            warmup_iters,
            iters,
            check,
            ranks,
            ..
        } = self.arguments;
        let step = match self.arguments.sizes.step() {
            Step::Add(bytes) => format!("{bytes}(bytes)"),
            Step::Multiply(factor) => format!("{factor}(factor)"),
        };
        let mut remarks = self.backend.remarks();
        remarks.extend(self.known_ranks().filter_map(|rank| self.rank_line(rank)));
        let launches = self.arguments.graph_launches(&self.backend);
        if launches > 0 {
            remarks += &format!("# timed by device events, over graph launches: {launches}\n");
        }
        if self.backend.is_modelled() {
            remarks += "# Times are modelled: they are the emulator's estimate for an H100, and no measurement.\n";
        } else if self.backend.is_emulated() {
            remarks +=
                "# Times are emulated: they measure an interpreter, and say nothing of a GPU.\n";
        }
        format!(
            "# roundel {} perf {}\n\
             # nRanks {ranks} minBytes {minbytes} maxBytes {maxbytes} step: {step} \
             warmup iters: {warmup_iters} iters: {iters} validation: {check}\n\
             # backend: {} launch: {} transport: {}\n{remarks}#",
            env!("CARGO_PKG_VERSION"),
            self.arguments.collective.name(),
            self.backend.name(),
            self.arguments.placement.launch.name(),
            self.transport.map_or("none", Transport::name),
        )
    }

    /// Those whose GPU this process knows. A launcher may show each rank other GPUs.
    fn known_ranks(&self) -> std::ops::Range<usize> {
        match self.arguments.placement.launch.launcher() {
            Some(_) => 0..1,
            None => 0..self.arguments.ranks,
        }
    }

    /// `None` for a thread on the CPU.
    fn rank_line(&self, rank: usize) -> Option<String> {
        let process = self.process_ids.get(rank).map(|id| format!(" Pid {id}"));
        let device = self.backend.device(rank);
        let device = device.map(|(ordinal, name)| format!(" device {ordinal} {name}"));
        let place = String::from_iter(process.into_iter().chain(device));
        (!place.is_empty()).then(|| format!("#  Rank {rank:2}{place}\n"))
    }

    fn document(&self, report: &Report) -> Value {
        let arguments = &self.arguments;
        let devices = self
            .known_ranks()
            .filter_map(|rank| self.backend.device(rank));
        let devices = devices.map(|(ordinal, name)| json!({"ordinal": ordinal, "name": name}));
        json!({
            "format_version": FORMAT_VERSION,
            "roundel_version": env!("CARGO_PKG_VERSION"),
            "collective": arguments.collective.name(),
            "ranks": arguments.ranks,
            "backend": self.backend.name(),
            "no_gpu": self.backend.no_gpu(),
            "devices": Vec::from_iter(devices),
            "emulated": self.backend.is_emulated(),
            "modelled": self.backend.is_modelled(),
            "graph_launches": arguments.graph_launches(&self.backend),
            "launch": arguments.placement.launch.name(),
            "transport": self.transport.map(Transport::name),
            "summation": arguments.choices.summation.unwrap_or_default().name(),
            "epilogue": arguments.choices.epilogue.map(roundel::Epilogue::name),
            "row": arguments.choices.epilogue.map(|_| arguments.choices.row),
            "codec": arguments.choices.codec.map(roundel::Codec::name),
            "iters": arguments.iters,
            "warmup_iters": arguments.warmup_iters,
            "check": arguments.check,
            "rows": Vec::from_iter(report.rows.iter().map(row_value)),
            "wrong": (arguments.check > 0).then(|| report.wrong()),
            "avg_busbw_gbps": report.mean_bus_bandwidth(),
        })
    }
}

fn row_value(row: &Row) -> Value {
    json!({
        "size": row.size,
        "count": row.count,
        "type": row.data_type.name(),
        "redop": row.operator.map(|operator| operator.name()),
        "root": row.root,
        "out_of_place": timing_value(row.out_of_place),
        "in_place": row.in_place.map(timing_value),
        "plan": row.plan.map(plan_value),
        "rival": row.is_rival,
    })
}

pub(crate) fn plan_value(plan: Plan) -> Value {
    json!({
        "algo": plan.algorithm().name(),
        "proto": plan.protocol().name(),
        "channels": plan.channels(),
        "direct": plan.is_direct(),
        "nvls": plan.uses_switch(),
    })
}

fn timing_value(timing: Timing) -> Value {
    json!({
        "time_us": timing.microseconds,
        "algbw_gbps": timing.algorithm_bandwidth,
        "busbw_gbps": timing.bus_bandwidth,
        "wrong": timing.wrong,
    })
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn printer(name: &str) -> Printer {
        let command = Arguments::augment_args(Command::new("perf"));
        let matches = command.get_matches_from(["perf", "all_reduce"]);
        let names = vec![name.to_owned()];
        let mut arguments = Arguments::from_arg_matches(&matches).unwrap();
        arguments.ranks = 2;
        Printer::new(&arguments, Backend::Cuda { names })
    }

    #[test]
    fn devices_are_named_and_only_emulated_times_are_labelled() {
        for (name, is_emulated) in [("Emulated sm_90", true), ("NVIDIA H100", false)] {
            let printer = printer(name);
            let (header, document) = (printer.preamble(), printer.document(&Report::default()));
            assert!(
                header.contains(&format!("#  Rank  1 device 0 {name}\n")),
                "{header}"
            );
            assert_eq!(header.contains("Times are emulated"), is_emulated);
            assert_eq!(document["devices"][1], json!({"ordinal": 0, "name": name}));
            assert_eq!(document["emulated"], is_emulated);
        }
    }
}
