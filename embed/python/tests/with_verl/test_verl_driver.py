"""verl's own command, with its default trainer and its server around a real vLLM."""

from verl_setup import models  # isort: skip

import json

import order
from verl_commands import assert_stopped_once, run_under_ray, watched
from verl_job import A, settings_for

ON_CPU = ["trainer.device=cpu", f"+{A}.rollout.engine_kwargs.vllm.distributed_executor_backend=uni"]


def test_verls_driver_trains_with_a_real_vllm_until_a_sync_is_skipped(tmp_path):
    prompts, reward = tmp_path / "prompts.jsonl", tmp_path / "reward.py"
    with prompts.open("w") as file:
        for index in range(8):
            row = {
                "prompt": [{"role": "user", "content": f"Say {index}"}],
                "data_source": "made up",
                "reward_model": {"ground_truth": ""},
                "extra_info": {"index": index},
            }
            print(json.dumps(row), file=file)
    reward.write_text(
        "def compute_score(solution_str, **_): return sum(map(ord, solution_str)) % 7"
    )
    settings = f"""
        data.train_files={prompts} data.val_files={prompts} data.train_batch_size=2
        data.max_prompt_length=32 data.max_response_length=4 data.dataloader_num_workers=0
        algorithm.adv_estimator=gae critic.ppo_mini_batch_size=2
        {A}.actor.ppo_mini_batch_size=2 {A}.actor.use_kl_loss=True
        {A}.rollout.agent.num_workers=1 {A}.rollout.enforce_eager=True
        {A}.rollout.checkpoint_engine.update_weights_bucket_megabytes=1
        reward.num_workers=1 reward.custom_reward_function.path={reward}
        transfer_queue.backend.SimpleStorage.num_data_storage_units=1
        trainer.n_gpus_per_node=1 trainer.logger=[console]
        trainer.val_before_train=False trainer.total_training_steps=3
    """.split()
    settings += settings_for(models() / "tied")
    run = run_under_ray(
        tmp_path, "verl.trainer.main_ppo", *settings, *ON_CPU, plugins=",skip_a_sync"
    )

    assert run.returncode != 0, run.stdout
    assert "undefined-weights: `generate rollout`" in run.stdout, run.stdout
    assert watched(run) == {"actor", "ref", "critic", "rollout"}
    assert_stopped_once(tmp_path / "journals", "undefined-weights", step=2)
    journal = order.read_journal(tmp_path / "journals")
    order.assert_follows(journal, "verl", 1, settings, is_on_gpu=False)
