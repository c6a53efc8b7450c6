//! Symbolic contents of chunks.
//!
//! A value names the rows of the inputs that it holds. Unless the collective permutes, a chunk keeps its index,
//! so a row is just a rank.

use std::collections::BTreeMap;

/// How a chunk of the output is computed from that chunk of the inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Combination {
    /// This rank's input, scaled by its factor. Where the collective permutes, the number is
    /// `rank * chunks + chunk`.
    Input(usize),
    /// The reduction of one primitive, or of several that an accumulator joins.
    Fold {
        /// Combined from left to right. There is only one where it merely passed through an accumulator, and
        /// none in a block that is promised nothing. A switch may take them in any order.
        operands: Vec<Combination>,
        /// Whether floats narrower than `f32` are combined in `f32` and rounded once.
        wide: bool,
    },
}

/// An expression as the program wrote it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Value {
    Input(usize),
    /// An index into [`Values::folds`]. A fold's operands have lower ones.
    Fold(usize),
}

/// An expression up to the commutativity of each operation. Equal forms give equal bits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Form {
    Input(usize),
    Operation(usize),
    /// This fold by a switch, which equals no other.
    Unspecified(usize),
}

struct Fold {
    operands: Vec<Value>,
    wide: bool,
    form: Form,
}

#[derive(Default)]
pub(super) struct Values {
    folds: Vec<Fold>,
    /// Numbers each distinct operation by its operands and whether its result is rounded.
    operations: BTreeMap<(Form, Form, bool), usize>,
}

/// Parts several operands at the largest power of two below their count.
fn halves<T>(operands: &[T]) -> [&[T]; 2] {
    operands
        .split_at(operands.len().next_power_of_two() / 2)
        .into()
}

impl Values {
    /// Combines one or more operands from left to right.
    pub(super) fn fold(&mut self, operands: &[Value], wide: bool) -> Value {
        let mut form = self.form(operands[0]);
        if operands.len() == 1 {
            // Widening and rounding can change a NaN or an infinity. No right program has this operation otherwise.
            form = self.operation(form, form, true);
        }
        for (place, &operand) in operands.iter().enumerate().skip(1) {
            let other = self.form(operand);
            let rounded = !wide || place == operands.len() - 1;
            form = self.operation(form, other, rounded);
        }
        self.folds.push(Fold {
            operands: operands.to_vec(),
            wide,
            form,
        });
        Value::Fold(self.folds.len() - 1)
    }

    /// Combines one or more operands as a balanced tree.
    pub(super) fn fold_pairwise(&mut self, operands: &[Value]) -> Value {
        if let [only] = operands {
            return *only;
        }
        let parts = halves(operands).map(|part| self.fold_pairwise(part));
        self.fold(&parts, false)
    }

    /// Combines operands in an order that nobody knows.
    pub(super) fn fold_unordered(&mut self, operands: &[Value]) -> Value {
        let index = self.folds.len();
        self.folds.push(Fold {
            operands: operands.to_vec(),
            wide: true,
            form: Form::Unspecified(index),
        });
        Value::Fold(index)
    }

    fn operation(&mut self, left: Form, right: Form, rounded: bool) -> Form {
        let next = self.operations.len();
        let operation = (left.min(right), left.max(right), rounded);
        Form::Operation(*self.operations.entry(operation).or_insert(next))
    }

    /// The form of `((x0 + x1) + x2) + ...`, rounded after each operation.
    pub(super) fn rank_order(&mut self, rows: &[usize]) -> Option<Form> {
        let inputs = rows.iter().map(|&row| Form::Input(row));
        inputs.reduce(|form, input| self.operation(form, input, true))
    }

    /// The form of the balanced tree over some inputs, rounded after each operation.
    pub(super) fn balanced(&mut self, rows: &[usize]) -> Option<Form> {
        if let [] | [_] = rows {
            return rows.first().map(|&row| Form::Input(row));
        }
        let [left, right] = halves(rows).map(|part| self.balanced(part));
        Some(self.operation(left?, right?, true))
    }

    /// Whether it is one wide fold of inputs.
    pub(super) fn rounds_once(&self, value: Value) -> bool {
        let Value::Fold(index) = value else {
            return true;
        };
        let Fold {
            operands,
            wide,
            form,
        } = &self.folds[index];
        *wide
            && !matches!(form, Form::Unspecified(_))
            && (operands.iter()).all(|operand| matches!(operand, Value::Input(_)))
    }

    pub(super) fn form(&self, value: Value) -> Form {
        match value {
            Value::Input(rank) => Form::Input(rank),
            Value::Fold(index) => self.folds[index].form,
        }
    }

    /// How many times a value holds each row that it holds at all.
    pub(super) fn contributions(&self, value: Value) -> BTreeMap<usize, usize> {
        let mut counts = BTreeMap::new();
        // Taking the latest fold first visits each once, however often a wrong program reuses it.
        let mut uses = BTreeMap::from([(value, 1_usize)]);
        while let Some((value, times)) = uses.pop_last() {
            match value {
                Value::Input(row) => drop(counts.insert(row, times)),
                Value::Fold(index) => {
                    for &operand in &self.folds[index].operands {
                        let total = uses.entry(operand).or_insert(0);
                        *total = total.saturating_add(times);
                    }
                }
            }
        }
        counts
    }

    pub(super) fn combination(&self, value: Value) -> Combination {
        match value {
            Value::Input(rank) => Combination::Input(rank),
            Value::Fold(index) => {
                let Fold { operands, wide, .. } = &self.folds[index];
                Combination::Fold {
                    operands: operands
                        .iter()
                        .map(|&value| self.combination(value))
                        .collect(),
                    wide: *wide,
                }
            }
        }
    }
}
