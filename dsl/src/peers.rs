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
    /// An input that the output does not overlap.
    pub separate_input: bool,
    /// Folds that are balanced trees, which cannot weigh their operands.
    pub pairwise: bool,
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
            pairwise: self.pairwise,
            separate_input: self.out_of_place_only,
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
            Self::Range(start, end) | Self::OthersIn(start, end) => {
                start.sees_nodes() || end.sees_nodes()
            }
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
    /// Lists the peers in `ranks`, and gives the connection to them. The network of a rail is rank `len + rail`, and a switch stands for
    /// the ranks behind it, this one included.
    pub(crate) fn resolve(&self, peers: &Peers, ranks: &mut Vec<usize>) -> Result<Via, Fault> {
        let (layout, rank, site) = (self.scope.layout, self.scope.rank, self.site);
        let (len, locals) = (layout.ranks(), layout.node_ranks(layout.node(rank)));
        ranks.clear();
        match peers {
            Peers::List(list) => {
                self.within_fan(list.len())?;
                for peer in list {
                    ranks.push(wrap(self.scope.value(peer, site)?, len));
                }
            }
            Peers::Range(start, end) => ranks.extend(self.run(start, end, len)?),
            Peers::Local(start, end) => ranks.extend(
                self.run(start, end, locals.len())?
                    .map(|local| locals[local]),
            ),
            Peers::Rail(start, end) => {
                ranks.extend(self.run(start, end, layout.nodes())?.map(|node| {
                    let theirs = layout.node_ranks(node);
                    theirs[layout.local_rank(rank) % theirs.len()]
                }))
            }
            Peers::Children => ranks.extend(layout.children(rank)),
            Peers::Others => {
                self.within_fan(len - 1)?;
                ranks.extend((0..rank).chain(rank + 1..len));
                return Ok(Via::First);
            }
            Peers::OthersIn(start, end) => {
                let (start, end) = (self.scope.value(start, site)?, self.scope.value(end, site)?);
                if start < 0 || end as i64 > len as i64 || !(start..end).contains(&(rank as i32)) {
                    fault!(
                        site,
                        "rank {rank} takes the others in {start}..{end}, which must hold it and lie within 0..{len}"
                    );
                }
                self.within_fan((end - start - 1) as usize)?;
                ranks.extend((start as usize..rank).chain(rank + 1..end as usize));
            }
            Peers::Second(peers) => return self.resolve(peers, ranks).map(|_| Via::Second),
            Peers::Network => {
                if layout.nodes() == 1 || !layout.even_nodes() {
                    fault!(
                        site,
                        "the network reduces over several nodes of one size; add `require(at.nodes > 1 && at.even_nodes)`"
                    );
                }
                ranks.push(len + layout.local_rank(rank));
            }
            Peers::Switch | Peers::SwitchOf(_) => return self.switch(peers, locals, ranks),
        }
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
        Ok(Via::First)
    }

    fn switch(
        &self,
        peers: &Peers,
        locals: &[usize],
        ranks: &mut Vec<usize>,
    ) -> Result<Via, Fault> {
        if locals.len() == 1 {
            fault!(
                self.site,
                "rank {} is alone on its node, which therefore has no switch",
                self.scope.rank
            );
        }
        self.within_fan(locals.len())?;
        if let Peers::SwitchOf(local) = peers {
            ranks.push(locals[wrap(self.scope.value(local, self.site)?, locals.len())]);
            return Ok(if self.inbound { Via::Cast } else { Via::Fold });
        }
        ranks.extend(locals);
        Ok(if self.inbound { Via::Fold } else { Via::Cast })
    }

    /// The places `start..end` among `len`.
    fn run(
        &self,
        start: &Expr,
        end: &Expr,
        len: usize,
    ) -> Result<impl Iterator<Item = usize>, Fault> {
        let (first, count) = self.scope.range(start, end, self.site)?;
        self.within_fan(count)?;
        Ok((0..count).map(move |offset| (wrap(first, len) + offset) % len))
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
