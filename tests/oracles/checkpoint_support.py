"""What the checkpoint tests share: running `convert`, and reading its native output."""

import json

import torch
from safetensors.torch import load_file


def convert(bevatron, source, target, to, *flags):
    bevatron("convert --load", source, "--save", target, "--to", to, *flags)
    return target


def refusal(bevatron, source, target, to="native", *flags, status=1):
    """The message of a conversion that fails, which must leave nothing behind."""
    before = set(target.parent.iterdir())
    result = bevatron("convert --load", source, "--save", target, "--to", to, *flags, status=status)
    assert set(target.parent.iterdir()) == before
    return result.stderr


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def read_native(folder):
    """The index and the tensors of a native checkpoint that one rank wrote."""
    (index,) = folder.glob("*/checkpoint.json")
    return json.loads(index.read_text()), load_file(index.with_name("rank_00000.safetensors"))


def assert_same_tensors(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name], tensor), name


def widened(tensors):
    return {name: tensor.float() for name, tensor in tensors.items()}
