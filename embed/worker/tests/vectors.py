"""Write vectors.json and smollm.json: what PyTorch, transformers and PEFT compute.

The tiny models' weights follow from their names, here and in worker/fixtures.rs, so none is stored.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

Json = dict[str, Any]
Loss = Callable[[nn.Module, slice], Tensor]

SIZES: Json = {
    "vocab_size": 16,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
LLAMA3: Json = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 100,
}
CONFIGS: dict[str, Json] = {
    "llama": {"tie_word_embeddings": True, "mlp_bias": True, "rope_scaling": LLAMA3},
    "qwen2": {"rope_theta": 500.0, "rms_norm_eps": 1e-3},
    "qwen3": {"head_dim": 8, "attention_bias": True, "pad_token_id": 9},
}
# The second prompt is longer than a block of queries.
PROMPTS = [[3, 9, 4], [(n * n + n // 3) % 16 for n in range(140)]]
RESPONSES = [[5, 5, 12, 1], [7], [2, 15, 1], [8, 6, 11, 0, 13]]
SEQUENCES = [(PROMPTS[n // 2], response) for n, response in enumerate(RESPONSES)]
TEMPERATURE = 0.7
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def wave(name: str, count: int) -> Tensor:
    phase = sum(place * byte for place, byte in enumerate(name.encode(), 1))
    index = torch.arange(count, dtype=torch.float64)
    return (0.3 * torch.sin(phase + 0.37 * index * index) + ("norm" in name)).float()


def build(family: str, kind: Any, adapter: Json | None = None, **extra: Any) -> nn.Module:
    keys = json.loads(json.dumps(SIZES | CONFIGS[family] | extra))
    model = kind.from_config(transformers.AutoConfig.for_model(family, **keys))
    if adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(**adapter))
    for name, parameter in model.named_parameters():
        name = name.replace(".modules_to_save", "").replace(".default", "")
        name = name.replace(".base_layer", "").removeprefix("base_model.model.")
        parameter.data = wave(name, parameter.numel()).view_as(parameter)
    built: nn.Module = model.eval()
    return built


def outputs(model: nn.Module, chosen: slice) -> Tensor:
    """The head's output before each response token."""
    return torch.cat(
        [
            model(input_ids=torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
            for prompt, response in SEQUENCES[chosen]
        ]
    )


def score(logits: Tensor, tokens: list[int]) -> tuple[Tensor, Tensor]:
    table = logits.log_softmax(-1)
    return table[range(len(tokens)), tokens], -(table.exp() * table).sum(-1)


def policy(model: nn.Module, chosen: slice = slice(None)) -> tuple[Tensor, Tensor]:
    tokens = [token for response in RESPONSES[chosen] for token in response]
    return score(outputs(model, chosen) / TEMPERATURE, tokens)


def column(name: str, chosen: slice) -> Tensor:
    """Made-up numbers for each response token."""
    lengths = [len(response) for response in RESPONSES]
    return torch.cat(wave(name, sum(lengths)).split(lengths)[chosen])


def train(model: nn.Module, loss_of: Loss) -> Json:
    """Two mini-batches of two sequences."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-3, betas=(0.8, 0.9), weight_decay=0.1)
    losses, norms = [], []
    for chosen in (slice(0, 2), slice(2, 4)):
        optimizer.zero_grad()
        loss = loss_of(model, chosen)
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(trained, 0.05).item())
        optimizer.step()
    return {"loss": sum(losses) / 2, "grad_norm": sum(norms) / 2}


def actor(model: nn.Module) -> Json:
    with torch.no_grad():
        before, entropies = policy(model)
    starts = before.split([len(response) for response in RESPONSES])

    def loss_of(model: nn.Module, chosen: slice) -> Tensor:
        log_probs, entropy = policy(model, chosen)
        start, advantages = torch.cat(starts[chosen]), column("advantages", chosen)
        ratio = (log_probs - start - column("old", chosen)).exp()
        surrogate = torch.min(ratio * advantages, ratio.clamp(0.9, 1.15) * advantages)
        gap = start + column("reference", chosen) - log_probs
        return (-surrogate + 0.3 * (gap.exp() - gap - 1) - 0.1 * entropy).mean()

    figures = train(model, loss_of)
    return figures | {"before": before, "entropies": entropies, "after": policy(model)[0]}


def critic(model: nn.Module) -> Json:
    before = outputs(model, slice(None))[:, 0].detach()
    starts = before.split([len(response) for response in RESPONSES])

    def loss_of(model: nn.Module, chosen: slice) -> Tensor:
        values, returns = outputs(model, chosen)[:, 0], column("returns", chosen)
        old = torch.cat(starts[chosen]) + column("old", chosen)
        held = torch.clamp(values, old - 0.1, old + 0.1)
        return 0.5 * torch.max((values - returns) ** 2, (held - returns) ** 2).mean()

    return train(model, loss_of) | {"before": before, "after": outputs(model, slice(None))[:, 0]}


def scores(model: nn.Module) -> Tensor:
    return torch.cat([model(input_ids=torch.tensor([p + r])).logits[0] for p, r in SEQUENCES])


def estimates() -> Json:
    rewards, values = wave("rewards", 12), wave("values", 12)
    groups = rewards.view(3, 4)
    grouped = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
    surprises = rewards + 0.9 * torch.cat([values[1:], torch.zeros(1)]) - values
    ahead = torch.arange(12)[None] - torch.arange(12)[:, None]
    advantages = ((0.9 * 0.8) ** ahead).triu() @ surprises
    rates = {}
    for name, more in (("constant_with_warmup", {}), ("cosine_with_min_lr", {"min_lr_rate": 0.1})):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
        schedule = transformers.get_scheduler(name, optimizer, 3, 10, more)
        rates[name] = [2.0 * schedule.lr_lambdas[0](step) for step in range(10)]
    return rates | {
        "grouped": grouped.flatten(),
        "advantages": advantages,
        "returns": advantages + values,
        "whitened": (advantages - advantages.mean()) * torch.rsqrt(advantages.var() + 1e-8),
    }


def tiny() -> Json:
    language = transformers.AutoModelForCausalLM
    by_token = transformers.AutoModelForTokenClassification
    by_sequence = transformers.AutoModelForSequenceClassification
    lora = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj", "down_proj"]}
    judge = {"r": 3, "lora_alpha": 2, "target_modules": ["k_proj", "up_proj"], "use_rslora": True}
    judging = build("qwen2", by_sequence, judge | {"task_type": "SEQ_CLS"}, num_labels=1)
    return {
        "configs": {name: SIZES | keys | {"model_type": name} for name, keys in CONFIGS.items()},
        "adapters": {"policy": lora, "judge": judge},
        "sequences": SEQUENCES,
        **{family: actor(build(family, language)) for family in CONFIGS},
        "lora": actor(build("qwen2", language, lora)),
        "critic": critic(build("qwen2", by_token, num_labels=1)),
        "reward_model": scores(build("qwen2", by_sequence, num_labels=1)),
        "reward_adapter": scores(judging),
        "estimates": estimates(),
    }


def smollm() -> Json:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(
        "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n"
        "<|im_start|>assistant\nThe capital of France is Paris.<|im_end|>",
        add_special_tokens=False,
    )
    runs = []
    for temperature in (1.0, TEMPERATURE):
        model.zero_grad()
        logits = model(input_ids=torch.tensor([tokens])).logits[0, :-1] / temperature
        log_probs, entropies = score(logits, tokens[1:])
        (-log_probs.mean()).backward()
        gradients = [it.grad for it in model.parameters() if it.grad is not None]
        norm = torch.stack([gradient.double().norm() for gradient in gradients]).norm()
        run = {"logprobs": log_probs, "entropies": entropies, "grad_norm": norm}
        runs.append(run | {"temperature": temperature})
    return {"model": SMOLLM, "token_ids": tokens, "runs": runs}


def write(name: str, vectors: Json) -> None:
    vectors["versions"] = {it.__name__: it.__version__ for it in (torch, transformers, peft)}
    lines = (
        f"  {json.dumps(key)}: {json.dumps(value, default=Tensor.tolist)}"
        for key, value in vectors.items()
    )
    Path(__file__).with_name(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write("vectors.json", tiny())
    if "--tiny" not in sys.argv:
        write("smollm.json", smollm())
