//! Evaluates expressions for one rank.

use roundel_device::schedule::Chunks;

use crate::error::{Fault, counted, fault};
use crate::ir::{BinaryOp, Expr, Fact, Program, Shape, Site, Transfer, UnaryOp};
use crate::layout::Layout;

impl Program {
    /// Whether the program may run on a layout; if not, a sentence naming the precondition that fails.
    pub fn admits(&self, layout: &Layout) -> Result<(), String> {
        let pair = self.pair_within(layout);
        match self.refusal(pair.as_ref().unwrap_or(layout)) {
            Ok(None) => Ok(()),
            Ok(Some(fault)) | Err(fault) => Err(fault.message),
        }
    }

    /// The layout that a send sees in place of a larger one.
    pub(crate) fn pair_within(&self, layout: &Layout) -> Option<Layout> {
        (self.shape == Shape::Pair && layout.ranks() != 2)
            .then(|| Layout::single_node(2, layout.side()))
    }

    /// The first precondition that is false. One that cannot be evaluated is an error.
    pub(crate) fn refusal(&self, layout: &Layout) -> Result<Option<Fault>, Fault> {
        for precondition in &self.preconditions {
            let (condition, site) = (&precondition.condition, precondition.site);
            match Scope::new(layout, 0, 0).eval(condition) {
                Ok(0) => {
                    let mut message = format!(
                        "it requires `{condition}`, and there {} {}",
                        if layout.ranks() == 1 { "is" } else { "are" },
                        counted(layout.ranks(), "rank"),
                    );
                    if condition.sees_nodes() {
                        let uneven = if layout.even_nodes() { "" } else { "uneven " };
                        let nodes = counted(layout.nodes(), &format!("{uneven}node"));
                        message += &format!(" on {nodes}");
                    }
                    return Ok(Some(Fault { site, message }));
                }
                Ok(_) => {}
                Err(problem) => fault!(site, "{problem}"),
            }
        }
        Ok(None)
    }
}

impl Expr {
    /// Whether its value can depend on how ranks are spread over nodes, the tree aside.
    pub(crate) fn sees_nodes(&self) -> bool {
        match self {
            Self::Int(_) | Self::Bool(_) | Self::Variable(_) => false,
            Self::Fact(fact) => matches!(
                fact,
                Fact::Node
                    | Fact::Nodes
                    | Fact::LocalRank
                    | Fact::LocalLen
                    | Fact::EvenNodes
                    | Fact::Packed
            ),
            Self::Unary(_, value) => value.sees_nodes(),
            Self::Binary(op, a, b) => *op == BinaryOp::RankOf || a.sees_nodes() || b.sees_nodes(),
            Self::If(a, b, c) => a.sees_nodes() || b.sees_nodes() || c.sees_nodes(),
        }
    }
}

/// An index brought into `0..len`.
pub(crate) fn wrap(index: i32, len: usize) -> usize {
    index.rem_euclid(len as i32) as usize
}

/// A rank's facts and variables. A `bool` is 0 or 1.
pub(crate) struct Scope<'a> {
    pub layout: &'a Layout,
    pub rank: usize,
    root: usize,
    pub variables: Vec<(&'a str, i32)>,
    /// Facts that stand in for the layout's.
    pub supposed: Vec<(Fact, i32)>,
}

impl<'a> Scope<'a> {
    pub(crate) fn new(layout: &'a Layout, rank: usize, root: usize) -> Self {
        Self {
            layout,
            rank,
            root,
            variables: Vec::new(),
            supposed: Vec::new(),
        }
    }

    /// As [`Self::eval`], for a statement at a site.
    pub(crate) fn value(&self, expr: &Expr, site: Site) -> Result<i32, Fault> {
        match self.eval(expr) {
            Ok(value) => Ok(value),
            Err(problem) => fault!(site, "on rank {}, {problem}", self.rank),
        }
    }

    /// The start and length of a range; the length is 0 if it is empty.
    pub(crate) fn range(
        &self,
        start: &Expr,
        end: &Expr,
        site: Site,
    ) -> Result<(i32, usize), Fault> {
        let (first, past) = (self.value(start, site)?, self.value(end, site)?);
        match past.checked_sub(first) {
            Some(count) => Ok((first, count.max(0) as usize)),
            None => fault!(
                site,
                "on rank {}, the length of `{start}..{end}` overflows",
                self.rank
            ),
        }
    }

    /// A transfer's chunks, of which there may be none.
    pub(crate) fn chunks(&self, transfer: &Transfer) -> Result<Chunks, Fault> {
        let site = transfer.site;
        let Some(end) = &transfer.end else {
            return Ok(Chunks::one(self.value(&transfer.first, site)?));
        };
        let (first, span) = self.range(&transfer.first, end, site)?;
        let stride = match &transfer.stride {
            Some(stride) if span > 0 => self.value(stride, site)?,
            _ => 1,
        };
        if stride < 1 {
            fault!(
                site,
                "on rank {}, the step is {stride}, but must be at least 1",
                self.rank
            );
        }
        let count = span.div_ceil(stride as usize) as i32;
        Ok(Chunks {
            first,
            count,
            stride,
        })
    }

    pub(crate) fn eval(&self, expr: &Expr) -> Result<i32, String> {
        let value = match expr {
            Expr::Int(value) => return Ok(*value),
            Expr::Bool(value) => return Ok(i32::from(*value)),
            Expr::Variable(name) => {
                let found = self.variables.iter().rfind(|(known, _)| known == name);
                found.map(|(_, value)| *value).ok_or("is not defined")
            }
            Expr::Fact(fact) => self.fact(*fact),
            Expr::Unary(op, value) => self.unary(*op, self.eval(value)?),
            Expr::Binary(op, left, right) => match (op, self.eval(left)?) {
                (BinaryOp::And, 0) => Ok(0),
                (BinaryOp::Or, 1) => Ok(1),
                (_, left) => self.binary(*op, left, self.eval(right)?),
            },
            Expr::If(condition, then, otherwise) => {
                let holds = self.eval(condition)? != 0;
                return self.eval(if holds { then } else { otherwise });
            }
        };
        value.map_err(|problem| format!("`{expr}` {problem}"))
    }

    fn fact(&self, fact: Fact) -> Result<i32, &'static str> {
        if let Some(&(_, value)) = self.supposed.iter().find(|(supposed, _)| *supposed == fact) {
            return Ok(value);
        }
        let (layout, rank) = (self.layout, self.rank);
        let ahead = |hops| layout.ring()[(layout.ring_position(rank) + hops) % layout.ranks()];
        let value = match fact {
            Fact::Rank => rank,
            Fact::Len => layout.ranks(),
            Fact::Root => self.root,
            Fact::Node => layout.node(rank),
            Fact::Nodes => layout.nodes(),
            Fact::LocalRank => layout.local_rank(rank),
            Fact::LocalLen => layout.node_ranks(layout.node(rank)).len(),
            Fact::EvenNodes => layout.even_nodes().into(),
            Fact::Packed => layout.is_packed().into(),
            Fact::Index => layout.ring_position(rank),
            Fact::Next => ahead(1),
            Fact::Prev => ahead(layout.ranks() - 1),
            Fact::Parent => (layout.parent(rank)).ok_or("does not exist at the tree's root")?,
            Fact::HasParent => layout.parent(rank).is_some().into(),
            Fact::HasChildren => (!layout.children(rank).is_empty()).into(),
        };
        Ok(value as i32)
    }

    fn unary(&self, op: UnaryOp, value: i32) -> Result<i32, &'static str> {
        let layout = self.layout;
        let result = match op {
            UnaryOp::Neg => value.checked_neg(),
            UnaryOp::Not => Some((value == 0).into()),
            UnaryOp::Ilog2 if value < 1 => return Err("takes the logarithm of a number below 1"),
            UnaryOp::Ilog2 => Some(value.ilog2() as i32),
            UnaryOp::IsPowerOfTwo => Some((value > 0 && value.count_ones() == 1).into()),
            UnaryOp::NextPowerOfTwo => (value.max(1) as u32).next_power_of_two().try_into().ok(),
            UnaryOp::Abs => value.checked_abs(),
            UnaryOp::Isqrt if value < 0 => return Err("takes the root of a negative number"),
            UnaryOp::Isqrt => Some(value.isqrt()),
            UnaryOp::TrailingZeros => Some(value.trailing_zeros() as i32),
            UnaryOp::CountOnes => Some(value.count_ones() as i32),
            UnaryOp::RankAt => Some(layout.ring()[wrap(value, layout.ranks())] as i32),
            UnaryOp::IndexOf => Some(layout.ring_position(wrap(value, layout.ranks())) as i32),
        };
        result.ok_or("overflows")
    }

    fn binary(&self, op: BinaryOp, left: i32, right: i32) -> Result<i32, &'static str> {
        let result = match op {
            BinaryOp::Add => left.checked_add(right),
            BinaryOp::Sub => left.checked_sub(right),
            BinaryOp::Mul => left.checked_mul(right),
            BinaryOp::Div | BinaryOp::Rem if right == 0 => return Err("divides by zero"),
            BinaryOp::Div => left.checked_div_euclid(right),
            BinaryOp::Rem => left.checked_rem_euclid(right),
            BinaryOp::BitAnd | BinaryOp::And => Some(left & right),
            BinaryOp::BitOr | BinaryOp::Or => Some(left | right),
            BinaryOp::BitXor => Some(left ^ right),
            BinaryOp::Shl | BinaryOp::Shr if !(0..32).contains(&right) => {
                return Err("shifts by an amount outside 0 to 31");
            }
            BinaryOp::Shl => (i64::from(left) << right).try_into().ok(),
            BinaryOp::Shr => Some(left >> right),
            BinaryOp::Pow if right < 0 => return Err("has a negative exponent"),
            BinaryOp::Pow => left.checked_pow(right as u32),
            BinaryOp::DivCeil if right < 1 => return Err("divides by a number below 1"),
            BinaryOp::DivCeil => left.checked_neg().map(|negated| -negated.div_euclid(right)),
            BinaryOp::ReverseLowBits if !(0..32).contains(&right) => {
                return Err("reverses a number of bits outside 0 to 31");
            }
            BinaryOp::ReverseLowBits => {
                Some(((left as u32).reverse_bits() >> 1 >> (31 - right)) as i32)
            }
            BinaryOp::Min => Some(left.min(right)),
            BinaryOp::Max => Some(left.max(right)),
            BinaryOp::Eq => Some((left == right).into()),
            BinaryOp::Ne => Some((left != right).into()),
            BinaryOp::Lt => Some((left < right).into()),
            BinaryOp::Le => Some((left <= right).into()),
            BinaryOp::Gt => Some((left > right).into()),
            BinaryOp::Ge => Some((left >= right).into()),
            BinaryOp::RankOf => {
                let locals = self.layout.node_ranks(wrap(left, self.layout.nodes()));
                Some(locals[wrap(right, locals.len())] as i32)
            }
        };
        result.ok_or("overflows")
    }
}
