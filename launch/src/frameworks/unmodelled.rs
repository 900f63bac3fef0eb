//! The frameworks that are not modelled, so that a launch of one is named as such.

use crate::read::Invocation;

/// How a launch of one framework is told.
struct Unmodelled {
    name: &'static str,
    /// The commands that start it without naming Python.
    tools: &'static [&'static str],
    /// Parts of the name of its module or script, with dots for slashes.
    programs: &'static [&'static str],
    /// Beginnings of arguments and keys that no modelled framework has.
    keys: &'static [&'static str],
}

#[rustfmt::skip]
const UNMODELLED: &[Unmodelled] = &[
    Unmodelled { name: "OpenRLHF", tools: &[], programs: &["openrlhf."], keys: &["vllm_num_engines", "vllm.num_engines", "colocate_all_models"] },
    Unmodelled { name: "slime", tools: &[], programs: &["slime.train"], keys: &["rollout_num_gpus", "sglang_mem_fraction_static", "hf_checkpoint"] },
    Unmodelled { name: "NeMo-RL", tools: &[], programs: &["nemo_rl.", "examples.run_grpo_math"], keys: &["policy.model_name", "policy.dtensor_cfg", "policy.megatron_cfg", "grpo.num_prompts_per_step"] },
    Unmodelled { name: "AReaL", tools: &[], programs: &["areal.launcher", "areal.infra.launcher", "realhf."], keys: &["allocation_mode", "gconfig."] },
    Unmodelled { name: "ROLL", tools: &[], programs: &["start_rlvr_pipeline", "start_rlvr_vl_pipeline", "start_agentic_pipeline"], keys: &["actor_train.", "actor_infer."] },
    Unmodelled { name: "SkyRL", tools: &[], programs: &["skyrl_train.", "skyrl.train"], keys: &["trainer.placement.", "generator.num_inference_engines"] },
    Unmodelled { name: "prime-rl", tools: &[], programs: &["prime_rl."], keys: &["orchestrator."] },
    Unmodelled { name: "LLaMA-Factory", tools: &["llamafactory-cli"], programs: &["llamafactory."], keys: &["finetuning_type"] },
    Unmodelled { name: "Axolotl", tools: &["axolotl"], programs: &["axolotl.cli"], keys: &["trl.use_vllm", "trl.reward_funcs", "trl.max_completion_length"] },
    Unmodelled { name: "torchtune", tools: &["tune"], programs: &["torchtune."], keys: &["checkpointer._component_"] },
    Unmodelled { name: "ms-swift's Megatron back end", tools: &["megatron"], programs: &["swift.cli._megatron"], keys: &[] },
];

pub(super) fn tools() -> impl Iterator<Item = &'static str> {
    UNMODELLED.iter().flat_map(|framework| framework.tools).copied()
}

/// The name of the framework that `run` starts, if it is one that is known and not modelled.
pub(crate) fn unmodelled(run: &Invocation) -> Option<&'static str> {
    let module = run.program.replace('/', ".");
    let tool = run.program.split_once(' ').map(|(tool, _)| tool);
    let starts = |framework: &&Unmodelled| {
        framework.tools.iter().any(|known| tool == Some(known))
            || framework.programs.iter().any(|part| module.contains(part))
    };
    let has_keys = |framework: &&Unmodelled| framework.keys.iter().any(|key| run.mentions(key));
    let found = UNMODELLED.iter().find(starts).or_else(|| UNMODELLED.iter().find(has_keys));
    found.map(|framework| framework.name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::read::{Environment, Launch};

    #[test]
    fn a_framework_is_told_by_its_program_or_its_keys() {
        for (command, name) in [
            ("python3 -m openrlhf.cli.train_ppo_ray --pretrain x", Some("OpenRLHF")),
            ("python3 train.py --actor-num-nodes 1 --rollout-num-gpus-per-engine 2", Some("slime")),
            ("uv run python examples/run_grpo.py policy.model_name=x", Some("NeMo-RL")),
            ("llamafactory-cli train ppo.yaml", Some("LLaMA-Factory")),
            ("megatron rlhf --rlhf_type grpo", Some("ms-swift's Megatron back end")),
            ("python3 -m verl.trainer.main_ppo trainer.nnodes=1", None),
            ("python3 prepare.py --split train", None),
        ] {
            let words: Vec<String> = command.split(' ').map(String::from).collect();
            let tools = crate::frameworks::tools();
            let launch = Launch::from_arguments(&words, &Environment::new(), &tools);
            assert_eq!(unmodelled(&launch.invocations[0]), name, "{command}");
        }
    }
}
