#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

constexpr RefusedFlags kRefused[] = {
    {"--encoder-pipeline-model-parallel-size=0 --encoder-tensor-model-parallel-size=0",
     "a vision tower shares the ranks of the first stage; give that stage fewer layers with "
     "--decoder-first-pipeline-num-layers",
     "the tower runs on the first stage, and the maths stays the same"},
    {"--special-tokens=<image>", "the one token that is added to the tokenizer is <image>",
     "no other token is added"},
    {"--packing-buffer-size=0 --packing-seq-length=0",
     "a microbatch holds its samples without padding, so raise --micro-batch-size instead",
     "each sample is one conversation, so a step holds fewer tokens"},
    {"--use-loss-scaling", "every trained token has the same weight",
     "long answers weigh more than they did"},
    {"--num-frames=1", "videos are not supported", "samples can hold only images"},
    {"--moe-expert-parallel-size=1 --enable-expert-tensor-parallelism --create-moe-param-group "
     "--expert-parallel --moe-extended-tp",
     "experts take Megatron-LM's current flags, such as --expert-model-parallel-size",
     "every replica holds all experts"},
    {"--moe-router-topk-limited-devices",
     "it would make the model depend on the layout; give --moe-router-num-groups and "
     "--moe-router-group-topk",
     "a token chooses among all experts"},
    {"--moe-router-force-load-balancing --moe-router-force-biased --moe-enable-routing-replay",
     "a router always follows its own scores", "the experts' loads are the model's own"},
    {"--moe-latent-size", "the mixture of experts has no such variant",
     "experts work at the full hidden size, which is another and larger model"},
    {"--moe-expert-rank-capacity-factor --moe-token-dropping",
     "a limit on a rank's tokens would depend on the layout; --moe-expert-capacity-factor limits "
     "each expert's",
     "no token is dropped"},
    {"--moe-mlp-glu-interleave-size --moe-shared-expert-glu-interleave-size",
     "an expert's gates and values are never interleaved",
     "a new model trains alike, but a checkpoint that was made with it cannot be loaded"},
    {"--moe-dispatch-fwd-dtype=bf16 --moe-combine-bwd-dtype=bf16",
     "tokens travel to their experts in the model's precision", "they are not rounded on the way"},
    {"--use-bnb-optimizer", "--exp-avg-dtype and --exp-avg-sq-dtype narrow the optimizer's state",
     "Adam's state is in fp32"},
    {"--qk-clip",
     "no step rescales the weights of queries and keys; --qk-layernorm also bounds the scores",
     "attention's scores are not clipped"},
    {"--use-mup", "initial weights and learning rates do not scale with the width",
     "the model has the standard parametrization, and needs its own --lr"},
    {"--freeze-all-layers --freeze-base-for-mtp --qad-train-target=both",
     "the decoder is trained as a whole, or through an adapter of --lora-rank",
     "all weights are trained"},
    {"--checkpoint-in-cpu --cpu-offloading-num-layers=0 --remote-device=none",
     "only the optimizer's state can be offloaded, with --optimizer-cpu-offload; "
     "--use-megatron-fsdp and recomputation also save memory",
     "the run needs more of the device's memory, and the maths stays the same"},
    {"--tensor-parallel-num-weight-shards --expert-tensor-parallel-num-weight-shards",
     "weights are sharded beyond the tensor-parallel ranks by --use-megatron-fsdp",
     "those ranks become replicas that hold whole weights"},
    {"--pp-partition-method", "lay out the pipeline with --pipeline-model-parallel-layout",
     "the stages share the layers equally, and the maths stays the same"},
    {"--use-alibi --use-alibi-mask --alibi",
     "positions are learned, rotary or absent; see --position-embedding-type",
     "attention has no bias by distance, which is another model"},
    {"--apply-residual-connection-post-layernorm --embed-layernorm --glu-activation --onnx-safe "
     "--enable-mhc-connections --mtp-hsm --spec=local --heterogeneous-layers-config-path "
     "--heterogeneous-layers-config-encoded-json",
     "the decoder has no such variant", "the layers are the plain ones, which is another model"},
    {"--hybrid-layer-pattern --hybrid-override-pattern --mtp-hybrid-override-pattern "
     "--is-hybrid-model --hybrid-attention-ratio=0 --hybrid-mlp-ratio=0",
     "Mamba's layers are not supported; --linear-attention-freq mixes gated DeltaNet with "
     "attention",
     "every layer has attention and an MLP, which is another model"},
    {"--fp32-residual-connection --embedding-weights-in-fp32 --output-logit-dtype",
     "activations have the model's precision; only softmax, the loss and sums are wider",
     "those values are rounded to the model's precision"},
    {"--init-method-xavier-uniform", "initial weights are normal, with --init-method-std",
     "a new model starts from other weights"},
    {"--pipeline-model-parallel-split-rank --vocab-extra-ids=0 --vision-pretraining",
     "only decoders are supported, not BERT, T5 or models of images alone",
     "a decoder is trained, with the tokenizer's own ids"},
    {"--fp8-format --fp8-hybrid --fp8-e4m3",
     "generation runs in fp32, bf16 or fp16",
     "products are not rounded to 8 bits",
     {Command::generate, Command::chat, Command::serve}},
    {"--fp8-output-proj", "the output layer always has the model's precision",
     "the logits' product is not rounded to 8 bits"},
    {"--fp4-format --te-precision-config-file --kitchen-config-file --kitchen-recipe-number",
     "products are narrowed only by --fp8-format",
     "they have the precision that the other flags give"},
    {"--data-parallel-random-init", "all replicas start from the same weights",
     "the initial weights and dropout follow --seed alone"},
    {"--skip-train-iteration-range --iterations-to-skip --result-rejected-tracker-filename",
     "no step can be left out", "the run also trains on those steps' samples"},
    {"--train-data-exact-num-epochs --data-efficiency-curriculum-learning --random-ltd "
     "--no-shuffle --repeated-dataloader --phase-transition-iterations "
     "--mid-level-dataset-surplus=0.005 --renormalize-blend-weights",
     "this way of choosing samples is not supported",
     "samples come in Megatron's usual shuffled order"},
    {"--per-split-data-args-path --train-weighted-split-paths --valid-weighted-split-paths "
     "--test-weighted-split-paths",
     "name the sets with --train-data-path, --valid-data-path and --test-data-path",
     "the run has no data until other flags name it"},
    {"--dataloader-inter-document-masking",
     "documents are told apart by their end tokens; give --reset-attention-mask and "
     "--reset-position-ids",
     "attention crosses from one document into the next"},
    {"--allow-ambiguous-pad-tokens --null-tokenizer-pad-id=-1",
     "no id of preprocessed text is taken for padding", "such tokens are trained like any other"},
    {"--null-tokenizer-eod-id", "NullTokenizer's end token is its last id",
     "that id ends a document"},
    {"--tokenizer-metadata --tokenizer-special-tokens --tokenizer-sentencepiece-legacy "
     "--no-tokenizer-sentencepiece-ignore-extra-whitespaces "
     "--disable-tokenizer-sentencepiece-ignore-extra-whitespaces --tokenizer-hf-no-use-fast",
     "a tokenizer runs as its own files say",
     "special tokens and spaces follow those files, so a text may get other ids"},
    {"--chat-template", "give the template's file to --sft-template",
     "conversations are written with the model's own template"},
    {"--ckpt-step", "give --load that step's own folder, such as DIR/iter_0001000",
     "the newest checkpoint is loaded"},
    {"--override-ckpt-iteration", "a run resumes at its checkpoint's step, or with --finetune at 0",
     "the run goes on from the checkpoint's step"},
    {"--load-main-params-from-ckpt",
     "master weights are read only with the rest of the optimizer's state; a native checkpoint's "
     "weights are its master weights",
     "a Megatron checkpoint gives the weights in the model's precision"},
    {"--non-persistent-save-interval --non-persistent-ckpt-type",
     "use --save-interval and --keep-last-checkpoints", "checkpoints come only at --save-interval"},
    {"--ckpt-convert-format --ckpt-convert-save", "use `bevatron convert`",
     "the command trains, and converts nothing"},
    {"--exit-signal=SIGTERM|SIGINT|SIGUSR1|SIGUSR2|SIGXCPU",
     "the signals that save and stop a run are fixed", "that signal ends the run without saving"},
    {"--inprocess-active-world-size", "no ranks are kept in reserve",
     "all ranks train, so there may be more replicas"},
    {"--fake-process-group", "`bevatron plan` forecasts a job's memory on one machine",
     "the job needs all its ranks"},
    {"--perform-rl-step --rl-use-sequence-packing",
     "reinforcement learning is not supported; see --objective",
     "the run learns the next token of its data"},
    {"--export-kd-teacher-load --logits-save-dir --logits-load-dir",
     "distillation runs its teacher beside the student; give --teacher",
     "the run learns the next token, with no teacher"},
    {"--modelopt-enabled --load-model-opt-format --export-model-type=GPTModel "
     "--export-kv-cache-quant=none --export-real-quant-cfg=None --export-quant-cfg "
     "--export-offline-model --export-qk-l2-norm --export-moe-apply-probs-on-input "
     "--enable-gpt-oss",
     "ModelOpt's models are not supported",
     "the model is the one that the other flags describe, without quantization"},
    {"--split-sentences", "documents are stored whole, as decoders read them",
     "documents are not cut into sentences"},
    {"--yaml-cfg", "settings are given as flags", "nothing in that file counts"},
    {"--batch-size", "say --micro-batch-size or --global-batch-size", "those flags set the batch"},
    {"--warmup", "say --lr-warmup-fraction", "there is no warm-up, unless another flag gives one"},
    {"--model-parallel-size", "say --tensor-model-parallel-size", "each rank holds whole layers"},
    {"--eval-only", "use --skip-train, or `bevatron eval`", "the command trains"},
};

constexpr RefusedChoices kRefusedChoices[] = {
    {"--optimizer", "soap|adaptive_muon", "bevatron has no such optimizer",
     "Adam updates the weights, and needs its own --lr"},
    {"--fp8-recipe", "custom", "it names Python code, and only the built-in recipes run here",
     "the scales are delayed, so the products round differently"},
    {"--experimental-attention-variant", "dsa|gdn2", "the decoder has no such attention",
     "every layer has full attention, which is another model"},
    {"--position-embedding-type", "mrope|relative", "positions are learned, rotary or absent",
     "positions are learned, which is another model"},
    {"--moe-router-load-balancing-type", "quantile_balancing",
     "a router has no such balancing; --moe-router-enable-expert-bias also needs no loss",
     "only --moe-aux-loss-coeff evens out the loads"},
    {"--megatron-fsdp-main-grads-dtype --megatron-fsdp-grad-comm-dtype", "fp16",
     "gradients travel in fp32 or bf16", "they travel in fp32"},
    {"--tokenizer-type", "TikTokenizer",
     "give a tokenizer.json with --tokenizer-type HuggingFaceTokenizer",
     "the tokenizer follows from the files that are given"},
    {"--tokenizer-type", "BertWordPieceLowerCase|BertWordPieceCase|NullMultimodalTokenizer",
     "bevatron has no such tokenizer", "the tokenizer follows from the files that are given"},
};

}  // namespace

std::span<const RefusedFlags> refused_flags() { return kRefused; }
std::span<const RefusedChoices> refused_choices() { return kRefusedChoices; }

}  // namespace bevatron
