"""A small language model, an engine that behaves as vLLM does, and a PPO loop over them."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

VOCABULARY, WIDTH = 37, 65  # Odd, so that shards are padded.


class Toy(nn.Module):
    def __init__(self, seed=0, width=WIDTH):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.full((width,), 0.1), persistent=False)

    def forward(self, ids):
        hidden = self.embed(ids)
        hidden = hidden * self.scale.to(hidden.dtype)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return self.head(hidden)


def size_of(module):
    return sum(tensor.nbytes for tensor in [*module.parameters(), *module.buffers()])


WEIGHTS = size_of(Toy())
KV = 11 * WEIGHTS // 2


def shard(model, **options):
    for layer in model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def llama(seed=0, **sizes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        **{"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 32, **sizes},
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def with_lora(model, *others, **options):
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["q_proj"], **options}
    config = peft.LoraConfig(r=2, init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config)
    for name in others:
        model.add_adapter(name, config)
    return model


class Engine:
    """Like vLLM, it generates from whatever its weights hold, and ignores a redundant call."""

    def __init__(self, model):
        self.model = model.requires_grad_(False)
        self.sleeping = set()
        self.calls = []

    def sleep(self, level=1):
        self.calls.append(f"sleep {level}")
        if not self.sleeping:
            self.sleeping |= {"weights", "kv_cache"}
            for parameter in self.model.parameters() if level == 2 else ():
                parameter.fill_(torch.nan)

    def wake_up(self, tags=None):
        self.calls.append(f"wake {tags}")
        self.sleeping -= set(tags or self.sleeping)

    def is_sleeping(self):
        return bool(self.sleeping)

    def load_weights(self, weights):
        assert "weights" not in self.sleeping
        self.calls.append("load")
        own = dict(self.model.named_parameters())
        for name, tensor in weights:
            own[name].copy_(tensor.detach())

    def reset_prefix_cache(self):
        self.calls.append("reset")

    def collective_rpc(self, method):
        self.calls.append(method)

    def generate(self, ids):
        assert not self.sleeping
        self.calls.append("generate")
        output = self.model(ids)
        return getattr(output, "logits", output).argmax(-1)


class Unmanaged:
    """The same blocks with no shardlock: nothing moves, and the engine is synced by hand."""

    def __init__(self, ppo):
        self._ppo = ppo

    def generate(self, name, tokens=None):
        named = self._ppo.models["actor"].named_parameters()
        whole = ((n, p.full_tensor() if hasattr(p, "full_tensor") else p) for n, p in named)
        self._ppo.engine.load_weights((n.removeprefix("module."), p) for n, p in whole)
        return contextlib.nullcontext()

    def forward(self, name, tokens=None):
        return contextlib.nullcontext()

    update = forward


class Ppo:
    def __init__(self, wrap=lambda model: model, rank=0, device="cpu"):
        names = ("actor", "critic", "ref", "reward")
        self.models = {name: wrap(Toy(seed).to(device)) for seed, name in enumerate(names)}
        self.optimizers = {
            name: torch.optim.AdamW(self.models[name].parameters(), lr=1e-2) for name in names[:2]
        }
        self.engine = Engine(Toy(9).to(device))
        self.random = torch.Generator().manual_seed(rank)
        self.device = device
        self.losses = []

    def join(self, lock, kv):
        for name, model in self.models.items():
            lock.add(name, model, self.optimizers.get(name))
        lock.add_engine("rollout", self.engine, serves="actor", kv=kv)
        return lock

    def step(self, lock, tokens=4):
        prompt = torch.randint(VOCABULARY, (1, tokens), generator=self.random).to(self.device)
        with lock.generate("rollout", tokens=tokens):
            ids = (prompt + self.engine.generate(prompt)) % VOCABULARY
        scores = {}
        for name in ("reward", "actor", "ref", "critic"):
            with lock.forward(name, tokens=tokens), torch.no_grad():
                scores[name] = self.models[name](ids)
        target = sum(scores.values()) / 4
        for name in ("critic", "actor"):
            with lock.update(name, tokens=tokens):
                for _ in range(2):
                    self.optimizers[name].zero_grad()
                    loss = (self.models[name](ids) - target).square().mean()
                    loss.backward()
                    nn.utils.clip_grad_norm_(self.models[name].parameters(), 1.0)
                    self.optimizers[name].step()
                    self.losses.append(loss.item())


def train(model, optimizer, ids=None):
    output = model(torch.tensor([[1, 2, 3]]) if ids is None else ids)
    getattr(output, "logits", output).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def same(left, right):
    pairs = zip(left.state_dict().items(), right.state_dict().items(), strict=True)
    return all(a == b and torch.equal(x.cpu(), y.cpu()) for (a, x), (b, y) in pairs)
