//! The IR: one pass of the outer loop on one channel, for any rank of any layout.
//!
//! The parser has resolved names, types and default peers, so a [`Program`] is well formed. Whether it is
//! *right* is the checker's question.

pub use roundel_device::schedule::{
    Buffer, Inbound, MAX_FAN, MAX_PAIRWISE, MAX_ROLES, Outbound, Primitive,
};
use serde::{Deserialize, Serialize};

/// The slots of a connection's FIFO.
pub const SLOTS: usize = roundel_device::wire::SLOTS as usize;
/// The slots that one transfer may fill, in a program that cannot deadlock that way.
pub const DEEP_CHUNK_SLOTS: usize = 4;
/// The most chunks that one primitive moves.
pub const MAX_RANGE: usize = 512;

/// A place in the source: an index into the parser's table of spans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site(pub u32);

/// What an algorithm promises to leave in the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// Every rank gets all inputs, in rank order.
    AllGather,
    /// Rank `r` gets the reduction of every input's block `r`.
    ReduceScatter,
    /// Every rank gets the root's input.
    Broadcast,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// The receiver gets the sender's input.
    SendRecv,
    /// Block `b` of rank `r`'s output is block `r` of rank `b`'s input.
    AllToAll,
    /// Blocks move as the program's [`Promise`] says.
    Custom,
    /// Blocks are reduced as the program's [`Promise`] says.
    CustomReduce,
}

/// How ranks are arranged, which decides the facts and default peers that a body may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Shape {
    /// A cycle, in an order that the topology chooses.
    Ring,
    /// One tree of the double binary tree; channels alternate between the two.
    Tree,
    /// All pairs: peers come from rank arithmetic.
    Mesh,
    /// The two ends of a send: the sender is rank 0 and the receiver rank 1.
    Pair,
}

/// One algorithm.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The name by which it is forced.
    pub name: String,
    /// What it promises.
    pub collective: Collective,
    /// How its ranks are arranged.
    pub shape: Shape,
    /// What must hold of a communicator for it to run there.
    pub preconditions: Vec<Precondition>,
    /// Whether it runs only reductions whose order cannot change the bits, so that ranks may fold differently.
    pub exact_only: bool,
    /// Whether it is right only where the input and the output do not overlap.
    pub out_of_place_only: bool,
    /// Whether each primitive folds its operands as a balanced tree, and not from left to right.
    pub pairwise: bool,
    /// The chunks in one pass. It uses only facts that all ranks share, and no variables.
    pub chunks: Expr,
    /// What a custom collective leaves in the output.
    #[serde(default)]
    pub promise: Option<Promise>,
    /// One pass.
    pub body: Vec<Statement>,
    /// The function's name.
    pub site: Site,
}

/// A `require(..)`. It uses only facts that all ranks share, and no variables.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Precondition {
    /// What must be true.
    pub condition: Expr,
    /// Where it was stated.
    pub site: Site,
}

/// A `promise(|block, from, input| ..)`: whether block `input` of rank `from`'s input goes into this rank's output
/// block `block`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Promise {
    /// The names of the three parameters.
    pub names: [String; 3],
    /// It uses no fact of a ring or a tree.
    pub condition: Expr,
    /// Where it was stated.
    pub site: Site,
}

/// A statement. Variables are scoped and shadowed as in Rust.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of the Rust construct")]
pub enum Statement {
    Let {
        name: String,
        value: Expr,
        site: Site,
    },
    /// A loop over `start..end`.
    For {
        name: String,
        start: Expr,
        end: Expr,
        reversed: bool,
        body: Vec<Statement>,
        site: Site,
    },
    /// An `if`, or an arm of a `match` on the position.
    If {
        condition: Expr,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
        site: Site,
    },
    /// Roles that each run their own outer loop. It is in no loop or role, and no other transfer shares its
    /// path through the body. A path without one is role 0.
    Concurrently {
        roles: Vec<Role>,
        site: Site,
    },
    Transfer(Transfer),
}

/// One branch of a `concurrently`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    /// Its weight, from 1 to 100, when a block's warps are split among the roles.
    pub share: u32,
    /// One pass.
    pub body: Vec<Statement>,
}

/// One use of a primitive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    /// What it does.
    pub primitive: Primitive,
    /// The first chunk. Indices wrap.
    pub first: Expr,
    /// One past the last chunk, where a range moves as one transfer. An empty range does nothing.
    pub end: Option<Expr>,
    /// How far apart a range's chunks lie, if they are not consecutive.
    pub stride: Option<Expr>,
    /// Whom it receives from.
    pub from: Peers,
    /// Whom it sends to.
    pub to: Peers,
    /// Where it was written.
    pub site: Site,
}

/// An ordered list of ranks. Ranks wrap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Peers {
    /// These ranks; none where the primitive lacks that side.
    List(Vec<Expr>),
    /// The ranks `start..end`.
    Range(Expr, Expr),
    /// `at.children`.
    Children,
    /// `at.others`: every other rank, ascending.
    Others,
    /// `at.others_in(start..end)`: those ranks but this one, which is among them. They do not wrap.
    OthersIn(Expr, Expr),
    /// `at.local(start..end)`: the ranks of this node with these local ranks, which wrap.
    Local(Expr, Expr),
    /// `at.rail(start..end)`: on each of these nodes, which wrap, the rank with this one's local rank.
    Rail(Expr, Expr),
    /// `second(peers)`: the same ranks, over a second connection to each.
    Second(Box<Peers>),
    /// `at.network`. The ranks of a rail each send to it, and each receives the fold of what they sent.
    Network,
    /// `at.switch`. What is sent there reaches every rank of the node. What comes from there is the fold of what
    /// every rank of the node sent to [`Peers::SwitchOf`] this one.
    Switch,
    /// `at.switch_of(local_rank)`: the other end of that rank's [`Peers::Switch`].
    SwitchOf(Expr),
}

/// Which of the connections between two ranks carries a transfer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Via {
    /// The usual one.
    #[default]
    First,
    /// That of [`Peers::Second`].
    Second,
    /// The switch, which folds what the ranks of a node send.
    Fold,
    /// The switch, which copies what one rank sends.
    Cast,
}

/// An `i32` or a `bool`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants are those of Rust's expressions")]
pub enum Expr {
    Int(i32),
    Bool(bool),
    Variable(String),
    Fact(Fact),
    Unary(UnaryOp, Box<Expr>),
    Binary(BinaryOp, Box<Expr>, Box<Expr>),
    /// The condition, then the two values.
    If(Box<Expr>, Box<Expr>, Box<Expr>),
}

/// What a rank knows of its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Fact {
    /// This rank.
    Rank,
    /// The number of ranks. Shared.
    Len,
    /// The root's rank, in a broadcast or reduce.
    Root,
    /// This rank's node.
    Node,
    /// The number of nodes. Shared.
    Nodes,
    /// This rank's place among the ranks of its node.
    LocalRank,
    /// The number of ranks on this rank's node.
    LocalLen,
    /// Whether all nodes hold equally many ranks. Shared.
    EvenNodes,
    /// Whether ranks are numbered node by node. Shared.
    Packed,
    /// This rank's position in the ring.
    Index,
    /// The rank after this one in the ring.
    Next,
    /// The rank before this one in the ring.
    Prev,
    /// The rank above this one in the tree. The tree's root has none, and must not ask.
    Parent,
    /// Whether this rank is not the tree's root.
    HasParent,
    /// Whether this rank is not a leaf.
    HasChildren,
}

/// An operator or method with one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the others are Rust's")]
pub enum UnaryOp {
    Neg,
    /// On a `bool` only.
    Not,
    Ilog2,
    IsPowerOfTwo,
    NextPowerOfTwo,
    /// `at.rank_at(position)`, in a ring. The position wraps.
    RankAt,
    /// `at.index_of(rank)`, in a ring. The rank wraps.
    IndexOf,
    Abs,
    Isqrt,
    TrailingZeros,
    CountOnes,
}

/// An operator or method with two operands. Overflow and division by zero are errors of the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the others are Rust's")]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Euclidean.
    Div,
    /// Euclidean, so never negative.
    Rem,
    BitAnd,
    BitOr,
    BitXor,
    Shl,
    Shr,
    Min,
    Max,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    And,
    Or,
    /// `at.rank_of(node, local_rank)`. Both wrap, the second within that node.
    RankOf,
    Pow,
    /// By a positive number.
    DivCeil,
    /// So many of the lowest bits, in reverse order.
    ReverseLowBits,
}
