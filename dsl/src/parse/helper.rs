//! Constants and helper functions, which are written out where they are used.

use std::rc::Rc;

use quote::ToTokens;
use syn::ext::IdentExt;
use syn::{Ident, Stmt};

use super::expression::Type;
use super::items::{self, Item, Items, Kind, Origin};
use super::value::{UNKNOWN, Value};
use super::{Frame, Parser, signature, tokens, unknown};
use crate::error::counted;
use crate::eval::Scope;
use crate::ir::{Expr, Shape, Statement};
use crate::layout::{Layout, TreeSide};

/// The longest chain of constants, helpers and collectives that use one another.
const MAX_CALLS: usize = 8;
/// The most statements, operators and operands in a body, with all that it uses written out.
const MAX_LENGTH: usize = 65_536;

impl Parser {
    /// Counts towards the body's length, and says whether that is still within the limit.
    pub(super) fn spend(&mut self, tokens: impl ToTokens, length: usize) -> bool {
        let was_within = self.length <= MAX_LENGTH;
        self.length += length;
        if was_within && self.length > MAX_LENGTH {
            let message = format!(
                "with its helpers written out, the body has over {MAX_LENGTH} statements, operators and operands"
            );
            self.error(tokens, message);
        }
        self.length <= MAX_LENGTH
    }

    pub(super) fn names(&self, is_wanted: fn(&Kind) -> bool) -> Vec<String> {
        let scopes = self.frame.scopes.iter();
        scopes.flat_map(|scope| scope.names(is_wanted)).collect()
    }

    /// Parses an item, or says why it cannot be used.
    pub(super) fn open<T: syn::parse::Parse>(&mut self, name: &Ident, item: Item) -> Option<T> {
        let text = name.unraw().to_string();
        let problem = match item.kind {
            Kind::Ambiguous => format!("`{name}` is defined more than once"),
            Kind::Unmarked => {
                format!("mark `{name}` with `#[roundel::helper]` to use it in a collective")
            }
            _ if self.calls.contains(&text) => format!("`{name}` uses itself; write a `for` loop"),
            _ if self.calls.len() == MAX_CALLS => {
                format!("constants, helpers and collectives use one another over {MAX_CALLS} deep")
            }
            _ if !self.spend(name, 1) => return None,
            _ => match tokens::bound_depth(&item.tokens).and_then(|()| syn::parse2(item.tokens)) {
                Ok(parsed) => return Some(parsed),
                Err(error) => format!("in `{name}`, {error}"),
            },
        };
        self.error(name, problem);
        None
    }

    /// Works inside an item, which sees `scopes` and none of its user's variables.
    pub(super) fn within<T>(
        &mut self,
        name: &Ident,
        scopes: Vec<Rc<Items>>,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let has_spans = scopes.last().is_none_or(|scope| scope.have_spans);
        let origin = (!has_spans).then(|| Origin {
            span: self
                .frame
                .origin
                .as_ref()
                .map_or(name.span(), |origin| origin.span),
            name: name.to_string(),
        });
        let inner = Frame {
            place: String::new(),
            variables: Vec::new(),
            scopes,
            origin,
        };
        let outer = std::mem::replace(&mut self.frame, inner);
        self.calls.push(name.unraw().to_string());
        let result = work(self);
        self.calls.pop();
        self.frame = outer;
        result
    }

    /// Brings a function's own items into scope, and gives its other statements.
    pub(super) fn enter(&mut self, body: &syn::Block) -> Vec<Stmt> {
        for span in tokens::attribute_marks(body.to_token_stream()) {
            self.error_at(
                span,
                "a collective's body takes no attributes or doc comments",
            );
        }
        let own = Items::of_body(body, self.frame.origin.is_none());
        self.frame.scopes.push(Rc::new(own));
        let statements = body
            .stmts
            .iter()
            .filter(|statement| !items::is_item(statement));
        statements.cloned().collect()
    }

    pub(super) fn constant(&mut self, name: &Ident, item: Item, scopes: Vec<Rc<Items>>) -> Value {
        let Some(constant) = self.open::<syn::ItemConst>(name, item) else {
            return UNKNOWN;
        };
        let is_of_module = scopes.last().is_some_and(|scope| scope.is_module);
        let value = self.within(name, scopes, |parser| {
            let errors = parser.errors.len();
            let value = parser.value(&constant.expr);
            parser.conform(&value, &constant.ty, &constant.expr);
            if parser.errors.len() > errors {
                return UNKNOWN;
            }
            parser.evaluate(value, &constant.expr)
        });
        if is_of_module {
            self.note_constant(name.to_token_stream(), &value);
        }
        value
    }

    fn evaluate(&mut self, value: Value, source: &syn::Expr) -> Value {
        // A constant names no facts, so any layout serves.
        let layout = Layout::single_node(2, TreeSide::A);
        match value {
            Value::Scalar(expr, of) => match Scope::new(&layout, 0, 0).eval(&expr) {
                Ok(value) if of == Type::Bool => Value::Scalar(Expr::Bool(value != 0), of),
                Ok(value) => Value::Scalar(Expr::Int(value), of),
                Err(problem) => {
                    self.error(source, problem);
                    UNKNOWN
                }
            },
            Value::Tuple(parts) => Value::Tuple(
                parts
                    .into_iter()
                    .map(|part| self.evaluate(part, source))
                    .collect(),
            ),
            peers @ Value::Peers(_) => peers,
        }
    }

    fn note_constant(&mut self, path: proc_macro2::TokenStream, value: &Value) {
        match value {
            Value::Scalar(value, _) => {
                let known = (path.to_string(), value.clone());
                if !self.constants.contains(&known) {
                    self.constants.push(known);
                }
            }
            Value::Tuple(parts) => {
                for (place, part) in parts.iter().enumerate() {
                    let place = syn::Index::from(place);
                    self.note_constant(quote::quote!(#path.#place), part);
                }
            }
            Value::Peers(_) => {}
        }
    }

    /// Whether a call is of an item rather than of a primitive, whose names no item can take.
    pub(super) fn is_helper(&self, name: &Ident) -> bool {
        !super::transfer::is_primitive(name) && items::find(&self.frame.scopes, name).is_some()
    }

    pub(super) fn call_for_value(&mut self, name: &Ident, arguments: &[&syn::Expr]) -> Value {
        let value = self.call(name, arguments, true, |parser, function, statements| {
            let value = parser.block_value(statements, &function.block);
            if let syn::ReturnType::Type(_, stated) = &function.sig.output {
                parser.conform(&value, stated, stated);
            }
            value
        });
        value.unwrap_or(UNKNOWN)
    }

    pub(super) fn call_for_statements(
        &mut self,
        name: &Ident,
        arguments: &[&syn::Expr],
    ) -> Vec<Statement> {
        let block = self.call(name, arguments, false, |parser, _, statements| {
            parser.block(statements)
        });
        block.unwrap_or_default()
    }

    fn call<T>(
        &mut self,
        name: &Ident,
        arguments: &[&syn::Expr],
        wants_value: bool,
        body: impl FnOnce(&mut Self, &syn::ItemFn, &[Stmt]) -> T,
    ) -> Option<T> {
        let (function, scopes) = self.helper(name, wants_value)?;
        let parameters =
            Vec::from_iter(function.sig.inputs.iter().filter_map(|input| match input {
                syn::FnArg::Typed(parameter) => Some(parameter),
                syn::FnArg::Receiver(_) => None,
            }));
        if parameters.len() != arguments.len() {
            self.error(
                name,
                format!("`{name}` takes {}", counted(parameters.len(), "argument")),
            );
            return None;
        }
        let pairs = parameters.iter().zip(arguments);
        let values = Vec::from_iter(
            pairs.map(|(parameter, argument)| self.argument(argument, &parameter.ty)),
        );
        Some(self.within(name, scopes, |parser| {
            for (parameter, value) in parameters.iter().zip(values) {
                match value {
                    Some(value) => {
                        parser.destructure(&parameter.pat, value, &mut |parser, pattern, value| {
                            parser.name(pattern, value)
                        })
                    }
                    None => parser.frame.place = parser.binding(&parameter.pat),
                }
            }
            let statements = parser.enter(&function.block);
            body(parser, &function, &statements)
        }))
    }

    fn helper(&mut self, name: &Ident, wants_value: bool) -> Option<(syn::ItemFn, Vec<Rc<Items>>)> {
        let problem = match items::find(&self.frame.scopes, name) {
            _ if self.frame.scopes.last().is_some_and(|scope| scope.is_module) => {
                "a module's constant is Rust's too, so it cannot use a helper; move it into the body".to_owned()
            }
            _ if super::transfer::is_primitive(name) => {
                format!("`{name}` is a primitive, which gives no value")
            }
            None => unknown(
                "helper",
                &name.to_string(),
                &self.names(|kind| matches!(kind, Kind::Helper)),
            ),
            Some((
                Item {
                    kind: Kind::Constant,
                    ..
                },
                _,
            )) => format!("`{name}` is a constant: drop the parentheses"),
            Some((
                Item {
                    kind: Kind::Collective(_),
                    ..
                },
                _,
            )) => format!("`{name}` is a collective: write `run({name})`"),
            Some((item, scopes)) => {
                let function: syn::ItemFn = self.open(name, item)?;
                let gives_value = matches!(function.sig.output, syn::ReturnType::Type(..));
                match (gives_value, wants_value) {
                    _ if !function.sig.generics.params.is_empty() => {
                        format!("`{name}` is generic, but a helper takes numbers as parameters")
                    }
                    (true, false) => format!("`{name}` only gives a value, which is not used"),
                    (false, true) => format!("`{name}` has no return type, so it gives no value"),
                    _ => return Some((function, scopes)),
                }
            }
        };
        self.error(name, problem);
        None
    }

    /// An argument's value; none if it is the place.
    fn argument(&mut self, argument: &syn::Expr, stated: &syn::Type) -> Option<Value> {
        let name = stated.to_token_stream().to_string();
        if name == "Peers" {
            return Some(Value::Peers(self.peers(argument)));
        }
        let Some(&shape) = (signature::SHAPES.iter()).find(|shape| format!("{shape:?}") == name)
        else {
            let value = self.value(argument);
            self.conform(&value, stated, argument);
            return Some(value);
        };
        if !self.is_place(argument) {
            self.error(
                argument,
                format!("expected the parameter that is a `{name}`, such as `at`"),
            );
        } else if shape != Shape::Mesh && shape != self.shape {
            self.error(
                argument,
                format!("expected a `{name}`, found a `{:?}`", self.shape),
            );
        }
        None
    }
}
