"""Brings the ledger up to date with what a trainer has done to its models since the last block."""

from .._interlock import Interlock
from .._torch.ranks import Ranks
from . import setup
from .mover import Mover


def notice_changes(interlock: Interlock, ranks: Ranks, mover: Mover) -> None:
    models = mover.models.values()
    [is_reshaped] = ranks.agree("the models", [any(it.parts.is_reshaped() for it in models)])
    if is_reshaped:
        for model in models:
            model.survey()
            setup.agree_on_sizes(ranks, f"sizes of {model.name}", model.spec)
        mover.replan()
    for parts in (model.parts for model in models):
        if parts.leftover_adapter and parts.leftover_adapter != parts.active_adapter():
            parts.leftover_adapter = None
    for buffer in (buffer for model in models for buffer in model.host_buffers.values()):
        buffer.stranded.reconcile()
    mover.stranded.revise(may_have_grown=False)
    _notice_training_state(interlock, mover)
    if interlock.job.offload_chunk:
        [has_grown] = ranks.agree("the mappings", [sum(it.adopt() for it in models)])
        if has_grown:
            mover.trim()  # The ledger's cache could otherwise leave no room for the larger part.
            for model in models:
                setup.agree_on_sizes(ranks, f"sizes of {model.name}", model.spec)
            mover.replan()


def _notice_training_state(interlock: Interlock, mover: Mover) -> None:
    """A trainer may have cleared gradients, or loaded an optimizer's state."""
    placement = interlock.machine.placement
    for name, model in mover.models.items():
        if placement(f"{name}.grads") != "meta" and not model.tensors("grads"):
            model.drop_grads()
            interlock.apply(f"discard {name}.grads")
        if placement(f"{name}.optimizer") == "meta" and model.tensors("optimizer"):
            if placement(f"{name}.{model.parts.own_adapter or 'weights'}") == "card":
                mover.hold(model, model.spec.optimizer)
            interlock.apply(f"resume {name}")
