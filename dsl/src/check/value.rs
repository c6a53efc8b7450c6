//! Symbolic contents of chunks.
//!
//! A primitive keeps a chunk's index, and so does a matched transfer. A value therefore needs to name only
//! the ranks whose inputs it holds.

use std::collections::BTreeMap;

/// How a chunk of the output is computed from that chunk of the inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Combination {
    /// This rank's input, scaled by its factor.
    Input(usize),
    /// One primitive's reduction.
    Fold {
        /// Two or more values, combined from left to right.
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

impl Values {
    /// Combines one or more operands from left to right.
    pub fn fold(&mut self, operands: &[Value], wide: bool) -> Value {
        if let [only] = operands {
            return *only;
        }
        let mut form = self.form(operands[0]);
        for (place, &operand) in operands.iter().enumerate().skip(1) {
            let other = self.form(operand);
            let rounded = !wide || place == operands.len() - 1;
            let next = self.operations.len();
            let operation = (form.min(other), form.max(other), rounded);
            form = Form::Operation(*self.operations.entry(operation).or_insert(next));
        }
        self.folds.push(Fold {
            operands: operands.to_vec(),
            wide,
            form,
        });
        Value::Fold(self.folds.len() - 1)
    }

    pub fn form(&self, value: Value) -> Form {
        match value {
            Value::Input(rank) => Form::Input(rank),
            Value::Fold(index) => self.folds[index].form,
        }
    }

    /// How many times a value holds each rank's input.
    pub fn contributions(&self, value: Value, ranks: usize) -> Vec<usize> {
        let mut counts = vec![0; ranks];
        // Taking the latest fold first visits each once, however often a wrong program reuses it.
        let mut uses = BTreeMap::from([(value, 1_usize)]);
        while let Some((value, times)) = uses.pop_last() {
            match value {
                Value::Input(rank) => counts[rank] = times,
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

    pub fn combination(&self, value: Value) -> Combination {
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
