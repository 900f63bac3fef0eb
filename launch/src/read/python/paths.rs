//! Paths, and the files that a script opens or writes.

use std::path::Path;

use super::reader::{MODULES, Reader, Result};
use super::values::{Entry, Shape, Value};

/// The class of an open file.
pub(super) const FILE: &str = "io.TextIOWrapper";

/// How many of a path's `parents` are followed.
const PARENTS_MAX: usize = 8;
/// How many folders a script can add to `sys.path`.
const SEARCHED_MAX: usize = 16;

/// What a script has written is kept beside its modules, so that branches are joined in it too.
fn key_of_file(path: &Value) -> Option<String> {
    Some(format!("written:{}", path.as_text()?.trim_start_matches("./")))
}

impl Reader<'_> {
    /// `None` if the call is not followed.
    pub(super) fn call_on_paths(&mut self, name: &str, given: &[Value]) -> Result<Option<Value>> {
        let text = given.last().and_then(Value::as_text);
        Ok(Some(match (name, given, text) {
            ("os.path.join" | "pathlib.Path", [_, ..], _) => self.join_paths(given)?,
            ("os.path.exists" | "os.path.isfile", [path], _) => self.exists(path),
            ("os.path.dirname", [_], Some(path)) => self.parent_folder(path)?,
            ("os.path.basename", [_], Some(path)) => {
                self.new_text(path.rsplit('/').next().unwrap_or(path))?
            }
            ("os.path.dirname" | "os.path.basename", [_], None) => self.unknown(given),
            ("os.path.abspath" | "os.path.realpath" | "os.path.expanduser", [same], _) => {
                same.clone()
            }
            ("os.getcwd" | "pathlib.Path.cwd", [], _) => Value::text("."),
            ("sys.path.insert" | "sys.path.append", _, Some(folder)) => {
                let searched = &mut self.findings.searched;
                if searched.len() < SEARCHED_MAX {
                    searched.extend(self.run.locate(folder));
                }
                Value::None
            }
            _ => return Ok(None),
        }))
    }

    /// A configuration file that is here goes wherever the script does. Any other file may not.
    pub(super) fn exists(&self, path: &Value) -> Value {
        let is_here = |path: &str| crate::read::is_config(path) && self.run.companions.has(path);
        self.known(path.as_text().is_some_and(is_here).then_some(true), [path])
    }

    pub(super) fn parent_folder(&mut self, path: &str) -> Result<Value> {
        match path.rsplit_once('/') {
            Some((folder, name)) if !["..", "."].contains(&name) => self.new_text(folder),
            _ if ["..", "."].contains(&path.rsplit('/').next().unwrap_or(path)) => {
                self.new_text(&format!("{path}/.."))
            }
            _ => Ok(Value::text(".")),
        }
    }

    pub(super) fn parent_folders(&mut self, path: &str) -> Result<Value> {
        let mut folders = vec![self.parent_folder(path)?];
        while let Some(last) = folders.last().filter(|_| folders.len() < PARENTS_MAX).cloned() {
            folders.push(self.parent_folder(last.as_text().unwrap_or_default())?);
        }
        Ok(self.new_tuple(folders))
    }

    /// The `name`, `stem` or `suffix` of a path.
    pub(super) fn path_part(&mut self, path: &str, part: &str) -> Result<Value> {
        let path = Path::new(path);
        let (Some(name), Some(stem)) = (path.file_name(), path.file_stem()) else {
            return Ok(self.unknown([]));
        };
        let (name, stem) = (name.to_string_lossy(), stem.to_string_lossy());
        match part {
            "name" => self.new_text(&name),
            "stem" => self.new_text(&stem),
            _ => self.new_text(name.get(stem.len()..).unwrap_or_default()),
        }
    }

    /// The file stands for its text too, so that whatever parses either finds its path.
    pub(super) fn open(&mut self, path: &Value, mode: Option<Value>) -> Value {
        if mode.as_ref().and_then(Value::as_text).is_some_and(|it| it.contains(['w', 'a', 'x'])) {
            self.write_file(path, self.unknown([]));
        }
        self.risks += usize::from(path.as_text().is_none_or(|it| !self.run.companions.has(it)));
        let entries = vec![Entry::new("name", path.clone(), &self.at())];
        self.new_object(Shape::Instance(Value::Imported(FILE.into())), entries, None)
    }

    /// The path of `file`, if it is an open file.
    pub(super) fn path_of(&self, file: &Value) -> Option<Value> {
        let is_file = self.lineage(file).iter().any(|it| it.is_same(&Value::Imported(FILE.into())));
        self.object_of(file).filter(|_| is_file)?.get("name")
    }

    pub(super) fn write_file(&mut self, path: &Value, table: Value) {
        if let Some(key) = key_of_file(path) {
            self.set(MODULES, &key, table);
        }
    }

    /// What the script has written to `path`, in place of whatever is there on this machine.
    pub(super) fn written_file(&self, path: &Value) -> Option<Value> {
        self.object(MODULES).get(&key_of_file(path)?)
    }
}
