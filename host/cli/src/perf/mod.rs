//! `roundel perf`.

mod arguments;
mod printer;
mod processes;
mod values;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use roundel::perf::Report;

pub use self::arguments::Arguments;
use self::arguments::Launch;
use self::printer::Printer;
pub use self::processes::{CHILD_FLAG, run_child};

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (config, sweep) = (arguments.config()?, arguments.sweep());
    let mut printer = Printer::new(arguments)?;
    let (printer, outcome) = match arguments.launch {
        Launch::Threads => {
            let comms = config.init_all(arguments.ranks)?;
            printer.attach(&comms[0]);
            let outcome = sweep.run_threads(comms, |row| printer.row(row));
            (printer, outcome)
        }
        Launch::Processes => processes::run(config, sweep, arguments.ranks, printer)?,
    };
    verdict(&printer.finish(outcome)?)
}

fn verdict(report: &Report) -> Result<ExitCode> {
    let wrong = report.wrong();
    ensure!(wrong == 0, "the check failed; wrong elements: {wrong}");
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use roundel::Communicator;
    use roundel::perf::{Benchmark, Step, Sweep};

    use super::*;

    /// Rank 1 makes the same calls as rank 0, but goes on timing while rank 0 checks, so it sends the wrong data.
    #[test]
    fn a_wrong_element_fails_the_command() {
        let sweep = Sweep::new(Benchmark::AllReduce).sizes(4096..=4096, Step::Add(1));
        let (honest, rogue) = (sweep.clone().iterations(1), sweep.iterations(2).checks(0));
        let [first, second] = Communicator::init_all(2).unwrap().try_into().unwrap();
        let rank_1 = std::thread::spawn(move || rogue.run_rank(&second, |_| ()));
        let report = honest.run_rank(&first, |_| ()).unwrap();
        assert!(rank_1.join().unwrap().is_ok());

        let wrong = report.wrong();
        assert!((1024..=2048).contains(&wrong), "{report}");
        assert!(report.footer().contains(&format!(": {wrong} FAILED")));
        let error = verdict(&report).unwrap_err().to_string();
        assert!(error.ends_with(&format!("wrong elements: {wrong}")));
    }
}
