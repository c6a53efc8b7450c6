//! The arguments of `.from(..)` and `.to(..)`.

use syn::{ExprMethodCall, Ident};

use super::value::Value;
use super::{Parser, as_call, as_ident, bare};
use crate::ir::{Buffer, Expr, Fact, Inbound, MAX_FAN, Outbound, Peers, Shape, Transfer};

const METHODS: [&str; 4] = ["others_in", "local", "rail", "switch_of"];

impl Parser {
    pub(super) fn peers(&mut self, argument: &syn::Expr) -> Peers {
        if let Some(Value::Peers(peers)) = as_ident(argument).and_then(|name| self.bound(name)) {
            return peers.clone();
        }
        if let Some((keyword, arguments)) = as_call(argument).filter(|(name, _)| *name == "second")
        {
            return self.second(keyword, &arguments);
        }
        match (self.as_fact(argument), bare(argument)) {
            (Some(name), _) if name == "network" => Peers::Network,
            (Some(name), _) if name == "switch" => Peers::Switch,
            (_, syn::Expr::MethodCall(call))
                if self.is_place(&call.receiver)
                    && METHODS.iter().any(|known| call.method == known) =>
            {
                self.peers_of_place(call)
            }
            (Some(name), _) if name == "others" => Peers::Others,
            (Some(name), _) if name == "children" => {
                self.require_shape(name, Shape::Tree);
                Peers::Children
            }
            (_, syn::Expr::Range(range)) => {
                let (start, end) = self.range(range);
                Peers::Range(start, end)
            }
            (_, syn::Expr::Array(list)) => {
                if list.elems.len() > MAX_FAN {
                    self.error(
                        list,
                        format!("a primitive has at most {MAX_FAN} peers on each side"),
                    );
                }
                Peers::List(list.elems.iter().map(|peer| self.int(peer)).collect())
            }
            (_, peer) => Peers::List(vec![self.int(peer)]),
        }
    }

    pub(super) fn default_peer(
        &mut self,
        name: &Ident,
        side: &str,
        in_ring: Fact,
        in_pair: i32,
    ) -> Peers {
        Peers::List(match self.shape {
            Shape::Ring => vec![self.seen(name, in_ring)],
            Shape::Pair => vec![Expr::Int(in_pair)],
            shape => {
                self.error(
                    name,
                    format!("a `{shape:?}` has no default peers, so `{name}` needs `.{side}(..)`"),
                );
                Vec::new()
            }
        })
    }

    fn second(&mut self, keyword: &Ident, arguments: &[&syn::Expr]) -> Peers {
        let peers = match arguments {
            [peers] => self.peers(peers),
            _ => Peers::Network,
        };
        if peers.is_hub() || matches!(peers, Peers::Second(_)) || self.shape == Shape::Pair {
            self.error(
                keyword,
                "`second` takes one list of ranks, in a `Ring`, a `Tree` or a `Mesh`",
            );
        }
        Peers::Second(Box::new(peers))
    }

    fn peers_of_place(&mut self, call: &ExprMethodCall) -> Peers {
        let (name, arguments) = (&call.method, Vec::from_iter(call.args.iter().map(bare)));
        match arguments[..] {
            [local] if name == "switch_of" => Peers::SwitchOf(self.int(local)),
            [syn::Expr::Range(range)] => {
                let (start, end) = self.range(range);
                match name.to_string().as_str() {
                    "others_in" => Peers::OthersIn(start, end),
                    "local" => Peers::Local(start, end),
                    _ => Peers::Rail(start, end),
                }
            }
            _ => {
                let wanted = if name == "switch_of" {
                    "local rank"
                } else {
                    "range"
                };
                self.error(name, format!("`{name}` takes one {wanted}"));
                Peers::Others
            }
        }
    }

    /// Refuses what the network and the switch cannot do.
    pub(super) fn check_hubs(&mut self, transfer: &Transfer, name: &Ident) {
        let Transfer {
            primitive,
            from,
            to,
            ..
        } = transfer;
        let folds = matches!(from, Peers::Network | Peers::Switch)
            || matches!(to, Peers::Network | Peers::SwitchOf(_));
        let is_direct = matches!(primitive.inbound, Some(Inbound::Written | Inbound::Read))
            || matches!(primitive.outbound, Some(Outbound::Write | Outbound::Offer));
        let message = if !from.is_hub() && !to.is_hub() {
            return;
        } else if self.shape == Shape::Pair {
            "a `Pair` has no network or switch".to_owned()
        } else if is_direct {
            format!("`{name}` is direct, but the network and the switch are reached through FIFOs")
        } else if folds && !self.collective.reduces() {
            format!(
                "the network and the switch reduce here, and `{:?}` has no reduction",
                self.collective
            )
        } else if primitive.uses(Buffer::Accumulator) {
            "the network and the switch round what they carry, so they do not go with the accumulator".to_owned()
        } else {
            return;
        };
        self.error(name, message);
    }
}
