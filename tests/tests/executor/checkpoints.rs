//! Saving and resuming.

use std::fs;
use std::path::Path;
use std::time::Duration;

use shardlock_core::Part;
use shardlock_gpu::{Error, Setup};
use shardlock_model::Dtype;
use shardlock_model::memory::Settings;
use tempfile::TempDir;

use crate::support::*;
use crate::team::{Team, backward};

fn job(folder: &Path, ranks: u32, settings: &Settings) -> Setup {
    saving_to(folder, 2, setup(ranks, &llama(1, true), settings))
}

fn trained(folder: &Path) -> Team {
    let mut team = Team::new(job(folder, 2, &sharded(2)));
    team.run(&format!("{INIT}; {TRAIN}"));
    team
}

#[test]
fn a_resumed_run_equals_an_unbroken_one_bit_for_bit() {
    for (ranks, settings, mode) in [
        (1, sharded(1), ""),
        (3, sharded(3), "staged"),
        (4, sharded(2), "async"),
        (2, sharded(2).with(|it| it.storage = Dtype::Bf16), "staged"),
        (2, sharded(2).with(|it| it.streamed = true), "async"),
        (3, sharded(3).with(|it| it.streamed_optimizer = true), "staged"),
        (3, sharded(3).with(|it| it.lora_rank = 2), ""),
    ] {
        let folder = TempDir::new().unwrap();
        let mut unbroken = Team::new(job(folder.path(), ranks, &settings));
        unbroken.each(|_, executor| {
            let progress = executor.training(ACTOR).unwrap().progress();
            progress.hyperparameters.lr = 0.1 / 3.0;
            progress.notes = "epoch 2, \"row\" 17\n".to_owned();
        });
        unbroken.run(&format!("{INIT}; {TRAIN}; {TRAIN}; save actor {mode}"));
        // A staged save has its own copy, so training may go on under it.
        unbroken.run(if mode == "staged" { "" } else { "wait" });
        let onwards = format!("{TRAIN}; {TRAIN}; wait");
        let seen = unbroken.run(&onwards);

        let mut resumed = Team::new(job(folder.path(), ranks, &settings));
        resumed.run(&format!("{INIT}; resume actor"));
        assert_eq!(resumed.run(&onwards), seen);
        assert!(resumed.values() == unbroken.values(), "{settings:?}");
        let progress =
            |team: &mut Team| team.each(|_, it| it.training(ACTOR).unwrap().progress().clone());
        assert_eq!(progress(&mut resumed), progress(&mut unbroken));
    }
}

#[test]
fn a_checkpoint_passes_through_every_world_size_unchanged() {
    let folder = TempDir::new().unwrap();
    let mut first = trained(folder.path());
    first.run("save actor");
    let state = |team: &Team| [Part::Weights, Part::Optimizer].map(|part| team.whole::<u32>(part));
    for (ranks, shards) in [(3, 3), (1, 1), (4, 2), (20, 20), (4, 4)] {
        let mut team = Team::new(job(folder.path(), ranks, &sharded(shards)));
        team.run("shard actor; tie actor; build-optimizer actor; resume actor; save actor");
        assert!(state(&team) == state(&first), "{ranks} ranks");
    }
}

#[test]
fn bf16_weights_resume_as_fp32() {
    let folder = TempDir::new().unwrap();
    let mut narrow =
        Team::new(job(folder.path(), 2, &sharded(2).with(|it| it.storage = Dtype::Bf16)));
    narrow.run(&format!("{INIT}; {TRAIN}; save actor"));
    let mut wide = Team::new(job(folder.path(), 3, &sharded(3)));
    wide.run(&format!("{INIT}; resume actor"));
    let widened = narrow.whole::<u16>(Part::Weights).into_iter().map(|bits| u32::from(bits) << 16);
    assert!(widened.eq(wide.whole::<u32>(Part::Weights)));
}

#[test]
fn state_is_saved_and_resumed_wherever_it_is() {
    for place in [
        "offload actor; offload actor.optimizer",
        "offload actor.optimizer",
        "offload actor; onload actor",
        "reset-optimizer actor",
    ] {
        for mode in ["", "async", "staged"] {
            let mut job = Job::new(setup(3, &llama(1, false), &sharded(3)));
            let digest = job.run(INIT).run(TRAIN).run(place).digest();
            job.run(&format!("save actor {mode}; wait; onload actor; onload actor.optimizer"));
            assert_eq!(job.run(TRAIN).run(place).run("resume actor").digest(), digest);
        }
    }
}

#[test]
fn only_the_newest_are_kept_and_nothing_else_is_touched() {
    let folder = TempDir::new().unwrap();
    let mut team = trained(folder.path());
    let shelf = folder.path().join("actor");
    fs::create_dir_all(shelf.join("best")).unwrap();
    team.run("save actor; save actor staged; save actor staged; save actor async; wait");
    assert_eq!(listing(&shelf), ["000003", "000004", "best"]);
}

#[test]
fn a_staged_save_is_finished_when_the_executor_is_dropped() {
    let folder = TempDir::new().unwrap();
    trained(folder.path()).run("save actor staged");
    assert_eq!(listing(&folder.path().join("actor")), ["000001"]);
}

#[test]
fn any_damaged_file_is_refused_by_name_and_nothing_is_overwritten() {
    let folder = TempDir::new().unwrap();
    let mut team = trained(folder.path());
    team.run(&format!("save actor; {TRAIN}"));
    let values = team.values();
    let checkpoint = folder.path().join("actor/000001");
    let names = listing(&checkpoint);
    assert_eq!(names.len(), 10);
    for name in names {
        let path = checkpoint.join(&name);
        let named = name.trim_end_matches(".xxh3");
        let whole = fs::read(&path).unwrap();
        let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
        let cut = whole[..whole.len() / 2].to_vec();
        let damages = [flipped(0), flipped(whole.len() - 2), cut, Vec::new(), whole.repeat(2)];
        for damage in damages.map(Some).into_iter().chain([None]) {
            damage.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
            for message in team.errors("resume actor") {
                assert!(
                    message.contains(named) && message.contains("remove its folder"),
                    "{message}"
                );
            }
        }
        fs::write(&path, whole).unwrap();
    }
    assert!(team.values() == values);
    team.run("resume actor");
}

#[test]
fn a_checkpoint_of_another_model_or_none_is_refused() {
    let folder = TempDir::new().unwrap();
    let mut team = trained(folder.path());
    assert!(team.errors("resume actor")[1].contains("no finished checkpoint"));
    team.run("save actor");
    for (model, lora_rank, tensor) in
        [(llama(2, true), 0, "layers.1"), (llama(1, true), 2, "lora_A")]
    {
        let settings = sharded(1).with(|it| it.lora_rank = lora_rank);
        let mut other = Team::new(saving_to(folder.path(), 2, setup(1, &model, &settings)));
        other.run(INIT);
        let message = &other.errors("resume actor")[0];
        assert!(message.contains("another model") && message.contains(tensor), "{message}");
    }
}

#[test]
fn ranks_that_see_different_folders_publish_nothing() {
    let folders = [(); 2].map(|()| TempDir::new().unwrap());
    let ranks = open(shardlock_gpu::ranks::Choice::Host, &job(folders[0].path(), 2, &sharded(2)));
    let outcomes = crate::team::on_threads(ranks, |index, rank| {
        let setup = job(folders[index].path(), 2, &sharded(2));
        let mut executor = shardlock_gpu::Executor::new(&setup, rank.card, rank.group).unwrap();
        lines("load actor by=shard; save actor")
            .try_for_each(|line| crate::team::perform(&mut executor, line).map(drop))
    });
    for outcome in outcomes {
        assert!(outcome.unwrap_err().to_string().contains("every rank must see the same folder"));
    }
    assert_eq!(listing(&folders[0].path().join("actor")), [""; 0]);
}

#[test]
fn settings_that_could_not_be_read_back_are_not_saved() {
    let folder = TempDir::new().unwrap();
    let mut team = trained(folder.path());
    team.executors[0].training(ACTOR).unwrap().progress().hyperparameters.lr = f64::NAN;
    assert!(team.errors("save actor").iter().all(|message| message.contains("must be finite")));
}

#[test]
fn nothing_of_an_abandoned_batch_survives_a_resume() {
    let folders = [(); 2].map(|()| TempDir::new().unwrap());
    let [mut team, mut unbroken] = folders.each_ref().map(|folder| trained(folder.path()));
    team.run("save actor");
    team.each(|_, executor| backward(executor, |_| -1e4).unwrap());
    team.run("clip actor");
    team.run("resume actor");
    for line in ["backward actor", "clip actor", "step actor"] {
        assert!(team.errors(line).iter().all(|it| it.starts_with("step-order")), "{line}");
    }
    team.run("discard actor.grads");
    assert_eq!(team.each(|_, executor| executor.training(ACTOR).unwrap().norm()), [None; 2]);
    assert_eq!(team.run(TRAIN), unbroken.run(TRAIN));
    assert!(team.values() == unbroken.values());
}

#[test]
fn optimizer_state_that_a_resume_left_unread_is_not_lost_by_accident() {
    for (remedy, steps) in [("resume actor", 2), ("reset-optimizer actor", 1)] {
        let folder = TempDir::new().unwrap();
        trained(folder.path()).run("save actor");
        let mut team = Team::new(job(folder.path(), 2, &sharded(2)));
        team.run("load actor; shard actor; resume actor; build-optimizer actor");
        team.run("backward actor; clip actor");
        for line in ["step actor", "save actor"] {
            assert!(team.errors(line).iter().all(|it| it.contains("was not read")), "{line}");
        }
        team.run(&format!("discard actor.grads; {remedy}; {TRAIN}; save actor"));
        assert_eq!(team.executors[1].training(ACTOR).unwrap().progress().steps, steps);
    }
}

#[test]
fn a_run_prunes_an_earlier_runs_checkpoints_only_if_it_resumed_from_them() {
    let folder = TempDir::new().unwrap();
    let shelf = folder.path().join("actor");
    trained(folder.path()).run("save actor; save actor");
    trained(folder.path()).run("save actor; resume actor; save actor staged; save actor");
    assert_eq!(listing(&shelf), ["000001", "000002", "000004", "000005"]);
    trained(folder.path()).run("resume actor; save actor");
    assert_eq!(listing(&shelf), ["000005", "000006"]);
}

#[test]
fn a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one() {
    let folder = TempDir::new().unwrap();
    let newest = |path: &Path| job(path, 1, &sharded(1)).checkpoints.unwrap().newest("actor");
    assert!(matches!(newest(folder.path()), Err(Error::Checkpoint { .. })));
    fs::write(folder.path().join("file"), "").unwrap();
    assert!(matches!(newest(&folder.path().join("file")), Err(Error::Io { .. })));
}

#[test]
fn notes_that_differ_between_ranks_are_not_saved() {
    let folder = TempDir::new().unwrap();
    let mut team = trained(folder.path());
    team.executors[1].training(ACTOR).unwrap().progress().notes = "row 17".to_owned();
    assert!(team.errors("save actor").iter().all(|it| it.contains("`Progress::notes`")));
}

/// As on a network file system, the second rank's files are written where the first sees them late.
#[test]
fn a_draft_that_all_ranks_wrote_is_waited_for_and_never_discarded() {
    let folders = [(); 2].map(|()| TempDir::new().unwrap());
    let drafts =
        |number| folders.each_ref().map(|it| it.path().join(format!("actor/{number:06}.partial")));
    let ranks = open(shardlock_gpu::ranks::Choice::Host, &job(folders[0].path(), 2, &sharded(2)));
    let mut team = Team::new(job(folders[0].path(), 2, &sharded(2)));
    team.executors = crate::team::on_threads(ranks, |index, rank| {
        let setup = job(folders[index].path(), 2, &sharded(2));
        shardlock_gpu::Executor::new(&setup, rank.card, rank.group).unwrap()
    });
    (1..=2).for_each(|number| fs::create_dir_all(&drafts(number)[1]).unwrap());
    team.run("load actor by=shard");
    assert!(team.errors("save actor").iter().all(|it| it.contains("stays a draft")));

    let [here, there] = drafts(2);
    let file = "parameters-00001-of-00002.safetensors";
    let names = [file.to_owned(), format!("{file}.xxh3")];
    team.run("save actor async");
    std::thread::scope(|scope| {
        scope.spawn(|| team.run("wait"));
        for _ in (0..600).take_while(|_| !there.join(&names[1]).exists()) {
            std::thread::sleep(Duration::from_millis(100));
        }
        std::thread::sleep(Duration::from_millis(500));
        for name in names.iter() {
            fs::rename(there.join(name), here.join(name)).unwrap();
        }
    });
    assert_eq!(listing(&folders[0].path().join("actor")), ["000001.partial", "000002"]);
}
