//! Versions that are on this machine, in the checkout, environment or files that a launch names.

use std::fs;
use std::path::{Path, PathBuf};

use shardlock_job::text::{plain, read_text};

use super::requirements::{in_command, in_file, in_image};
use super::{Clue, in_configuration};
use crate::frameworks::Framework;
use crate::read::{Invocation, Origin, Setup};

/// A lock file of a trainer and an engine has a few MiB.
const FILE_BYTES_MAX: u64 = 16 << 20;
const FOLDER_ENTRIES_MAX: usize = 20_000;

/// Lock files first, since they have what was really installed.
const REQUIREMENT_FILES: [&str; 6] = [
    "uv.lock",
    "poetry.lock",
    "requirements.txt",
    "pyproject.toml",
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

    let mut clues = Vec::new();
    clues.extend(
        imported
            .map(|it| in_checkout(framework, run, &it))
            .find(|it| !it.is_empty())
            .unwrap_or_default(),
    );
    for Setup { words, origin } in &setups {
        clues.extend(in_command(words, &origin.to_string()));
        for (flag, target) in words.iter().zip(words.iter().skip(1)) {
            match (flag.as_str(), named(run, target.split('[').next().unwrap_or(target))) {
                ("-r" | "--requirement", Some(file)) => clues.extend(in_requirements(&file)),
                ("-e" | "--editable", Some(folder)) => {
                    clues.extend(in_checkout(framework, run, &folder))
                }
                _ => {}
            }
        }
    }
    clues.extend(
        environment(run, &setups).map(|prefix| in_environment(&prefix)).unwrap_or_default(),
    );
    clues.extend(home.iter().flat_map(|folder| in_checkout(framework, run, folder)));
    for folder in entered.iter().chain(&home) {
        clues.extend(REQUIREMENT_FILES.iter().flat_map(|name| in_requirements(&folder.join(name))));
    }
    for Setup { words, origin } in &setups {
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

fn text_of(path: &Path) -> Option<String> {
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
    let stated = Clue::exact(framework.name(), version, format!("the checkout's {}", shown(&path)));

    let by_keys = traces.configuration_file.filter(|_| version.contains("dev")).and_then(|name| {
        let path = folder.join(name);
        let absolute = fs::canonicalize(&path).ok()?;
        let settings = run.companion(absolute.to_str()?, &Origin::CommandLine).ok()?;
        in_configuration(framework, &settings, true, &shown(&path))
    });
    by_keys.or(stated).into_iter().collect()
}

/// The prefix of the venv or conda environment that the program runs in, if it is on this machine.
fn environment(run: &Invocation, setups: &[Setup]) -> Option<PathBuf> {
    let prefix_of = |word: &str| {
        let (prefix, program) = word.rsplit_once("/bin/")?;
        let runners = ["python", "activate", "torchrun", "accelerate", "swift", "trl", "deepspeed"];
        runners.iter().any(|runner| program.starts_with(runner)).then(|| prefix.to_owned())
    };
    // The last one named decides, even if it is not here: the one before it is not what runs.
    for Setup { words, .. } in setups {
        let has = |name: &str| words.iter().any(|word| word.rsplit('/').next() == Some(name));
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
