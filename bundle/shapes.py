"""The training steps whose memory is predicted and measured."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Model:
    name: str
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool

    def config(self) -> dict[str, Any]:
        """As in a config.json."""
        return {key: value for key, value in vars(self).items() if key != "name"}


@dataclass(frozen=True)
class Shape:
    """One rank of FSDP2, with fp32 weights, bf16 compute and `foreach` AdamW."""

    model: Model
    shards: int
    tokens: int
    micro_batches: int = 1
    checkpointing: bool = True
    reshard: bool = True
    logprob: str = "fused"
    entropy: bool = False

    def flags(self) -> list[str]:
        """What tells `shardlock inspect` the same."""
        flags = ["--shards", str(self.shards), "--tokens", str(self.tokens)]
        if self.micro_batches > 1:
            flags += ["--micro-batches", str(self.micro_batches)]
        if not self.checkpointing:
            flags.append("--no-checkpointing")
        if not self.reshard:
            flags.append("--no-reshard")
        if self.logprob != "fused":
            flags += ["--logprob", self.logprob]
        if self.entropy:
            flags.append("--entropy")
        return flags

    def name(self) -> str:
        return " ".join([self.model.name, *self.flags()])


SMOLLM2 = Model("SmolLM2-1.7B", "llama", 49152, 2048, 8192, 24, 32, 32, 64, True)
LLAMA2 = Model("Llama-2-7B", "llama", 32000, 4096, 11008, 32, 32, 32, 128, False)
LLAMA3 = Model("Llama-3.2-1B", "llama", 128256, 2048, 8192, 16, 32, 8, 64, True)
QWEN2_SMALL = Model("Qwen2.5-0.5B", "qwen2", 151936, 896, 4864, 24, 14, 2, 64, True)
QWEN2 = Model("Qwen2.5-7B", "qwen2", 152064, 3584, 18944, 28, 28, 4, 128, False)
QWEN3 = Model("Qwen3-4B", "qwen3", 151936, 2560, 9728, 36, 32, 8, 128, True)

# Between them, the peak comes in a gather, a layer, the loss, a layer's backward and the update.
FULL = [
    Shape(QWEN2, shards=8, tokens=4096),
    Shape(QWEN2_SMALL, shards=1, tokens=4096, logprob="log-softmax"),
    Shape(LLAMA3, shards=1, tokens=2048),
    Shape(QWEN3, shards=8, tokens=8192, entropy=True),
    Shape(LLAMA2, shards=16, tokens=16384, micro_batches=2),
    Shape(SMOLLM2, shards=4, tokens=4096, checkpointing=False, reshard=False),
]


def shrunk(shape: Shape) -> Shape:
    """The same settings on two layers of an eighth of the width."""
    whole = shape.model
    model = replace(
        whole,
        name=f"a slice of {whole.name}",
        vocab_size=whole.vocab_size // 16,
        hidden_size=whole.hidden_size // 8,
        intermediate_size=whole.intermediate_size // 8,
        num_hidden_layers=2,
        head_dim=whole.head_dim // 8,
    )
    return replace(shape, model=model, tokens=shape.tokens // 8)


SMALL = [shrunk(shape) for shape in FULL]
