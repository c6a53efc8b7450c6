//! One rank's loop.

use std::time::Duration;

use roundel::{Communicator, ErrorKind, Op, Result};

const STEPS: u64 = 100;
const SAMPLES: usize = 1200;
/// Stands in for a real model's work.
const STEP_TIME: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Model {
    steps: u64,
    /// The slope and the intercept.
    line: [f64; 2],
}

pub fn run(mut comm: Communicator) -> Result<()> {
    let mut model = Model::default();
    while let Err(error) = catch_up(&comm, &mut model).and_then(|()| train(&comm, &mut model)) {
        if !matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout) {
            return Err(error);
        }
        let survivors;
        (comm, survivors) = comm.shrink(&[])?;
        if comm.rank() == 0 {
            println!("{error}; going on with {survivors:?}");
        }
    }
    if comm.rank() == 0 {
        println!(
            "{} ranks found y = {:.3} x + {:.3}",
            comm.ranks(),
            model.line[0],
            model.line[1]
        );
    }
    comm.destroy()
}

/// The call that failed here may have succeeded on another rank, so all take the model that has come furthest.
fn catch_up(comm: &Communicator, model: &mut Model) -> Result<()> {
    let mut steps = vec![0; comm.ranks()];
    comm.all_gather(&[model.steps], &mut steps)?;
    let leader = (0..comm.ranks())
        .max_by_key(|&rank| steps[rank])
        .unwrap_or(0);
    // A failed call leaves its output unspecified, so the model is never the output.
    let mut line = model.line;
    comm.broadcast_in_place(&mut line, leader)?;
    *model = Model {
        steps: steps[leader],
        line,
    };
    Ok(())
}

fn train(comm: &Communicator, model: &mut Model) -> Result<()> {
    while model.steps < STEPS {
        let mut gradient = [0.0; 2];
        for sample in (comm.rank()..SAMPLES).step_by(comm.ranks()) {
            let x = 2.0 * sample as f64 / SAMPLES as f64 - 1.0;
            let error = (model.line[0] * x + model.line[1] - (3.0 * x + 2.0)) / SAMPLES as f64;
            gradient = [gradient[0] + error * x, gradient[1] + error];
        }
        std::thread::sleep(STEP_TIME);
        comm.all_reduce_in_place(&mut gradient, Op::Sum)?;
        model.line = [model.line[0] - gradient[0], model.line[1] - gradient[1]];
        model.steps += 1;
        if comm.rank() == 0 && model.steps.is_multiple_of(20) {
            println!("step {} on {} ranks", model.steps, comm.ranks());
        }
    }
    Ok(())
}
