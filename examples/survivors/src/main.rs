//! Four processes fit a line by gradient descent. Rank 0 is killed on the way, and the others finish.

mod train;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use roundel::{Communicator, UniqueId};

const RANKS: usize = 4;
// The id holds the job's secret, and other users can read a command line.
const ID: &str = "SURVIVORS_ID";
const RANK: &str = "SURVIVORS_RANK";

fn main() -> Result<()> {
    if let (Ok(id), Ok(rank)) = (env::var(ID), env::var(RANK)) {
        return Ok(train::run(Communicator::init_rank(
            &id.parse()?,
            rank.parse()?,
            RANKS,
        )?)?);
    }
    let mut command = Command::new(env::current_exe()?);
    command.env(ID, UniqueId::local()?.to_string());
    let others = (1..RANKS).map(|rank| command.env(RANK, rank.to_string()).spawn());
    let others = others.collect::<io::Result<Vec<_>>>()?;
    let mut victim = command.env(RANK, "0").stdout(Stdio::piped()).spawn()?;

    let mut lines = BufReader::new(victim.stdout.take().context("rank 0 has no output")?).lines();
    for line in lines.by_ref().take(2) {
        println!("{}", line?);
    }
    println!("killing rank 0");
    victim.kill()?;
    victim.wait()?;
    for mut other in others {
        ensure!(other.wait()?.success(), "a survivor failed");
    }
    Ok(())
}
