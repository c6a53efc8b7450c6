//! Lowers the IR to a Rust function that issues its primitives. The GPU and the CPU both run this function.

use proc_macro2::{Literal, TokenStream};
use quote::{format_ident, quote};
use roundel_dsl::OneWayTurn;
use roundel_dsl::ir::{
    BinaryOp, Expr, Fact, MAX_ROLES, Peers, Primitive, Program, Statement, Transfer, UnaryOp,
};

/// A unit struct `Body` that implements `Schedule`. The device crate must be in scope as `device`.
pub fn lower(program: &Program) -> TokenStream {
    let roles = Literal::usize_unsuffixed(most_roles(&program.body));
    let shares = shares(&program.body);
    let alone = share_array(&[1]);
    let pass = block(&program.body);
    quote! {
        #[allow(unused_imports)]
        use device::{integer, schedule::*};

        pub struct Body;

        #[allow(unused, non_snake_case, arithmetic_overflow, clippy::all)]
        impl Schedule for Body {
            const ROLES: usize = #roles;

            #[inline(always)]
            fn shares(at: &impl Place) -> [u32; MAX_ROLES] {
                #shares
                #alone
            }

            #[inline(always)]
            fn pass(role: u32, at: &impl Place, run: &mut impl Primitives) {
                #pass
            }
        }
    }
}

fn most_roles(body: &[Statement]) -> usize {
    let of = |statement: &Statement| match statement {
        Statement::Concurrently { roles, .. } => roles.len(),
        Statement::If {
            then, otherwise, ..
        } => most_roles(then).max(most_roles(otherwise)),
        _ => 1,
    };
    body.iter().map(of).max().unwrap_or(1)
}

/// The branches of the body that lead to a `concurrently`, each returning its shares.
fn shares(body: &[Statement]) -> TokenStream {
    if most_roles(body) == 1 {
        return TokenStream::new();
    }
    let of = |current: &Statement| match current {
        Statement::Let { .. } => statement(current),
        Statement::If {
            condition,
            then,
            otherwise,
            ..
        } => branch(condition, shares(then), shares(otherwise)),
        Statement::Concurrently { roles, .. } => {
            let array = share_array(&roles.iter().map(|role| role.share).collect::<Vec<_>>());
            quote!(return #array;)
        }
        Statement::For { .. } | Statement::Transfer(_) => TokenStream::new(),
    };
    body.iter().map(of).collect()
}

fn share_array(shares: &[u32]) -> TokenStream {
    let padded =
        (0..MAX_ROLES).map(|role| Literal::u32_unsuffixed(shares.get(role).copied().unwrap_or(0)));
    quote!([#(#padded),*])
}

fn block(body: &[Statement]) -> TokenStream {
    body.iter().map(statement).collect()
}

fn statement(statement: &Statement) -> TokenStream {
    match statement {
        Statement::Let { name, value, .. } => {
            let (name, value) = (variable(name), expr(value));
            quote!(let #name = #value;)
        }
        Statement::For {
            name,
            start,
            end,
            reversed,
            body,
            ..
        } => {
            if !reversed && let Some(turn) = OneWayTurn::of(body) {
                let (lets, chunk, rank) = (
                    block(turn.lets),
                    expr(&turn.transfer.first),
                    expr(turn.rank),
                );
                let primitive = primitive(&turn.transfer.primitive);
                let (name, start, end) = (variable(name), expr(start), expr(end));
                // Only a kernel itself can read its parameter, as a turn may.
                let turn = quote!(#[inline(always)] |#name: i32| { #lets (#chunk, #rank) });
                return quote!(run.each(#primitive, #start, #end, #turn););
            }
            let (name, start, end, body) =
                (variable(name), operand(start), operand(end), block(body));
            if *reversed {
                quote!(for #name in (#start..#end).rev() { #body })
            } else {
                quote!(for #name in #start..#end { #body })
            }
        }
        Statement::If {
            condition,
            then,
            otherwise,
            ..
        } => branch(condition, block(then), block(otherwise)),
        Statement::Concurrently { roles, .. } => {
            let numbers = (0..roles.len()).map(Literal::usize_unsuffixed);
            let bodies = roles.iter().map(|role| block(&role.body));
            quote!(match role { #(#numbers => { #bodies })* _ => {} })
        }
        Statement::Transfer(found) => transfer(found),
    }
}

fn branch(condition: &Expr, then: TokenStream, otherwise: TokenStream) -> TokenStream {
    let condition = expr(condition);
    if otherwise.is_empty() {
        quote!(if #condition { #then })
    } else {
        quote!(if #condition { #then } else { #otherwise })
    }
}

fn transfer(transfer: &Transfer) -> TokenStream {
    let (primitive, first) = (primitive(&transfer.primitive), expr(&transfer.first));
    let (from, to) = (peers(&transfer.from), peers(&transfer.to));
    let stride = transfer.stride.as_ref().map_or(quote!(1), expr);
    match transfer.end.as_ref().map(expr) {
        None => quote!(run.transfer(#primitive, Chunks::one(#first), #from, #to);),
        Some(end) => quote!({
            let (first, end) = (#first, #end);
            if first < end {
                run.transfer(#primitive, Chunks::between(first, end, #stride), #from, #to);
            }
        }),
    }
}

fn primitive(primitive: &Primitive) -> TokenStream {
    /// The device crate's enums have the same variants as the IR's.
    fn part(kind: &str, value: Option<impl std::fmt::Debug>) -> TokenStream {
        let Some(value) = value else {
            return quote!(None);
        };
        let (kind, variant) = (
            format_ident!("{kind}"),
            format_ident!("{}", format!("{value:?}")),
        );
        quote!(Some(#kind::#variant))
    }
    let inbound = part("Inbound", primitive.inbound);
    let source = part("Buffer", primitive.source);
    let target = part("Buffer", primitive.target);
    let outbound = part("Outbound", primitive.outbound);
    let wide = primitive.wide;
    quote!(Primitive { inbound: #inbound, source: #source, target: #target, outbound: #outbound, wide: #wide })
}

fn peers(peers: &Peers) -> TokenStream {
    match peers {
        Peers::List(ranks) if ranks.is_empty() => quote!([0; 0]),
        Peers::List(ranks) => {
            let ranks = ranks.iter().map(expr);
            quote!([#(#ranks),*])
        }
        Peers::Range(start, end) => {
            let (start, end) = (expr(start), expr(end));
            quote!(Between(#start, #end))
        }
        Peers::Children => quote!(Children(at)),
        Peers::Others => quote!(Others::of(at)),
        Peers::OthersIn(start, end) => {
            let (start, end) = (expr(start), expr(end));
            quote!(Around(at.rank(), Between(#start, #end)))
        }
        Peers::Local(start, end) => {
            let (start, end) = (expr(start), expr(end));
            quote!(Local(at, Between(#start, #end)))
        }
        Peers::Rail(start, end) => {
            let (start, end) = (expr(start), expr(end));
            quote!(Rail(at, Between(#start, #end)))
        }
        Peers::Second(ranks) => {
            let ranks = self::peers(ranks);
            quote!(Second(#ranks))
        }
        Peers::Network => quote!(Peer::Network),
        Peers::Switch => quote!(Peer::Switch),
        Peers::SwitchOf(local) => {
            let local = expr(local);
            quote!(Peer::switch_of(at, #local))
        }
    }
}

/// The author's name, changed where it could meet a name of the generated code.
fn variable(name: &str) -> TokenStream {
    let bare = name.trim_start_matches("r#");
    if bare == "_" {
        return quote!(_);
    }
    let is_safe = syn::parse_str::<syn::Ident>(bare).is_ok()
        && bare.starts_with(|first: char| first.is_ascii_lowercase())
        && !bare.ends_with('_')
        && !["at", "run", "role", "first", "end", "gen"].contains(&bare);
    let name = format_ident!("{bare}{}", if is_safe { "" } else { "_" });
    quote!(#name)
}

/// An expression that is safe beside an operator.
fn operand(value: &Expr) -> TokenStream {
    let tokens = expr(value);
    let is_compound = match value {
        Expr::Binary(op, ..) => infix(*op).is_ok(),
        Expr::If(..) | Expr::Int(..0) => true,
        _ => false,
    };
    if is_compound {
        quote!((#tokens))
    } else {
        tokens
    }
}

fn expr(value: &Expr) -> TokenStream {
    match value {
        Expr::Int(value) => {
            let literal = Literal::i32_unsuffixed(*value);
            quote!(#literal)
        }
        Expr::Bool(value) => quote!(#value),
        Expr::Variable(name) => variable(name),
        Expr::Fact(fact) => {
            let method = format_ident!("{}", fact_method(*fact));
            quote!(at.#method())
        }
        Expr::Unary(op, inner) => {
            let (tight, inner) = (operand(inner), expr(inner));
            match op {
                UnaryOp::Neg => quote!(-#tight),
                UnaryOp::Not => quote!(!#tight),
                UnaryOp::Ilog2 => quote!(integer::ilog2(#inner)),
                UnaryOp::IsPowerOfTwo => quote!(integer::is_power_of_two(#inner)),
                UnaryOp::NextPowerOfTwo => quote!(integer::next_power_of_two(#inner)),
                UnaryOp::Abs => quote!(i32::wrapping_abs(#inner)),
                UnaryOp::Isqrt => quote!(i32::cast_unsigned(#inner).isqrt().cast_signed()),
                UnaryOp::TrailingZeros => quote!(i32::trailing_zeros(#inner).cast_signed()),
                UnaryOp::CountOnes => quote!(i32::count_ones(#inner).cast_signed()),
                UnaryOp::RankAt => quote!(at.rank_at(#inner)),
                UnaryOp::IndexOf => quote!(at.index_of(#inner)),
            }
        }
        Expr::Binary(op, left, right) => match infix(*op) {
            Ok(symbol) => {
                let (left, right) = (operand(left), operand(right));
                quote!(#left #symbol #right)
            }
            Err(function) => {
                let (left, right) = (expr(left), expr(right));
                quote!(#function(#left, #right))
            }
        },
        Expr::If(condition, then, otherwise) => branch(condition, expr(then), expr(otherwise)),
    }
}

/// The operator's symbol, or else the function that stands for it.
fn infix(op: BinaryOp) -> Result<TokenStream, TokenStream> {
    Ok(match op {
        BinaryOp::Add => quote!(+),
        BinaryOp::Sub => quote!(-),
        BinaryOp::Mul => quote!(*),
        BinaryOp::BitAnd => quote!(&),
        BinaryOp::BitOr => quote!(|),
        BinaryOp::BitXor => quote!(^),
        BinaryOp::Shl => quote!(<<),
        BinaryOp::Shr => quote!(>>),
        BinaryOp::Eq => quote!(==),
        BinaryOp::Ne => quote!(!=),
        BinaryOp::Lt => quote!(<),
        BinaryOp::Le => quote!(<=),
        BinaryOp::Gt => quote!(>),
        BinaryOp::Ge => quote!(>=),
        BinaryOp::And => quote!(&&),
        BinaryOp::Or => quote!(||),
        BinaryOp::Div => return Err(quote!(integer::div)),
        BinaryOp::Rem => return Err(quote!(integer::rem)),
        BinaryOp::Pow => return Err(quote!((|a: i32, b: i32| a.wrapping_pow(b as u32)))),
        BinaryOp::DivCeil => return Err(quote!((|a: i32, b: i32| -integer::div(-a, b)))),
        BinaryOp::ReverseLowBits => {
            return Err(quote!(
                (|a: i32, b: i32| ((a as u32).reverse_bits() >> 1 >> (31 - b)) as i32)
            ));
        }
        BinaryOp::Min => return Err(quote!(i32::min)),
        BinaryOp::Max => return Err(quote!(i32::max)),
        BinaryOp::RankOf => return Err(quote!(at.rank_of)),
    })
}

fn fact_method(fact: Fact) -> &'static str {
    match fact {
        Fact::Rank => "rank",
        Fact::Len => "len",
        Fact::Root => "root",
        Fact::Node => "node",
        Fact::Nodes => "nodes",
        Fact::LocalRank => "local_rank",
        Fact::LocalLen => "local_len",
        Fact::EvenNodes => "even_nodes",
        Fact::Packed => "packed",
        Fact::Index => "index",
        Fact::Next => "next",
        Fact::Prev => "prev",
        Fact::Parent => "parent",
        Fact::HasParent => "has_parent",
        Fact::HasChildren => "has_children",
    }
}
