"""Tensors' names: how they are grouped, and how a message lists them."""

from collections.abc import Collection

_SHOWN_MAX = 3


def family(name: str) -> str:
    """What `attention.q_proj.weight` and `attention.k_proj.bias` have in common."""
    return ".".join(name.split(".")[:-2])


def list_names(names: Collection[str]) -> str:
    shown = ", ".join(f"`{name}`" for name in sorted(names)[:_SHOWN_MAX])
    more = len(names) - _SHOWN_MAX
    return f"{shown} and {more} more" if more > 0 else shown
