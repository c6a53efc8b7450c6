//! Edits PTX as it is loaded. Above all, it links a user's code into an algorithm's kernels.
//!
//! The general kernels call weak functions to fold and to encode, and a user's module has a strong one of the same name.
//! An epilogue is a kernel, whose body goes where the algorithm's would return. The result is one module, which loads as
//! any other does. All the modules are normalised PTX.

pub(super) const FOLD: &str = "roundel_fold";
pub(super) const CODE: &str = "roundel_code";
pub(super) const EPILOGUE: &str = "roundel_epilogue";
const END_OF_HEADER: &str = ".address_size 64\n";

fn split(module: &str) -> Result<(&str, &str), &'static str> {
    module
        .split_once(END_OF_HEADER)
        .ok_or("a module has no header")
}

/// The body of a user's module, with its private symbols set apart from any other's.
fn with_prefix(module: &str, prefix: &str) -> Result<String, &'static str> {
    let mut body = String::new();
    for piece in split(module)?
        .1
        .split_inclusive(|letter| !is_in_name(letter))
    {
        // Every private symbol has a `$`.
        if piece.contains('$') {
            body.extend([prefix, "$"]);
        }
        body.push_str(piece);
    }
    Ok(body)
}

/// The module with only some of its kernels. The others would only take time to compile.
pub(super) fn keep(module: &str, is_kept: impl Fn(&str) -> bool) -> String {
    let kept = items(module).filter(|item| item.entry().is_none_or(&is_kept));
    kept.map(|item| item.0).collect()
}

/// One module with the kernels of the first, and the second's definition of a function.
pub(super) fn replace(kernels: &str, user: &str, function: &str) -> Result<String, &'static str> {
    let ((header, kernels), user) = (split(kernels)?, with_prefix(user, function)?);
    let signature = |module| {
        items(module)
            .find(|item| item.is_function(function))
            .map(|found| Vec::from_iter(found.signature()))
    };
    match (signature(kernels), signature(&user)) {
        (Some(weak), Some(strong)) if weak == strong => {}
        (Some(_), Some(_)) => return Err("the two functions have different signatures"),
        _ => return Err("a module lacks the function"),
    }
    let rest = items(kernels).filter(|item| !item.is_function(function));
    Ok([header, END_OF_HEADER, &user]
        .into_iter()
        .chain(rest.map(|item| item.0))
        .collect())
}

/// The module with an epilogue at the end of each kernel, where it reads that kernel's parameter. A thread that has failed
/// exits, and so never comes there.
pub(super) fn append(kernels: &str, epilogue: &str) -> Result<String, &'static str> {
    let ((header, kernels), epilogue) = (split(kernels)?, with_prefix(epilogue, EPILOGUE)?);
    let own = items(&epilogue).find(|item| item.entry() == Some(EPILOGUE));
    let (_, body) =
        (own.and_then(|own| own.0.split_once("\n{"))).ok_or("the epilogue has no kernel")?;
    let mut linked = [header, END_OF_HEADER, &keep(&epilogue, |_| false)].concat();
    for item in items(kernels) {
        let Some((name, open)) = item.entry().zip(item.0.trim_end().strip_suffix('}')) else {
            linked += item.0;
            continue;
        };
        linked += &open.replace("\tret;", "\tbra $epilogue;");
        linked += "$epilogue:\n{";
        linked += &body.replace(&format!("{EPILOGUE}_param_0"), &format!("{name}_param_0"));
        linked += "}\n";
    }
    Ok(linked)
}

/// A module for a driver that cannot read `multimem`. It offers no switch either, so no kernel comes to those instructions.
pub(super) fn without_switch(module: &str) -> String {
    let rewrite = |statement: &str| match statement.find("multimem.") {
        Some(start) => format!("{}trap;", &statement[..start]),
        None => statement.replace(".version 8.2", ".version 7.8"),
    };
    module.split_inclusive(';').map(rewrite).collect()
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "_$.".contains(letter)
}

/// A declaration or a definition at the top of a module.
struct Item<'a>(&'a str);

fn items(mut module: &str) -> impl Iterator<Item = Item<'_>> {
    std::iter::from_fn(move || {
        let (mut depth, mut len) = (0, 0);
        for line in module.split_inclusive('\n') {
            len += line.len();
            depth += line.matches('{').count() as isize - line.matches('}').count() as isize;
            if depth == 0 && line.trim_end().ends_with([';', '}']) {
                break;
            }
        }
        let item;
        (item, module) = module.split_at(len);
        (len > 0).then_some(Item(item))
    })
}

impl<'a> Item<'a> {
    /// The words before its body.
    fn head(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let head = self.0.split(['{', ';']).next().unwrap_or_default();
        head.split(|letter| !is_in_name(letter))
            .filter(|word| !word.is_empty())
    }

    /// A function's result, name and parameters, without its linkage.
    fn signature(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.head().skip_while(|&word| word != ".func")
    }

    fn is_function(&self, name: &str) -> bool {
        self.signature().any(|word| word == name)
    }

    /// Its name, if it is a kernel.
    fn entry(&self) -> Option<&'a str> {
        self.head().skip_while(|&word| word != ".entry").nth(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNELS: &str = "\
.address_size 64
.weak .func (.param .b64 result) roundel_fold
(.param .b64 left)
;
.global .b8 $constant[2] = {1, 2};
.visible .entry sum_any()
{
\t{ call.uni (retval0), roundel_fold, (param0); }
}
.visible .entry sum_f32()
{
}
.weak .func (.param .b64 result) roundel_fold(.param .b64 left)
{
\tbuilt_in;
}
";
    const REDUCTION: &str = "\
.address_size 64
.global .b8 $constant[1] = {3};
.visible .func (.param .b64 result) roundel_fold(.param .b64 left)
{
\tmov.b64 %rd1, $constant;
}
";

    #[test]
    fn the_users_fold_replaces_the_weak_one_and_keeps_its_own_symbols() {
        let expected = "\
.address_size 64
.global .b8 roundel_fold$$constant[1] = {3};
.visible .func (.param .b64 result) roundel_fold(.param .b64 left)
{
\tmov.b64 %rd1, roundel_fold$$constant;
}
.global .b8 $constant[2] = {1, 2};
.visible .entry sum_any()
{
\t{ call.uni (retval0), roundel_fold, (param0); }
}
";
        let general = keep(KERNELS, |name| name == "sum_any");
        assert_eq!(replace(&general, REDUCTION, FOLD).as_deref(), Ok(expected));
    }

    #[test]
    fn a_fold_that_is_missing_or_does_not_fit_is_refused() {
        let narrow = replace(KERNELS, &REDUCTION.replace(".b64 left", ".b32 left"), FOLD);
        assert_eq!(narrow, Err("the two functions have different signatures"));
        let missing = replace(KERNELS, &REDUCTION.replace(FOLD, "other"), FOLD);
        assert_eq!(missing, Err("a module lacks the function"));
    }
}
