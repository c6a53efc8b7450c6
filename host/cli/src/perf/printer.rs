//! What `roundel perf` prints: a table as the rows come, or JSON at the end.

use anyhow::Result;
use roundel::perf::{Report, Row, Step, Timing};
use roundel::{AbortHandle, Communicator, Transport};
use serde_json::{Value, json};

use super::Arguments;
use crate::output::{self, Reader};

/// Rises when a field goes or changes its meaning.
const FORMAT_VERSION: u32 = 1;

pub struct Printer {
    arguments: Arguments,
    backend: &'static str,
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
    pub fn new(arguments: &Arguments) -> Result<Self> {
        Ok(Self {
            arguments: arguments.clone(),
            backend: arguments.backend()?,
            transport: None,
            abort: None,
            process_ids: Vec::new(),
            report: Report::default(),
            reader: Ok(Reader::Present),
        })
    }

    /// Takes rank 0's communicator, to describe it, and to abort it once nobody reads the rows.
    pub fn attach(&mut self, comm: &Communicator) {
        self.transport = comm.transport(1);
        self.abort = Some(comm.abort_handle());
    }

    /// The header waits for the first row, so that a refused sweep prints nothing but its error.
    pub fn row(&mut self, row: &Row) {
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

    pub fn is_read(&self) -> bool {
        matches!(self.reader, Ok(Reader::Present))
    }

    /// Returns the rows that were measured. After a failed write, `outcome` only tells of this printer's abort.
    pub fn finish(self, outcome: roundel::Result<Report>) -> Result<Report> {
        if !self.is_read() {
            return self.reader.map(|_| self.report);
        }
        let report = outcome?;
        if self.arguments.json {
            output::print(format_args!("{:#}", self.document(&report)))?;
        } else {
            output::print(report.footer())?;
        }
        Ok(report)
    }

    fn preamble(&self) -> String {
        let Arguments {
            minbytes,
            maxbytes,
            warmup_iters,
            iters,
            check,
            ranks,
            ..
        } = self.arguments;
        let step = match self.arguments.step() {
            Step::Add(bytes) => format!("{bytes}(bytes)"),
            Step::Multiply(factor) => format!("{factor}(factor)"),
        };
        let processes: String = (self.process_ids.iter().enumerate())
            .map(|(rank, id)| format!("#  Rank {rank:2} Pid {id}\n"))
            .collect();
        format!(
            "# roundel {} perf {}\n\
             # nRanks {ranks} minBytes {minbytes} maxBytes {maxbytes} step: {step} \
             warmup iters: {warmup_iters} iters: {iters} validation: {check}\n\
             # backend: {} launch: {} transport: {}\n{processes}#",
            env!("CARGO_PKG_VERSION"),
            self.arguments.collective.name(),
            self.backend,
            self.arguments.launch.name(),
            self.transport.map_or("none", Transport::name),
        )
    }

    fn document(&self, report: &Report) -> Value {
        let arguments = &self.arguments;
        json!({
            "format_version": FORMAT_VERSION,
            "roundel_version": env!("CARGO_PKG_VERSION"),
            "collective": arguments.collective.name(),
            "ranks": arguments.ranks,
            "backend": self.backend,
            "launch": arguments.launch.name(),
            "transport": self.transport.map(Transport::name),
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
        "plan": row.plan.map(|plan| json!({
            "algo": plan.algorithm().name(),
            "proto": plan.protocol().name(),
            "channels": plan.channels(),
            "direct": plan.is_direct(),
        })),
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
