//! What a summation asks of a reduction and of an algorithm, and the invariant one within a rank.

use roundel_device::arch::cpu::reduce::{Folds, Mode};
use roundel_device::element::Fold;
use roundel_dsl::Report;
use roundel_transports::DefaultFloatMode;

use super::element::Reduction;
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
    let refuse = |why: &str| Err(Error::invalid(format!("invariant_sum: {why}")));
    if T::IS_RECORD {
        return refuse("structs have no sum");
    }
    if pieces.is_empty() || pieces.len() > u32::MAX as usize {
        return refuse(&format!(
            "there must be 1 to {} pieces, not {}",
            u32::MAX,
            pieces.len()
        ));
    }
    let mut sources = Vec::with_capacity(pieces.len());
    for (index, piece) in pieces.iter().map(AsRef::as_ref).enumerate() {
        if piece.len() != output.len() {
            return refuse(&format!(
                "piece {index} has {} elements, but the output has {}",
                piece.len(),
                output.len()
            ));
        }
        sources.push(piece.as_ptr().cast());
    }
    let (_mode, len) = (DefaultFloatMode::enter(), size_of_val(output));
    let folds = Folds::new(T::DATA_TYPE, Fold::Sum);
    // SAFETY: each piece is borrowed, as long as the output, and apart from it.
    unsafe {
        folds.fold_pairwise(
            &sources,
            &[output.as_mut_ptr().cast()],
            len,
            Mode::default(),
        )
    };
    Ok(())
}
