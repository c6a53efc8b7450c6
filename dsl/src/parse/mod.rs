//! Turns Rust syntax into the IR, gathering every error.

mod compose;
mod declaration;
mod expression;
mod helper;
mod items;
mod peers;
mod position;
mod signature;
mod statement;
mod tokens;
mod transfer;
mod value;

use std::fmt::Display;
use std::rc::Rc;

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::{Attribute, Ident, Visibility};

use crate::check::{Report, check};
use crate::ir::{Collective, Expr, Fact, Program, Shape, Site};
pub use items::Items;
pub use tokens::Marked;

/// The most errors reported for one collective.
const MAX_ERRORS: usize = 100;

/// A function marked `#[collective]`.
#[derive(Clone)]
pub struct Definition {
    /// Its algorithm.
    pub program: Program,
    /// The function's name.
    pub ident: Ident,
    /// The function's visibility.
    pub visibility: Visibility,
    /// The function's attributes, all but `#[collective]`.
    pub attributes: Vec<Attribute>,
    /// Whether it is to have no GPU kernels.
    pub cpu_only: bool,
    /// Whether it runs only if it is forced, or if a call's summation needs what it offers.
    pub on_request: bool,
    /// The constants of its module that it uses, and the values that it took them to have.
    pub constants: Vec<(String, Expr)>,
    spans: Vec<Span>,
}

impl Definition {
    /// Where a site of the program is in the source.
    pub fn span(&self, site: Site) -> Span {
        let span = self.spans.get(site.0 as usize);
        span.copied().unwrap_or_else(|| self.ident.span())
    }

    /// Runs the checker, and points its error at the source.
    pub fn check(&self) -> syn::Result<Report> {
        check(&self.program).map_err(|error| syn::Error::new(self.span(error.site), error))
    }
}

impl std::fmt::Debug for Definition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Definition")
            .field("program", &self.program)
            .field("cpu_only", &self.cpu_only)
            .field("on_request", &self.on_request)
            .finish_non_exhaustive()
    }
}

/// Parses the arguments of a `#[collective(..)]` and the function that it marks, which may use its module's items.
pub fn function(
    attr: TokenStream,
    item: TokenStream,
    module: Rc<Items>,
) -> syn::Result<Definition> {
    tokens::bound_depth(&attr)?;
    tokens::bound_depth(&item)?;
    let function: syn::ItemFn = syn::parse2(item)?;
    let signature = signature::parse(attr, &function)?;
    let mut parser = Parser {
        collective: signature.collective,
        pairwise: signature.pairwise && signature.collective.reduces(),
        shape: signature.shape,
        root: signature
            .collective
            .is_rooted()
            .then_some(Expr::Fact(Fact::Root)),
        chunks: Expr::Int(1),
        group: None,
        frame: Frame {
            place: signature.place,
            variables: Vec::new(),
            scopes: vec![module],
            origin: None,
        },
        calls: Vec::new(),
        live: Vec::new(),
        depth: 0,
        length: 0,
        in_declaration: false,
        in_promise: false,
        enclosure: None,
        constants: Vec::new(),
        spans: Vec::new(),
        errors: signature.errors,
    };
    let program = Program {
        exact_only: signature.exact_only,
        pairwise: parser.pairwise,
        out_of_place_only: signature.out_of_place_only && !signature.collective.permutes(),
        ..parser.program(signature.name, signature.collective, &function)
    };
    gather(parser.errors)?;
    Ok(Definition {
        program,
        ident: function.sig.ident,
        visibility: function.vis,
        attributes: function.attrs,
        cpu_only: signature.cpu_only,
        on_request: signature.on_request,
        constants: parser.constants,
        spans: parser.spans,
    })
}

/// Parses every function marked `#[collective]` in a Rust file, in order, except within macros.
///
/// The rest of the file need only split into Rust's tokens: judging it is the compiler's job.
pub fn file(source: &str) -> syn::Result<Vec<syn::Result<Definition>>> {
    let parse = |Marked {
                     span,
                     arguments,
                     item,
                     module,
                 }| match arguments.is_empty() {
        true => Err(syn::Error::new(span, signature::NAME_THE_COLLECTIVE)),
        false => function(arguments, item, module),
    };
    Ok(marked(source, "collective")?
        .into_iter()
        .map(parse)
        .collect())
}

/// Finds the items of a Rust file that have an attribute, as [`file`] does.
pub fn marked(source: &str, attribute: &str) -> syn::Result<Vec<Marked>> {
    Ok(tokens::marked_items(lex(source)?, attribute, true, false))
}

/// What is around an attribute macro's item.
pub enum Surroundings {
    /// A module, with these items.
    Module(Rc<Items>),
    /// Another macro, where [`file`] does not look.
    Macro,
}

/// What is around the attribute that starts at a line and column of a file, both counted from 1.
pub fn surroundings(source: &str, line: usize, column: usize) -> Option<Surroundings> {
    // A macro that splits text into tokens learns no places, so a mark finds the attribute again.
    const MARK: &str = "roundel_is_here";
    let source = source.strip_prefix('\u{feff}').unwrap_or(source);
    let lines = source.split_inclusive('\n').take(line.checked_sub(1)?);
    let start: usize = lines.map(str::len).sum();
    let (offset, _) = source[start..].char_indices().nth(column.checked_sub(1)?)?;
    let (before, after) = source.split_at(start + offset);
    let stream = lex(&format!("{before}#[{MARK}]{after}")).ok()?;
    let find =
        |within_macros| tokens::marked_items(stream.clone(), MARK, false, within_macros).pop();
    let in_module = find(false).map(|marked| Surroundings::Module(marked.module));
    in_module.or_else(|| find(true).map(|_| Surroundings::Macro))
}

fn lex(source: &str) -> syn::Result<TokenStream> {
    let source = source.strip_prefix('\u{feff}').unwrap_or(source);
    source.replace("\r\n", "\n").parse().map_err(|error: proc_macro2::LexError| {
        let message = "this is not valid Rust: a delimiter, quote or comment is unbalanced, or a character is stray";
        syn::Error::new(error.span(), message)
    })
}

fn gather(errors: Vec<syn::Error>) -> syn::Result<()> {
    let all = errors.into_iter().reduce(|mut all, error| {
        all.combine(error);
        all
    });
    all.map_or(Ok(()), Err)
}

/// The state of lowering one body. After an error it goes on with a placeholder, to find the others.
struct Parser {
    collective: Collective,
    pairwise: bool,
    /// This and the next three are those of the innermost collective, where one runs another.
    shape: Shape,
    root: Option<Expr>,
    chunks: Expr,
    group: Option<compose::Group>,
    frame: Frame,
    /// The items that are being written out.
    calls: Vec<String>,
    /// The IR's variables that are in scope, in all frames.
    live: Vec<String>,
    /// How many expressions enclose the present one.
    depth: usize,
    /// The statements, operators and operands so far.
    length: usize,
    /// Whether only shared facts may be used.
    in_declaration: bool,
    /// Whether the facts of a ring or a tree are out of bounds.
    in_promise: bool,
    /// The loop or role that the present statement is in.
    enclosure: Option<&'static str>,
    constants: Vec<(String, Expr)>,
    spans: Vec<Span>,
    errors: Vec<syn::Error>,
}

/// What the present function or constant can name.
struct Frame {
    /// The name of its parameter that is a shape.
    place: String,
    variables: Vec<(String, value::Value)>,
    scopes: Vec<Rc<Items>>,
    /// Where its errors point, if they cannot point into it.
    origin: Option<items::Origin>,
}

impl Parser {
    fn site(&mut self, span: Span) -> Site {
        let origin = self.frame.origin.as_ref();
        self.spans.push(origin.map_or(span, |origin| origin.span));
        Site(self.spans.len() as u32 - 1)
    }

    fn error(&mut self, tokens: impl ToTokens, message: impl Display) {
        self.report(syn::Error::new_spanned(tokens, message));
    }

    fn error_at(&mut self, span: Span, message: impl Display) {
        self.report(syn::Error::new(span, message));
    }

    /// A mistake in a helper is reported once, however often that is used.
    fn report(&mut self, error: syn::Error) {
        let error = match &self.frame.origin {
            Some(origin) => syn::Error::new(origin.span, format!("in `{}`, {error}", origin.name)),
            None => error,
        };
        let key = |error: &syn::Error| format!("{:?} {error}", error.span());
        let own = key(&error);
        if self.errors.len() < MAX_ERRORS && !self.errors.iter().any(|earlier| key(earlier) == own)
        {
            self.errors.push(error);
        }
    }
}

/// An expression without the parentheses, or a macro's invisible group, around it.
fn bare(mut expr: &syn::Expr) -> &syn::Expr {
    loop {
        expr = match expr {
            syn::Expr::Paren(inner) => &inner.expr,
            syn::Expr::Group(inner) => &inner.expr,
            _ => return expr,
        };
    }
}

/// The identifier that an expression consists of.
fn as_ident(expr: &syn::Expr) -> Option<&Ident> {
    match bare(expr) {
        syn::Expr::Path(path) if path.qself.is_none() => path.path.get_ident(),
        _ => None,
    }
}

/// The name and arguments of a plain call.
fn as_call(expr: &syn::Expr) -> Option<(&Ident, Vec<&syn::Expr>)> {
    match bare(expr) {
        syn::Expr::Call(call) => Some((as_ident(&call.func)?, call.args.iter().collect())),
        _ => None,
    }
}

/// The call that a chain of methods starts from, and those methods.
fn unchain(expr: &syn::Expr) -> (&syn::Expr, Vec<&syn::ExprMethodCall>) {
    let mut methods = Vec::new();
    let mut start = bare(expr);
    while let syn::Expr::MethodCall(method) = start {
        methods.insert(0, method);
        start = bare(&method.receiver);
    }
    (start, methods)
}

/// Says that a name is unknown, and suggests the nearest known one or else lists them.
fn unknown(kind: &str, name: &str, known: &[impl AsRef<str>]) -> String {
    let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
    let distance = |other: &str| strsim::osa_distance(&name.to_lowercase(), &other.to_lowercase());
    match known.iter().min_by_key(|other| distance(other)) {
        Some(near) if 2 * distance(near) <= name.len() => {
            format!("unknown {kind} `{name}`; did you mean `{near}`?")
        }
        Some(_) => format!(
            "unknown {kind} `{name}`; expected one of `{}`",
            known.join("`, `")
        ),
        None => format!("unknown {kind} `{name}`"),
    }
}
