#include "config/retrieval_settings.h"

#include "base/numbers.h"
#include "config/hub_names.h"
#include "config/instruction_settings.h"
#include "retrieval/retriever.h"

namespace bevatron {
namespace {

constexpr std::string_view kProject = "--retro-project-dir";

void check_project_exists(const Flags& flags, Findings& findings) {
  const Path root = flags.text(kProject);
  if (!flags.has(kProject) || std::filesystem::is_directory(root) ||
      findings.does_without(root, "the plan follows the flags alone")) {
    return;
  }
  findings.failure(fmt::format(
      "{} {} is no folder; name a project of Megatron's, or make one with `bevatron retro build`",
      kProject, root.string()));
}

}  // namespace

SearchConfig search_config(const Flags& flags) {
  constexpr std::string_view kEmbedder = "--retro-embedder";
  Path model = flags.has(kEmbedder) ? flags.text(kEmbedder) : "";
  if (Findings findings(flags);
      !CommandSet{Command::train, Command::plan}.contains(flags.command())) {
    model = locate(kEmbedder, model, FolderUse::encoder, findings);
  }
  return {.project = {flags.text(kProject)},
          .model_folder = model,
          .index = flags.text("--retro-index-str"),
          .cells = *flags.integer("--retro-query-nprobe"),
          .breadth = *flags.integer("--retro-query-ef-search"),
          .hits = *flags.integer("--retro-query-num-neighbors-query"),
          .threads = static_cast<int>(flags.integer("--threads").value_or(0))};
}

std::optional<NeighbourConfig> read_neighbours(const Flags& flags,
                                               const std::optional<RetroConfig>& retro,
                                               Findings& findings) {
  check_project_exists(flags, findings);
  if (!retro || retro->attention_gate == 0 || flags.has("--data-folder") ||
      reads_instructions(flags)) {
    findings.idle_without("pretraining with --retro-add-retriever and a gate above 0",
                          {"--retro-shuffle-neighbors", "--retro-no-verify-neighbor-count"});
    return std::nullopt;
  }
  if (flags.command() != Command::eval) {
    findings.idle_without("a search; training reads what `bevatron retro query` has stored",
                          {"--retro-embedder", "--retro-index-str", "--retro-query-nprobe",
                           "--retro-query-ef-search", "--retro-query-num-neighbors-query"});
  }
  if (!flags.has("--mock-data") && !flags.has(kProject) && flags.command() != Command::plan) {
    findings.missing(kProject,
                     "Retro needs the neighbours that `bevatron retro build` and `query` prepare, "
                     "or --retro-attention-gate 0");
  }
  return NeighbourConfig{.search = search_config(flags),
                         .chunk_length = retro->chunk_length,
                         .neighbours = retro->neighbours,
                         .retrieved_chunks = retro->retrieved_chunks,
                         .mock = flags.has("--mock-data"),
                         .shuffled = flags.has("--retro-shuffle-neighbors"),
                         .verify_count = !flags.has("--retro-no-verify-neighbor-count")};
}

std::unique_ptr<Retriever> open_retriever(const Flags& flags, const Tokenizer& tokenizer,
                                          Backend& backend, const Log& log) {
  if (!flags.has(kProject)) return nullptr;
  const SearchConfig config = search_config(flags);
  auto retriever = std::make_unique<Retriever>(config, tokenizer, backend);
  log.info("retrieving from {} chunks with the index {}", format_count(retriever->table().size()),
           config.index);
  return retriever;
}

}  // namespace bevatron
