"""The switch in verl 0.9.1, and in Trinity-RFT 0.6, whose trainer is built on it.

A run is many Ray actors, and each knows only some of the facts:

- A worker holds the models on one GPU. It has the guard, and sees the steps and the syncs.
- The driver starts the inference servers, puts them to sleep and sends them prompts. It tells the
  workers before it does, so each worker's machine has the whole story of its GPU.
- The servers and the agent loops are left alone. An agent loop would only log our exception.
"""

from .._switch.settings import Settings
from . import driver, launcher, trinity, worker

_is_on = False


def switch_on(settings: Settings) -> None:
    """Every process of a run gets all the hooks, and they act only where their calls are made."""
    global _is_on
    if _is_on:
        return
    launcher.pass_on(settings)
    worker.install()
    driver.install()
    trinity.install()
    _is_on = True
