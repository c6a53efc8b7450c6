//! The invariant summation of a rank's own pieces, as an epilogue that a GPU runs by itself.

pub(crate) use self::functions::TREE;

/// The pieces that it takes at once.
pub(crate) const MOST_PIECES: usize = 8;

#[roundel::epilogue]
mod functions {
    use roundel::{Float, Row};

    /// The balanced tree over the first `count` pieces.
    #[allow(clippy::too_many_arguments, reason = "each is a tensor")]
    pub(crate) fn tree<T: Float>(
        _: &Row,
        a: T,
        b: &T,
        c: &T,
        d: &T,
        e: &T,
        f: &T,
        g: &T,
        h: &T,
        count: f32,
    ) -> T {
        let join = |left: T, right: T, first: f32| match first < count {
            true => T::narrow(left.widen() + right.widen()),
            false => left,
        };
        let low = join(join(a, *b, 1.0), join(*c, *d, 3.0), 2.0);
        let high = join(join(*e, *f, 5.0), join(*g, *h, 7.0), 6.0);
        join(low, high, 4.0)
    }
}
