#include "config/flags/introductions.h"

namespace bevatron {
namespace {

constexpr Introduction kIntroductions[] = {
    {"preprocess",
     "bevatron preprocess --input book.txt --output-prefix book --append-eod \\\n"
     "  --tokenizer-type ByteTokenizer\n"
     "bevatron preprocess --input web.parquet --output-prefix web --append-eod \\\n"
     "  --tokenizer-model openai-community/gpt2",
     "--input --output-prefix --tokenizer-type --tokenizer-model --append-eod --json-keys "
     "--document-per --workers --overwrite"},
    {"train",
     "bevatron train --data-path book_text_document --tokenizer-type ByteTokenizer \\\n"
     "  --num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 64 \\\n"
     "  --micro-batch-size 12 --train-iters 2000 --lr 1e-3 --save run --save-interval 500",
     "--data-path --split --train-data --tokenizer-type --tokenizer-model --num-layers "
     "--hidden-size --num-attention-heads --seq-length --micro-batch-size --global-batch-size "
     "--train-iters --epochs --lr --lr-warmup-iters --lr-decay-style --bf16 --load --finetune "
     "--save --save-interval --metrics-file --nproc --tensor-model-parallel-size "
     "--pipeline-model-parallel-size --use-megatron-fsdp"},
    {"finetune",
     "bevatron finetune HuggingFaceTB/SmolLM2-135M-Instruct data.jsonl --save tuned\n"
     "bevatron finetune my-model pairs.parquet --save adapter --lora-rank 16",
     "--save --lora-rank --lora-base-dtype --valid-data --columns --epochs --lr "
     "--global-batch-size --max-padding-length --teacher --fp32 --overwrite"},
    {"plan",
     "bevatron plan --load my-model --seq-length 8192 --micro-batch-size 1 \\\n"
     "  --global-batch-size 128 --bf16 --device h100 --world-size 64",
     "--load --seq-length --micro-batch-size --global-batch-size --bf16 --device --world-size "
     "--layouts --json"},
    {"batches",
     "bevatron batches --load my-model --train-data data.jsonl --micro-batch-size 1 --epochs 1",
     "--data-path --train-data --load --seq-length --micro-batch-size --count --resumed --json"},
    {"eval",
     "bevatron eval --load run --data-path book_text_document --split 90,10,0\n"
     "bevatron eval --load tuned --task hellaswag.jsonl",
     "--load --data-path --split --part --task --seq-length --bf16 --json"},
    {"generate",
     "bevatron generate --load tuned --prompt 'Name three rivers.' --temperature 0\n"
     "bevatron generate --load tuned --prompts-file prompts.jsonl",
     "--load --prompt --prompts-file --system-prompt --image --tokens --temperature --top-p "
     "--seed --sft-template --bf16 --json"},
    {"chat", "bevatron chat --load HuggingFaceTB/SmolLM2-135M-Instruct",
     "--load --system-prompt --tokens --temperature --top-p --seed --bf16"},
    {"serve", "bevatron serve --load tuned --port 8000", "--load --port --host --api-key --bf16"},
    {"convert",
     "bevatron convert --load run --to hf --save exported\n"
     "bevatron convert --load tuned --to gguf --dtype q8_0 --save tuned.gguf",
     "--load --save --to --dtype --tensor-model-parallel-size --pipeline-model-parallel-size "
     "--overwrite"},
    {"inspect", "bevatron inspect run\nbevatron inspect book_text_document",
     "--json --tokenizer-type --tokenizer-model"},
    {"retro",
     "bevatron retro build --retro-project-dir project --data-path book_text_document \\\n"
     "  --tokenizer-type ByteTokenizer --split 90,10,0\n"
     "bevatron retro query --retro-project-dir project --seq-length 256 --global-batch-size 8 \\\n"
     "  --train-iters 2000",
     "--retro-project-dir --data-path --split --tokenizer-type --tokenizer-model "
     "--retro-gpt-chunk-length --retro-embedder --retro-index-str --seq-length "
     "--global-batch-size --train-iters --eval-iters --overwrite"},
    {"selftest", "bevatron selftest\nbevatron selftest --device cuda", ""},
    {"run",
     "bevatron run --plan pretrain.sh\n"
     "bevatron run --world-size 2 --set '--num-layers 2 --train-iters 20' pretrain.sh",
     ""},
    {"report", "bevatron report first.jsonl second.jsonl --output runs.html", ""},
    {"completion", "source <(bevatron completion bash)\nbevatron completion fish | source", ""},
};

}  // namespace

std::span<const Introduction> introductions() { return kIntroductions; }

}  // namespace bevatron
