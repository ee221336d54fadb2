"""The flags of Megatron-LM's own functional tests; bench/upstream_cases.py checks all of them."""

import importlib
import os
import random
from pathlib import Path

import pytest

BENCH = Path(__file__).resolve().parents[2] / "bench"
JOBS = 2


@pytest.fixture
def upstream(monkeypatch, executable):
    monkeypatch.syspath_prepend(BENCH)
    module = importlib.import_module("upstream_cases")
    monkeypatch.setattr(module, "BEVATRON", executable)
    if not module.CASES.exists() and "CI" not in os.environ:
        pytest.skip("needs the reference values in ../shared")
    return module


@pytest.fixture
def accepted(upstream):
    return [case for case in upstream.read_cases() if not upstream.refusals(case.flags)]


def test_few_are_refused_and_a_sample_of_the_others_plans_and_trains(upstream, accepted):
    assert len(accepted) >= 205
    draw = random.Random(0)
    assert upstream.stopped(draw.sample(accepted, 8), JOBS) == {}
    assert upstream.compare(draw.sample(upstream.distinct(accepted), 5), JOBS) == []


def test_the_comparison_notices_another_update(upstream):
    flags = upstream.on_one_rank(upstream.shrunk(upstream.read_cases()[10]))
    flags = upstream.in_fp32(flags)
    other = upstream.train(flags | {"--adam-beta1": ("0.8",)})
    assert upstream.largest_difference(other, upstream.train(flags)) > upstream.TOLERANCES["fp32"]
