//! What a trainer logs of each step: its lengths and its peaks.

use shardlock_core::Bytes;

use super::line::{gib, number};

/// The metrics of one step, or of a summary. Sizes are in GiB.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Metrics {
    pub step: Option<u64>,
    mean_prompt: Option<f64>,
    mean_response: Option<f64>,
    longest_prompt: Option<f64>,
    longest_response: Option<f64>,
    allocated: Option<f64>,
    reserved: Option<f64>,
    host_used: Option<f64>,
    /// The peaks' names begin with a role, as in `actor/perf/max_memory_allocated_gb`.
    pub has_role_prefix: Option<bool>,
    /// Whole numbers are written as `512.000`.
    pub has_three_decimals: bool,
    /// The lengths are named as TRL and ms-swift name them.
    has_completions: bool,
}

impl Metrics {
    /// Reads `step:3 - name:value - name:value`, wherever in `text` it begins.
    pub(super) fn of_step_line(text: &str) -> Option<Self> {
        let (before, rest) = text.split_once("step:")?;
        let (step, items) = rest.split_once(" - ")?;
        let first = items.split(' ').next()?;
        if before.ends_with(['_', '/']) || !first.contains(':') || !items.contains('/') {
            return None;
        }
        let mut metrics = Self { step: Some(step.parse().ok()?), ..Self::default() };
        for (name, value) in items.split(' ').filter_map(|item| item.split_once(':')) {
            metrics.has_three_decimals |= value.ends_with(".000");
            metrics.set(name, value);
        }
        Some(metrics)
    }

    /// Reads the dictionary of a Transformers trainer, as `{'name': value, …}` or as JSON.
    pub(super) fn of_dictionary(text: &str) -> Option<Self> {
        let mut metrics = Self::default();
        let (_, items) = text.split_once('{')?;
        for (name, value) in items.split(',').filter_map(|item| item.split_once(':')) {
            metrics.set(name.trim_matches([' ', '\'', '"']), value);
        }
        (metrics != Self::default()).then_some(metrics)
    }

    /// Adds a `name value` of W&B's summary. The sparklines under the same names are no numbers.
    pub(super) fn add_summary_line(&mut self, text: &str) {
        if let Some((name, value)) = text.trim().split_once(' ') {
            self.set(name.strip_prefix("train/").unwrap_or(name), value);
        }
    }

    fn set(&mut self, name: &str, value: &str) {
        let (role, plain) = match name.split_once('/') {
            Some((role @ ("actor" | "critic"), plain)) => (Some(role), plain),
            _ => (None, name),
        };
        let field = match plain {
            "prompt_length/mean" => &mut self.mean_prompt,
            "prompt_length/max" => &mut self.longest_prompt,
            "response_length/mean" | "completions/mean_length" | "completion_length" => {
                &mut self.mean_response
            }
            "response_length/max" | "completions/max_length" => &mut self.longest_response,
            "perf/max_memory_allocated_gb" => {
                self.has_role_prefix = Some(role.is_some());
                &mut self.allocated
            }
            "perf/max_memory_reserved_gb" | "memory(GiB)" => &mut self.reserved,
            "perf/cpu_memory_used_gb" => &mut self.host_used,
            "global_step/max_steps" | "training/global_step" | "global_step" => {
                self.step = self.step.or(number(value).map(|step| step as u64));
                return;
            }
            _ => return,
        };
        *field = larger(*field, number(value));
        self.has_completions |= plain.starts_with("completion");
    }
}

fn larger(one: Option<f64>, other: Option<f64>) -> Option<f64> {
    one.into_iter().chain(other).reduce(f64::max)
}

/// The most that any step of a run logged.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extremes {
    /// The largest mean of a step, prompt and response together.
    mean: Option<f64>,
    longest_prompt: Option<f64>,
    longest_response: Option<f64>,
    pub has_mean_prompt: bool,
    pub has_completions: bool,
    pub allocated: Option<Bytes>,
    pub reserved: Option<Bytes>,
    pub host_used: Option<Bytes>,
}

impl Extremes {
    pub(super) fn add(&mut self, step: &Metrics) {
        let mean = step.mean_response.map(|response| response + step.mean_prompt.unwrap_or(0.0));
        self.mean = larger(self.mean, mean);
        self.has_mean_prompt |= step.mean_prompt.is_some();
        self.has_completions |= step.has_completions;
        self.longest_prompt = larger(self.longest_prompt, step.longest_prompt);
        self.longest_response = larger(self.longest_response, step.longest_response);
        self.allocated = self.allocated.max(step.allocated.map(gib));
        self.reserved = self.reserved.max(step.reserved.map(gib));
        self.host_used = self.host_used.max(step.host_used.map(gib));
    }

    pub(crate) fn mean_tokens(&self) -> Option<u64> {
        self.mean.map(tokens)
    }

    /// The longest prompt and the longest response together, or the response alone if no prompt's
    /// length is logged.
    pub(crate) fn max_tokens(&self) -> Option<u64> {
        Some(tokens(self.longest_response? + self.longest_prompt.unwrap_or(0.0)))
    }

    pub(crate) fn has_longest_prompt(&self) -> bool {
        self.longest_prompt.is_some()
    }
}

fn tokens(length: f64) -> u64 {
    (length.round() as u64).max(1)
}

/// One drawing of a tqdm bar, such as `Train:  10%|█    | 5/50 [01:02<09:18]`.
pub(super) struct Bar<'a> {
    pub title: &'a str,
    pub done: u64,
    pub total: u64,
}

impl<'a> Bar<'a> {
    pub(super) fn read(text: &'a str) -> Option<Self> {
        let (before, rest) = text.split_once("%|")?;
        let (done, rest) = rest.split_once("| ")?.1.split_once('/')?;
        let title = before.trim_end_matches(|c: char| c.is_ascii_digit() || c == ' ' || c == ':');
        let total = rest.split_once(' ')?.0.parse().ok()?;
        Some(Self { title: title.trim_start(), done: done.parse().ok()?, total })
    }
}
