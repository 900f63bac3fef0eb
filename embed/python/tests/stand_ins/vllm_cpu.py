"""Makes the published vLLM 0.35 wheel run on a CPU. Import this before anything imports vLLM.

The scheduler, the prefix cache, the models and their loaders are vLLM's own. The wheel is built for
CUDA and lacks the CPU's C++ kernels, so the nine that a dense model needs are written here in
PyTorch. A mixture of experts loads but does not run. A sleep frees nothing, but at level 2 it
fills the weights with NaN, since on a GPU they would be lost.

The first engine of a process must be a mixture of experts if any is, because it makes the process
groups for all. Keep every engine alive, since one that is collected destroys those groups.
"""

import os
import tempfile

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    TORCHDYNAMO_DISABLE="1",
    # Nothing reports home, and vLLM does not look for its address by way of a public one.
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

import torch
from torch.nn import functional
from vllm import _cpu_ops

KV_POOL_BYTES = 4 * 2**20


def join():
    """Makes a process group of one through a file, so that no store listens on a port."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29871")  # Read, and never opened.
    if not torch.distributed.is_initialized():
        store = f"file://{tempfile.mkdtemp()}/store"
        torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)


def kernel(function):
    """Gives vLLM the function as the kernel of the same name."""
    setattr(_cpu_ops, function.__name__, function)
    return function


def requests(rows, starts):
    """For each request of a batch: its place, its row in vLLM's tables, and its tokens' span."""
    starts = starts.tolist()
    for place, row in enumerate(rows.tolist()):
        yield place, row, starts[place], starts[place + 1]


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is laid out as block, head, token, width. A slot below zero is padding."""
    block_size = key_cache.shape[2]
    tokens = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[tokens] // block_size, slots[tokens] % block_size
    key_cache[blocks, :, offsets] = key[tokens]
    value_cache[blocks, :, offsets] = value[tokens]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    block_size = key_cache.shape[2]
    for place, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[place : place + 2].tolist()
        blocks = block_table[place, : -(-length // block_size)].long()
        keys = key_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
        values = value_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
        cached = length - (end - start)
        causal = torch.ones(end - start, length, dtype=torch.bool).tril(cached)
        attended = functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, causal, scale=scale, enable_gqa=True
        )
        output[start:end] = attended.transpose(0, 1)


@kernel
def gather_block_table_cpu(table, gathered, rows, block_counts, _):
    for place, row in enumerate(rows.tolist()):
        gathered[place, : block_counts[row]] = table[row, : block_counts[row]]


@kernel
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, _, padding):
    slots.fill_(padding)
    for _, row, start, end in requests(rows, starts):
        own = positions[start:end]
        slots[start:end] = table[row, own // block_size] * block_size + own % block_size


@kernel
def prepare_prefill_inputs_cpu(ids, _, rows, starts, tokens, prompt_lengths, computed):
    for _, row, start, end in requests(rows, starts):
        if computed[row] < prompt_lengths[row]:
            ids[start:end] = tokens[row, computed[row] : computed[row] + end - start]


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for place, row, start, end in requests(rows, starts):
        lengths[place] = computed[row] + end - start
        positions[start:end] = torch.arange(end - start) + computed[row]


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, rows, last, starts, lengths, prompt_lengths, *_):
    """Returns where each request's logits are. There are no draft tokens."""
    for place, row, _, end in requests(rows, starts):
        if lengths[place] > prompt_lengths[row]:
            ids[end - 1] = last[row].item()
    return starts[1 : len(rows) + 1].long() - 1


@kernel
def post_update_cpu(rows, computed, last, _, sampled, counts, rejected, starts, tokens, totals):
    for place, row, start, end in requests(rows, starts):
        if counts[place]:
            last[row] = tokens[row, totals[row]] = sampled[place, 0].item()
            totals[row] += 1
        computed[row] += end - start - rejected[place]


@kernel
def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, applies_temperature, *_):
    sampled = []
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=False):
        if temperatures[row]:
            random = torch.Generator().manual_seed((int(seeds[row]) + position) % 2**63)
            noise = -(-torch.rand(len(scores), generator=random).log()).log()
            scores = (scores / temperatures[row] if applies_temperature else scores) + noise
        sampled.append(scores.argmax())
    return torch.stack(sampled)


def _use_plain_pytorch():
    from vllm.model_executor.layers import utils
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    def plain_linear(layer, remove_weight):
        layer.cpu_linear = functional.linear  # Not repacked, as on CUDA.

    torch.ops._C.init_cpu_memory_env = lambda *_: None
    utils.dispatch_cpu_unquantized_gemm = plain_linear
    # The other runner needs Triton, and so does x86.
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _: True)

    from vllm.model_executor.custom_op import CustomOp

    CustomOp.dispatch_forward = lambda self, *_, **__: self.forward_native
    _let_it_sleep(CpuPlatform)
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)


def _let_it_sleep(platform):
    from vllm.v1.worker.cpu_worker import CPUWorker

    def sleep(worker, level=1):
        if level == 2:
            for parameter in worker.model_runner.model.parameters():
                parameter.data.fill_(torch.nan)

    platform.is_sleep_mode_available = lambda _: True
    CPUWorker.sleep = sleep
    CPUWorker.wake_up = lambda worker, tags=None: None


def _start_quickly():
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import registry

    create = EngineArgs.create_engine_config

    def create_small(arguments, *args, **kwargs):
        arguments.enforce_eager = True
        arguments.kv_cache_memory_bytes = KV_POOL_BYTES
        return create(arguments, *args, **kwargs)

    EngineArgs.create_engine_config = create_small
    # It would import all of vLLM again to inspect each architecture.
    registry._run_in_subprocess = lambda function: function()


_use_plain_pytorch()
_start_quickly()
