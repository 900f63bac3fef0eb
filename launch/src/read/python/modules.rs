//! Finds, parses and follows the script and the modules beside it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use super::calls::{Arguments, ends, is_among};
use super::notebook;
use super::parse::parse;
use super::reader::{MODULES, Reader, Result};
use super::syntax::{Block, Name, Source};
use super::values::{Entry, Id, Object, Shape, Value};
use crate::read::error::LaunchError;
use crate::read::files::Text;
use crate::read::secrets;

/// These are never read, even if a checkout of one is beside the script.
pub(super) const LIBRARIES: &str = "accelerate argparse copy dataclasses datasets deepspeed json logging \
    math os pathlib peft swift sys torch transformers trl types typing unsloth verl vllm wandb \
    yaml";

/// What further modules define is unknown.
pub(super) const MODULES_MAX: usize = 64;

/// How many folders above the script may be its project's root.
pub(super) const ROOTS_ABOVE: usize = 4;

/// The syntax of a script and of the modules that it imports, which each reading shares.
#[derive(Debug)]
pub(super) struct Files {
    pub path: Arc<str>,
    /// The dotted name that it is run by, if it is run as a module.
    pub module: Option<String>,
    /// A script's one block, or a notebook's cells, each with whether it mentions a trainer.
    pub cells: Vec<(std::result::Result<Block, LaunchError>, bool)>,
    imported: Mutex<Imported>,
}

#[derive(Debug, Default)]
struct Imported {
    /// `None` for one that cannot be read, whose names are then unknown.
    modules: BTreeMap<PathBuf, Option<Arc<Block>>>,
    work: Cell<usize>,
    /// Whether any text so far, the script's included, names both TRL and a trainer.
    may_train: bool,
}

impl Imported {
    fn parse(&mut self, source: Source) -> std::result::Result<Block, LaunchError> {
        secrets::remember(&source.text);
        self.may_train |= mentions_trl(&source.text) && source.text.contains("Trainer");
        parse(source, &self.work)
    }
}

pub(super) fn mentions_trl(text: &str) -> bool {
    let mut words = text.split(|c: char| !c.is_alphanumeric());
    words.any(|word| ["trl", "unsloth", "GRPOTrainer", "GRPOConfig"].contains(&word))
}

impl Files {
    pub(super) fn new(path: Arc<str>, module: Option<String>, sources: Vec<Source>) -> Self {
        let mut imported = Imported::default();
        let parsed = |source: Source| {
            let mentions_trainer = source.text.contains("Trainer");
            (imported.parse(source), mentions_trainer)
        };
        let cells = sources.into_iter().map(parsed).collect();
        Self { path, module, cells, imported: imported.into() }
    }

    /// Whether a script that cannot be followed to its end may have built a trainer.
    pub(super) fn may_train(&self) -> bool {
        self.imported.lock().unwrap_or_else(PoisonError::into_inner).may_train
    }

    fn module(&self, path: &Path) -> Option<Arc<Block>> {
        let mut imported = self.imported.lock().unwrap_or_else(PoisonError::into_inner);
        if !imported.modules.contains_key(path) && imported.modules.len() < MODULES_MAX {
            // Reports name a file from the working folder, as they do the script.
            let here = std::env::current_dir().unwrap_or_default();
            let shown = path.strip_prefix(here).unwrap_or(path);
            let parsed = Text::read(shown).and_then(|file| imported.parse(notebook::script(&file)));
            imported.modules.insert(path.to_owned(), parsed.ok().map(Arc::new));
        }
        imported.modules.get(path).cloned().flatten()
    }

    fn folder(&self) -> PathBuf {
        let path = Path::new(&*self.path);
        let path = std::path::absolute(path).unwrap_or(path.to_owned());
        path.parent().map(Path::to_owned).unwrap_or_default()
    }
}

/// The file of the module whose path, without an ending, is `stem`. A folder is a module too.
fn module_at(stem: &Path) -> Option<PathBuf> {
    let files = [stem.join("__init__.py"), stem.with_extension("py")];
    files.into_iter().find(|file| file.is_file()).or(stem.is_dir().then(|| stem.to_owned()))
}

impl Reader<'_> {
    /// Follows the script from its first line to its last.
    pub(super) fn run_main(&mut self) -> Result<Value> {
        let files = self.files;
        let name = files.module.as_deref().unwrap_or("__main__");
        self.scope = self.new_module(name, Path::new(&*files.path), files.folder());
        self.set(self.scope, "__name__", Value::text("__main__"));
        for (cell, mentions_trainer) in &files.cells {
            match cell {
                Ok(block) => drop(self.block(block)?),
                // A notebook is run cell by cell, so what follows its training cannot undo that.
                Err(_) if !mentions_trainer && self.findings.has_trained() => {}
                Err(error) => return Err(error.clone().into()),
            }
        }
        if self.findings.trainers.is_empty() {
            self.run_unused_functions()?;
        }
        Ok(Value::None)
    }

    /// A library that is not followed may call the function that trains, with any arguments.
    fn run_unused_functions(&mut self) -> Result<()> {
        let mut entries = self.object(self.scope).entries.clone();
        entries.reverse();
        entries.sort_by_key(|entry| entry.name() != "main");
        for entry in entries {
            let Value::Function(closure) = &entry.value else { continue };
            let function = &closure.function;
            let is_unused = !self.called.contains_key(&(Arc::as_ptr(function) as usize));
            let may_train = entry.name() == "main" || function.span.text().contains("Trainer(");
            if is_unused && may_train && function.span.source.path == self.files.path {
                let mut cause = function.span.cause();
                cause.source = format!("{}(…)", function.name);
                self.span = function.span.clone();
                self.call(&entry.value, &Arguments { open: Some(cause), ..Arguments::default() })?;
                if !self.findings.trainers.is_empty() {
                    self.assume(&format!(
                        "something that is not followed calls `{}`",
                        function.name
                    ));
                    break;
                }
            }
        }
        Ok(())
    }

    fn new_module(&mut self, name: &str, file: &Path, folder: PathBuf) -> Id {
        let at = self.at();
        let entries = vec![
            Entry::new("__name__", Value::text(name), &at),
            Entry::new("__file__", Value::text(file.to_string_lossy()), &at),
        ];
        self.add(Object { entries, ..Object::new(Shape::Module { name: name.into(), folder }) })
    }

    pub(super) fn import(&mut self, module: &str, alias: Option<&str>) -> Result<()> {
        let whole = self.find_module(module)?;
        match alias {
            Some(alias) => self.bind(alias, whole),
            None => {
                let top = self.find_module(ends(module).0)?;
                self.bind(ends(module).0, top);
            }
        }
        Ok(())
    }

    pub(super) fn import_from(&mut self, module: &str, names: &[(Name, Name)]) -> Result<()> {
        let found = self.find_module(module)?;
        for (name, alias) in names {
            let value = self.attribute(&found, name)?;
            self.bind(alias, value);
        }
        if let Some(all) = self.object_of(&found).filter(|_| names.is_empty()) {
            for entry in all.entries.iter().filter(|entry| !entry.name().starts_with('_')) {
                self.bind(entry.name(), entry.value.clone());
                self.check_work()?;
            }
        } else if names.is_empty() && !is_among(LIBRARIES, ends(module).0) {
            // A module of settings that is not here may replace any of the script's own.
            let cause = self.span.cause();
            for entry in &self.object(self.scope).entries {
                if entry.value.printed().is_some() && !entry.name().starts_with('_') {
                    self.bind(entry.name(), Value::unknown_text(cause.clone()));
                }
            }
        }
        Ok(())
    }

    pub(super) fn find_module(&mut self, name: &str) -> Result<Value> {
        self.note_import(name);
        let absolute = name.trim_start_matches('.');
        let is_library = absolute == name && is_among(LIBRARIES, ends(name).0);
        if is_library {
            return Ok(Value::Imported(name.into()));
        }
        self.spend(2_000);
        let roots = match (name.len() - absolute.len(), &self.object(self.module()).shape) {
            (0, _) => self.roots(),
            (dots, Shape::Module { folder, .. }) => {
                folder.ancestors().skip(dots - 1).take(1).map(Path::to_owned).collect()
            }
            _ => Vec::new(),
        };
        let stem = absolute.replace('.', "/");
        if let Some(written) = self.run.companions.written.get(&format!("{stem}.py")) {
            let source = written.as_ref().map(|text| Text::new(format!("{stem}.py").into(), text));
            let block = source.and_then(|file| parse(notebook::script(&file), &self.work).ok());
            return self.run_module(absolute, Path::new(&stem), |_| block.map(Arc::new));
        }
        let found: Vec<PathBuf> =
            roots.iter().filter_map(|root| module_at(&root.join(&stem))).collect();
        match found.iter().min_by_key(|path| path.is_dir()) {
            Some(path) => self.load_module(absolute, path),
            None => {
                self.risks += 1;
                Ok(Value::Imported(absolute.into()))
            }
        }
    }

    /// Where Python would look, and where a project that is installed has its packages.
    fn roots(&self) -> Vec<PathBuf> {
        let folder = self.files.folder();
        let mut roots = vec![folder.clone()];
        roots.extend(self.findings.searched.iter().cloned());
        let listed =
            self.variable("PYTHONPATH").and_then(|path| path.printed()).unwrap_or_default();
        roots.extend(
            listed
                .split(':')
                .take(16)
                .filter(|it| !it.is_empty())
                .filter_map(|it| self.run.locate(it)),
        );
        for above in folder.ancestors().take(ROOTS_ABOVE + 1).filter(|it| it.parent().is_some()) {
            roots.extend([above.to_owned(), above.join("src")]);
            if ["pyproject.toml", "setup.py", ".git"].iter().any(|sign| above.join(sign).exists()) {
                return roots;
            }
        }
        // Outside a project, only the package that the script lies in counts.
        let outside = folder.ancestors().find(|above| !above.join("__init__.py").is_file());
        roots.retain(|root| {
            !folder.starts_with(root.parent().unwrap_or(root))
                || *root == folder
                || self.findings.searched.contains(root)
        });
        roots.extend(outside.map(Path::to_owned).into_iter().chain(std::env::current_dir().ok()));
        roots
    }

    fn load_module(&mut self, name: &str, path: &Path) -> Result<Value> {
        self.run_module(name, path, |files| {
            if path.is_dir() { Some(Arc::default()) } else { files.module(path) }
        })
    }

    fn run_module(
        &mut self,
        name: &str,
        path: &Path,
        block: impl FnOnce(&Files) -> Option<Arc<Block>>,
    ) -> Result<Value> {
        let key = path.to_string_lossy();
        if let Some(loaded) = self.object(MODULES).get(&key) {
            return Ok(loaded);
        }
        let Some(block) = block(self.files) else {
            self.warn(&format!("{key} cannot be read, so what it defines is unknown"));
            return Ok(Value::Imported(name.into()));
        };
        let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
        let id = self.new_module(name, path, folder.to_owned());
        self.set(MODULES, &key, Value::Object(id));
        self.within(id, |reader| reader.block(&block))?;
        Ok(Value::Object(id))
    }

    /// A variable of a module, or else a module of its package.
    pub(super) fn module_attribute(&mut self, id: Id, attribute: &str) -> Result<Value> {
        let module = self.object(id);
        let (None, Shape::Module { name, folder }) = (module.get(attribute), &module.shape) else {
            return Ok(module.get(attribute).unwrap_or(Value::None));
        };
        self.spend(2_000);
        let name = format!("{name}.{attribute}");
        let is_name = attribute.chars().all(|c| c.is_alphanumeric() || c == '_');
        match module_at(&folder.join(attribute)).filter(|_| is_name) {
            Some(path) => self.load_module(&name, &path),
            None => Ok(Value::Imported(name.into())),
        }
    }
}
