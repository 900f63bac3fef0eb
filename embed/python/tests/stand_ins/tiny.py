"""What real trainers need to run on a CPU: a tiny model, and ranks that open no TCP store.

Importing this imports neither PyTorch nor transformers.
"""

import atexit
import datetime
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_model(folder, *, tied=True, labels=None):
    """Writes a random two-layer Qwen2 with one token for each byte, and returns its path as text.

    With `labels=1` it has the head of a reward model or a critic. Call it before `join`, after
    which transformers writes only on rank 0.
    """
    import tokenizers
    import torch
    import transformers

    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), PAD, START, END]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=vocabulary,
        merges=[],
        eos_token=END,
        pad_token=PAD,
        additional_special_tokens=[START, END],
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    config = transformers.Qwen2Config(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=256,
        tie_word_embeddings=tied,
        pad_token_id=vocabulary[PAD],
        bos_token_id=vocabulary[PAD],
        eos_token_id=vocabulary[END],
    )
    kind = transformers.Qwen2ForCausalLM
    if labels is not None:
        kind, config.num_labels = transformers.Qwen2ForSequenceClassification, labels
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        kind(config).save_pretrained(folder)
    return str(folder)


def run_ranks(count, *arguments, env=None, timeout=600):
    """Runs `python ARGUMENTS` once for each rank, and returns their `CompletedProcess`es.

    Each should call `join`. Its `stdout` has both streams. Once a rank has failed, the others get
    a few seconds to do so too, and are then killed.
    """
    with tempfile.TemporaryDirectory() as scratch:
        logs = [Path(scratch, f"rank{rank}.log") for rank in range(count)]
        processes = []
        try:
            for rank, log in enumerate(logs):
                variables = os.environ | _variables(rank, count, f"{scratch}/store") | (env or {})
                with log.open("w") as file:
                    command = [sys.executable, *map(str, arguments)]
                    processes.append(
                        subprocess.Popen(command, env=variables, stdout=file, stderr=file)
                    )
            _wait(processes, timeout)
        finally:
            for process in processes:
                process.kill()
        return [
            subprocess.CompletedProcess(process.args, process.wait(), log.read_text())
            for process, log in zip(processes, logs, strict=True)
        ]


def join():
    """Joins the gloo group of `run_ranks`, or else makes a group of one. Returns the rank."""
    import torch.distributed as dist

    if "TINY_STORE" not in os.environ:
        os.environ.update(_variables(0, 1, f"{tempfile.mkdtemp()}/store"))
    if not dist.is_initialized():
        dist.init_process_group(
            "gloo",
            init_method=f"file://{os.environ['TINY_STORE']}",
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
            timeout=datetime.timedelta(seconds=300),
        )
        # PyTorch aborts at exit if gloo's threads still hold a collective's tensors.
        atexit.register(time.sleep, 0.5)
    return dist.get_rank()


def allow_accelerate_fsdp():
    """Accelerate turns FSDP on only for accelerators. This turns it on for gloo ranks too."""
    import torch
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    original = AcceleratorState.__init__

    def initialise(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            chosen = {"distributed_type": DistributedType.FSDP, "device": torch.device("cpu")}
            PartialState._shared_state.update(chosen)
            vars(state).update(chosen, fsdp_plugin=fsdp_plugin)

    AcceleratorState.__init__ = initialise


def _variables(rank, count, store):
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "TINY_STORE": store,
        "GLOO_SOCKET_IFNAME": "lo",
        # Trainers want these to be set. Nothing listens there.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29871",
    }


def _wait(processes, timeout):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        if None not in statuses:
            return
        if any(statuses):
            deadline = min(deadline, time.monotonic() + 20)
        time.sleep(0.1)
