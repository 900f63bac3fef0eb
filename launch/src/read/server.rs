//! The arguments of a server that a script starts beside its trainer.

use super::command::Invocation;
use super::error::LaunchError;
use super::settings::Settings;

/// The flags of `vllm serve` that have one dash, and what they stand for.
const SHORT_FLAGS: [(&str, &str); 7] = [
    ("-tp", "--tensor_parallel_size"),
    ("-dp", "--data_parallel_size"),
    ("-pp", "--pipeline_parallel_size"),
    ("-ep", "--enable_expert_parallel"),
    ("-q", "--quantization"),
    ("-O", "--optimization_level"),
    ("-cc", "--compilation_config"),
];

impl Invocation {
    /// The flags that the script gives a server. Those after the launch's name are the trainer's.
    pub(crate) fn server_flags(&self) -> Result<Settings, LaunchError> {
        let mut own = self.clone();
        own.arguments.truncate(self.arguments.len().saturating_sub(self.appended));
        own.appended = 0;
        let begins_with_model = self.program == "vllm serve"
            && own.arguments.first().is_some_and(|first| !first.text.starts_with('-'));
        if begins_with_model {
            own.arguments.remove(0);
        }
        for word in own.arguments.iter_mut().filter(|word| word.unknown.is_none()) {
            let name = word.text.split('=').next().unwrap_or_default();
            if let Some((short, long)) = SHORT_FLAGS.iter().find(|(short, _)| *short == name) {
                word.text = word.text.replacen(short, long, 1);
            }
        }
        own.flags()
    }
}
