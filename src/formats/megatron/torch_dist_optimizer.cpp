#include "formats/megatron/torch_dist_optimizer.h"

#include <algorithm>
#include <array>

#include "formats/megatron/flat_state.h"
#include "formats/megatron/tensors.h"
#include "formats/megatron/torch_dist_tensors.h"

namespace bevatron::megatron {
namespace {

/// What begins the keys of each optimizer in a chain; a single one has no prefix.
std::vector<std::string> chain_prefixes(const DistributedCheckpoint& stored) {
  std::vector<std::string> prefixes;
  while (stored.has_prefix(fmt::format("chained_{}.", prefixes.size()))) {
    prefixes.push_back(fmt::format("chained_{}.", prefixes.size()));
  }
  return prefixes.empty() ? std::vector<std::string>{""} : prefixes;
}

std::string rank_prefix(const std::string& chain, int64_t rank) {
  return fmt::format("{}optimizer.distributed.dp_group_idx_{}.", chain, rank);
}

/// Megatron saves an object as a list of one.
const PickleValue& only_item(const TorchFile& file) {
  const PickleValue& list = file.root().value();
  if (list.items.size() != 1) fail("{} holds an object of an unknown form", file.root().origin());
  return *list.items.front();
}

std::optional<TorchFile> open_object(DistributedCheckpoint& stored, const std::string& key) {
  return stored.object(key + "/shard_0_1");
}

/// One kind of state, such as exp_avg, for all parameters.
FoundTensors find_named_state(DistributedCheckpoint& stored, std::string_view kind,
                              const std::string& origin) {
  FoundTensors found{fmt::format("the {} of {}", kind, origin)};
  const std::vector<std::string> chains = chain_prefixes(stored);
  for (const std::string& name : stored.tensor_names()) {
    if (is_optimizer_key(name)) continue;
    std::optional<DistributedCheckpoint::Array> state;
    for (const std::string& chain : chains) {
      const std::string key = fmt::format("{}optimizer.state.{}.{}", chain, kind, name);
      if (!stored.has_tensor(key)) continue;
      if (state) fail("several optimizers hold state for {}", name);
      state = stored.tensor(key);
    }
    if (!state) continue;
    if (state->dims.size() == stored.dims(name).size() + 1) {
      add_flattened_array(found, name, *state, stored.dims(name));
    } else {
      add_array(found, name, *state);
    }
  }
  return found;
}

/// The plain optimizer, and the shardings fully_sharded_model_space and fully_reshardable.
std::vector<ParameterState> read_named_states(DistributedCheckpoint& stored,
                                              const PickleFields& args, const SavedModel& model) {
  const std::string& origin = model.weights.origin;
  FoundTensors means = find_named_state(stored, "exp_avg", origin);
  FoundTensors variances = find_named_state(stored, "exp_avg_sq", origin);
  FoundTensors masters = find_named_state(stored, "fp32_param", origin);
  if (masters.matrices.empty()) masters = find_named_state(stored, "param", origin);
  const bool has_masters = !masters.matrices.empty();
  const bool comparable = has_masters && !args.get("fp8_param_gather", false);

  std::vector<ParameterState> states;
  for (const ForeignTensor& tensor : model.tensors) {
    if (!was_trained(tensor.name, args)) continue;
    AdamMatrices matrices{means.take(tensor), variances.take(tensor)};
    if (has_masters) matrices.master = masters.take(tensor);
    if (comparable && !is_master_of(*matrices.master, model.weights.at(tensor.name))) {
      fail(
          "its master weights for {} are not the model's, as happens where Megatron 0.16 saves "
          "several buckets with --dist-ckpt-optim-fully-reshardable",
          tensor.name);
    }
    states.push_back({tensor, std::move(matrices)});
  }
  return states;
}

/// A bucket's array is one row or, before Megatron 0.14, a row for each data-parallel rank.
FlatValues read_bucket_values(DistributedCheckpoint& stored, const std::string& key) {
  if (!stored.has_tensor(key)) fail("it lacks {}", key);
  const DistributedCheckpoint::Array array = stored.tensor(key);
  if (array.dims.empty() || array.dims.size() > 2) fail("{} is no flat buffer", key);
  FlatValues values;
  for (const auto& [origin, run] : array.chunks) {
    values.add(origin.back() + (origin.size() == 2 ? origin[0] * array.dims[1] : 0), run);
  }
  return values;
}

/// The shardings dp_reshardable and fully_sharded_bucket_space. For each buffer, `sizes` maps its
/// types to the sizes of its buckets.
std::vector<StateBuffer> read_bucket_buffers(DistributedCheckpoint& stored,
                                             const std::string& prefix, const PickleValue& sizes) {
  std::vector<StateBuffer> buffers;
  for (const PickleValue* by_dtype : sizes.items) {
    if (by_dtype->entries.size() != 1) fail("a buffer of {} has several types", prefix);
    const PickleValue* list = by_dtype->entries.front().second;
    // The key goes on with the types of the parameters and the gradients.
    const auto first = stored.first_tensor(fmt::format("{}gbuf_idx_{}.", prefix, buffers.size()));
    if (!first) fail("it lacks buffer {} of {}", buffers.size(), prefix);
    const std::string stem = first->substr(0, first->find(".bucket_idx_"));
    StateBuffer& buffer = buffers.emplace_back();
    for (const int64_t size : list->integers().value_or(std::vector<int64_t>())) {
      const std::string key = fmt::format("{}.bucket_idx_{}.", stem, buffer.buckets.size());
      StateBucket bucket{size, read_bucket_values(stored, key + "exp_avg"),
                         read_bucket_values(stored, key + "exp_avg_sq"),
                         read_bucket_values(stored, key + "param")};
      if (size < 1 || size > element_count(stored.dims(key + "param"))) {
        fail("{}param cannot hold {} values", key, size);
      }
      buffer.buckets.push_back(std::move(bucket));
    }
  }
  return buffers;
}

/// One buffer for each of the rank's runs of layers.
std::vector<StateBuffer> read_rank_buffers(DistributedCheckpoint& stored,
                                           std::span<const std::string> chains, int64_t rank) {
  std::vector<StateBuffer> buffers;
  for (const std::string& chain : chains) {
    const std::string prefix = rank_prefix(chain, rank);
    std::vector<StateBuffer> more;
    if (const auto gathered = open_object(stored, prefix + "param_state")) {
      more = read_gathered_buffers(*gathered, std::array{&only_item(*gathered)});
    } else if (const auto sizes = open_object(stored, prefix + "per_bucket_numel_unpadded")) {
      more = read_bucket_buffers(stored, prefix, only_item(*sizes));
    } else {
      fail("it has no state for model-parallel rank {}", rank);
    }
    std::ranges::move(more, std::back_inserter(buffers));
  }
  return buffers;
}

/// Matches the flat buffers to parts of the model. The folder does not say which layers a rank
/// had, or in what order their parameters were, so the buffer's master weights must show both.
class BufferMatcher {
 public:
  BufferMatcher(const SavedModel& model, const PickleFields& args)
      : model_(model.config), args_(args), weights_({.model = model.config}) {
    for (const ForeignTensor& tensor : model.tensors) {
      weights_.place(tensor, model.weights.at(tensor.name));
    }
  }

  std::vector<Parameter> held(const ModelSlice& slice, Holding holding) const {
    std::vector<Parameter> parameters = found_parameters(model_, slice);
    std::erase_if(parameters, [&](const Parameter& parameter) {
      return !holds(holding, parameter.tensor.name) || !was_trained(parameter.tensor.name, args_);
    });
    return parameters;
  }

  /// Whether `buffer` is that of `slice`. If so, its states are kept.
  bool match(const StateBuffer& buffer, ModelSlice slice, Holding holding) {
    for (const LayerKind kind : {LayerKind::transformer_engine, LayerKind::local}) {
      slice.layer_kind = kind;
      const std::vector<Parameter> parameters = held(slice, holding);
      const bool staged = !slice.has_embedding || !slice.has_head;
      std::vector<FlatParameter> flat;
      for (const auto& [tensor, duplicate] : parameters) {
        const bool is_words = tensor.name == kEmbeddingName || tensor.name == kOutputName;
        flat.push_back({weights_.view(tensor), is_words && staged && model_.tied_output});
      }
      auto found = split_buffer(buffer, flat, args_);
      if (!found) continue;
      for (size_t i = 0; i < parameters.size(); ++i) {
        if (parameters[i].duplicate) continue;
        states_.push_back({parameters[i].tensor, std::move((*found)[i])});
      }
      return true;
    }
    return false;
  }

  /// Sets the layers of `slice` to those that `buffer` has, if it is that of such a slice.
  bool match_layers(const StateBuffer& buffer, ModelSlice& slice, Holding holding) {
    slice.layers = model_.layers - slice.first_layer;
    if (slice.has_head) return match(buffer, slice, holding);
    for (; slice.layers >= 0; --slice.layers) {
      int64_t elements = 0;
      for (const Parameter& parameter : held(slice, holding)) {
        elements += parameter.tensor.shape.count();
      }
      if (elements > buffer.size()) continue;
      if (match(buffer, slice, holding)) return true;
      if (elements < buffer.size() / 4) break;  // Padding cannot explain the rest.
    }
    return false;
  }

  std::vector<ParameterState> states() && { return std::move(states_); }

 private:
  const ModelSpec& model_;
  const PickleFields& args_;
  Importer weights_;
  std::vector<ParameterState> states_;
};

/// `runs` are the pipeline's runs of layers, in model order.
void match_experts(DistributedCheckpoint& stored, const std::string& chain,
                   std::span<const ModelSlice> runs, int64_t pp, BufferMatcher& matcher) {
  const int64_t stage_ranks = runs.front().grid.expert_ranks();
  for (int64_t rank = 0; rank < stage_ranks * pp; ++rank) {
    std::vector<ModelSlice> slices;
    for (int64_t run = rank / stage_ranks; run < std::ssize(runs); run += pp) {
      ModelSlice slice = runs[run];
      slice.rank = rank % stage_ranks;
      if (!matcher.held(slice, Holding::experts).empty()) slices.push_back(slice);
    }
    if (slices.empty()) continue;
    const auto match = [&](const StateBuffer& buffer, const ModelSlice& slice) {
      return matcher.match(buffer, slice, Holding::experts);
    };
    if (std::ranges::equal(read_rank_buffers(stored, {&chain, 1}, rank), slices, match)) continue;
    fail("the flat buffers of expert-parallel rank {} do not hold its experts' weights", rank);
  }
}

/// Flat buffers have no names, so they are matched with stages that each hold something, and of
/// which the last has all that follows the layers.
std::string_view remark_on_stages(const PickleFields& args) {
  const bool laid_out = !args.get<std::string>("pipeline_model_parallel_layout", "").empty();
  return laid_out ? "; they cannot be read if `pipeline_model_parallel_layout` has an empty stage, "
                    "or parts the last layer from multi-token prediction and the loss"
                  : "";
}

std::vector<ParameterState> read_flat_states(DistributedCheckpoint& stored,
                                             const PickleFields& args, const SavedModel& model) {
  const ModelSpec& config = model.config;
  if (config.vision || config.retro) {
    fail(
        "it is in the flat buffers of the distributed optimizer, which torch_dist folders of "
        "image and Retro models do not explain");
  }
  expect_one_buffer_each(args);
  const StageGrid grid = read_grid(args);
  const int64_t tp = grid.tp;
  const auto pp = args.get<int64_t>("pipeline_model_parallel_size", 1);
  if (pp < 1 || pp > 1 << 12 || config.kv_groups % tp != 0) {
    fail("it splits {} key-value heads over TP {} and PP {}", config.kv_groups, tp, pp);
  }
  const std::vector<std::string> chains = chain_prefixes(stored);
  const bool apart = has_experts_apart(grid, chains.size());
  if (config.mixture.experts % grid.ep != 0 || config.mixture.width % grid.expert_tp != 0 ||
      (grid.ep > 1 && !apart)) {
    fail("it does not fit its `expert_model_parallel_size` and `expert_tensor_parallel_size`");
  }
  const Holding holding = apart ? Holding::dense : Holding::all;
  std::vector<std::vector<StateBuffer>> ranks;  // The tensor-parallel rank varies fastest.
  for (int64_t rank = 0; rank < tp * pp; ++rank) {
    ranks.push_back(
        read_rank_buffers(stored, std::span(chains).first(chains.size() - (apart ? 1 : 0)), rank));
    if (ranks.back().empty() || ranks.back().size() != ranks.front().size()) {
      fail("its ranks have unequal numbers of buffers{}", remark_on_stages(args));
    }
  }

  BufferMatcher matcher(model, args);
  const int64_t runs = pp * std::ssize(ranks.front());
  ModelSlice slice{.grid = grid,
                   .padded_vocab = config.vocab_size,
                   .grouped_experts = args.get("moe_grouped_gemm", false)};
  std::vector<ModelSlice> slices;
  for (int64_t run = 0; run < runs; ++run) {
    slice.first_layer += slice.layers;
    slice.has_embedding = run == 0;
    slice.has_head = run == runs - 1;
    for (slice.rank = 0; slice.rank < tp; ++slice.rank) {
      const int64_t rank = run % pp * tp + slice.rank;
      const StateBuffer& buffer = ranks[rank][run / pp];
      if (slice.rank == 0 ? matcher.match_layers(buffer, slice, holding)
                          : matcher.match(buffer, slice, holding)) {
        continue;
      }
      fail("the flat buffer of model-parallel rank {} does not hold the model's weights{}", rank,
           remark_on_stages(args));
    }
    slices.push_back(slice);
  }
  if (apart) match_experts(stored, chains.back(), slices, pp, matcher);
  return std::move(matcher).states();
}

}  // namespace

bool is_optimizer_key(std::string_view key) {
  return key.starts_with("optimizer.") || key.starts_with("chained_");
}

SavedOptimizer read_saved_optimizer(DistributedCheckpoint& stored, const TorchFile& common,
                                    const PickleFields& root, const SavedModel& model) {
  const PickleFields args = root["args"];
  expect_plain_adam(args);
  const std::string prefix = rank_prefix(chain_prefixes(stored).front(), 0);
  const auto adam = open_object(stored, prefix + "optimizer");
  if (!adam) {
    return {read_optimizer_progress(root, find_optimizer_parts(common, root)),
            read_named_states(stored, args, model)};
  }
  OptimizerParts parts{{&*adam, &only_item(*adam)}};
  const auto scaler = open_object(stored, prefix + "grad_scaler");
  if (scaler) parts.scaler = {&*scaler, &only_item(*scaler)};
  return {read_optimizer_progress(root, parts), read_flat_states(stored, args, model)};
}

}  // namespace bevatron::megatron
