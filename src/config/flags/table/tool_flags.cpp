#include "comm/placement.h"
#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kPreprocess[] = {
    flag("--input", path("FILE...").list(),
         "Files of JSON, JSON Lines, Parquet, Arrow, CSV, TSV or plain text, also compressed; "
         "patterns; a data set's folder, whose train split is read; or - for standard input."),
    flag("--output-prefix", path("PREFIX"), "Key K is written to PREFIX_K_document.bin and .idx."),
    toggle("--append-eod", "End each document with the tokenizer's end-of-document id."),
    flag("--workers", integer(1, 4096),
         "Tokenizing threads; by default one per core. The output does not depend on it."),
};

constexpr FlagSpec kCorpus[] = {
    flag("--json-keys", text("KEY...").list(), "The fields or columns that hold text.")
        .by_default("text"),
    flag("--document-per", choice("paragraph|line|file"),
         "What a document of plain text is; by default the lines between blank lines."),
    toggle("--tokenizer-hf-no-include-special-tokens",
           "Leave out the start token, and any other that the tokenizer puts around a text."),
};

constexpr FlagSpec kBatches[] = {
    flag("--part", choice("train|valid|test"), "Which part of the data to show.")
        .by_default("train"),
    flag("--count", integer(0, kMaxCount),
         "How many global batches to show; by default one as text, and all with --json."),
    flag("--world-size", integer(1, kMaxWorldSize),
         "The ranks of the run; by default those of one model replica.")
        .also("--nproc"),
    toggle("--resumed", "Start where the run of --load would resume, and not at its beginning."),
    toggle("--json", "Print one JSON object per global batch."),
};

constexpr FlagSpec kEval[] = {
    flag("--part", choice("train|valid|test"),
         "Which part of the data to measure. With --split the default is valid; with neither "
         "flag, all of --data-path is measured. It may also name what `preprocess` takes as "
         "--input; of a folder with splits, the default is valid, or else test."),
    toggle("--json", "Print the result as one JSON object."),
};

constexpr FlagSpec kGenerate[] = {
    flag("--prompt", text("TEXT"), "The text to continue or, in a chat format, to answer."),
    flag("--prompt-input", text("TEXT"), "In a chat format: the input that goes with the prompt."),
    flag("--system-prompt", text("TEXT"), "In a chat format: the system message.")
        .used_by({generate, chat}),
    flag("--tokens", integer(1, kMaxLength), "The most tokens to add.").by_default("128"),
    flag("--temperature", kNotNegative, "Divides the logits; 0 always takes the likeliest token.")
        .by_default("1")
        .used_by({generate, chat}),
    flag("--top-k", integer(0, kMaxCount), "Draw from the N likeliest tokens only; 0 keeps all.")
        .by_default("0")
        .used_by({generate, chat}),
    flag("--top-p", kUpToOne, "Draw from the likeliest tokens whose probabilities add up to X.")
        .by_default("1")
        .used_by({generate, chat}),
    toggle("--json", "Print the text and the new token ids as one JSON object."),
    flag("--logits-file", path("FILE"),
         "Write the logits behind each new token as safetensors, to compare with other programs."),
};

constexpr FlagSpec kConvert[] = {
    flag("--save", path("DIR"),
         "Where to write; without --overwrite, the folder must be absent or empty. For GGUF, a "
         "name that ends in .gguf, or a folder for model.gguf."),
    flag("--to", choice("native|hf|megatron|peft|gguf"),
         "The format to write. peft is an adapter alone, and the others merge one."),
    flag("--dtype", choice("fp32|bf16|fp16|q8_0|f32|f16"),
         "The type of the written weights; by default the one that they came or are stored in, or "
         "the run's precision where Megatron gets Adam's state. q8_0 is for GGUF."),
    toggle("--bf16", "The same as --dtype bf16."),
    toggle("--fp16", "The same as --dtype fp16."),
    flag("--tensor-model-parallel-size", integer(1, 4096),
         "With --to megatron: the tensor-parallel ranks that will load the result.")
        .by_default("1")
        .also("--target-tensor-parallel-size"),
    flag("--pipeline-model-parallel-size", integer(1, 4096),
         "With --to megatron: the pipeline stages that will load the result.")
        .by_default("1")
        .also("--target-pipeline-parallel-size"),
    flag("--expert-model-parallel-size", integer(1, 4096),
         "With --to megatron: the sets of ranks that the experts will be dealt out to.")
        .by_default("1")
        .also("--target-expert-parallel-size"),
    flag("--expert-tensor-parallel-size", integer(1, 4096),
         "With --to megatron: the ranks that will share each expert; by default "
         "--tensor-model-parallel-size, or 1 if the experts have biases."),
    toggle("--moe-grouped-gemm",
           "With --to megatron: name the experts as Megatron does under this flag."),
    flag("--transformer-impl", choice("transformer_engine|local"),
         "With --to megatron: the layers that will load the result; by default those that the run "
         "had, or else transformer_engine."),
    flag("--make-vocab-size-divisible-by", integer(1, 1 << 16),
         "With --to megatron: pad each shard of the vocabulary to a multiple of N; by default as "
         "the source does. With any format, it drops the padding that Megatron trained."),
    toggle("--no-save-optim", "Leave the optimizer's state out."),
    toggle("--allow-differences",
           "Write an export that the other program, unless you adapt it, computes or feeds "
           "otherwise than bevatron does."),
    flag("--max-shard-bytes", integer(1, kMaxCount),
         "With --to hf: start a new weights file at this size; by default 5 GiB."),
};

constexpr FlagSpec kInspect[] = {
    toggle("--json", "Print the description as one JSON object."),
};

// For the help; run/run_options.cpp reads these, since their values are flags themselves.
constexpr FlagSpec kRun[] = {
    toggle("--plan", "Forecast the script's first training run, and stop there."),
    toggle("--json", "With --plan: print the plan as one JSON object."),
    toggle("--dry-run", "Print the `bevatron train` command of that run, and stop there."),
    flag("--set", text("'FLAGS'"),
         "Add flags or replace the script's. They also win over presets and DeepSpeed's file. May "
         "be repeated."),
    flag("--unset", text("'FLAGS'"), "Remove flags of the script, with their values. Likewise."),
    flag("--world-size", integer(1, kMaxWorldSize),
         "Start N ranks on this machine, whatever the script asks of its launcher."),
    flag("--entry-point", text("FILE"), "Another Python file that the trainer is to replace."),
};

constexpr FlagSpec kOverrides[] = {
    toggle("--overrides",
           "The flags after this one win over presets, DeepSpeed's file and --use-checkpoint-args. "
           "`bevatron run --set` puts its flags there."),
};

constexpr FlagSpec kReport[] = {
    flag("--output", path("FILE"), "The page to write.").by_default("report.html"),
    flag("--title", text("TEXT"), "Its heading.").by_default("Training runs"),
    flag("--names", text("NAME...").list(), "A name for each run; by default from its file's."),
};

constexpr FlagSpec kSource[] = {
    flag("--load", path("DIR"),
         "A native, Megatron or Hugging Face checkpoint, or ORG/NAME[@REVISION] on the hub. It "
         "supplies the architecture, and the tokenizer unless flags name one."),
};

constexpr FlagSpec kFinetune[] = {
    flag("--save", path("DIR"),
         "The folder for the tuned model or adapter. The run's own checkpoints go to "
         "DIR/checkpoints, from which the same command continues."),
    toggle("--fp32", "Train in fp32, also where bf16 would be quicker or smaller."),
};

constexpr FlagGroup kToolGroups[] = {
    {"Tuning in one command", {finetune}, kFinetune},
    {"Preprocessing", {preprocess}, kPreprocess},
    {"Files of text", {preprocess, eval}, kCorpus},
    {"Showing batches", {batches}, kBatches},
    {"Evaluation", {eval}, kEval},
    {"Generation", {generate}, kGenerate},
    {"Conversion", {convert}, kConvert},
    {"Inspection", {inspect}, kInspect},
    {"Running a script", {run}, kRun},
    {"Overriding", {train, batches, eval, generate, convert, inspect}, kOverrides},
    {"Reporting", {report}, kReport},
    {"Checkpoint to read", {eval, generate, convert, preprocess}, kSource},
};

}  // namespace

std::span<const FlagGroup> tool_flags() { return kToolGroups; }

}  // namespace bevatron
