//! What a stage that is compiled alone would otherwise take from `std` and the `float8` crate.

macro_rules! fp8 {
    ($($name:ident)*) => {$(
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            pub const ZERO: Self = Self(0);

            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            pub const fn to_bits(&self) -> u8 {
                self.0
            }
        }
    )*};
}

fp8!(F8E4M3 F8E5M2);

macro_rules! exact {
    ($($method:ident($($argument:ident),*))*) => {
        /// Those of `std`'s methods whose every bit IEEE 754 defines.
        pub trait ExactMethods {
            $(fn $method(self, $($argument: f32),*) -> f32;)*
        }

        impl ExactMethods for f32 {$(
            #[inline(always)]
            fn $method(self, $($argument: f32),*) -> f32 {
                core::f32::math::$method(self, $($argument),*)
            }
        )*}
    };
}

exact!(sqrt() floor() ceil() trunc() round_ties_even() mul_add(factor, addend));
