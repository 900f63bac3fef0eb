"""Llama, Qwen2 and Qwen3 in plain PyTorch, for a Python that has no transformers.

It makes and frees the same tensors, in the same order, as transformers' classes do. So a name
that lives longer than it needs to, or an expression that could be shorter, may be deliberate.
bundle/tests compares the two.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

Config = dict[str, Any]
Rotation = tuple[Tensor, Tensor]


def flash_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Keeps no scores and repeats no KV heads. Heads come before tokens going in, and after."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        mixed = nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
    return mixed.transpose(1, 2).contiguous()


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    half = heads.shape[-1] // 2
    return heads * cos + torch.cat([-heads[..., half:], heads[..., :half]], -1) * sin


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, narrow: Tensor) -> Tensor:
        wide = narrow.float()
        wide = wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
        return self.weight * wide.to(narrow.dtype)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.head_size = config["hidden_size"], config["head_dim"]
        query = config["num_attention_heads"] * self.head_size
        key = config["num_key_value_heads"] * self.head_size
        biased, normed = config["model_type"] == "qwen2", config["model_type"] == "qwen3"
        self.query = nn.Linear(hidden, query, biased)
        self.key = nn.Linear(hidden, key, biased)
        self.value = nn.Linear(hidden, key, biased)
        self.output = nn.Linear(query, hidden, False)
        self.query_norm = Norm(self.head_size) if normed else nn.Identity()
        self.key_norm = Norm(self.head_size) if normed else nn.Identity()

    def forward(self, hidden: Tensor, rotation: Rotation) -> Any:
        by_head = (-1, self.head_size)
        query = self.query_norm(self.query(hidden).unflatten(-1, by_head)).transpose(1, 2)
        key = self.key_norm(self.key(hidden).unflatten(-1, by_head)).transpose(1, 2)
        value = self.value(hidden).unflatten(-1, by_head).transpose(1, 2)
        query, key = rotate(query, rotation), rotate(key, rotation)
        return self.output(flash_attention(query, key, value).flatten(2))


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, wide = config["hidden_size"], config["intermediate_size"]
        self.attention = Attention(config)
        self.gate = nn.Linear(hidden, wide, False)
        self.up = nn.Linear(hidden, wide, False)
        self.down = nn.Linear(wide, hidden, False)
        self.attention_norm, self.mlp_norm = Norm(hidden), Norm(hidden)

    def forward(self, hidden: Tensor, rotation: Rotation) -> Any:
        hidden = hidden + self.attention(self.attention_norm(hidden), rotation)
        return hidden + self.mlp(self.mlp_norm(hidden))

    def mlp(self, hidden: Tensor) -> Any:
        return self.down(nn.functional.silu(self.gate(hidden)) * self.up(hidden))


class Backbone(nn.Module):
    def __init__(self, config: Config, checkpointing: bool) -> None:
        super().__init__()
        self.head_size, self.checkpointing = config["head_dim"], checkpointing
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))
        self.norm = Norm(config["hidden_size"])

    def forward(self, ids: Tensor) -> Any:
        embeddings = self.embed_tokens(ids)
        hidden, rotation = embeddings, self.rotation(embeddings)
        for layer in self.layers:
            if self.checkpointing and self.training:
                hidden = checkpoint(layer, hidden, rotation, use_reentrant=False)
            else:
                hidden = layer(hidden, rotation)
        return self.norm(hidden)

    def rotation(self, like: Tensor) -> Rotation:
        positions = torch.arange(like.shape[1], device=like.device)
        exponents = torch.arange(0, self.head_size, 2, device=like.device) / self.head_size
        angles = (positions[:, None] / 10_000**exponents).repeat(1, 2)
        return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


class Llama(nn.Module):
    """Its attributes have transformers' names, so that one function shards both."""

    def __init__(self, config: Config, checkpointing: bool) -> None:
        super().__init__()
        self.model = Backbone(config, checkpointing)
        self.lm_head = nn.Linear(config["hidden_size"], config["vocab_size"], False)

    def forward(self, ids: Tensor) -> Any:
        return self.lm_head(self.model(ids))
