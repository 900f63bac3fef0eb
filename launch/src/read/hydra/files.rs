//! Hydra's configuration files: their lists of defaults, and the groups that those choose from.

use super::Composed;
use crate::read::command::{Invocation, Word};
use crate::read::error::{LaunchError, Limit, Origin};
use crate::read::settings::{Setting, Settings};
use crate::read::yaml;

/// Where a file lies among the configurations, and where its keys go. Each is empty, or ends in its
/// separator.
#[derive(Clone, Default)]
struct Place {
    group: String,
    package: String,
}

pub(super) struct Composer<'a> {
    invocation: &'a Invocation,
    /// Where the configurations are looked for, in order.
    folders: Vec<String>,
    is_built_in: &'a dyn Fn(&str) -> bool,
    /// The overrides that have not been taken as the choice of a group.
    pub overrides: Vec<&'a Word>,
    pub composed: Composed,
    files: usize,
}

impl<'a> Composer<'a> {
    pub(super) fn new(
        invocation: &'a Invocation,
        folders: &[&str],
        is_built_in: &'a dyn Fn(&str) -> bool,
        overrides: Vec<&'a Word>,
    ) -> Self {
        // Hydra looks for a relative folder beside the program's own file.
        let program = invocation.program.trim_end_matches(".py").replace('.', "/");
        let home = program.rsplit_once('/').map_or(".", |(home, _)| home);
        let given = if folders.is_empty() { &["."] } else { folders }.iter();
        let given = given.flat_map(|folder| [format!("{folder}/"), format!("{home}/{folder}/")]);
        let mut folders: Vec<_> = given.chain([format!("{home}/config/")]).collect();
        let tails: Vec<_> = folders.iter().flat_map(|folder| tails(folder)).collect();
        folders.push(String::new());
        folders.extend(tails);
        Self {
            invocation,
            folders,
            is_built_in,
            overrides,
            composed: Composed::default(),
            files: 0,
        }
    }

    /// Merges the launch's file, the one that it names, and those that `+group=name` adds.
    pub(super) fn compose(&mut self, name: Option<(&str, &Origin)>) -> Result<(), LaunchError> {
        let root = Place::default();
        if let Some(config) = &self.invocation.config {
            self.merge_file(config.clone(), &root)?;
        }
        if let Some((name, origin)) = name {
            self.include(name, None, &root, origin)?;
        }
        for word in std::mem::take(&mut self.overrides) {
            let (key, name) = word.text.split_once('=').unwrap_or((&word.text, ""));
            let group = key.trim_start_matches(['+', '~']);
            let may_be_group = word.unknown.is_none() && !group.contains('.') && !name.is_empty();
            if group.starts_with("hydra/") || group.starts_with("hydra.") {
                continue;
            }
            let is_group = group.contains(['/', '@']) && crate::read::is_override(word.known());
            if is_group || may_be_group && self.has_option(group, name, &root) {
                self.choose(group, name, &root, &word.origin)?;
            } else {
                self.overrides.push(word);
            }
        }
        Ok(())
    }

    fn find(&self, path: &str) -> Option<String> {
        let mut files = self.folders.iter().map(|folder| format!("{folder}{path}.yaml"));
        files.find(|file| self.invocation.companions.has(file))
    }

    /// Whether `name` is an option of `group` in the user's own files.
    fn has_option(&self, group: &str, name: &str, from: &Place) -> bool {
        let folder = group.split('@').next().unwrap_or(group);
        !(self.is_built_in)(name) && self.find(&from.path(&format!("{folder}/{name}"))).is_some()
    }

    /// Merges an option of `group`, which may end in `@package`.
    fn choose(
        &mut self,
        group: &str,
        name: &str,
        from: &Place,
        origin: &Origin,
    ) -> Result<(), LaunchError> {
        if !self.has_option(group, name, from) {
            self.composed.bases.push((format!("{group}: {name}"), origin.clone()));
            return Ok(());
        }
        let (folder, package) = with_package(group);
        self.include(&format!("{folder}/{name}"), package, from, origin)
    }

    fn include(
        &mut self,
        name: &str,
        package: Option<&str>,
        from: &Place,
        origin: &Origin,
    ) -> Result<(), LaunchError> {
        let stem = name.trim_start_matches('/').trim_end_matches(".yaml");
        if (self.is_built_in)(stem) {
            self.composed.bases.push((stem.to_owned(), origin.clone()));
            return Ok(());
        }
        self.files += 1;
        Limit::DEPTH.check(self.files, origin)?;
        let path = from.path(name.trim_end_matches(".yaml"));
        let first = || format!("{}{path}.yaml", self.folders.first().map_or("", String::as_str));
        let file =
            self.invocation.companions.read(&self.find(&path).unwrap_or_else(first), origin)?;
        let folder_of = |path: &str| path[..path.rfind('/').map_or(0, |end| end + 1)].to_owned();
        let package = match (package, header(&file.content)) {
            (Some(package), _) => inside(&from.package, package),
            (None, Some("_group_")) => folder_of(&path).replace('/', "."),
            (None, Some(package)) => inside("", package),
            (None, None) => format!("{}{}", from.package, folder_of(stem).replace('/', ".")),
        };
        self.merge_file(yaml::parse(&file)?, &Place { group: folder_of(&path), package })
    }

    /// Merges a file over its `defaults`, or among them where they list `_self_`.
    fn merge_file(&mut self, mut own: Settings, place: &Place) -> Result<(), LaunchError> {
        let mut defaults: Vec<(String, Setting)> =
            own.under("defaults").map(|(key, setting)| (key.to_owned(), setting.clone())).collect();
        defaults.sort_by_key(|(key, _)| {
            key.split('.').nth(1).and_then(|index| index.parse::<usize>().ok())
        });
        let searched = own.under("hydra.searchpath").filter_map(|(_, path)| path.value.written());
        let searched = searched.filter_map(|path| path.strip_prefix("file://"));
        self.folders.extend(searched.take(Limit::DEPTH.0).map(|folder| format!("{folder}/")));
        own.remove("defaults");
        own.remove("hydra");
        for (key, Setting { value, origin }) in defaults {
            match (key.splitn(3, '.').nth(2), value.written()) {
                (None, Some("_self_")) => {
                    self.composed.settings.merge(&place.package, &std::mem::take(&mut own));
                }
                (None, Some(name)) => {
                    let (name, package) = with_package(name);
                    self.include(name, package, place, &origin)?;
                }
                (Some(group), name) => self.default_of_group(group, name, place, &origin)?,
                (None, None) => {}
            }
        }
        self.composed.settings.merge(&place.package, &own);
        Ok(())
    }

    /// Follows `group: name` in a list of defaults, unless an override chooses otherwise.
    fn default_of_group(
        &mut self,
        entry: &str,
        name: Option<&str>,
        place: &Place,
        origin: &Origin,
    ) -> Result<(), LaunchError> {
        let group = entry.trim_start_matches("optional ");
        if group.trim_start_matches("override ").trim_start_matches('/').starts_with("hydra/") {
            return Ok(());
        }
        let path = place.path(group);
        let is_own = name.is_none_or(|name| self.has_option(group, name, place));
        let names_group = |word: &mut &Word| {
            is_own && word.text.trim_start_matches('~').split('=').next() == Some(&path)
        };
        let choices: Vec<&Word> = self.overrides.extract_if(.., names_group).collect();
        let (name, origin) = match choices.last() {
            _ if choices.iter().any(|word| word.text.starts_with('~')) => (None, origin),
            Some(word) => (word.text.split_once('=').map(|(_, name)| name), &word.origin),
            None => (name, origin),
        };
        match name {
            Some(name) if group == entry || self.has_option(group, name, place) => {
                self.choose(group, name, place, origin)
            }
            _ => Ok(()),
        }
    }
}

impl Place {
    /// The whole path of a configuration that a file here names.
    fn path(&self, name: &str) -> String {
        name.strip_prefix('/').map_or_else(|| format!("{}{name}", self.group), String::from)
    }
}

/// The last four, three and two parts of a folder. A launch names the checkout by where it lies on
/// the cluster, and these are what the folder may be called within it.
fn tails(folder: &str) -> Vec<String> {
    let parts: Vec<_> = folder.split('/').filter(|part| !["", "."].contains(part)).collect();
    let starts = parts.len().saturating_sub(4).max(1)..parts.len().saturating_sub(1);
    starts.filter_map(|start| Some(parts.get(start..)?.join("/") + "/")).collect()
}

fn with_package(name: &str) -> (&str, Option<&str>) {
    name.split_once('@').map_or((name, None), |(name, package)| (name, Some(package)))
}

/// The prefix of the keys of `package`, which is named from within `outer`.
fn inside(outer: &str, package: &str) -> String {
    match package.strip_prefix("_global_") {
        Some("") => String::new(),
        Some(rest) => format!("{}.", rest.trim_start_matches('.')),
        None if ["", "_here_"].contains(&package) => outer.to_owned(),
        None => format!("{outer}{package}."),
    }
}

/// The package that `# @package NAME` gives, if no other kind of line is above it.
fn header(text: &str) -> Option<&str> {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let mut directives = lines.map_while(|line| line.strip_prefix('#')?.trim().strip_prefix('@'));
    directives.find_map(|directive| Some(directive.strip_prefix("package")?.trim()))
}
