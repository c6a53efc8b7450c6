//! Lays out the module's global variables that a kernel uses. They can only be read, so each kernel has its own copy.

use super::Linker;
use super::body::Decoded;
use crate::instruction::TABLE_WINDOW;
use crate::module::Table;
use crate::tokens::{Parsed, Tokens};

impl<'a> Linker<'a> {
    /// The address of a table, which is the same as a global and as a generic one.
    pub(super) fn table_address(&mut self, table: &'a Table) -> Decoded<u64> {
        let name = table.variable.name.as_str();
        if let Some(&address) = self.table_addresses.get(name) {
            return Ok(address);
        }
        let mut end = self.tables.len() as u32;
        let offset = table.variable.place(&mut end) as usize;
        self.tables.resize(end as usize, 0);
        let address = TABLE_WINDOW + offset as u64;
        // Its values may point back at it.
        self.table_addresses.insert(name, address);
        let Some(values) = table.values else {
            return Ok(address);
        };
        let bytes = self
            .initial_bytes(&mut Tokens::new(&self.module.text, values), table)
            .map_err(|error| format!("in `{name}`, {}", error.message))?;
        self.tables[offset..][..bytes.len()].copy_from_slice(&bytes);
        Ok(address)
    }

    fn initial_bytes(&mut self, tokens: &mut Tokens<'a>, table: &Table) -> Parsed<Vec<u8>> {
        let values = match tokens.eat("{") {
            true => tokens.list("}", |tokens| self.initial_value(tokens))?,
            false => vec![self.initial_value(tokens)?],
        };
        let len = table.variable.element_len as usize;
        if values.len() * len > table.variable.size as usize {
            return Err(tokens.error("there are too many values"));
        }
        let bytes = |value: u64| value.to_le_bytes().into_iter().take(len);
        Ok(values.into_iter().flat_map(bytes).collect())
    }

    /// An integer, an address such as `generic(name)+8`, or one byte of either, such as `0xFF00(name)`.
    fn initial_value(&mut self, tokens: &mut Tokens<'a>) -> Parsed<u64> {
        let Ok(mut name) = tokens.name() else {
            let number = tokens.integer()?;
            if !tokens.eat("(") {
                return Ok(number);
            }
            let whole = self.initial_value(tokens)?;
            tokens.expect(")")?;
            return Ok((whole & number).unbounded_shr(number.trailing_zeros()));
        };
        if name == "generic" && tokens.eat("(") {
            name = tokens.name()?;
            tokens.expect(")")?;
        }
        let table = self.module.table(name);
        let table =
            table.ok_or_else(|| tokens.error(format_args!("`{name}` is not a global variable")))?;
        let address = self.table_address(table).map_err(|why| tokens.error(why))?;
        let offset = if tokens.eat("+") {
            tokens.integer()?
        } else {
            0
        };
        Ok(address.wrapping_add(offset))
    }
}
