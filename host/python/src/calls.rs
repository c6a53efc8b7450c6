//! A communicator's calls.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods};
use roundel::Collective;
use roundel::raw::{Buffer, Operation};

use crate::array::Array;
use crate::communicator::Communicator;
use crate::error::invalid;
use crate::group::{self, submit};
use crate::options::natural;
use crate::request::{Draft, How, Kind};

type This<'py> = Bound<'py, Communicator>;
type Object<'py> = Bound<'py, PyAny>;
type Arrays = [Option<Array>; 2];

fn collective(collective: Collective, root: usize) -> Kind {
    Kind::Plain(Operation::Collective { collective, root })
}

fn apart(
    draft: &mut Draft<'_>,
    input: Option<&Object<'_>>,
    output: Option<&Object<'_>>,
) -> PyResult<Arrays> {
    let input = input.map(|input| draft.loans.read("input", input));
    let input = input.transpose()?;
    let output = output.map(|output| draft.loans.write("output", output));
    Ok([input, output.transpose()?])
}

/// With no output, the input is that too.
fn in_place_or_apart(
    draft: &mut Draft<'_>,
    input: &Object<'_>,
    output: Option<&Object<'_>>,
) -> PyResult<Arrays> {
    match output {
        None => Ok([Some(draft.loans.write("array", input)?); 2]),
        Some(_) => apart(draft, Some(input), output),
    }
}

// The steps from here to the runtime are inlined by force, since each would otherwise copy the whole draft or request.
fn run<'py>(
    this: &This<'py>,
    (kind, op): (Kind, Option<&str>),
    how: How<'_, 'py>,
    arrays: impl FnOnce(&mut Draft<'py>) -> PyResult<Arrays>,
) -> PyResult<()> {
    let mut draft = Draft::new(this, how)?;
    let arrays = arrays(&mut draft)?;
    submit(this, draft.finish(this.get(), kind, arrays, op)?)
}

/// An all-gather or a reduce-scatter. With no output, the rank's own block of the array is the shorter side.
fn by_blocks<'py>(
    this: &This<'py>,
    (which, op): (Collective, Option<&str>),
    (input, output): (&Object<'py>, Option<&Object<'py>>),
    counts: Option<Vec<usize>>,
    how: How<'_, 'py>,
) -> PyResult<()> {
    let Communicator { index, ranks, .. } = *this.get();
    if counts.is_some() && output.is_none() {
        return Err(invalid("a call with counts needs an output"));
    }
    let kind = counts.map_or(collective(which, 0), |counts| Kind::Uneven(which, counts));
    run(this, (kind, op), how, |draft| {
        let mut arrays = in_place_or_apart(draft, input, output)?;
        if let (None, Some(own)) = (output, &mut arrays[usize::from(which.reduces())]) {
            let count = own.buffer.len / own.data_type.size();
            if !own.buffer.len.is_multiple_of(ranks * own.data_type.size()) {
                return Err(invalid(format!(
                    "the array has {count} elements, which {ranks} ranks cannot share equally"
                )));
            }
            let len = own.buffer.len / ranks;
            let address = own.buffer.address + index * len;
            own.buffer = Buffer { address, len };
        }
        Ok(arrays)
    })
}

fn range_of(given: &Bound<'_, PyRange>) -> PyResult<Range<usize>> {
    match (
        usize::try_from(given.start()?),
        usize::try_from(given.stop()?),
        given.step()?,
    ) {
        (Ok(start), Ok(end), 1) => Ok(start..end),
        _ => Err(invalid(format!("{given} is negative, or has a step"))),
    }
}

/// Defines methods whose second parameter gathers the keywords that every call takes.
///
/// With `**`, Python would build a tuple and a dict for each call.
macro_rules! calls {
    ($(#[pyo3(signature = $signature:tt)] fn $name:ident<$py:lifetime> $parameters:tt -> PyResult<()> $body:block)*) => {$(
        calls!($name $py $signature $parameters $body [stream factor summation codec epilogue algorithm protocol channels]);
    )*};
    (
        $name:ident $py:lifetime ($($signature:tt)*)
        ($this:ident: $this_type:ty, $how:ident: $how_type:ty $(, $($parameters:tt)*)?)
        $body:block [$($keyword:ident)*]
    ) => {
        #[pymethods]
        impl Communicator {
            #[pyo3(signature = ($($signature)*, $($keyword = None),*))]
            #[allow(clippy::too_many_arguments)]
            fn $name<$py>($this: $this_type, $($($parameters)*)? $($keyword: Option<&Object<$py>>),*) -> PyResult<()> {
                let $how: $how_type = &[$((stringify!($keyword), $keyword)),*];
                $body
            }
        }
    };
}

calls!(
    #[pyo3(signature = (input, output = None, *, op = "sum"))]
    fn all_reduce<'py>(
        this: &This<'py>,
        how: How<'_, 'py>,
        input: &Object<'py>,
        output: Option<&Object<'py>>,
        op: &str,
    ) -> PyResult<()> {
        let kind = collective(Collective::AllReduce, 0);
        run(this, (kind, Some(op)), how, |draft| {
            in_place_or_apart(draft, input, output)
        })
    }

    #[pyo3(signature = (input, output = None, *, counts = None))]
    fn all_gather<'py>(
        this: &This<'py>,
        how: How<'_, 'py>,
        input: &Object<'py>,
        output: Option<&Object<'py>>,
        #[pyo3(from_py_with = natural)] counts: Option<Vec<usize>>,
    ) -> PyResult<()> {
        by_blocks(
            this,
            (Collective::AllGather, None),
            (input, output),
            counts,
            how,
        )
    }

    #[pyo3(signature = (input, output = None, *, op = "sum", counts = None))]
    fn reduce_scatter<'py>(
        this: &This<'py>,
        how: How<'_, 'py>,
        input: &Object<'py>,
        output: Option<&Object<'py>>,
        op: &str,
        #[pyo3(from_py_with = natural)] counts: Option<Vec<usize>>,
    ) -> PyResult<()> {
        by_blocks(
            this,
            (Collective::ReduceScatter, Some(op)),
            (input, output),
            counts,
            how,
        )
    }

    #[pyo3(signature = (input, output = None, *, root))]
    fn broadcast<'py>(
        this: &This<'py>,
        how: How<'_, 'py>,
        input: Option<&Object<'py>>,
        output: Option<&Object<'py>>,
        #[pyo3(from_py_with = natural)] root: usize,
    ) -> PyResult<()> {
        let is_root = root == this.get().index;
        run(
            this,
            (collective(Collective::Broadcast, root), None),
            how,
            |draft| match (input, output) {
                (Some(input), None) => in_place_or_apart(draft, input, None),
                (None, None) => Err(invalid("a broadcast needs an array")),
                _ => apart(draft, input.filter(|_| is_root), output),
            },
        )
    }

    #[pyo3(signature = (input, output = None, *, root, op = "sum"))]
    fn reduce<'py>(
        this: &This<'py>,
        how: How<'_, 'py>,
        input: &Object<'py>,
        output: Option<&Object<'py>>,
        #[pyo3(from_py_with = natural)] root: usize,
        op: &str,
    ) -> PyResult<()> {
        let is_root = root == this.get().index;
        run(
            this,
            (collective(Collective::Reduce, root), Some(op)),
            how,
            |draft| match is_root {
                true => in_place_or_apart(draft, input, output),
                false => apart(draft, Some(input), None),
            },
        )
    }

    #[pyo3(signature = (input, output = None, *, counts = None, ranges = None))]
    fn all_to_all<'py>(
        this: &This<'py>,
        how: How<'_, 'py>,
        input: &Object<'py>,
        output: Option<&Object<'py>>,
        #[pyo3(from_py_with = natural)] counts: Option<[Vec<usize>; 2]>,
        ranges: Option<[Vec<Bound<'py, PyRange>>; 2]>,
    ) -> PyResult<()> {
        let kind = match (counts, ranges) {
            (None, None) => Kind::Plain(Operation::AllToAll { counts: None }),
            (Some(counts), None) => Kind::AllToAll(counts),
            (None, Some(ranges)) => {
                let [sent, received] =
                    ranges.map(|side| side.iter().map(range_of).collect::<PyResult<_>>());
                Kind::AllToAllRanges([sent?, received?])
            }
            _ => return Err(invalid("an all-to-all takes counts or ranges, not both")),
        };
        run(this, (kind, None), how, |draft| {
            in_place_or_apart(draft, input, output)
        })
    }

    #[pyo3(signature = (input, output = None, *, root, counts = None))]
    fn gather<'py>(
        this: &This<'py>,
        how: How<'_, 'py>,
        input: &Object<'py>,
        output: Option<&Object<'py>>,
        #[pyo3(from_py_with = natural)] root: usize,
        #[pyo3(from_py_with = natural)] counts: Option<Vec<usize>>,
    ) -> PyResult<()> {
        let output = output.filter(|_| root == this.get().index);
        run(this, (Kind::Gather(root, counts), None), how, |draft| {
            apart(draft, Some(input), output)
        })
    }

    #[pyo3(signature = (input, output, *, root, counts = None))]
    fn scatter<'py>(
        this: &This<'py>,
        how: How<'_, 'py>,
        input: Option<&Object<'py>>,
        output: &Object<'py>,
        #[pyo3(from_py_with = natural)] root: usize,
        #[pyo3(from_py_with = natural)] counts: Option<Vec<usize>>,
    ) -> PyResult<()> {
        let input = input.filter(|_| root == this.get().index);
        run(this, (Kind::Scatter(root, counts), None), how, |draft| {
            apart(draft, input, Some(output))
        })
    }

    #[pyo3(signature = (input, peer, *))]
    fn send<'py>(
        this: &This<'py>,
        how: How<'_, 'py>,
        input: &Object<'py>,
        #[pyo3(from_py_with = natural)] peer: usize,
    ) -> PyResult<()> {
        let kind = Kind::Plain(Operation::Send { peer });
        run(this, (kind, None), how, |draft| {
            apart(draft, Some(input), None)
        })
    }

    #[pyo3(signature = (output, peer, *))]
    fn recv<'py>(
        this: &This<'py>,
        how: How<'_, 'py>,
        output: &Object<'py>,
        #[pyo3(from_py_with = natural)] peer: usize,
    ) -> PyResult<()> {
        let kind = Kind::Plain(Operation::Recv { peer });
        run(this, (kind, None), how, |draft| {
            apart(draft, None, Some(output))
        })
    }

    #[pyo3(signature = (*))]
    fn barrier<'py>(this: &This<'py>, how: How<'_, 'py>) -> PyResult<()> {
        run(this, (Kind::Plain(Operation::Barrier), None), how, |_| {
            Ok([None; 2])
        })
    }

    #[pyo3(signature = (name, input, output, *, op = None))]
    fn custom<'py>(
        this: &This<'py>,
        how: How<'_, 'py>,
        name: String,
        input: &Object<'py>,
        output: &Object<'py>,
        op: Option<&str>,
    ) -> PyResult<()> {
        let kind = Kind::Plain(Operation::Promised {
            collective: op.map_or(Collective::Custom, |_| Collective::CustomReduce),
            blocks: None,
        });
        run(this, (kind, op), how, |draft| {
            draft.name_algorithm(name);
            apart(draft, Some(input), Some(output))
        })
    }
);

#[pymethods]
impl Communicator {
    #[pyo3(signature = (pieces, output, *, stream = None))]
    fn invariant_sum<'py>(
        this: &This<'py>,
        pieces: Vec<Object<'py>>,
        output: &Object<'py>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<()> {
        if group::is_open() {
            return Err(invalid("`invariant_sum` cannot be in a group"));
        }
        let mut draft = Draft::new(this, &[("stream", stream)])?;
        let output = draft.loans.write("output", output)?;
        let mut buffers = Vec::new();
        for piece in &pieces {
            let piece = draft.loans.read("piece", piece)?;
            if piece.data_type != output.data_type {
                return Err(invalid("the pieces and the output must have one type"));
            }
            buffers.push(piece.buffer);
        }
        let stream = draft.loans.stream.unwrap_or(0);
        // Only its arrays and its stream are used.
        let request = draft.finish(this.get(), Kind::Plain(Operation::Barrier), [None; 2], None)?;
        this.get().around(this.py(), &request, |rank| {
            // SAFETY: the arrays lie in the rank's memory, and are kept until the sum has ended.
            unsafe { rank.invariant_sum(&buffers, output.buffer, output.data_type, stream) }
        })
    }
}
