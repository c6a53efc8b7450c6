//! The values of flags. Names match in any case, and `-` is `_`.

use roundel::perf::{Benchmark, Operator};
use roundel::{Collective, DataType, Protocol, Transport};

type Parsed<T> = Result<T, String>;

/// One value, or `all`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice<T> {
    One(T),
    All,
}

impl<T> Choice<T> {
    pub fn among(self, all: impl IntoIterator<Item = T>) -> Vec<T> {
        match self {
            Self::One(value) => vec![value],
            Self::All => Vec::from_iter(all),
        }
    }
}

pub fn normalise(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('-', "_")
}

fn find<T: Copy>(text: &str, all: &[T], name: fn(T) -> &'static str) -> Parsed<T> {
    let key = |name: &str| normalise(name).replace('_', "");
    let found = all.iter().find(|&&value| key(name(value)) == key(text));
    found.copied().ok_or_else(|| {
        let names = Vec::from_iter(all.iter().map(|&value| name(value)));
        format!("expected one of {}", names.join(", "))
    })
}

fn choice<T>(text: &str, one: impl FnOnce() -> Parsed<T>) -> Parsed<Choice<T>> {
    if normalise(text) == "all" {
        return Ok(Choice::All);
    }
    one().map(Choice::One).map_err(|error| error + ", or all")
}

pub fn benchmark(text: &str) -> Parsed<Benchmark> {
    find(text, Benchmark::ALL, Benchmark::name)
}

pub fn collective(text: &str) -> Parsed<Collective> {
    find(text, &Collective::ALL, Collective::name)
}

pub fn protocol(text: &str) -> Parsed<Protocol> {
    find(text, Protocol::ALL, Protocol::name)
}

pub fn transport(text: &str) -> Parsed<Transport> {
    find(text, Transport::ALL, Transport::name)
}

pub fn operator(text: &str) -> Parsed<Choice<Operator>> {
    choice(text, || find(text, Operator::ALL, Operator::name))
}

pub fn data_type(text: &str) -> Parsed<Choice<DataType>> {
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

pub fn root(text: &str) -> Parsed<Choice<usize>> {
    match text.trim() {
        // nccl-tests' other way to say `all`.
        "-1" => Ok(Choice::All),
        rank => choice(text, || rank.parse().map_err(|_| "expected a rank".into())),
    }
}

/// Bytes. Every suffix is a power of 1024, as in nccl-tests.
pub fn size(text: &str) -> Parsed<usize> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let malformed = || "expected a size such as 8, 4K, 1.5M, 1G or 4MiB".to_owned();
    let shift = match unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return Err(malformed()),
    };
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = [whole, fraction].concat();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(malformed());
    }
    let bytes = || {
        let scaled = digits.parse::<u128>().ok()?.checked_mul(1 << shift)?;
        let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
        usize::try_from(scaled / divisor).ok()
    };
    bytes().ok_or_else(|| format!("a size has at most {} bytes", usize::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("0", 0),
            ("8", 8),
            ("8B", 8),
            ("4k", 4096),
            ("4 KB", 4096),
            ("4MiB", 4 << 20),
            ("128m", 128 << 20),
            ("1.5M", 3 << 19),
            (".5G", 1 << 29),
            ("18446744073709551615", usize::MAX),
        ] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in [
            "", "K", ".", "-8", "1e6", "1,024", "1.2.3", "4Mi", "4é", "nan",
        ] {
            assert!(size(text).unwrap_err().contains("such as"), "{text}");
        }
        for text in ["18446744073709551616", "16777216T", &"9".repeat(50)] {
            assert!(size(text).unwrap_err().contains("at most"), "{text}");
        }
    }

    #[test]
    fn every_type_has_its_nccl_name_and_its_rust_name() {
        for &known in DataType::ALL {
            for text in [known.name(), &format!("{known:?}")] {
                assert_eq!(data_type(text), Ok(Choice::One(known)), "{text}");
            }
        }
    }
}
