//! A whole run of PPO or GRPO: prompts in, metrics and checkpoints out.

mod chat;
mod log;
mod prompts;
mod rules;
mod step;

use std::sync::atomic::{AtomicBool, Ordering};

pub use log::Report;
use serde_json::Value;
use shardlock_core::Role;
use shardlock_job::source::Source;

use self::chat::Chat;
use self::log::Log;
use self::prompts::Prompt;
use self::step::Stepper;
use crate::config::refusal;
use crate::error::{Result, in_file};
use crate::{Config, Plan, Worker};

type RewardFn = Box<dyn Fn(&Response<'_>) -> f32 + Send + Sync>;

/// What a reward closure is shown.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Response<'a> {
    /// The prompt's whole line of JSON.
    pub record: &'a Value,
    /// The response, without special tokens.
    pub text: &'a str,
    /// The same as token ids.
    pub tokens: &'a [u32],
    /// Whether it ended by itself, and not at `rollout.max_tokens`.
    pub is_finished: bool,
}

/// Where a run starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// From the source's weights. It is refused if the output folder has a checkpoint.
    Fresh,
    /// From the newest checkpoint in the output folder, or afresh if there is none.
    Resume,
}

/// A run whose settings, prompts and budget have all been checked.
pub struct Trainer {
    plan: Plan,
    chat: Chat,
    train: Vec<Prompt>,
    held_out: Vec<Prompt>,
    /// Without one, the worker's reward role scores.
    judge: Option<RewardFn>,
}

impl Trainer {
    /// A run with the reward that `config` names.
    pub fn new(config: &Config) -> Result<Self> {
        let cut_off = config.reward.cut_off as f32;
        let judge = config.reward.rule.map(|rule| -> RewardFn {
            Box::new(move |it| match rule.accepts(it.record, it.text) {
                true if it.is_finished => 1.0,
                true => cut_off,
                false => 0.0,
            })
        });
        if judge.is_none() && !config.roles().contains(&Role::Reward) {
            return Err(refusal("reward", "needs a `rule`, a `model` or an `adapter`").into());
        }
        Self::prepare(config.clone(), judge)
    }

    /// A run whose rewards come from `reward`, in place of the `[reward]` table.
    pub fn with_reward(
        config: &Config,
        reward: impl Fn(&Response<'_>) -> f32 + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::prepare(
            Config { reward: Default::default(), ..config.clone() },
            Some(Box::new(reward)),
        )
    }

    fn prepare(mut config: Config, judge: Option<RewardFn>) -> Result<Self> {
        config.check()?;
        let Config { data, folder, .. } = &config;
        let path = data
            .train
            .as_ref()
            .ok_or_else(|| refusal("data.train", "is missing; name a file of prompts"))?;
        let source = Source::new(config.actor.source.as_deref().unwrap_or_default(), folder)?;
        let chat = Chat::read(&source, data.chat_template.as_deref())?;
        for (key, name) in
            [("critic.source", &config.critic.source), ("reward.model", &config.reward.model)]
        {
            if let Some(name) = name
                && !chat.agrees_with(&Source::new(name, folder)?)?
            {
                return Err(refusal(key, "has another tokenizer than the actor").into());
            }
        }
        let read = |path| prompts::read(&folder.join(path), &chat, &config);
        let train = read(path)?;
        let held_out = data.held_out.as_ref().map_or(Ok(Vec::new()), read)?;
        // Memory is set aside for the prompts that there are, not for the limit.
        let lengths = train.iter().chain(&held_out).map(|prompt| prompt.tokens.len());
        config.data.max_prompt_tokens = lengths.max().unwrap_or(1);
        Ok(Self { plan: Plan::new(&config, &config.roles())?, chat, train, held_out, judge })
    }

    /// The plan that it runs under.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Trains until the last step, or until the end of the step in which `stop` is set, and then
    /// saves. Returns how many steps are done.
    pub fn run(
        &self,
        start: Start,
        stop: &AtomicBool,
        report: impl Fn(&Report) + Sync,
    ) -> Result<u64> {
        let saved = self.plan.checkpoint()?;
        if let (Start::Fresh, Some(folder)) = (start, &saved) {
            let problem = "an earlier run left this checkpoint; resume it, or change `run.output`";
            return Err(in_file(folder, problem));
        }
        Ok(self.plan.run(|worker| self.run_rank(worker, saved.is_some(), stop, &report))?[0])
    }

    fn run_rank(
        &self,
        worker: &mut Worker,
        resumes: bool,
        stop: &AtomicBool,
        report: &dyn Fn(&Report),
    ) -> Result<u64> {
        let run = &self.plan.config.run;
        if resumes {
            worker.load_checkpoint()?;
        }
        let mut step = worker.updates(Role::Actor)?;
        let log = (worker.rank() == 0).then(|| Log::open(&run.output, resumes.then_some(step)));
        let mut log = log.transpose()?;
        let mut stepper = Stepper::new(self, worker);
        let mut publish = |step, metrics| {
            let line = Report { step, metrics };
            log.as_mut().map_or(Ok(()), |log| log.append(&line).map(|()| report(&line)))
        };
        let evaluates = !self.held_out.is_empty();
        if evaluates && !resumes {
            stepper.evaluate()?;
            publish(0, stepper.take_metrics())?;
        }
        while step < run.steps {
            stepper.step(step)?;
            step += 1;
            let is_due = |every| step >= run.steps || step.is_multiple_of(every);
            if evaluates && is_due(run.evaluate_every) {
                stepper.evaluate()?;
            }
            publish(step, stepper.take_metrics())?;
            let votes = stepper.worker.team.join(&[u8::from(stop.load(Ordering::Relaxed))])?;
            if is_due(run.save_every) || votes.contains(&1) {
                stepper.worker.save_checkpoint()?;
            }
            if votes.contains(&1) {
                break;
            }
        }
        Ok(step)
    }
}
