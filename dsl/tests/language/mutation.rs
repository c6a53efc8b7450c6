//! Every small change to a right program is caught.

use roundel_dsl::check;
use roundel_dsl::ir::{BinaryOp, Expr, Peers, Statement, Transfer};

use crate::{RIGHT, definitions};

fn transfers(block: &mut [Statement]) -> Vec<&mut Transfer> {
    let nested = block.iter_mut().map(|statement| match statement {
        Statement::Let { .. } => Vec::new(),
        Statement::For { body, .. } => transfers(body),
        Statement::If {
            then, otherwise, ..
        } => transfers(then)
            .into_iter()
            .chain(transfers(otherwise))
            .collect(),
        Statement::Concurrently { roles, .. } => roles
            .iter_mut()
            .flat_map(|role| transfers(&mut role.body))
            .collect(),
        Statement::Transfer(transfer) => vec![transfer],
    });
    nested.flatten().collect()
}

fn increment(expr: &mut Expr) {
    *expr = Expr::Binary(BinaryOp::Add, expr.clone().into(), Expr::Int(1).into());
}

/// Applies `mutate` to each transfer in turn; it says whether it changed anything.
fn assert_rejected(mutate: impl Fn(&mut Transfer) -> bool) {
    let mut mutants = 0;
    for mut definition in definitions(RIGHT) {
        for index in 0..transfers(&mut definition.program.body).len() {
            let mut mutant = definition.program.clone();
            if mutate(transfers(&mut mutant.body).remove(index)) {
                assert!(check(&mutant).is_err(), "accepted:\n{mutant}");
                mutants += 1;
            }
        }
    }
    assert!(mutants >= 10, "only {mutants} mutants");
}

#[test]
fn a_dropped_transfer() {
    assert_rejected(|transfer| {
        transfer.end = Some(transfer.first.clone());
        true
    });
}

#[test]
fn a_shifted_chunk() {
    assert_rejected(|transfer| {
        // Where a pass has one chunk, every index wraps to it.
        let one_of_many = transfer.first != Expr::Int(0) || transfer.end.is_some();
        increment(&mut transfer.first);
        one_of_many
    });
}

#[test]
fn a_shifted_peer() {
    assert_rejected(|transfer| match &mut transfer.to {
        Peers::List(peers) => peers.first_mut().map(increment).is_some(),
        _ => false,
    });
}

#[test]
fn a_copy_where_a_reduction_belongs() {
    assert_rejected(|transfer| {
        transfer.primitive.inbound.is_some() && transfer.primitive.source.take().is_some()
    });
}

#[test]
fn a_result_that_is_not_stored() {
    assert_rejected(|transfer| {
        let written_by_peer = transfer.primitive.inbound == Some(roundel_dsl::ir::Inbound::Written);
        !written_by_peer && transfer.primitive.target.take().is_some()
    });
}
