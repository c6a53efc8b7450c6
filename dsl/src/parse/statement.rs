//! Statements and roles.

use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Ident, Stmt};

use super::declaration::KEYWORDS;
use super::expression::{Type, binary};
use super::value::Value;
use super::{Parser, as_call, bare, unchain};
use crate::ir::{BinaryOp, Expr, MAX_ROLES, Role, Statement};

const MAX_SHARE: u32 = 100;
const EXPECTED_STATEMENT: &str =
    "expected a primitive, `let`, `for`, `if`, `match` or `concurrently`";

/// The name that a pattern binds, if it is only a name or `_`.
pub(super) fn binding(pattern: &syn::Pat) -> Option<String> {
    match pattern {
        syn::Pat::Wild(_) => Some("_".to_owned()),
        syn::Pat::Ident(name)
            if name.by_ref.is_none() && name.mutability.is_none() && name.subpat.is_none() =>
        {
            Some(name.ident.unraw().to_string())
        }
        _ => None,
    }
}

fn is_keyword(name: &Ident) -> bool {
    (KEYWORDS.iter().chain(&["concurrently", "share"])).any(|keyword| name == keyword)
}

impl Parser {
    pub(super) fn block(&mut self, statements: &[Stmt]) -> Vec<Statement> {
        let outer = self.scope();
        let mut block = Vec::new();
        for statement in statements {
            match statement {
                Stmt::Local(local) => block.extend(self.local(local)),
                // A stray semicolon.
                Stmt::Expr(syn::Expr::Verbatim(tokens), _) if tokens.is_empty() => {}
                Stmt::Expr(expr, _) => block.extend(self.statements(expr)),
                _ if super::items::is_item(statement) => {
                    self.error(
                        statement,
                        "a constant or a helper belongs at the top level of the body",
                    );
                }
                Stmt::Item(_) | Stmt::Macro(_) => self.error(statement, EXPECTED_STATEMENT),
            }
        }
        self.leave(outer);
        self.keep_roles_alone(&block);
        block
    }

    fn scope(&self) -> (usize, usize) {
        (self.frame.variables.len(), self.live.len())
    }

    fn leave(&mut self, (variables, live): (usize, usize)) {
        self.frame.variables.truncate(variables);
        self.live.truncate(live);
    }

    /// The statements of a role, a match arm or an `else`: a block, or one statement.
    fn branch(&mut self, expr: &syn::Expr) -> Vec<Statement> {
        match bare(expr) {
            syn::Expr::Block(block) if block.label.is_none() => self.block(&block.block.stmts),
            syn::Expr::Tuple(unit) if unit.elems.is_empty() => Vec::new(),
            other => self.statements(other),
        }
    }

    /// A statement, which is several if it uses a helper or runs a collective.
    fn statements(&mut self, expr: &syn::Expr) -> Vec<Statement> {
        if !self.spend(expr, 1) {
            return Vec::new();
        }
        let (start, modifiers) = unchain(expr);
        match as_call(start) {
            Some((name, arguments)) if name == "run" => self.run(name, &arguments, &modifiers),
            Some((name, arguments)) if !is_keyword(name) && self.is_helper(name) => {
                if let Some(modifier) = modifiers.first() {
                    self.error(
                        &modifier.method,
                        "a helper takes no modifiers; give it parameters",
                    );
                }
                self.call_for_statements(name, &arguments)
            }
            _ => Vec::from_iter(self.statement(expr)),
        }
    }

    fn statement(&mut self, expr: &syn::Expr) -> Option<Statement> {
        match bare(expr) {
            syn::Expr::ForLoop(repeat) if repeat.label.is_none() => Some(self.repeat(repeat)),
            syn::Expr::If(choice) => Some(Statement::If {
                site: self.site(choice.if_token.span),
                condition: self.typed(&choice.cond, Type::Bool),
                then: self.block(&choice.then_branch.stmts),
                otherwise: choice
                    .else_branch
                    .as_ref()
                    .map_or(Vec::new(), |(_, other)| self.branch(other)),
            }),
            syn::Expr::Match(choice) => self.choose(choice),
            // The IR has no bare block, and its variables need a scope.
            syn::Expr::Block(block) if block.label.is_none() => Some(Statement::If {
                site: self.site(block.span()),
                condition: Expr::Bool(true),
                then: self.block(&block.block.stmts),
                otherwise: Vec::new(),
            }),
            syn::Expr::Call(_) | syn::Expr::MethodCall(_) => {
                match as_call(expr) {
                    Some((name, roles)) if name == "concurrently" => {
                        Some(self.concurrently(name, &roles))
                    }
                    Some((name, _)) if KEYWORDS.iter().any(|keyword| name == keyword) => {
                        self.error(name, format!("`{name}` belongs at the top of the body, before any other statement"));
                        None
                    }
                    Some((name, _)) if name == "share" => {
                        self.error(name, "`share` only wraps a role of `concurrently`");
                        None
                    }
                    _ => self.transfer(expr).map(Statement::Transfer),
                }
            }
            syn::Expr::While(syn::ExprWhile {
                while_token: syn::token::While { span },
                ..
            })
            | syn::Expr::Loop(syn::ExprLoop {
                loop_token: syn::token::Loop { span },
                ..
            }) => {
                self.error_at(*span, "the only loop is `for` over a range");
                None
            }
            other => {
                self.error(other, EXPECTED_STATEMENT);
                None
            }
        }
    }

    fn choose(&mut self, choice: &syn::ExprMatch) -> Option<Statement> {
        let site = self.site(choice.match_token.span);
        let arms = self.arms(choice).into_iter();
        let mut arms: Vec<_> = arms
            .map(|(condition, body)| (condition, self.branch(body)))
            .collect();
        let mut otherwise = if arms.len() > 1 {
            arms.pop()?.1
        } else {
            Vec::new()
        };
        for (condition, then) in arms.into_iter().rev() {
            otherwise = vec![Statement::If {
                condition,
                then,
                otherwise,
                site,
            }];
        }
        otherwise.pop()
    }

    fn local(&mut self, local: &syn::Local) -> Vec<Statement> {
        let (pattern, value) = self.initialiser(local);
        let site = self.site(pattern.span());
        if let (Value::Scalar(value, of), false) = (&value, matches!(pattern, syn::Pat::Tuple(_))) {
            let (name, value) = (self.bind(pattern, *of), value.clone());
            return vec![Statement::Let { name, value, site }];
        }
        let mut lets = Vec::new();
        self.destructure(pattern, value, &mut |parser, pattern, value| {
            let name = binding(pattern).unwrap_or_else(|| "_".to_owned());
            let stored = parser.store(&name, value, site, &mut lets);
            parser.name(pattern, stored);
        });
        lets
    }

    /// The name that a pattern must be.
    pub(super) fn binding(&mut self, pattern: &syn::Pat) -> String {
        let name = binding(pattern).unwrap_or_else(|| {
            self.error(pattern, "expected a name or `_`; variables cannot be `mut`");
            match pattern {
                syn::Pat::Ident(name) => name.ident.unraw().to_string(),
                _ => "_".to_owned(),
            }
        });
        if name != "_" && name == self.frame.place {
            self.error(
                pattern,
                format!("a variable cannot hide the parameter `{name}`"),
            );
        }
        name
    }

    /// Makes a name stand for a value.
    pub(super) fn name(&mut self, pattern: &syn::Pat, value: Value) {
        let name = self.binding(pattern);
        if name != "_" {
            self.frame.variables.push((name, value));
        }
    }

    /// Makes a name stand for a new variable of the IR, and gives that variable.
    pub(super) fn bind(&mut self, pattern: &syn::Pat, of: Type) -> String {
        let own = binding(pattern).unwrap_or_else(|| "_".to_owned());
        // In the collective itself, each variable of the IR has one name, so the IR may hide what the source hides.
        let hidden = self
            .frame
            .variables
            .iter()
            .rfind(|(known, _)| *known == own);
        let is_hidden =
            matches!(hidden, Some((_, Value::Scalar(Expr::Variable(name), _))) if *name == own);
        let name = if is_hidden && self.calls.is_empty() {
            own
        } else {
            self.fresh(&own)
        };
        self.name(pattern, Value::Scalar(Expr::Variable(name.clone()), of));
        name
    }

    fn repeat(&mut self, repeat: &syn::ExprForLoop) -> Statement {
        let site = self.site(repeat.for_token.span);
        let (mut start, mut end, mut reversed) = (Expr::Int(0), Expr::Int(0), false);
        // The variable's first value and its step, where the loop only counts the turns.
        let mut stride = None;
        let (range, methods) = unchain(&repeat.expr);
        let mut is_known = matches!(range, syn::Expr::Range(_));
        if let syn::Expr::Range(range) = range {
            (start, end) = self.range(range);
        }
        for call in methods {
            match (&Vec::from_iter(&call.args)[..], &call.turbofish) {
                ([], None) if call.method == "rev" => reversed = !reversed,
                ([step], None) if call.method == "step_by" && stride.is_none() => {
                    // A step below 1 is an error, as a division by zero.
                    let step = binary(BinaryOp::Max, self.int(step), Expr::Int(0));
                    let span = binary(BinaryOp::Sub, end.clone(), start.clone());
                    stride = Some(match std::mem::take(&mut reversed) {
                        true => (
                            binary(BinaryOp::Sub, end, Expr::Int(1)),
                            BinaryOp::Sub,
                            step.clone(),
                        ),
                        false => (start, BinaryOp::Add, step.clone()),
                    });
                    (start, end) = (Expr::Int(0), binary(BinaryOp::DivCeil, span, step));
                }
                _ => is_known = false,
            }
        }
        if !is_known {
            self.error(
                &repeat.expr,
                "expected `a..b` or `a..=b`, perhaps with `.rev()` and `.step_by(n)`",
            );
        }
        let outer = self.scope();
        let turn = stride.is_some().then(|| self.fresh("turn"));
        let own = self.bind(&repeat.pat, Type::Int);
        let mut body = Vec::new();
        if let Some(((first, direction, step), turn)) = stride.zip(turn.clone()) {
            let value = binary(
                direction,
                first,
                binary(BinaryOp::Mul, Expr::Variable(turn), step),
            );
            body.push(Statement::Let {
                name: own.clone(),
                value,
                site,
            });
        }
        let enclosure = self.enclosure.replace("a loop");
        body.extend(self.block(&repeat.body.stmts));
        self.enclosure = enclosure;
        self.leave(outer);
        Statement::For {
            name: turn.unwrap_or(own),
            start,
            end,
            reversed,
            body,
            site,
        }
    }

    fn concurrently(&mut self, keyword: &Ident, roles: &[&syn::Expr]) -> Statement {
        let site = self.site(keyword.span());
        if !(2..=MAX_ROLES).contains(&roles.len()) {
            self.error(
                keyword,
                format!("`concurrently` takes 2 to {MAX_ROLES} roles"),
            );
        }
        let enclosure = self.enclosure.replace("a role");
        if let Some(enclosure) = enclosure {
            self.error(
                keyword,
                format!("`concurrently` cannot be inside {enclosure}"),
            );
        }
        let roles = roles.iter().map(|role| self.role(role)).collect();
        self.enclosure = enclosure;
        Statement::Concurrently { roles, site }
    }

    fn role(&mut self, role: &syn::Expr) -> Role {
        let Some((_, arguments)) = as_call(role).filter(|(name, _)| *name == "share") else {
            return Role {
                share: 1,
                body: self.branch(role),
            };
        };
        let [share, body] = arguments[..] else {
            self.error(role, "expected `share(weight, role)`");
            return Role {
                share: 1,
                body: Vec::new(),
            };
        };
        let weight = match bare(share) {
            syn::Expr::Lit(syn::ExprLit {
                lit: syn::Lit::Int(weight),
                ..
            }) => weight.base10_parse().unwrap_or(0),
            _ => 0,
        };
        if !(1..=MAX_SHARE).contains(&weight) {
            self.error(share, format!("a share is a number from 1 to {MAX_SHARE}"));
        }
        Role {
            share: weight,
            body: self.branch(body),
        }
    }

    /// Roles run their own outer loops, so nothing can come before or after them.
    fn keep_roles_alone(&mut self, block: &[Statement]) {
        let moves = |statement: &Statement| {
            matches!(
                statement,
                Statement::Transfer(_) | Statement::Concurrently { .. }
            )
        };
        let forks = |statement: &Statement| matches!(statement, Statement::Concurrently { .. });
        let moving = block
            .iter()
            .filter(|statement| find(statement, moves).is_some());
        if self.enclosure.is_none()
            && moving.count() > 1
            && let Some(Statement::Concurrently { site, .. }) =
                block.iter().find_map(|statement| find(statement, forks))
        {
            let message =
                "no primitive may come before or after `concurrently`; move it into a role";
            self.error_at(self.spans[site.0 as usize], message);
        }
    }
}

/// The first wanted statement, among this one and those in its loops and branches.
fn find(statement: &Statement, wanted: fn(&Statement) -> bool) -> Option<&Statement> {
    match statement {
        _ if wanted(statement) => Some(statement),
        Statement::For { body, .. } => body.iter().find_map(|inner| find(inner, wanted)),
        Statement::If {
            then, otherwise, ..
        } => then
            .iter()
            .chain(otherwise)
            .find_map(|inner| find(inner, wanted)),
        _ => None,
    }
}
