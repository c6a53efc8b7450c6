//! The primitives, in both spellings.

use super::Chunk;

macro_rules! primitives {
    ($($(#[$doc:meta])* $name:ident $(, $snake_case:ident)?;)*) => {$(
        primitives!(@spell [$(#[$doc])*] $name $($snake_case)?);
    )*};
    (@spell [$($doc:tt)*]) => {};
    (@spell [$($doc:tt)*] $name:ident $($others:ident)*) => {
        signatures! {
            $($doc)*
            ///
            /// This primitive takes [modifiers](super::Modifiers).
            #[allow(non_snake_case)]
            fn $name(chunk: Chunk);
        }
        primitives!(@spell [$($doc)*] $($others)*);
    };
}

primitives! {
    /// Sends the local operand through a FIFO.
    send;
    /// Receives from a FIFO, and stores the data.
    recv;
    /// Stores the local operand.
    copy;
    /// Folds the buffer that it reads into the one that it writes: by default, the input into the output.
    reduce;
    /// Stores the local operand, and sends it through a FIFO.
    copySend, copy_send;
    /// Receives from a FIFO, and sends the data on without storing it.
    recvSend, recv_send;
    /// Receives from a FIFO, stores the data, and sends it on.
    recvCopySend, recv_copy_send;
    /// Receives from FIFOs, folds with the local operand, and sends the result without storing it.
    recvReduceSend, recv_reduce_send;
    /// Receives from FIFOs, folds with the local operand, and stores the result.
    recvReduceCopy, recv_reduce_copy;
    /// Receives from FIFOs, folds with the local operand, stores the result, and sends it.
    recvReduceCopySend, recv_reduce_copy_send;
    /// Writes the local operand into the peers' outputs.
    directSend, direct_send;
    /// Waits until a peer has written into this rank's output.
    directRecv, direct_recv;
    /// Stores the local operand, and writes it into the peers' outputs.
    directCopySend, direct_copy_send;
    /// Waits until a peer has written into this rank's output, and writes that data into the peers' outputs.
    directRecvCopySend, direct_recv_copy_send;
    /// Receives from FIFOs, folds with the local operand, stores the result, and writes it into the peers' outputs.
    directRecvReduceCopySend, direct_recv_reduce_copy_send;
    /// Lets the peers read the local operand. The call ends only once they have.
    offer;
    /// Reads a peer's offer, and stores the data.
    read;
    /// Reads offers, folds with the local operand, and sends the result through a FIFO without storing it.
    readReduceSend, read_reduce_send;
    /// Reads offers, folds with the local operand, and stores the result.
    readReduceCopy, read_reduce_copy;
    /// Reads offers, folds with the local operand, stores the result, and sends it through a FIFO.
    readReduceCopySend, read_reduce_copy_send;
    /// Reads a peer's offer, stores the data, and writes it into the peers' outputs.
    directReadCopySend, direct_read_copy_send;
    /// Reads offers, folds with the local operand, and writes the result into the peers' outputs without storing it.
    directReadReduceSend, direct_read_reduce_send;
    /// Reads offers, folds with the local operand, stores the result, and writes it into the peers' outputs.
    directReadReduceCopySend, direct_read_reduce_copy_send;
}
