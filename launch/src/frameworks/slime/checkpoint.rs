//! The model: the config of `--hf-checkpoint`, or else what Megatron's flags say of its shape.
//!
//! slime asserts at start-up that the two agree, so the flags can stand in for a config that is not
//! at hand. They say nothing of linear attention, of a vision tower or of quantisation.

use std::sync::Arc;

use shardlock_job::source::well_known;
use shardlock_model::Architecture;

use crate::Refusal;
use crate::read::{Origin, Settings};
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::models::FoundModel;

pub(super) const KEY: &str = "hf_checkpoint";
const LAYER_PATTERN: &str = "moe_layer_freq";

const FP8: &str = r#"{"quant_method": "fp8", "weight_block_size": [128, 128]}"#;
/// slime's converter quantises only the routed experts, as Kimi-K2-Thinking's publisher does.
const INT4: &str = r#"{"quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4}}},
    "ignore": ["lm_head", "re:.*self_attn", "re:.*shared_experts", "re:.*mlp\\.(gate|up|gate_up|down)_proj"]}"#;

/// Parts of a checkpoint's name, with the `quantization_config` that they stand for. The first
/// that is there counts. The last four models are published quantised, under their plain names.
const NAMED: [(&str, Option<&str>); 8] = [
    ("bf16", None),
    ("distill", None),
    ("fp8", Some(FP8)),
    ("int4", Some(INT4)),
    ("kimi-k2-thinking", Some(INT4)),
    ("kimi-k2", Some(FP8)),
    ("minimax-m2", Some(FP8)),
    ("deepseek-", Some(FP8)),
];

pub(super) fn find(job: &mut JobBuilder<'_>) -> Result<FoundModel, Refusal> {
    job.unpacks_checkpoints = true;
    let written = job.keys.value(KEY)?.written().unwrap_or_default().to_owned();
    let mut given = job.options.models.iter().rev();
    let given = given.find(|(role, _)| role.as_deref().is_none_or(|role| role == "actor"));
    let path = given.map_or(&written, |(_, path)| path);
    let is_here = !path.is_empty() && job.invocation.locate(path).is_some();
    let shape = Config::from_flags(job.keys)?;
    let Some(mut config) = shape else { return job.find_model("actor", KEY) };
    if is_here || given.is_some() || well_known(path).is_some() {
        // A config that is here may be of a kind that only the flags can describe.
        match job.find_model("actor", KEY) {
            Err(Refusal::Model { .. }) if is_here && stated_config(job, path).is_some() => {}
            found => return found,
        }
    }

    let stated = stated_config(job, path).filter(|_| is_here);
    let quantization = match &stated {
        Some(stated) => stated_quantization(job, stated)?,
        None => named_quantization(job, path),
    };
    if let Some(quantization) = quantization {
        config.set("quantization_config", quantization);
    }
    let source = config.text();
    let architecture = Architecture::from_config(&source).map_err(|error| {
        job.keys.bad("num_layers", format!("Megatron's flags describe no model: {error}"))
    })?;
    job.assume(format!(
        "the model is the one that Megatron's flags describe, in place of the config of `{path}`"
    ));
    Ok(FoundModel { source, architecture: Arc::new(architecture) })
}

/// The config at `path`, if it can be read.
fn stated_config(job: &JobBuilder<'_>, path: &str) -> Option<Settings> {
    let file = if path.ends_with(".json") { path.into() } else { format!("{path}/config.json") };
    job.invocation.companion(&file, &Origin::CommandLine).ok()
}

fn stated_quantization(
    job: &JobBuilder<'_>,
    config: &Settings,
) -> Result<Option<&'static str>, Refusal> {
    let written = |key| config.get(key).and_then(|setting| setting.value.written());
    let bits = written("quantization_config.config_groups.group_0.weights.num_bits");
    match (written("quantization_config.quant_method"), bits) {
        (None, _) => Ok(None),
        (Some("fp8"), _) => Ok(Some(FP8)),
        (Some("compressed-tensors"), Some("4")) => Ok(Some(INT4)),
        (Some(method), _) => {
            Err(job.keys.unmodelled(KEY, &format!("SGLang with weights quantised by {method}")))
        }
    }
}

fn named_quantization(job: &mut JobBuilder<'_>, path: &str) -> Option<&'static str> {
    let name = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_lowercase();
    let named = NAMED.iter().find(|(part, _)| name.contains(part));
    let quantization = named.and_then(|(_, quantization)| *quantization);
    job.assume(match quantization {
        Some(FP8) => format!("`{path}` has FP8 weights, by its name"),
        Some(_) => format!("`{path}` has int4 experts, by its name"),
        None => format!("`{path}` is not quantised"),
    });
    quantization
}

/// The keys of a `config.json`, with their values as JSON.
#[derive(Default)]
struct Config(Vec<(&'static str, String)>);

impl Config {
    /// `None` where the flags leave the shape open.
    fn from_flags(keys: &Keys<'_>) -> Result<Option<Self>, Refusal> {
        let sizes = [
            ("num_hidden_layers", "num_layers"),
            ("hidden_size", "hidden_size"),
            ("intermediate_size", "ffn_hidden_size"),
            ("num_attention_heads", "num_attention_heads"),
            ("vocab_size", "vocab_size"),
        ];
        let plugin = keys.word("spec.0")?;
        let is_described = ["", "glm4", "minimax_m2"]
            .contains(&plugin.trim_start_matches("slime_plugins.models."))
            && keys.flag("swiglu")?
            && keys.flag("disable_bias_linear")?
            && !keys.any_flag(&["use_gated_attention", "attention_output_gate"])?
            && keys.settings.under("multimodal_keys").next().is_none()
            && sizes.iter().all(|(_, flag)| keys.is_set(flag));
        if !is_described {
            return Ok(None);
        }

        let mut config = Self::default();
        for (name, flag) in sizes {
            config.set(name, keys.count(flag)?);
        }
        config.set("tie_word_embeddings", !keys.flag("untie_embeddings_and_output_weights")?);
        let has_experts = keys.positive("num_experts")?.is_some();
        if has_experts && !config.add_experts(keys)? {
            return Ok(None);
        }
        let has_bias = keys.flag("add_qkv_bias")?;
        let has_norms = keys.flag("qk_layernorm")?;
        let family = if keys.flag("multi_latent_attention")? {
            if !has_experts {
                return Ok(None);
            }
            config.add_latent_attention(keys)?;
            "deepseek_v3"
        } else {
            config.add_attention(keys)?;
            if has_experts {
                config.set("attention_bias", has_bias);
                config.set("use_qk_norm", has_norms);
                "glm4_moe"
            } else if keys.flag("post_self_attn_layernorm")? {
                config.set("attention_bias", has_bias);
                "glm4"
            } else if has_norms {
                config.set("attention_bias", has_bias);
                "qwen3"
            } else if has_bias {
                "qwen2"
            } else {
                "llama"
            }
        };
        config.set("model_type", format!("\"{family}\""));
        // The flags bound no position, and this is the least that slime's models have.
        config.set("max_position_embeddings", 32768);
        Ok(Some(config))
    }

    fn add_attention(&mut self, keys: &Keys<'_>) -> Result<(), Refusal> {
        let heads = keys.count("num_attention_heads")?;
        let groups = keys.positive("num_query_groups")?.unwrap_or(1);
        let is_grouped = keys.flag("group_query_attention")?;
        self.set("num_key_value_heads", if is_grouped { groups } else { heads });
        let even = keys.count("hidden_size")? / heads;
        self.set("head_dim", keys.positive("kv_channels")?.unwrap_or(even));
        Ok(())
    }

    /// The defaults are those of Megatron's arguments.
    fn add_latent_attention(&mut self, keys: &Keys<'_>) -> Result<(), Refusal> {
        let query_rank = keys.positive("q_lora_rank")?;
        self.set("q_lora_rank", query_rank.map_or("null".into(), |rank| rank.to_string()));
        for (name, flag, default) in [
            ("kv_lora_rank", "kv_lora_rank", 32),
            ("qk_nope_head_dim", "qk_head_dim", 128),
            ("qk_rope_head_dim", "qk_pos_emb_head_dim", 64),
            ("v_head_dim", "v_head_dim", 128),
        ] {
            self.set(name, keys.positive(flag)?.unwrap_or(default));
        }
        Ok(())
    }

    /// Returns whether a config can say what the flags do.
    fn add_experts(&mut self, keys: &Keys<'_>) -> Result<bool, Refusal> {
        let dense_width = keys.count("ffn_hidden_size")?;
        let width = keys.positive("moe_ffn_hidden_size")?.unwrap_or(dense_width);
        let shared = keys.positive("moe_shared_expert_intermediate_size")?.unwrap_or(0);
        let Some(dense_layers) = leading_dense_layers(keys)? else { return Ok(false) };
        self.set("n_routed_experts", keys.count("num_experts")?);
        self.set("num_experts_per_tok", keys.positive("moe_router_topk")?.unwrap_or(2));
        self.set("moe_intermediate_size", width);
        self.set("n_shared_experts", shared / width);
        self.set("first_k_dense_replace", dense_layers);
        Ok(shared.is_multiple_of(width))
    }

    fn set(&mut self, name: &'static str, value: impl ToString) {
        self.0.push((name, value.to_string()));
    }

    fn text(&self) -> String {
        let pairs: Vec<_> =
            self.0.iter().map(|(key, value)| format!("\"{key}\": {value}")).collect();
        format!("{{{}}}", pairs.join(", "))
    }
}

/// The dense layers of `--moe-layer-freq`, if they all come first. The pattern is a list of zeros
/// and ones, or Python's sum of such lists, as in `[0]*3+[1]*58`.
fn leading_dense_layers(keys: &Keys<'_>) -> Result<Option<u64>, Refusal> {
    let listed = keys.settings.under(LAYER_PATTERN).count();
    let mut runs = Vec::new();
    if listed > 0 {
        for index in 0..listed {
            runs.push((keys.setting(&format!("{LAYER_PATTERN}.{index}")).value, 1));
        }
    } else {
        let pattern = keys.word(LAYER_PATTERN)?.replace([' ', '(', ')'], "");
        if matches!(pattern.as_str(), "" | "1") {
            return Ok(Some(0));
        }
        for term in pattern.split('+') {
            let (list, times) = term.split_once('*').unwrap_or((term, "1"));
            let item = list.strip_prefix('[').and_then(|list| list.strip_suffix(']'));
            let (Some(item), Ok(times)) = (item, times.parse::<u32>()) else { return Ok(None) };
            runs.push((item.to_owned(), u64::from(times)));
        }
    }
    let dense = runs.iter().take_while(|(item, _)| item == "0");
    let is_rest_sparse = runs.iter().skip(dense.clone().count()).all(|(item, _)| item == "1");
    Ok(is_rest_sparse.then(|| dense.map(|(_, times)| times).sum()))
}
