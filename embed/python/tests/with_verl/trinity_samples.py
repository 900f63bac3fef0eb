"""Made-up experiences in place of Trinity-RFT's explorer, and a sync that is lost at step 4."""

import torch
from trinity.algorithm.sample_strategy.sample_strategy import SampleStrategy
from trinity.common.experience import Experience
from trinity.trainer.verl.trainer import VERLTrainer


class Samples(SampleStrategy):
    async def sample(self, step, **_):
        batch = [
            Experience(
                tokens=torch.randint(200, (8,)),
                prompt_length=4,
                logprobs=torch.full((4,), -5.0),
                reward=float(reward),
            )
            for reward in range(2)
        ]
        return batch, {}, []

    @classmethod
    def default_args(cls):
        return {}

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass


_sync = VERLTrainer.save_state_dict


async def _sync_unless_at_step_4(trainer):
    if trainer.global_steps != 4:
        await _sync(trainer)


VERLTrainer.save_state_dict = _sync_unless_at_step_4
