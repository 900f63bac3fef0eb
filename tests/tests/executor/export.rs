//! Exports, read back as any other model is. CI also has transformers and PEFT load them.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use shardlock_core::{Bytes, Part};
use shardlock_gpu::checkpoint::Export;
use shardlock_model::{Architecture, Checkpoint, Dtype, Header};
use tempfile::TempDir;

use crate::support::*;
use crate::team::Team;

/// A folder with `base` and the checkpoints of `actor` in it, and the ranks that saved them.
fn saved(model: &Architecture, lora_rank: u32) -> (TempDir, Team) {
    let folder = TempDir::new().unwrap();
    let base = folder.path().join("base");
    fs::create_dir(&base).unwrap();
    let config = json!({ "architectures": ["Qwen2ForCausalLM"], "torch_dtype": "float16" });
    fs::write(base.join("config.json"), config.to_string()).unwrap();
    for name in ["tokenizer.json", "model.safetensors.index.json", "pytorch_model.bin"] {
        fs::write(base.join(name), name).unwrap();
    }
    let settings = sharded(3).with(|it| it.lora_rank = lora_rank);
    let mut team = Team::new(saving_to(folder.path(), 2, setup(3, model, &settings)));
    team.run(&format!("{INIT}; save actor; {TRAIN}; save actor"));
    (folder, team)
}

fn json_at(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A job that has loaded the weight files in `folder`.
fn loaded(model: &Architecture, folder: &Path) -> Team {
    let paths = listing(folder).into_iter().filter(|name| name.ends_with(".safetensors"));
    let headers = paths.map(|name| folder.join(name)).map(|path| {
        Header::read(&path, File::open(&path).unwrap(), path.metadata().unwrap().len()).unwrap()
    });
    let mut setup = setup(2, model, &sharded(2));
    setup.models[0].source =
        Arc::new(Checkpoint::new(model, folder, &Vec::from_iter(headers)).unwrap());
    let mut team = Team::new(setup);
    team.run(INIT);
    team
}

#[test]
fn the_newest_weights_load_again_from_one_file_or_several() {
    let model = llama(2, true);
    let (folder, team) = saved(&model, 0);
    let at = |name| folder.path().join(name);
    let base = at("base");
    let mut export = Export::new(&model, &base);
    export.write(&at("actor"), &at("one/")).unwrap();
    assert_eq!(listing(&at("one")), ["config.json", "model.safetensors", "tokenizer.json"]);
    assert_eq!(json_at(&at("one/config.json"))["torch_dtype"], "float32");

    export.file_bytes = Bytes(10_000);
    export.write(&at("actor/000002"), &at("several")).unwrap();
    let index = json_at(&at("several/model.safetensors.index.json"));
    assert_eq!(
        index["weight_map"]["model.layers.0.mlp.up_proj.weight"],
        "model-00001-of-00004.safetensors"
    );
    for name in ["one", "several"] {
        assert!(
            loaded(&model, &at(name)).whole::<u32>(Part::Weights)
                == team.whole::<u32>(Part::Weights)
        );
    }
}

#[test]
fn a_critic_becomes_a_token_classifier_in_any_dtype() {
    let model = llama(1, true);
    let (folder, team) = saved(&model.with_value_head(), 0);
    let base = folder.path().join("base");
    let to = folder.path().join("out");
    let mut export = Export::new(&model, &base);
    export.dtype = Some(Dtype::Bf16);
    export.write(&folder.path().join("actor"), &to).unwrap();
    let config = json_at(&to.join("config.json"));
    assert_eq!(config["architectures"], json!(["Qwen2ForTokenClassification"]));
    assert_eq!(config["dtype"], "bfloat16");
    let rounded = |bits: u32| (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff_0000;
    let found: Vec<u32> = loaded(&model.with_value_head(), &to).whole(Part::Weights);
    assert!(team.whole(Part::Weights).into_iter().map(rounded).eq(found));
}

#[test]
fn an_export_that_cannot_be_right_leaves_nothing_behind() {
    let model = llama(1, true);
    let other = llama(2, true);
    let (folder, _) = saved(&model, 2);
    let at = |name| folder.path().join(name);
    let base = at("base");
    for (model, from, to, problem) in [
        (&model, "actor", "out", "give the LoRA alpha"),
        (&model, "actor", "base", "is not empty"),
        (&model, "", "out", "there is no checkpoint here"),
        (&other, "actor", "out", "it is of another model"),
    ] {
        let error = Export::new(model, &base).write(&at(from), &at(to)).unwrap_err();
        assert!(error.to_string().contains(problem), "{error}");
        assert_eq!(listing(folder.path()), ["actor", "base"]);
    }
    let mut export = Export::new(&model, &base);
    export.lora_alpha = Some(4.0);
    assert!(export.write(&at("actor"), &at("out")).unwrap().is_adapter);
    assert_eq!(listing(&at("out")), ["adapter_config.json", "adapter_model.safetensors"]);
}
