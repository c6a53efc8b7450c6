//! A module's outline: its target, variables and functions. Bodies are read when a kernel is asked for.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::tokens::{Parsed, Position, Tokens};
use crate::{Kernel, ParseError, assemble};

/// The major and minor numbers of a `.version`.
pub(crate) type Version = (u32, u32);

/// A parsed module.
pub struct Module {
    pub(crate) text: Arc<str>,
    pub(crate) version: Version,
    target: u32,
    pub(crate) shared: Vec<Variable>,
    tables: Vec<Table>,
    functions: Vec<Function>,
}

pub(crate) struct Function {
    pub name: String,
    pub is_entry: bool,
    pub results: Vec<Variable>,
    pub parameters: Vec<Variable>,
    pub max_threads: u32,
    pub body: Position,
}

/// A global variable.
pub(crate) struct Table {
    pub variable: Variable,
    /// Where its initial values are. Bytes that have none are zeros.
    pub values: Option<Position>,
}

pub(crate) struct Variable {
    pub name: String,
    /// Zero for an array that the launch sizes.
    pub size: u32,
    pub element_len: u32,
    pub align: u32,
}

impl Module {
    /// Reads the text.
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let mut tokens = Tokens::new(text, Position::START);
        let (version, target) = header(&mut tokens)?;
        let mut module = Self {
            text: text.into(),
            version,
            target,
            shared: Vec::new(),
            tables: Vec::new(),
            functions: Vec::new(),
        };
        loop {
            match tokens.peek() {
                "" => break,
                _ if tokens.skip_remark()? => {}
                ".visible" | ".weak" | ".extern" => drop(tokens.take()),
                ".shared" => {
                    tokens.take();
                    module.shared.push(Variable::parse(&mut tokens)?);
                    tokens.expect(";")?;
                }
                ".global" => module.tables.push(Table::parse(&mut tokens)?),
                ".entry" | ".func" => module.functions.extend(Function::parse(&mut tokens)?),
                _ => return Err(tokens.unexpected("a function, or a shared or global variable")),
            }
        }
        match module.repeated_name() {
            Some(name) => Err(tokens.error(format_args!("`{name}` is defined twice"))),
            None => Ok(module),
        }
    }

    /// A name that two of its definitions have. Arrays that the launch sizes are only declared.
    fn repeated_name(&self) -> Option<&str> {
        let sized = self.shared.iter().filter(|variable| variable.size > 0);
        let variables = sized.chain(self.tables.iter().map(|table| &table.variable));
        let functions = self.functions.iter().map(|function| &*function.name);
        let mut seen = FxHashSet::default();
        (variables.map(|variable| &*variable.name).chain(functions))
            .find(|name| !seen.insert(*name))
    }

    /// The major and minor numbers of its `.version`.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The `.target`: 75 for `sm_75`.
    pub fn target(&self) -> u32 {
        self.target
    }

    /// Its entries, in order.
    pub fn entry_names(&self) -> impl Iterator<Item = &str> {
        let entries = self.functions.iter().filter(|function| function.is_entry);
        entries.map(|entry| entry.name.as_str())
    }

    /// The entry of this name, if there is one.
    pub fn entry(&self, name: &str) -> Result<Option<Arc<Kernel>>, ParseError> {
        let entry = self.function(name).filter(|function| function.is_entry);
        entry
            .map(|entry| assemble::kernel(self, entry).map(Arc::new))
            .transpose()
    }

    pub(crate) fn function(&self, name: &str) -> Option<&Function> {
        self.functions.iter().find(|function| function.name == name)
    }

    pub(crate) fn table(&self, name: &str) -> Option<&Table> {
        self.tables.iter().find(|table| table.variable.name == name)
    }
}

/// Reads the opening directives, and gives the version and the target.
fn header(tokens: &mut Tokens) -> Parsed<(Version, u32)> {
    tokens.expect(".version")?;
    let numbers = tokens.peek().split_once('.');
    let version = numbers.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    let version = version.ok_or_else(|| tokens.unexpected("a version such as `7.0`"))?;
    tokens.take();
    tokens.expect(".target")?;
    let digits = tokens.peek().strip_prefix("sm_").unwrap_or_default();
    let target = digits.trim_end_matches(['a', 'f']).parse();
    let target = target.map_err(|_| tokens.unexpected("a target such as `sm_75`"))?;
    tokens.skip_line();
    tokens.expect(".address_size")?;
    tokens.expect("64")?;
    Ok((version, target))
}

impl Function {
    /// Gives nothing for a mere declaration.
    fn parse(tokens: &mut Tokens) -> Parsed<Option<Self>> {
        let is_entry = tokens.take() == ".entry";
        let results = parameters(tokens)?;
        let name = tokens.name()?.to_owned();
        let parameters = parameters(tokens)?;
        let mut max_threads = 1024;
        while tokens.peek().starts_with('.') {
            match tokens.take() {
                ".maxntid" | ".reqntid" => {
                    max_threads = tokens.count()?;
                    while tokens.eat(",") {
                        max_threads = max_threads.saturating_mul(tokens.count()?);
                    }
                }
                ".minnctapersm" | ".maxnreg" => drop(tokens.count()?),
                ".noreturn" => {}
                other => return Err(tokens.error(format_args!("`{other}` is not known"))),
            }
        }
        if tokens.eat(";") {
            return Ok(None);
        }
        let body = tokens.position();
        tokens.skip_block(|_| {})?;
        Ok(Some(Self {
            name,
            is_entry,
            results,
            parameters,
            max_threads,
            body,
        }))
    }
}

fn parameters(tokens: &mut Tokens) -> Parsed<Vec<Variable>> {
    if !tokens.eat("(") {
        return Ok(Vec::new());
    }
    tokens.list(")", |tokens| {
        tokens.expect(".param")?;
        Variable::parse(tokens)
    })
}

impl Table {
    fn parse(tokens: &mut Tokens) -> Parsed<Self> {
        tokens.expect(".global")?;
        let variable = Variable::parse(tokens)?;
        let values = tokens.eat("=").then(|| tokens.position());
        while values.is_some() && !matches!(tokens.peek(), ";" | "") {
            tokens.take();
        }
        tokens.expect(";")?;
        Ok(Self { variable, values })
    }
}

impl Variable {
    /// Reads what follows the state space.
    pub(crate) fn parse(tokens: &mut Tokens) -> Parsed<Self> {
        let stated = if tokens.eat(".align") {
            tokens.count()?
        } else {
            1
        };
        let element = tokens.peek().strip_prefix('.').and_then(type_len);
        let element = element.ok_or_else(|| tokens.unexpected("a type"))?;
        tokens.take();
        // What a pointer promises of its target does not affect its own place.
        if tokens.peek().starts_with(".ptr") {
            while tokens
                .peek()
                .starts_with(|first: char| first == '.' || first.is_ascii_digit())
            {
                tokens.take();
            }
        }
        let name = tokens.name()?.to_owned();
        let count = match tokens.eat("[") {
            true => tokens
                .list("]", Tokens::count)?
                .first()
                .map_or(0, |&count| count),
            false => 1,
        };
        Ok(Self {
            name,
            size: element * count,
            element_len: element,
            align: stated.max(element),
        })
    }

    /// Gives it an offset in a space that so far ends at `end`.
    pub(crate) fn place(&self, end: &mut u32) -> u32 {
        let offset = end.checked_next_multiple_of(self.align).unwrap_or(u32::MAX);
        *end = offset.saturating_add(self.size);
        offset
    }
}

/// The bytes of a type.
pub(crate) fn type_len(name: &str) -> Option<u32> {
    match name {
        "b8" | "u8" | "s8" => Some(1),
        "b16" | "u16" | "s16" | "f16" => Some(2),
        "b32" | "u32" | "s32" | "f32" | "f16x2" => Some(4),
        "b64" | "u64" | "s64" | "f64" => Some(8),
        _ => None,
    }
}
