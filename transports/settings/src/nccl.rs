//! What NCCL makes of the values of its variables. It refuses no number, and clamps or ignores those that it cannot use.

use crate::value::choice;

pub(crate) const PREFIX: &str = "NCCL_";

/// The integer that a text starts with, as C's `strtoll` reads it in any base, and whether that is all of the text.
/// A text that starts with none gives 0.
pub(crate) fn integer(text: &str) -> (i64, bool) {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    let len = (digits.find(|letter: char| !letter.is_digit(radix))).unwrap_or(digits.len());
    let magnitude =
        i64::from_str_radix(&digits[..len], radix).unwrap_or(if len == 0 { 0 } else { i64::MAX });
    let sign = if text.starts_with('-') { -1 } else { 1 };
    (sign * magnitude, len > 0 && len == digits.len())
}

/// Whether a wrong value is an error. It stops NCCL too if it is a selection or an address, and the log reports its own and goes on.
pub(crate) fn refuses(twin: &str) -> bool {
    matches!(
        twin,
        "NCCL_ALGO" | "NCCL_PROTO" | "NCCL_COMM_ID" | "NCCL_DEBUG" | "NCCL_DEBUG_FILE"
    )
}

/// The value that means to Roundel what this one means to NCCL, or `None` if NCCL ignores it.
pub(crate) fn equivalent(twin: &str, text: &str) -> Option<String> {
    /// NCCL's own mark for a number that is not set.
    const UNSET: i64 = -2;
    let (number, _) = integer(text);
    let number = match twin.strip_prefix(PREFIX)? {
        "ALGO" | "PROTO" | "DEBUG" | "DEBUG_FILE" | "SOCKET_IFNAME" | "SOCKET_FAMILY"
        | "COMM_ID" | "TOPO_FILE" => {
            return Some(text.to_owned());
        }
        "NET" => return None,
        "IB_HCA" => return Some(devices(text)),
        "P2P_LEVEL" | "NET_GDR_LEVEL" if text.starts_with(|first: char| first.is_ascii_digit()) => {
            number
        }
        // No NIC is as near to a GPU as the first three of these paths, and the other two are through a PCIe switch.
        "NET_GDR_LEVEL" => {
            let paths = [
                ("NVL", "LOC"),
                ("NVB", "LOC"),
                ("C2C", "LOC"),
                ("P2C", "PXB"),
                ("PXN", "PXB"),
            ];
            return choice(text, &paths).ok().map(str::to_owned);
        }
        _ if number == UNSET || number.abs() == i64::MAX => return None,
        "MIN_NCHANNELS" => number.clamp(0, 64),
        "MAX_NCHANNELS" => number.clamp(1, 64),
        "NTHREADS" if number > 640 || number > 0 && number % 32 != 0 => 512,
        "NTHREADS" if number > 0 => number.max(64),
        "BUFFSIZE" | "LL_BUFFSIZE" | "LL128_BUFFSIZE" if number > 0 => {
            (number / 1024 * 1024).clamp(1024, 256 << 20)
        }
        "P2P_DISABLE" | "SHM_DISABLE" => (number == 1).into(),
        "IB_DISABLE" | "IB_ADAPTIVE_ROUTING" | "DMABUF_ENABLE" => (number != 0).into(),
        "IB_GID_INDEX" if number <= 255 => number.max(-1),
        // The field of the verbs call is one byte.
        "IB_TIMEOUT" => number & 255,
        "IB_TC" | "IB_FIFO_TC" if number >= 0 => number & 255,
        "IB_SL" if number >= 0 => number & 15,
        "IB_PKEY" if number >= 0 => number & 0xffff,
        "IB_RETRY_CNT" => number.clamp(0, 7),
        "IB_QPS_PER_CONNECTION" => number.clamp(1, 8),
        "SOCKET_NTHREADS" | "NSOCKS_PERTHREAD" if number > 0 => number.min(16),
        "CROSS_NIC" if matches!(number, 0..=2) => number,
        "COMM_BLOCKING" if matches!(number, 0 | 1) => number,
        _ => return None,
    };
    Some(number.to_string())
}

/// A filter of RDMA devices, with only a port after each name.
fn devices(text: &str) -> String {
    /// No device has so many.
    const NO_PORT: i64 = 255;
    let entry = |entry: &str| match Vec::from_iter(entry.split(':'))[..] {
        [name, port, ..] if !matches!(port, "" | "-1") => {
            let port = Some(integer(port).0).filter(|port| (1..NO_PORT).contains(port));
            format!("{name}:{}", port.unwrap_or(NO_PORT))
        }
        _ => entry.split(':').next().unwrap_or_default().to_owned(),
    };
    Vec::from_iter(text.split(',').map(entry)).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_read_as_c_reads_them() {
        assert_eq!(
            [
                "12",
                "-0x10",
                "010",
                "+7up",
                "junk",
                "",
                "0x",
                "99999999999999999999"
            ]
            .map(integer),
            [
                (12, true),
                (-16, true),
                (8, true),
                (7, false),
                (0, false),
                (0, false),
                (0, false),
                (i64::MAX, true)
            ]
        );
    }
}
