//! The messages with which a run dies of memory: PyTorch's, an engine's, Ray's and the kernel's.

use serde::Serialize;
use shardlock_core::{Bytes, Phase};

use super::hardware::free_and_total;
use super::line::{Line, number, size};

/// A node has more processes than a report has room for.
const HOLDERS_MAX: usize = 12;

/// How a run died.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FailureKind {
    /// An allocation on the GPU failed.
    GpuMemory,
    /// A sleeping engine could not map its pools again.
    EngineWake,
    /// The engine would not start, as less than its fraction of the GPU was free.
    EngineStart,
    /// The engine's fraction leaves too little for its KV pool.
    EngineKv,
    /// A node ran out of memory.
    HostMemory,
    /// A process was killed, and the log does not say why. Often it is the kernel, for host memory.
    Killed,
}

/// What a log says of a run's death.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub kind: FailureKind,
    pub line: usize,
    /// The words by which it was known. The rest of the line is not kept.
    pub phrase: &'static str,
    pub phase: Option<Phase>,
    pub step: Option<u64>,
    pub requested: Option<Bytes>,
    pub free: Option<Bytes>,
    /// The size of the GPU, or of the node.
    pub capacity: Option<Bytes>,
    /// The part of a node that Ray lets be used.
    pub threshold: Option<f64>,
    /// Who held the memory.
    pub holders: Vec<(String, Bytes)>,
    /// What PyTorch had reserved and was not using.
    pub cached: Bytes,
    /// What processes other than the failing one held on its GPU.
    pub in_other_processes: Bytes,
}

#[rustfmt::skip]
pub(super) const PHRASES: &[(&str, FailureKind)] = &[
    ("out of memory. Tried to allocate", FailureKind::GpuMemory),
    ("out of memory. Allocation was preemptively rejected", FailureKind::GpuMemory),
    ("CUDA Error: out of memory", FailureKind::EngineWake),
    ("CUDA error: out of memory", FailureKind::GpuMemory),
    ("Error: CUDA out of memory", FailureKind::GpuMemory),
    ("[CUDA]: out of memory", FailureKind::GpuMemory),
    ("failure 2 'out of memory'", FailureKind::GpuMemory),
    ("failure 'out of memory'", FailureKind::GpuMemory),
    ("_STATUS_ALLOC_FAILED", FailureKind::GpuMemory),
    ("_ALLOCATION_FAILED", FailureKind::GpuMemory),
    ("CUDA_ERROR_OUT_OF_MEMORY", FailureKind::GpuMemory),
    ("cudaErrorMemoryAllocation", FailureKind::GpuMemory),
    ("Failed to CUDA calloc", FailureKind::GpuMemory),
    ("Failed to CUDA malloc", FailureKind::GpuMemory),
    ("Out of memory allocating", FailureKind::GpuMemory),
    ("on startup is less than", FailureKind::EngineStart),
    ("No available memory for the cache blocks", FailureKind::EngineKv),
    ("KV cache is needed", FailureKind::EngineKv),
    ("tokens that can be stored in KV cache", FailureKind::EngineKv),
    ("Not enough memory. Please try to increase", FailureKind::EngineKv),
    ("due to the node running low on memory", FailureKind::HostMemory),
    ("Memory on the node (IP", FailureKind::HostMemory),
    ("killed due to memory pressure (OOM)", FailureKind::HostMemory),
    ("oom-kill event", FailureKind::HostMemory),
    ("oom_kill event", FailureKind::HostMemory),
    ("DefaultCPUAllocator: can't allocate memory", FailureKind::HostMemory),
    (": Out Of Memory", FailureKind::HostMemory),
    ("Out of memory: Killed process", FailureKind::HostMemory),
    ("Exceeded job memory limit", FailureKind::HostMemory),
    ("OOMKilled", FailureKind::HostMemory),
    ("[Errno 12] Cannot allocate memory", FailureKind::HostMemory),
    ("std::bad_alloc", FailureKind::HostMemory),
    ("Failed to CUDA host alloc", FailureKind::HostMemory),
    ("Worker unexpectedly exits with a connection error code 2", FailureKind::Killed),
    ("Signal 9 (SIGKILL) received", FailureKind::Killed),
    ("failed (exitcode: -9)", FailureKind::Killed),
    ("<Signals.SIGKILL: 9>", FailureKind::Killed),
    // These are common words, and count only where `is_an_error` says so.
    ("out of memory", FailureKind::GpuMemory),
    ("MemoryError", FailureKind::HostMemory),
    ("Killed", FailureKind::Killed),
];

/// Whether `phrase`, which `line` has, is there as a death's message.
fn is_an_error(phrase: &str, line: &Line<'_>) -> bool {
    let body = line.body().trim_end();
    match phrase {
        "out of memory" => {
            let names = ["CUDA", "cuda", "NCCL", "HIP", "GPU", "torch."];
            body.contains("Error: ") && names.iter().any(|name| body.contains(name))
        }
        "MemoryError" => {
            let class = body.split(':').next().unwrap_or(body);
            class == phrase || class.ends_with("._ArrayMemoryError")
        }
        // bash writes it between a process's number and its command.
        "Killed" if body.contains(": line ") || body.contains(" Killed      ") => {
            let (before, _) = body.split_once(" Killed ").unwrap_or_default();
            before.trim_end().ends_with(|c: char| c.is_ascii_digit() || "+-".contains(c))
        }
        // Or it is alone, perhaps after a progress bar. srun and PyTorch end a line with it.
        "Killed" => body
            .trim_end_matches('.')
            .strip_suffix(phrase)
            .is_some_and(|before| before.is_empty() || before.trim_end().ends_with([']', ':'])),
        // Kubernetes also lists it for a container that was not.
        "OOMKilled" => !body.contains("false"),
        _ => true,
    }
}

impl Failure {
    /// `phase` is that of the traceback above `line`.
    pub(super) fn read(line: &Line<'_>, phase: Option<Phase>) -> Option<Self> {
        let is_in_line = |phrase: &str| line.text.contains(phrase) && is_an_error(phrase, line);
        let &(phrase, kind) = PHRASES.iter().find(|(phrase, _)| is_in_line(phrase))?;
        // Ray counts the workers that it has killed even if there are none.
        if line.text.contains(" 0 Workers (tasks / actors) killed") {
            return None;
        }
        let mut failure = Self {
            kind,
            line: line.number,
            phrase: phrase.trim_matches([' ', ':', '_']).trim_end_matches(" (IP"),
            phase,
            step: None,
            requested: None,
            free: None,
            capacity: None,
            threshold: None,
            holders: Vec::new(),
            cached: Bytes::ZERO,
            in_other_processes: Bytes::ZERO,
        };
        match kind {
            FailureKind::GpuMemory => failure.read_pytorch(line),
            // vLLM's allocator writes this wherever it fails, and that is nearly always in a wake.
            FailureKind::EngineWake if phase == Some(Phase::Init) => {
                failure.kind = FailureKind::GpuMemory;
            }
            FailureKind::EngineWake | FailureKind::Killed => {}
            FailureKind::EngineStart | FailureKind::EngineKv => failure.read_engine(line),
            FailureKind::HostMemory => failure.read_host(line),
        }
        Some(failure)
    }

    /// Whether `line`, from which this was read, only speaks of the error, as a model's sample may.
    /// It then has no figures, and has the error in a sample or after three words of a sentence.
    pub(super) fn is_only_quoted(&self, line: &Line<'_>) -> bool {
        let body = line.body().trim_start();
        if self.requested.or(self.capacity).is_some() {
            return false;
        }
        if ["[response]", "[prompt]", "[ground_truth]", "│"].iter().any(|it| body.starts_with(it))
        {
            return true;
        }
        let before = body.split(self.phrase).next().unwrap_or_default().to_lowercase();
        let before = before.trim_end_matches(|c: char| !c.is_whitespace());
        let is_reported =
            ["error", "exception", "warn", "fail"].iter().any(|it| before.contains(it));
        let words: Vec<&str> = before.split_whitespace().collect();
        let is_plain = |word: &&str| word.chars().all(char::is_alphabetic);
        let is_sentence = words.windows(3).any(|words| words.iter().all(is_plain));
        // The messages of the other kinds are sentences themselves.
        let is_terse = matches!(self.kind, FailureKind::GpuMemory | FailureKind::EngineWake);
        is_terse && is_sentence && !is_reported
    }

    /// By how much the request exceeded what was free. Later requests may have needed more.
    pub(crate) fn shortfall(&self) -> Option<Bytes> {
        Some(self.requested? - self.free?).filter(|missing| *missing > Bytes::ZERO)
    }

    /// Takes in a later message. The first is the cause, and the others repeat it or follow from it.
    pub(super) fn add_later(&mut self, later: Self) {
        let has_figures = |it: &Self| it.requested.is_some() || it.capacity.is_some();
        let tells_more = later.kind == self.kind && has_figures(&later) && !has_figures(self);
        let is_vague = self.kind == FailureKind::Killed && later.kind != FailureKind::Killed;
        let phase = if is_vague { later.phase.or(self.phase) } else { self.phase.or(later.phase) };
        if tells_more || is_vague {
            *self = later;
        }
        self.phase = phase;
    }

    fn read_pytorch(&mut self, line: &Line<'_>) {
        self.requested =
            line.size_after("Tried to allocate ").or(line.size_after("Requested size: "));
        // PyTorch 2.1 has the second spelling, and earlier versions the third form.
        self.capacity = (line.size_after("total capacity of "))
            .or(line.size_after("total capacty of "))
            .or(line.size_before(" total capacity"));
        self.free = line.size_before(" is free").or(line.size_before(" free;"));
        let allocated = line.size_before(" is allocated by PyTorch");
        let Some(allocated) = allocated.or(line.size_before(" already allocated")) else { return };
        let reserved = line.size_before(" reserved in total").map(|reserved| reserved - allocated);
        self.cached = line.size_before(" is reserved by PyTorch").or(reserved).unwrap_or_default();
        let reserved = allocated + self.cached;

        let mut others = processes(&line.text);
        // In a container, PyTorch does not know its own process among those that it lists.
        let own = line.size_after("this process has ").or_else(|| {
            let distance = |(_, (_, held)): &(usize, &(u64, Bytes))| held.0.abs_diff(reserved.0);
            let (nearest, _) = others.iter().enumerate().min_by_key(distance)?;
            Some(others.remove(nearest).1)
        });
        self.in_other_processes = others.iter().map(|(_, held)| *held).sum();
        // PyTorch goes on counting the pools of an engine that sleeps in its process.
        let tensors = if own.or(self.capacity).is_some_and(|real| allocated > real) {
            "tensors of the failing process, a sleeping engine's included"
        } else {
            "tensors of the failing process"
        };
        self.hold(tensors, allocated);
        self.hold("its cached blocks", self.cached);
        self.hold("its context, NCCL and workspaces", own.unwrap_or_default() - reserved);
        for (id, held) in others {
            self.hold(&format!("another process ({id})"), held);
        }
        if let Some((capacity, free)) = self.capacity.zip(self.free) {
            let rest = capacity - free - own.unwrap_or(reserved) - self.in_other_processes;
            // The message's figures are rounded, and so never add up exactly.
            if rest > Bytes::mib(256) {
                self.hold("contexts and processes that the message does not list", rest);
            }
        }
    }

    fn read_engine(&mut self, line: &Line<'_>) {
        self.phase = Some(Phase::Init);
        if let Some((free, total)) = free_and_total(line) {
            let fraction_and_size = line.after("is less than").and_then(|it| it.split_once(", "));
            self.requested = fraction_and_size.and_then(|(_, wanted)| size(wanted));
            self.free = Some(free);
            self.capacity = Some(total);
            self.hold("what was on the GPU before the engine", total - free);
        } else {
            self.requested = line.size_before(" KV cache is needed");
            self.free = line.size_after("available KV cache memory ");
        }
    }

    fn read_host(&mut self, line: &Line<'_>) {
        self.requested = line.size_after("you tried to allocate ");
        let Some((used, total)) = line
            .after("was running was ")
            .or(line.after(") was "))
            .and_then(|it| it.split_once(" / "))
        else {
            return;
        };
        self.capacity = size(total);
        self.free = self.capacity.zip(size(used)).map(|(total, used)| total - used);
        self.threshold = line.after("threshold of ").and_then(number).filter(|part| *part <= 1.0);
    }

    /// Takes a row of Ray's `PID MEM(GB) COMMAND`. Only the command's name is kept.
    pub(super) fn add_process(&mut self, row: &str) {
        let mut columns = row.split_whitespace();
        let id = columns.next().and_then(|id| id.parse::<u64>().ok());
        let held = columns.next().and_then(number).map(super::line::gib);
        let Some(((_, held), command)) = id.zip(held).zip(columns.next()) else { return };
        let name = command.rsplit('/').next().unwrap_or(command);
        let is_plain = |c: &char| c.is_ascii_alphanumeric() || "_:.-".contains(*c);
        self.hold(&name.chars().take_while(is_plain).take(80).collect::<String>(), held);
    }

    fn hold(&mut self, holder: &str, bytes: Bytes) {
        let has_room = self.holders.len() < HOLDERS_MAX;
        match self.holders.iter_mut().find(|(known, _)| known == holder) {
            Some((_, held)) => *held += bytes,
            None if has_room && bytes > Bytes::ZERO => self.holders.push((holder.into(), bytes)),
            None => {}
        }
        self.holders.sort_by_key(|(_, held)| std::cmp::Reverse(*held));
    }
}

/// Each `Process 12 has 3.00 GiB memory in use`.
fn processes(text: &str) -> Vec<(u64, Bytes)> {
    let process = |rest: &str| {
        let (id, held) = rest.split_once(" has ")?;
        Some((id.parse().ok()?, size(held)?))
    };
    text.split("Process ").skip(1).filter_map(process).take(64).collect()
}
