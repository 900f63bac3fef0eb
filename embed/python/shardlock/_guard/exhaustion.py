"""What a user is told when memory runs out, or is about to."""

from .._interlock import Interlock
from .._job import Job
from .._native import show_size
from .gauge import Reading


def measured(reading: Reading | None, parts_bytes: int) -> str:
    """What the GPU held beside the parts that the guard watches."""
    if reading is None:
        return ""
    used = reading.reserved + reading.outside
    cached = reading.reserved - reading.allocated
    shares = [
        (used - cached - parts_bytes, "activations, contexts, NCCL and whatever is not watched"),
        (cached, "cached by PyTorch, in pieces that it could not use"),
    ]
    lines = [f"  {show_size(size):>10}  {holder}" for size, holder in shares if size > 0]
    heading = f"the GPU had {show_size(used)} of {show_size(reading.total)} in use, which includes:"
    return "\n".join([heading, *lines]) if lines else ""


def working(job: Job, transition: str) -> str:
    """The working memory that earlier runs of `transition` took."""
    verb, name, *_ = [*transition.split(), ""]
    size = sum(model.working.get(verb, 0) for model in job.models if model.name == name)
    return f"`{verb} {name}` has been measured to take {show_size(size)} more" if size else ""


def remedies(interlock: Interlock, during: str | None) -> str:
    """What to change: first for the largest part that lay idle, and last for the work itself."""
    verb, *words = (during or "nothing").split()
    names = {model.name for model in interlock.job.models}
    busy = {word.partition(".")[0] for word in words} & names
    known = interlock.remedies
    lines = []
    for holder, _, _ in sorted(interlock.machine.holdings()[0], key=lambda share: -share[1]):
        name, _, part = holder.partition(".")
        is_spare_state = part == "optimizer" and verb != "step"
        if name not in names or (name in busy and not is_spare_state and part != "kv"):
            continue
        if remedy := known.get(holder) or (name not in busy and known.get(name)):
            lines.append(remedy)
        elif not known and name not in busy:
            lines.append(f"take `{name}` off the GPU while it is not in use")
    if during and (remedy := known.get(" ".join([verb, *words[:1]]))):
        lines.append(remedy)
    elif verb in ("forward", "backward"):
        lines.append("give each pass fewer tokens")
    return (
        "\n".join(["to free memory:", *(f"  {it}" for it in dict.fromkeys(lines))]) if lines else ""
    )
