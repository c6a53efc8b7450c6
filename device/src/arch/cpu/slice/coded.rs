//! A piece whose messages are encoded.

use arrayvec::ArrayVec;

use super::Slice;
use crate::arch::cpu::cursor::Stop;
use crate::arch::cpu::links::Links;
use crate::arch::cpu::stage::MoveCoded;
use crate::geometry::Piece;
use crate::schedule::Buffer;
use crate::stage::codec::CodedPiece;

impl<const OPERANDS: usize> Slice<'_, OPERANDS> {
    /// # Safety
    ///
    /// As for [`Self::move_pieces`]. The codec is the work's, whose links are neither direct nor driven as streams.
    #[inline(never)]
    pub(super) unsafe fn move_coded(
        &self,
        codec: MoveCoded,
        links: &Links,
        at: usize,
        piece: &Piece,
    ) -> Result<(), Stop> {
        let (primitive, arithmetic) = (self.step.primitive, &self.work.arithmetic);
        let on_wire = arithmetic.packing.on_wire(piece.len) as usize;
        let address = |start: *mut u8| start.expose_provenance() as u64;
        let own = |buffer: Option<Buffer>| {
            buffer.map_or(Ok(0), |buffer| self.own(buffer, piece).map(address))
        };
        let from = (self.from().iter()).map(|&link| links.receivers[link].end.payload(at, on_wire));
        let to = (self.to().iter()).map(|&link| links.senders[link].end.payload(at, on_wire));
        let from = ArrayVec::<_, OPERANDS>::from_iter(from.map(address));
        let to = ArrayVec::<_, OPERANDS>::from_iter(to.map(address));
        let piece = CodedPiece {
            from: from.as_ptr(),
            from_count: from.len() as u32,
            to: to.as_ptr(),
            to_count: to.len() as u32,
            source: own(primitive.source)?,
            target: own(primitive.target)?,
            len: piece.len,
            place: self.step.local_place.min(from.len()) as u32,
            factor: match arithmetic.scaled && primitive.source == Some(Buffer::Input) {
                true => f32::from_bits(arithmetic.scale as u32),
                false => 1.0,
            },
        };
        // SAFETY: each address was checked to hold its bytes, and the checker has shown that nobody else touches them now.
        unsafe { codec(&piece) };
        Ok(())
    }
}
