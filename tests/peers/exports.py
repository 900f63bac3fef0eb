"""Train with the `train` example, export, and have transformers and PEFT load the result.

The first three steps of one model run as two processes under torchrun, over the driver double.
Usage: exports.py PROGRAMS, the folder that cargo builds into.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification

PROGRAMS = Path(sys.argv[1])
TOKENS = torch.arange(12)[None]
RANK, ALPHA = 2, 6
SIZES = {
    "vocab_size": 53,
    "hidden_size": 16,
    "intermediate_size": 21,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}


def run(*command: object) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.check_output([str(word) for word in command], text=True, env=environment)


def train(base: Path, checkpoints: str, *kind: object) -> None:
    run(PROGRAMS / "examples/train", base, base.with_name(checkpoints), *kind)


def train_under_torchrun(base: Path, checkpoints: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(port), "--no-python"]
    trainer = [PROGRAMS / "examples/train", base, base.with_name(checkpoints)]
    report = run(PROGRAMS / "over-double", 2, *launcher, *trainer)
    assert "rank 0 of 2: step 3" in report and "rank 1 of 2: step 3" in report, report


def export(base: Path, checkpoints: str, *options: object) -> Path:
    source, to = base.with_name(checkpoints) / "model", base.with_name(f"{checkpoints}-export")
    run(PROGRAMS / "shardlock", "export", source, to, "--base", base, *options)
    return to


def load(folder: Path, kind: Any = AutoModelForCausalLM) -> Any:
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def trained_by_pytorch(base: Path, steps: int) -> Any:
    model = load(base)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = 0.01 / step
        for parameter in model.parameters():
            parameter.grad = parameter.detach() - 1
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


def check_model(base: Path, launched: bool) -> None:
    (train_under_torchrun if launched else train)(base, "full")
    train(base, "full")
    found, expected = load(export(base, "full", "--file-size", "8KiB")), trained_by_pytorch(base, 6)
    assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)
    assert_close(found(TOKENS).logits, expected(TOKENS).logits)


def check_adapter(base: Path) -> None:
    train(base, "lora", RANK)
    folder = export(base, "lora", "--lora-alpha", ALPHA)
    found = PeftModel.from_pretrained(load(base), folder)
    tensors = load_file(folder / "adapter_model.safetensors")
    assert_close(get_peft_model_state_dict(found), tensors, rtol=0, atol=0)
    name = "model.layers.1.self_attn.k_proj"
    a, b = (tensors[f"base_model.model.{name}.lora_{letter}.weight"] for letter in "AB")
    before, after = (it.get_submodule(name).weight for it in (load(base), found.merge_and_unload()))
    assert b.abs().min() > 0.01
    assert_close(after, before + ALPHA / RANK * b @ a)


def check_critic(base: Path) -> None:
    train(base, "critic", "critic")
    found = load(export(base, "critic", "--dtype", "bf16"), AutoModelForTokenClassification)
    values = found(TOKENS).logits
    assert (values.shape, values.dtype) == ((1, 12, 1), torch.bfloat16)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    for family, settings in FAMILIES.items():
        with tempfile.TemporaryDirectory() as folder:
            base, config = Path(folder, "base"), AutoConfig.for_model(family, **SIZES, **settings)
            AutoModelForCausalLM.from_config(config).save_pretrained(base)
            check_model(base, launched=family == "llama")
            check_adapter(base)
            check_critic(base)
        print(f"{family}: model, adapter and critic load")


if __name__ == "__main__":
    main()
