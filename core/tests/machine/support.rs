//! One small job with every kind of model, driven by the text of transitions.

use shardlock_core::*;

pub(crate) const POOL: PoolId = PoolId(0);
pub(crate) const ACTOR: ModelId = ModelId(0);
pub(crate) const INIT: &str = "load actor; shard actor; build-optimizer actor";
pub(crate) const TRAIN: &str = "backward actor; step actor";

#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) machine: Machine,
    pub(crate) names: Names,
}

impl Job {
    /// Two ranks. Weights are 20 bytes and a shard 10; gradients 7, optimizer state 13, adapters 1.
    pub(crate) fn with(change: impl FnOnce(&mut Spec)) -> Self {
        let mut spec = Spec::colocated(Pool::new(2, Bytes(1000)));
        let mut names = Names::default();
        spec.supplied_batches = true;
        let weights = Size::split(Bytes(20), 2);
        let sizes = Sizes::trained(weights, Bytes(7), Bytes(13));
        let model = |role| ModelSpec::new(role, 2, sizes);
        let mut lora = model(Role::Actor);
        let mut streamed = model(Role::Actor);
        let mut solo = model(Role::Reward);
        let size = Size::split(Bytes(2), 2);
        lora.adapters.extend([Role::Actor, Role::Reward].map(|role| Adapter::new(role, size)));
        streamed.streaming = Streaming::All;
        solo.shards = 1;
        for (name, model) in [
            ("actor", model(Role::Actor)),
            ("rollout", ModelSpec::engine(ACTOR, 2, Sizes::engine(weights, Bytes(50)))),
            ("ref", model(Role::Reference)),
            ("critic", model(Role::Critic)),
            ("peft", lora),
            ("streamed", streamed),
            ("solo", solo),
        ] {
            spec.add(model).unwrap();
            names.add_model(name).unwrap();
        }
        for adapter in ["lora", "judge"] {
            names.add_adapter(ModelId(4), adapter).unwrap();
        }
        change(&mut spec);
        Self { machine: Machine::new(spec).unwrap(), names }
    }

    pub(crate) fn new() -> Self {
        Self::with(|_| {})
    }

    pub(crate) fn parse(&self, text: &str) -> Transition {
        self.names.parse(text).unwrap_or_else(|error| panic!("{text}: {error}"))
    }

    /// Applies transitions that are separated by `;`.
    pub(crate) fn run(&mut self, script: &str) -> &mut Self {
        for text in script.split(';').filter(|text| !text.trim().is_empty()) {
            self.machine.apply(self.parse(text)).unwrap_or_else(|error| panic!("{text}: {error}"));
        }
        self
    }

    /// Runs all but the last transition of `script`, and checks that one.
    pub(crate) fn check(&mut self, script: &str) -> Result<Effects, Violation> {
        let (before, last) = script.rsplit_once(';').unwrap_or(("", script));
        self.run(before);
        self.machine.check(self.parse(last))
    }

    pub(crate) fn begin(&mut self, text: &str) -> Ticket {
        self.machine.begin(self.parse(text)).unwrap()
    }

    pub(crate) fn snapshot(&self) -> Vec<u8> {
        self.machine.snapshot(&self.names, &mut [0; SNAPSHOT_BYTES_MAX]).unwrap().to_vec()
    }
}
