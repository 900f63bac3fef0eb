//! Orders that the machine accepts, on the real executor over host memory.
//!
//! A rehearsal compares the bytes after every transition with what they should be.

#![no_main]

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use shardlock_core::{Bytes, ModelId, Part, Pool, PoolId, Role, Transition as T};
use shardlock_gpu::checkpoint::Checkpoints;
use shardlock_gpu::ranks::{Choice, Selection};
use shardlock_gpu::rehearsal::Rehearsal;
use shardlock_gpu::{Error, Initial, Setup};
use shardlock_model::memory::{EngineSettings, Settings};
use shardlock_model::{Architecture, Dtype};
use shardlock_simulator::{ChoiceSource, swarm::TransitionGenerator};

const CAPACITY: Bytes = Bytes::gib(1);
const TRANSITIONS_MAX: usize = 60;

/// Neither two nor three ranks divide its vocabulary or its MLP.
static MODEL: LazyLock<Architecture> = LazyLock::new(|| model(11));
/// Its weights are more than one of the host backend's pages, and so have chunks.
static LARGER_MODEL: LazyLock<Architecture> = LazyLock::new(|| model(601));

fn model(vocabulary: u32) -> Architecture {
    let config = format!(
        r#"{{ "model_type": "llama", "vocab_size": {vocabulary}, "hidden_size": 4,
        "intermediate_size": 5, "num_hidden_layers": 1, "num_attention_heads": 2,
        "tie_word_embeddings": true }}"#
    );
    Architecture::from_config(&config).unwrap()
}

fn settings(choices: &mut ChoiceSource<'_>, ranks: u32) -> Settings {
    Settings::default().with(|it| {
        it.shards = choices.pick([ranks, ranks, 1]);
        it.storage = choices.pick([Dtype::F32, Dtype::Bf16]);
        it.lora_rank = choices.pick([0, 0, 1]);
        it.streamed = choices.one_in(4);
        it.streamed_optimizer = choices.one_in(4);
        it.sync_bucket = Bytes(200);
        it.forward_tokens = 1;
        it.backward_tokens = 1;
    })
}

fn setup(choices: &mut ChoiceSource<'_>) -> Result<Setup, Error> {
    let ranks = choices.pick([1, 2, 3]);
    let mut setup = Setup::colocated(Pool::new(ranks, CAPACITY));
    setup.spec.supplied_batches = choices.one_in(2);
    let has_chunks = choices.one_in(4);
    setup.spec.pools[0].offload_chunk = Bytes(if has_chunks { 4096 } else { 0 });
    let model = if has_chunks { &LARGER_MODEL } else { &MODEL };
    let (source, trained) = (Arc::new(Initial(1)), settings(choices, ranks));
    let actor = setup.add_model("actor", Role::Actor, model, &trained, source.clone())?;
    setup.models[actor.index()].clip = Some(0.5);
    setup.models[actor.index()].lora_scale = Some(2.0);

    let apart = choices.one_in(4).then(|| Pool::new(choices.pick([1, 2]), CAPACITY));
    let tensor_parallel =
        if apart.map_or(ranks, |pool| pool.ranks) == 2 { choices.pick([2, 1]) } else { 1 };
    let (card, sync_bucket) = (Bytes(1 << 16), Bytes(150));
    let engine = EngineSettings::default().with(|it| {
        it.tensor_parallel = tensor_parallel;
        it.card = card;
        it.batched_tokens = 1;
        it.sync_bucket = sync_bucket;
    });
    let engine = setup.add_engine("rollout", actor, &engine)?;
    setup.spec.models[engine.index()].pool = PoolId(apart.is_some().into());
    setup.spec.pools.extend(apart);

    if choices.one_in(3) {
        let frozen = settings(choices, ranks).with(|it| it.lora_rank = 0);
        let reference = setup.add_model("ref", Role::Reference, model, &frozen, source)?;
        setup.spec.models[reference.index()].refreshed = choices.one_in(2);
    }
    Ok(setup)
}

libfuzzer_sys::fuzz_target!(|tape: &[u8]| {
    let (mut choices, folder) = (ChoiceSource::from_tape(tape), tempfile::tempdir().unwrap());
    let mut setup = setup(&mut choices).unwrap();
    setup.checkpoints = Some(Checkpoints::new(folder.path(), 2));
    let ranks = setup.spec.pools.iter().map(|pool| pool.ranks as usize).sum();
    let cards = Selection::new(Choice::Host, ranks, Bytes::ZERO).unwrap();
    let mut job =
        Rehearsal::new(&setup, cards.open(CAPACITY, Duration::from_secs(60)).unwrap()).unwrap();

    let (mut orders, mut ran, mut saved) =
        (TransitionGenerator::new(&mut choices), Vec::new(), Vec::new());
    while !choices.is_spent() && ran.len() < TRANSITIONS_MAX {
        let transition = orders.next(job.machine(), &mut choices);
        let lacks_checkpoint = matches!(transition, T::Resume(id) if !saved.contains(&id));
        let is_refused = job.machine().check(transition).is_err();
        if is_refused || lacks_checkpoint {
            continue;
        }
        if let T::Save { model, .. } = transition {
            saved.push(model);
        }
        ran.push(setup.names.show(&transition).to_string());
        let story = || format!("{:?}\n{}", setup.spec, ran.join("; "));
        // An onload is announced, so that it may take over an offload's chunks, and may never come.
        let heir = ModelId(0).part(choices.pick([Part::Weights, Part::Optimizer]));
        let outcome = job.transition_before(transition, T::onload(setup.spec.target(heir)));
        if let T::GenerateAsync(_) | T::Backup(_) | T::Pause(_) | T::Unpause(_) = transition {
            // The executor has none of these, and must go on as if it had not been asked.
            assert!(matches!(outcome, Err(Error::Invalid(_))), "{}", story());
            continue;
        }
        let line = outcome.unwrap_or_else(|error| panic!("{}: {error}", story()));
        assert!(line.measured_peak <= line.predicted_peak, "{}: {line:?}", story());
    }
});
