"""The lengths and the floor that a guarded run leaves for `check --journals`."""

import json

import pytest
import torch
from toys import llama

import shardlock
from shardlock._guard.measurements import Measurements

IDS = torch.ones(1, 8, dtype=torch.long)


def left_in(folder):
    return json.loads((folder / "job.measured.json").read_text())


def test_a_guard_leaves_the_lengths_that_were_trained_on(tmp_path):
    actor = llama()
    steps = [[[1, 1, 0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1, 1]], [[1, 1, 1, 1, 1, 0, 0, 0]]]
    with shardlock.Guard(device="cpu", journal=tmp_path / "job.journal") as guard:
        guard.watch("actor", actor)
        optimizer = torch.optim.SGD(actor.parameters())
        with torch.no_grad():
            actor(input_ids=IDS, attention_mask=IDS)
        for masks in steps:
            for mask in masks:
                actor(input_ids=IDS, attention_mask=torch.tensor([mask])).logits.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert left_in(tmp_path) == {"format": 1, "mean_tokens": 5, "max_tokens": 6}


@pytest.mark.parametrize("rows", [(1,), (4, 1)])
def test_packed_sequences_are_told_apart_by_their_positions(tmp_path, rows):
    positions = torch.tensor([0, 1, 2, 3, 4, 0, 1, 2, 0, 0]).expand(*rows, -1)
    measurements = Measurements(tmp_path / "job.journal")
    measurements.note_pass({"attention_mask": None, "position_ids": positions})
    measurements.end_step()
    assert left_in(tmp_path) == {"format": 1, "mean_tokens": 4, "max_tokens": 5}


@pytest.mark.parametrize("readings", [[50_000, 900], [900, -49_100]], ids=["apart", "in-process"])
def test_the_floor_leaves_out_an_engines_pools(tmp_path, readings):
    measurements = Measurements(tmp_path / "job.journal")
    for outside in readings:  # While the engine is awake, and then while it sleeps.
        measurements.note_outside(outside)
    measurements.end_step()
    assert left_in(tmp_path) == {"format": 1, "floor_bytes": 900}


def test_a_new_journal_has_none_of_an_earlier_runs_figures(tmp_path):
    (tmp_path / "job.measured.json").write_text('{"format": 1, "mean_tokens": 9}')
    Measurements(tmp_path / "job.journal").end_step()
    assert not list(tmp_path.iterdir())
