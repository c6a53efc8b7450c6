//! What a primitive does to one block of values that travel encoded. `roundel_dsl`'s checker follows the same rules.
//!
//! In a slot, the first 16 bytes of all a piece's blocks come first, then the second 16, and last what is left of each.
//! So neighbouring threads of a GPU move neighbouring packs, whatever a block's size.

use core::mem::zeroed;

use super::float::Float;
use super::memory::{self, each, pointer};

const PACK: usize = 16;

/// A user's codec of `N` values, as the attribute writes it.
///
/// # Safety
///
/// A block has no padding and 1 to 255 bytes, and any bits are a value of it. `N` is 8, 16, 32 or 64.
pub unsafe trait Code<const N: usize> {
    /// What travels.
    type Block: Copy;

    /// The user's function.
    fn encode(values: &[f32; N]) -> Self::Block;

    /// The user's function.
    fn decode(block: &Self::Block) -> [f32; N];
}

/// One piece of one primitive.
#[derive(Clone, Copy, Debug)]
pub struct CodedPiece {
    /// The addresses of the messages, which start on packs.
    pub from: *const u64,
    /// How many those are.
    pub from_count: u32,
    /// The same for the slots that get the result.
    pub to: *const u64,
    /// How many those are.
    pub to_count: u32,
    /// The address of the local operand, or zero.
    pub source: u64,
    /// The address of the result, or zero.
    pub target: u64,
    /// The bytes at each of those two.
    pub len: u32,
    /// How many messages come before the local operand.
    pub place: u32,
    /// What multiplies the local operand.
    pub factor: f32,
}

impl CodedPiece {
    /// How many blocks its elements fill. The last is padded with zeros.
    #[inline(always)]
    pub fn blocks<T, const N: usize>(&self) -> u32 {
        self.len.div_ceil(size_of::<[T; N]>() as u32)
    }

    /// Sums a block's operands in `f32`, sends the sum and stores it.
    ///
    /// A message that is only passed on keeps its bytes. A rank that stores what it both received and sends stores what
    /// its peers will decode.
    ///
    /// # Safety
    ///
    /// The piece has this block and an operand, and all its addresses are valid. The target is the source or overlaps nothing.
    #[inline(always)]
    pub unsafe fn move_block<C: Code<N>, T: Float, const N: usize>(&self, index: u32) {
        let (has_source, sends) = (self.source != 0, self.to_count > 0);
        let forwards = self.from_count == 1 && !has_source;
        let place = if has_source { self.place } else { u32::MAX };
        let wire = (index, self.blocks::<T, N>());
        // SAFETY: the caller's promise, and zeros are a block.
        unsafe {
            let (mut sum, mut block) = ([-0.0_f32; N], zeroed::<C::Block>());
            if forwards {
                block = receive(self.from.read(), wire);
            } else {
                for operand in 0..self.from_count + u32::from(has_source) {
                    let values = if operand == place {
                        self.load::<T, N>(index)
                    } else {
                        let peer = operand - u32::from(operand > place);
                        C::decode(&receive(self.from.add(peer as usize).read(), wire))
                    };
                    each::<N>(
                        #[inline(always)]
                        |at| sum[at] += values[at],
                    );
                }
                if sends {
                    block = C::encode(&sum);
                }
            }
            for peer in 0..self.to_count {
                send(self.to.add(peer as usize).read(), wire, &block);
            }
            if self.target != 0 {
                if forwards || sends && self.from_count > 0 {
                    sum = C::decode(&block);
                }
                self.store::<T, N>(index, &sum);
            }
        }
    }

    /// Where a block lies in a buffer, and how many of its elements exist if it cannot move in whole packs.
    #[inline(always)]
    fn locate<T, const N: usize>(&self, start: u64, index: u32) -> (u64, Option<usize>) {
        let before = index as usize * size_of::<[T; N]>();
        let count = (self.len as usize - before) / size_of::<T>();
        let is_aligned = !cfg!(target_arch = "nvptx64") || start.is_multiple_of(PACK as u64);
        let is_packed = count >= N && is_aligned;
        (start + before as u64, (!is_packed).then_some(count))
    }

    #[inline(always)]
    unsafe fn load<T: Float, const N: usize>(&self, index: u32) -> [f32; N] {
        let (address, part) = self.locate::<T, N>(self.source, index);
        let mut values = [0.0; N];
        // SAFETY: these elements lie in the source, and zeros are a float.
        unsafe {
            let mut elements = zeroed::<[T; N]>();
            match part {
                None => memory::read(address, elements.as_mut_ptr().cast(), size_of::<[T; N]>()),
                Some(count) => each::<N>(
                    #[inline(always)]
                    |at| {
                        if at < count {
                            elements[at] = pointer::<T>(address).add(at).read();
                        }
                    },
                ),
            }
            each::<N>(
                #[inline(always)]
                |at| values[at] = elements[at].widen() * self.factor,
            );
        }
        values
    }

    #[inline(always)]
    unsafe fn store<T: Float, const N: usize>(&self, index: u32, values: &[f32; N]) {
        let (address, part) = self.locate::<T, N>(self.target, index);
        // SAFETY: these elements lie in the target, and zeros are a float.
        unsafe {
            let mut elements = zeroed::<[T; N]>();
            each::<N>(
                #[inline(always)]
                |at| elements[at] = T::narrow(values[at]),
            );
            match part {
                None => memory::write(address, elements.as_ptr().cast(), size_of::<[T; N]>()),
                Some(count) => each::<N>(
                    #[inline(always)]
                    |at| {
                        if at < count {
                            pointer::<T>(address).add(at).write(elements[at]);
                        }
                    },
                ),
            }
        }
    }
}

/// Gives each part of one of so many blocks: its offset in the block, its offset in the slot, and its length.
#[inline(always)]
fn parts<B>((index, blocks): (u32, u32), mut visit: impl FnMut(usize, u64, usize)) {
    each::<PACK>(
        #[inline(always)]
        |part| {
            let start = part * PACK;
            if start < size_of::<B>() {
                let len = (size_of::<B>() - start).min(PACK);
                visit(
                    start,
                    (start as u32 * blocks + len as u32 * index).into(),
                    len,
                );
            }
        },
    );
}

#[inline(always)]
unsafe fn receive<B: Copy>(slot: u64, wire: (u32, u32)) -> B {
    // SAFETY: the slot holds all the blocks, and any bits are one.
    unsafe {
        let mut block = zeroed::<B>();
        let bytes = (&raw mut block).cast::<u8>();
        parts::<B>(
            wire,
            #[inline(always)]
            |start, offset, len| memory::read(slot + offset, bytes.add(start), len),
        );
        block
    }
}

#[inline(always)]
unsafe fn send<B>(slot: u64, wire: (u32, u32), block: &B) {
    let bytes = core::ptr::from_ref(block).cast::<u8>();
    parts::<B>(
        wire,
        #[inline(always)]
        // SAFETY: the slot has room for all the blocks, which have no padding.
        |start, offset, len| unsafe { memory::write(slot + offset, bytes.add(start), len) },
    );
}
