//! What a summation asks of a reduction and of an algorithm, and the invariant one within a rank.

use roundel_device::arch::cpu::reduce::{Folds, Mode};
use roundel_device::element::Fold;
use roundel_dsl::Report;
use roundel_transports::DefaultFloatMode;

use super::element::Reduction;
use super::untyped::Buffer;
use crate::{DataType, Element, Error, Result, Summation};

/// What a summation comes to for one reduction: [`Summation::Fastest`] wherever it would change no bit.
pub(crate) fn in_effect(
    summation: Summation,
    reduction: Reduction,
    data_type: DataType,
) -> Summation {
    use Reduction::{Avg, PreMulSum, Prod, Sum};
    if summation == Summation::Invariant && reduction == Avg && data_type.is_narrow_float() {
        // A running mean weighs its operands, which a pairwise fold cannot.
        return Summation::Reproducible;
    }
    let concerns_type = match summation {
        Summation::Wide => data_type.is_narrow_float(),
        _ => data_type.is_float(),
    };
    // Nobody knows whether a user's function is associative.
    let orders_custom = summation != Summation::Wide && reduction == Reduction::Custom;
    if orders_custom || concerns_type && matches!(reduction, Sum | Prod | Avg | PreMulSum) {
        summation
    } else {
        Summation::Fastest
    }
}

/// What a summation needs an algorithm to do, if the checker did not find that it does with so many ranks, or with any number.
pub(crate) fn unmet_by(
    summation: Summation,
    report: Report,
    ranks: Option<usize>,
) -> Option<&'static str> {
    match summation {
        Summation::Reproducible if !report.in_rank_order => {
            Some("combine the ranks in rank order, rounding at each step")
        }
        Summation::Wide if !report.rounds_once => Some("accumulate in f32 and round once"),
        Summation::Invariant
            if !ranks.map_or(report.unbalanced == 0, |ranks| report.is_balanced(ranks)) =>
        {
            Some("combine so many ranks as a balanced tree")
        }
        _ => None,
    }
}

/// Sums a rank's own pieces in host memory, by the tree and the arithmetic of [`Summation::Invariant`].
///
/// ```
/// let mut sum = [0.0];
/// roundel::invariant_sum(&[[1e8_f32], [1.0], [-1e8], [1.0]], &mut sum)?;
/// assert_eq!(sum, [(1e8 + 1.0) + (-1e8 + 1.0)]);
/// # Ok::<(), roundel::Error>(())
/// ```
pub fn invariant_sum<T: Element>(pieces: &[impl AsRef<[T]>], output: &mut [T]) -> Result<()> {
    let buffer = |elements: &[T]| Buffer {
        address: elements.as_ptr().expose_provenance(),
        len: size_of_val(elements),
    };
    let pieces = Vec::from_iter(pieces.iter().map(|piece| buffer(piece.as_ref())));
    let output = Buffer::of(bytemuck::cast_slice_mut(output));
    check_pieces(&pieces, output, (!T::IS_RECORD).then_some(T::DATA_TYPE))?;
    // SAFETY: all are borrowed, and have been checked.
    unsafe { sum_on_host(&pieces, output, T::DATA_TYPE) };
    Ok(())
}

/// Refuses what [`invariant_sum`] cannot take. A user's struct has no type here.
pub(crate) fn check_pieces(
    pieces: &[Buffer],
    output: Buffer,
    data_type: Option<DataType>,
) -> Result<()> {
    let refuse = |why: &str| Err(Error::invalid(format!("invariant_sum: {why}")));
    let Some(size) = data_type.map(DataType::size) else {
        return refuse("structs have no sum");
    };
    if pieces.is_empty() || pieces.len() > u32::MAX as usize {
        return refuse(&format!(
            "there must be 1 to {} pieces, not {}",
            u32::MAX,
            pieces.len()
        ));
    } else if let Some(flaw) = output.flaw(size, true) {
        return refuse(&format!("the output {flaw}"));
    }
    for (index, piece) in pieces.iter().enumerate() {
        if piece.len != output.len {
            let [found, wanted] = [piece.len, output.len].map(|len| len / size);
            return refuse(&format!(
                "piece {index} has {found} elements, but the output has {wanted}"
            ));
        } else if let Some(flaw) = piece
            .flaw(size, true)
            .or_else(|| piece.overlaps(output).then_some("overlaps the output"))
        {
            return refuse(&format!("piece {index} {flaw}"));
        }
    }
    Ok(())
}

/// # Safety
///
/// The buffers have passed [`check_pieces`], and lie in host memory that is this call's to use.
pub(crate) unsafe fn sum_on_host(pieces: &[Buffer], output: Buffer, data_type: DataType) {
    let sources = Vec::from_iter(pieces.iter().map(|piece| piece.bytes().cast_const().cast()));
    let (_mode, folds) = (DefaultFloatMode::enter(), Folds::new(data_type, Fold::Sum));
    // SAFETY: the caller's promise.
    unsafe {
        folds.fold_pairwise(
            &sources,
            &[output.bytes().cast()],
            output.len,
            Mode::default(),
        )
    };
}
