"""Parking, with real arithmetic. A change of dtype drops an accumulator as a change of device does."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from toys import Toy, same, train

from shardlock._drive.accumulators import Parking


def double_gradients(_, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer().mul_(2))
    return future


def run(makes_trips, parks, **options):
    model = DistributedDataParallel(Toy(), init_sync=False, **options)
    model.register_comm_hook(None, double_gradients)
    optimizer, parking = torch.optim.SGD(model.parameters(), lr=0.1), Parking()
    for _ in range(3):
        model(torch.tensor([[4, 5]])).mean().backward()  # Its gradients make the trip too.
        parking.park(list(model.parameters()) if parks else [])
        for dtype in (torch.float64, torch.float32) if makes_trips else ():
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
        parking.restore(torch.device("cpu"))
        train(model, optimizer)
    return model


@pytest.mark.parametrize("views", [False, True])
def test_ddp_learns_the_same_only_if_its_parameters_are_parked(two_ranks, views):
    expected = run(makes_trips=False, parks=False, gradient_as_bucket_view=views)
    assert same(run(makes_trips=True, parks=True, gradient_as_bucket_view=views), expected)
    assert not same(run(makes_trips=True, parks=False, gradient_as_bucket_view=views), expected)
