//! What `check` accepts, `rehearse` runs: with the right bytes, and in the predicted memory.
//!
//! Each seed draws models, pools and phases, and then a schedule by a random walk over what the
//! machine allows. `SHARDLOCK_JOBS=FIRST..END` tries other seeds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::process::Command;

use serde_json::Value;
use shardlock_core::{Machine, Names, Part, Transition};
use shardlock_job::End;
use shardlock_job::file::Document;
use shardlock_tests::double::Double;

use crate::{Job, PROGRAM, bytes, report};

const SEEDS: Range<u64> = 0..64;

const CONFIGS: [&str; 4] = [
    r#"{"model_type": "qwen2", "vocab_size": 53, "hidden_size": 16, "intermediate_size": 19,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2,
        "tie_word_embeddings": true}"#,
    r#"{"model_type": "llama", "vocab_size": 37, "hidden_size": 16, "intermediate_size": 23,
        "num_hidden_layers": 2, "num_attention_heads": 4, "tie_word_embeddings": false}"#,
    r#"{"model_type": "gpt2", "vocab_size": 31, "n_embd": 16, "n_layer": 1, "n_head": 4,
        "n_positions": 64}"#,
    r#"{"model_type": "qwen3_moe", "vocab_size": 31, "hidden_size": 16, "moe_intermediate_size": 6,
        "num_experts": 5, "num_experts_per_tok": 2, "num_hidden_layers": 1,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}"#,
];

/// Every form of transition. `M` and `N` stand for any model, `P` for any part, `R` for any phase.
const FORMS: &str = "load M; load M by=all; load M by=shard; shard M; fill M; tie M;
    onload M; onload M async; onload P; onload P host=drop; onload P async host=drop;
    offload M; offload P; offload P async; offload P chunks=1; offload P chunks=2 async;
    gather M; reshard M; discard M; discard P;
    rebuild-buffers M; build-optimizer M; reset-optimizer M; start M; start M weights=dummy;
    sleep M; sleep M level=2; sleep P; sleep P level=2; abort M;
    wake M; wake P; wake P host=drop; wait; wait P; trim;
    sync M N; sync M N via=host; sync M N keep-kv; sync M N only=adapter; sync M N only=weights;
    sync M N only=adapter via=host; sync M N only=weights via=host; merge M; unmerge M;
    reload M; reload M from=checkpoint; generate M; validate M; forward M; forward M adapter=off;
    forward M adapter=judge; backward M; backward M defer; clip M; step M; save M; save M async;
    save M staged; resume M; run R";

/// Circumstances that some schedule has to have been run in, beside each of the [`FORMS`].
const CIRCUMSTANCES: [&str; 11] = [
    "a LoRA sync to a frozen model",
    "a sync while merged",
    "a sync between pools",
    "a merge of streamed weights",
    "a merge after a step",
    "a reload of an adapter",
    "a streamed backward",
    "a phase with a streamed part",
    "a schedule that the scheduler wrote",
    "a phase that reads a host copy",
    "a server's forward",
];

struct Random(DefaultHasher);

impl Random {
    fn new(seed: u64) -> Self {
        let mut hasher = DefaultHasher::new();
        seed.hash(&mut hasher);
        Self(hasher)
    }

    fn below(&mut self, count: usize) -> usize {
        count.hash(&mut self.0);
        self.0.finish() as usize % count
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    fn divisor(&mut self, number: u32) -> u32 {
        self.pick(&Vec::from_iter((1..=number).filter(|&it| number.is_multiple_of(it))))
    }
}

/// A job file with no phases and no schedule, and how many GPUs it has.
fn models(random: &mut Random) -> (String, u32) {
    let main = random.pick(&[1, 2, 2, 3, 4]);
    let apart = random.pick(&[0, 0, 1, 2]);
    let gpus = main + apart;
    let mut text = format!(
        "cluster = {{ gpus = {gpus}, gpu_memory = \"256MiB\", offload_chunk = \"4KiB\" }}\n"
    );
    let micro_batches = random.pick(&[1, 1, 3]);
    writeln!(text, "batch = {{ tokens = 4, micro_batches = {micro_batches} }}").unwrap();
    if apart > 0 {
        writeln!(text, "pools.apart.gpus = {apart}").unwrap();
    }
    for (name, rarity) in [("actor", 1), ("rollout", 1), ("ref", 2), ("critic", 5), ("reward", 4)] {
        if !random.one_in(rarity) {
            continue;
        }
        let mut keys = vec![r#"source = "config.json""#.to_owned()];
        let mut ranks = main;
        if apart > 0 && random.one_in(if name == "actor" { 6 } else { 2 }) {
            keys.push(r#"pool = "apart""#.to_owned());
            ranks = apart;
        }
        keys.push(format!("dtype = {:?}", random.pick(&["fp32", "bf16", "fp16"])));
        let is_server = name == "reward" && random.one_in(2);
        if !is_server {
            keys.push(format!("sync_bucket = {:?}", random.pick(&["100B", "5KiB", "32MiB"])));
        }
        keys.push(format!("derived_buffers = {}", random.one_in(8)));
        if name == "rollout" || is_server {
            let tensor_parallel = if ranks == 3 { 1 } else { random.divisor(ranks) };
            keys.push(format!("tensor_parallel = {tensor_parallel}"));
            if name == "rollout" {
                keys.push(format!("max_lag = {}", random.pick(&[0, 2])));
            } else {
                keys.push(r#"engine = "vllm""#.to_owned());
            }
            keys.push("memory_fraction = 0.1".to_owned());
        } else {
            keys.extend(trainer_keys(random, name, ranks));
        }
        writeln!(text, "models.{name} = {{ {} }}", keys.join(", ")).unwrap();
    }
    (text, gpus)
}

fn trainer_keys(random: &mut Random, name: &str, ranks: u32) -> Vec<String> {
    let is_trained = matches!(name, "actor" | "critic");
    let shards = if random.one_in(2) { ranks } else { random.divisor(ranks) };
    let mut keys = vec![format!("shards = {shards}")];
    keys.push(format!("compute_dtype = {:?}", random.pick(&["fp32", "bf16"])));
    if random.one_in(3) {
        keys.push("streamed = true".to_owned());
    } else if is_trained && random.one_in(3) {
        keys.push("streamed_optimizer = true".to_owned());
    }
    if is_trained && !random.one_in(3) {
        keys.push(format!("lora_rank = {}", random.pick(&[1, 3, 40])));
    }
    if is_trained && random.one_in(2) {
        keys.push("clip = 0.5".to_owned());
    }
    if name == "actor" && random.one_in(3) {
        let rank = random.pick(&[2, 64]);
        keys.push(format!(r#"adapters.judge = {{ rank = {rank}, role = "reward" }}"#));
    }
    if !is_trained && !random.one_in(4) {
        keys.push("refreshed = true".to_owned());
    }
    keys
}

/// Two phases, each of which names a few of `parts`.
fn phases(random: &mut Random, parts: &[String]) -> String {
    let mut text = String::new();
    for name in ["one", "two"] {
        let reads = [random.pick(parts), "actor.weights".to_owned()];
        let reads = &reads[random.below(2)..];
        let writes = Vec::from_iter(random.one_in(2).then(|| random.pick(parts)));
        let memory = random.pick(&["0B", "10KiB"]);
        let mut keys = format!("reads = {reads:?}, writes = {writes:?}, memory = {memory:?}");
        let on_host = random.pick(parts);
        if random.one_in(2) && !reads.contains(&on_host) && !writes.contains(&on_host) {
            write!(keys, ", host_reads = [{on_host:?}]").unwrap();
        }
        writeln!(text, "phases.{name} = {{ {keys} }}").unwrap();
    }
    text
}

fn resolve(folder: &Job, text: &str) -> shardlock_job::Job {
    std::fs::write(folder.path("job.toml"), text).unwrap();
    let document = Document::read(&folder.path("job.toml")).unwrap();
    shardlock_job::Job::read(&document).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// A transition, and which of the [`FORMS`] it has.
#[derive(Clone, Copy)]
struct Choice {
    form: &'static str,
    transition: Transition,
}

fn forms() -> impl Iterator<Item = &'static str> {
    FORMS.split(';').map(str::trim)
}

fn choices(machine: &Machine, names: &Names) -> Vec<Choice> {
    let spec = machine.spec();
    let models: Vec<_> = spec.each_model().map(|(id, _)| names.show(&id).to_string()).collect();
    let parts: Vec<_> = spec.parts().map(|id| names.show(&id).to_string()).collect();
    let phases = vec!["one".to_owned(), "two".to_owned()];
    let mut choices = Vec::new();
    for form in forms() {
        let mut lines = vec![form.to_owned()];
        for (letter, words) in [('M', &models), ('N', &models), ('P', &parts), ('R', &phases)] {
            if form.contains(letter) {
                let fill =
                    |line: &String| Vec::from_iter(words.iter().map(|it| line.replace(letter, it)));
                lines = lines.iter().flat_map(fill).collect();
            }
        }
        let transitions = lines.iter().filter_map(|line| names.parse(line).ok());
        choices.extend(transitions.map(|transition| Choice { form, transition }));
    }
    choices
}

/// Takes `length` transitions that `machine` allows. Moves are nearly always allowed and work
/// seldom is, so work counts more, and so does a form that this walk has not taken yet.
fn walk(random: &mut Random, machine: &mut Machine, all: &[Choice], length: usize) -> Vec<Choice> {
    let mut taken: Vec<Choice> = Vec::new();
    for _ in 0..length {
        let mut allowed = Vec::new();
        for &choice in all {
            let Ok(effects) = machine.check(choice.transition) else { continue };
            let changes_a_part = effects.changes().iter().any(|it| it.from != it.to);
            let weight = match choice.transition {
                Transition::Step(_) | Transition::Clip(_) | Transition::Backward { .. } => 40,
                Transition::BuildOptimizer(_) | Transition::Shard(_) | Transition::Tie(_) => 8,
                Transition::Discard(_) | Transition::Sleep { .. } => 2,
                Transition::Merge(_) | Transition::Reload { checkpoint: true, .. } => 24,
                Transition::Forward { model, .. }
                    if machine.spec().model(model).unwrap().server =>
                {
                    40
                }
                Transition::Save { .. } | Transition::Resume(_) => 3,
                _ if effects.phase().is_some() => 12,
                _ if changes_a_part => 6,
                _ => usize::from(random.one_in(6)),
            };
            let is_new = taken.iter().all(|earlier| earlier.form != choice.form);
            allowed.extend(vec![choice; if is_new { 4 * weight } else { weight }]);
        }
        if !allowed.is_empty() {
            let choice = random.pick(&allowed);
            machine.apply(choice.transition).unwrap();
            taken.push(choice);
        }
    }
    taken
}

/// Drops transitions from `step` until `machine` allows it several times over.
fn make_repeatable(machine: &Machine, step: &mut Vec<Choice>) {
    loop {
        let mut machine = machine.clone();
        let mut rounds = step.iter().enumerate().cycle().take(5 * step.len());
        match rounds.find(|(_, choice)| machine.apply(choice.transition).is_err()) {
            Some((refused, _)) => step.remove(refused),
            None => return,
        };
    }
}

/// Which of the [`CIRCUMSTANCES`] `transition` would run in.
fn circumstances(machine: &Machine, transition: Transition) -> Vec<&'static str> {
    let spec = machine.spec();
    let model = |id| spec.model(id).unwrap();
    let has_adapter = |id| model(id).own_adapter().is_some();
    let mut met = Vec::new();
    let mut note = |name: &'static str, is_so: bool| met.extend(is_so.then_some(name));
    match transition {
        Transition::Sync { from, to, options } => {
            note(
                "a LoRA sync to a frozen model",
                has_adapter(from) && !model(to).is_engine() && !options.only_weights,
            );
            note("a sync while merged", machine.is_merged(from));
            note("a sync between pools", model(from).pool != model(to).pool);
        }
        Transition::Merge(id) => {
            note("a merge of streamed weights", model(id).streams(Part::Weights));
            note("a merge after a step", machine.part(id.part(Part::Optimizer)).exists());
        }
        Transition::Reload { engine, checkpoint: true } => {
            note("a reload of an adapter", model(engine).serves.is_some_and(has_adapter));
        }
        Transition::Backward { model: id, .. } => {
            note("a streamed backward", model(id).streams(Part::Weights))
        }
        Transition::Forward { model: id, .. } => note("a server's forward", model(id).server),
        Transition::Run(phase) => {
            note(
                "a phase that reads a host copy",
                spec.phases[phase.index()].host_reads.iter().next().is_some(),
            );
            let effects = machine.check(transition).unwrap();
            note(
                "a phase with a streamed part",
                effects.changes().iter().any(|it| model(it.part.model).streams(it.part.part)),
            );
        }
        _ => {}
    }
    met
}

/// A `[schedule]` for `job`, and the forms and circumstances in it.
fn schedule(random: &mut Random, job: &shardlock_job::Job) -> (String, BTreeSet<&'static str>) {
    let start = job.machine(End::Low);
    let mut all = choices(start, &job.names);
    // `check` refuses a sync between a policy and a value model, so few jobs should have one.
    all.retain(|choice| {
        let Transition::Sync { from, to, .. } = choice.transition else { return true };
        let [from, to] = [from, to].map(|id| job.models[id.index()].architecture.value_head);
        from == to || random.one_in(8)
    });
    let mut machine = start.clone();
    let init = walk(random, &mut machine, &all, 70);
    let mut step = walk(random, &mut machine.clone(), &all, 16);
    make_repeatable(&machine, &mut step);

    let mut covered = BTreeSet::new();
    let mut machine = start.clone();
    for choice in init.iter().chain(&step) {
        covered.insert(choice.form);
        covered.extend(circumstances(&machine, choice.transition));
        machine.apply(choice.transition).unwrap();
    }
    let quoted = |choice: &Choice| format!("\"{}\"", job.names.show(&choice.transition));
    let init: Vec<_> = init.iter().map(quoted).collect();
    let mut step: Vec<_> = step.iter().map(quoted).collect();
    // The walk has not tried this block, so only `check` can say whether the job still runs.
    let extra = quoted(&random.pick(&all));
    let block = match random.below(8) {
        0 => Some(format!("{{ maybe = [{extra}] }}")),
        1 => Some(format!("{{ every = 2, do = [{}] }}", step.join(", "))),
        2 => Some(format!("{{ repeat = 2, do = [{}] }}", step.join(", "))),
        3 => Some(r#"{ offloaded = ["actor.optimizer"], do = ["trim"] }"#.to_owned()),
        _ => None,
    };
    step.extend(block);
    let [init, step] = [init, step].map(|entries| entries.join(",\n  "));
    (format!("[schedule]\ninit = [\n  {init}\n]\nstep = [\n  {step}\n]\n"), covered)
}

/// What the job of `seed` covered, or `None` if `check` does not pass it.
fn rehearse(seed: u64) -> Option<BTreeSet<&'static str>> {
    let random = &mut Random::new(seed);
    let folder = Job::new("");
    std::fs::write(folder.path("config.json"), random.pick(&CONFIGS)).unwrap();
    let (mut text, gpus) = models(random);
    let job = resolve(&folder, &text);
    let parts = job.spec(End::Low).parts().map(|id| job.names.show(&id).to_string());
    text += &phases(random, &parts.collect::<Vec<_>>());
    let mut covered = BTreeSet::from(["a schedule that the scheduler wrote"]);
    if !random.one_in(10) {
        let written;
        (written, covered) = schedule(random, &resolve(&folder, &text));
        text += &written;
    }
    std::fs::write(folder.path("job.toml"), &text).unwrap();

    let checked = folder.json("check");
    if checked["verdict"] != "ok" {
        println!(
            "seed {seed} is refused: {} {}",
            checked["error"], checked["findings"][0]["message"]
        );
        return None;
    }
    let is_on_cuda = seed.is_multiple_of(8);
    let double = Double::cards(gpus as _);
    let (program, backend) = if is_on_cuda {
        (double.command(PROGRAM), "cuda")
    } else {
        (Command::new(PROGRAM), "host")
    };
    let flags = format!("rehearse --weights generated --steps 2 --json --backend {backend}");
    let run = report(&folder.run_as(program, &flags));
    let context = format!("seed {seed} on {backend}: {} {}\n{text}", run["error"], run["mismatch"]);
    // A rehearsal fails by itself if a value is wrong, or the link's traffic is not the predicted.
    assert!(run["verdict"] == "ok" && bytes(&run, "verified_bytes") > 0, "{context}");
    for phase in run["measured_phases"].as_array().unwrap() {
        assert_eq!(
            phase["measured_gpu_peak_bytes"], phase["gpu_peak_bytes"],
            "{phase} of {context}"
        );
    }
    let peak = |report: &Value| bytes(report, "gpu_peak_bytes");
    assert!(is_on_cuda || peak(&run) <= peak(&checked), "{context}");
    Some(covered)
}

#[test]
fn every_random_job_that_check_passes_is_rehearsed() {
    let seeds = std::env::var("SHARDLOCK_JOBS").map_or(SEEDS, |range| {
        let (first, end) = range.split_once("..").unwrap();
        first.parse().unwrap()..end.parse().unwrap()
    });
    let mut jobs_with = BTreeMap::from_iter(forms().chain(CIRCUMSTANCES).map(|it| (it, 0)));
    let mut real = 0;
    for covered in seeds.clone().filter_map(rehearse) {
        real += 1;
        for it in covered {
            *jobs_with.get_mut(it).unwrap() += 1;
        }
    }
    println!("{real} jobs were rehearsed, and so many had each: {jobs_with:?}");
    assert!(real * 4 >= (seeds.end - seeds.start) * 3, "only {real} jobs passed `check`");
    assert!(jobs_with.values().all(|&jobs| jobs > 0), "{jobs_with:?}");
}
