//! Reads the server arguments that a launch passes through to SGLang.

use std::collections::BTreeMap;

use shardlock_core::Rule;
use shardlock_job::file::{QuantizationName, SglangTable};
use shardlock_job::spellings;

use super::DEEPEP_TOKENS;
use super::keys::{ALIASES, TABLE};
use crate::backends::engines::EngineArguments;
use crate::recipe::builder::JobBuilder;
use crate::recipe::keys::Keys;
use crate::recipe::table::{Treatment, matches};
use crate::recipe::tunables::Override;
use crate::{Refusal, Version};

/// The tokens that it verifies at once when it is told nothing, for a model with an MTP layer.
const DRAFT_TOKENS: u32 = 4;
/// From here on one group of attention ranks turns data-parallel attention off, and is no error.
const IGNORES_ONE_GROUP: Version = Version([0, 5, 2]);

/// The arguments that a launch sets, by the names of SGLang's fields.
struct Given<'a> {
    keys: &'a Keys<'a>,
    prefix: &'a str,
    /// The launch's key for each.
    spelled: BTreeMap<&'a str, &'a str>,
}

/// Puts every setting whose key begins with `prefix` over `arguments`, as SGLang would read it.
/// What bears on memory and is not modelled is refused, and what is not known is named in a warning.
pub(crate) fn read_arguments(
    job: &mut JobBuilder<'_>,
    prefix: &str,
    arguments: &mut EngineArguments,
) -> Result<(), Refusal> {
    let given = Given::new(job.keys, prefix);
    for warning in given.audit()? {
        job.warn(warning);
    }
    let mut table = SglangTable::default();
    given.read_pool(arguments, &mut table)?;
    given.read_graphs(arguments, &mut table)?;
    given.read_experts(job, arguments, &mut table)?;
    given.read_attention(job, arguments, &mut table)?;
    arguments.sglang.table = Some(table);
    Ok(())
}

impl<'a> Given<'a> {
    fn new(keys: &'a Keys<'a>, prefix: &'a str) -> Self {
        let mut spelled = BTreeMap::new();
        for (key, _) in keys.settings.iter().filter(|(key, _)| keys.is_set(key)) {
            let Some(rest) = key.strip_prefix(prefix) else { continue };
            // The items of a list or table count as one argument.
            let name = rest.split('.').next().unwrap_or(rest);
            let field = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |it| it.1);
            spelled.insert(field, &key[..prefix.len() + name.len()]);
        }
        Self { keys, prefix, spelled }
    }

    /// The key of `field`, whether or not it is set.
    fn key(&self, field: &str) -> String {
        self.spelled.get(field).map_or_else(|| format!("{}{field}", self.prefix), |&key| key.into())
    }

    /// Refuses what is not modelled, and returns the warnings.
    fn audit(&self) -> Result<Vec<String>, Refusal> {
        let mut warnings = Vec::new();
        for (field, &key) in &self.spelled {
            let first_item = self.keys.settings.under(key).next().map(|(item, _)| item);
            let shown = first_item.unwrap_or(key);
            let is_off = || {
                let word = self.keys.word(shown);
                first_item.is_none() && word.is_ok_and(|it| matches!(&*it, "" | "false" | "none"))
            };
            match TABLE.rows(field).next().map(|row| row.treatment) {
                Some(Treatment::Read { .. } | Treatment::Harmless) => {}
                Some(Treatment::Only { usual, what }) => {
                    let word =
                        if usual == "false" { String::new() } else { self.keys.word(shown)? };
                    if !is_off() && !spellings(usual).iter().any(|it| matches(it, &word)) {
                        return Err(self.keys.unmodelled(shown, what));
                    }
                }
                Some(_) if is_off() => {}
                Some(_) => {
                    let setting = self.keys.setting(shown);
                    warnings.push(format!("not modelled: {setting}; it is taken to use no memory"));
                }
                None => {
                    if let Some(meant) = TABLE.meant(field) {
                        let reason = format!("no such key; did you mean `{}{meant}`?", self.prefix);
                        return Err(self.keys.bad(shown, reason));
                    }
                    let setting = self.keys.setting(shown);
                    warnings.push(format!("{setting} is not known, and is taken to use no memory"));
                }
            }
        }
        Ok(warnings)
    }

    /// What `read` makes of `field`, if that is set.
    fn get<T>(
        &self,
        field: &str,
        read: impl Fn(&Keys<'a>, &str) -> Result<T, Refusal>,
    ) -> Result<Option<T>, Refusal> {
        let Some(key) = self.spelled.get(field) else { return Ok(None) };
        self.keys.optional(key)?.map(|_| read(self.keys, key)).transpose()
    }

    fn is_on(&self, field: &str) -> Result<bool, Refusal> {
        Ok(self.get(field, Keys::flag)? == Some(true))
    }

    fn word(&self, field: &str) -> Result<String, Refusal> {
        Ok(self.get(field, Keys::word)?.unwrap_or_default())
    }

    fn count(&self, field: &str) -> Result<Option<u32>, Refusal> {
        self.get(field, Keys::count)
    }

    fn read_pool(
        &self,
        arguments: &mut EngineArguments,
        table: &mut SglangTable,
    ) -> Result<(), Refusal> {
        if self.count("tp_size")?.is_some_and(|size| size != arguments.tensor_parallel) {
            let what = "a `tp_size` other than the GPUs that the framework gives each engine";
            return Err(self.keys.unmodelled(&self.key("tp_size"), what));
        }
        if let Some(fraction) = self.get("mem_fraction_static", Keys::fraction)? {
            arguments.memory_fraction = fraction;
            arguments.sglang.own_fraction = false;
        }
        arguments.dtype = self.get("dtype", Keys::dtype)?.unwrap_or(arguments.dtype);
        if self.word("quantization")?.contains("fp8") {
            // It makes no blocks by itself, but keeps those of a checkpoint.
            arguments.quantization.get_or_insert(QuantizationName::Fp8Rows);
        }
        let kv_dtype = self.get("kv_cache_dtype", Keys::word)?;
        arguments.fp8_kv = kv_dtype.map_or(arguments.fp8_kv, |it| it.starts_with("fp8"));
        arguments.batched_sequences =
            self.count("max_running_requests")?.or(arguments.batched_sequences);
        table.pool_tokens = self.count("max_total_tokens")?.map(u64::from);
        match self.get("chunked_prefill_size", Keys::positive)? {
            Some(None) => {
                table.chunked_prefill = Some(false);
                arguments.batched_tokens = self.count("max_prefill_tokens")?;
            }
            Some(chunk) => arguments.batched_tokens = chunk,
            None => {}
        }
        if matches!(&*self.word("speculative_algorithm")?, "eagle" | "nextn") {
            let tokens = self.count("speculative_num_draft_tokens")?;
            // A draft without branches verifies one token more than it has steps.
            let is_chain = self.count("speculative_eagle_topk")?.is_none_or(|width| width == 1);
            let steps = self.count("speculative_num_steps")?.filter(|_| is_chain);
            arguments.draft_tokens =
                Some(steps.map(|it| it + 1).or(tokens).unwrap_or(DRAFT_TOKENS));
        }
        let options = &mut arguments.sglang;
        options.context_length =
            self.count("context_length")?.map(u64::from).or(options.context_length);
        options.is_deterministic = self.is_on("enable_deterministic_inference")?
            && !matches!(&*self.word("attention_backend")?, "fa3" | "triton");
        for (field, value) in [
            ("enable_weights_cpu_backup", &mut options.host_backup),
            ("enable_memory_saver", &mut options.memory_saver),
        ] {
            *value = self.get(field, Keys::flag)?.unwrap_or(*value);
        }
        Ok(())
    }

    fn read_graphs(
        &self,
        arguments: &mut EngineArguments,
        table: &mut SglangTable,
    ) -> Result<(), Refusal> {
        arguments.eager = self.get("disable_cuda_graph", Keys::flag)?.unwrap_or(arguments.eager)
            || self.word("attention_backend")? == "torch_native";
        table.graph_batch = self.count("cuda_graph_max_bs")?.map(u64::from);
        if self.is_on("disable_cuda_graph_padding")? {
            // Every size gets a graph, up to the largest that any GPU has by default.
            table.graph_count = table.graph_batch.or(Some(512));
        }
        if let Some(&key) = self.spelled.get("cuda_graph_bs") {
            let items = self.keys.settings.under(key).map(|(item, _)| item);
            let items = items.chain(self.keys.is_set(key).then_some(key));
            let sizes = items.map(|item| self.keys.count(item)).collect::<Result<Vec<_>, _>>()?;
            table.graph_batch = sizes.iter().max().copied().map(u64::from);
            table.graph_count = Some(sizes.len() as u64);
        }
        let turns_off = ["disable_piecewise_cuda_graph", "enable_deterministic_inference"];
        let turns_on = ["enable_piecewise_cuda_graph", "enforce_piecewise_cuda_graph"];
        for (fields, captures) in [(turns_off, false), (turns_on, true)] {
            for field in fields {
                if self.is_on(field)? {
                    table.prefill_graphs = Some(captures);
                }
            }
        }
        Ok(())
    }

    fn read_experts(
        &self,
        job: &mut JobBuilder<'_>,
        arguments: &mut EngineArguments,
        table: &mut SglangTable,
    ) -> Result<(), Refusal> {
        let ranks = arguments.tensor_parallel;
        arguments.sglang.expert_groups = self.count("ep_size")?.or(arguments.sglang.expert_groups);
        if self.is_on("enable_ep_moe")? {
            arguments.sglang.expert_groups = Some(ranks);
        }
        if self.word("moe_a2a_backend")? == "deepep" || self.is_on("enable_deepep_moe")? {
            let is_normal = self.word("deepep_mode")? == "normal";
            table.deepep_tokens = Some(if is_normal { 0 } else { DEEPEP_TOKENS });
            arguments.eager |= is_normal;
        }
        match self.count("moe_dense_tp_size")? {
            Some(1) => table.whole_dense_mlps = Some(true),
            Some(_) => {
                let message = "SGLang takes only 1 as its `moe_dense_tp_size`";
                job.add_conflict(message.into(), Override::new(&self.key("moe_dense_tp_size"), 1));
            }
            None => {}
        }
        Ok(())
    }

    fn read_attention(
        &self,
        job: &mut JobBuilder<'_>,
        arguments: &mut EngineArguments,
        table: &mut SglangTable,
    ) -> Result<(), Refusal> {
        let ranks = arguments.tensor_parallel;
        let given = self.count("dp_size")?;
        let groups = given.unwrap_or(arguments.sglang.data_parallel);
        let own_key = arguments.sglang.data_parallel_key.clone().filter(|_| given.is_none());
        arguments.sglang.data_parallel = groups;
        let divides_attention = self.is_on("enable_dp_attention")?
            || self.spelled.get("dp_size").is_some_and(|key| key.ends_with("attn_dp_size"));
        if groups <= 1 {
            if divides_attention && job.engine.version < IGNORES_ONE_GROUP {
                let message = "this SGLang needs a `dp_size` above 1 for data-parallel attention";
                let fix = Override::new(&self.key("enable_dp_attention"), false);
                job.add_conflict(message.into(), fix);
            }
            return Ok(());
        }
        if !divides_attention {
            let what =
                "data-parallel replicas inside one SGLang engine, without `enable_dp_attention`";
            return Err(self
                .keys
                .unmodelled(&own_key.unwrap_or_else(|| self.key("dp_size")), what));
        }
        if !ranks.is_multiple_of(groups) {
            let message =
                format!("SGLang cannot divide {ranks} ranks into {groups} groups for attention");
            job.add_fault(Rule::Indivisible, message, Override::new(&self.key("dp_size"), ranks));
            return Ok(());
        }
        table.attention_groups = Some(groups);
        table.head_in_each_group = self.is_on("enable_dp_lm_head")?.then_some(true);
        Ok(())
    }
}
