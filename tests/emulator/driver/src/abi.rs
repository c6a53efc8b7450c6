//! The pointers that callers pass. Only a call from C makes one, and that caller vouches for it.

use std::ffi::{CStr, c_char};

use crate::error::{Result, ensure};

/// A context, stream, event, module, function, pool or graph. It is a number, so a stale one is safe to look up.
pub(crate) type Handle = usize;

/// Where a result goes.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub(crate) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// For a result whose type depends on another argument.
    pub(crate) fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }

    pub(crate) fn set(&self, value: T) -> Result {
        ensure!(
            !self.0.is_null(),
            INVALID_VALUE,
            "a result's pointer is null"
        );
        self.set_if_wanted(value);
        Ok(())
    }

    pub(crate) fn set_if_wanted(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the caller passed it to be written.
            unsafe { self.0.write_unaligned(value) }
        }
    }

    /// Reads an argument that is passed both ways.
    pub(crate) fn get(&self) -> Result<T> {
        In(self.0).at(0)
    }

    /// The place of an element, in an array that the call says is long enough.
    pub(crate) fn element(&self, index: usize) -> Self {
        Self(if self.0.is_null() {
            self.0
        } else {
            self.0.wrapping_add(index)
        })
    }
}

impl Out<u8> {
    /// Writes as much as fits in `capacity` bytes with a final zero, and returns the bytes written.
    pub(crate) fn set_text(&self, text: &str, capacity: usize) -> Result<usize> {
        let fitting = text.bytes().take(capacity.saturating_sub(1));
        let mut written = 0;
        for byte in fitting.chain([0]).take(capacity) {
            self.element(written).set(byte)?;
            written += 1;
        }
        Ok(written)
    }
}

/// An argument in the caller's memory.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub(crate) fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// An element of an array that the call says is long enough.
    pub(crate) fn at(self, index: usize) -> Result<T> {
        ensure!(
            !self.is_null(),
            INVALID_VALUE,
            "an argument's pointer is null"
        );
        // SAFETY: the caller passed it to be read.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }
}

impl In<u8> {
    /// Reads a pointer to something else, where the call says that it is one.
    pub(crate) fn cast<T>(self) -> In<T> {
        In(self.0.cast())
    }

    /// A number that travels in a pointer's place.
    pub(crate) fn number(number: usize) -> Self {
        Self(std::ptr::without_provenance(number))
    }

    pub(crate) fn address(self) -> usize {
        self.0.addr()
    }

    pub(crate) fn as_buffer(self) -> Out<u8> {
        Out(self.0.cast_mut())
    }

    pub(crate) fn read(self, into: &mut [u8]) -> Result {
        ensure!(
            !self.is_null(),
            INVALID_VALUE,
            "an argument's pointer is null"
        );
        // SAFETY: the caller passed that many bytes to be read.
        unsafe { self.0.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// The bytes before the first zero.
    pub(crate) fn text(&self) -> Result<&[u8]> {
        ensure!(!self.is_null(), INVALID_VALUE, "a string's pointer is null");
        // SAFETY: the caller passed a C string, which lasts as long as the call.
        Ok(unsafe { CStr::from_ptr(self.0.cast::<c_char>()) }.to_bytes())
    }
}
