//! The functions of verl that make each move. The engine workers' are in `backends::verl_worker`.

use crate::backends::verl_worker::{ENGINE_WORKERS, FSDP_ENGINE, WorkerCode};
use crate::recipe::citation::Function;

const FSDP_WORKERS: &str = "verl/workers/fsdp_workers.py";
const RAY_TRAINER: &str = "verl/trainer/ppo/ray_trainer.py";
const V1_TRAINER: &str = "verl/trainer/ppo/v1/trainer_base.py";
const SHARDING_MANAGER: &str = "verl/workers/sharding_manager/fsdp_vllm.py";
const IN_PROCESS_ROLLOUT: &str = "verl/workers/rollout/vllm_rollout/vllm_rollout_spmd.py";
const SERVER: &str = "verl/workers/rollout/vllm_rollout/vllm_async_server.py";
const AGENT_LOOP: &str = "verl/experimental/agent_loop/agent_loop.py";
const REWARD_MANAGER: &str = "verl/experimental/reward_loop/reward_model.py";

const fn legacy(name: &'static str) -> Function {
    Function::new(FSDP_WORKERS, name)
}

pub(super) const LEGACY_ACTOR: WorkerCode = WorkerCode {
    load: legacy("ActorRolloutRefWorker._build_model_optimizer"),
    shard: legacy("ActorRolloutRefWorker._build_model_optimizer"),
    build_optimizer: legacy("ActorRolloutRefWorker._build_model_optimizer"),
    first_offload: legacy("ActorRolloutRefWorker.init_model"),
    forward: legacy("ActorRolloutRefWorker.compute_log_prob"),
    update: legacy("ActorRolloutRefWorker.update_actor"),
    save: legacy("ActorRolloutRefWorker.save_checkpoint"),
    resume: legacy("ActorRolloutRefWorker.load_checkpoint"),
};

pub(super) const LEGACY_CRITIC: WorkerCode = WorkerCode {
    load: legacy("CriticWorker._build_critic_model_optimizer"),
    shard: legacy("CriticWorker._build_critic_model_optimizer"),
    build_optimizer: legacy("CriticWorker._build_critic_model_optimizer"),
    first_offload: legacy("CriticWorker.init_model"),
    forward: legacy("CriticWorker.compute_values"),
    update: legacy("CriticWorker.update_critic"),
    save: legacy("CriticWorker.save_checkpoint"),
    resume: legacy("CriticWorker.load_checkpoint"),
};

pub(super) const LEGACY_REFERENCE: WorkerCode =
    WorkerCode { forward: legacy("ActorRolloutRefWorker.compute_ref_log_prob"), ..LEGACY_ACTOR };

/// A frozen model only loads, shards and runs forward, so the rest is never cited.
pub(super) const LEGACY_REWARD: WorkerCode = WorkerCode {
    load: legacy("RewardModelWorker._build_model"),
    shard: legacy("RewardModelWorker._build_model"),
    forward: legacy("RewardModelWorker.compute_rm_score"),
    ..LEGACY_ACTOR
};

const fn prime(name: &'static str) -> Function {
    Function::new("prime/prime_fsdp_workers.py", name)
}

pub(super) const PRIME_REWARD: WorkerCode = WorkerCode {
    load: prime("PRIMERewardModelWorker._build_reward_ref_model_optimizer"),
    shard: prime("PRIMERewardModelWorker._build_reward_ref_model_optimizer"),
    build_optimizer: prime("PRIMERewardModelWorker._build_reward_ref_model_optimizer"),
    first_offload: prime("PRIMERewardModelWorker.init_model"),
    forward: prime("PRIMERewardModelWorker.compute_rm_score"),
    update: prime("PRIMERewardModelWorker.update_rm"),
    save: prime("PRIMERewardModelWorker.save_checkpoint"),
    resume: prime("PRIMERewardModelWorker.load_checkpoint"),
};

/// Where the engine workers take the actor's state dict for a sync.
pub(super) const ENGINE_WORKER_EXPORT: Function =
    Function::new(FSDP_ENGINE, "FSDPEngine.get_per_tensor_param");

pub(super) const REWARD_SERVER_START: Function =
    Function::new(REWARD_MANAGER, "RewardModelManager._initialize_llm_servers");
pub(super) const REWARD_SERVER_FIRST_SLEEP: Function =
    Function::new(REWARD_MANAGER, "RewardModelManager.__init__");
pub(super) const REWARD_SERVER_SCORE: Function = Function::new(
    "verl/experimental/reward_loop/reward_loop.py",
    "RewardLoopManager.compute_rm_score",
);
pub(super) const TEACHER_START: Function = Function::new(
    "verl/experimental/teacher_loop/teacher_model.py",
    "TeacherModelManager._initialize_llm_servers",
);

/// The functions that drive the rollout engine, in a release's default `rollout.mode`.
pub(super) struct RolloutCode {
    pub start: Function,
    pub first_sleep: Function,
    pub sleep: Function,
    pub generate: Function,
    pub validate: Function,
    /// The wakes and the sync, in the legacy workers.
    pub legacy_hand_over: Function,
    /// The same in the engine workers.
    pub engine_hand_over: Function,
}

pub(super) const ROLLOUT_0_5: RolloutCode = RolloutCode {
    start: Function::new(IN_PROCESS_ROLLOUT, "vLLMRollout.__init__"),
    first_sleep: Function::new(IN_PROCESS_ROLLOUT, "vLLMRollout.__init__"),
    sleep: Function::new(SHARDING_MANAGER, "FSDPVLLMShardingManager.__exit__"),
    generate: Function::new(RAY_TRAINER, "RayPPOTrainer.fit"),
    validate: Function::new(RAY_TRAINER, "RayPPOTrainer._validate"),
    legacy_hand_over: Function::new(SHARDING_MANAGER, "FSDPVLLMShardingManager.__enter__"),
    // First used in 0.7.0.
    engine_hand_over: Function::new(ENGINE_WORKERS, "ActorRolloutRefWorker.wake_up"),
};

const WRAPPED_ROLLOUT: &str = "verl/workers/rollout/vllm_rollout/vllm_rollout.py";

/// With vLLM before 0.7.
pub(super) const ROLLOUT_WRAPPED: RolloutCode = RolloutCode {
    start: Function::new(WRAPPED_ROLLOUT, "vLLMRollout.__init__"),
    first_sleep: Function::new(WRAPPED_ROLLOUT, "vLLMRollout.__init__"),
    ..ROLLOUT_0_5
};

/// Where the KV pool of that vLLM is made and freed.
pub(super) const WRAPPED_GENERATE: Function =
    Function::new(WRAPPED_ROLLOUT, "vLLMRollout.generate_sequences");

/// Where verl before 0.4 moves an offloaded actor for a generation.
pub(super) const WORKER_GENERATE: Function = legacy("ActorRolloutRefWorker.generate_sequences");

pub(super) const ROLLOUT_0_6: RolloutCode = RolloutCode {
    first_sleep: legacy("ActorRolloutRefWorker._build_rollout"),
    sleep: legacy("ActorRolloutRefWorker.trainer_mode"),
    legacy_hand_over: legacy("ActorRolloutRefWorker.rollout_mode"),
    ..ROLLOUT_0_5
};

pub(super) const ROLLOUT_0_7_0: RolloutCode = RolloutCode {
    start: Function::new(SERVER, "vLLMHttpServerBase.run_server"),
    first_sleep: Function::new(AGENT_LOOP, "AgentLoopManager.__init__"),
    sleep: Function::new(AGENT_LOOP, "AgentLoopManager.generate_sequences"),
    ..ROLLOUT_0_6
};

pub(super) const ROLLOUT_0_7_1: RolloutCode = RolloutCode {
    start: Function::new(SERVER, "vLLMHttpServer.run_server"),
    first_sleep: Function::new(RAY_TRAINER, "RayPPOTrainer.init_workers"),
    sleep: Function::new(SERVER, "vLLMHttpServer.sleep"),
    engine_hand_over: Function::new(ENGINE_WORKERS, "ActorRolloutRefWorker.update_weights"),
    ..ROLLOUT_0_7_0
};

pub(super) const ROLLOUT_0_8: RolloutCode =
    RolloutCode { sleep: Function::new(SERVER, "vLLMHttpServer._sleep_hybrid"), ..ROLLOUT_0_7_1 };

pub(super) const ROLLOUT_0_9: RolloutCode = RolloutCode {
    first_sleep: Function::new(V1_TRAINER, "PPOTrainer._setup"),
    generate: Function::new(V1_TRAINER, "PPOTrainer._submit_batch_to_rollout"),
    validate: Function::new(V1_TRAINER, "PPOTrainer._validate"),
    ..ROLLOUT_0_8
};
