"""The native machine, with refusals as exceptions and its journal as a file."""

import os
import warnings
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Literal

from . import _native
from ._job import Job, Model
from ._wording import in_python
from .errors import InputError, Violation

StrPath = str | os.PathLike[str]
# As the native half gives it: a rule, its message and its advice.
Refusal = tuple[str, str, str]

BY_RULE = {kind.rule: kind for kind in Violation.__subclasses__()}
_FLOOR = "process floor"
_UNRETURNED = "memory that `trim` could not return"


class Interlock:
    """Its job is learnt as it runs: change `job`, and then `revise`."""

    _is_guard = False  # Its advice is otherwise for the user of a `Placement`.

    def __init__(self, job: Job) -> None:
        self.job = job
        self.machine = _native.Machine(job)
        self.recent: deque[str] = deque(maxlen=1000)
        # What the user could change, in their trainer's own settings, if memory runs out. A key is
        # a model or a part ("ref", "actor.optimizer", "rollout.kv"), for when that lies on the GPU,
        # or a piece of work ("backward actor"), for when memory runs out in it.
        self.remedies: dict[str, str] = {}
        self._begun: str | None = None
        self._suspended: deque[str | None] = deque()
        self._journal: Path | None = None

    def revise(self) -> None:
        self.machine.revise(self.job)
        self.flush()

    def add(self, model: Model) -> None:
        self.machine.revise(replace(self.job, models=[*self.job.models, model]))
        self.job.models.append(model)

    def note_generation(self) -> None:
        if self.job.supplied_batches:
            self.job.supplied_batches = False
            self.revise()

    def check(self, transition: str) -> Violation | None:
        return self._violation(transition, self.machine.check(transition))

    def broken_rule(self, transition: str) -> str | None:
        refusal = self.machine.check(transition)
        return refusal and refusal[0]

    def begin(self, transition: str) -> None:
        violation = self._violation(transition, self.machine.begin(transition))
        self.flush()
        if violation:
            raise violation
        self._begun = transition

    def end(self, how: Literal["commit", "cancel", "fail"]) -> None:
        """Ends the transition that is under way, if there is one."""
        self.machine.end(how)
        if self._begun and how == "commit":
            self.recent.append(self._begun)
        self._begun = None
        self.flush()

    def suspend(self) -> None:
        """Leaves the transition under way, so that another can be begun beside it."""
        self.machine.suspend()
        self._suspended.append(self._begun)
        self._begun = None

    def resume(self) -> None:
        """Goes back to the oldest suspended transition, so that it can be ended."""
        self.machine.resume()
        self._begun = self._suspended.popleft()

    def apply(self, *transitions: str) -> None:
        for transition in transitions:
            self.begin(transition)
            self.end("commit")

    def holders(self) -> str:
        lines = []
        card, host = self.machine.holdings()
        if unreturned := self.job.unreturned:
            # The machine counts it in the floor.
            card = [(who, held - unreturned * (who == _FLOOR), since) for who, held, since in card]
            card = [share for share in card if share[1]] + [(_UNRETURNED, unreturned, None)]
        for place, shares in (("GPU", card), ("host", host)):
            lines += [f"the {place} holds:"] if shares else []
            for holder, held, since in sorted(shares, key=lambda share: -share[1]):
                when = f", since {since}" if since else ""
                lines.append(f"  {_native.show_size(held):>10}  {holder}{when}")
        return "\n".join(lines)

    def explain(self, error: BaseException) -> None:
        """Adds who held what to an out-of-memory error, once."""
        heading = "shardlock: when memory ran out"
        notes = getattr(error, "__notes__", [])
        if not is_out_of_memory(error) or any(note.startswith(heading) for note in notes):
            return
        during, account = self._account()
        self.machine.note_out_of_memory(during)
        self.flush()
        last = during or (self.recent[-1] if self.recent else "none")
        note = f"{heading}, the last transition was `{last}`\n{account}"
        error.__dict__["__notes__"] = [*notes, note]
        if not hasattr(error, "add_note"):  # Python 3.10 prints no notes.
            error.args = (f"{error}\n{note}",)

    @property
    def has_journal(self) -> bool:
        return self._journal is not None

    def open_journal(self, path: StrPath, rank: int, ranks: int) -> None:
        path = Path(path).absolute()
        if ranks > 1:
            path = path.with_name(f"{path.stem}.rank{rank}{path.suffix}")
        self.machine.open_journal()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.machine.take_records())
        except OSError as error:
            raise InputError(f"cannot write the journal: {error}") from error
        self._journal = path

    def flush(self) -> None:
        # Nothing is buffered, because the kernel's out-of-memory killer gives no notice.
        records = self.machine.take_records()
        if records and self._journal:
            try:
                with self._journal.open("ab") as file:
                    file.write(records)
            except OSError as error:
                self._journal = None
                warnings.warn(f"shardlock's journal ends here: {error}", stacklevel=2)

    def _account(self) -> tuple[str | None, str]:
        """What was running when memory ran out, and who held the memory."""
        return self._begun, self.holders()

    def _budget_details(self, transition: str) -> str:
        return self.holders()

    def _violation(self, transition: str, refusal: Refusal | None) -> Violation | None:
        if refusal is None:
            return None
        holders = self._budget_details(transition) if refusal[0].endswith("over-budget") else ""
        return as_violation(transition, in_python(refusal, self.job, self._is_guard), holders)


def as_violation(transition: str, refusal: Refusal, holders: str = "") -> Violation:
    rule, message, advice = refusal
    return BY_RULE[rule](transition, message, advice, holders)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, Violation):
        return False
    # Engines, NCCL and the host allocator raise plain `RuntimeError`s.
    signs = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
