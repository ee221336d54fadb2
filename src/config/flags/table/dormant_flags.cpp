#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

// The settings of what is refused, or of what `pretrain_gpt.py` never runs. Without it they have no
// effect in Megatron either. Once a feature is built, its settings must leave this file.
constexpr ForeignFlags kDormant[] = {
    {"--qk-clip-alpha= --qk-clip-threshold=", "it applies only with --qk-clip"},
    {"--dsa-indexer-n-heads= --dsa-indexer-head-dim= --dsa-indexer-topk= --dsa-indexer-topk-freq= "
     "--dsa-indexer-skip-topk-offset= --dsa-indexer-loss-coeff= --dsa-indexer-use-sparse-loss "
     "--dsa-kernel-backend= --dsa-indexer-rope-interleaved --dsa-indexer-k-norm-epsilon= "
     "--dsa-indexer-k-norm-fp32 --no-dsa-indexer-rotate-activation --no-dsa-indexer-scoring-relu "
     "--disable-dsa-indexer-rotate-activation --disable-dsa-indexer-scoring-relu",
     "it applies only with --experimental-attention-variant dsa"},
    {"--mup-width-mult= --mup-base-hidden-size= --mup-embedding-mult= --mup-output-mult= "
     "--mup-base-head-dim= --mup-attn-scale-power=",
     "it applies only with --use-mup"},
    {"--mhc-num-residual-streams= --mhc-sinkhorn-iterations= --mhc-init-gating-factor= "
     "--mhc-recompute-layer-num=",
     "it applies only with --enable-mhc-connections"},
    {"--mamba-state-dim= --mamba-head-dim= --mamba-num-groups= --mamba-num-heads= "
     "--mamba-training-ssm-states-dtype= --mamba-inference-conv-states-dtype= "
     "--mamba-inference-ssm-states-dtype= --disable-mamba-mem-eff-path --gdp-num-householder= "
     "--gdp-cutedsl-kernel --gdp-num-chunk-states-to-recompute=",
     "it applies only with the layers of a hybrid model"},
    {"--mrope-section=... --relative-attention-num-buckets= --relative-attention-max-distance=",
     "it applies only with --position-embedding-type mrope or relative"},
    {"--moe-router-quantile-balancing-ema=",
     "it applies only with --moe-router-load-balancing-type quantile_balancing"},
    {"--gtp-remat-opt-in-modules=... --gtp-remat-reduce-scatter-with-fp32-accumulation "
     "--gtp-remat-nccl-ub --gtp-expert-remat-nccl-ub",
     "it applies only with --tensor-parallel-num-weight-shards"},
    {"--fp4-recipe= --fp4-quantizer-factory= --fp4-param-gather",
     "it applies only with --fp4-format"},
    {"--fp8-quantizer-factory=", "it applies only with --fp8-recipe custom"},
    {"--use-kitchen-attention --kitchen-attention-backend=",
     "it applies only with --kitchen-config-file or --kitchen-recipe-number"},
    {"--tiktoken-pattern= --tiktoken-num-special-tokens= --tiktoken-special-tokens",
     "it applies only with --tokenizer-type TikTokenizer"},
    {"--non-persistent-global-ckpt-dir= --non-persistent-local-ckpt-dir= "
     "--non-persistent-local-ckpt-algo= --replication --replication-jump= --replication-factor=",
     "it applies only with --non-persistent-ckpt-type"},
    {"--logits-save-top-k= --logits-save-top-p= --logits-save-top-p-min-k= --logits-save-dtype= "
     "--logits-load-decode-threads= --logits-load-prefetch-factor= "
     "--logits-load-msc-prefetch-depth= --logits-load-kd-loss-alpha= --logits-load-ignore-errors",
     "it applies only with --logits-save-dir or --logits-load-dir"},
    {"--export-kd-teacher-model-config= --export-kd-teacher-ckpt-format= --export-kd-cfg=",
     "it applies only with --export-kd-teacher-load"},
    {"--rl-prompts-per-eval= --rl-generation-lag= --rl-max-inflight-requests= "
     "--rl-submission-granularity= --rl-consumption-granularity= --rl-durable-rollout-bank "
     "--rl-rollout-bank-dir= --rl-rollout-bank-max-bytes= --rl-default-temperature= "
     "--rl-default-top-p= --rl-default-top-k= --rl-offload-optimizer-during-inference "
     "--rl-kv-cache-management-mode= --rl-persist-cuda-graphs --rl-partial-rollouts "
     "--rl-inference-logprobs-is-correction --rl-importance-sampling-truncation-coef= "
     "--rl-sequence-packing-max-sequences-per-bin= --rl-sequence-packing-algo= "
     "--rl-training-cuda-graphs --rl-inference-tensor-model-parallel-size= "
     "--rl-inference-pipeline-model-parallel-size= --rl-inference-expert-model-parallel-size= "
     "--rl-inference-expert-tensor-model-parallel-size= "
     "--rl-inference-model-unified-memory-level= --rl-offload-inference-model-weights-when-idle "
     "--rl-verify-model-weights-swap --rl-skip-bos-token --rl-profile --rl-profile-dir= "
     "--rl-inference-parsers=... --no-rl-persist-cuda-graphs --no-rl-partial-rollouts "
     "--no-rl-inference-logprobs-is-correction --no-rl-use-sequence-packing "
     "--no-rl-training-cuda-graphs --no-rl-offload-inference-model-weights-when-idle "
     "--no-rl-verify-model-weights-swap --no-rl-skip-bos-token --grpo-prompts-per-step= "
     "--grpo-group-size= --grpo-iterations= --grpo-clamp-eps-lower= --grpo-clamp-eps-upper= "
     "--grpo-kl-beta= --grpo-entropy-term-weight= --grpo-filter-groups-with-same-reward "
     "--langrl-env-config= --refit-method=",
     "it applies only with --perform-rl-step"},
    {"--finetune-hf-dataset= --finetune-data-split= --finetune-data-files=...",
     "only ModelOpt's own scripts read it"},
    {"--decoder-num-layers= --bert-no-binary-head --mask-prob= --short-seq-prob= --sample-rate= "
     "--ict-head-size= --ict-load= --biencoder-projection-dim= "
     "--biencoder-shared-query-context-model --bert-load= --titles-data-path= "
     "--query-in-block-prob= --use-one-sent-docs --evidence-data-path= "
     "--retriever-report-topk-accuracies=... --retriever-score-scaling --retriever-seq-length= "
     "--block-data-path= --embedding-path= --indexer-batch-size= --indexer-log-interval=",
     "only BERT, T5 and their retrievers read it"},
    {"--num-classes= --num-channels= --classes-fraction= --data-per-class-fraction= "
     "--head-lr-mult= --vision-pretraining-type= --vision-backbone-type= --swin-backbone-type= "
     "--mask-type= --mask-factor= --iter-per-epoch= --dino-local-img-size= "
     "--dino-local-crops-number= --dino-head-hidden-size= --dino-bottleneck-size= "
     "--dino-freeze-last-layer= --dino-norm-last-layer --dino-warmup-teacher-temp= "
     "--dino-teacher-temp= --dino-warmup-teacher-temp-epochs=",
     "only Megatron's models of images alone read it"},
    {"--inference-cuda-graph-scope= --inference-fuse-tp-communication "
     "--inference-disable-triton-nvls-kernels --inference-grouped-gemm-backend= "
     "--inference-moe-disable-fused-quant-kernels --inference-moe-token-dispatcher-type= "
     "--inference-rng-tracker --inference-batch-times-seqlen-threshold= --inference-max-requests= "
     "--inference-max-seq-length= --inference-dynamic-batching "
     "--inference-dynamic-batching-buffer-size-gb= "
     "--inference-dynamic-batching-paused-buffer-size-gb= "
     "--inference-dynamic-batching-mamba-memory-ratio= --inference-dynamic-batching-block-size= "
     "--inference-dynamic-batching-max-requests= --inference-dynamic-batching-max-tokens= "
     "--inference-dynamic-batching-num-cuda-graphs= "
     "--inference-dynamic-batching-track-paused-request-events "
     "--inference-dynamic-batching-track-generated-token-events "
     "--inference-cuda-graph-all-prefills --inference-cuda-graph-max-tokens= "
     "--inference-dynamic-batching-unified-memory-level= "
     "--inference-dynamic-batching-prefix-caching "
     "--inference-dynamic-batching-prefix-caching-eviction-policy= "
     "--inference-dynamic-batching-prefix-caching-coordinator-policy= "
     "--inference-dynamic-batching-prefix-caching-routing-alpha= "
     "--inference-dynamic-batching-prefix-caching-mamba-gb= "
     "--inference-dynamic-batching-cuda-graph-mixed-prefill-count= "
     "--inference-dynamic-batching-cuda-graph-sizing-distribution= "
     "--inference-dynamic-batching-sampling-backend= "
     "--inference-dynamic-batching-async-sched-mode= --inference-dynamic-batching-logprobs-mode= "
     "--inference-logging-step-interval= --inference-text-gen-server-logging "
     "--inference-wandb-logging --inference-coordinator-port= "
     "--inference-use-synchronous-zmq-collectives --inference-disable-ep-consensus "
     "--inference-shards= --no-inference-dynamic-batching-prefix-caching "
     "--no-inference-text-gen-server-logging --no-inference-wandb-logging "
     "--no-inference-use-synchronous-zmq-collectives --no-inference-disable-ep-consensus "
     "--inference-max-batch-size= --max-tokens-to-oom= --use-legacy-static-engine "
     "--decode-only-cuda-graphs --enable-chunked-prefill --num-speculative-tokens= "
     "--use-same-sampling-seed-across-dp-ranks --flash-decode --cache-mla-latents "
     "--mlp-chunks-for-prefill= --nccl-all-reduce-for-prefill "
     "--moe-pad-experts-for-cuda-graph-inference",
     "it sets up Megatron's own engine for generation"},
};

}  // namespace

std::span<const ForeignFlags> dormant_flags() { return kDormant; }

}  // namespace bevatron
