//! What the `reduction` attribute makes of a function.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use roundel_device::arch::cpu::reduce::{Combine, Folds, LoadedFold, Loops};

use crate::{DataType, Element, Op, Ptx};

/// A user's reduction of `T`s, from [`#[reduction]`](crate::reduction).
#[derive(Clone, Copy, PartialEq)]
pub struct CustomOp<T>(pub(crate) Custom, PhantomData<T>);

impl<T> CustomOp<T> {
    /// The function's name.
    pub const fn name(&self) -> &'static str {
        self.0.0.name
    }

    /// The function's code for GPUs.
    pub const fn ptx(&self) -> Ptx {
        self.0.0.ptx
    }
}

impl<T> fmt::Debug for CustomOp<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Filled in by the macro.
pub struct Combiner {
    pub(crate) name: &'static str,
    pub(crate) hash: u64,
    pub(crate) ptx: Ptx,
    loops: Loops,
    /// The bare function, on the low bytes of two words.
    pub(crate) combine: &'static (dyn Fn(u64, u64) -> u64 + Sync),
}

impl Combiner {
    /// That of a function with this hash.
    pub const fn new<C: Combine<Element: Element>>(
        name: &'static str,
        hash: u64,
        ptx: Ptx,
    ) -> Self {
        Self {
            name,
            hash,
            ptx,
            loops: Loops::of::<C>(),
            combine: &|left, right| to_bits(C::combine(from_bits(left), from_bits(right))),
        }
    }

    /// That of a plugin's function.
    ///
    /// # Safety
    ///
    /// As for [`Loops::loaded`].
    pub(crate) unsafe fn loaded(
        name: &'static str,
        hash: u64,
        ptx: Ptx,
        fold: LoadedFold,
        element_size: usize,
    ) -> Self {
        let combine = move |left: u64, right: u64| {
            let (operands, mut result) = ([left, right].map(u64::to_le_bytes), [0; 8]);
            // SAFETY: each has room for an element.
            let is_done = unsafe {
                fold(
                    operands[0].as_ptr(),
                    operands[1].as_ptr(),
                    result.as_mut_ptr(),
                    1,
                )
            };
            assert!(is_done, "reduction `{name}` panicked");
            u64::from_le_bytes(result)
        };
        // SAFETY: the caller's promise.
        let loops = unsafe { Loops::loaded(fold, element_size) };
        Self {
            name,
            hash,
            ptx,
            loops,
            combine: Box::leak(Box::new(combine)),
        }
    }

    /// Its public face.
    ///
    /// # Safety
    ///
    /// It combines elements of `T`'s size, and its PTX was made from the same function.
    pub const unsafe fn op<T: Element>(&'static self) -> Op<T> {
        Op::Custom(CustomOp(Custom(self), PhantomData))
    }
}

/// A [`CustomOp`] without its type.
#[derive(Clone, Copy)]
pub struct Custom(pub(crate) &'static Combiner);

impl Custom {
    pub(crate) fn folds(self) -> Folds {
        self.0.loops.folds()
    }
}

impl PartialEq for Custom {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Custom {}

impl Hash for Custom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash.hash(state);
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "reduction `{}`", self.0.name)
    }
}

/// An element in the low bytes of a word.
#[inline]
pub(crate) fn to_bits<T: Element>(element: T) -> u64 {
    let mut bits = [0; 8];
    bits[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&element));
    u64::from_le_bytes(bits)
}

pub(crate) fn from_bits<T: Element>(bits: u64) -> T {
    bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()])
}

/// The size of a field, which must be plain data.
pub const fn size_of_plain<T: bytemuck::Pod>() -> usize {
    size_of::<T>()
}

/// The type as which a user's struct travels.
pub const fn carrier_of<T>() -> DataType {
    match size_of::<T>() {
        1 => DataType::U8,
        // No integer type has two bytes.
        2 => DataType::F16,
        4 => DataType::U32,
        _ => DataType::U64,
    }
}
