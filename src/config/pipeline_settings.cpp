#include "config/pipeline_settings.h"

#include <algorithm>
#include <numeric>

#include "config/pipeline_layout.h"

namespace bevatron {
namespace {

constexpr std::string_view kPipelineRanks = "--pipeline-model-parallel-size";
constexpr std::string_view kFirstLayers = "--decoder-first-pipeline-num-layers";
constexpr std::string_view kLastLayers = "--decoder-last-pipeline-num-layers";
constexpr std::string_view kChunks = "--num-virtual-stages-per-pipeline-rank";
constexpr std::string_view kChunkLayers = "--num-layers-per-virtual-pipeline-stage";
constexpr std::string_view kStageLayout = "--pipeline-model-parallel-layout";
constexpr std::string_view kCountEmbedding = "--account-for-embedding-in-pipeline-split";
constexpr std::string_view kCountLoss = "--account-for-loss-in-pipeline-split";
constexpr std::string_view kLoneEmbedding = "--standalone-embedding-stage";
constexpr std::string_view kGroupSize = "--microbatch-group-size-per-virtual-pipeline-stage";

/// The layer counts that stages have, in any order. Empty if the layers cannot be dealt out.
std::vector<int64_t> stage_sizes(const PipelineSplit& split, int64_t layers, int pp,
                                 Findings& findings) {
  std::vector<int64_t> sizes{split.first_stage_layers, split.last_stage_layers};
  std::erase(sizes, 0);
  if (!sizes.empty() && pp == 1) {
    findings.problem("{} needs a {} above 1",
                     split.first_stage_layers > 0 ? kFirstLayers : kLastLayers, kPipelineRanks);
    return {};
  }
  const int64_t stages = pp - std::ssize(sizes);
  const int64_t rest = layers - split.first_stage_layers - split.last_stage_layers;
  if (stages == 0 ? rest == 0 : rest >= stages && rest % stages == 0) {
    if (stages > 0) sizes.push_back(rest / stages);
    return sizes;
  }
  if (sizes.empty()) {
    findings.problem("--num-layers {} is not a multiple of {} {}; change one, or give {}", layers,
                     kPipelineRanks, pp, kFirstLayers);
  } else {
    findings.problem(
        "after {} and {}, {} of --num-layers {} remain for {} other stages, which need "
        "an equal share of at least one each",
        kFirstLayers, kLastLayers, rest, layers, stages);
  }
  return {};
}

/// Into how many chunks the flags cut ranks of those sizes; 1 if they cannot.
int read_chunk_count(const Flags& flags, const std::vector<int64_t>& sizes, int pp,
                     Findings& findings) {
  int64_t chunks = flags.integer(kChunks).value_or(1);
  if (const auto chunk_layers = flags.integer(kChunkLayers)) {
    if (std::ranges::count(sizes, sizes[0]) != std::ssize(sizes)) {
      findings.problem("{} needs stages of equal size; use {}", kChunkLayers, kChunks);
    } else if (sizes[0] % *chunk_layers != 0) {
      findings.problem("{} {} does not divide a stage's {} layers", kChunkLayers, *chunk_layers,
                       sizes[0]);
    } else {
      chunks = sizes[0] / *chunk_layers;
    }
  }
  const auto uneven = std::ranges::find_if(sizes, [&](int64_t size) { return size % chunks != 0; });
  if (chunks > 1 && pp == 1) {
    findings.problem("{} interleaves a pipeline, so it needs a {} above 1",
                     flags.has(kChunks) ? kChunks : kChunkLayers, kPipelineRanks);
  } else if (uneven != sizes.end()) {
    findings.problem("{} {} does not divide a stage's {} layers", kChunks, chunks, *uneven);
  } else {
    return static_cast<int>(chunks);
  }
  return 1;
}

PipelineSplit split_with_given_ends(const Flags& flags, int64_t layers, int pp,
                                    Findings& findings) {
  PipelineSplit split{.first_stage_layers = flags.integer(kFirstLayers).value_or(0),
                      .last_stage_layers = flags.integer(kLastLayers).value_or(0)};
  const std::vector<int64_t> sizes = stage_sizes(split, layers, pp, findings);
  if (!sizes.empty()) split.chunks_per_rank = read_chunk_count(flags, sizes, pp, findings);
  return split;
}

/// An even split, in which the embedding or the loss takes the place of a layer.
PipelineSplit split_counting_ends(const Flags& flags, int64_t layers, int pp, Findings& findings) {
  const int embedding = flags.has(kCountEmbedding) ? 1 : 0;
  const int loss = flags.has(kCountLoss) ? 1 : 0;
  const int64_t places = layers + embedding + loss;
  if (places % pp != 0) {
    findings.problem(
        "with {}, --num-layers {} counts as {}, which is not a multiple of {} {}; change one, or "
        "give {} instead",
        embedding + loss == 2 ? fmt::format("{} and {}", kCountEmbedding, kCountLoss)
                              : std::string(loss == 1 ? kCountLoss : kCountEmbedding),
        layers, places, kPipelineRanks, pp, kStageLayout);
    return {};
  }
  PipelineSplit split{read_chunk_count(flags, {places / pp}, pp, findings)};
  const int64_t stages = int64_t{pp} * split.chunks_per_rank;
  split.stage_layers.assign(stages, places / stages);
  split.stage_layers.front() -= embedding;
  split.stage_layers.back() -= loss;
  return split;
}

PipelineSplit split_after_first_rank(const Flags& flags, int64_t layers, int pp,
                                     Findings& findings) {
  if (pp == 1) {
    findings.problem("{} needs a {} above 1", kLoneEmbedding, kPipelineRanks);
    return {};
  }
  if (layers % (pp - 1) != 0) {
    findings.problem(
        "{} leaves {} of {} {} for --num-layers {}, which is not a multiple of that; change one, "
        "or give {} instead",
        kLoneEmbedding, pp - 1, kPipelineRanks, pp, layers, kStageLayout);
    return {};
  }
  const int64_t per_rank = layers / (pp - 1);
  PipelineSplit split{read_chunk_count(flags, {per_rank}, pp, findings)};
  for (int stage = 0; stage < pp * split.chunks_per_rank; ++stage)
    split.stage_layers.push_back(stage % pp == 0 ? 0 : per_rank / split.chunks_per_rank);
  return split;
}

PipelineSplit split_as_written(const Flags& flags, const ModelSpec& model, int pp,
                               Findings& findings) {
  const std::string typed = fmt::format("{} '{}'", kStageLayout, flags.text(kStageLayout));
  const auto [stages, fault] = write_out_layout(flags.text(kStageLayout));
  if (!fault.empty()) {
    findings.problem("{} {}", typed, fault);
    return {};
  }
  PipelineSplit split{static_cast<int>(std::ssize(stages) / pp)};
  int64_t depths = 0;
  for (const std::string& stage : stages) {
    split.stage_layers.push_back(std::ranges::count(stage, 't'));
    depths += std::ranges::count(stage, 'm');
  }
  const int64_t layers = std::reduce(split.stage_layers.begin(), split.stage_layers.end());
  if (std::ssize(stages) % pp != 0 || (pp == 1 && stages.size() > 1)) {
    findings.problem("{} has {} stages, so it needs a {} above 1 that divides them, not {}", typed,
                     stages.size(), kPipelineRanks, pp);
  } else if (layers != model.layers) {
    findings.problem("{} has {} layers (t), but --num-layers is {}; make them equal", typed, layers,
                     model.layers);
  } else if (depths != model.look_ahead.depths && flags.command() != Command::eval) {
    findings.problem(
        "{} has {} depths of multi-token prediction (m), but --mtp-num-layers is {}; make them "
        "equal",
        typed, depths, model.look_ahead.depths);
  } else {
    if (std::ranges::count(stages.back(), 'm') < depths)
      findings.note("{}: multi-token prediction (m) runs in the last stage, with the loss", typed);
    return split;
  }
  return {};
}

void check_one_way_to_split(Findings& findings) {
  findings.at_most_one_of({kStageLayout, kChunks, kChunkLayers});
  const Flags& flags = findings.flags();
  findings.at_most_one_of({kStageLayout, kLoneEmbedding,
                           flags.has(kCountEmbedding) ? kCountEmbedding : kCountLoss,
                           flags.has(kFirstLayers) ? kFirstLayers : kLastLayers});
}

PipelineSplit split_by_flags(const Flags& flags, const ModelSpec& model, int pp,
                             Findings& findings) {
  if (flags.has(kStageLayout)) return split_as_written(flags, model, pp, findings);
  if (flags.has(kLoneEmbedding)) return split_after_first_rank(flags, model.layers, pp, findings);
  if (flags.has(kCountEmbedding) || flags.has(kCountLoss))
    return split_counting_ends(flags, model.layers, pp, findings);
  return split_with_given_ends(flags, model.layers, pp, findings);
}

}  // namespace

PipelineSplit read_pipeline(const Flags& flags, const ModelSpec& model, int pp,
                            Findings& findings) {
  check_one_way_to_split(findings);
  if (model.layers == 0) return {};
  PipelineSplit split = split_by_flags(flags, model, pp, findings);
  if (split.chunks_per_rank == 1) {
    findings.idle_without("an interleaved pipeline", {kGroupSize});
  } else if (const auto group = flags.integer(kGroupSize)) {
    if (*group < pp) {
      findings.problem("{} {} cannot fill a pipeline of {} {}; make it at least that", kGroupSize,
                       *group, kPipelineRanks, pp);
    }
    split.microbatch_group = static_cast<int>(*group);
  }
  return split;
}

}  // namespace bevatron
