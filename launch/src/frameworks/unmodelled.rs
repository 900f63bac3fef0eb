//! The frameworks that are not modelled, so that a launch of one is named as such.

use super::UNMODELLED;
use crate::read::Invocation;

/// How a launch of one framework is told.
pub(super) struct Unmodelled {
    pub name: &'static str,
    /// The commands that start it without naming Python.
    pub tools: &'static [&'static str],
    /// Parts of the name of its module or script, with dots for slashes.
    pub programs: &'static [&'static str],
    /// Beginnings of arguments and keys that no modelled framework has.
    pub keys: &'static [&'static str],
}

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
            ("python3 -m skyrl_train.entrypoints.main_base", Some("SkyRL")),
            ("uv run python examples/run_grpo.py policy.model_name=x", Some("NeMo-RL")),
            ("llamafactory-cli train ppo.yaml", Some("LLaMA-Factory")),
            ("megatron sft", Some("a command of ms-swift that does no reinforcement learning")),
            ("megatron rlhf --rlhf_type grpo", None),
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
