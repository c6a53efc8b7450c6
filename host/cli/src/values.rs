//! The values of flags. Names match in any case, and `-` is `_`.

use std::ffi::OsStr;

use clap::builder::{PossibleValue, RangedU64ValueParser, TypedValueParser};
use clap::{Arg, Command};
use roundel::perf::{Benchmark, Operator};
use roundel::{Codec, Collective, DataType, Epilogue, Protocol, Summation, Transport};
use roundel_settings::value::{self, tidy};
pub(crate) use roundel_settings::value::{duration, size, timeout};

type Parsed<T> = Result<T, String>;

/// One value, or `all`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice<T> {
    One(T),
    All,
}

impl<T> Choice<T> {
    pub(crate) fn among(self, all: impl IntoIterator<Item = T>) -> Vec<T> {
        match self {
            Self::One(value) => vec![value],
            Self::All => Vec::from_iter(all),
        }
    }
}

pub(crate) fn normalise(name: &str) -> String {
    tidy(name).to_ascii_lowercase().replace('-', "_")
}

fn find<T: Copy>(text: &str, all: &[T], name: fn(T) -> &'static str) -> Parsed<T> {
    value::choice(
        text,
        &Vec::from_iter(all.iter().map(|&each| (name(each), each))),
    )
}

fn choice<T>(text: &str, one: impl FnOnce() -> Parsed<T>) -> Parsed<Choice<T>> {
    if normalise(text) == "all" {
        return Ok(Choice::All);
    }
    one().map(Choice::One).map_err(|error| error + ", or all")
}

pub(crate) fn benchmark(text: &str) -> Parsed<Benchmark> {
    find(text, Benchmark::ALL, Benchmark::name)
}

pub(crate) fn tunable_collective(text: &str) -> Parsed<Collective> {
    find(text, &Collective::ALL, Collective::name)
}

pub(crate) fn collective(text: &str) -> Parsed<Collective> {
    find(
        text,
        &[&Collective::ALL[..], &[Collective::AllToAll]].concat(),
        Collective::name,
    )
}

pub(crate) fn protocol(text: &str) -> Parsed<Protocol> {
    find(text, Protocol::ALL, Protocol::name)
}

pub(crate) fn summation(text: &str) -> Parsed<Summation> {
    find(text, Summation::ALL, Summation::name)
}

pub(crate) fn epilogue(text: &str) -> Parsed<Epilogue> {
    find(text, roundel::epilogues::ALL, Epilogue::name)
}

pub(crate) fn codec(text: &str) -> Parsed<Codec> {
    find(text, roundel::codecs::ALL, Codec::name)
}

pub(crate) fn transport(text: &str) -> Parsed<Transport> {
    find(text, Transport::ALL, Transport::name)
}

pub(crate) fn operator(text: &str) -> Parsed<Choice<Operator>> {
    choice(text, || find(text, Operator::ALL, Operator::name))
}

pub(crate) fn data_type(text: &str) -> Parsed<Choice<DataType>> {
    choice(text, || match normalise(text).as_str() {
        "i8" => Ok(DataType::I8),
        "u8" => Ok(DataType::U8),
        "i32" => Ok(DataType::I32),
        "u32" => Ok(DataType::U32),
        "i64" => Ok(DataType::I64),
        "u64" => Ok(DataType::U64),
        "f16" | "float16" => Ok(DataType::F16),
        "f32" | "float32" => Ok(DataType::F32),
        "f64" | "float64" => Ok(DataType::F64),
        "bf16" => Ok(DataType::Bf16),
        _ => find(text, DataType::ALL, DataType::name),
    })
}

pub(crate) fn root(text: &str) -> Parsed<Choice<usize>> {
    match tidy(text) {
        // nccl-tests' other way to say `all`.
        "-1" => Ok(Choice::All),
        rank => choice(text, || rank.parse().map_err(|_| "must be a rank".into())),
    }
}

/// In the largest unit of which it is a whole number.
pub(crate) fn pretty_size(bytes: usize) -> String {
    let power = if bytes == 0 {
        0
    } else {
        (bytes.trailing_zeros() as usize / 10).min(4)
    };
    format!(
        "{} {}",
        bytes >> (10 * power),
        ["B", "KiB", "MiB", "GiB", "TiB"][power]
    )
}

pub(crate) fn ranks() -> Tidied<RangedU64ValueParser<usize>> {
    Tidied(RangedU64ValueParser::new().range(1..=4096))
}

/// One of clap's parsers, given its value without the spaces and quotes round it.
#[derive(Clone)]
pub(crate) struct Tidied<P>(pub P);

impl<P: TypedValueParser> TypedValueParser for Tidied<P> {
    type Value = P::Value;

    fn parse_ref(
        &self,
        command: &Command,
        flag: Option<&Arg>,
        value: &OsStr,
    ) -> Result<P::Value, clap::Error> {
        let tidied = value.to_str().map_or(value, |text| tidy(text).as_ref());
        self.0.parse_ref(command, flag, tidied)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_has_its_nccl_name_and_its_rust_name() {
        for &known in DataType::ALL {
            for text in [known.name(), &format!("{known:?}")] {
                assert_eq!(data_type(text), Ok(Choice::One(known)), "{text}");
            }
        }
    }
}
