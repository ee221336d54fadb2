"""What the tests of `serve` and of tasks share: a tiny model, and a server on loopback."""

import os
import subprocess
from contextlib import contextmanager

import torch
from chat_support import published, save_tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import LlamaConfig, LlamaForCausalLM


def save_model(folder, context, adds_start=False):
    """Random weights, with Qwen3's template. Returns the model and its tokenizer."""
    markers = ["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"]
    tokenizer = save_tokenizer(folder, markers, 40, published("qwen3"))
    if adds_start:
        start = [(tokenizer.bos_token, tokenizer.bos_token_id)]
        tokenizer._tokenizer.post_processor = TemplateProcessing("<BOS> $A", special_tokens=start)
        tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=context,
        initializer_range=0.2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model, tokenizer


@contextmanager
def serving(executable, folder, flags="", key=""):
    """Gives the URL of a server on a free port, which must end well, and never show its key."""
    command = [executable, "serve", "--load", folder, "--port", "0", "--threads", "1"]
    with subprocess.Popen(
        command + flags.split(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "HF_HUB_OFFLINE": "1", "BEVATRON_API_KEY": key},
    ) as process:
        try:
            line = process.stdout.readline()
            assert " at http://127.0.0.1:" in line, line or process.stderr.read()
            yield line.split()[-1]
        finally:
            process.terminate()
        output = line + "".join(process.communicate(timeout=60))
    assert process.returncode == 0, output
    assert not key or key not in output
