//! Primitives and their modifiers.

use syn::{ExprMethodCall, Ident};

use super::items::Kind;
use super::{Parser, as_call, as_ident, unchain, unknown};
use crate::ir::{Buffer, Expr, Fact, Outbound, Peers, Primitive, Transfer};
use roundel_device::schedule::NAMED;

const MODIFIERS: [&str; 5] = ["from", "to", "reading", "writing", "accumulate"];

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        if letter.is_ascii_uppercase() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}

fn named(name: &Ident) -> Option<Primitive> {
    let found = (NAMED.iter()).find(|(known, _)| name == known || *name == snake_case(known));
    found.map(|&(_, primitive)| primitive)
}

pub(super) fn is_primitive(name: &Ident) -> bool {
    named(name).is_some()
}

impl Parser {
    pub(super) fn transfer(&mut self, expr: &syn::Expr) -> Option<Transfer> {
        let (call, modifiers) = unchain(expr);
        let Some((name, arguments)) = as_call(call) else {
            self.error(expr, "expected a primitive, such as `send(chunk(0))`");
            return None;
        };
        let primitive = self.primitive(name)?;
        let (first, end, stride) = self.chunk_range(name, &arguments);
        let mut transfer = Transfer {
            primitive,
            first,
            end,
            stride,
            from: Peers::List(Vec::new()),
            to: Peers::List(Vec::new()),
            site: self.site(name.span()),
        };
        let mut given: Vec<String> = Vec::new();
        for modifier in modifiers {
            let method = modifier.method.to_string();
            if given.contains(&method) {
                self.error(&modifier.method, format!("`{method}` is given twice"));
            }
            self.modify(&mut transfer, name, modifier);
            given.push(method);
        }
        if transfer.primitive.uses(Buffer::Accumulator) {
            self.check_accumulator(&transfer, name);
        }
        self.check_hubs(&transfer, name);
        let is_wide = transfer.primitive.wide || transfer.primitive.uses(Buffer::Accumulator);
        if self.pairwise && (is_wide || transfer.from.is_hub() || transfer.to.is_hub()) {
            self.error(name, "a `pairwise` collective rounds each operation, so it has no wide fold, accumulator or hub");
        }
        let lacks = |modifier| !given.iter().any(|method| method == modifier);
        if primitive.receives() && lacks("from") {
            transfer.from = self.default_peer(name, "from", Fact::Prev, 0);
        }
        if primitive.outbound.is_some() && lacks("to") {
            transfer.to = self.default_peer(name, "to", Fact::Next, 1);
        }
        Some(transfer)
    }

    fn check_accumulator(&mut self, transfer: &Transfer, name: &Ident) {
        let Primitive {
            target, outbound, ..
        } = transfer.primitive;
        let message = if !self.collective.reduces() {
            format!(
                "`{:?}` has no reduction, so no accumulator",
                self.collective
            )
        } else if transfer.primitive.folds_target() {
            format!("`{name}` cannot use the accumulator")
        } else if transfer.end.is_some() {
            "the accumulator holds one chunk, not a range".to_owned()
        } else if target == Some(Buffer::Accumulator) && outbound.is_some() {
            format!("`{name}` sends its result rounded, so it cannot write the accumulator")
        } else {
            return;
        };
        self.error(name, message);
    }

    fn primitive(&mut self, ident: &Ident) -> Option<Primitive> {
        let name = ident.to_string();
        let Some(primitive) = named(ident) else {
            let spell = if name.contains('_') {
                snake_case
            } else {
                str::to_owned
            };
            let mut known = Vec::from(NAMED.map(|(known, _)| spell(known)));
            known.extend(self.names(|kind| matches!(kind, Kind::Helper)));
            self.error(ident, unknown("primitive", &name, &known));
            return None;
        };
        if primitive.reduces() && !self.collective.reduces() {
            self.error(
                ident,
                format!(
                    "`{name}` reduces, and `{:?}` has no reduction",
                    self.collective
                ),
            );
        }
        Some(primitive)
    }

    /// The first chunk, the end of a range, and its stride.
    pub(super) fn chunk_range(
        &mut self,
        primitive: &Ident,
        arguments: &[&syn::Expr],
    ) -> (Expr, Option<Expr>, Option<Expr>) {
        if let [argument] = arguments
            && let Some((name, indices)) = as_call(argument)
            && name == "chunk"
            && let [index] = indices[..]
        {
            let (syn::Expr::Range(range), methods) = unchain(index) else {
                return (self.int(index), None, None);
            };
            let (first, end) = self.range(range);
            match methods[..] {
                [] => return (first, Some(end), None),
                [call]
                    if call.method == "step_by"
                        && call.args.len() == 1
                        && call.turbofish.is_none() =>
                {
                    return (first, Some(end), Some(self.int(&call.args[0])));
                }
                _ => {}
            }
        }
        self.error(
            primitive,
            format!("`{primitive}` takes one argument: `chunk(i)`, `chunk(a..b)` or `chunk((a..b).step_by(n))`"),
        );
        (Expr::Int(0), None, None)
    }

    fn modify(&mut self, transfer: &mut Transfer, name: &Ident, modifier: &ExprMethodCall) {
        let method = modifier.method.to_string();
        if !MODIFIERS.contains(&method.as_str()) {
            return self.error(&modifier.method, unknown("modifier", &method, &MODIFIERS));
        }
        let (&[argument], None) = (&Vec::from_iter(&modifier.args)[..], &modifier.turbofish) else {
            return self.error(&modifier.method, format!("`{method}` takes one argument"));
        };
        let primitive = &mut transfer.primitive;
        match method.as_str() {
            "from" if primitive.receives() => {
                transfer.from = self.peers(argument);
                if !primitive.reduces()
                    && matches!(&transfer.from, Peers::List(list) if list.len() != 1)
                {
                    self.error(
                        argument,
                        format!("`{name}` does not reduce, so it receives from one peer"),
                    );
                }
            }
            "to" if primitive.outbound.is_some() => transfer.to = self.peers(argument),
            "reading" if primitive.source.is_some() => {
                let mut allowed = vec![Buffer::Input, Buffer::Output];
                if primitive.outbound != Some(Outbound::Offer) {
                    allowed.extend([Buffer::Scratch, Buffer::Accumulator]);
                }
                primitive.source = self
                    .buffer(argument, &format!("`{name}` reads"), &allowed)
                    .or(primitive.source);
            }
            "writing" if primitive.target.is_some() => {
                let mut allowed = vec![Buffer::Output];
                if !primitive
                    .name()
                    .is_some_and(|name| name.starts_with("directRecv"))
                {
                    allowed.extend([Buffer::Scratch, Buffer::Accumulator]);
                }
                primitive.target = self
                    .buffer(argument, &format!("`{name}` writes"), &allowed)
                    .or(primitive.target);
            }
            "accumulate" if primitive.reduces() && primitive.receives() => {
                if as_ident(argument).is_none_or(|accumulator| accumulator != "f32") {
                    self.error(argument, "the only accumulator is `f32`");
                }
                primitive.wide = true;
            }
            _ => {
                let lack = match method.as_str() {
                    "from" => "receives nothing",
                    "to" => "sends nothing",
                    "reading" => "reads no buffer of its own",
                    "writing" => "stores nothing",
                    _ if primitive.folds_target() => "has one operation to round",
                    _ => "does not reduce",
                };
                self.error(
                    &modifier.method,
                    format!("`{name}` {lack}, so it takes no `{method}`"),
                );
            }
        }
    }

    pub(super) fn buffer(
        &mut self,
        argument: &syn::Expr,
        access: &str,
        allowed: &[Buffer],
    ) -> Option<Buffer> {
        let names: Vec<String> = allowed.iter().map(Buffer::to_string).collect();
        let place =
            as_ident(argument).and_then(|given| names.iter().position(|name| given == name));
        if place.is_none() {
            self.error(
                argument,
                format!("{access} only `{}`", names.join("` or `")),
            );
        }
        place.map(|place| allowed[place])
    }
}
