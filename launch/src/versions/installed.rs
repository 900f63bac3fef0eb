//! Versions that are on this machine, in the checkout, environment or files that a launch names.

use std::fs;
use std::path::{Path, PathBuf};

use shardlock_job::spellings;
use shardlock_job::text::{plain, read_text};

use super::requirements::{in_command, in_file, in_image, moves_checkout, open};
use super::{ANY, Clue, in_configuration};
use crate::Version;
use crate::frameworks::Framework;
use crate::read::{Invocation, Origin, Settings, Setup};

/// How the source of a clue from a checkout's version begins.
pub(super) const CHECKOUT: &str = "the checkout's";

/// A lock file of a trainer and an engine has a few MiB.
const FILE_BYTES_MAX: u64 = 16 << 20;
const FOLDER_ENTRIES_MAX: usize = 20_000;

/// Lock files first, since they have what was really installed.
const REQUIREMENT_FILES: [&str; 7] = [
    "uv.lock",
    "poetry.lock",
    "requirements.txt",
    "pyproject.toml",
    "setup.py",
    "environment.yml",
    "environment.yaml",
];

/// Where conda keeps environments, under the home folder.
const CONDA_ROOTS: [&str; 6] =
    [".conda", "miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba"];

/// In the order in which Python would find a package, and then what only describes an installation.
pub(super) fn clues(framework: &'static Framework, run: &Invocation) -> Vec<Clue> {
    // The last command that installs or activates something is the one that counts.
    let setups: Vec<Setup> = run.setups().into_iter().rev().collect();
    let entered: Vec<PathBuf> = run.entered_folders().collect();
    let search_path = run.environment.get("PYTHONPATH").and_then(|it| it.value.written());
    let search_path = search_path.into_iter().flat_map(|it| it.split(':'));
    let imported = entered.iter().cloned().chain(search_path.filter_map(|it| named(run, it)));
    let home = project_folders(run);

    let latest_move = setups.iter().position(|setup| moves_checkout(&setup.words));
    let moved = latest_move.and_then(|position| setups.get(position));
    let moved = moved.map(|setup| format!("the git command at {}", setup.origin));
    let opened = |clue: Clue, source: &str| Clue::new(clue.package, ANY, source.into());
    let checkout = |folder: &Path| -> Vec<Clue> {
        let clues = in_checkout(framework, run, folder).into_iter();
        clues
            .map(|clue| if let Some(source) = &moved { opened(clue, source) } else { clue })
            .collect()
    };

    let mut installed = Vec::new();
    for (position, Setup { words, origin, is_certain }) in setups.iter().enumerate() {
        let mut found = in_command(words, &origin.to_string());
        let source = format!("the installation at {origin}");
        for (flag, target) in words.iter().zip(words.iter().skip(1)) {
            let target = target.split('[').next().unwrap_or(target);
            match (flag.as_str(), named(run, target)) {
                ("-r" | "--requirement", Some(file)) => found.extend(in_requirements(&file)),
                ("-e" | "--editable", Some(folder)) => found.extend(checkout(&folder)),
                // A checkout that is not here has any version, unless the script has cloned it.
                ("-e" | "--editable", None) if !setups.iter().any(is_clone) => {
                    let name = target.trim_end_matches('/').rsplit('/').next().unwrap_or(target);
                    found.extend(open(name, &source));
                }
                _ => {}
            }
        }
        let moved_since = moved.as_ref().filter(|_| latest_move < Some(position));
        installed.extend(found.into_iter().map(|clue| match moved_since {
            Some(source) if clue.is_of_clone() => opened(clue, source),
            _ if !is_certain => {
                opened(clue, &format!("the command at {origin}, which may not run"))
            }
            _ => clue,
        }));
    }
    installed.extend(environment(run, &setups).iter().flat_map(|prefix| in_environment(prefix)));

    // `python -m` imports from the folder that it starts in, which may be the script's checkout.
    let own: Vec<Clue> = own_folders(framework, &home).flat_map(|it| checkout(&it)).collect();
    if let Some(own) = own.first().filter(|_| entered.is_empty()) {
        let is_other = |it: &&mut Clue| it.package == own.package && it.versions != own.versions;
        for clue in installed.iter_mut().filter(is_other) {
            clue.widen(&own.versions);
            clue.source = format!("{} or {}", clue.source, own.source);
        }
        // Neither narrows the other.
        let widened = installed.iter().find(|it| it.package == own.package);
        installed.extend(widened.map(|it| opened(it.clone(), &it.source)));
    }
    let imported = imported.map(|folder| checkout(&folder)).find(|clues| !clues.is_empty());
    let mut clues = [imported.unwrap_or_default(), installed, own].concat();
    for folder in entered.iter().chain(&home) {
        clues.extend(REQUIREMENT_FILES.iter().flat_map(|name| in_requirements(&folder.join(name))));
    }
    for Setup { words, origin, .. } in &setups {
        clues.extend(in_image(words, &origin.to_string()));
    }
    // A script often enters the folder that it lies in.
    let mut distinct = Vec::new();
    for clue in clues {
        if !distinct
            .iter()
            .any(|it: &Clue| it.package == clue.package && it.versions == clue.versions)
        {
            distinct.push(clue);
        }
    }
    distinct
}

/// Where the checkout of a launch in `home` may be. Some forks keep it in a folder of its name.
fn own_folders(framework: &Framework, home: &[PathBuf]) -> impl Iterator<Item = PathBuf> {
    home.iter().flat_map(|folder| [folder.clone(), folder.join(framework.name())])
}

fn is_clone(setup: &Setup) -> bool {
    setup.words.iter().any(|word| word == "clone")
}

fn named(run: &Invocation, path: &str) -> Option<PathBuf> {
    run.locate(path).filter(|_| !path.is_empty())
}

/// The launch's folder, and if it is in a repository or a checkout, those above it up to that root.
fn project_folders(run: &Invocation) -> Vec<PathBuf> {
    let Some(folder) = run.folder() else { return Vec::new() };
    let absolute = fs::canonicalize(folder).unwrap_or_default();
    let is_root = |it: &Path| {
        [".git", "setup.py", "pyproject.toml"].iter().any(|name| it.join(name).exists())
    };
    let is_checkout = |it: &Path| {
        let mut markers = crate::frameworks::FRAMEWORKS.iter().filter_map(|it| it.traces.checkout);
        markers.any(|(marker, _)| it.join(marker).is_file())
    };
    let depth = absolute.ancestors().position(|it| is_root(it) || is_checkout(it)).unwrap_or(0);
    let above = absolute.ancestors().skip(1).take(depth).map(Path::to_owned);
    [folder.to_owned()].into_iter().chain(above).collect()
}

pub(crate) fn text_of(path: &Path) -> Option<String> {
    // Only plain files: opening a pipe or a device could block.
    let text = read_text(Some(path).filter(|path| path.is_file())?, FILE_BYTES_MAX).ok()??;
    Some(plain(&text))
}

fn shown(path: &Path) -> String {
    path.strip_prefix(".").unwrap_or(path).display().to_string()
}

fn in_requirements(path: &Path) -> Vec<Clue> {
    text_of(path).map(|text| in_file(&text, &shown(path))).unwrap_or_default()
}

/// What a checkout of `framework` in `folder` says. Its keys date a branch better than its version.
fn in_checkout(framework: &'static Framework, run: &Invocation, folder: &Path) -> Vec<Clue> {
    let traces = &framework.traces;
    let Some((_, version_file)) = traces.checkout else { return Vec::new() };
    let path = folder.join(version_file);
    let is_checkout = traces.checkout.is_some_and(|(marker, _)| folder.join(marker).exists());
    let Some(text) = text_of(&path).filter(|_| is_checkout) else { return Vec::new() };
    let assigned = text.lines().find(|line| line.starts_with("__version__"));
    let version = assigned.and_then(|line| line.split(['\'', '"']).nth(1)).unwrap_or(&text);
    let stated = Clue::exact(framework.name(), version, format!("{CHECKOUT} {}", shown(&path)));

    // The oldest branches kept the number of their last release, such as `0.1`.
    let is_branch = version.contains("dev") || version.trim().split('.').count() < 3;
    let file = configuration_file(framework, folder).filter(|_| is_branch);
    let by_keys = file.and_then(|file| dated_configuration(framework, run, &file));
    by_keys.map(|(clue, _)| clue).or(stated).into_iter().collect()
}

fn configuration_file(framework: &Framework, checkout: &Path) -> Option<PathBuf> {
    let names = spellings(framework.traces.configuration_file?);
    names.iter().map(|name| checkout.join(name)).find(|path| path.is_file())
}

/// `None` for a file that only lists others.
fn dated_configuration(
    framework: &'static Framework,
    run: &Invocation,
    path: &Path,
) -> Option<(Clue, Settings)> {
    let absolute = fs::canonicalize(path).ok()?;
    let settings = run.companion(absolute.to_str()?, &Origin::CommandLine).ok()?;
    if settings.under("defaults").next().is_some() {
        return None;
    }
    Some((in_configuration(framework, &settings, true, &shown(path))?, settings))
}

/// The configuration of the checkout that the launch enters or lies in, if its file `is_wanted`,
/// and the newest release that it may be of.
pub(crate) fn checkout_configuration(
    framework: &'static Framework,
    run: &Invocation,
    is_wanted: fn(&Path) -> bool,
) -> Option<(Version, Settings)> {
    let home = project_folders(run);
    let mut folders = run.entered_folders().chain(own_folders(framework, &home));
    let file = folders.find_map(|folder| configuration_file(framework, &folder))?;
    let (clue, settings) =
        dated_configuration(framework, run, Some(&file).filter(|it| is_wanted(it))?)?;
    let newest = framework.releases.iter().rfind(|release| release.since < clue.versions.end)?;
    Some((newest.since, settings))
}

/// The prefix of the venv or conda environment that the program runs in, if it is on this machine.
fn environment(run: &Invocation, setups: &[Setup]) -> Option<PathBuf> {
    let prefix_of = |word: &str| {
        let (prefix, program) = word.rsplit_once("/bin/")?;
        let runners = ["python", "activate", "torchrun", "accelerate", "swift", "trl", "deepspeed"];
        runners.iter().any(|runner| program.starts_with(runner)).then(|| prefix.to_owned())
    };
    // The last one named decides, even if it is not here: the one before it is not what runs.
    for Setup { words, is_certain, .. } in setups {
        let has = |name: &str| words.iter().any(|word| word.rsplit('/').next() == Some(name));
        if has("deactivate") || has("activate") && !is_certain {
            return None;
        }
        let mut options = words.iter().zip(words.iter().skip(1));
        let is_conda = has("conda") || has("mamba") || has("micromamba");
        let chosen = options.find(|(option, _)| {
            let is_choice = ["-n", "--name", "-p", "--prefix"].contains(&option.as_str());
            option.rsplit('/').next() == Some("activate") || is_choice && is_conda && has("run")
        });
        if let Some((_, name)) = chosen {
            return conda_environment(run, name, setups);
        }
        if has("uv") && has("run") {
            return named(run, ".venv");
        }
        if let Some(prefix) =
            words.iter().find_map(|word| prefix_of(word)).filter(|_| !has("install"))
        {
            return named(run, &prefix);
        }
    }
    let mut variables = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter();
    named(run, variables.find_map(|name| run.environment.get(name)?.value.written())?)
}

fn conda_environment(run: &Invocation, name: &str, setups: &[Setup]) -> Option<PathBuf> {
    if name.contains('/') {
        return named(run, name);
    }
    let words = setups.iter().flat_map(|setup| &setup.words);
    let sourced = words.filter_map(|word| {
        word.strip_suffix("/etc/profile.d/conda.sh").or_else(|| Some(word.rsplit_once("/bin/")?.0))
    });
    let usual = CONDA_ROOTS.iter().map(|root| format!("~/{root}")).chain(["/opt/conda".into()]);
    let mut roots = sourced.map(String::from).chain(usual);
    roots.find_map(|root| named(run, &format!("{root}/envs/{name}")))
}

/// Reads the names of `lib/python*/site-packages/*.dist-info`.
fn in_environment(prefix: &Path) -> Vec<Clue> {
    let names = |folder: PathBuf| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten().take(FOLDER_ENTRIES_MAX);
        let mut names: Vec<String> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    };
    let library = prefix.join("lib");
    let pythons = names(library.clone()).into_iter().filter(|name| name.starts_with("python"));
    let packages = pythons.flat_map(|python| names(library.join(python).join("site-packages")));
    let source = format!("the environment {}", shown(prefix));
    let clue = |folder: String| {
        let (name, version) = folder.strip_suffix(".dist-info")?.split_once('-')?;
        Clue::exact(name, version, source.clone())
    };
    packages.filter_map(clue).collect()
}
