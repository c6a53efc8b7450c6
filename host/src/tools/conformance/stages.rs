//! The cases of a suite that has an epilogue or a codec. One thread drives all the ranks that it has.

use roundel_dsl::script::Script;

use super::buffer::Guarded;
use super::scope::Scope;
use super::{Failure, Suite};
use crate::call::element::Reduction;
use crate::plan::is_fused;
use crate::tools::harness::Harness;
use crate::tools::oracle::{
    Coded, Oracle, Pattern, Random, Values, Workload, to_elements, with_element,
};
use crate::tools::tensors::Tensors;
use crate::{Call, Collective, DataType, Element, Op, Plan, Protocol, Result, Summation};

/// For each set-up, unless the suite takes a sample.
const CASES: usize = 24;
/// Round the lengths of a thread's columns, a tile, a warp's tiles and a round of totals.
const ROW_LENS: [usize; 12] = [1, 7, 8, 100, 255, 256, 264, 513, 768, 1001, 4096, 8200];
const MOST_ELEMENTS: usize = 20_000;

#[derive(Debug)]
struct Case {
    workload: Workload,
    row_len: usize,
    protocol: Protocol,
    channels: usize,
    in_place: bool,
    /// The elements by which every buffer misses a 16-byte boundary.
    skew: usize,
}

/// One rank's buffers.
struct Trial {
    /// In place, the output lies within it.
    input: Guarded,
    output: Guarded,
    tensors: Option<Tensors>,
}

impl Suite {
    /// Runs the cases of a set-up on these ranks of it, and counts them.
    pub(super) fn run_stages(
        &self,
        harnesses: &[Harness<'_>],
        scope: &Scope,
        setup: usize,
    ) -> Result<usize, Failure> {
        let collective = self.algorithm.collective();
        if !matches!(
            collective,
            Collective::AllReduce | Collective::ReduceScatter | Collective::Reduce
        ) {
            return Err(Failure::of_suite(
                self,
                format!("no {collective} can have stages"),
            ));
        }
        let takes = |&data_type: &DataType| {
            self.epilogue
                .is_none_or(|epilogue| epilogue.variant(data_type).is_ok())
                && self
                    .codec
                    .is_none_or(|codec| codec.variant(data_type).is_ok())
        };
        let mut scope = scope.clone();
        scope.data_types.retain(takes);
        (scope.protocols).retain(|&protocol| self.codec.is_none() || protocol == Protocol::Simple);
        if scope.data_types.is_empty() || self.function.is_some() {
            return Err(Failure::of_suite(
                self,
                "its stages take none of its types, or it also has a reduction",
            ));
        } else if self.codec.is_some() && !self.protocols.contains(&Protocol::Simple) {
            return Err(Failure::of_suite(self, "only Simple carries a codec"));
        } else if scope.protocols.is_empty() {
            return Ok(0);
        }
        let ranks = harnesses[0].ranks;
        let mut random = Random::new(self.seed, (setup << 16 | ranks) as u64);
        let count = CASES.div_ceil(self.one_in);
        for index in 0..count {
            let mut case = self.draw(&scope, ranks, &mut random);
            if (self.one_in, setup, index) == (1, 0, 0) && ranks <= 4 {
                // On GPUs so long a result has its epilogue launched apart.
                while is_fused(case.workload.count as u64 * case.workload.data_type.size() as u64) {
                    case.workload.count *= 2;
                }
            }
            with_element!(case.workload.data_type, T => self.run_case::<T>(&case, harnesses))
                .map_err(|cause| Failure::of_suite(self, format!("in {case:?}, {cause}")))?;
        }
        Ok(count)
    }

    fn draw(&self, scope: &Scope, ranks: usize, random: &mut Random) -> Case {
        let (row_len, collective) = (random.pick(&ROW_LENS), self.algorithm.collective());
        let blocks = if collective == Collective::ReduceScatter {
            ranks
        } else {
            1
        };
        // Channels share rows only where those are few.
        let most_rows = random.pick(&[2, (MOST_ELEMENTS / blocks / row_len).clamp(2, 40)]);
        let is_served =
            |&summation: &Summation| self.codec.is_none() && self.algorithm.serves(summation);
        let summations = Summation::ALL.iter().copied().filter(is_served);
        let data_type = random.pick(&scope.data_types);
        let averages = self.codec.is_some() || !data_type.is_float();
        Case {
            workload: Workload {
                pattern: Pattern::Collective(collective),
                data_type,
                reduction: random.pick(
                    &[Reduction::Sum, Reduction::Sum, Reduction::Avg][..2 + usize::from(averages)],
                ),
                summation: random.pick(&Vec::from_iter(summations.chain([Summation::Fastest]))),
                ranks,
                root: random.below(ranks),
                count: row_len * (1 + random.below(most_rows)),
                values: Values::Exact,
                seed: random.bits(),
            },
            row_len,
            protocol: random.pick(&scope.protocols),
            channels: 1 + random.below(scope.most_channels.min(4)),
            in_place: random.below(2) == 0,
            skew: random.below(3) / 2,
        }
    }

    fn call<'a, T: Element>(&'a self, case: &Case, trial: &'a mut Trial) -> Call<'a> {
        let Workload {
            reduction,
            root,
            summation,
            ..
        } = case.workload;
        let op = if reduction == Reduction::Avg {
            Op::Avg
        } else {
            Op::Sum
        };
        let input = bytemuck::cast_slice_mut::<_, T>(trial.input.bytes_mut());
        let output = bytemuck::cast_slice_mut(trial.output.bytes_mut());
        let mut call = match (self.algorithm.collective(), case.in_place) {
            (Collective::ReduceScatter, true) => Call::reduce_scatter_in_place(input, op),
            (Collective::ReduceScatter, false) => Call::reduce_scatter(input, output, op),
            (Collective::Reduce, true) => Call::reduce_in_place(input, op, root),
            (Collective::Reduce, false) => Call::reduce(input, output, op, root),
            (_, true) => Call::all_reduce_in_place(input, op),
            (_, false) => Call::all_reduce(input, output, op),
        };
        if let Some(codec) = self.codec {
            call = call.codec(codec);
        }
        if let Some((epilogue, tensors)) = self.epilogue.zip(trial.tensors.as_mut()) {
            call = tensors.give(call.epilogue(epilogue, case.row_len));
        }
        (call.summation(summation).algorithm(self.algorithm.name()))
            .protocol(case.protocol)
            .channels(case.channels)
    }

    fn run_case<T: Element>(&self, case: &Case, harnesses: &[Harness<'_>]) -> Result<(), String> {
        let (workload, oracle) = (&case.workload, Oracle::new(case.workload));
        let values = self.codec.map(|_| coded_inputs(&oracle));
        let mut trials = Vec::new();
        for harness in harnesses {
            let (rank, skew) = (harness.rank, case.skew * size_of::<T>());
            let mut input = Guarded::new(oracle.input_len(rank), true, skew, 2 * rank as u8);
            match &values {
                Some(values) => {
                    (input.bytes_mut()).copy_from_slice(&to_elements(T::DATA_TYPE, &values[rank]))
                }
                None => oracle.fill(rank, input.bytes_mut()),
            }
            let mut output = Guarded::new(
                oracle.output_len(rank),
                !case.in_place,
                skew,
                2 * rank as u8 + 1,
            );
            if !case.in_place {
                oracle.poison(rank, output.bytes_mut());
            }
            let variant = self
                .epilogue
                .map(|epilogue| epilogue.variant(T::DATA_TYPE))
                .transpose()?;
            let rows = workload.count / case.row_len;
            let allocate = |variant| {
                Tensors::new(variant, case.row_len, rows)
                    .ok_or("there is no memory for the tensors")
            };
            let mut tensors = variant.map(allocate).transpose()?;
            if let Some(tensors) = &mut tensors {
                tensors.lay_out(workload.count, case.skew);
                tensors.draw(&mut Random::new(workload.seed, rank as u64));
            }
            trials.push(Trial {
                input,
                output,
                tensors,
            });
        }
        let saved = Vec::from_iter(
            trials
                .iter_mut()
                .map(|trial| trial.tensors.as_mut().map(Tensors::save)),
        );
        let plan =
            (self.perform::<T>(case, harnesses, &mut trials)).map_err(|error| error.to_string())?;
        let expected = values.map(|values| self.coded_outputs(case, &harnesses[0], plan, values));
        let expected = expected.transpose().map_err(|error| error.to_string())?;

        for ((harness, trial), saved) in harnesses.iter().zip(&mut trials).zip(saved) {
            let (rank, len) = (harness.rank, oracle.output_len(harness.rank));
            let result = match (case.in_place, self.algorithm.collective()) {
                (true, Collective::ReduceScatter) => &trial.input.bytes()[rank * len..][..len],
                (true, _) => &trial.input.bytes()[..len],
                (false, _) => trial.output.bytes(),
            };
            let on_rank = |wrong: String| format!("on rank {rank}, {wrong}");
            match &expected {
                None => (oracle.check(rank, result)).map_err(|wrong| on_rank(wrong.to_string()))?,
                Some(expected) => {
                    let expected = to_elements(T::DATA_TYPE, &expected[rank]);
                    if let Some(at) = result.iter().zip(expected).position(|(a, b)| *a != b) {
                        return Err(on_rank(format!(
                            "element {} is not what the codec's rules give",
                            at / size_of::<T>()
                        )));
                    }
                }
            }
            if let Some((tensors, saved)) = trial.tensors.as_mut().zip(saved) {
                tensors.check(saved, result).map_err(on_rank)?;
            }
            if let Some(at) = trial.input.breach().or(trial.output.breach()) {
                return Err(on_rank(format!(
                    "the guard at byte {at} of a buffer was overwritten"
                )));
            }
        }
        Ok(())
    }

    /// Runs the calls, and gives their plan.
    fn perform<T: Element>(
        &self,
        case: &Case,
        harnesses: &[Harness<'_>],
        trials: &mut [Trial],
    ) -> Result<Option<Plan>> {
        for (harness, trial) in harnesses.iter().zip(&mut *trials) {
            (trial.memories()).try_for_each(|memory| {
                harness.mirror(memory).and_then(|()| harness.upload(memory))
            })?;
        }
        let plan = harnesses[0]
            .comm()
            .plan(&self.call::<T>(case, &mut trials[0]))?;
        let calls = trials.iter_mut().map(|trial| self.call::<T>(case, trial));
        Harness::run_together(harnesses.iter().zip(calls))?;
        harnesses.iter().try_for_each(Harness::finish)?;
        for (harness, trial) in harnesses.iter().zip(trials) {
            trial
                .memories()
                .try_for_each(|memory| harness.download(memory))?;
            harness.forget(0)?;
        }
        Ok(plan)
    }

    /// A lone rank has no plan, and keeps its input.
    fn coded_outputs(
        &self,
        case: &Case,
        harness: &Harness<'_>,
        plan: Option<Plan>,
        inputs: Vec<Vec<f32>>,
    ) -> Result<Vec<Vec<f32>>> {
        let Workload {
            data_type,
            reduction,
            ranks,
            root,
            ..
        } = case.workload;
        let (Some(plan), Some(Ok(codec))) =
            (&plan, self.codec.map(|codec| codec.variant(data_type)))
        else {
            return Ok(inputs);
        };
        let script = |channel| {
            (harness.comm()).with_registry(|registry| {
                registry.script(plan.algorithm, root, channel, Script::of)
            })
        };
        let scripts = (0..plan.channels).map(script).collect::<Result<Vec<_>>>()?;
        let factor = if reduction == Reduction::Avg {
            1.0 / ranks as f32
        } else {
            1.0
        };
        Ok(Coded {
            codec,
            data_type,
            plan,
            inputs: &inputs,
            factor,
        }
        .outputs(&scripts))
    }
}

impl Trial {
    fn memories(&mut self) -> impl Iterator<Item = &mut [u8]> {
        [self.input.whole(), self.output.whole()]
            .into_iter()
            .chain(self.tensors.as_mut().map(Tensors::used))
    }
}

/// Values of many sizes that every float type holds, and now and then one that is not finite.
fn coded_inputs(oracle: &Oracle) -> Vec<Vec<f32>> {
    let workload = oracle.workload();
    let input = |rank| {
        let mut random = Random::new(workload.seed, rank as u64);
        let value = |_| match random.below(4000) {
            0 => random.pick(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]),
            _ => (random.below(511) as f32 - 255.0) / (1 << random.below(10)) as f32,
        };
        (0..oracle.input_len(rank) / workload.data_type.size())
            .map(value)
            .collect()
    };
    (0..workload.ranks).map(input).collect()
}
