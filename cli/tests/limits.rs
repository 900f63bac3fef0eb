//! Input far past each limit of `docs/limits.md` is refused by name, within a cap on memory.

// Other systems take no cap on address space, or reserve much more of it.
#![cfg(test)]
#![cfg(target_os = "linux")]

use std::fs::File;
use std::process::{Command, Output};

use tempfile::TempDir;

/// Half of it is the stack that is reserved for reading a script.
const ADDRESS_SPACE_KIB: u32 = 512 << 10;

const JOB: &str = "cluster = { gpus = 8, gpu_memory = '80GiB' }
    models.actor.source = 'Qwen/Qwen2.5-0.5B'
    models.rollout = {}\n";
const LAUNCH: &str = "python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1 \
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1";

/// A folder to run commands in, with no way to the hub.
struct Folder(TempDir);

impl Folder {
    fn with(name: &str, content: impl AsRef<[u8]>) -> Self {
        Self(tempfile::tempdir().unwrap()).and(name, content)
    }

    fn and(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.0.path().join(name), content).unwrap();
        self
    }

    /// Pads a file to many times the cap. It takes no room on disk.
    fn huge(self, name: &str) -> Self {
        let file = File::options().create(true).append(true).open(self.0.path().join(name));
        file.unwrap().set_len(8 << 30).unwrap();
        self
    }

    fn run(&self, arguments: &str) -> Output {
        let capped = format!("ulimit -v {ADDRESS_SPACE_KIB} && exec \"$@\"");
        let mut command = Command::new("sh");
        command.args(["-c", &capped, "sh", env!("CARGO_BIN_EXE_shardlock")]);
        command.args(arguments.split(' ')).current_dir(&self.0);
        command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", self.0.path()).output().unwrap()
    }

    #[track_caller]
    fn refuses(&self, arguments: &str, limit: &str) {
        let output = self.run(arguments);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.len() < 4096, "{limit}: the message takes {} bytes", said.len());
        assert!(said.contains(limit), "`{limit}` is not in:\n{said}");
        assert_eq!(output.status.code(), Some(2), "{said}");
    }
}

/// `text` as many times, with `@` for the number of each.
fn numbered(times: usize, text: &str) -> String {
    (1..=times).map(|number| text.replace('@', &number.to_string())).collect()
}

fn step(entries: &str) -> String {
    format!("{JOB}schedule.step = [{entries}]")
}

fn config(changes: &[(&str, u64)]) -> String {
    let mut config = serde_json::json!({
        "model_type": "qwen2", "vocab_size": 100, "hidden_size": 16, "intermediate_size": 32,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4,
    });
    for &(key, value) in changes {
        config[key] = value.into();
    }
    config.to_string()
}

#[test]
fn usual_input_passes_under_the_cap() {
    let folder = Folder::with("job.toml", JOB).and("run.sh", format!("{LAUNCH} \"$@\""));
    let folder = folder.and("config.json", config(&[]));
    for arguments in ["plan job.toml", "check run.sh --gpu h100", "inspect config.json"] {
        let output = folder.run(arguments);
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn job_files() {
    Folder::with("job.toml", JOB).huge("job.toml").refuses("check job.toml", "1 MiB");
    let and = |more: String| format!("{JOB}{more}");
    let adapters = "models.actor.adapters.a@ = { rank = 1, role = 'ref' }\n";
    let parts = numbered(11, "'m@.weights', 'm@.grads', 'm@.optimizer',");
    let critics = numbered(11, "models.m@.role = 'critic'\n");
    for (text, limit) in [
        (JOB.replace("= 8,", "= 4000000000,"), "at most 1048576 GPUs"),
        (JOB.replace("80GiB", "99999999PiB"), "larger than any machine's memory"),
        (JOB.replace("{}", "{ max_lag = 255 }"), "at most 250"),
        (JOB.replace("{}", "{ max_lag = 1000000 }"), "up to 250"),
        (and(numbered(5_000, "models.m@.role = 'ref'\n")), "1 to 24 models"),
        (
            and(numbered(5_000, "pools.p@.gpus = 1\n")).replace("= 8,", "= 8000,"),
            "at most 12 pools",
        ),
        (and(numbered(5_000, "phases.p@ = {}\n")), "at most 16"),
        (and(numbered(5_000, adapters)), "at most 8"),
        (and(format!("{critics}phases.all.reads = [{parts}]")), "more than 32 parts"),
        (and(format!("models.{} = {{}}", "x".repeat(100_000))), "1 to 48 bytes"),
    ] {
        Folder::with("job.toml", text).refuses("check job.toml", limit);
    }
}

#[test]
fn schedules() {
    let nested = |depth| format!("{}'trim'{}", "{ maybe = [".repeat(depth), "] }".repeat(depth));
    let work = format!("{JOB}schedule.work = [{}]", "'forward actor',".repeat(10_000));
    let idle_blocks = "{ every = 1, do = [] },".repeat(10_000);
    let long_period = idle_blocks + "{ every = 499, do = [] }, { every = 2, do = [] }";
    for (command, text, limit) in [
        ("check", step(&nested(20)), "more than 8 deep"),
        ("check", step(&nested(10_000)), "at most 8 deep"),
        ("check", step(&"'trim',".repeat(100_001)), "100000 transitions"),
        ("rehearse", step("{ repeat = 4000000000, do = ['trim'] }"), "100000 transitions"),
        ("rehearse", step("{ repeat = 4000000000, do = [] }"), "100000 transitions"),
        ("check", step(&"{ maybe = ['trim'] },".repeat(3_000)), "2000 paths"),
        ("check", step(&long_period), "1000000 transitions"),
        ("plan", work, "at most 64 pieces of work"),
        ("explore", step(&"'trim',".repeat(10_000)), "more than 500 items"),
    ] {
        Folder::with("job.toml", text).refuses(&format!("{command} job.toml"), limit);
    }
}

/// Only the last of the three blocks harms, and only in a step that the other two make costly to reach.
#[test]
fn states_of_a_schedule() {
    let blocks = "{ every = 1009, do = [] }, { every = 1013, do = [] },
                  { every = 4000000000, do = ['step actor'] }";
    Folder::with("job.toml", step(blocks)).refuses("check job.toml", "50000 states");
}

#[test]
fn models() {
    let layers = |count| ("num_hidden_layers", count);
    for (text, limit) in [
        (" ".repeat(32 << 20), "16 MiB"),
        (config(&[layers(1 << 30)]), "at most 2048 layers"),
        (config(&[("hidden_size", 1 << 60)]), "to 1073741824"),
        (config(&[("hidden_size", 1 << 30)]), "280 trillion parameters"),
    ] {
        Folder::with("config.json", text).refuses("inspect .", limit);
    }
    Folder::with("config.json", "{").huge("config.json").refuses("inspect .", "64 MiB");
    let unknown = || Folder::with("config.json", r#"{ "model_type": "novel" }"#);
    unknown().huge("model.safetensors.index.json").refuses("inspect .", "64 MiB");
    let header = unknown().and("model.safetensors", (4_u64 << 30).to_le_bytes());
    header.huge("model.safetensors").refuses("inspect .", "length of a header");
}

#[test]
fn scripts() {
    const CHECK: &str = "check run.sh --gpu h100";
    Folder::with("run.sh", LAUNCH).huge("run.sh").refuses(CHECK, "256 KiB");
    let doubled = |seed: &str, times| format!("a={seed}; {}", "a=$a$a; ".repeat(times));
    let unset = format!("\"${} \"", "V".repeat(10_000));
    let expanded = "8388608 bytes of expanded text";
    for (text, limit) in [
        ("$(".repeat(2_000), "16 nested brackets"),
        ("if a; then ".repeat(20_000), "5000 brackets and blocks"),
        ("f() { f; }; f".into(), "64 nested blocks"),
        ("source run.sh".into(), "64 nested blocks"),
        ("while true; do :; done".into(), "1000 rounds"),
        (
            "for i in {1..999}; do for j in {1..999}; do :; done; done".into(),
            "50000 evaluation steps",
        ),
        (doubled("x", 60), expanded),
        (doubled(&unset, 17) + "python a.py $a", expanded),
        (numbered(2_000, "echo > f@\n") + &"python a.py\n".repeat(2_000), expanded),
        (format!("echo $(({}1))", "1+".repeat(10_000)), "1024 bytes in one formula"),
        (format!("for n in {{1..100}}; do {LAUNCH} trainer.seed=$n; done"), "64 different runs"),
        (format!("{LAUNCH} data.train_batch_size=1e30"), "at most a billion"),
        (format!("{LAUNCH} trainer.nnodes=1000000000"), "at most 1048576 GPUs"),
    ] {
        Folder::with("run.sh", text).refuses(CHECK, limit);
    }
}

#[test]
fn yaml() {
    let bomb = (1..40).map(|n| format!("k{n}: &k{n} [{}]\n", format!("*k{},", n - 1).repeat(9)));
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(40_000));
    for (text, limit) in [
        (format!("k0: &k0 x\n{}", bomb.collect::<String>()), "100000 values"),
        (wide, "8388608 bytes of expanded text"),
        ("[".repeat(200_000), "64 nested"),
        ("- ".repeat(100_000), "64 nested"),
        ("trainer: { nnodes: '${trainer.nnodes}' }".into(), "64 nested"),
    ] {
        Folder::with("run.yaml", text).refuses("check run.yaml --gpu h100 --from verl", limit);
    }
}

#[test]
fn journals() {
    Folder::with("rank.journal", "").huge("rank.journal").refuses("replay rank.journal", "1.0 GiB");
}

#[test]
fn flags() {
    let folder = Folder::with("job.toml", JOB).and("config.json", config(&[]));
    for (arguments, limit) in [
        ("rehearse job.toml --backend host --gpus 1048576", "at most 1024 ranks"),
        ("rehearse job.toml --backend host --steps 4000000000", "100000"),
        ("explore job.toml --changes 4000000000", "32"),
        ("explore job.toml --orders 4000000000", "10000000"),
        ("doctor --backend host --sample 4000GiB", "4.0 GiB"),
        ("inspect . --shards 4000000000", "1048576"),
        ("inspect . --lora-rank 4000000000", "65536"),
        ("inspect . --tokens 4000000000", "1073741824"),
    ] {
        folder.refuses(arguments, limit);
    }
}
