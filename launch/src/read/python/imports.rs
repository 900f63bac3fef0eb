//! Tells from their text alone that a script and its imports build no trainer. Most Python files of
//! a repository do not, and searching them costs far less than parsing and following them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::calls::{ends, is_among};
use super::modules::{LIBRARIES, MODULES_MAX, ROOTS_ABOVE};
use crate::read::command::Invocation;
use crate::read::files::Text;

/// With one of these, a file may build a trainer, or import a module that is not named in it.
const SIGNS: [&str; 4] = ["Trainer", "sys.path", "PYTHONPATH", "import_module"];
/// How many words after one `import` are looked for as modules.
const NAMES_MAX: usize = 64;

/// False only if no file that `script` imports, however indirectly, has any of the [`SIGNS`].
pub(super) fn may_reach_trainer(run: &Invocation, script: &Text) -> bool {
    let writes_modules = run.companions.written.keys().any(|name| name.ends_with(".py"));
    if writes_modules || run.environment.get("PYTHONPATH").is_some() {
        return true;
    }
    let path = std::path::absolute(&*script.path).unwrap_or_default();
    let above = path.ancestors().skip(1).take(ROOTS_ABOVE + 1);
    let mut roots: Vec<PathBuf> = above.flat_map(|it| [it.to_owned(), it.join("src")]).collect();
    let outside = path.ancestors().skip(1).find(|it| !it.join("__init__.py").is_file());
    roots.extend(outside.map(Path::to_owned).into_iter().chain(std::env::current_dir().ok()));

    let mut seen = BTreeSet::new();
    let mut waiting = vec![(path, script.content.clone())];
    while let Some((path, text)) = waiting.pop() {
        if SIGNS.iter().any(|sign| text.contains(sign)) {
            return true;
        }
        for statement in text.replace("\\\n", " ").split(['\n', ';']) {
            // A package's attribute may be any module in it.
            match find(&imported_modules(statement), &path, &roots) {
                Found::Package => return true,
                Found::Files(files) => {
                    for file in files.into_iter().filter(|file| seen.insert(file.clone())) {
                        let Ok(text) = Text::read(&file) else { return true };
                        waiting.push((file, text.content));
                    }
                }
            }
            if seen.len() > MODULES_MAX {
                return true;
            }
        }
    }
    false
}

enum Found {
    Package,
    /// Each file that the name may stand for, which is none for a module that is installed.
    Files(Vec<PathBuf>),
}

/// The names in one statement that may be modules: the one after `from`, or else all after `import`.
fn imported_modules(statement: &str) -> Vec<&str> {
    if !statement.contains("import") {
        return Vec::new();
    }
    let is_in_name = |c: char| c.is_alphanumeric() || "_.".contains(c);
    let words: Vec<&str> =
        statement.split(|c| !is_in_name(c)).filter(|it| !it.is_empty()).collect();
    let Some(keyword) = words.iter().position(|word| *word == "import") else { return Vec::new() };
    match words.split_at(keyword) {
        ([.., "from", module], _) => vec![module],
        (_, after) => after.iter().skip(1).take(NAMES_MAX).copied().collect(),
    }
}

fn find(names: &[&str], importer: &Path, roots: &[PathBuf]) -> Found {
    let mut files = Vec::new();
    for &name in names {
        let absolute = name.trim_start_matches('.');
        let beside: Vec<PathBuf> = importer
            .ancestors()
            .nth(name.len() - absolute.len())
            .map(Into::into)
            .into_iter()
            .collect();
        let roots = match absolute == name {
            true if is_among(LIBRARIES, ends(name).0) => continue,
            true => roots,
            false => &beside,
        };
        for stem in roots.iter().map(|root| root.join(absolute.replace('.', "/"))) {
            if stem.is_dir() {
                return Found::Package;
            }
            files.extend(Some(stem.with_extension("py")).filter(|file| file.is_file()));
        }
    }
    Found::Files(files)
}
