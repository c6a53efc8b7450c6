//! Whom a side of a primitive talks to.

use crate::error::{Fault, fault};
use crate::eval::{Scope, wrap};
use crate::ir::{Expr, MAX_FAN, Peers, Program, Site, Statement, Transfer, Via};

/// What a program needs besides one connection each way between ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    /// Second connections.
    pub second: bool,
    /// Reduction in the network.
    pub network: bool,
    /// A switch that reduces and multicasts.
    pub switch: bool,
    /// A reduction whose order cannot change the bits.
    pub exactness: bool,
}

impl Needs {
    /// Whether it needs the network or the switch, which carry only the Simple protocol.
    pub const fn hub(self) -> bool {
        self.network || self.switch
    }
}

impl Program {
    /// What any of its transfers needs.
    pub fn needs(&self) -> Needs {
        let mut needs = Needs {
            exactness: self.exact_only,
            ..Needs::default()
        };
        visit(&self.body, &mut |transfer| {
            for peers in [&transfer.from, &transfer.to] {
                needs.second |= matches!(peers, Peers::Second(_));
                needs.network |= matches!(peers, Peers::Network);
                needs.switch |= matches!(peers, Peers::Switch | Peers::SwitchOf(_));
            }
        });
        needs
    }

    /// Whether any transfer in its text is like this, whether or not some rank reaches that.
    pub fn has_transfer(&self, is_wanted: impl Fn(&Transfer) -> bool) -> bool {
        let mut found = false;
        visit(&self.body, &mut |transfer| found |= is_wanted(transfer));
        found
    }
}

fn visit(block: &[Statement], each: &mut impl FnMut(&Transfer)) {
    for statement in block {
        match statement {
            Statement::Let { .. } => {}
            Statement::For { body, .. } => visit(body, each),
            Statement::If {
                then, otherwise, ..
            } => {
                visit(then, each);
                visit(otherwise, each);
            }
            Statement::Concurrently { roles, .. } => {
                roles.iter().for_each(|role| visit(&role.body, each))
            }
            Statement::Transfer(transfer) => each(transfer),
        }
    }
}

impl Peers {
    /// Whether it is the network or the switch.
    pub fn is_hub(&self) -> bool {
        matches!(self, Self::Network | Self::Switch | Self::SwitchOf(_))
    }

    /// Whether it can depend on how ranks are spread over nodes.
    pub(crate) fn sees_nodes(&self) -> bool {
        match self {
            Self::List(list) => list.iter().any(Expr::sees_nodes),
            Self::Range(start, end) => start.sees_nodes() || end.sees_nodes(),
            Self::Others => false,
            Self::Second(peers) => peers.sees_nodes(),
            Self::Children | Self::Local(..) | Self::Rail(..) => true,
            Self::Network | Self::Switch | Self::SwitchOf(_) => true,
        }
    }
}

/// One side of one primitive, on one rank.
pub(crate) struct Side<'a> {
    pub scope: &'a Scope<'a>,
    pub inbound: bool,
    pub site: Site,
}

impl Side<'_> {
    /// The peers, and the connection to them. The network of a rail is rank `len + rail`, and a switch stands for
    /// the ranks behind it, this one included.
    pub(crate) fn resolve(&self, peers: &Peers) -> Result<(Vec<usize>, Via), Fault> {
        let (layout, rank, site) = (self.scope.layout, self.scope.rank, self.site);
        let (len, locals) = (layout.ranks(), layout.node_ranks(layout.node(rank)));
        let ranks = match peers {
            Peers::List(list) => {
                self.within_fan(list.len())?;
                let rank_of = |peer| Ok(wrap(self.scope.value(peer, site)?, len));
                list.iter().map(rank_of).collect::<Result<_, _>>()?
            }
            Peers::Range(start, end) => self.run(start, end, len, |rank| rank)?,
            Peers::Local(start, end) => {
                self.run(start, end, locals.len(), |local| locals[local])?
            }
            Peers::Rail(start, end) => self.run(start, end, layout.nodes(), |node| {
                let theirs = layout.node_ranks(node);
                theirs[layout.local_rank(rank) % theirs.len()]
            })?,
            Peers::Children => return Ok((layout.children(rank).to_vec(), Via::First)),
            Peers::Others => {
                self.within_fan(len - 1)?;
                return Ok(((0..rank).chain(rank + 1..len).collect(), Via::First));
            }
            Peers::Second(peers) => return Ok((self.resolve(peers)?.0, Via::Second)),
            Peers::Network => {
                if layout.nodes() == 1 || !layout.even_nodes() {
                    fault!(
                        site,
                        "the network reduces over several nodes of one size; add `require(at.nodes > 1 && at.even_nodes)`"
                    );
                }
                return Ok((vec![len + layout.local_rank(rank)], Via::First));
            }
            Peers::Switch | Peers::SwitchOf(_) => return self.switch(peers, locals),
        };
        for (index, peer) in ranks.iter().enumerate() {
            if *peer == rank {
                fault!(site, "rank {rank} {} itself", self.verb());
            }
            if index > 0 && ranks[..index].contains(peer) {
                fault!(
                    site,
                    "rank {rank} {} rank {peer} twice in one primitive",
                    self.verb()
                );
            }
        }
        Ok((ranks, Via::First))
    }

    fn switch(&self, peers: &Peers, locals: &[usize]) -> Result<(Vec<usize>, Via), Fault> {
        if locals.len() == 1 {
            fault!(
                self.site,
                "rank {} is alone on its node, which therefore has no switch",
                self.scope.rank
            );
        }
        self.within_fan(locals.len())?;
        Ok(match peers {
            Peers::SwitchOf(local) => {
                let owner = locals[wrap(self.scope.value(local, self.site)?, locals.len())];
                (
                    vec![owner],
                    if self.inbound { Via::Cast } else { Via::Fold },
                )
            }
            _ => (
                locals.to_vec(),
                if self.inbound { Via::Fold } else { Via::Cast },
            ),
        })
    }

    /// The ranks at `start..end` among `len` places.
    fn run(
        &self,
        start: &Expr,
        end: &Expr,
        len: usize,
        rank_at: impl Fn(usize) -> usize,
    ) -> Result<Vec<usize>, Fault> {
        let (first, count) = self.scope.range(start, end, self.site)?;
        self.within_fan(count)?;
        Ok((0..count)
            .map(|offset| rank_at((wrap(first, len) + offset) % len))
            .collect())
    }

    fn within_fan(&self, count: usize) -> Result<(), Fault> {
        if count > MAX_FAN {
            fault!(
                self.site,
                "rank {} {} {count} peers at once; the limit is {MAX_FAN}, so take them in turns or `require` fewer ranks",
                self.scope.rank,
                self.verb()
            );
        }
        Ok(())
    }

    fn verb(&self) -> &'static str {
        if self.inbound {
            "receives from"
        } else {
            "sends to"
        }
    }
}
