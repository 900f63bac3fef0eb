"""Which of a trainer's own settings would make room, for the message after an out-of-memory error.

A remedy is offered only if the trainer's arguments have its setting, and have not used it up.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._guard.model import WatchedModel


class Remedy(NamedTuple):
    targets: tuple[str, ...]  # Keys of `Interlock.remedies`.
    setting: str
    helps: Callable[[Any], bool]  # Given the setting's value now.
    value: object = None  # What to set it to. `None` is for anything lower.
    note: str = ""


def _is_off(value: Any) -> bool:
    return not value


def _is_above_one(value: Any) -> bool:
    return isinstance(value, int) and value > 1


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0


def _is_wide_adam(value: Any) -> bool:
    return _plain(value) in ("adamw_torch", "adamw_torch_fused")


_PASSES = tuple(
    f"{verb} {model}"
    for verb in ("forward", "backward", "validate")
    for model in ("actor", "critic")
)
_ALL_PASSES = (*_PASSES, "forward ref", "forward teacher", "forward reward")
_BACKWARD = ("backward actor", "backward critic")
_TRAINING = ("forward actor", *_BACKWARD)
_STATE = ("actor.optimizer", "critic.optimizer", "step actor", "step critic")
_GENERATION = ("generate actor", "generate rollout")
_ENGINE = ("rollout.weights", "rollout.kv")
# The trainer's models are offloaded only while the engine is awake.
_ROLLOUT = ("wake rollout", "wake rollout.kv", "generate rollout")

REMEDIES = (
    Remedy(
        (*_ALL_PASSES, "generate actor"),
        "per_device_train_batch_size",
        _is_above_one,
        note="with more gradient accumulation steps for the same batch",
    ),
    Remedy(("validate actor",), "per_device_eval_batch_size", _is_above_one),
    Remedy(_TRAINING, "gradient_checkpointing", _is_off, True),
    Remedy(_TRAINING, "activation_checkpointing", _is_off, True),
    Remedy(_TRAINING, "use_liger_kernel", _is_off, True),
    Remedy((*_ALL_PASSES, *_GENERATION), "max_completion_length", _is_above_one),
    Remedy((*_ALL_PASSES, *_GENERATION), "max_new_tokens", _is_above_one),
    Remedy((*_ALL_PASSES, *_GENERATION), "response_length", _is_above_one),
    Remedy(_ALL_PASSES, "max_length", _is_above_one),
    Remedy(_STATE, "optim", _is_wide_adam, "adamw_8bit", "which needs bitsandbytes"),
    Remedy(("ref",), "precompute_ref_log_probs", _is_off, True),
    Remedy(("teacher",), "offload_teacher_model", _is_off, True),
)
COLOCATED_REMEDIES = (
    Remedy(_ENGINE, "vllm_enable_sleep_mode", _is_off, True),
    Remedy(_ENGINE, "sleep_level", _is_off, 1),
    Remedy(("rollout.kv", *_ROLLOUT), "vllm_gpu_memory_utilization", _is_positive),
    Remedy(("rollout.weights",), "vllm_mode", "colocate".__eq__, "server", "on other GPUs"),
    Remedy(_ROLLOUT, "offload_model", _is_off, True),
    Remedy(_ROLLOUT, "offload_optimizer", _is_off, True),
    Remedy(("sync actor",), "move_model_batches", _is_off, 8, "to sync a part at a time"),
)
# Only where there is a KL term to drop. In DPO, `beta` is the loss's own temperature.
KL_REMEDY = Remedy(("ref",), "beta", _is_positive, 0, "which drops the KL term and the reference")
# ms-swift's trainers accept these from TRL's classes, and its command line does not.
_NOT_IN_SWIFT = {
    "activation_checkpointing",
    "precompute_ref_log_probs",
    "response_length",
    "vllm_enable_sleep_mode",
}


def for_trainer(trainer: Any, models: Sequence[WatchedModel]) -> dict[str, str]:
    args = getattr(trainer, "args", None)
    bases = type(trainer).__mro__
    is_swift = any(base.__module__.startswith("swift.") for base in bases)
    remedies = list(REMEDIES)
    if getattr(args, "use_vllm", False) and getattr(args, "vllm_mode", None) == "colocate":
        remedies += COLOCATED_REMEDIES
    if any(base.__name__ in ("GRPOTrainer", "RLOOTrainer") for base in bases):
        remedies.append(KL_REMEDY)

    left_out = set(_NOT_IN_SWIFT) if is_swift else set()
    if hasattr(args, "activation_checkpointing") and not is_swift:
        left_out.add("gradient_checkpointing")  # Its old name.
    fsdp_config = getattr(args, "fsdp_config", None)
    if isinstance(fsdp_config, dict) and fsdp_config.get("activation_checkpointing"):
        left_out |= {"activation_checkpointing", "gradient_checkpointing"}

    advice: dict[str, list[str]] = {}
    for remedy in remedies:
        if not hasattr(args, remedy.setting) or remedy.setting in left_out:
            continue
        now = getattr(args, remedy.setting)
        if remedy.helps(now):
            for target in remedy.targets:
                advice.setdefault(target, []).append(_sentence(remedy, now, is_swift))
    if not any(model.parts.adapters for model in models if model.name == "actor"):
        lora = "`--tuner_type lora`" if is_swift else "a `peft_config`"
        for target in ("actor.grads", "actor.optimizer", "ref"):
            advice.setdefault(target, []).append(f"train an adapter, with {lora}")
    if trainer.accelerator.num_processes > 1 and not getattr(trainer, "is_fsdp_enabled", False):
        fsdp = "`--fsdp fsdp2`" if is_swift else "FSDP2 (`fsdp_version: 2` in Accelerate's config)"
        for target in ("actor", "actor.grads", "actor.optimizer", "ref"):
            advice.setdefault(target, []).append(f"shard it, with {fsdp}")
    for model in models:  # A trainer may have several teachers or reward models.
        for pattern in ("{}", "forward {}"):
            if sentences := advice.get(pattern.format(model.parts.role)):
                advice[pattern.format(model.name)] = sentences
    return {target: "; or ".join(sentences) for target, sentences in advice.items()}


def _sentence(remedy: Remedy, now: Any, is_swift: bool) -> str:
    """As the setting is written on ms-swift's command line, or else in a config class."""

    def written(value: Any) -> str:
        return str(_plain(value)).lower() if is_swift else repr(_plain(value))

    name = f"--{remedy.setting}" if is_swift else remedy.setting
    if remedy.value is None:
        change = f"lower `{name}`"
    else:
        change = f"set `{name}{' ' if is_swift else '='}{written(remedy.value)}`"
    note = f", {remedy.note}" if remedy.note else ""
    return f"{change} (now {written(now)}){note}"


def _plain(value: Any) -> Any:
    """transformers turns some strings into members of an enumeration."""
    return getattr(value, "value", value)
