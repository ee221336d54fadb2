#include "comm/placement.h"
#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kProject[] = {
    flag("--retro-project-dir", path("DIR"),
         "The folder of `bevatron retro`. It supplies the data flags that are left out, and a "
         "config.json in it overrides those that are given.")
        .also("--retro-workdir"),
    flag("--retro-gpt-chunk-length", integer(1, 1 << 16),
         "Tokens per chunk; by default the project's, else the checkpoint's, else 64.")
        .also("--retro-chunk-length"),
    toggle("--retro-shuffle-neighbors",
           "Give each sample the neighbours of another, to measure what retrieval is worth.")
        .used_by({train, batches, eval}),
    toggle("--retro-no-verify-neighbor-count",
           "Start even if `retro query` has not reached the end of the run. The first sample "
           "without neighbours is still an error.")
        .used_by({train, batches}),
};

constexpr FlagSpec kSearch[] = {
    flag("--retro-embedder", path("DIR|lexical"),
         "A BERT or DistilBERT model in a Hugging Face folder or on the hub, or hashed words, "
         "which need no "
         "download. The project remembers this flag and the others of a build or a search.")
        .by_default("lexical")
        .also("--retro-bert-model"),
    flag("--retro-index-str", text("STRING"),
         "A Faiss index string such as IVF65536_HNSW32,PQ32. Flat is exact.")
        .by_default("Flat"),
    flag("--retro-query-nprobe", integer(1, 1 << 30), "The cells of an IVF index to search.")
        .by_default("65536")
        .also("--retro-nprobe"),
    flag("--retro-query-ef-search", integer(1, 1 << 24), "The breadth of an HNSW search.")
        .by_default("256")
        .also("--retro-ef-search"),
    flag("--retro-query-num-neighbors-query", integer(1, 1 << 16),
         "Hits to fetch for a chunk, before those from the sample's own documents are dropped.")
        .by_default("200")
        .also("--retro-num-neighbors-query"),
};

constexpr FlagSpec kPreparation[] = {
    flag("--retro-tasks", text("TASK,..."),
         "In place of build or query: any of db-build, index-train, index-add, index-build and "
         "query-neighbors, or build for all of them."),
    flag("--retro-block-size", integer(1, 1 << 26),
         "Chunks per file of embeddings or neighbours: the most work that a stop can lose.")
        .by_default("100000"),
    flag("--retro-doc-block-size", integer(1, 1 << 26), "Documents per file of the chunk table.")
        .by_default("100000"),
    flag("--retro-lexical-size", integer(8, 1 << 14), "The length of a lexical embedding.")
        .by_default("256"),
    flag("--retro-bert-max-chunk-length", integer(3, 1 << 16),
         "The most WordPiece tokens of a chunk, with [CLS] and [SEP].")
        .by_default("256"),
    flag("--retro-bert-pooling", choice("auto|words|mean|cls"),
         "Average the last states without [CLS] and [SEP], or with them, or take that of [CLS]. "
         "auto follows a sentence-transformers folder, and is otherwise words.")
        .by_default("auto"),
    flag("--retro-index-ntrain", integer(1, kMaxCount),
         "Chunks to train the index on, spread evenly over the database.")
        .by_default("1000000"),
    flag("--retro-index-train-load-fraction", kUpToOne, "Train on this share of those chunks.")
        .by_default("1"),
    flag("--retro-index-add-load-fraction", kUpToOne, "Make this share of the chunks searchable.")
        .by_default("1"),
    flag("--retro-query-num-neighbors-save", integer(1, 1 << 12), "Neighbours to keep for a chunk.")
        .by_default("20")
        .also("--retro-num-neighbors-save --retro-num-neighbors-target"),
    flag("--retro-recall-queries", integer(0, 1 << 20),
         "Chunks with which `retro query` measures an approximate index against exact search.")
        .by_default("256"),
};

constexpr FlagSpec kTrainingRun[] = {
    flag("--retro-gpt-data-path", path("[WEIGHT] PREFIX...").list(),
         "The run's --data-path, also looked for in the project's data folder. This flag and those "
         "below may be left out in favour of the training run's own."),
    flag("--retro-gpt-split", text("A,B,C"), "Its --split. Only the training share is searchable."),
    flag("--retro-gpt-tokenizer-type", text("TYPE"), "Its --tokenizer-type."),
    flag("--retro-gpt-tokenizer-model", path("PATH"), "Its --tokenizer-model."),
    flag("--retro-gpt-vocab-file", path("FILE"), "Its --vocab-file."),
    flag("--retro-gpt-merge-file", path("FILE"), "Its --merge-file."),
    flag("--retro-gpt-seq-length", integer(1, kMaxLength), "Its --seq-length."),
    flag("--retro-gpt-seed", integer(0, 4294967295), "Its --seed."),
    flag("--retro-gpt-global-batch-size", integer(1, kMaxBatch), "Its --global-batch-size."),
    flag("--retro-gpt-train-samples", integer(1, kMaxCount), "Its --train-samples."),
    flag("--retro-gpt-eval-interval", integer(1, kMaxCount), "Its --eval-interval."),
    flag("--retro-gpt-eval-iters", integer(0, kMaxIterations), "Its --eval-iters."),
    flag("--retro-gpt-data-cache-path", path("DIR"), "Its --data-cache-path."),
    flag("--retro-gpt-dataloader-type", choice("single|cyclic"), "Its --dataloader-type."),
    flag("--world-size", integer(1, kMaxWorldSize),
         "Its ranks, which decide the global batch if no flag does. `retro` stays one process.")
        .also("--nproc"),
    flag("--tensor-model-parallel-size", integer(1, 4096), "Its ranks that share each layer.")
        .by_default("1"),
};

constexpr FlagGroup kRetrievalGroups[] = {
    {"Retro's project", {retro, train, batches, eval, generate}, kProject},
    {"Retrieval", {retro, train, eval, generate}, kSearch},
    {"Preparing retrieval", {retro}, kPreparation},
    {"The run to retrieve for", {retro}, kTrainingRun},
};

}  // namespace

std::span<const FlagGroup> retrieval_flags() { return kRetrievalGroups; }

}  // namespace bevatron
