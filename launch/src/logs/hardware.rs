//! What vLLM, SGLang, verl's snapshots and `nvidia-smi` say of the GPU and what is on it.

use shardlock_core::Bytes;

use super::line::{Line, gib_pair, number};
use crate::read::gpu_memory;

/// The largest of each figure, over a run's processes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Readings {
    /// The GPU's size as CUDA reports it, with its line. Of GPUs that differ, it is the smallest.
    pub capacity: Option<(Bytes, usize)>,
    /// The same, by the GPU's name.
    pub named_capacity: Option<(Bytes, usize)>,
    /// The fullest that a snapshot found the GPU. No snapshot is taken at a peak.
    pub gpu_used: Option<Bytes>,
    pub engine_weights: Option<Bytes>,
    pub engine_kv: Option<Bytes>,
    pub engine_kv_tokens: Option<u64>,
    pub engine_graphs: Option<Bytes>,
    /// What the GPU still held once the engine slept.
    pub used_while_asleep: Option<Bytes>,
}

impl Readings {
    pub(super) fn add(&mut self, line: &Line<'_>) {
        let first_of = |labels: &[&str]| labels.iter().find_map(|label| line.size_after(label));
        let weights = first_of(&[
            "Model loading took ",
            "model weights took ",
            "model weights take ",
            "mem usage=",
        ]);
        self.engine_weights = self.engine_weights.max(weights.or(line.size_before(" for weight,")));
        let kv = first_of(&["Available KV cache memory: ", "reserved for KV Cache is "]);
        let keys_and_values = line.size_after("K size: ").zip(line.size_after("V size: "));
        self.engine_kv = self.engine_kv.max(kv.or(keys_and_values.map(|(k, v)| k + v)));
        let tokens = line.after("GPU KV cache size: ").or(line.after("#tokens: "));
        let tokens = tokens.and_then(|text| number(&text.split(' ').next()?.replace(',', "")));
        self.engine_kv_tokens = self.engine_kv_tokens.max(tokens.map(|tokens| tokens as u64));
        self.engine_graphs = self.engine_graphs.max(line.size_after(" secs, took "));
        self.used_while_asleep =
            self.used_while_asleep.max(line.size_before(" memory is still in use"));

        if let Some((used, total)) = line.after("used/total (GB): ").and_then(gib_pair) {
            self.gpu_used = self.gpu_used.max(Some(used));
            self.set_capacity(Some(total), line.number);
        }
        self.set_capacity(free_and_total(line).map(|(_, total)| total), line.number);
        self.set_capacity(line.size_after("total_gpu_memory "), line.number);
    }

    pub(super) fn set_capacity(&mut self, capacity: Option<Bytes>, line: usize) {
        let found = capacity.filter(|size| *size > Bytes::ZERO).map(|size| (size, line));
        self.capacity = self.capacity.into_iter().chain(found).min();
    }

    /// Takes the GPU's name from `nvidia-smi`, or from the name of a kernel's tuning file.
    pub(super) fn add_name(&mut self, line: &Line<'_>) {
        let body = line.body();
        // A model's own output may name a GPU too.
        let is_listing = body.starts_with(['|']) || body.starts_with("GPU ");
        let is_listing = is_listing || body.starts_with("NVIDIA") || body.contains("device_name=");
        let Some(rest) = line.after("NVIDIA").filter(|_| is_listing) else { return };
        let name = rest.split([',', '|', '(']).next().unwrap_or(rest);
        // `nvidia-smi` shortens a long name, and the part that it drops may be the size.
        if name.contains("...") {
            return;
        }
        let name = name.split(".json").next().unwrap_or(name);
        let words: Vec<&str> = name.split([' ', '_']).filter(|it| !it.is_empty()).take(4).collect();
        let longest_first = (1..=words.len()).rev().map(|count| words[..count].join(" "));
        let found = longest_first.into_iter().find_map(|name| gpu_memory(&name).ok());
        let found = found.map(|size| (size, line.number));
        self.named_capacity = self.named_capacity.into_iter().chain(found).min();
    }
}

/// Reads vLLM's `Free memory on device cuda:0 (43.9/44.39 GiB)`.
pub(super) fn free_and_total(line: &Line<'_>) -> Option<(Bytes, Bytes)> {
    gib_pair(line.after("Free memory on device")?.split_once('(')?.1)
}
