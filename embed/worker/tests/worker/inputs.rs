//! Bad input is refused with its place and its cause, before any weights are looked for.

use std::fs;

use serde_json::json;
use shardlock_worker::Trainer;

use crate::fixtures::{Folder, VECTORS};

#[track_caller]
fn assert_refused(folder: &Folder, changes: &str, expected: &str) {
    let outcome = folder.config("learning.toml", changes).and_then(|config| Trainer::new(&config));
    let message = outcome.err().unwrap_or_else(|| panic!("{expected}: accepted")).to_string();
    assert!(message.contains(expected), "{message}\nlacks: {expected}");
}

fn without_weights() -> Folder {
    let folder = Folder::new();
    fs::remove_file(folder.path("qwen2/model.safetensors")).unwrap();
    folder
}

#[test]
fn a_bad_prompt_names_its_line() {
    let folder = without_weights();
    let long = |words| json!({ "prompt": "a ".repeat(words), "answer": 1 }).to_string();
    let cases: [(&[u8], _); 9] = [
        (br#"{"prompt": "a", "#, "this is not JSON (EOF while parsing a value at column 15)"),
        (br#"{"question": "a"}"#, "it has no `prompt`"),
        (br#"{"prompt": 3}"#, "its `prompt` must be some text, or a list of messages"),
        (br#"{"prompt": [{"role": "user"}]}"#, "its `prompt` must be"),
        (br#"{"prompt": "a"}"#, "`reward.rule` needs an `answer`"),
        (b"{\"prompt\": \"caf\xe9\"}", "this line is not UTF-8"),
        (b"{\0}\0", "this line is not UTF-8"),
        (&long(9).into_bytes(), "its prompt has 11 tokens, and `data.max_prompt_tokens` is 10"),
        (&long(9000).into_bytes(), "its prompt has 18002 bytes"),
    ];
    for (line, problem) in cases {
        folder.write("prompts.jsonl", [long(8).as_bytes(), b"\n\n", line].concat());
        assert_refused(
            &folder,
            "data.max_prompt_tokens=10",
            &format!("prompts.jsonl:3: {problem}"),
        );
    }
    folder.write("prompts.jsonl", "\n \n");
    assert_refused(&folder, "", "prompts.jsonl: it has no prompts");
}

#[test]
fn prompts_read_the_same_however_they_are_saved() {
    let folder = Folder::new();
    let clean = fs::read_to_string(folder.path("prompts.jsonl")).unwrap();
    let windows = format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n"));
    let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    let messages = clean.replace(r#""c""#, r#"[{"role": "user", "content": " c"}]"#);
    for (run, bytes) in [clean.into(), windows.into(), wide, messages.into()].iter().enumerate() {
        folder.write("prompts.jsonl", bytes);
        folder.train(&format!("run.output=run{run}")).unwrap();
        assert!(folder.saved(&format!("run{run}")) == folder.saved("run0"), "variant {run}");
    }
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let folder = without_weights();
    let cases = [
        ("actor.learning_rate=1", "unknown key `actor.learning_rate`"),
        ("run.algorithm=gpro", "did you mean `grpo`?"),
        ("rollout.temperature=nan", "`rollout.temperature` must be a number above 0"),
        ("cluster.ranks=0", "`cluster.ranks` must be from 1 to 1024"),
        ("cluster.ranks=3", "gives 32 sequences, which do not divide among 3 data-parallel ranks"),
        (
            "batch.mini_batch_sequences=12",
            "is 12, which does not divide the 32 sequences of a step",
        ),
        ("batch.micro_batch_sequences=3", "is 3, which does not divide the 16 sequences"),
        ("batch.tokens=6", "`batch.tokens` is less than the longest sequence, 7"),
        ("cluster.ranks=8 cluster.sequence_parallel=8", "is 8, which cannot share 4 heads"),
        ("cluster.gpu_memory=64KiB", "`cluster.gpu_memory` is too small: `backward actor` needs"),
        ("cluster.host_memory=1KiB actor.streamed=true", "`cluster.host_memory` is too small"),
        ("cluster.host_memory=8KiB", "`cluster.host_memory` is too small"),
        ("rollout.samples=1", "GRPO compares the responses to one prompt"),
        ("rollout.max_tokens=600", "allows 604 tokens with the prompt; the model has 512"),
        ("reward.model=scorer", "more than one of `rule`, `model` and `adapter`"),
        ("actor.source=scorer", "`actor.source` is a classifier"),
        ("actor.lora_rank=2 actor.lora_targets=['query']", "\"query\", which is no linear module"),
        ("actor.source=qwen3 actor.adapter=policy", "is the adapter for another base?"),
        ("data.chat_template={%", "is no Jinja"),
        ("", "model.safetensors"),
    ];
    for (changes, problem) in cases {
        assert_refused(&folder, changes, problem);
    }
}

#[test]
fn models_and_adapters_that_would_be_computed_wrongly_are_refused() {
    let folder = without_weights();
    let cases = [
        ("model_type", json!("gemma"), "the worker cannot compute a gemma model"),
        ("hidden_act", json!("gelu"), "activations but silu"),
        ("use_sliding_window", json!(true), "sliding-window attention"),
        ("rope_scaling", json!({ "type": "yarn" }), "no \"yarn\" rotary scaling"),
    ];
    for (key, value, problem) in cases {
        let mut config = VECTORS["configs"]["llama"].clone();
        config[key] = value;
        folder.write("llama/config.json", config.to_string());
        assert_refused(&folder, "actor.source=llama", problem);
    }
    folder.write("policy/adapter_config.json", r#"{ "r": 2, "lora_alpha": 2, "use_dora": true }"#);
    assert_refused(&folder, "actor.adapter=policy", "plain LoRA only, and `use_dora` is set");
    folder.write("policy/adapter_config.json", r#"{ "init_lora_weights": "pissa_niter_4" }"#);
    assert_refused(&folder, "actor.adapter=policy", "changes the base too");
}
