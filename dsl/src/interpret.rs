//! Issues a program's primitives as the code generated from it does, for a program that was never compiled.

use roundel_device::schedule::{self, MAX_FAN, Peer, Primitives};

use crate::case::Case;
use crate::error::{CheckError, Fault};
use crate::eval::Scope;
use crate::ir::{Expr, Peers, Program, Statement, Transfer, Via};
use crate::layout::Layout;
use crate::peers::Side;

/// The body of a loop that only sends one chunk to one rank, or only receives one. Nothing in such a turn depends on
/// an earlier one, so a GPU can issue them together.
pub struct OneWayTurn<'a> {
    /// What comes before the primitive.
    pub lets: &'a [Statement],
    /// The primitive.
    pub transfer: &'a Transfer,
    /// Its peer.
    pub rank: &'a Expr,
}

impl<'a> OneWayTurn<'a> {
    /// A loop's body, if it is of this kind.
    pub fn of(body: &'a [Statement]) -> Option<Self> {
        let (Statement::Transfer(transfer), lets) = body.split_last()? else {
            return None;
        };
        let found = transfer.primitive;
        let peers = match (found.inbound, found.source, found.target, found.outbound) {
            (None, Some(_), None, Some(_)) => &transfer.to,
            (Some(_), None, Some(_), None) => &transfer.from,
            _ => return None,
        };
        let is_let = |statement: &Statement| matches!(statement, Statement::Let { .. });
        match peers {
            Peers::List(ranks)
                if ranks.len() == 1 && transfer.end.is_none() && lets.iter().all(is_let) =>
            {
                Some(Self {
                    lets,
                    transfer,
                    rank: &ranks[0],
                })
            }
            _ => None,
        }
    }
}

impl Program {
    /// Issues one pass of one role of a rank, and says how many roles that rank has.
    pub fn interpret(
        &self,
        layout: &Layout,
        [rank, root, role]: [usize; 3],
        run: &mut impl Primitives,
    ) -> Result<usize, CheckError> {
        let scope = Scope::new(layout, rank, root);
        let mut interpreter = Interpreter {
            scope,
            role,
            roles: 1,
            run,
        };
        let outcome = interpreter.block(&self.body).map(|()| interpreter.roles);
        outcome.map_err(|fault| {
            Case {
                program: self,
                layout,
                root,
            }
            .error(fault, true)
        })
    }
}

struct Interpreter<'a, P> {
    scope: Scope<'a>,
    role: usize,
    roles: usize,
    run: &'a mut P,
}

impl<'a, P: Primitives> Interpreter<'a, P> {
    fn block(&mut self, block: &'a [Statement]) -> Result<(), Fault> {
        let outer = self.scope.variables.len();
        block
            .iter()
            .try_for_each(|statement| self.statement(statement))?;
        self.scope.variables.truncate(outer);
        Ok(())
    }

    fn statement(&mut self, statement: &'a Statement) -> Result<(), Fault> {
        match statement {
            Statement::Let { name, value, site } => {
                let value = self.scope.value(value, *site)?;
                self.scope.variables.push((name, value));
            }
            Statement::For {
                name,
                start,
                end,
                reversed,
                body,
                site,
            } => {
                let mut values =
                    Vec::from_iter(self.scope.value(start, *site)?..self.scope.value(end, *site)?);
                if *reversed {
                    values.reverse();
                } else if let Some(turn) = OneWayTurn::of(body) {
                    return self.each(name, &values, &turn);
                }
                for value in values {
                    self.scope.variables.push((name, value));
                    self.block(body)?;
                    self.scope.variables.pop();
                }
            }
            Statement::If {
                condition,
                then,
                otherwise,
                site,
            } => {
                let holds = self.scope.value(condition, *site)? != 0;
                self.block(if holds { then } else { otherwise })?;
            }
            Statement::Concurrently { roles, .. } => {
                self.roles = roles.len();
                self.block(roles.get(self.role).map_or(&[], |role| &role.body))?;
            }
            Statement::Transfer(transfer) => self.transfer(transfer)?,
        }
        Ok(())
    }

    fn each(&mut self, name: &'a str, values: &[i32], turn: &OneWayTurn<'a>) -> Result<(), Fault> {
        let (outer, site) = (self.scope.variables.len(), turn.transfer.site);
        let mut turns = Vec::new();
        for &value in values {
            self.scope.variables.push((name, value));
            turn.lets
                .iter()
                .try_for_each(|statement| self.statement(statement))?;
            turns.push((
                self.scope.value(&turn.transfer.first, site)?,
                self.scope.value(turn.rank, site)?,
            ));
            self.scope.variables.truncate(outer);
        }
        (self.run).each(turn.transfer.primitive, 0, turns.len() as i32, |index| {
            turns[index as usize]
        });
        Ok(())
    }

    fn transfer(&mut self, transfer: &Transfer) -> Result<(), Fault> {
        let (scope, site) = (&self.scope, transfer.site);
        let chunks = scope.chunks(transfer)?;
        if chunks.count == 0 {
            return Ok(());
        }
        let side = |peers, inbound| {
            let mut ranks = Vec::new();
            let via = Side {
                scope,
                inbound,
                site,
            }
            .resolve(peers, &mut ranks)?;
            let peer = if via == Via::Second {
                Peer::Second
            } else {
                Peer::Rank
            };
            Ok(match peers {
                Peers::Network => vec![Peer::Network],
                Peers::Switch => vec![Peer::Switch],
                Peers::SwitchOf(_) => {
                    vec![Peer::SwitchOf(scope.layout.local_rank(ranks[0]) as i32)]
                }
                _ => Vec::from_iter(ranks.into_iter().map(|rank| peer(rank as i32))),
            })
        };
        let (from, to) = (side(&transfer.from, true)?, side(&transfer.to, false)?);
        (self.run).transfer(transfer.primitive, chunks, Listed(&from), Listed(&to));
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Listed<'a>(&'a [Peer]);

impl schedule::Peers for Listed<'_> {
    const MOST: usize = MAX_FAN;

    fn count(self) -> i32 {
        self.0.len() as i32
    }

    fn get(self, index: i32) -> i32 {
        match self.0[index as usize] {
            Peer::Rank(rank) | Peer::Second(rank) => rank,
            hub => hub.get(0),
        }
    }

    fn peer(self, index: i32, _: impl Fn(i32) -> i32) -> Peer {
        self.0[index as usize]
    }
}
