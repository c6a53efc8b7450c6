//! `run(..)`: one collective as a part of another, over some of its ranks and chunks.

use std::rc::Rc;

use syn::{ExprMethodCall, Ident};

use super::expression::{Type, binary};
use super::items::{self, Items, Kind};
use super::value::{Value, size};
use super::{Parser, as_ident, bare, signature, unknown};
use crate::ir::BinaryOp::{Add, Div, DivCeil, Eq, Mul, RankOf, Rem, Sub};
use crate::ir::{Buffer, Expr, Fact, Inbound, Outbound, Peers, Shape, Site, Statement, Transfer};
use roundel_device::schedule::COPY;

const MODIFIERS: [&str; 5] = ["over", "on", "root", "reading", "writing"];
const GROUPS: &str = "expected `over(node)`, `over(rail)` or `over(len, index, |member| rank)`";

/// The ranks that a collective runs over. They are its ranks 0 to `len`, and form its ring in that order.
#[derive(Clone)]
pub(super) struct Group {
    len: Expr,
    index: Expr,
}

impl Group {
    /// A fact as the group's collective sees it, if it does.
    pub(super) fn fact(&self, fact: Fact) -> Option<Expr> {
        let ahead = |hops| self.member(binary(Add, self.index.clone(), Expr::Int(hops)));
        match fact {
            Fact::Len => Some(self.len.clone()),
            Fact::Rank | Fact::Index => Some(self.index.clone()),
            Fact::Next => Some(ahead(1)),
            Fact::Prev => Some(ahead(-1)),
            _ => None,
        }
    }

    fn member(&self, unwrapped: Expr) -> Expr {
        binary(Rem, unwrapped, self.len.clone())
    }
}

/// Which of the caller's ranks a group's members are.
#[derive(Clone, Copy)]
enum Members<'a> {
    Node,
    Rail,
    Given(&'a syn::ExprClosure),
}

/// What the modifiers of a `run` say.
struct Mapping<'a> {
    name: &'a Ident,
    site: Site,
    group: Option<(Group, Members<'a>)>,
    root: Option<Expr>,
    /// The first of the caller's chunks, and how many there are.
    chunks: (Expr, Expr),
    /// That count as it was written, to compare with the collective's own.
    written_count: Expr,
    /// How far apart those lie, if they are not consecutive.
    stride: Option<Expr>,
    reading: Buffer,
    writing: Buffer,
    /// The variables that these use.
    lets: Vec<Statement>,
}

impl Parser {
    pub(super) fn run(
        &mut self,
        keyword: &Ident,
        arguments: &[&syn::Expr],
        modifiers: &[&ExprMethodCall],
    ) -> Vec<Statement> {
        let Some(name) = arguments
            .first()
            .and_then(|name| as_ident(name))
            .filter(|_| arguments.len() == 1)
        else {
            self.error(keyword, "`run` takes the name of a collective");
            return Vec::new();
        };
        let outer = self.live.len();
        let mapping = self.mapping(name, modifiers);
        let block = self.inline(mapping).unwrap_or_default();
        self.live.truncate(outer);
        block
    }

    fn mapping<'a>(&mut self, name: &'a Ident, modifiers: &[&'a ExprMethodCall]) -> Mapping<'a> {
        let mut mapping = Mapping {
            name,
            site: self.site(name.span()),
            group: None,
            root: None,
            chunks: (Expr::Int(0), self.chunks.clone()),
            written_count: self.chunks.clone(),
            stride: None,
            reading: Buffer::Input,
            writing: Buffer::Output,
            lets: Vec::new(),
        };
        for (place, modifier) in modifiers.iter().enumerate() {
            let (method, arguments) = (&modifier.method, Vec::from_iter(&modifier.args));
            if modifiers[..place]
                .iter()
                .any(|earlier| earlier.method == *method)
            {
                self.error(method, format!("`{method}` is given twice"));
            }
            match (method.to_string().as_str(), &arguments[..]) {
                ("over", _) => mapping.group = self.over(method, &arguments, &mut mapping),
                ("on", _) => {
                    let (first, end, stride) = self.chunk_range(method, &arguments);
                    mapping.stride = stride.map(|stride| self.keep("stride", stride, &mut mapping));
                    let count = end.map_or(Expr::Int(1), |end| {
                        length(&first, end, mapping.stride.as_ref())
                    });
                    mapping.written_count = count.clone();
                    mapping.chunks = (
                        self.keep("first", first, &mut mapping),
                        self.keep("count", count, &mut mapping),
                    );
                }
                ("root", [root]) => {
                    let root = self.int(root);
                    mapping.root = Some(self.keep("root", root, &mut mapping));
                }
                ("reading", [buffer]) => {
                    let allowed = [Buffer::Input, Buffer::Output, Buffer::Scratch];
                    mapping.reading = self
                        .buffer(buffer, "`run` reads", &allowed)
                        .unwrap_or(Buffer::Input);
                }
                ("writing", [buffer]) => {
                    let allowed = [Buffer::Output, Buffer::Scratch];
                    mapping.writing = self
                        .buffer(buffer, "`run` writes", &allowed)
                        .unwrap_or(Buffer::Output);
                }
                (known, _) if MODIFIERS.contains(&known) => {
                    self.error(method, format!("`{method}` takes one argument"))
                }
                (other, _) => self.error(method, unknown("modifier", other, &MODIFIERS)),
            }
        }
        mapping
    }

    /// A value that costs nothing to repeat.
    fn keep(&mut self, name: &str, value: Expr, mapping: &mut Mapping<'_>) -> Expr {
        if matches!(value, Expr::Int(_) | Expr::Variable(_) | Expr::Fact(_)) {
            return value;
        }
        let (name, site) = (self.fresh(name), mapping.site);
        mapping.lets.push(Statement::Let {
            name: name.clone(),
            value,
            site,
        });
        Expr::Variable(name)
    }

    fn over<'a>(
        &mut self,
        method: &Ident,
        arguments: &[&'a syn::Expr],
        mapping: &mut Mapping<'_>,
    ) -> Option<(Group, Members<'a>)> {
        let named = |wanted| matches!(arguments, [only] if as_ident(only).is_some_and(|name| name == wanted));
        let mut facts = |len, index| [len, index].map(|fact| self.seen(method, fact));
        let ([len, index], members) = match arguments {
            _ if named("node") => (facts(Fact::LocalLen, Fact::LocalRank), Members::Node),
            _ if named("rail") => (facts(Fact::Nodes, Fact::Node), Members::Rail),
            [len, index, rank_of] => {
                let closure = match bare(rank_of) {
                    syn::Expr::Closure(closure) if closure.inputs.len() == 1 => closure,
                    other => {
                        self.error(other, GROUPS);
                        return None;
                    }
                };
                let len = self.int(len);
                let len = self.keep("len", len, mapping);
                let index = binary(Rem, self.int(index), len.clone());
                (
                    [len, self.keep("index", index, mapping)],
                    Members::Given(closure),
                )
            }
            _ => {
                self.error(method, GROUPS);
                return None;
            }
        };
        Some((Group { len, index }, members))
    }

    fn inline(&mut self, mut mapping: Mapping<'_>) -> Option<Vec<Statement>> {
        let (name, site) = (mapping.name, mapping.site);
        let (function, callee, scopes) = self.callee(name)?;
        let group = mapping.group.as_ref().map(|(group, _)| group.clone());
        let fits = match callee.shape {
            Shape::Mesh => true,
            Shape::Ring if group.is_some() => true,
            shape => group.is_none() && shape == self.shape,
        };
        if !fits {
            let shape = callee.shape;
            let cure = if shape == Shape::Ring {
                ", or with `.over(..)`"
            } else {
                ", over all its ranks"
            };
            self.error(
                name,
                format!("`{name}` runs only in another `{shape:?}`{cure}"),
            );
            return None;
        }
        if callee.pairwise && callee.collective.reduces() && !self.pairwise {
            self.error(
                name,
                format!("`{name}` is `pairwise`, so mark this collective so too"),
            );
        }
        let len = match &group {
            Some(group) => group.len.clone(),
            None => self.seen(name, Fact::Len),
        };
        let root = match mapping.root.clone() {
            Some(root) => Some(binary(Rem, root, len.clone())),
            None => self.root.clone().filter(|_| group.is_none()),
        };
        let is_rooted = callee.collective.is_rooted();
        if is_rooted && root.is_none() {
            self.error(name, format!("`{name}` needs `.root(..)`"));
            return None;
        } else if !is_rooted && mapping.root.is_some() {
            self.error(name, "only `Broadcast` and `Reduce` have a root");
        }

        // These are bound round the body's statements, so no variable there may take their names.
        let [width, part] = ["width", "part"].map(|name| self.fresh(name));
        let outer = (
            self.shape,
            self.group.clone(),
            self.root.take(),
            self.chunks.clone(),
        );
        (self.shape, self.root) = (callee.shape, root.filter(|_| is_rooted));
        self.group = group.or(self.group.take());
        let (chunks, mut body) = self.within(name, scopes, |parser| {
            parser.frame.place = callee.place;
            let program = parser.program(callee.name, callee.collective, &function);
            (program.chunks, program.body)
        });
        (self.shape, self.group, self.root, self.chunks) = outer;

        let (first, count) = mapping.chunks.clone();
        let variable = (mapping.written_count != chunks).then(|| Expr::Variable(width.clone()));
        self.map(&mut body, &mapping, &chunks, variable.as_ref(), &part);
        if variable.is_some() {
            let (name, value) = (width, binary(Div, count.clone(), chunks));
            body.insert(0, Statement::Let { name, value, site });
        }
        if mapping.group.is_some() {
            // No body is written for one rank.
            let copy = (mapping.reading != mapping.writing).then(|| {
                let mut primitive = COPY;
                (primitive.source, primitive.target) =
                    (Some(mapping.reading), Some(mapping.writing));
                let (end, nobody) = (
                    Some(binary(
                        Add,
                        first.clone(),
                        times(count, mapping.stride.as_ref()),
                    )),
                    Peers::List(Vec::new()),
                );
                Statement::Transfer(Transfer {
                    primitive,
                    first,
                    end,
                    stride: mapping.stride.clone(),
                    from: nobody.clone(),
                    to: nobody,
                    site,
                })
            });
            let condition = binary(Eq, len, Expr::Int(1));
            body = vec![Statement::If {
                condition,
                then: Vec::from_iter(copy),
                otherwise: body,
                site,
            }];
        }
        mapping.lets.extend(body);
        Some(mapping.lets)
    }

    fn callee(
        &mut self,
        name: &Ident,
    ) -> Option<(syn::ItemFn, signature::Signature, Vec<Rc<Items>>)> {
        let standard = || items::find(&[Rc::new(Items::standard())], name);
        let found = items::find(&self.frame.scopes, name).or_else(standard);
        let Some((item, scopes)) = found else {
            let is_collective = |kind: &Kind| matches!(kind, Kind::Collective(_));
            let known = [
                self.names(is_collective),
                Items::standard().names(is_collective),
            ]
            .concat();
            self.error(name, unknown("collective", &name.to_string(), &known));
            return None;
        };
        let arguments = match &item.kind {
            Kind::Collective(arguments) => arguments.clone(),
            Kind::Ambiguous => Default::default(),
            _ => {
                self.error(name, format!("`{name}` is not marked `#[collective(..)]`"));
                return None;
            }
        };
        let function = self.open(name, item)?;
        let signature = signature::parse(arguments, &function);
        let signature =
            signature.map_err(|error| self.error(name, format!("in `{name}`, {error}")));
        Some((function, signature.ok()?, scopes))
    }

    /// Rewrites the callee's chunks, buffers and peers as the caller's. Each of its `chunks` is `width` of those.
    fn map(
        &mut self,
        block: &mut [Statement],
        mapping: &Mapping<'_>,
        chunks: &Expr,
        width: Option<&Expr>,
        part: &str,
    ) {
        for statement in block {
            match statement {
                Statement::Let { .. } => {}
                Statement::For { body, .. } => self.map(body, mapping, chunks, width, part),
                Statement::If {
                    then, otherwise, ..
                } => {
                    self.map(then, mapping, chunks, width, part);
                    self.map(otherwise, mapping, chunks, width, part);
                }
                Statement::Concurrently { roles, .. } => {
                    for role in roles {
                        self.map(&mut role.body, mapping, chunks, width, part);
                    }
                }
                Statement::Transfer(transfer) => {
                    let interleaved = width.filter(|_| transfer.stride.is_some());
                    map_chunks(transfer, mapping, chunks, width);
                    self.map_buffers(transfer, mapping);
                    if let Some((group, members)) = &mapping.group {
                        for peers in [&mut transfer.from, &mut transfer.to] {
                            *peers = self.map_peers(peers, group, *members, mapping.name);
                        }
                    }
                    if !self.spend(mapping.name, 3 * size(&transfer.first)) {
                        return;
                    }
                    if let Some(width) = interleaved {
                        *statement =
                            in_parts(transfer.clone(), part, width, mapping.stride.as_ref());
                    }
                }
            }
        }
    }

    fn map_buffers(&mut self, transfer: &mut Transfer, mapping: &Mapping<'_>) {
        let (name, primitive) = (mapping.name, &mut transfer.primitive);
        for buffer in [&mut primitive.source, &mut primitive.target]
            .into_iter()
            .flatten()
        {
            *buffer = match *buffer {
                Buffer::Input => mapping.reading,
                Buffer::Output => mapping.writing,
                own => own,
            };
        }
        let writes = primitive.inbound == Some(Inbound::Written)
            || primitive.outbound == Some(Outbound::Write);
        let offers = primitive.outbound == Some(Outbound::Offer);
        if (writes && mapping.writing == Buffer::Scratch)
            || (offers && primitive.source == Some(Buffer::Scratch))
        {
            self.error(
                name,
                format!("`{name}` has direct transfers, which cannot reach `scratch`"),
            );
        } else if primitive.uses(Buffer::Accumulator) && transfer.end.is_some() {
            self.error(name, format!("`{name}` uses the accumulator, which holds one chunk, so run it on one with `.on(chunk(i))`, or on as many as it declares, written alike"));
        }
    }

    fn map_peers(
        &mut self,
        peers: &Peers,
        group: &Group,
        members: Members<'_>,
        name: &Ident,
    ) -> Peers {
        let range = match (peers, members) {
            (Peers::List(list), _) => return self.map_list(list, group, members),
            (Peers::Second(peers), _) => {
                return match self.map_peers(peers, group, members, name) {
                    Peers::Second(_) => {
                        self.error(name, format!("`{name}` uses second connections itself"));
                        Peers::Others
                    }
                    peers => Peers::Second(peers.into()),
                };
            }
            (Peers::Range(start, end), _) => Some((start.clone(), end.clone())),
            (Peers::Others, _) => {
                let after = |hops| binary(Add, group.index.clone(), hops);
                Some((after(Expr::Int(1)), after(group.len.clone())))
            }
            _ => None,
        };
        match (range, members) {
            (Some((start, end)), Members::Node) => return Peers::Local(start, end),
            (Some((start, end)), Members::Rail) => return Peers::Rail(start, end),
            (Some(_), Members::Given(_)) => {
                self.error(
                    name,
                    format!(
                        "`{name}` has the peers `{peers}`, so it runs only over `node` or `rail`"
                    ),
                );
            }
            (None, _) => self.error(
                name,
                format!("`{name}` has the peers `{peers}`, which a group has not"),
            ),
        }
        Peers::Others
    }

    fn map_list(&mut self, list: &[Expr], group: &Group, members: Members<'_>) -> Peers {
        let mut are_second = false;
        let mut rank_of = |member: &Expr| match members {
            Members::Node => binary(RankOf, Expr::Fact(Fact::Node), member.clone()),
            Members::Rail => binary(RankOf, member.clone(), Expr::Fact(Fact::LocalRank)),
            Members::Given(closure) => {
                let outer = self.frame.variables.len();
                self.name(
                    &closure.inputs[0],
                    Value::Scalar(group.member(member.clone()), Type::Int),
                );
                let mut peers = self.peers(&closure.body);
                self.frame.variables.truncate(outer);
                if let Peers::Second(inner) = peers {
                    (are_second, peers) = (true, *inner);
                }
                match peers {
                    Peers::List(mut list) if list.len() == 1 => list.remove(0),
                    _ => {
                        self.error(&closure.body, "expected one rank, or `second(rank)`");
                        Expr::Int(0)
                    }
                }
            }
        };
        let ranks = Peers::List(list.iter().map(&mut rank_of).collect());
        if are_second {
            Peers::Second(ranks.into())
        } else {
            ranks
        }
    }
}

fn times(value: Expr, factor: Option<&Expr>) -> Expr {
    factor
        .into_iter()
        .fold(value, |value, factor| binary(Mul, value, factor.clone()))
}

/// How many chunks a range has, in the plainest form, so that it can be seen to equal a collective's own count.
fn length(first: &Expr, end: Expr, stride: Option<&Expr>) -> Expr {
    let span = match end {
        _ if *first == Expr::Int(0) => end,
        Expr::Binary(Add, start, span) if *start == *first => *span,
        _ => binary(Sub, end, first.clone()),
    };
    match (span, stride) {
        (Expr::Binary(Mul, count, factor), Some(stride)) if *factor == *stride => *count,
        (span, Some(stride)) => binary(DivCeil, span, stride.clone()),
        (span, None) => span,
    }
}

fn map_chunks(transfer: &mut Transfer, mapping: &Mapping<'_>, chunks: &Expr, width: Option<&Expr>) {
    let spacing = mapping.stride.as_ref();
    let span = match transfer.end.take() {
        Some(end) => Some(times(binary(Sub, end, transfer.first.clone()), width)),
        None => width.cloned(),
    };
    let offset = times(binary(Rem, transfer.first.clone(), chunks.clone()), width);
    transfer.first = binary(Add, mapping.chunks.0.clone(), times(offset, spacing));
    transfer.end = span.map(|span| binary(Add, transfer.first.clone(), times(span, spacing)));
    transfer.stride = match transfer.stride.take() {
        Some(own) => Some(times(own, spacing)),
        None => spacing.filter(|_| transfer.end.is_some()).cloned(),
    };
}

/// Runs of chunks with gaps between them are no range, so each place in a run has a transfer of its own.
fn in_parts(mut transfer: Transfer, part: &str, width: &Expr, spacing: Option<&Expr>) -> Statement {
    let shift = times(Expr::Variable(part.to_owned()), spacing);
    transfer.first = binary(Add, transfer.first, shift.clone());
    transfer.end = transfer.end.map(|end| binary(Add, end, shift));
    transfer.stride = transfer.stride.map(|stride| times(stride, Some(width)));
    Statement::For {
        name: part.to_owned(),
        start: Expr::Int(0),
        end: width.clone(),
        reversed: false,
        site: transfer.site,
        body: vec![Statement::Transfer(transfer)],
    }
}
