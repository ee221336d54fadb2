#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

// Only flags that leave the maths alone belong here; the others go to refused_flags.cpp.
constexpr ForeignFlags kNoEffect[] = {
    {"--use-flash-attn --use-flash-attn-v1 --use-flash-attn-v2 --use-flash-attn-triton "
     "--use-flash-attn-builder --attention-backend= --flash-attention-version= "
     "--no-masked-softmax-fusion --no-bias-dropout-fusion --no-bias-swiglu-fusion "
     "--no-rope-fusion --fused-single-qkv-rope --disable-te-fused-rope "
     "--no-persist-layer-norm --no-gradient-accumulation-fusion "
     "--cross-entropy-loss-fusion --cross-entropy-fusion-impl= --disable-mem-efficient-ln "
     "--enable-cuda-graph --external-cuda-graph --cuda-graph-warmup-steps= --cuda-graph-impl= "
     "--cuda-graph-modules=... --cuda-graph-scope=... --optimizer-cuda-graph --te-rng-tracker "
     "--use-transformer-engine-op-fuser --use-fused-weighted-squared-relu "
     "--fused-residual-rmsnorm --use-grouped-gemm-for-dense-mlp --mla-down-proj-fusion "
     "--mlp-chunks-for-training= --disable-jit-fuser --batch-invariant-mode "
     "--batch-invariant-backend=",
     "bevatron picks its own fused kernels"},
    {"--transformer-impl=", "there is one implementation of the model",
     CommandSet::all().without(Command::convert)},
    {"--use-te --use-mcore-models --use-legacy-models --no-pipeline-parallel --DDP-impl= "
     "--enable-experimental --export-legacy-megatron --export-te-mcore-model "
     "--export-default-te-spec --export-force-local-attention",
     "there is one implementation of the model"},
    {"--attention-softmax-in-fp32 --accumulate-allreduce-grads-in-fp32 --fp16-lm-cross-entropy "
     "--disable-bf16-reduced-precision-matmul "
     "--ddp-param-name-patterns-for-fp32-local-accumulation=...",
     "softmax, the loss and gradient sums are always in fp32"},
    {"--apply-query-key-layer-scaling --no-query-key-layer-scaling",
     "this scaling cancels out in an fp32 softmax"},
    {"--overlap-grad-reduce --overlap-param-gather",
     "gradients are always summed during the backward pass, and weights gathered during the "
     "forward pass"},
    {"--init-model-with-meta-device --fsdp-double-buffer --fsdp-manual-registration "
     "--suggested-communication-unit-size= --torch-fsdp2-no-reshard-after-forward "
     "--keep-fp8-weight-transpose-cache-te "
     "--keep-fp8-transpose-cache --keep-fp8-transpose-cache-when-using-custom-fsdp "
     "--no-gradient-reduce-div-fusion --use-nccl-ub --disable-symmetric-registration "
     "--enable-full-sharding-in-hsdp --megatron-fsdp-version= --create-all-gather-group "
     "--megatron-fsdp-enable-fine-grained-param-gather --megatron-fsdp-max-pool-double-buffer "
     "--fsdp-db-use-persist-buf-on-alloc-fail",
     "a rank makes only its own shards, and gathers one layer ahead"},
    {"--fp8-param-gather",
     "weights are kept and gathered in the run's type, and cast from that to the same 8-bit "
     "values"},
    {"--fp8-interval=", "delayed scales move after every microbatch, as Megatron's now do too"},
    {"--muon-use-syrk --no-use-layer-wise-param-layout",
     "bevatron chooses Muon's kernels and the ranks that run them"},
    {"--cpu-torch-adam --use-torch-optimizer-for-cpu-offload --overlap-cpu-optimizer-d2h-h2d "
     "--no-pin-cpu-grads --no-pin-cpu-params",
     "an offloaded state passes through the device for its update"},
    {"--overlap-param-gather-with-optimizer-step --overlap-p2p-communication-warmup-flush "
     "--ddp-reduce-scatter-with-fp32-accumulation --tp-comm-overlap-cfg= --no-tp-comm-bulk-wgrad "
     "--disable-tp-comm-bulk-wgrad --no-tp-comm-bulk-dgrad --disable-tp-comm-bulk-dgrad "
     "--no-tp-comm-overlap-ag --disable-tp-comm-overlap-ag --no-tp-comm-overlap-rs "
     "--disable-tp-comm-overlap-rs --tp-comm-overlap-rs-dgrad --no-tp-comm-split-ag "
     "--disable-tp-comm-split-ag --no-tp-comm-split-rs --disable-tp-comm-split-rs "
     "--tp-comm-bootstrap-backend= --no-async-tensor-model-parallel-allreduce "
     "--overlap-p2p-communication --no-overlap-p2p-communication --no-align-grad-reduce "
     "--disable-align-grad-reduce --no-align-param-gather --no-delay-grad-reduce "
     "--delay-param-gather --no-scatter-gather-tensors-in-pipeline --use-ring-exchange-p2p "
     "--pipeline-model-parallel-comm-backend= --mtp-standalone --ddp-average-in-collective "
     "--ddp-num-buckets= --ddp-pad-buckets-for-high-nccl-busbw --defer-embedding-wgrad-compute "
     "--wgrad-deferral-limit= --nccl-communicator-config-path= --use-tp-pp-dp-mapping "
     "--disable-gloo-process-groups --use-sharp --sharp-enabled-group= "
     "--high-priority-stream-groups=... --symmetric-ar-type= --zero-reduce-scatter "
     "--zero-reduce-bucket-size= --zero-allgather-bucket-size= --delay-wgrad-compute "
     "--train-sync-interval=",
     "bevatron schedules its own communication"},
    {"--hybrid-context-parallel --max-seqlen-per-dp-cp-rank=",
     "every sample is divided among all context-parallel ranks"},
    {"--distributed-timeout-seconds-after-init=",
     "--distributed-timeout-minutes holds for the whole run"},
    {"--empty-unused-memory-level= --manual-gc --manual-gc-interval= --no-manual-gc-eval "
     "--disable-manual-gc-eval --use-contiguous-parameters-in-local-ddp "
     "--use-contiguous-buffers-in-ddp "
     "--no-contiguous-buffers-in-local-ddp --zero-contigious-gradients --contigious-checkpointing "
     "--synchronize-each-layer --use-pin-memory --no-clone-scatter-output-in-embedding "
     "--disable-clone-scatter-output-in-embedding --reuse-grad-buf-for-mxfp8-param-ag",
     "memory comes from one arena"},
    {"--fine-grained-activation-offloading --offload-modules=... --min-offloaded-tensor-size= "
     "--delay-offload-until-cuda-graph --delta-offload-bytes-across-pp-ranks= "
     "--activation-offload-fraction= --fine-grained-offloading-max-inflight-offloads= "
     "--cpu-offloading-retain-pinned-cpu-buffers --moe-paged-stash --moe-paged-stash-page-size= "
     "--moe-paged-stash-buffer-size-factor-cuda= --moe-paged-stash-buffer-size-factor-cpu=",
     "activations stay on the device; --recompute-granularity full saves their memory"},
    {"--deepspeed-activation-checkpointing",
     "recomputation is the same with and without DeepSpeed"},
    {"--use-cpu-initialization --lazy-mpu-init= --no-initialization",
     "initial weights depend only on the seed"},
    {"--data-impl= --dataset-impl= --mmap-warmup --no-mmap-bin-files",
     "data sets are always mapped, and their index tells their format"},
    {"--valid-num-workers= --num-dataset-builder-threads= --chunk-size= "
     "--per-dataset-sequences-path= --dataloader-fast-cache-load --dataloader-defer-npy-index-mmap",
     "bevatron arranges its own reading of data"},
    {"--no-create-attention-mask-in-dataloader",
     "no mask is ever built; unlike in Megatron, --reset-attention-mask holds all the same"},
    {"--enable-msc --disable-msc --object-storage-cache-path= --s3-cache-path=",
     "data and checkpoints are read from paths, never from an object store"},
    {"--padded-vocab-size= --pad-vocab-size-to= --no-pad-vocab-size --disable-pad-vocab-size",
     "padding of the vocabulary never enters the model"},
    {"--use-gigatoken --tokenizer-hf-use-fast --legacy-tokenizer",
     "there is one implementation of each tokenizer"},
    {"--tokenizer-hf-no-include-special-tokens",
     "it applies when `bevatron preprocess` tokenizes text; the pieces of --fim-data never get "
     "special tokens",
     {Command::train, Command::plan, Command::batches}},
    {"--tokenizer-hf-include-special-tokens",
     "a text gets its tokenizer's special tokens by default"},
    {"--keep-newlines --lang= --keep-sequential-samples --partitions=",
     "documents stay whole and in order"},
    {"--retro-bert-vocab-file= --retro-bert-tokenizer-type= --bert-embedder-type= "
     "--retro-index-nfeats= --output-bert-embeddings",
     "the folder of --retro-embedder has its own tokenizer and sizes"},
    {"--retro-bert-batch-size= --retro-index-type= --retro-return-doc-ids "
     "--retro-index-no-delete-training-embeddings --retro-index-no-delete-added-codes "
     "--retro-index-delete-training-embeddings --retro-index-delete-added-codes",
     "`bevatron retro` arranges its own work, and keeps the embeddings"},
    {"--task=",
     "in training, the name of each set chooses its prompt; --eval-task measures accuracy",
     {Command::train, Command::plan, Command::batches}},
    {"--trust-remote-code", "no code is ever loaded from a model's folder"},
    {"--ckpt-format= --use-dist-ckpt --dist-ckpt-format= --dist-ckpt-save-pre-mcore-014 "
     "--ckpt-drop-redundant-extra-state",
     "training saves the native format; `bevatron convert` writes Megatron's or Hugging Face's"},
    {"--no-save-tokenizer-assets --disable-save-tokenizer-assets",
     "a checkpoint always holds a copy of its tokenizer"},
    {"--no-use-tokenizer-model-from-checkpoint-args "
     "--disable-use-tokenizer-model-from-checkpoint-args",
     "a tokenizer that the flags name always wins over the checkpoint's"},
    {"--dist-ckpt-strictness= --no-strict-fsdp-dtensor-load --disable-strict-fsdp-dtensor-load",
     "a checkpoint that lacks a weight of its own model is always refused"},
    {"--auto-detect-ckpt-format --ckpt-fully-parallel-save --no-ckpt-fully-parallel-save "
     "--ckpt-fully-parallel-load --ckpt-fully-parallel-load-exchange-algo= "
     "--ckpt-fully-parallel-load-per-rank-objects --ckpt-fully-parallel-save-process-group= "
     "--ckpt-fully-parallel-load-process-group= --ckpt-pg-tensors-cache-path= "
     "--ckpt-pg-tensors-cache-create --ckpt-assume-constant-structure "
     "--no-ckpt-load-validate-sharding-integrity --disable-ckpt-load-validate-sharding-integrity "
     "--universal-checkpoint --dist-ckpt-optim-fully-reshardable "
     "--distrib-optim-fully-reshardable-mem-efficient "
     "--ckpt-convert-update-legacy-dist-opt-format",
     "any checkpoint is recognised, and loads on any layout"},
    {"--use-mp-args-from-checkpoint-args",
     "a checkpoint loads on any layout, so the layout is that of the flags"},
    {"--verify-integrity",
     "a native checkpoint always has checksums, and all that is read from it is verified"},
    {"--use-persistent-ckpt-worker --async-strategy= --async-ckpt-use-cpu-shm "
     "--async-ckpt-cpu-priority= --async-ckpt-io-priority= --dist-ckpt-workers=",
     "--async-save writes from a thread of each rank"},
    {"--no-save-rng", "the random state is only the seed"},
    {"--exit-signal-handler --exit-signal-handler-for-dataloader "
     "--exit-signal-handler-for-training",
     "with --save, a signal to stop always saves first"},
    {"--adlr-autoresume --adlr-autoresume-interval= --enable-ft-package --calc-ft-timeouts "
     "--ft-num-warmup-iters= --inprocess-restart --inprocess-max-iterations= "
     "--inprocess-monitor-thread-interval= --inprocess-monitor-process-interval= "
     "--inprocess-progress-watchdog-interval= --inprocess-heartbeat-interval= "
     "--inprocess-soft-timeout= --inprocess-hard-timeout= --inprocess-heartbeat-timeout= "
     "--inprocess-barrier-timeout= --inprocess-completion-timeout= --inprocess-last-call-wait= "
     "--inprocess-termination-grace-time= --inprocess-granularity= --inprocess-empty-cuda-cache",
     "a job that loses a rank ends, and the same command continues it from --save"},
    {"--no-check-for-nan-in-loss-and-grad --check-for-spiky-loss --check-for-large-grads "
     "--rerun-mode= --check-weight-hash-across-dp-replicas-interval= "
     "--abort-on-unmet-fused-kernel-constraints --test-mode",
     "bevatron makes its own checks on each step"},
    {"--error-injection-rate= --error-injection-type= --fault-injector-ranks= "
     "--fault-injector-num-ranks= --fault-injector-fault-types= "
     "--fault-injector-fault-probabilities= --fault-injector-fault-delay= "
     "--fault-injector-delay-start-iteration= --fault-injector-mtti-seconds= "
     "--fault-injector-offset-seconds= --fault-injector-seed=",
     "it tests how Megatron recovers from faults, and none is injected here"},
    {"--log-batch-size-to-tensorboard --no-log-learnig-rate-to-tensorboard "
     "--no-log-loss-scale-to-tensorboard --disable-log-loss-scale-to-tensorboard "
     "--tensorboard-queue-size=",
     "batch size, learning rate and loss scale are always written, at once"},
    {"--log-memory-to-tensorboard --log-memory-interval= --log-device-memory-used "
     "--log-max-attention-logit --log-world-size-to-tensorboard --log-progress "
     "--log-optimizer-states-to-tensorboard --timing-log-option= --no-barrier-with-level-1-timing "
     "--logging-level= --log-level= --log-level-replica= --log-straggler "
     "--disable-straggler-on-startup --straggler-minmax-count= --straggler-ctrlr-port= "
     "--gpu-sniff-test-interval= --log-energy",
     "bevatron does not report this"},
    {"--save-params-interval= --save-activations-interval= --save-tokens-per-expert-interval= "
     "--save-wgrads-interval= --save-dgrads-interval= --dump-param-to-param-group-map= "
     "--config-logger-dir= --moe-routing-trace-path= --moe-routing-trace-max-training-iters= "
     "--moe-routing-trace-capture-logits --moe-routing-trace-capture-hidden-states "
     "--moe-routing-trace-dump-weights --flight-recorder-dump-path= "
     "--flight-recorder-trace-buffer-size= --flight-recorder-include-stack-trace "
     "--no-flight-recorder-dump-on-timeout --no-flight-recorder-include-only-active "
     "--no-flight-recorder-extra-dump-on-exec --disable-flight-recorder-dump-on-timeout "
     "--disable-flight-recorder-include-only-active --disable-flight-recorder-extra-dump-on-exec",
     "no such dump for debugging is written"},
    {"--wandb-project= --wandb-exp-name= --wandb-save-dir= --wandb-entity= --no-one-logger "
     "--enable-one-logger --one-logger-project= --one-logger-entity= --one-logger-run-name= "
     "--one-logger-async --app-tag-run-name= --app-tag-run-version= --otel-enabled "
     "--otel-service-name= --otel-span-groups= --codecarbon-dir=",
     "nothing is sent to a tracking service; see --tensorboard-dir and --metrics-file"},
    {"--profile --profile-step-start= --profile-step-end= --profile-ranks=... "
     "--use-pytorch-profiler --pytorch-profiler-collect-shapes "
     "--pytorch-profiler-collect-callstack --pytorch-profiler-collect-chakra --record-shapes "
     "--nvtx-ranges --run-workload-inspector-server --profile-backward --record-memory-history "
     "--memory-snapshot-path=",
     "these profilers are not built in; see --trace-file and --timing-log-level"},
    {"--moe-grouped-gemm", "experts always go through grouped products",
     CommandSet::all().without(Command::convert)},
    {"--moe-use-legacy-grouped-gemm --moe-use-grouped-tensor --moe-single-grouped-weight "
     "--moe-single-grouped-bias --use-grouped-gemm-for-shared-expert --moe-token-dispatcher-type= "
     "--moe-permute-fusion --moe-permute-fusion-into-hybridep --moe-router-fusion "
     "--moe-flex-dispatcher-backend= --moe-flex-dispatcher-num-sms= --moe-enable-deepep "
     "--moe-deepep-num-sms= --moe-hybridep-num-sms= --moe-hybridep-pad-uneven-dispatch-inputs "
     "--moe-hybridep-num-blocks-permute= --moe-hybridep-num-blocks-unpermute= "
     "--moe-hybridep-num-sms-preprocessing= --moe-ncclep-zero-copy --moe-shared-expert-overlap "
     "--overlap-moe-expert-parallel-comm --overlap-dispatch-backward-with-experts-wgrad "
     "--ep-overlap-early-attn-memory-release --high-priority-a2a-comm-stream "
     "--moe-pad-expert-input-to-capacity --moe-router-padding-for-fp8 "
     "--moe-router-padding-for-quantization",
     "tokens are always sorted by expert, unpadded, and go through grouped products"},
    {"--moe-router-dtype=", "a router's logits and scores are always in fp32"},
    {"--moe-per-layer-logging", "--metrics-file has each layer's loads"},
    {kDeepSpeedExpertFlags, "it applies only to Megatron-DeepSpeed's experts, which are off"},
};

}  // namespace

std::span<const ForeignFlags> no_effect_flags() { return kNoEffect; }

}  // namespace bevatron
