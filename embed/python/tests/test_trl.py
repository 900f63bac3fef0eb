"""TRL's own GRPOTrainer, on a tiny model with random weights."""

import contextlib
import os
from types import SimpleNamespace

import pytest
import torch
from toys import Engine, llama

import shardlock
from shardlock import errors

NEEDED = ("datasets", "peft", "tokenizers", "transformers", "trl", "shardlock.trl")
datasets, peft, tokenizers, transformers, trl, _ = map(pytest.importorskip, NEEDED)
vllm_generation = pytest.importorskip("trl.generation.vllm_generation")

WORDS = ["<pad>", "<eos>", *"abcdefgh"]


def save_model(folder):
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "a")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>"
    ).save_pretrained(folder / "model")
    llama(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1).save_pretrained(folder / "model")
    return folder


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path)


def count_b(completions, **_):
    return [float(completion.count("b")) for completion in completions]


def grpo(folder, peft_config=None, rewards=(), eval_steps=3, **options):
    prompts = datasets.Dataset.from_dict({"prompt": ["a b", "c d e", "f", "g h"]})
    args = trl.GRPOConfig(
        folder / "out",
        max_steps=4,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=8,
        num_generations=2,
        max_completion_length=4,
        beta=0.1,
        learning_rate=1e-2,
        eval_strategy="steps",
        eval_steps=eval_steps,
        save_steps=2,
        logging_steps=1,
        report_to="none",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        **options,
    )
    return trl.GRPOTrainer(
        str(folder / "model"), [count_b, *rewards], args, prompts, prompts, peft_config=peft_config
    )


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_a_run_with_a_reference_and_a_reward_model_is_watched_and_unchanged(folder):
    options = {"rewards": [str(folder / "model")], "num_iterations": 2}
    transformers.set_seed(0)
    expected = losses(grpo(folder, **options))
    with shardlock.trl.Guard("1GiB", device="cpu") as guard:
        transformers.set_seed(0)
        assert losses(grpo(folder, **options)) == expected
        seen = guard.transitions
        with pytest.warns(errors.UnwatchedWarning, match="one trainer at a time"):
            grpo(folder, **options)
        assert guard.transitions == seen
    assert seen.count("step actor") == len(expected) == 4
    assert {"generate actor", "forward actor", "forward ref", "forward reward1"} <= set(seen)
    assert not guard.violations


def test_a_lora_run_resumes_with_no_false_alarm(folder):
    options = {"peft_config": peft.LoraConfig(r=2), "gradient_accumulation_steps": 2}
    grpo(folder, **options).train()
    with shardlock.trl.Guard(device="cpu") as guard:
        grpo(folder, **options).train(resume_from_checkpoint=str(folder / "out/checkpoint-2"))
    assert guard.transitions.count("step actor") == 2
    assert guard.transitions.count("backward actor") == 4
    assert "forward actor adapter=off" in guard.transitions and not guard.violations


class Llm(Engine):
    """Stands in for `vllm.LLM`, with its model where vLLM keeps it."""

    def __init__(self, model, **_):
        super().__init__(transformers.AutoModelForCausalLM.from_pretrained(model))
        self.model.load_weights = super().load_weights
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=self.model))
        executor = SimpleNamespace(driver_worker=worker)
        self.llm_engine = SimpleNamespace(model_executor=executor)

    def __getattribute__(self, name):
        if name == "load_weights":
            raise AttributeError(name)
        return super().__getattribute__(name)

    def generate(self, prompts, **_):
        def answer(ids):
            token = int(Engine.generate(self, torch.tensor([ids]))[0, -1]) % len(WORDS)
            logprobs = [{token: SimpleNamespace(rank=1, logprob=-1.0)}]
            output = SimpleNamespace(token_ids=[token], logprobs=logprobs)
            return SimpleNamespace(prompt_token_ids=ids, outputs=[output])

        return [answer(prompt["prompt_token_ids"]) for prompt in prompts]


@pytest.fixture
def colocated(monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr(vllm_generation, "is_vllm_available", lambda **version: not version)
    monkeypatch.setattr(vllm_generation, "LLM", Llm, raising=False)
    monkeypatch.setattr(vllm_generation, "SamplingParams", dict, raising=False)


@pytest.mark.parametrize(
    ("sleeps", "bug", "outcome"),
    [
        (True, False, contextlib.nullcontext()),
        (False, False, contextlib.nullcontext()),
        (False, True, pytest.raises(errors.StaleRollout)),
    ],
)
def test_its_colocated_engine_is_watched(folder, colocated, monkeypatch, sleeps, bug, outcome):
    if bug:
        monkeypatch.setattr(vllm_generation.VLLMGeneration, "sync_weights", lambda _: None)
    with shardlock.trl.Guard(device="cpu") as guard, outcome:
        grpo(folder, use_vllm=True, vllm_enable_sleep_mode=sleeps).train()
    assert guard.transitions.count("step actor") == (1 if bug else 4)
    assert ("sync actor rollout" in guard.transitions) != bug
    assert ("sleep rollout level=2" in guard.transitions) == sleeps
    assert "rollout.weights" in guard.holders() or sleeps


@pytest.mark.parametrize("lora", [None, peft.LoraConfig(r=2)])
def test_a_checkpoint_that_it_loads_outdates_the_engine(folder, colocated, lora):
    options = {"use_vllm": True, "load_best_model_at_end": True, "eval_steps": 2}
    grpo(folder, lora, **options).train()
    with shardlock.trl.Guard(device="cpu") as guard:
        trainer = grpo(folder, lora, **options)
        trainer.train(resume_from_checkpoint=str(folder / "out/checkpoint-2"))
        assert guard.transitions.count("resume actor") == 2
        # TRL syncs only when the number of the step has changed.
        with pytest.raises(errors.StaleRollout):
            trainer.evaluate()
