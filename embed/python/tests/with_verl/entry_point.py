"""Imports verl with the switch off, on and misspelt. It is set too late for the `.pth` file."""

import os

os.environ["VERL_USE_EXTERNAL_MODULES"] = ""

# What takes the time is imported once, before the forks.
import ray  # noqa: F401
import tensordict  # noqa: F401
import transformers  # noqa: F401

for value in ("", "1", "yes"):
    if child := os.fork():
        os.waitpid(child, 0)
        continue
    os.environ["SHARDLOCK_GUARD"] = value
    try:
        from verl.single_controller.base import Worker

        print("hooked" if hasattr(Worker.__init__, "__wrapped__") else "untouched", flush=True)
    except ValueError as error:
        print(error, flush=True)
    finally:
        os._exit(0)
