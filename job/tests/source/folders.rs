use std::fs;
use std::path::Path;

use shardlock_job::source::{Hub, Source, SourceError};
use shardlock_model::{Architecture, Checkpoint};
use tempfile::TempDir;

use crate::{CONFIG, architecture, indexed_weights, weights};

/// A working folder with the model in `models/tiny`.
fn folder(files: &[(&str, Vec<u8>)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    let model = root.path().join("models/tiny");
    fs::create_dir_all(&model).unwrap();
    fs::write(model.join("config.json"), CONFIG).unwrap();
    for (name, bytes) in files {
        fs::write(model.join(name), bytes).unwrap();
    }
    root
}

fn open(root: &TempDir, name: &str) -> Result<Source, SourceError> {
    let cache = root.path().join("cache");
    Source::with_hub(
        name,
        root.path(),
        Hub { cache, endpoint: String::new(), token: None, offline: true },
    )
}

fn read(root: &TempDir, name: &str) -> Result<Architecture, String> {
    open(root, name).and_then(|source| source.architecture()).map_err(|error| error.to_string())
}

fn checkpoint(root: &TempDir) -> Result<Checkpoint, String> {
    let source = open(root, "models/tiny").unwrap();
    source.checkpoint(&architecture(), &mut |_| {}).map_err(|error| error.to_string())
}

#[test]
fn a_model_is_named_by_its_folder_or_any_of_its_files() {
    let root = folder(&[("model.safetensors", weights(|_| true)), ("other.json", CONFIG.into())]);
    for end in ["", "/", " ", "/config.json", "/other.json", "/model.safetensors"] {
        assert_eq!(read(&root, &format!("models/tiny{end}")), Ok(architecture()), "{end:?}");
    }
}

#[test]
fn a_config_saved_as_utf16_or_latin1_reads_the_same() {
    let units = || CONFIG.encode_utf16();
    let marked = || [0xfeff].into_iter().chain(units());
    for bytes in [
        marked().flat_map(u16::to_le_bytes).collect(),
        marked().flat_map(u16::to_be_bytes).collect(),
        [b"{ \"note\": \"caf\xe9\",", &CONFIG.as_bytes()[1..]].concat(),
    ] {
        assert_eq!(read(&folder(&[("config.json", bytes)]), "models/tiny"), Ok(architecture()));
    }
    let unmarked = units().flat_map(u16::to_le_bytes).collect();
    let error = read(&folder(&[("config.json", unmarked)]), "models/tiny").unwrap_err();
    assert!(error.contains("config.json") && error.contains("UTF-16"), "{error}");
}

#[test]
#[cfg(not(feature = "hub"))]
fn a_build_without_downloads_says_how_to_get_a_model() {
    let message = read(&folder(&[]), "someone/unknown").unwrap_err();
    assert!(message.contains("`hub` feature") && message.contains("hf download"), "{message}");
}

#[test]
fn a_mistyped_model_gets_a_suggestion() {
    let root = folder(&[]);
    for (name, expected) in [
        ("models/tiyn", "models/tiny\"?"),
        ("models", "no config.json here"),
        ("Qwen/Qwen2.5-7B-Instrct", "did you mean \"Qwen/Qwen2.5-7B-Instruct\"?"),
        ("Qwen2.5-7B", "did you mean \"Qwen/Qwen2.5-7B\"?"),
        ("./absent/Qwen3-8B", "did you mean \"Qwen/Qwen3-8B\"?"),
        ("", "a model is a folder"),
    ] {
        let message = read(&root, name).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_well_known_id_needs_no_cache_and_no_network() {
    let root = folder(&[]);
    fs::create_dir(root.path().join("Qwen")).unwrap();
    for name in ["Qwen/Qwen2.5-7B", "qwen/qwen2.5-7b", "https://huggingface.co/Qwen/Qwen2.5-7B/"] {
        assert_eq!(read(&root, name).unwrap().parameters(), 7_615_616_512);
    }
}

#[test]
fn indexed_weights_are_found_in_their_files() {
    let checkpoint = checkpoint(&folder(&indexed_weights())).unwrap();
    let file = |name| checkpoint.get(name).unwrap().extents(0..1).next().unwrap().file;
    assert!(file("model.layers.1.mlp.up_proj.weight").ends_with("1.safetensors"));
    assert!(file("lm_head.weight").ends_with("2.safetensors"));
}

#[test]
fn missing_or_truncated_weights_name_the_file() {
    let [index, first, (name, second)] = indexed_weights();
    let cut = (name, second[..second.len() - 1].to_vec());
    for (files, expected) in [
        (vec![], "tiny: no model.safetensors"),
        (vec![index.clone(), first.clone()], "2.safetensors: missing"),
        (vec![index, first, cut], "2.safetensors: truncated"),
    ] {
        let message = checkpoint(&folder(&files)).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn an_unknown_architecture_needs_its_weight_files() {
    let config = ("config.json", CONFIG.replace("llama", "novel").into_bytes());
    let message = read(&folder(std::slice::from_ref(&config)), "models/tiny").unwrap_err();
    assert!(
        message.contains("\"novel\", which is not built in; with its safetensors"),
        "{message}"
    );

    let found =
        read(&folder(&[config, ("model.safetensors", weights(|_| true))]), "models/tiny").unwrap();
    assert_eq!((found.parameters(), found.approximate), (architecture().parameters(), true));
}

#[test]
fn the_environment_places_the_cache_as_huggingface_hub_does() {
    let hub = |variables: &[(&str, &str)]| {
        let all = [variables, &[("HOME", "/absent")]].concat();
        Hub::from_variables(|name| {
            all.iter().find(|(key, _)| *key == name).map(|(_, v)| (*v).to_owned())
        })
    };
    for (variables, cache) in [
        (&[][..], "/absent/.cache/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "/absent/x"), ("HF_HOME", "")], "/absent/x/huggingface/hub"),
        (&[("HF_HOME", "~/h")], "/absent/h/hub"),
        (&[("HF_HOME", "/absent/h"), ("HF_HUB_CACHE", "/absent/c")], "/absent/c"),
    ] {
        assert_eq!(hub(variables).cache, Path::new(cache));
    }
    let set = hub(&[("HF_HUB_OFFLINE", "TRUE"), ("HF_TOKEN", "secret\n"), ("HF_ENDPOINT", "e")]);
    assert_eq!((set.offline, set.token.as_deref(), &*set.endpoint), (true, Some("secret"), "e"));
    assert!(!format!("{set:?}").contains("secret") && !hub(&[("HF_HUB_OFFLINE", "0")]).offline);
}
