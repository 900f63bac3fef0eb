//! verl's rollout engine on the trainer's GPUs, and the hand-over by which the actor's weights
//! reach it.

use shardlock_core::{ModelId, Part, Transition};

use super::batches::StepBatch;
use super::code::{ROLLOUT_WRAPPED, RolloutCode, WORKER_GENERATE, WRAPPED_GENERATE};
use super::engine::{FRACTION, Place, Rest, TENSOR_PARALLEL, add_engine};
use super::export::{Export, LAYERED, Receiver, sends_merged_weights};
use super::models::Models;
use super::releases::{ActorLeaves, SleepLevel, Verl};
use crate::Refusal;
use crate::backends::engines::sglang;
use crate::backends::verl_worker::{ENGINE_WORKER_INIT, Worker};
use crate::recipe::builder::JobBuilder;
use crate::recipe::citation::{Citation, Function};
use crate::recipe::steps::{Steps, sync_with};

/// The rollout engine of one launch.
pub(super) struct Rollout<'a> {
    pub id: ModelId,
    actor: &'a Worker,
    release: &'a Verl,
    legacy: bool,
    code: RolloutCode,
    export: Export<'a>,
    rest: Rest,
    actor_leaves: ActorLeaves,
    sleeps_at_level_2: bool,
    /// Its weights wake before the actor's are exported.
    wakes_first: bool,
    /// Its KV pool wakes with its weights, and not after the sync.
    wakes_whole: bool,
    /// Only its KV pool ever leaves, as under SGLang with an adapter.
    keeps_weights: bool,
}

impl<'a> Rollout<'a> {
    pub(super) fn add(
        job: &mut JobBuilder<'_>,
        release: &'a Verl,
        models: &'a Models,
        batch: &StepBatch,
        place: Place,
    ) -> Result<Self, Refusal> {
        let keys = job.keys;
        let actor = &models.actor;
        let rest = Rest::add(job, release)?;
        let engine = add_engine(job, release, models, batch, place, rest)?;
        let rest = if engine.frees_nothing { Rest::Nothing } else { rest };
        let is_sglang = sglang::is_chosen(job);
        let sends_adapter = actor.lora && !sends_merged_weights(job, release, actor, place)?;
        let is_npu = keys.word("trainer.device")? == "npu";
        if is_npu {
            job.warn(
                "on an NPU the moves and tensors are the same, but the process floors used here \
                 are NVIDIA's",
            );
        }
        let sleeps_at_level_2 = match release.sleep_level {
            _ if engine.keeps_host_copy => false,
            _ if is_sglang => !sends_adapter,
            _ if is_npu || !job.engine.sleeps_deeply() => false,
            SleepLevel::One => false,
            SleepLevel::TwoUnlessLayeredSummon => !keys.flag(LAYERED)?,
            SleepLevel::TwoUnlessAdapter => !sends_adapter,
        };
        let sleeps = rest != Rest::Nothing;
        let receiver = Receiver { place, sleeps, drops_base: sleeps_at_level_2, is_npu };
        let export = Export::add(job, release, actor, batch.legacy, receiver)?;

        let mut code = if rest.is_wrapped() { ROLLOUT_WRAPPED } else { release.rollout_code };
        if actor.is_megatron() {
            code = code.on_megatron();
        }
        let mut wakes_first = release.wakes_before_export && !batch.legacy;
        let mut wakes_whole =
            release.actor_leaves != ActorLeaves::BeforeKvWakes && !rest.is_wrapped();
        if is_sglang {
            code = code.with_sglang(actor.is_megatron());
            wakes_whole = super::sglang::wakes_whole(job, release, actor)?;
            wakes_first |= release.sglang.has_own_hand_over && !actor.is_megatron();
        }
        Ok(Self {
            id: engine.id,
            actor,
            release,
            legacy: batch.legacy,
            code,
            export,
            rest,
            actor_leaves: match release.actor_leaves {
                // verl 0.4 offloads the actor only on its way to vLLM's own wake.
                ActorLeaves::BeforeKvWakes if rest.is_wrapped() => ActorLeaves::AfterGeneration,
                usual => usual,
            },
            sleeps_at_level_2,
            wakes_first,
            wakes_whole,
            keeps_weights: is_sglang && sends_adapter,
        })
    }

    /// The workers empty the allocator's cache for an engine in another process. An engine in
    /// their own process does that as it starts.
    pub(super) fn trim_before_start(&self) -> Steps {
        let code = match (self.release.rollout_has_own_process, self.legacy) {
            (false, _) => self.code.start,
            (true, true) if self.actor.is_megatron() => super::code::MEGATRON_ACTOR.first_offload,
            (true, true) => super::code::LEGACY_ACTOR.first_offload,
            (true, false) => ENGINE_WORKER_INIT,
        };
        let mut steps = Steps::default();
        steps.add(self.release.cite(code), Transition::Trim);
        steps
    }

    /// Starts the engine, and leaves it asleep.
    pub(super) fn start(&self) -> Steps {
        let code = self.code;
        // Under an adapter, a dummy base is overwritten once before its first use. It then is as
        // good as a real one.
        let start = Transition::Start { engine: self.id, dummy: !self.export.only_adapter };
        let mut steps = Steps::default();
        steps.add_because(self.release.cite(code.start), start, FRACTION);
        steps.append(self.sleep_in(code.first_sleep));
        if self.rest == (Rest::Wrapped { frees_kv: true }) {
            // The pool that it starts with is freed only after its first generation.
            self.wake(&mut steps, self.release.cite(code.start), Part::Kv);
        }
        if self.rest.is_wrapped() || self.actor.stays_after_loading {
            steps.append(self.first_hand_over());
        }
        steps
    }

    /// The first hand-over of the releases in which it differs from all later ones, and a sleep.
    fn first_hand_over(&self) -> Steps {
        let source = self.release.cite(self.code.legacy_hand_over);
        let mut steps = Steps::default();
        if !self.actor.stays_after_loading && !self.actor.has_stale_views {
            self.actor.onload_weights(&mut steps, source);
        }
        if self.rest.is_wrapped() {
            self.wake(&mut steps, source, Part::Weights);
            let sync = sync_with(self.actor.id, self.id, |options| {
                options.only_adapter = self.export.only_adapter;
            });
            steps.add_because(source, sync, FRACTION);
            steps.append(self.sleep_in(self.code.sleep));
        }
        if !self.actor.has_stale_views {
            self.actor.offload_weights(&mut steps, self.release.cite(WORKER_GENERATE));
        }
        steps
    }

    pub(super) fn sleep(&self) -> Steps {
        let mut steps = self.sleep_in(self.code.sleep);
        if self.actor_leaves == ActorLeaves::AfterGeneration && !self.actor.has_stale_views {
            self.actor.offload_weights(&mut steps, self.release.cite(WORKER_GENERATE));
        }
        steps
    }

    fn sleep_in(&self, code: Function) -> Steps {
        let mut steps = Steps::default();
        if self.rest != Rest::Nothing {
            let sleep = if self.keeps_weights {
                Transition::Release { part: self.id.part(Part::Kv), deep: false }
            } else {
                Transition::Sleep { engine: self.id, deep: self.sleeps_at_level_2 }
            };
            steps.add_because(self.release.cite(code), sleep, TENSOR_PARALLEL);
        }
        if self.keeps_kv() {
            self.wake(&mut steps, self.release.cite(WRAPPED_GENERATE), Part::Kv);
        }
        steps
    }

    /// Only its weights ever leave, which a schedule writes as a sleep and a wake of the pool.
    fn keeps_kv(&self) -> bool {
        self.rest == Rest::Wrapped { frees_kv: false }
    }

    pub(super) fn generate(&self) -> Steps {
        self.work(self.code.generate, Transition::Generate(self.id))
    }

    pub(super) fn validate(&self) -> Steps {
        self.work(self.code.validate, Transition::Validate(self.id))
    }

    fn work(&self, code: Function, work: Transition) -> Steps {
        let mut steps = Steps::default();
        steps.add_because(self.release.cite(code), work, FRACTION);
        steps
    }

    /// A hand-over, `work` and a sleep.
    pub(super) fn awake_for(&self, work: Steps) -> Steps {
        [self.hand_over(), work, self.sleep()].into_iter().collect()
    }

    /// From a sleeping engine to one that is awake with the actor's weights.
    pub(super) fn hand_over(&self) -> Steps {
        let code = self.code;
        let source = self.release.cite(if self.legacy {
            code.legacy_hand_over
        } else {
            code.engine_hand_over
        });
        let wake = |steps: &mut Steps| {
            if !self.keeps_weights {
                self.wake(steps, source, Part::Weights);
            }
            if self.wakes_whole {
                self.wake(steps, source, Part::Kv);
            }
        };

        let mut steps = Steps::default();
        if self.legacy || self.release.trims_before_hand_over {
            steps.add(source, Transition::Trim);
        }
        if self.wakes_first {
            wake(&mut steps);
            self.export.take(&mut steps, source);
        } else {
            self.export.take(&mut steps, source);
            wake(&mut steps);
        }
        let key = if self.wakes_whole { FRACTION } else { TENSOR_PARALLEL };
        steps.add_because(source, self.export.sync(self.id), key);
        if self.actor_leaves != ActorLeaves::AfterGeneration {
            self.export.put_away(&mut steps, source);
        }
        steps.add(source, Transition::Trim);
        if !self.wakes_whole && !self.keeps_kv() {
            self.wake(&mut steps, source, Part::Kv);
        }
        steps
    }

    fn wake(&self, steps: &mut Steps, source: Citation, part: Part) {
        if self.rest != Rest::Nothing {
            steps.add_because(source, Transition::wake(self.id.part(part)), FRACTION);
        }
    }
}
