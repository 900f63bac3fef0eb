"""FSDP2 across real moves between devices, as the first of two ranks."""

import contextlib
import io

import pytest
import torch
from cuda_tools import MILLISECOND
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from toys import Toy, shard, train

import shardlock
from shardlock import errors
from shardlock._torch.module_parts import ModuleParts

pytestmark = pytest.mark.gpu


def ids():
    return torch.tensor([[1, 2, 3]]).cuda()


def shards(model):
    return [parameter._local_tensor for parameter in model.parameters()]


def gathered_from(model):
    """The addresses that FSDP reads at its next gather."""
    slots = ModuleParts("actor", model, "actor", {}).slots
    return {slot.fsdp._sharded_param_data.data_ptr() for slot in slots}


def trainee(mesh, **options):
    lock, model = shardlock.Placement(), shard(Toy(), mesh=mesh, **options)
    lock.add("actor", model, optimizer := torch.optim.AdamW(model.parameters()))
    return lock, model, optimizer


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_shards_and_their_state_leave_the_gpu_and_come_back(cuda_mesh, dtype):
    lock, model, optimizer = trainee(cuda_mesh, mp_policy=MixedPrecisionPolicy(dtype))
    for step in range(3):
        with lock.update("actor"):
            model(ids()).sum().backward()
            if step:
                optimizer.step()
        grads = [p.grad._local_tensor for p in model.parameters() if p.grad is not None]
        moments = [entry["exp_avg"]._local_tensor for entry in optimizer.state.values()]
        assert bool(moments) == (step > 0) and bool(grads) == (step == 0)
        tensors = [*shards(model), *grads, *moments]
        bits = [tensor.cpu().view(torch.int32) for tensor in tensors]
        storages = [tensor.untyped_storage() for tensor in tensors]

        lock.vacate()
        assert not any(storage.nbytes() for storage in storages)
        for device, block in [("cpu", contextlib.nullcontext()), ("cuda", lock.save("actor"))]:
            with block:
                assert {tensor.device.type for tensor in tensors} == {device}
                now = [tensor.cpu().view(torch.int32) for tensor in tensors]
                assert all(map(torch.equal, now, bits))


def test_a_state_dict_that_is_loaded_on_the_host_is_what_fsdp_gathers(cuda_mesh):
    lock, model, optimizer = trainee(cuda_mesh)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    lock.vacate()
    model.load_state_dict(state)
    with lock.update("actor"):
        assert gathered_from(model) == {tensor.data_ptr() for tensor in shards(model)}
        train(model, optimizer, ids())


@pytest.mark.parametrize(
    "read",
    [
        lambda model: model.embed.weight.to_local().clone(),
        lambda model: model.embed.weight.cpu(),
        lambda model: model.embed.weight.full_tensor().cpu(),
        lambda model: repr(model.embed.weight),
        lambda model: torch.save(model.state_dict(), io.BytesIO()),
        lambda model: model.layers[0].unshard(),
    ],
    ids=["local", "cpu", "whole", "repr", "save", "unshard"],
)
def test_an_offloaded_shard_is_read_or_refused_and_stays_intact(cuda_mesh, read):
    lock, model, optimizer = trainee(cuda_mesh)
    with lock.forward("actor"), torch.no_grad():
        model(ids())
    before = [tensor.cpu() for tensor in shards(model)]
    lock.vacate()
    assert gathered_from(model) == {tensor.data_ptr() for tensor in shards(model)}
    with contextlib.suppress(RuntimeError):
        read(model)
    with lock.update("actor"):
        assert all(map(torch.equal, (tensor.cpu() for tensor in shards(model)), before))
        train(model, optimizer, ids())


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_hook"])
def test_fsdp_recovers_from_an_exception(cuda_mesh, hook):
    lock, model, optimizer = trainee(cuda_mesh)
    failure = getattr(model.layers[1], hook)(lambda *_: 1 / 0)
    with failure, pytest.raises(ZeroDivisionError), lock.update("actor"):
        model(ids()).sum().backward()
    lock.vacate()
    with lock.update("actor"):
        model(ids()).sum().backward()
        grads = [parameter.grad for parameter in model.parameters()]
        assert all(isinstance(grad, torch.distributed.tensor.DTensor) for grad in grads)
        optimizer.step()


@pytest.mark.skipif(hasattr(FSDPModule, "reset_iter_state"), reason="PyTorch does this itself")
@pytest.mark.parametrize(
    "name", ["all_gather_copy_in", "all_gather", "reduce_scatter", "all_reduce"]
)
def test_work_after_an_exception_waits_for_fsdps_streams(cuda_mesh, double, name):
    lock, model, _ = trainee(cuda_mesh)
    start = double.now()
    with pytest.raises(KeyError), lock.forward("actor"):
        model(ids())
        stream = getattr(model._get_fsdp_state()._comm_ctx, f"{name}_stream")
        double.compute(stream, 100 * MILLISECOND)
        raise KeyError
    assert double.now() - start < 100 * MILLISECOND, "a collective may never end"
    torch.cuda.current_stream().synchronize()
    assert double.now() - start > 100 * MILLISECOND


def test_a_streamed_model_trains_from_the_host(cuda_mesh):
    lock, model, optimizer = trainee(cuda_mesh, offload_policy=CPUOffloadPolicy())
    for _ in range(2):
        with lock.update("actor"):
            train(model, optimizer, ids())
        assert {tensor.device.type for tensor in shards(model)} == {"cpu"}
    assert lock.transitions.count("step actor") == 2


def test_a_guard_follows_a_sharded_model(cuda_mesh):
    with shardlock.Guard() as guard:
        guard.watch("actor", model := Toy(), shards=2)
        shard(model, mesh=cuda_mesh)
        train(model, optimizer := torch.optim.AdamW(model.parameters()), ids())
        model.cpu()
        with pytest.raises(errors.NotResident):
            model(ids())
        model.cuda()
        train(model, optimizer, ids())
    assert guard.transitions.count("step actor") == 2
