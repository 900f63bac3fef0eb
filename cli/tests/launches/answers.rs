//! What the report on a launch leads with, and what it folds away.

use serde_json::Value;

use crate::{Launch, assert_says};

const SCRIPT: &str = r#"python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \
  trainer.n_gpus_per_node=8 \
  data.train_batch_size=64 data.max_prompt_length=512 data.max_response_length=7680 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-7B \
  actor_rollout_ref.model.use_remove_padding=True \
  actor_rollout_ref.actor.ppo_mini_batch_size=64 \
  actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8 \
  actor_rollout_ref.rollout.name=vllm \
  actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1 \
  actor_rollout_ref.rollout.gpu_memory_utilization=0.4 \
  "$@"
"#;

const KNOWN: &str = "--from verl@0.6 --vllm 0.11";
const SHORT: &str = "--mean-tokens 128 --max-tokens 128";
const LONG: &str = "--mean-tokens 8192 --max-tokens 8192";

fn launch() -> Launch {
    Launch::new(&[("run.sh", SCRIPT)], "--gpu-memory 80GiB")
}

fn page(launch: &Launch, more: &str) -> String {
    launch.run("check", &format!("{more} --html page.html"));
    std::fs::read_to_string(launch.folder.path().join("page.html")).unwrap()
}

fn bytes(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no size"))
}

#[test]
fn text_json_and_page_lead_with_the_worst_overflow() {
    let launch = launch();
    // The engine's first wake is a little short, and the update is far more.
    let more = format!(
        "{KNOWN} {LONG} actor_rollout_ref.rollout.gpu_memory_utilization=0.92 \
         actor_rollout_ref.model.enable_gradient_checkpointing=false"
    );
    let report = launch.json("check", &more);
    let first = &report["worst_overflow"];
    assert_eq!(first["phase"], "actor update");
    assert_eq!(bytes(&first["short_bytes"]), bytes(&report["gpu_peak_bytes"]) - (80 << 30));
    assert_eq!(first["holders"][0]["holder"], "activations and logits");
    assert_eq!(first["earlier"]["message"], report["findings"][0]["message"]);
    assert!(bytes(&first["earlier"]["short_bytes"]) < bytes(&first["short_bytes"]));

    let headline = report["headline"].as_str().unwrap();
    assert_says(headline, "in actor update; the largest holder is activations and logits");
    let text = launch.text("check", &more);
    assert_eq!(text.lines().next().unwrap(), format!("fails: {headline}"));
    assert_says(&text, "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=");
    for shown in [text, page(&launch, &more)] {
        for part in [headline, first["message"].as_str().unwrap(), "would stop earlier"] {
            assert_says(&shown, part);
        }
    }
}

#[test]
fn the_lengths_settle_a_risk_that_they_are_named_for() {
    let launch = launch();
    let more = format!("{KNOWN} actor_rollout_ref.model.enable_gradient_checkpointing=false");
    let open = &launch.json("check", &more)["settled_by"];
    assert_eq!((&open["fact"], &open["suffices"]), (&"lengths".into(), &true.into()));
    assert_says(&launch.text("check", &more), "give --mean-tokens and --max-tokens");
    assert_says(&page(&launch, &more), "give --mean-tokens and --max-tokens");
    assert_eq!(launch.json("check", &format!("{more} {SHORT}"))["verdict"], "ok");
    assert_eq!(launch.json("check", &format!("{more} {LONG}"))["verdict"], "fails");

    // Only what is still missing is asked for.
    let open = &launch.json("check", &format!("{more} --max-tokens 8000"))["settled_by"];
    assert_says(open["supply"].as_str().unwrap(), "give --mean-tokens, or");
}

#[test]
fn the_version_settles_versions_that_disagree() {
    // Releases before 0.7 need an engine's forward to hold a whole sequence.
    let more = format!("{SHORT} actor_rollout_ref.rollout.max_num_batched_tokens=4096");
    let open = &launch().json("check", &more)["settled_by"];
    assert_eq!(open["fact"], "version");
    assert_says(open["supply"].as_str().unwrap(), "--from verl@VERSION");
}

#[test]
fn the_margin_is_the_least_of_any_version() {
    let launch = launch();
    let report = launch.json("check", SHORT);
    let margins = report["versions"].as_array().unwrap().iter().map(|tried| {
        let words: Vec<_> = tried["version"].as_str().unwrap().split(' ').collect();
        let alone =
            launch.json("check", &format!("{SHORT} --from verl@{} --vllm {}", words[1], words[4]));
        assert_eq!(
            bytes(&alone["margin_bytes"]),
            (80 << 30) - bytes(&alone["gpu_peak_high_bytes"])
        );
        bytes(&alone["margin_bytes"])
    });
    assert_eq!(margins.min(), Some(bytes(&report["margin_bytes"])));
    assert_says(launch.text("check", SHORT).lines().next().unwrap(), "to spare");
}

#[test]
fn defaults_and_versions_share_a_line_unless_asked_for() {
    let launch = launch();
    let (short, long) =
        (launch.text("check", SHORT), launch.text("check", &format!("{SHORT} --verbose")));
    for listed in ["ppo_epochs=1", "verl 0.7 with"] {
        assert_says(&long, listed);
        assert!(!short.split_once('\n').unwrap().1.contains(listed), "{short}");
    }
    assert_says(&short, "--verbose");
    assert!(short.lines().count() <= 24, "{short}");
}

#[test]
fn the_page_names_the_launch_its_model_and_its_version() {
    let page = page(&launch(), KNOWN);
    for part in ["<dd>run.sh<", "Qwen/Qwen2.5-7B (actor)", "<dd>verl 0.6 with vLLM 0.11.0<"] {
        assert_says(&page, part);
    }
}

#[test]
fn what_the_gpu_will_show_stands_apart_from_what_the_job_needs() {
    let launch = launch();
    let more = format!("{KNOWN} {SHORT}");
    let report = launch.json("check", &more);
    for shown in [launch.text("check", &more), page(&launch, &more)] {
        for field in ["gpu_used_bytes", "torch_allocated_bytes", "torch_allocated_high_bytes"] {
            assert_says(&shown, &shardlock_core::Bytes(bytes(&report[field])).to_string());
        }
        assert_says(&shown, "cache that PyTorch would give back");
    }
}

#[test]
fn an_emitted_job_says_what_the_framework_itself_would_stop_at() {
    let launch = launch();
    let more = format!("{KNOWN} {SHORT} actor_rollout_ref.rollout.max_num_batched_tokens=4096");
    let message = launch.json("check", &more)["findings"][0]["message"].clone();
    let job = launch.text("check", &format!("{more} --emit-job"));
    assert_says(&job, &format!("#   {}\n", message.as_str().unwrap()));
    assert!(job.parse::<toml::Table>().is_ok(), "{job}");
    assert!(!launch.text("check", &format!("{KNOWN} --emit-job")).contains("The launch fails"));
}
