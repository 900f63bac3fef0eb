"""A plug-in that gives verl's trainer a fault: after step 2 it wakes the servers with no sync."""

import sys

from shardlock._switch.imports import when_imported

HOME = "verl.trainer.ppo.v1.trainer_sync"


def spoil():
    kind = sys.modules[HOME].PPOTrainerSync
    sync = kind.on_step_end

    def on_step_end(trainer):
        if trainer.global_steps == 2:
            trainer.checkpoint_manager.wake_up_replicas()
        else:
            sync(trainer)

    kind.on_step_end = on_step_end


when_imported(HOME, spoil)
