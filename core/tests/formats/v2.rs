//! The run that `v2.journal` and `v2.snapshot` were made from. It uses every entry of a frame's tail,
//! and every record that version 1 lacks.

use shardlock_core::journal::{Note, Record};
use shardlock_core::*;

use crate::recorder::Recorder;

fn job() -> (Spec, Names) {
    let weights = Size::split(Bytes(2000), 2);
    let trained = |role| ModelSpec::new(role, 2, Sizes::trained(weights, Bytes(700), Bytes(1300)));
    let mut spec = Spec::colocated(Pool::new(2, Bytes::gib(80)));
    spec.supplied_batches = true;
    spec.pools[0].offload_chunk = Bytes(300);
    let mut names = Names::default();
    let mut add = |name, model| {
        names.add_model(name).unwrap();
        spec.add(model).unwrap()
    };

    let mut actor = trained(Role::Actor);
    actor.micro_batches = 4;
    actor.forward_micro_batches = 300;
    actor.costs.gather_or_start = Bytes(19);
    actor.divisions.extend([Division { what: Divided::NonEmptyMicroBatches, count: 7, among: 4 }]);
    let actor = add("actor", actor);
    let mut sizes = Sizes::engine(weights, Bytes(5000));
    add("judge", ModelSpec::server(Role::Reward, 2, sizes));
    sizes.adapter = Bytes(17);
    add("rollout", ModelSpec::engine(actor, 2, sizes));
    for name in ["early", "unbuilt", "forgetful"] {
        add(name, trained(Role::Critic));
    }

    let mut pausing = trained(Role::Actor);
    pausing.preallocates = true;
    pausing.backups = 2;
    pausing.sizes.built_optimizer = Bytes(400);
    pausing.sizes.host_optimizer = Bytes(900);
    pausing.sizes.built_host_optimizer = Bytes(300);
    let pausing = add("pausing", pausing);
    let mut guest = ModelSpec::new(Role::Reference, 2, Sizes::frozen(weights));
    guest.swaps_into = Some(pausing);
    add("guest", guest);
    let mut strict = ModelSpec::engine(pausing, 2, sizes);
    strict.strict_moves = true;
    add("strict", strict);

    let mut export = CustomPhase::default();
    export.host_reads.insert(actor.part(Part::Weights));
    spec.phases.extend([CustomPhase::default(), export]);
    for name in ["idle", "export"] {
        names.add_phase(name).unwrap();
    }
    (spec, names)
}

pub(crate) fn run() -> Recorder {
    let mut run = Recorder::open(job(), "load early by=shard; resume early; start judge");
    run.all("forward judge; load actor; shard actor; build-optimizer actor");
    run.refused("run export", Rule::NotResident);
    run.all("offload actor; run export; onload actor");

    let mut spec = run.machine.spec().clone();
    spec.models[0].micro_batches = 5;
    run.revise(spec, run.names.clone());

    run.all("backward actor; resume actor; load unbuilt by=shard; save unbuilt");
    run.refused("step actor", Rule::StepOrder);
    run.all("load forgetful; shard forgetful; build-optimizer forgetful; resume forgetful");
    run.all("discard forgetful.optimizer; save forgetful");
    run.machine.forget(ModelId(3)).unwrap();
    run.note(Record::Forget(ModelId(3)));
    run.all("load early by=shard; resume early");

    run.all("load pausing; shard pausing; build-optimizer pausing; load guest by=shard");
    run.refused("onload guest", Rule::ModeConflict);
    run.refused("pause pausing", Rule::StaleBackup);
    run.all("backup pausing; pause pausing; unpause pausing; pause pausing");
    run.refused("forward guest", Rule::PausedTrainer);
    run.all("start strict; sleep strict.kv; sleep strict.weights level=2; wake strict.weights");
    run.refused("wake strict", Rule::RedundantMove);
    run.all("sync pausing strict via=host; wake strict.kv; generate strict async");
    run.refused("sleep strict", Rule::GenerationInFlight);
    run.all("abort strict; generate strict async; wait strict; generate strict async");

    run.all("offload forgetful chunks=3 async; wait forgetful; onload forgetful");
    run.all("offload forgetful chunks=1");
    run.refused("save forgetful", Rule::NotResident);

    let step = Transition::Step(ModelId(0));
    for note in [
        Note::Observer,
        Note::Collective(step),
        Note::Took { microseconds: 1_500_000 },
        Note::Peaks { allocated: Bytes::gib(40), reserved: Bytes::gib(50), used: Bytes::MAX },
        Note::Took { microseconds: 0 },
        Note::Peaks { allocated: Bytes(1), reserved: Bytes(2), used: Bytes(3) },
        Note::GpuSize(Bytes::gib(80)),
        Note::OutOfMemory(Some(step)),
        Note::OutOfMemory(None),
    ] {
        run.note(Record::Note(note));
    }
    run
}
