"""Counts the copies of the logits that TRL's losses hold, and compares them with the recipe's.

It runs the installed TRL's own functions on a CPU, under PyTorch's memory tracker.
"""

import os
from collections.abc import Callable

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

import torch
from torch.distributed._tools.mem_tracker import MemTracker
from trl.experimental.gkd import GKDTrainer
from trl.experimental.sdft import loss_utils
from trl.trainer.utils import selective_log_softmax

ROWS, TOKENS, VOCABULARY = 8, 256, 2048
LABELS = torch.ones(ROWS, TOKENS, dtype=torch.long)

Head = Callable[[], torch.Tensor]
Loss = Callable[[Head], torch.Tensor]


def copies(loss: Loss, dtype: torch.dtype) -> float:
    """The peak of a forward and backward, in multiples of the logits."""
    hidden = torch.randn(ROWS, TOKENS + 1, 4, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(4, VOCABULARY, dtype=torch.bfloat16)
    tracker = MemTracker()
    with tracker:
        torch.autograd.backward(loss(lambda: (hidden @ weight).to(dtype)[:, :-1]))
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    return peak / (ROWS * TOKENS * VOCABULARY * dtype.itemsize)


def divided_into_a_copy(head: Head) -> torch.Tensor:
    log_probs: torch.Tensor = selective_log_softmax(head() / 0.7, LABELS)
    return log_probs.sum()


def divided_in_place(head: Head) -> torch.Tensor:
    log_probs: torch.Tensor = selective_log_softmax(head().div_(0.7), LABELS)
    return log_probs.sum()


def divergence(beta: float) -> Loss:
    def loss(head: Head) -> torch.Tensor:
        # `compute_loss` keeps both models' outputs until it returns.
        student, teacher = head(), head().detach()
        value: torch.Tensor = GKDTrainer.generalized_jsd_loss(student, teacher, LABELS, beta)
        return value

    return loss


def top_tokens(head: Head) -> torch.Tensor:
    student, teacher = head() / 0.7, head().detach() / 0.7
    value: torch.Tensor = loss_utils.compute_topk_self_distillation_loss(
        student, teacher, distillation_topk=2, distillation_alpha=0.5, distillation_add_tail=False
    )
    log_probs: torch.Tensor = selective_log_softmax(student, LABELS)
    return value.sum() + log_probs.sum()


CASES: list[tuple[str, Loss, torch.dtype, int]] = [
    ("log-probs, temperature into a copy", divided_into_a_copy, torch.bfloat16, 2),
    ("log-probs, temperature in place", divided_in_place, torch.bfloat16, 4),
    ("log-probs, temperature into a copy", divided_into_a_copy, torch.float32, 4),
    ("log-probs, temperature in place", divided_in_place, torch.float32, 4),
    ("the top tokens, beside log-probs", top_tokens, torch.float32, 5),
    ("forward KL", divergence(0), torch.float32, 9),
    ("reverse KL", divergence(1), torch.float32, 10),
    ("mixture", divergence(0.5), torch.float32, 17),
    ("mixture", divergence(0.5), torch.bfloat16, 17),
]


def main() -> None:
    for name, loss, dtype, expected in CASES:
        measured = copies(loss, dtype)
        print(f"{measured:5.2f}  {name}, {dtype}")
        if abs(measured - expected) > 0.2:
            raise SystemExit(f"the recipe has {expected}")


if __name__ == "__main__":
    main()
