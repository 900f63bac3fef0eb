"""Importing this turns the guard on in verl, as `SHARDLOCK_GUARD=1` does.

It is for verl's own setting: `actor_rollout_ref.model.external_lib=shardlock.verl`. The switch's
variables still count, so `SHARDLOCK_GUARD=warn` only warns, and `SHARDLOCK_GUARD=0` turns it off.
"""

import os

from . import _verl
from ._switch import settings

__all__: list[str] = []

if not os.environ.get(settings.SWITCH):
    os.environ[settings.SWITCH] = "1"
if _chosen := settings.read():
    _verl.switch_on(_chosen)
