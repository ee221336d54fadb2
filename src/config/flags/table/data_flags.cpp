#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kTokenizer[] = {
    flag("--tokenizer-type",
         choice("GPT2BPETokenizer|HuggingFaceTokenizer|GPTSentencePieceTokenizer|ByteTokenizer|"
                "NullTokenizer|Llama2Tokenizer|SentencePieceTokenizer|HFTokenizer|"
                "PretrainedFromHF|MultimodalTokenizer|SFTTokenizer"),
         "By default it follows from the files given, or comes from the checkpoint. ByteTokenizer "
         "has 256 bytes and an end token; NullTokenizer reads ids written as numbers."),
    flag("--vocab-file", path("FILE"), "The vocab.json of GPT2BPETokenizer."),
    flag("--merge-file", path("FILE"), "The merges.txt of GPT2BPETokenizer."),
    flag("--tokenizer-model", path("PATH"),
         "A SentencePiece model, a Hugging Face folder, or ORG/NAME[@REVISION] on the hub.")
        .also("--tokenizer-name-or-path"),
    flag("--vocab-size", integer(2, 1 << 28),
         "NullTokenizer's ids, to which an end token is added. With no tokenizer at all: the whole "
         "vocabulary, whose last id is the end token."),
    flag("--patch-tokenizer-type",
         choice("LLamaTokenizer|LLama3Tokenizer|Qwen2Tokenizer|Qwen3Tokenizer|DeepSeekV2Tokenizer"),
         "The tokenizer in the --load folder, as transformers runs it: <s> and </s> in a text are "
         "those tokens."),
    flag("--extra-vocab-size", integer(0, 1 << 24),
         "Give the embedding N rows more than the tokenizer has ids. Those that the checkpoint "
         "lacks start random.")
        .used_by({train}),
};

constexpr ValueType kBlend = path("[WEIGHT] PREFIX...").list();

constexpr FlagSpec kData[] = {
    flag("--data-path", kBlend,
         "Preprocessed data sets, named without .bin or .idx. Without weights they are blended by "
         "length. For an image model: an Energon metadataset or data set."),
    flag("--data-args-path", path("FILE"), "A text file that holds the words of --data-path."),
    flag("--split", text("A,B,C"),
         "Shares of --data-path, or of the records of --train-data, for training, validation and "
         "test. Records are divided only if it is given.")
        .by_default("969,30,1"),
    flag("--train-data-path", kBlend,
         "Training data, in place of --data-path: preprocessed sets, or files, patterns and "
         "folders of records.")
        .also("--train-data"),
    flag("--valid-data-path", kBlend, "Validation data, in any form of the training data.")
        .also("--valid-data"),
    flag("--test-data-path", kBlend, "Test data, in any form of the training data."),
    toggle("--mock-data", "Use made-up documents and no files."),
    flag("--seq-length", integer(1, kMaxLength),
         "Tokens per sample; by default the loaded checkpoint's.")
        .also("--encoder-seq-length"),
    flag("--dataloader-type", choice("single|cyclic|external"),
         "Read the shuffled samples once in order, or reshuffle them for each pass. Image data is "
         "always external.")
        .by_default("single")
        .used_by({train, batches, retro}),
    toggle("--no-data-sharding", "With the cyclic loader, shuffle across ranks, not within each.")
        .used_by({train, batches, retro}),
    flag("--data-cache-path", path("DIR"), "Where to keep the sample order between runs.").local(),
    toggle("--eod-mask-loss", "Leave out of the loss each position whose input is the end token."),
    toggle("--reset-position-ids", "Restart positions after each end token."),
    toggle("--reset-attention-mask", "Keep attention inside each document."),
};

constexpr FlagSpec kInstructions[] = {
    flag("--dataset", choice("LLama-SFT|MMAP|LLama-Pretrain-Idxmap"),
         "Read --train-data and --valid-data as records of instructions or conversations, and "
         "learn their answers. Files that are not preprocessed imply it. The other two "
         "are Pai-Megatron-Patch's names for preprocessed text."),
    flag(
        "--train-mode", choice("pretrain"),
        "Pai-Megatron-Patch's. Its files for finetune are not read; give records to --train-data."),
    flag("--epochs", integer(1, 1 << 20),
         "The run's length in passes over the records. Each ends with a validation and a "
         "checkpoint.")
        .used_by({train, batches}),
    toggle("--keep-last", "End each epoch with a short batch of the records that are left over.")
        .used_by({train, batches}),
    flag("--max-padding-length", integer(2, kMaxLength),
         "Drop records of more tokens than this; by default --seq-length, or else the model's "
         "limit. Nothing is padded."),
    flag("--columns", text("KEY=COLUMN...").list(),
         "Read a record's KEY, such as prompt, completion, messages or text, from another column."),
    flag("--ignore-columns", text("COLUMN...").list(),
         "Read records as if they lacked these columns."),
    flag("--sft-template", path("FORMAT"),
         "How a conversation is written: instruction, chatml, llama2, llama3, retro, plain, a "
         "Jinja or JSON file, or a model's folder. "
         "By default, and with auto, it is the checkpoint's, else the tokenizer's, else "
         "instruction. With none, or if the model has "
         "no format, generate continues the prompt as it is.")
        .used_by({train, batches, eval, generate}),
    flag("--chat-template-kwargs", text("JSON"),
         R"(Settings of a Jinja template, such as '{"enable_thinking": false}'.)")
        .used_by({train, batches, eval, generate}),
};

constexpr FlagSpec kPacks[] = {
    toggle("--sft",
           "Read the data as Megatron's lines of `messages`. A line is a sample, in which each "
           "system message begins a conversation."),
    flag("--sft-tokenizer-prompt-format",
         choice("nemotron-h-aligned|nemotron-nano-v2|identity|default"),
         "How those are written. The first three learn the assistant's turns; default is the "
         "tokenizer's template, and learns every token.")
        .by_default("nemotron-h-aligned"),
};

constexpr FlagSpec kInfilling[] = {
    toggle("--fim-data", "Cut some documents in three, and move the middle to the end."),
    flag("--fim-rate", kZeroToOne, "The share of the documents that are cut.").by_default("0.5"),
    flag("--fim-spm-rate", kZeroToOne, "The share of those whose suffix comes before the prefix.")
        .by_default("0.5"),
    flag("--fim-split-sample", text("TOKEN"),
         "Treat the fragments between these tokens apart, such as a repository's files."),
    flag("--fim-fragment-rate", kZeroToOne,
         "The share of a chosen document's fragments that are cut."),
    flag("--fim-no-prefix", text("TEXT"), "Leave whole whatever begins with this."),
    flag("--fim-prefix-token", text("TOKEN"), "Marks the prefix.").by_default("<fim_prefix>"),
    flag("--fim-middle-token", text("TOKEN"), "Marks the middle.").by_default("<fim_middle>"),
    flag("--fim-suffix-token", text("TOKEN"), "Marks the suffix.").by_default("<fim_suffix>"),
    flag("--fim-pad-token", text("TOKEN"), "Fills a sample that has become shorter.")
        .by_default("<fim_pad>"),
    flag("--fim-eod-token", text("TOKEN"),
         "Ends a document. If the tokenizer lacks the default, its own end token does.")
        .by_default("<|endoftext|>"),
};

constexpr FlagGroup kDataGroups[] = {
    {"Tokenizer",
     {preprocess, train, batches, eval, generate, convert, inspect, retro},
     kTokenizer},
    {"Data", {train, batches, eval, retro}, kData},
    {"Instruction tuning", {train, batches, eval}, kInstructions},
    {"Packed conversations", {train, batches, eval}, kPacks},
    {"Fill in the middle", {train, batches}, kInfilling},
};

}  // namespace

std::span<const FlagGroup> data_flags() { return kDataGroups; }

}  // namespace bevatron
