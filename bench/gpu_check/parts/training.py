"""A few steps on the device against the same steps on the CPU."""

from dataclasses import dataclass

from gpu_check.comparison import Outcome, Reference
from gpu_check.models import (
    BF16,
    BOTH_DROPOUTS,
    DELTA_NET,
    EXPERTS,
    FP8,
    FP16,
    GPT,
    LATENT,
    LLAMA,
    RETRO,
    VISION,
    Model,
)
from gpu_check.trial import Check, Trial


@dataclass(frozen=True)
class Case:
    model: Model
    flags: str
    # Given in place of `flags`, they imitate the fault that the case is for. The CPU runs that too,
    # to show that the case would catch it.
    wrong: str
    needs_base: bool = False  # It starts from a checkpoint of the model, which the CPU makes.

    def __call__(self, trial: Trial) -> str:
        base = self.model.prepare(trial)
        if self.needs_base:
            trial.bevatron(f"train {base} --save base --save-interval 100", on_cpu=True)
            base += " --load base --finetune"
        reference = Reference.train(trial, f"{base} {self.flags}")
        verdict = reference.require_close(Outcome.train(trial, f"{base} {self.flags}"))
        control = Outcome.train(trial, f"{base} {self.wrong}", on_cpu=True)
        return f"{verdict}; {reference.require_far(control)}"


NO_UPDATE = "--lr 1e-12"
PACKED = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
UNMASKED = "--reset-position-ids --eod-mask-loss"
GEMMA_PARTS = (
    "--norm-placement both --apply-layernorm-1p --qk-layernorm --embedding-multiplier 11.3 "
    "--softmax-scale 0.3 --final-logit-softcapping 5 --window-rotary-base 100"
)
WINDOW = "--window-size 7,0 --window-attn-skip-freq 2"
OLMO_PARTS = (
    "--norm-placement after --qk-norm-across-heads --parallel-residual --attention-output-gate "
    "--softmax-type learnable --attn-logit-softcapping 3 --residual-multiplier 0.5 "
    "--original-max-position-embeddings 32"
)
NARROW_STATE = "--use-precision-aware-optimizer --exp-avg-sq-dtype fp16 --optimizer-cpu-offload"
STEERED = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
LORA = "--lora-rank 8 --lr 3e-3"
QLORA = f"{LORA} --lora-dropout 0.1 --lora-base-dtype"

CASES = {
    "precision/bf16": Case(LLAMA.plus(BF16), "", wrong=NO_UPDATE),
    "precision/fp32": Case(GPT, "", wrong=NO_UPDATE),
    "precision/fp16": Case(GPT.plus(FP16), "", wrong=NO_UPDATE),
    "precision/fp8": Case(LLAMA.plus(FP8), "", wrong=NO_UPDATE),
    "precision/fp8-tensorwise": Case(LLAMA.plus(f"{FP8} --fp8-recipe tensorwise"), "", NO_UPDATE),
    "precision/fp8-blockwise": Case(LLAMA.plus(f"{FP8} --fp8-recipe blockwise"), "", NO_UPDATE),
    "options/sgd": Case(GPT.plus("--optimizer sgd --lr 0.1"), "", wrong="--sgd-momentum 0"),
    "options/narrow-state": Case(LLAMA.plus(f"{BF16} {NARROW_STATE}"), "", wrong=NO_UPDATE),
    "options/qk-norm": Case(LLAMA.plus(f"{BF16} --qk-layernorm"), "", wrong=NO_UPDATE),
    "options/windows": Case(LLAMA.plus(f"{BF16} {GEMMA_PARTS}"), WINDOW, wrong=""),
    "options/sinks": Case(LLAMA.plus(OLMO_PARTS), "--dynamic-rope-factor 4", wrong=""),
    "packed/bf16": Case(LLAMA.plus(f"{BF16} --seq-length 200"), PACKED, wrong=UNMASKED),
    "packed/fp32": Case(GPT.plus("--seq-length 200"), PACKED, wrong=UNMASKED),
    "options/delta-net": Case(DELTA_NET.plus(BF16), "", wrong=NO_UPDATE),
    # Every layer is a DeltaNet, so only those can tell whether documents are kept apart.
    "packed/delta-net": Case(DELTA_NET.plus("--linear-attention-freq 3"), PACKED, wrong=UNMASKED),
    # Composed attention, which fp32 takes, draws the CPU's bits.
    "dropout/fp32": Case(GPT, BOTH_DROPOUTS, wrong="--hidden-dropout 0.1"),
    "dropout/hidden": Case(GPT.plus(BF16), "--hidden-dropout 0.1", wrong=""),
    "experts/bf16": Case(EXPERTS.plus(BF16), "", wrong=NO_UPDATE),
    "experts/fp8": Case(EXPERTS.plus(f"{FP8} --fp8-recipe tensorwise"), "", wrong=NO_UPDATE),
    "experts/fp32": Case(EXPERTS.plus(STEERED), "--moe-expert-capacity-factor 1", wrong=""),
    "options/latent": Case(LATENT.plus(BF16), "", wrong=NO_UPDATE),
    "options/lora": Case(LLAMA.plus(BF16), LORA, wrong=f"{LORA} --lora-alpha 4", needs_base=True),
    "options/lora-nf4": Case(GPT, f"{QLORA} nf4", wrong=f"{QLORA} model", needs_base=True),
    "experts/lora": Case(EXPERTS, LORA, wrong=f"{LORA} --lora-alpha 4", needs_base=True),
    "retro/bf16": Case(RETRO.plus(BF16), "", wrong="--retro-shuffle-neighbors"),
    "retro/fp32": Case(RETRO, "", wrong="--retro-shuffle-neighbors"),
    "images/bf16": Case(VISION.plus(BF16), "", wrong="--data-path other"),
    "images/fp32": Case(VISION, "", wrong="--data-path other"),
}
CHECKS = [Check(name, case) for name, case in CASES.items()]
