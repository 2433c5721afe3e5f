//! What a function is called, whatever its compiler has made of that.

/// What GCC and LLVM add to the symbols of a function's parts and copies.
const CLONES: [&str; 8] =
    [".cold", ".part.", ".isra.", ".constprop.", ".lto_priv.", ".localalias", ".llvm.", ".__uniq."];

/// Rust's hashes are left out, since they change with the compiler and the checkout.
pub fn demangle(symbol: &[u8]) -> String {
    let symbol = String::from_utf8_lossy(symbol);
    let is_clone = |&at: &usize| {
        let goes_on = |rest: &str| rest.is_empty() || rest.starts_with('.');
        let rests =
            CLONES.iter().filter_map(|clone| Some((clone, symbol[at..].strip_prefix(clone)?)));
        rests.into_iter().any(|(clone, rest)| match clone.ends_with('.') {
            true => rest.starts_with(|next: char| next.is_ascii_digit()),
            false => goes_on(rest),
        })
    };
    let end = symbol.match_indices('.').map(|(at, _)| at).find(is_clone);
    let symbol = &symbol[..end.unwrap_or(symbol.len())];
    if let Ok(name) = rustc_demangle::try_demangle(symbol) {
        return format!("{name:#}");
    }
    // Without that prefix, `f` would be read as the type float.
    let parsed = symbol.starts_with("_Z").then(|| cpp_demangle::Symbol::new(symbol).ok()).flatten();
    parsed.and_then(|parsed| parsed.demangle().ok()).unwrap_or_else(|| symbol.into())
}

/// What `--inside` names: a symbol, or a name with or without its scope, parameters and template
/// arguments.
pub struct Wanted(pub String);

impl Wanted {
    pub fn matches(&self, symbol: &[u8]) -> bool {
        let bare = without_brackets(&self.0);
        let last = bare.rsplit("::").next().unwrap_or_default();
        // Demangling takes long, and every scheme spells an identifier out.
        let is_spelt = last.chars().all(|letter| letter == '_' || letter.is_ascii_alphanumeric());
        if is_spelt
            && !last.starts_with("operator")
            && !String::from_utf8_lossy(symbol).contains(last)
        {
            return false;
        }
        let ends_with_it = |name: &str| {
            let scope = name.strip_suffix(&self.0);
            scope.is_some_and(|scope| {
                scope.is_empty() || scope.ends_with("::") || scope.ends_with(' ')
            })
        };
        let name = demangle(symbol);
        // Rust calls a method of a trait `<Type as Trait>::method`.
        let qualified = name.strip_prefix('<').and_then(|name| name.rsplit_once(">::"));
        let is_method = qualified.is_some_and(|(scopes, method)| {
            scopes
                .split(" as ")
                .any(|scope| ends_with_it(&without_brackets(&format!("{scope}::{method}"))))
        });
        symbol == self.0.as_bytes()
            || is_method
            || ends_with_it(&name)
            || name.rfind('(').is_some_and(|at| ends_with_it(&name[..at]))
            || ends_with_it(
                without_brackets(&name).trim_end_matches(" const").trim_end_matches("::"),
            )
    }
}

fn without_brackets(name: &str) -> String {
    let mut depth = 0u32;
    let is_outside = |&letter: &char| {
        depth += u32::from(matches!(letter, '(' | '<'));
        let is_outside = depth == 0;
        depth = depth.saturating_sub(matches!(letter, ')' | '>').into());
        is_outside
    };
    name.chars().filter(is_outside).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_as_the_source_has_them() {
        for (symbol, name) in [
            ("f", "f"),
            ("parse.constprop.0.cold", "parse"),
            ("main.coldStart", "main.coldStart"),
            ("_ZN4tree4Node6insertEi.isra.0", "tree::Node::insert(int)"),
            ("_ZN5bench4work17h0123456789abcdefE.llvm.77", "bench::work"),
            ("_RNvCs1234_5bench4work", "bench::work"),
        ] {
            assert_eq!(demangle(symbol.as_bytes()), name);
        }
    }

    #[test]
    fn inside_takes_a_name_with_or_without_its_trimmings() {
        let matches = |wanted: &str, symbol: &str| Wanted(wanted.into()).matches(symbol.as_bytes());
        let insert = "_ZN4tree4Node6insertEi";
        for wanted in [insert, "insert", "Node::insert", "tree::Node::insert(int)"] {
            assert!(matches(wanted, insert), "{wanted}");
        }
        assert!(matches("sum", "_Z3sumIiET_S0_") && matches("size", "_ZNK4List4sizeEv"));
        let method = "_ZN29_$LT$r..P$u20$as$u20$r..T$GT$3run17h0123456789abcdefE";
        assert!(["run", "P::run", "r::T::run"].iter().all(|wanted| matches(wanted, method)));
        for wanted in ["sert", "Node", "Leaf::insert", "insert(long)"] {
            assert!(!matches(wanted, insert), "{wanted}");
        }
    }
}
