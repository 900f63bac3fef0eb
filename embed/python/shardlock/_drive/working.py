"""What is known of each piece of work's working memory, and what to leave free beyond that."""

from .._job import Model

# Work that has never run is given this much of the GPU, where moving things can free that much.
_UNMEASURED_SHARE = 0.75


class WorkingMemory:
    """What was measured goes into the job, and so is judged. A guess only makes room."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tokens: dict[tuple[str, str], int] = {}
        self._ran_out: set[tuple[str, str]] = set()

    def spare(self, model: Model, verb: str, tokens: int) -> int:
        key = (model.name, verb)
        if key in self._ran_out:
            return self._capacity
        if key not in self._tokens:
            return int(self._capacity * _UNMEASURED_SHARE)
        seen = self._tokens[key]
        if not 0 < seen < tokens:
            return 0
        # In proportion, which errs on the safe side unless attention is quadratic.
        return min(model.working[verb] * (tokens - seen) // seen, self._capacity)

    def learn(self, model: Model, verb: str, tokens: int, measured: int) -> bool:
        """Returns whether the job has changed."""
        key = (model.name, verb)
        self._ran_out.discard(key)
        self._tokens[key] = max(self._tokens.get(key, 0), tokens)
        has_grown = measured > model.working.setdefault(verb, 0)
        if has_grown:
            model.working[verb] = measured
        return has_grown

    def note_exhaustion(self, model: Model, verb: str) -> None:
        """The next try gets the whole GPU."""
        self._ran_out.add((model.name, verb))
