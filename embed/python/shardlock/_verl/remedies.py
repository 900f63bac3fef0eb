"""Which of the user's own settings would make room, for the message after an out-of-memory error.

The results are entries for `Interlock.remedies`. A setting that is used up is not offered.
"""

from typing import Any, Literal

Dialect = Literal["ppo", "sft", "trinity"]

_ACTOR, _REF, _ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "ref", "rollout"))
# The user's keys for each field of the configs that verl gives an engine. A plus is Hydra's mark
# for a key that its files lack. The two trainers for PPO take a critic's tokens from different keys.
_CRITIC_TOKENS = "+critic.ppo_infer_max_token_len_per_gpu"
_OFFLOADS = ("param_offload", "optimizer_offload")
_MODEL_FIELDS = ("enable_gradient_checkpointing", "enable_activation_offload", "use_fused_kernels")
KEYS: dict[tuple[Dialect, str], dict[str, str]] = {
    ("ppo", "actor"): {
        **{field: f"{_ACTOR}.fsdp_config.{field}" for field in _OFFLOADS},
        **{field: f"actor_rollout_ref.model.{field}" for field in _MODEL_FIELDS},
        "max_token_len_per_gpu": f"{_ACTOR}.ppo_max_token_len_per_gpu",
        "micro_batch_size_per_gpu": f"{_ACTOR}.ppo_micro_batch_size_per_gpu",
        "infer_max_token_len_per_gpu": f"{_ROLLOUT}.log_prob_max_token_len_per_gpu",
        "infer_micro_batch_size_per_gpu": f"{_ROLLOUT}.log_prob_micro_batch_size_per_gpu",
        "entropy_from_logits_with_chunking": f"{_ACTOR}.entropy_from_logits_with_chunking",
        "ulysses_sequence_parallel_size": f"{_ACTOR}.ulysses_sequence_parallel_size",
        "offload_policy": f"{_ACTOR}.fsdp_config.offload_policy",
    },
    ("ppo", "ref"): {
        "use_fused_kernels": "actor_rollout_ref.model.use_fused_kernels",
        "infer_max_token_len_per_gpu": f"{_REF}.log_prob_max_token_len_per_gpu",
        "infer_micro_batch_size_per_gpu": f"{_REF}.log_prob_micro_batch_size_per_gpu",
    },
    ("ppo", "critic"): {
        **{field: f"critic.fsdp.{field}" for field in (*_OFFLOADS, "offload_policy")},
        **{field: f"critic.model.{field}" for field in _MODEL_FIELDS[:2]},
        "max_token_len_per_gpu": f"critic.ppo_max_token_len_per_gpu {_CRITIC_TOKENS}",
        "infer_max_token_len_per_gpu": _CRITIC_TOKENS,
    },
    ("sft", "actor"): {
        **{field: f"engine.{field}" for field in (*_OFFLOADS, "offload_policy")},
        **{field: f"model.{field}" for field in _MODEL_FIELDS},
        "max_token_len_per_gpu": "data.max_token_len_per_gpu",
        "micro_batch_size_per_gpu": "data.micro_batch_size_per_gpu",
        "ulysses_sequence_parallel_size": "engine.ulysses_sequence_parallel_size",
    },
    **{
        ("trinity", role): {
            **{field: f"trainer.{field}" for field in (*_OFFLOADS, "offload_policy")},
            "max_token_len_per_gpu": "trainer.max_token_len_per_gpu",
            "infer_max_token_len_per_gpu": "trainer.max_token_len_per_gpu",
            "ulysses_sequence_parallel_size": "trainer.ulysses_sequence_parallel_size",
        }
        for role in ("actor", "ref", "critic")
    },
}


def for_model(name: str, role: str, engine: Any, dialect: Dialect) -> dict[str, str]:
    config = engine.engine_config
    if config.strategy not in ("fsdp", "fsdp2"):
        return {}
    # A critic in a process of its own has no sign of the trainer that it belongs to.
    keys = KEYS.get((dialect, role)) or KEYS.get(("ppo", role), {})

    def now(field: str) -> Any:
        return getattr(engine.model_config if field in _MODEL_FIELDS else config, field, None)

    def turn_on(*fields: str) -> list[str]:
        setting = "set `{}: true`" if dialect == "trinity" else "set `{}=True`"
        return [setting.format(keys[it]) for it in fields if it in keys and not now(it)]

    def change(verb: str, field: str) -> list[str]:
        if field not in keys or now(field) is None or (verb == "lower" and now(field) <= 1):
            return []
        named = " and ".join(f"`{key}`" for key in keys[field].split())
        return [f"{verb} {named} (now {now(field)})"]

    size = "max_token_len_per_gpu" if config.use_dynamic_bsz else "micro_batch_size_per_gpu"
    split = change("raise", "ulysses_sequence_parallel_size") * config.use_remove_padding
    training = change("lower", size) + turn_on(*_MODEL_FIELDS) + split
    inference = change("lower", f"infer_{size}")
    inference += turn_on("use_fused_kernels", "entropy_from_logits_with_chunking")
    advice = {f"forward {name}": inference, f"validate {name}": inference}
    if not config.forward_only:
        # The machine's `forward` is also the first half of a training pass.
        advice[f"forward {name}"] = list(dict.fromkeys(inference[:1] + training + inference))
        advice[f"backward {name}"] = training
    if not (config.forward_only or config.offload_policy):
        streaming = turn_on("offload_policy") * (config.strategy == "fsdp2")
        advice[name] = advice[f"{name}.grads"] = turn_on("param_offload")
        advice[f"{name}.optimizer"] = turn_on("optimizer_offload") or streaming
        advice[f"step {name}"] = streaming
    return {target: "; or ".join(options) for target, options in advice.items() if options}


def for_rollout(config: Any) -> dict[str, str]:
    """From verl's `RolloutConfig`, for servers on the actor's GPUs."""
    share = f"lower `{_ROLLOUT}.gpu_memory_utilization` (now {config.gpu_memory_utilization})"
    bucket = config.checkpoint_engine.update_weights_bucket_megabytes
    weights = (
        f"raise `{_ROLLOUT}.tensor_model_parallel_size` (now {config.tensor_model_parallel_size})"
    )
    sleep = "" if config.free_cache_engine else f"set `{_ROLLOUT}.free_cache_engine=True`; or "
    return {
        "rollout.kv": sleep + share,
        "rollout.weights": sleep + weights,
        "wake rollout.weights": weights,
        **dict.fromkeys(("wake rollout", "wake rollout.kv", "generate rollout"), share),
        "sync actor": (
            f"lower `{_ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes` (now {bucket})"
        ),
    }
