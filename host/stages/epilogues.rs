//! The built-in epilogues. They are written as yours are, and run by the same code.

pub use self::functions::{
    ADD_LAYER_NORM, ADD_LAYER_NORM_FP8, ADD_RMS_NORM, ADD_RMS_NORM_FP8, TO_F32, add_layer_norm,
    add_layer_norm_fp8, add_rms_norm, add_rms_norm_fp8, to_f32,
};

/// All of them.
pub const ALL: &[crate::Epilogue] = &[
    ADD_RMS_NORM,
    ADD_RMS_NORM_FP8,
    ADD_LAYER_NORM,
    ADD_LAYER_NORM_FP8,
    TO_F32,
];

#[roundel::epilogue]
mod functions {
    use roundel::{F8E4M3, Float, Row};

    /// The norms take the residual as it is stored, so they give the same bits as if they ran later.
    #[inline(always)]
    fn add<T: Float>(sum: T, residual: &mut T) -> f32 {
        *residual = T::narrow(sum.widen() + residual.widen());
        residual.widen()
    }

    #[inline(always)]
    fn inverse_root(squares: f32, len: usize, epsilon: f32) -> f32 {
        1.0 / (squares / len as f32 + epsilon).sqrt()
    }

    /// The largest magnitude of the row becomes fp8's. One that is not finite leaves the scale so too.
    #[inline(always)]
    fn quantise(value: f32, largest: f32, scale: &mut f32) -> F8E4M3 {
        let exact = largest / 448.0;
        let bounded = if exact < f32::MIN_POSITIVE {
            f32::MIN_POSITIVE
        } else {
            exact
        };
        *scale = f32::narrow(bounded);
        F8E4M3::narrow(value * (1.0 / bounded))
    }

    /// Adds the sum to the residual, and gives that divided by its row's root mean square, times the weight.
    pub fn add_rms_norm<T: Float>(
        row: &Row,
        sum: T,
        residual: &mut T,
        #[per_column] weight: &T,
        epsilon: f32,
    ) -> T {
        let value = add(sum, residual);
        let factor = inverse_root(row.sum(value * value), row.len(), epsilon);
        T::narrow(value * factor * weight.widen())
    }

    /// [`add_rms_norm`] in fp8. An output times its row's scale is the normalised value.
    pub fn add_rms_norm_fp8<T: Float>(
        row: &Row,
        sum: T,
        residual: &mut T,
        #[per_column] weight: &T,
        epsilon: f32,
        #[per_row] scale: &mut f32,
    ) -> F8E4M3 {
        let value = add(sum, residual);
        let factor = inverse_root(row.sum(value * value), row.len(), epsilon);
        let normalised = value * factor * weight.widen();
        quantise(normalised, row.max(normalised.abs()), scale)
    }

    /// Adds the sum to the residual, and gives that with its row's mean and deviation removed, times the weight, plus the bias.
    pub fn add_layer_norm<T: Float>(
        row: &Row,
        sum: T,
        residual: &mut T,
        #[per_column] weight: &T,
        #[per_column] bias: &T,
        epsilon: f32,
    ) -> T {
        let value = add(sum, residual);
        let centred = value - row.sum(value) / row.len() as f32;
        let factor = inverse_root(row.sum(centred * centred), row.len(), epsilon);
        T::narrow(centred * factor * weight.widen() + bias.widen())
    }

    /// [`add_layer_norm`] in fp8. An output times its row's scale is the normalised value.
    pub fn add_layer_norm_fp8<T: Float>(
        row: &Row,
        sum: T,
        residual: &mut T,
        #[per_column] weight: &T,
        #[per_column] bias: &T,
        epsilon: f32,
        #[per_row] scale: &mut f32,
    ) -> F8E4M3 {
        let value = add(sum, residual);
        let centred = value - row.sum(value) / row.len() as f32;
        let factor = inverse_root(row.sum(centred * centred), row.len(), epsilon);
        let normalised = centred * factor * weight.widen() + bias.widen();
        quantise(normalised, row.max(normalised.abs()), scale)
    }

    /// Gives the sum as `f32`. It has already been rounded to its own type.
    pub fn to_f32<T: Float>(_: &Row, sum: T) -> f32 {
        f32::narrow(sum.widen())
    }
}
