"""What a Python user is told can be acted on in Python."""

import inspect
import os
import re
import warnings
from pathlib import Path

import pytest
import torch
from toys import WEIGHTS, Engine, Toy, train

import shardlock
from shardlock import InputError, errors
from shardlock._job import Job, Model
from shardlock._wording import ADVICE, in_python

# CI runs a copy of these tests outside the checkout.
SOURCE = Path(os.environ.get("SHARDLOCK_CHECKOUT", Path(__file__).parent / "../../.."), "core/src")
RULES = sorted(kind.rule for kind in shardlock.Violation.__subclasses__())
JOB = Job(models=[Model("it", "rollout", serves="policy")])
# Arguments of other people's functions.
FOREIGN = {"offload_policy", "level"}


def messages(rule):
    """Every sentence that the rule can give, from its source."""
    code = (SOURCE / "rules" / f"{rule.replace('-', '_')}.rs").read_text().split("\n};\n", 1)[1]
    code = re.sub(r"\\\n\s*", "", re.sub(r"//.*", "", code))
    parts = ["it.weights", "it.optimizer"]
    sentences = re.findall(r'"([^"]+)"', code)
    return [it.format(model="it", part=part, facts="") for it in sentences for part in parts]


def job_file_words():
    """The steps of a schedule and their options, from the grammar."""
    grammar = re.findall(
        r'^    "([a-z].*)",$', (SOURCE / "schedule/text.rs").read_text(), re.MULTILINE
    )
    words = {word for line in grammar for word in re.findall(r"[a-z][a-z-]+", line)}
    assert {"onload", "build-optimizer", "keep-kv", "defer"} <= words
    return words


def assert_is_python(text, owner):
    """Each piece of code in it is a name, a call, or an argument that `owner` takes."""
    methods = [it for _, it in inspect.getmembers(owner, inspect.isfunction)]
    arguments = {name for it in methods for name in inspect.signature(it).parameters} | FOREIGN
    variable = "guard" if owner is shardlock.Guard else "lock"
    for code in re.findall(r"`([^`]+)`", text):
        assert code.split()[0] not in job_file_words() and " = " not in code, text
        assert set(re.findall(r"(\w+)=", code)) <= arguments, text
        for receiver, method in re.findall(r"\b(guard|lock)\.(\w+)", code):
            assert receiver == variable and hasattr(owner, method), text
    assert not re.search(r"\b(job|onload\w*|streamed|phase)\b", text), text


@pytest.mark.parametrize("owner", ["Guard", "Placement"])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_speaks_python(rule, owner):
    assert messages(rule)
    for message in messages(rule):
        if "this phase writes" not in message:  # Python declares no phases.
            _, message, advice = in_python((rule, message, ""), JOB, owner == "Guard")
            assert advice
            assert_is_python(f"{message} {advice}", getattr(shardlock, owner))


def test_no_advice_waits_for_a_message_that_never_comes():
    for advice in ADVICE:
        said = [in_python((advice.rule, it, ""), JOB, True)[1] for it in messages(advice.rule)]
        assert any(advice.sign in message for message in said), advice


def test_each_user_is_advised_in_their_own_words():
    with shardlock.Guard(device="cpu") as guard:
        guard.watch("policy", model := Toy(), role="actor")
        guard.watch_engine("vllm", engine := Engine(Toy()), serves="policy")
        train(model, torch.optim.AdamW(model.parameters()))
        with pytest.raises(errors.StaleRollout) as stale:
            engine.generate(torch.tensor([1]))
        assert (stale.value.rule, stale.value.transition) == ("stale-rollout", "generate vllm")
        [declared] = re.findall(r'`guard.declare\("(.*)"\)`', stale.value.advice)
        guard.declare(declared)
        engine.generate(torch.tensor([1]))

    with pytest.raises(errors.GpuOverBudget, match="`floor=`"):
        shardlock.Placement(WEIGHTS // 2, device="cpu").add("ref", Toy())

    simulator = shardlock.Simulator(Path(__file__).parent / "jobs/grpo.toml")
    with pytest.raises(errors.UnshardedReload, match="`shard` itself"):
        simulator.run("load actor", "onload actor")


def sized(argument, value):
    if argument in ("gpu_memory", "host_memory", "floor"):
        yield lambda: shardlock.Placement(device="cpu", **{argument: value})
        if argument == "gpu_memory":
            yield lambda: shardlock.Guard(value)
        return
    options = {"serves": "actor", "kv": 0, argument: value}
    lock = shardlock.Placement(device="cpu")
    lock.add("actor", Toy())
    yield lambda: lock.add_engine("rollout", Engine(Toy()), **options)
    with shardlock.Guard(device="cpu") as guard:
        guard.watch("actor", Toy())
        yield lambda: guard.watch_engine("rollout", Engine(Toy()), **options)


@pytest.mark.parametrize("argument", ["gpu_memory", "host_memory", "floor", "weights", "kv"])
def test_a_size_that_cannot_be_meant_as_bytes(argument):
    for call in sized(argument, 80):
        with pytest.warns(UserWarning, match=f'{argument}=80 .* 80 bytes.*"80GiB"') as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]
    for call in sized(argument, "80"):
        with pytest.raises(InputError, match=f"{argument}: .* has no unit"):
            call()
    for value in (0, "80B", WEIGHTS):
        for call in sized(argument, value):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                call()
