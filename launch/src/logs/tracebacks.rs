//! The phase that a process was in, by the functions in its traceback.

use std::collections::BTreeMap;

use shardlock_core::Phase;

use super::line::Line;

/// A frame that is further back than this belongs to another traceback.
const LINES_APART_MAX: usize = 300;
const PROCESSES_MAX: usize = 256;

/// Functions of verl, ms-swift, TRL, Transformers, Megatron, vLLM, SGLang and PyTorch, by the
/// phase that they run in.
///
/// A traceback has many of them, and the earliest row wins. So a wake inside `generate_sequences`
/// is a weight sync, and a generation inside `training_step` is a rollout.
#[rustfmt::skip]
const FUNCTIONS: &[(Phase, &[&str])] = &[
    (Phase::Resume, &["load_checkpoint", "_load_checkpoint", "_load_from_checkpoint", "_load_optimizer_and_scheduler"]),
    (Phase::Save, &["save_checkpoint", "_save_checkpoint", "save_model"]),
    (Phase::Init, &[
        "init_model", "init_workers", "_build_rollout", "launch_server", "launch_servers",
        "_prepare_vllm", "_init_vllm", "_prepare_model_tokenizer", "from_pretrained",
        "prepare_model", "prepare_deepspeed", "_prepare_deepspeed", "prepare_fsdp",
        "_initialize_kv_caches", "determine_available_memory", "profile_run", "capture_model",
        "init_memory_pool", "init_cuda_graphs", "init_device_graphs", "make_megatron_module",
        "get_megatron_optimizer",
    ]),
    // A wake of the KV pool counts towards the rollout that it is for.
    (Phase::Rollout, &[KV_WAKE]),
    (Phase::WeightSync, &[
        "update_weights", "update_weights_from_ipc", "update_params", "rollout_mode", "wake_up",
        "sync_weights", "_move_model_to_vllm", "collect_lora_params", "get_per_tensor_param",
        "resume_memory_occupation", "update_weights_from_tensor", "sync_rollout_weights",
        "export_weights", "export_hf_weights", "per_tensor_generator",
        SHARDING_MANAGER,
    ]),
    (Phase::Validation, &["_validate", "evaluate", "evaluation_loop"]),
    (Phase::ReferenceLogProbs, &["compute_ref_log_prob", "_compute_ref_log_prob", REFERENCE_PASS]),
    (Phase::Values, &["compute_values", "_compute_values", "critic_infer_batch"]),
    (Phase::CriticUpdate, &["update_critic", "_update_critic", "critic_train_mini_batch"]),
    (Phase::ActorUpdate, &["update_actor", "_update_actor", "update_policy", "compute_loss"]),
    (Phase::OldLogProbs, &["compute_log_prob", "_compute_old_log_prob"]),
    (Phase::Reward, &[
        "compute_rm_score", "_compute_reward_colocate", "_calculate_rewards",
        "_compute_rewards_per_func", "_score_completions",
    ]),
    (Phase::Rollout, &[
        "generate_sequences", "generate", "_generate", "_generate_single_turn",
        "_generate_completions", "_fast_infer", "execute_model", "sample_tokens",
        "forward_batch_generation", "run_batch",
    ]),
    (Phase::OldLogProbs, &["_prepare_batch_inputs", "_generate_and_score_completions", "infer_batch"]),
    (Phase::ActorUpdate, &[
        "backward", "train_batch", "train_mini_batch", "optimizer_step", "training_step",
        "_init_group", "_multi_tensor_adam", "_multi_tensor_adamw", "clip_grad_norm_",
        "backward_step", "step_with_ready_grads", "load_megatron_optimizer",
    ]),
];

/// These stand in the table for lines of source, where a function's name would not tell.
pub(super) const KV_WAKE: &str = "tags=[\"kv_cache\"]";
pub(super) const REFERENCE_PASS: &str = "ref_per_token_logps";
const SHARDING_MANAGER: &str = "sharding_manager/";

/// The best row of [`FUNCTIONS`] in one traceback, and the line of its latest frame.
#[derive(Clone, Copy)]
struct Cue {
    row: usize,
    line: usize,
}

/// The tracebacks that processes are printing, one beside the other.
#[derive(Default)]
pub(super) struct Tracebacks(BTreeMap<String, Cue>);

impl Tracebacks {
    /// The process that wrote `line` begins another.
    pub(super) fn begin(&mut self, line: &Line<'_>) {
        self.0.remove(line.process_and_body().0);
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    /// Takes `File "…", line 3, in function`, or Ray's `ray::Class.method()`, or a line of source.
    pub(super) fn add(&mut self, line: &Line<'_>) {
        let function = line.after(", line ").and_then(|rest| Some(rest.split_once(", in ")?.1));
        let function = function.map(str::trim_end);
        // Ray puts a role before the name of a worker's method.
        let method = line.after("ray::").and_then(|rest| Some(rest.split_once("()")?.0));
        let text = &line.text;
        let is_named = |name: &&str| match (*name, function, method) {
            (KV_WAKE | REFERENCE_PASS, None, None) => text.contains(name),
            (SHARDING_MANAGER, Some("__enter__"), _) => text.contains(name),
            ("backward", None, None) => text.contains(".backward("),
            (_, Some(function), _) => function == *name,
            (_, None, Some(method)) => method.ends_with(name),
            (_, None, None) => false,
        };
        let row = FUNCTIONS.iter().position(|(_, names)| names.iter().any(is_named));

        let process = line.process_and_body().0;
        let earlier = self.0.get(process).filter(|cue| cue.is_near(line)).map(|cue| cue.row);
        let Some(row) = row.into_iter().chain(earlier).min() else { return };
        if self.0.len() >= PROCESSES_MAX {
            self.0.clear();
        }
        self.0.insert(process.chars().take(64).collect(), Cue { row, line: line.number });
    }

    /// The phase of the traceback that ends at `line`. If that process has printed none, it is the
    /// phase of the latest of any process, since Ray raises a worker's error again in the driver.
    pub(super) fn phase_at(&self, line: &Line<'_>) -> Option<Phase> {
        let own = self.0.get(line.process_and_body().0).filter(|cue| cue.is_near(line));
        let latest = self.0.values().filter(|cue| cue.is_near(line)).max_by_key(|cue| cue.line);
        Some(FUNCTIONS.get(own.or(latest)?.row)?.0)
    }
}

impl Cue {
    fn is_near(&self, line: &Line<'_>) -> bool {
        line.number.saturating_sub(self.line) <= LINES_APART_MAX
    }
}
