"""The models that the benchmarks train."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Shape:
    """A model and its batch.

    "gpt": learned positions, LayerNorm, biases, GELU, tied output weights.
    "llama": RoPE, RMSNorm, no biases, SwiGLU, untied output weights.
    """

    family: Literal["gpt", "llama"]
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    seq: int
    batch: int
    vocab: int
    dropout: float = 0.0

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def up_width(self) -> int:
        return 2 * self.ffn if self.family == "llama" else self.ffn

    @property
    def tokens(self) -> int:
        return self.batch * self.seq

    @property
    def flops_per_step(self) -> int:
        """Matrix products only, with causal attention at half and no recomputation."""
        layer = self.hidden * (self.qkv_width + self.hidden + self.up_width + self.ffn)
        weights = self.layers * layer + self.hidden * self.vocab
        return 6 * (weights + self.layers * self.seq * self.hidden) * self.tokens

    @property
    def flags(self) -> str:
        """bevatron's flags for the same model, optimizer and batch."""
        family = {
            "gpt": "--no-bias-gelu-fusion",
            "llama": "--swiglu --normalization RMSNorm --position-embedding-type rope "
            "--disable-bias-linear --untie-embeddings-and-output-weights",
        }
        return (
            f"{family[self.family]} --num-layers {self.layers} --hidden-size {self.hidden} "
            f"--ffn-hidden-size {self.ffn} --num-attention-heads {self.heads} "
            f"--group-query-attention --num-query-groups {self.kv_heads} "
            f"--seq-length {self.seq} --max-position-embeddings {self.seq} "
            f"--micro-batch-size {self.batch} --mock-data --vocab-size {self.vocab} "
            f"--hidden-dropout {self.dropout} --attention-dropout {self.dropout} "
            "--lr 3e-4 --lr-decay-style constant --adam-beta2 0.95 --weight-decay 0.1"
        )


SHAPES = {
    #                     family layers hidden  ffn heads kv   seq batch  vocab
    "S":           Shape("gpt",      4,   128,  512,   4,  4,   64,  12,   384),
    "G":           Shape("gpt",     12,   768, 3072,  12, 12, 1024,   1, 50304),
    "L":           Shape("llama",    8,   512, 1408,   8,  2, 1024,   2, 32000),
    "head48":      Shape("gpt",      4,   336, 1344,   7,  7,  333,   3,  5003),
    "head80":      Shape("llama",    4,   480, 1300,   6,  2,  777,   1, 12345),
    "short":       Shape("llama",    3,   240,  650,   5,  5,  100,   7,  1001),
    "long":        Shape("llama",    4,   256,  704,   4,  2, 4096,   1,  8000),
    "dropout":     Shape("gpt",      4,   384, 1536,   6,  6,  512,   2,  8192, dropout=0.1),
    # For a GPU.
    "gpt2-124m":   Shape("gpt",     12,   768, 3072,  12, 12, 1024,  16, 50304),
    "llama-1b":    Shape("llama",   22,  2048, 5632,  32,  4, 2048,   4, 32000),
}  # fmt: skip
