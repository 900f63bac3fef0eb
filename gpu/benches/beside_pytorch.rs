//! Moves, casts, clipped AdamW and the stall of a save beside PyTorch's, on the same threads.
//!
//! `PYTHON=python cargo bench -p shardlock-gpu [-- [moves] [casts] [adamw] [save] [FLAG...]]`
//!
//! The model is SmolLM2-135M.
//!
//! - `--large` gives it ten times the parameters for moves and casts and four times for the rest,
//!   and needs 22 GB of memory and 14 GB of temporary disk.
//! - `--layers N` gives it that many layers, of 3.5 million parameters each.
//! - `--small` gives it half a million parameters in all. That only shows that the code runs.
//! - `--cuda` runs both sides on GPU 0.
//! - `--json` prints each comparison as one line of JSON.

use std::cell::RefCell;
use std::error::Error;
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::process::{self, Child, Command, Stdio};
use std::sync::Arc;
use std::time::Instant;
use std::{env, fs, thread};

use serde_json::{Value, json};
use shardlock_core::{Bytes, ModelId, Pool, Role, SaveMode, Transition};
use shardlock_gpu::checkpoint::Checkpoints;
use shardlock_gpu::device::Stream::{Compute, Download, Upload};
use shardlock_gpu::device::{Card, CardBuffer, Piece, Span};
use shardlock_gpu::ranks::{Choice, Rank, Selection, TIMEOUT};
use shardlock_gpu::{Executor, Setup, Source};
use shardlock_model::memory::Settings;
use shardlock_model::{Architecture, Dtype, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Wall and CPU seconds.
type Time = [f64; 2];

const RUNS: usize = 10;
const SAVES: usize = 3;
/// Kernels on a GPU run untimed for this long first, because an idle GPU lowers its clocks.
const WARM_UP_SECONDS: f64 = 0.25;
const VALUE: f32 = 0.02;
const ACTOR: ModelId = ModelId(0);

struct Bench {
    model: Architecture,
    choice: Choice,
    folder: PathBuf,
    peer: RefCell<Peer>,
}

/// `beside_pytorch.py`, which answers each line with one line. It is idle while our side runs.
struct Peer(Child);

fn main() -> Result<()> {
    type Kind = (&'static str, u64, fn(&Bench) -> Result<()>);
    let kinds: [Kind; 4] = [
        ("moves", 372, Bench::moves),
        ("casts", 372, Bench::casts),
        ("adamw", 144, Bench::adamw),
        ("save", 144, Bench::save),
    ];
    let choice = if has("--cuda") { Choice::Cuda } else { Choice::Host };
    let folder = env::temp_dir().join(format!("shardlock-bench-{}", process::id()));
    let device = open(choice)?.card.description().name.clone();
    let all = !kinds.iter().any(|kind| has(kind.0));
    for (name, large, run) in kinds.into_iter().filter(|kind| all || has(kind.0)) {
        let model = model(large)?;
        let parameters = model.parameters();
        if has("--json") {
            println!("{}", json!({ "device": device, "parameters": parameters }));
        } else {
            println!("\n{name}, {parameters} parameters, on {device}");
            println!("wall (CPU) seconds of the fastest run");
        }
        let peer = RefCell::new(Peer::start()?);
        let outcome = run(&Bench { model, choice, folder: folder.clone(), peer });
        let _ = fs::remove_dir_all(&folder);
        outcome?;
    }
    Ok(())
}

fn has(word: &str) -> bool {
    env::args().any(|argument| argument == word)
}

impl Bench {
    fn moves(&self) -> Result<()> {
        let mut executor = self.executor()?;
        let mut ours = [Vec::new(), Vec::new()];
        for _ in 0..RUNS {
            // With its host copy kept, a clean model would leave without being copied.
            for (line, times) in ["offload actor", "onload actor host=drop"].iter().zip(&mut ours) {
                times.push(time(|| run(&mut executor, line))?);
            }
        }
        drop(executor);
        let compared = ["offload", "onload"].into_iter().zip(ours).zip(self.flat_copies()?);
        for ((direction, ours), flat) in compared {
            report(direction, &ours, "a flat copy", &flat);
            report(direction, &ours, "torch, flat", &self.pytorch(&["flat", direction], RUNS)?);
            // These copies are pageable, which on a GPU takes many times as long.
            let runs = if self.choice == Choice::Cuda { 2 } else { RUNS };
            let each = self.pytorch(&["each", direction], runs)?;
            report(direction, &ours, "torch, .to() each", &each);
        }
        let ours = self.swaps()?;
        report("both ways", &ours, "two flat copies", &self.opposite_copies()?);
        report("both ways", &ours, "torch, two flat", &self.pytorch(&["opposite"], RUNS)?);
        Ok(())
    }

    /// One model leaves the GPU while another of the same size arrives.
    fn swaps(&self) -> Result<Vec<Time>> {
        let mut executor = self.executor_of(&[("actor", Role::Actor), ("critic", Role::Critic)])?;
        run(&mut executor, "offload critic")?;
        let turns = [("actor", "critic"), ("critic", "actor")].into_iter().cycle();
        let swap = |(leaving, arriving)| {
            let lines = format!("offload {leaving} async; onload {arriving} async host=drop; wait");
            time(|| run(&mut executor, &lines))
        };
        turns.take(RUNS).map(swap).collect()
    }

    /// A copy each way on two streams, between memory that stays mapped and pinned.
    fn opposite_copies(&self) -> Result<Vec<Time>> {
        let card = open(self.choice)?.card;
        let count = self.model.parameters();
        let leaving = filled(&card, count, Dtype::F32)?;
        let arriving = card.alloc(leaving.size())?;
        let source = card.pin(leaving.size())?;
        let target = card.pin(leaving.size())?;
        card.copy(Compute, leaving.all(), source.all())?;
        card.synchronize_all()?;
        let copy = || {
            card.copy(Download, leaving.all(), target.all())?;
            card.copy(Upload, source.all(), arriving.all())?;
            Ok(card.synchronize_all()?)
        };
        (0..RUNS).map(|_| time(copy)).collect()
    }

    /// One copy into pinned memory that is reused, and one into GPU memory that was just released.
    fn flat_copies(&self) -> Result<[Vec<Time>; 2]> {
        let card = open(self.choice)?.card;
        let mut buffer = filled(&card, self.model.parameters(), Dtype::F32)?;
        let pinned = card.pin(buffer.size())?;
        let copy = |from: Span<'_>, to: Span<'_>| -> Result<()> {
            Ok(card.copy(Compute, from, to).and_then(|()| card.synchronize(Compute))?)
        };
        let [mut down, mut up] = [Vec::new(), Vec::new()];
        for _ in 0..RUNS {
            down.push(time(|| copy(buffer.all(), pinned.all()))?);
            buffer.release()?;
            buffer.acquire()?;
            up.push(time(|| copy(pinned.all(), buffer.all()))?);
        }
        Ok([down, up])
    }

    fn casts(&self) -> Result<()> {
        use Dtype::{Bf16, F16, F32};
        let card = open(self.choice)?.card;
        let count = self.model.parameters();
        for (from, to) in [(F32, Bf16), (Bf16, F32), (F32, F16), (F16, F32)] {
            let source = filled(&card, count, from)?;
            let target = card.alloc(to.bytes(count))?;
            let piece = Piece::new(source.all().floats(from), target.all().floats(to));
            let cast =
                || Ok(card.convert(Compute, &[piece]).and_then(|()| card.synchronize(Compute))?);
            let start = Instant::now();
            while start.elapsed().as_secs_f64() < self.warm_up_seconds() {
                cast()?;
            }
            let ours = (0..RUNS).map(|_| time(cast)).collect::<Result<Vec<_>>>()?;
            drop((source, target));
            let theirs = self.pytorch(&["cast", &from.to_string(), &to.to_string()], RUNS)?;
            report(&format!("{from} to {to}"), &ours, "torch, copy_", &theirs);
        }
        Ok(())
    }

    fn adamw(&self) -> Result<()> {
        let mut executor = self.executor()?;
        let mut both = Vec::new();
        let mut steps = Vec::new();
        for _ in 0..RUNS {
            let [clip, step] = update(&mut executor)?;
            both.push([clip[0] + step[0], clip[1] + step[1]]);
            steps.push(step);
        }
        drop(executor);
        report("clip and step", &both, "torch, fused", &self.pytorch(&["adamw"], RUNS)?);
        report("step", &steps, "torch, fused flat", &self.pytorch(&["flat_adamw"], RUNS)?);
        Ok(())
    }

    fn save(&self) -> Result<()> {
        let mut executor = self.executor()?;
        update(&mut executor)?;
        // This pins the memory that a first save would otherwise wait for.
        let schedule = [Transition::Save { model: ACTOR, mode: SaveMode::Staged }];
        let pinning = [time(|| Ok(executor.expect(&schedule)?))?];
        let mut saves = |line: &str| -> Result<Vec<Time>> {
            let save = |_| {
                time(|| run(&mut executor, line))
                    .and_then(|it| run(&mut executor, "wait").map(|()| it))
            };
            (0..SAVES).map(save).collect()
        };
        let staged = saves("save actor staged")?;
        let blocking = saves("save actor")?;
        drop(executor);
        fs::remove_dir_all(&self.folder)?;
        let theirs = self.pytorch(&["save"], SAVES)?;
        report("staged", &staged, "torch, DCP save", &theirs);
        report("staged, the first", &staged[..1], "torch, DCP save", &theirs);
        report("expect", &pinning, "torch, DCP save", &theirs);
        report("blocking", &blocking, "torch, DCP save", &theirs);
        Ok(())
    }

    /// One rank, with the model on its GPU and on nothing else.
    fn executor(&self) -> Result<Executor> {
        self.executor_of(&[("actor", Role::Actor)])
    }

    /// The same, with a copy of the model for each name.
    fn executor_of(&self, models: &[(&str, Role)]) -> Result<Executor> {
        let mut setup = Setup::colocated(Pool::new(1, Bytes::gib(1024)));
        setup.spec.supplied_batches = true;
        setup.checkpoints = Some(Checkpoints::new(self.folder.clone(), 1));
        for &(name, role) in models {
            setup.add_model(name, role, &self.model, &Settings::default(), Arc::new(Constant))?;
        }
        setup.models[0].clip = Some(1.0);
        let Rank { card, group } = open(self.choice)?;
        let mut executor = Executor::new(&setup, card, group)?;
        for (name, _) in models {
            let lines = format!("shard {name}; fill {name}; tie {name}; build-optimizer {name}");
            run(&mut executor, &lines)?;
        }
        Ok(executor)
    }

    fn warm_up_seconds(&self) -> f64 {
        if self.choice == Choice::Cuda && !has("--small") { WARM_UP_SECONDS } else { 0.0 }
    }

    fn pytorch(&self, work: &[&str], runs: usize) -> Result<Vec<Time>> {
        let case = json!({
            "work": work,
            "shapes": Vec::from_iter(self.model.tensors().map(|tensor| &tensor.shape)),
            "device": if self.choice == Choice::Cuda { "cuda" } else { "cpu" },
            "threads": thread::available_parallelism()?,
            "runs": runs,
            "warm_up_seconds": self.warm_up_seconds(),
            "folder": self.folder,
        });
        self.peer.borrow_mut().ask(&case)
    }
}

impl Peer {
    const ADVICE: &str = "set PYTHON to an interpreter that has PyTorch";

    /// Returns once PyTorch is imported, so that the import competes with no timing.
    fn start() -> Result<Self> {
        let child = Command::new(env::var_os("PYTHON").unwrap_or("python3".into()))
            .args(["-c", include_str!("beside_pytorch.py")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut peer = Self(child.map_err(|error| format!("{error}; {}", Self::ADVICE))?);
        peer.answer().map_err(|error| format!("{error}; {}", Self::ADVICE))?;
        Ok(peer)
    }

    fn ask(&mut self, case: &Value) -> Result<Vec<Time>> {
        writeln!(self.0.stdin.as_mut().ok_or("the peer has no input")?, "{case}")?;
        Ok(serde_json::from_str(&self.answer()?)?)
    }

    fn answer(&mut self) -> Result<String> {
        let output = self.0.stdout.as_mut().ok_or("the peer has no output")?;
        let line = BufReader::new(output).lines().next().ok_or("the peer failed")?;
        Ok(line?)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _ = self.0.wait();
    }
}

/// The model that the flags ask for.
fn model(layers_if_large: u64) -> Result<Architecture> {
    let layers = match env::args().skip_while(|argument| argument != "--layers").nth(1) {
        Some(text) => text.parse().map_err(|_| format!("--layers takes a number, not {text:?}"))?,
        None if has("--large") => layers_if_large,
        None => 30,
    };
    let mut config = json!({
        "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": layers, "num_attention_heads": 9, "num_key_value_heads": 3,
        "tie_word_embeddings": true,
    });
    if has("--small") {
        config["vocab_size"] = json!(1024);
        config["hidden_size"] = json!(144);
        config["intermediate_size"] = json!(288);
        config["num_hidden_layers"] = json!(2);
    }
    Ok(Architecture::from_config(&config.to_string())?)
}

struct Constant;

impl Source for Constant {
    fn read(
        &self,
        _: &Tensor,
        _: Range<u64>,
        _: Dtype,
        into: &mut [u8],
    ) -> shardlock_gpu::Result<()> {
        into.as_chunks_mut().0.fill(VALUE.to_ne_bytes());
        Ok(())
    }
}

fn open(choice: Choice) -> Result<Rank> {
    Ok(Selection::new(choice, 1, Bytes::ZERO)?.open(Bytes::MAX, TIMEOUT)?.remove(0))
}

fn run(executor: &mut Executor, lines: &str) -> Result<()> {
    lines.split(';').try_for_each(|line| {
        let transition = executor.names().parse(line).map_err(|error| error.to_string())?;
        Ok(executor.run(transition)?)
    })
}

/// Hands in gradients, and times their clip and their step.
fn update(executor: &mut Executor) -> Result<[Time; 2]> {
    executor.work(Transition::backward(ACTOR), |pass| -> Result<()> {
        for unit in 0..pass.units() {
            let tensors = pass.trained_tensors(unit).into_iter();
            let buffers = tensors.map(|tensor| filled(pass.card(), tensor.elements(), Dtype::F32));
            let buffers = buffers.collect::<Result<Vec<_>>>()?;
            pass.reduce_from(
                unit,
                Dtype::F32,
                &Vec::from_iter(buffers.iter().map(CardBuffer::all)),
            )?;
        }
        Ok(())
    })?;
    executor.card().synchronize_all()?;
    let mut finish =
        |line| time(|| run(executor, line).and_then(|()| Ok(executor.card().synchronize_all()?)));
    Ok([finish("clip actor")?, finish("step actor")?])
}

fn filled(card: &Card, count: u64, dtype: Dtype) -> Result<CardBuffer> {
    const BLOCK: u64 = 1 << 20;
    let block = vec![VALUE; count.min(BLOCK) as usize];
    let buffer = card.alloc(dtype.bytes(count))?;
    for range in shardlock_model::layout::buckets(0..count, BLOCK) {
        let from = Span::of(&block[..(range.end - range.start) as usize]).floats(Dtype::F32);
        let to = buffer.span(dtype.bytes(range.start).0..dtype.bytes(range.end).0)?;
        card.convert(Compute, &[Piece::new(from, to.floats(dtype))])?;
    }
    card.synchronize(Compute)?;
    Ok(buffer)
}

fn time(work: impl FnOnce() -> Result<()>) -> Result<Time> {
    let wall = Instant::now();
    let cpu = cpu_seconds();
    work().map(|()| [wall.elapsed().as_secs_f64(), cpu_seconds() - cpu])
}

#[allow(unsafe_code, reason = "the standard library has no CPU clock")]
fn cpu_seconds() -> f64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local of the right type.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut now) };
    now.tv_sec as f64 + now.tv_nsec as f64 / 1e9
}

fn report(work: &str, ours: &[Time], peer: &str, theirs: &[Time]) {
    let [[wall, cpu], [their_wall, their_cpu]] = [ours, theirs].map(|times| {
        [0, 1].map(|clock| times.iter().map(|time| time[clock]).fold(f64::INFINITY, f64::min))
    });
    if has("--json") {
        let row = json!({
            "work": work, "seconds": wall, "cpu_seconds": cpu,
            "peer": peer, "peer_seconds": their_wall, "peer_cpu_seconds": their_cpu,
        });
        return println!("{row}");
    }
    println!(
        "  {work:<19}{wall:>8.4} ({cpu:.3})   {peer:<18}{their_wall:>8.4} ({their_cpu:.3})   {:>6.2}x ({:.2}x)",
        their_wall / wall,
        their_cpu / cpu,
    );
}
