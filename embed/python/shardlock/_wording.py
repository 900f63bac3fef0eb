"""A refusal in the words of a Python trainer. The machine's own are those of a job file."""

import re
from typing import NamedTuple

from ._job import Job


class Advice(NamedTuple):
    """In both texts, `{name}` is the model or engine at fault and `{actor}` the one it serves."""

    rule: str
    sign: str  # Words of the message that this is for. With none, it is for the rest of the rule's.
    guard: str
    placement: str = ""  # If it differs.


# Phrases of the machine's messages, and what Python has for them.
_PHRASES = {
    "is streamed": "is under FSDP's `CPUOffloadPolicy`",
    "was sharded from meta": "was made on the meta device and then given storage",
    "is on meta": "is on the meta device",
    "was read from its source again": "was loaded from its first checkpoint again",
    ": `resume` after `build-optimizer`, or `reset-optimizer` to do without it": "",
    "the `resume`: discard them first": "the checkpoint was loaded",
    "its last `backward` deferred that": "its last backward pass ran with gradient sync off",
    "and no refresh of it is declared": "so its weights must not be replaced",
    "it is loaded, offloaded and onloaded": "it does not sleep or wake",
    "a model, part or phase that the job does not have": "a model or a part that is not known",
    "runs `forward`": "runs forward passes",
}

_UNDER_SWITCH = {
    ", or raise `max_lag=`": "",
    "`gpu_memory=`": "`SHARDLOCK_GPU_MEMORY`",
    "`guard.": "`shardlock.Guard.installed.",
}

_SYNC = (
    "load the weights of `{actor}` into the engine {when}; if they get there by a way that the "
    'guard cannot see, call `guard.declare("sync {actor} {name}")` once they have'
)
_IN_GENERATE = 'use the engine inside `with lock.generate("{name}")`, which wakes and syncs it'

# The first that fits is taken.
ADVICE = [
    Advice(
        "broken-tie",
        "",
        "tie them again after `to_empty()`, as transformers' `model.tie_weights()` does",
    ),
    Advice("copy-in-flight", "", "let the copy finish first, as with `torch.cuda.synchronize()`"),
    Advice(
        "double-sleep",
        "",
        "remove the repeated `sleep()` or `wake_up()`, or make each branch leave the engine in "
        "the same state",
        "leave `sleep()` and `wake_up()` to the `Placement`",
    ),
    Advice(
        "generation-in-flight",
        "",
        "let the engine's requests finish, or abort them, before it sleeps or loads weights",
    ),
    Advice(
        "gpu-over-budget",
        "",
        "move what this work does not use to the CPU, put the engine to sleep, shard over more "
        "GPUs, or give the engine a smaller KV cache; `gpu_memory=` is the budget",
        "use smaller micro-batches, shard over more GPUs, or give the engine a smaller KV cache; "
        "`gpu_memory=` is the budget, and `floor=` what is set aside from it",
    ),
    Advice(
        "host-over-budget",
        "",
        "keep fewer models on the CPU, or put the engine to sleep with `sleep(level=2)`",
        "raise `host_memory=`, or raise `gpu_memory=` so that less has to leave the GPU",
    ),
    Advice(
        "illegal-transition",
        "meta device",
        "give it storage with `to_empty()`, and load its weights",
    ),
    Advice("illegal-transition", "", "remove the call, or make it on what it was meant for"),
    Advice(
        "indivisible",
        "",
        "shard over a number of ranks that divides the world size, and pass that as `shards=`",
        "shard over a number of ranks that divides the size of `group=`",
    ),
    Advice(
        "ledger-mismatch",
        "",
        "find what still refers to its tensors: a `state_dict()`, a hook, a view or a gathered copy",
    ),
    Advice("left-gathered", "", "call `model.reshard()` once the work that needs it whole is done"),
    Advice(
        "lost-update",
        "only copy",
        "move it with `model.cpu()` instead; if it has been saved, say so first with "
        '`guard.declare("save {name}")`',
        'save it inside `with lock.save("{name}")` first',
    ),
    Advice(
        "lost-update",
        "",
        "load the checkpoint into both the model and its optimizer, and then call "
        '`guard.declare("resume {name}")`',
        'load both the model and its optimizer inside `with lock.resume("{name}")`',
    ),
    Advice(
        "mode-conflict",
        "CPUOffloadPolicy",
        "remove the call of `to()`, `cuda()` or `cpu()`, or shard without `offload_policy=`",
    ),
    Advice(
        "mode-conflict",
        "adapter",
        "give `{name}` a PEFT adapter to train, or send the engine all of its weights",
    ),
    Advice("mode-conflict", "", "take a step after each backward pass, or use `fully_shard`"),
    Advice(
        "not-resident",
        "asleep",
        "call the engine's `wake_up()` first: its weights for a sync, and its KV cache too to "
        "generate",
        _IN_GENERATE,
    ),
    Advice("not-resident", "meta device", "give it storage and load its weights first"),
    Advice("not-resident", "not sharded", "call `fully_shard` on the model before this work"),
    Advice(
        "not-resident",
        ".optimizer`",
        "move the tensors of `optimizer.state` back to the GPU before `optimizer.step()`",
        'step inside `with lock.update("{name}")`',
    ),
    Advice(
        "not-resident",
        "",
        "move all of it to the GPU before this work, as with `model.to(device)`",
        "do this work inside a block that names `{name}`",
    ),
    Advice("paused-trainer", "", "call `torch_memory_saver.resume()` before this work"),
    Advice(
        "phase-order",
        "no batch",
        "generate a batch first",
        "make a batch first, inside `with lock.generate(...)`",
    ),
    Advice(
        "phase-order",
        "",
        "take the old log-probs and values before the batch's first `optimizer.step()`",
        'take them before `lock.update("{name}")`; a pass that only reports on the model belongs '
        'in `lock.validate("{name}")`',
    ),
    Advice(
        "ranks-diverge",
        "",
        "make the decision on one rank and broadcast it, or agree on the largest count",
    ),
    Advice(
        "redundant-move",
        "",
        "remove the repeated call, or give it only the tags that have yet to move",
    ),
    Advice("save-in-flight", "", "wait until the checkpoint has been written"),
    Advice(
        "stale-backup",
        "",
        "call `optimizer.step()` first, and then copy the weights to their CPU backup",
    ),
    Advice(
        "stale-kv",
        "",
        "call the engine's `reset_prefix_cache()` after loading its weights, or raise `max_lag=`",
        "let every request finish before the block ends, or raise `max_lag=`",
    ),
    Advice(
        "stale-optimizer",
        "",
        "build the optimizer after `fully_shard` and anything else that replaces parameters; if a "
        "sharded model has run by then, call `model.reshard()` first",
    ),
    Advice(
        "stale-rollout",
        "",
        _SYNC.replace("{when}", "after each update, or raise `max_lag=`"),
        _IN_GENERATE,
    ),
    Advice(
        "step-order",
        "no optimizer",
        "build the optimizer from the parameters of `{name}`",
        "give `lock.add(...)` the model's optimizer",
    ),
    Advice(
        "step-order",
        "not been reduced",
        "call `model.set_requires_gradient_sync(True)` before the step's last backward pass",
    ),
    Advice("step-order", "checkpoint", "call `optimizer.zero_grad()` after loading a checkpoint"),
    Advice(
        "step-order",
        "",
        "call `loss.backward()` before `optimizer.step()`, and `optimizer.zero_grad()` only after",
    ),
    Advice(
        "undefined-weights",
        "dummy, dropped",
        _SYNC.replace("{when}", "after it starts or wakes from `sleep(level=2)`"),
        _IN_GENERATE,
    ),
    Advice("undefined-weights", "buffers", "compute its buffers again, such as rotary tables"),
    Advice(
        "undefined-weights",
        "",
        'load a checkpoint into it, and then call `guard.declare("resume {name}")`',
        'load a checkpoint into it inside `with lock.resume("{name}")`',
    ),
    Advice(
        "unsharded-reload",
        "",
        "call `fully_shard` before the model is moved to the GPU, or leave it on the CPU until "
        "then: sharding puts each rank's rows on its GPU",
    ),
    Advice(
        "wrong-adapter",
        "merged into",
        "call `model.unmerge_adapter()` first",
    ),
    Advice("wrong-adapter", "base weights", "send the engine all of the weights"),
    Advice(
        "wrong-adapter",
        "",
        "switch to the right adapter with `model.set_adapter(...)`, and keep it on until the "
        "backward pass is over; `adapters=` gives each its role",
    ),
    Advice(
        "wrong-role",
        "cannot be trained",
        "run it under `torch.no_grad()` and keep it out of the optimizer; if it is meant to "
        'learn, give it `role="actor"` or `role="critic"`',
    ),
    Advice(
        "wrong-role",
        "original weights",
        "take the reference's log-probs from a copy that is never trained or overwritten",
        "keep an untouched copy as the reference, or add it with `refreshed=True` and rewrite it "
        "inside `with lock.refresh(...)`",
    ),
    Advice(
        "wrong-role",
        "must not be replaced",
        "leave its weights as they are",
        "add it with `refreshed=True`",
    ),
    Advice("wrong-role", "", "name the right model, or correct its `role=` or `serves=`"),
]


def in_python(refusal: tuple[str, str, str], job: Job, is_guard: bool) -> tuple[str, str, str]:
    """Takes and returns a rule, its message and its advice."""
    rule, message, _ = refusal
    for phrase, plain in _PHRASES.items():
        message = message.replace(phrase, plain)
    advice = next(it for it in ADVICE if it.rule == rule and it.sign in message)
    text = advice.guard if is_guard else advice.placement or advice.guard
    named = re.search(r"`([^`.]+)", message)
    name = named[1] if named else "NAME"
    actor = next((model.serves for model in job.models if model.name == name), None)
    return rule, message, text.format(name=name, actor=actor)


def under_switch(advice: str, rule: str) -> str:
    """For a user who has set `SHARDLOCK_GUARD`, and so has no `guard` and passes no arguments."""
    for phrase, plain in _UNDER_SWITCH.items():
        advice = advice.replace(phrase, plain)
    return f"{advice}; `SHARDLOCK_WARN={rule}` makes this a warning"
