//! The functions of verl that make each move. The engine workers' are in `backends::verl_worker`.

use crate::backends::verl_worker::{ENGINE_WORKER, ENGINE_WORKERS, FSDP_ENGINE, WorkerCode};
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
#[derive(Clone, Copy)]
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

const fn on_megatron(name: &'static str) -> Function {
    Function::new("verl/workers/megatron_workers.py", name)
}

pub(super) const MEGATRON_ACTOR: WorkerCode = WorkerCode {
    load: on_megatron("ActorRolloutRefWorker._build_model_optimizer"),
    shard: on_megatron("ActorRolloutRefWorker._build_model_optimizer"),
    build_optimizer: on_megatron("ActorRolloutRefWorker._build_model_optimizer"),
    first_offload: on_megatron("ActorRolloutRefWorker.init_model"),
    forward: on_megatron("ActorRolloutRefWorker.compute_log_prob"),
    update: on_megatron("ActorRolloutRefWorker.update_actor"),
    save: on_megatron("ActorRolloutRefWorker.save_checkpoint"),
    resume: on_megatron("ActorRolloutRefWorker.load_checkpoint"),
};

pub(super) const MEGATRON_CRITIC: WorkerCode = WorkerCode {
    load: on_megatron("CriticWorker._build_critic_model_optimizer"),
    shard: on_megatron("CriticWorker._build_critic_model_optimizer"),
    build_optimizer: on_megatron("CriticWorker._build_critic_model_optimizer"),
    first_offload: on_megatron("CriticWorker.init_model"),
    forward: on_megatron("CriticWorker.compute_values"),
    update: on_megatron("CriticWorker.update_critic"),
    save: on_megatron("CriticWorker.save_checkpoint"),
    resume: on_megatron("CriticWorker.load_checkpoint"),
};

pub(super) const MEGATRON_REFERENCE: WorkerCode = WorkerCode {
    forward: on_megatron("ActorRolloutRefWorker.compute_ref_log_prob"),
    ..MEGATRON_ACTOR
};

pub(super) const MEGATRON_REWARD: WorkerCode = WorkerCode {
    load: on_megatron("RewardModelWorker._build_rm_model"),
    shard: on_megatron("RewardModelWorker._build_rm_model"),
    first_offload: on_megatron("RewardModelWorker.init_model"),
    forward: on_megatron("RewardModelWorker.compute_rm_score"),
    ..MEGATRON_ACTOR
};

const fn megatron_engine(name: &'static str) -> Function {
    Function::new("verl/workers/engine/megatron/transformer_impl.py", name)
}

/// The engine worker of every role, with Megatron inside it.
pub(super) const MEGATRON_ENGINE: WorkerCode = WorkerCode {
    load: megatron_engine("MegatronEngine._build_megatron_module"),
    shard: megatron_engine("MegatronEngine._build_megatron_module"),
    build_optimizer: megatron_engine("MegatronEngine._build_optimizer"),
    first_offload: megatron_engine("MegatronEngine.initialize"),
    save: megatron_engine("MegatronEngine.save_checkpoint"),
    resume: megatron_engine("MegatronEngine.load_checkpoint"),
    ..ENGINE_WORKER
};

pub(super) const MEGATRON_EXPORT: Function = megatron_engine("MegatronEngine.get_per_tensor_param");

const fn veomni(name: &'static str) -> Function {
    Function::new("verl/workers/engine/veomni/transformer_impl.py", name)
}

pub(super) const VEOMNI_ENGINE: WorkerCode = WorkerCode {
    load: veomni("VeOmniEngine._build_model_optimizer"),
    shard: veomni("VeOmniEngine._build_model_optimizer"),
    build_optimizer: veomni("VeOmniEngine._build_optimizer"),
    first_offload: veomni("VeOmniEngine.initialize"),
    save: veomni("VeOmniEngine.save_checkpoint"),
    resume: veomni("VeOmniEngine.load_checkpoint"),
    ..ENGINE_WORKER
};

pub(super) const VEOMNI_EXPORT: Function = veomni("VeOmniEngine.get_per_tensor_param");

/// Where a sync crosses to GPUs of the engine's own, from 0.7.1.
pub(super) const CHECKPOINT_ENGINE_SYNC: Function =
    Function::new("verl/checkpoint_engine/base.py", "CheckpointEngineManager.update_weights");
/// The same before that.
pub(super) const RECIPE_SYNC: Function = Function::new(
    "recipe/one_step_off_policy/ray_trainer.py",
    "OneStepOffRayTrainer.sync_rollout_weights",
);

impl RolloutCode {
    /// The same under Megatron, whose legacy workers hand over by themselves.
    pub(super) fn on_megatron(self) -> Self {
        const MANAGER: &str = "verl/workers/sharding_manager/megatron_vllm.py";
        if self.has_sharding_managers() {
            let sleep = Function::new(MANAGER, "MegatronVLLMShardingManager.__exit__");
            let legacy_hand_over = Function::new(MANAGER, "MegatronVLLMShardingManager.__enter__");
            return Self { sleep, legacy_hand_over, ..self };
        }
        let legacy_hand_over = on_megatron("ActorRolloutRefWorker.rollout_mode");
        if self.sleep != ROLLOUT_0_6.sleep {
            return Self { legacy_hand_over, ..self };
        }
        let sleep = on_megatron("ActorRolloutRefWorker.trainer_mode");
        let first_sleep = on_megatron("ActorRolloutRefWorker._build_rollout");
        Self { first_sleep, sleep, legacy_hand_over, ..self }
    }

    /// The same with SGLang as the engine.
    pub(super) fn with_sglang(self, is_megatron: bool) -> Self {
        const IN_PROCESS: &str = "verl/workers/rollout/sglang_rollout/sglang_rollout.py";
        const SGLANG_SERVER: &str = "verl/workers/rollout/sglang_rollout/async_sglang_server.py";
        const FSDP: &str = "verl/workers/sharding_manager/fsdp_sglang.py";
        const MEGATRON: &str = "verl/workers/sharding_manager/megatron_sglang.py";
        let in_process = Function::new(IN_PROCESS, "SGLangRollout._init_inference_engine");
        if self.has_sharding_managers() {
            let (sleep, legacy_hand_over) = if is_megatron {
                let function = |name| Function::new(MEGATRON, name);
                (
                    function("MegatronSGLangShardingManager.sleep"),
                    function("MegatronSGLangShardingManager.wake_up"),
                )
            } else {
                let function = |name| Function::new(FSDP, name);
                (
                    function("FSDPSGLangShardingManager.sleep"),
                    function("FSDPSGLangShardingManager.wake_up"),
                )
            };
            let first_sleep = Function::new(IN_PROCESS, "AsyncEngine.resume_memory_occupation");
            return Self { start: in_process, first_sleep, sleep, legacy_hand_over, ..self };
        }
        if self.start == ROLLOUT_0_6.start {
            return Self { start: in_process, ..self };
        }
        Self {
            start: Function::new(SGLANG_SERVER, "SGLangHttpServer.launch_server"),
            sleep: Function::new(SGLANG_SERVER, "SGLangHttpServer.sleep"),
            ..self
        }
    }

    /// Before 0.6, a class for each pair of trainer and engine makes the hand-over.
    fn has_sharding_managers(&self) -> bool {
        self.first_sleep == ROLLOUT_0_5.first_sleep
    }
}
