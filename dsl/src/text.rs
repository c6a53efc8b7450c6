//! The IR as canonical text: every default spelt out, and no sites.

use std::fmt::{self, Display, Formatter};

use crate::ir::{BinaryOp, Expr, Fact, Peers, Program, Statement, Transfer, UnaryOp};

impl Program {
    /// A hash of the program's text, so the same wherever and however it was written.
    pub fn hash(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(self.to_string().as_bytes())
    }
}

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} {}(at: {:?})", self.collective, self.name, self.shape)?;
        for precondition in &self.preconditions {
            writeln!(f, "require({})", precondition.condition)?;
        }
        if self.exact_only {
            writeln!(f, "exact_only")?;
        }
        if self.out_of_place_only {
            writeln!(f, "out_of_place_only")?;
        }
        if self.pairwise {
            writeln!(f, "pairwise")?;
        }
        writeln!(f, "chunks({})", self.chunks)?;
        if let Some(promise) = &self.promise {
            writeln!(
                f,
                "promise(|{}| {})",
                promise.names.join(", "),
                promise.condition
            )?;
        }
        write_block(f, &self.body, 0)
    }
}

fn write_block(f: &mut Formatter<'_>, block: &[Statement], depth: usize) -> fmt::Result {
    let indent = "    ".repeat(depth);
    for statement in block {
        f.write_str(&indent)?;
        match statement {
            Statement::Let { name, value, .. } => write!(f, "let {name} = {value}")?,
            Statement::For {
                name,
                start,
                end,
                reversed,
                body,
                ..
            } => {
                if *reversed {
                    write!(f, "for {name} in ({start}..{end}).rev() ")?;
                } else {
                    write!(f, "for {name} in {start}..{end} ")?;
                }
                write_braced(f, body, depth)?;
            }
            Statement::If {
                condition,
                then,
                otherwise,
                ..
            } => {
                write!(f, "if {condition} ")?;
                write_braced(f, then, depth)?;
                if !otherwise.is_empty() {
                    f.write_str(" else ")?;
                    write_braced(f, otherwise, depth)?;
                }
            }
            Statement::Concurrently { roles, .. } => {
                f.write_str("concurrently")?;
                for role in roles {
                    write!(f, " share({}) ", role.share)?;
                    write_braced(f, &role.body, depth)?;
                }
            }
            Statement::Transfer(transfer) => write_transfer(f, transfer)?,
        }
        writeln!(f)?;
    }
    Ok(())
}

fn write_braced(f: &mut Formatter<'_>, block: &[Statement], depth: usize) -> fmt::Result {
    writeln!(f, "{{")?;
    write_block(f, block, depth + 1)?;
    write!(f, "{}}}", "    ".repeat(depth))
}

fn write_transfer(f: &mut Formatter<'_>, transfer: &Transfer) -> fmt::Result {
    let primitive = transfer.primitive;
    match primitive.name() {
        Some(name) => f.write_str(name)?,
        None => write!(f, "{primitive:?}")?,
    }
    let first = &transfer.first;
    match (&transfer.end, &transfer.stride) {
        (Some(end), Some(stride)) => write!(f, "(chunk(({first}..{end}).step_by({stride})))")?,
        (Some(end), None) => write!(f, "(chunk({first}..{end}))")?,
        (None, _) => write!(f, "(chunk({first}))")?,
    }
    if primitive.receives() {
        write!(f, ".from({})", transfer.from)?;
    }
    if let Some(source) = primitive.source {
        write!(f, ".reading({source})")?;
    }
    if primitive.wide {
        f.write_str(".accumulate(f32)")?;
    }
    if let Some(target) = primitive.target {
        write!(f, ".writing({target})")?;
    }
    if primitive.outbound.is_some() {
        write!(f, ".to({})", transfer.to)?;
    }
    Ok(())
}

impl Display for Peers {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::List(peers) if peers.len() == 1 => peers[0].fmt(f),
            Self::List(peers) => {
                let peers: Vec<String> = peers.iter().map(Expr::to_string).collect();
                write!(f, "[{}]", peers.join(", "))
            }
            Self::Range(start, end) => write!(f, "{start}..{end}"),
            Self::Children => f.write_str("at.children"),
            Self::Others => f.write_str("at.others"),
            Self::OthersIn(start, end) => write!(f, "at.others_in({start}..{end})"),
            Self::Local(start, end) => write!(f, "at.local({start}..{end})"),
            Self::Rail(start, end) => write!(f, "at.rail({start}..{end})"),
            Self::Second(peers) => write!(f, "second({peers})"),
            Self::Network => f.write_str("at.network"),
            Self::Switch => f.write_str("at.switch"),
            Self::SwitchOf(local) => write!(f, "at.switch_of({local})"),
        }
    }
}

impl Fact {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Rank => "rank",
            Self::Len => "len",
            Self::Root => "root",
            Self::Node => "node",
            Self::Nodes => "nodes",
            Self::LocalRank => "local_rank",
            Self::LocalLen => "local_len",
            Self::EvenNodes => "even_nodes",
            Self::Packed => "packed",
            Self::Index => "index",
            Self::Next => "next",
            Self::Prev => "prev",
            Self::Parent => "parent",
            Self::HasParent => "has_parent",
            Self::HasChildren => "has_children",
        }
    }
}

/// Rust's precedences, from the loosest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Precedence {
    If,
    Or,
    And,
    Comparison,
    BitOr,
    BitXor,
    BitAnd,
    Shift,
    Sum,
    Product,
    Prefix,
    Atom,
}

fn spelling(op: BinaryOp) -> (&'static str, Precedence) {
    match op {
        BinaryOp::Add => ("+", Precedence::Sum),
        BinaryOp::Sub => ("-", Precedence::Sum),
        BinaryOp::Mul => ("*", Precedence::Product),
        BinaryOp::Div => ("/", Precedence::Product),
        BinaryOp::Rem => ("%", Precedence::Product),
        BinaryOp::BitAnd => ("&", Precedence::BitAnd),
        BinaryOp::BitOr => ("|", Precedence::BitOr),
        BinaryOp::BitXor => ("^", Precedence::BitXor),
        BinaryOp::Shl => ("<<", Precedence::Shift),
        BinaryOp::Shr => (">>", Precedence::Shift),
        BinaryOp::Eq => ("==", Precedence::Comparison),
        BinaryOp::Ne => ("!=", Precedence::Comparison),
        BinaryOp::Lt => ("<", Precedence::Comparison),
        BinaryOp::Le => ("<=", Precedence::Comparison),
        BinaryOp::Gt => (">", Precedence::Comparison),
        BinaryOp::Ge => (">=", Precedence::Comparison),
        BinaryOp::And => ("&&", Precedence::And),
        BinaryOp::Or => ("||", Precedence::Or),
        BinaryOp::Pow => ("pow", Precedence::Atom),
        BinaryOp::DivCeil => ("div_ceil", Precedence::Atom),
        BinaryOp::ReverseLowBits => ("reverse_low_bits", Precedence::Atom),
        BinaryOp::Min => ("min", Precedence::Atom),
        BinaryOp::Max => ("max", Precedence::Atom),
        BinaryOp::RankOf => ("rank_of", Precedence::Atom),
    }
}

fn precedence(expr: &Expr) -> Precedence {
    match expr {
        Expr::If(..) => Precedence::If,
        Expr::Binary(op, ..) => spelling(*op).1,
        Expr::Int(..0) | Expr::Unary(UnaryOp::Neg | UnaryOp::Not, _) => Precedence::Prefix,
        _ => Precedence::Atom,
    }
}

/// An operand, in parentheses unless `bare`.
fn operand(expr: &Expr, bare: bool) -> String {
    if bare {
        expr.to_string()
    } else {
        format!("({expr})")
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let atom = |expr: &Expr| operand(expr, precedence(expr) == Precedence::Atom);
        match self {
            Self::Int(value) => write!(f, "{value}"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Variable(name) => f.write_str(name),
            Self::Fact(fact) => write!(f, "at.{}", fact.name()),
            Self::Unary(op, value) => match op {
                UnaryOp::Neg => write!(f, "-{}", atom(value)),
                UnaryOp::Not => write!(f, "!{}", atom(value)),
                UnaryOp::Ilog2 => write!(f, "{}.ilog2()", atom(value)),
                UnaryOp::IsPowerOfTwo => write!(f, "{}.is_power_of_two()", atom(value)),
                UnaryOp::NextPowerOfTwo => write!(f, "{}.next_power_of_two()", atom(value)),
                UnaryOp::Abs => write!(f, "{}.abs()", atom(value)),
                UnaryOp::Isqrt => write!(f, "{}.isqrt()", atom(value)),
                UnaryOp::TrailingZeros => write!(f, "{}.trailing_zeros()", atom(value)),
                UnaryOp::CountOnes => write!(f, "{}.count_ones()", atom(value)),
                UnaryOp::RankAt => write!(f, "at.rank_at({value})"),
                UnaryOp::IndexOf => write!(f, "at.index_of({value})"),
            },
            Self::Binary(BinaryOp::RankOf, node, local) => write!(f, "at.rank_of({node}, {local})"),
            Self::Binary(op, left, right) => match spelling(*op) {
                (method, Precedence::Atom) => write!(f, "{}.{method}({right})", atom(left)),
                (symbol, own) => {
                    let chains = own != Precedence::Comparison && precedence(left) == own;
                    let left = operand(left, chains || precedence(left) > own);
                    let right = operand(right, precedence(right) > own);
                    write!(f, "{left} {symbol} {right}")
                }
            },
            Self::If(condition, then, otherwise) => {
                write!(f, "if {condition} {{ {then} }} else {{ {otherwise} }}")
            }
        }
    }
}
