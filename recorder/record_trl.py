"""Records the first rank of `trl grpo`, with a colocated engine that holds nothing."""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import meter
import stand_ins
import trainers
from arithmetic import is_over_double
from trl import GRPOTrainer
from trl.generation import vllm_generation
from trl.kernels import chunked_logprob
from trl.scripts import grpo

TOKEN = 65


class Llm(stand_ins.Engine):  # type: ignore[misc]
    def __init__(self, completion_tokens: int, max_model_len: int | None) -> None:
        super().__init__(completion_tokens)
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(
            model_executor=SimpleNamespace(driver_worker=worker),
            model_config=SimpleNamespace(max_model_len=max_model_len or 2**20),
        )

    def generate(self, prompts: list[dict[str, Any]], **_: Any) -> list[SimpleNamespace]:
        tokens = [TOKEN] * self.completion_tokens
        logprobs = [{TOKEN: SimpleNamespace(logprob=0.0, rank=1)}] * len(tokens)
        output = SimpleNamespace(token_ids=tokens, logprobs=logprobs)
        return [SimpleNamespace(**prompt, outputs=[output]) for prompt in prompts]


class Kernel:
    """A Triton kernel that does nothing. TRL allocates its buffers."""

    def __getitem__(self, _grid: Any) -> Any:
        return lambda *_, **__: None


def reward(completions: list[str], **_: Any) -> list[float]:
    return [float(index % 2) for index in range(len(completions))]


def main(scratch: Path) -> None:
    options, flags = trainers.parse(__doc__)
    path = flags.index("--model_name_or_path") + 1
    flags[path] = stand_ins.model_folder(flags[path], scratch)
    stand_ins.join_as(0, options.gpus)
    flags += ["--output_dir", str(scratch), "--dataset_name", "made up"]
    arguments = grpo.make_parser().parse_args_and_config(
        [*flags, "--reward_funcs", "__main__.reward"]
    )
    stand_ins.install()

    prompt_tokens = options.mean_tokens // 4
    prompts = datasets.Dataset.from_dict({"prompt": ["a" * prompt_tokens] * 4096})
    datasets.load_dataset = lambda *_, **__: {"train": prompts}
    completion_tokens = options.mean_tokens - prompt_tokens
    vllm_generation.LLM = lambda max_model_len, **_: Llm(completion_tokens, max_model_len)
    if is_over_double():
        chunked_logprob._use_triton = lambda _: True
        chunked_logprob._forward_kernel = chunked_logprob._backward_kernel = Kernel()
        chunked_logprob.triton = SimpleNamespace(cdiv=lambda *_: 1)

    engine = vllm_generation.VLLMGeneration
    starts = {
        "sync": (engine, "sync_weights"),
        "log-probs": (engine, "generate"),
        "update": (GRPOTrainer, "compute_loss"),
    }
    trainers.mark_phases(meter.Meter(options), options.steps, starts)
    with trainers.under_guard(options, "trl", flags, [starts["sync"]]):
        trainers.train(lambda: grpo.main(*arguments))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
