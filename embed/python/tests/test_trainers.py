"""What the guard finds in a `transformers.Trainer`, what it cannot watch, and what it advises."""

import ast
import dataclasses
import re
from types import SimpleNamespace

import pytest
import torch
from test_trl import count_b, grpo, save_model, transformers, trl
from torch import nn
from toys import Engine, llama

import shardlock.trl
from shardlock import InputError, errors
from shardlock._switch.settings import Settings
from shardlock._trainers import remedies
from shardlock._trainers.switched_guard import SwitchedGuard

ROWS = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4


@pytest.fixture
def guard():
    guard = Settings().install(SwitchedGuard)
    yield guard
    guard.remove()


@pytest.fixture
def make(tmp_path):
    def make(model=None, kind=transformers.Trainer, **options):
        args = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_strategy="no", use_cpu=True, disable_tqdm=True
        )
        if "model_init" not in options:
            options["model"] = model or llama()
        return kind(args=args, train_dataset=ROWS, **options)

    return make


def roles(guard):
    return {model.name: model.parts.role for model in guard._models}


def unwatched(recwarn):
    return [str(it.message) for it in recwarn if it.category is errors.UnwatchedWarning]


def test_models_are_found_by_kind_wherever_they_are_kept(guard, make, recwarn):
    trainer = make()
    trainer.value_model = llama()
    trainer.teacher_models = {"maths": llama(), "code": llama()}
    trainer.reward_funcs = [count_b, SimpleNamespace(model=llama())]
    trainer.reward_funcs.append(llama())
    trainer.Scorer = llama().requires_grad_(False)
    trainer.projection = nn.Linear(2, 2)
    trainer.both = nn.ModuleList([trainer.model, trainer.value_model])
    trainer.loss = nn.CrossEntropyLoss()
    trainer.train()
    assert roles(guard) == {
        "actor": "actor",
        "critic": "critic",
        "teacher0": "teacher",
        "teacher1": "teacher",
        "reward1": "reward",
        "reward2": "reward",
        "scorer": "reward",
        "projection": "critic",
    }
    assert guard.transitions.count("step actor") == 2 and not unwatched(recwarn)


def test_a_model_that_is_made_anew_for_each_run_is_followed(guard, make, recwarn):
    trainer = make(model_init=lambda: llama())
    trainer.train()
    trainer.train()
    assert guard.transitions.count("step actor") == 4 and not unwatched(recwarn)


def test_what_cannot_be_watched_is_named_and_the_run_goes_on(guard, make, recwarn):
    trainer = make()
    trainer.ref_model = nn.ModuleList([trainer.model.lm_head, nn.Linear(2, 2)])
    trainer.reward_funcs = [SimpleNamespace(judge=llama().to("meta"), llm=Engine(llama()))]
    trainer.llm, trainer.spare = Engine(llama()), Engine(llama())
    trainer.train()
    reasons = {
        "trainer.ref_model": "shares parameters with `actor`",
        "trainer.reward_funcs[0].llm": "serves a reward",
        "trainer.spare": "follows one engine, `trainer.llm`",
        "trainer.reward_funcs[0].judge": "not on the GPU",
    }
    for warning, (path, reason) in zip(unwatched(recwarn), reasons.items(), strict=True):
        assert f"`{path}`" in warning and reason in warning
    assert guard.transitions.count("step actor") == 2


def test_a_server_that_lags_by_design_is_not_followed(guard, make, recwarn):
    from trl.generation.vllm_client import VLLMClient

    trainer = make()
    trainer.args.async_generate = True
    trainer.vllm_client = VLLMClient.__new__(VLLMClient)
    [warning] = unwatched(recwarn)
    assert "lag by design" in warning and not guard._engines


@pytest.mark.parametrize(
    "plugin", [{"deepspeed_plugin": object()}, {"fsdp_plugin": SimpleNamespace(fsdp_version=1)}]
)
def test_deepspeed_and_fsdp1_are_refused_unless_the_switch_installed_the_guard(plugin, recwarn):
    trainer = transformers.Trainer.__new__(transformers.Trainer)
    accelerator = SimpleNamespace(state=SimpleNamespace(**plugin))
    with shardlock.trl.Guard(), pytest.raises(InputError, match="DeepSpeed or FSDP1"):
        trainer.accelerator = accelerator
    with Settings().install(SwitchedGuard):
        trainer.accelerator = accelerator
    [warning] = unwatched(recwarn)
    assert "DeepSpeed or FSDP1" in warning


def test_each_stage_of_a_script_is_watched(guard, make, tmp_path, recwarn):
    first = make()
    first.train()
    second = grpo(save_model(tmp_path))
    second.reward_model = first.model  # Its optimizer is still alive.
    second.train()
    third = make(second.model)
    third.train()
    assert guard.transitions.count("step actor") == 2 + 4 + 2 and not unwatched(recwarn)
    first.train()
    assert "one trainer at a time" in unwatched(recwarn)[0]


def test_a_trainer_is_watched_after_the_last_one_has_raised(guard, make, recwarn):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    first = make(callbacks=[Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        first.train()
    make().train()
    assert guard.transitions.count("step actor") == 1 + 2 and not unwatched(recwarn)


def test_advice_names_what_the_user_of_the_switch_can_reach(guard, make):
    trainer = make()
    engine = Engine(llama())
    guard.watch_engine("rollout", engine, serves="actor")
    engine.generate(torch.tensor([[1]]))
    trainer.train()
    with pytest.raises(errors.StaleRollout) as caught:
        engine.generate(torch.tensor([[1]]))
    text = str(caught.value)
    assert "`SHARDLOCK_WARN=stale-rollout`" in text and "`shardlock.Guard.installed." in text
    assert "max_lag=" not in text


def test_a_trainer_made_in_the_middle_of_a_run_does_not_take_over(guard, make, recwarn):
    class Inner(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            make()

    make(callbacks=[Inner()]).train()
    [warning] = unwatched(recwarn)
    assert "one trainer at a time" in warning and guard.transitions.count("step actor") == 2


def test_running_out_of_memory_names_the_settings_as_they_stand(guard, tmp_path):
    def exhaust(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    trainer = grpo(save_model(tmp_path), activation_checkpointing=False)
    trainer.model.lm_head.weight.register_hook(exhaust)
    with pytest.raises(torch.OutOfMemoryError) as error:
        trainer.train()
    note = "\n".join(error.value.__notes__)
    assert "lower `per_device_train_batch_size` (now 4)" in note
    assert "set `activation_checkpointing=True` (now False)" in note
    assert "set `beta=0` (now 0.1)" in note
    assert "vllm" not in note


@pytest.mark.parametrize("kind", ["GRPO", "RLOO", "DPO"])
def test_trl_accepts_each_remedy_which_is_then_offered_no_more(kind, tmp_path):
    def advice(args):
        trainer = getattr(trl, f"{kind}Trainer").__new__(getattr(trl, f"{kind}Trainer"))
        trainer.args, trainer.accelerator = args, SimpleNamespace(num_processes=1)
        return " ".join(remedies.for_trainer(trainer, []).values())

    config = getattr(trl, f"{kind}Config")
    options = {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
    if kind != "DPO":
        options |= {"use_vllm": True, "vllm_mode": "colocate", "beta": 0.1}
    text = advice(config(tmp_path, **options))
    changes = dict(re.findall(r"set `(\w+)=([^`]+)`", text))
    named = {*changes, *re.findall(r"lower `(\w+)`", text)}
    assert len(named) >= 6 and named <= {field.name for field in dataclasses.fields(config)}
    assert ("beta" in named) == ("vllm_enable_sleep_mode" in named) == (kind != "DPO")
    for name, value in changes.items():
        changed = config(tmp_path, **options | {name: ast.literal_eval(value)})
        assert f"`{name}=" not in advice(changed)
