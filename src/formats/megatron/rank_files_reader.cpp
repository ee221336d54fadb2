#include <algorithm>
#include <array>
#include <deque>

#include "checkpoint/folders.h"
#include "formats/megatron/arguments_reader.h"
#include "formats/megatron/flat_state.h"
#include "formats/megatron/reader.h"
#include "formats/megatron/retro.h"
#include "formats/megatron/tensors.h"
#include "formats/megatron/vision.h"

namespace bevatron::megatron {
namespace {

/// What a legacy model calls the last stage's copy of a tied embedding.
constexpr const char* kHeadCopy = "word_embeddings_for_head.weight";
/// Of a model's dicts. An expert has up to six, and a model up to 131,072 experts.
constexpr int64_t kMaxEntries = 1'000'000;

using OrderedTensors = std::vector<std::pair<std::string, TorchTensor>>;

/// One rank's run of layers. With interleaving, a rank has several.
struct Chunk {
  FoundTensors weights;
  OrderedTensors in_order;  ///< The same, as the file has them.
  std::map<std::string, AdamMatrices> states;

  OrderedTensors held(Holding holding) const {
    OrderedTensors part = in_order;
    std::erase_if(part, [&](const auto& named) { return !holds(holding, named.first); });
    return part;
  }

  bool has_module(std::string_view prefix) const {
    return std::ranges::any_of(weights.matrices,
                               [&](const auto& named) { return named.first.starts_with(prefix); });
  }

  int64_t layer_count() const {
    int64_t count = 0;
    for (const auto& [name, matrix] : weights.matrices) {
      const auto within = split_layer_name(name, kLayerPrefix);
      if (within) count = std::max(count, within->layer + 1);
    }
    return count;
  }
};

/// A model_optim_rng.pt.
class RankFile {
 public:
  explicit RankFile(const Path& path) : file_(TorchFile::open(path)) {
    const PickleFields root = file_.root();
    if (root.has("model") || !root.has("model0")) add_chunk(root["model"].value());
    while (root.has(next_chunk_key())) add_chunk(root[next_chunk_key()].value());
  }

  const TorchFile& file() const { return file_; }
  std::vector<Chunk>& chunks() { return chunks_; }

  /// `shares_embedding` tells whether two pipeline stages hold it.
  void add_states(bool shares_embedding, const StageGrid& grid, int64_t rank) {
    const PickleFields args = file_.root()["args"];
    bool trains = false;
    for (Chunk& chunk : chunks_) {
      std::erase_if(chunk.in_order, [&](auto& named) { return !was_trained(named.first, args); });
      trains |= !chunk.in_order.empty();
    }
    if (!trains) return;
    const bool flat = args.get("use_distributed_optimizer", false);
    if (flat) expect_one_buffer_each(args);
    const std::optional<TorchFile> gathered = flat ? std::optional(open_gathered()) : std::nullopt;
    const auto add = [&](Links links, Holding holding) {
      if (!gathered) return add_numbered_states(*links.front(), holding);
      add_flat_states(*gathered, links, holding, shares_embedding);
    };
    const PickleValue& chain = (gathered ? gathered->root() : file_.root()["optimizer"]).value();
    const std::vector<const PickleValue*> links =
        chain.items.empty() ? std::vector{&chain} : chain.items;
    if (!has_experts_apart(grid, links.size())) return add(links, Holding::all);
    if (rank < grid.tp) add(Links(links).first(links.size() - 1), Holding::dense);
    if (rank < grid.expert_ranks()) add(Links(links).last(1), Holding::experts);
  }

  void add_records(std::vector<ZipRecord>& all) const {
    all.insert(all.end(), file_.records().begin(), file_.records().end());
    all.insert(all.end(), state_records_.begin(), state_records_.end());
  }

 private:
  using Links = std::span<const PickleValue* const>;

  void add_numbered_states(const PickleValue& link, Holding holding) {
    std::vector<TorchTensor> parameters;
    for (const Chunk& chunk : chunks_) {
      for (const auto& [name, tensor] : chunk.held(holding)) parameters.push_back(tensor);
    }
    if (parameters.empty()) return;
    const std::vector<AdamMatrices> states = read_numbered_state(file_, link, parameters);
    auto state = states.begin();
    for (Chunk& chunk : chunks_) {
      for (const auto& [name, tensor] : chunk.held(holding)) chunk.states.emplace(name, *state++);
    }
  }

  TorchFile open_gathered() {
    try {
      TorchFile file =
          TorchFile::open(Path(file_.root().origin()).replace_filename("distrib_optim.pt"));
      state_records_ = file.records();
      return file;
    } catch (const DamagedCheckpoint& damage) {
      fail("{}", damage.what());  // The weights are whole without this file.
    }
  }

  void add_flat_states(const TorchFile& file, Links links, Holding holding, bool shares_embedding) {
    const std::string path = file.root().origin();
    std::vector<Chunk*> chunks;
    for (Chunk& chunk : chunks_) {
      if (!chunk.held(holding).empty()) chunks.push_back(&chunk);
    }
    if (chunks.empty()) return;
    std::vector<StateBuffer> buffers;
    try {
      buffers = read_gathered_buffers(file, links);
    } catch (const DamagedCheckpoint& damage) {
      fail("{}", damage.what());
    }
    if (buffers.size() != chunks.size()) {
      fail("{} has {} buffers for {} runs of layers", path, buffers.size(), chunks.size());
    }
    for (size_t index = 0; index < chunks.size(); ++index) {
      Chunk& chunk = *chunks[index];
      const OrderedTensors held = chunk.held(holding);
      std::vector<FlatParameter> parameters;
      for (const auto& [name, tensor] : held) {
        const bool is_words = name == kEmbeddingName || name == kOutputName || name == kHeadCopy;
        parameters.push_back({chunk.weights.at(name), is_words && shares_embedding});
      }
      const auto states = split_buffer(buffers[index], parameters, file_.root()["args"]);
      if (!states) fail("{} does not hold the weights of the model beside it", path);
      for (size_t i = 0; i < states->size(); ++i) chunk.states.emplace(held[i].first, (*states)[i]);
    }
  }

  std::string next_chunk_key() const { return fmt::format("model{}", chunks_.size()); }

  void add_chunk(const PickleValue& model) {
    chunks_.push_back({FoundTensors{file_.root().origin()}});
    add_tensors(model, "");
  }

  /// Legacy models nest dicts, which a damaged file could make endless.
  void add_tensors(const PickleValue& dict, const std::string& prefix) {
    for (const auto& [key, value] : dict.entries) {
      const std::string path = prefix + key->text;
      if (path.size() > 200 || ++visited_ > kMaxEntries) {
        fail<DamagedCheckpoint>("{} holds no model of a known kind", file_.root().origin());
      }
      const auto newer = newer_name(path);  // Our exports have both names.
      if (is_dispensable(path) || (newer && dict.find(*newer) != nullptr)) continue;
      const auto tensor = file_.tensor(*value, path);
      if (!tensor) {
        add_tensors(*value, path + ".");
      } else if (element_count(tensor->dims) > 0) {  // Transformer Engine's absent bias is empty.
        const std::string name =
            core_name(prefix + with_cross_attention_norm_named(key->text, dict));
        chunks_.back().weights.add(name, TiledMatrix(tensor->matrix(path)));
        chunks_.back().in_order.emplace_back(name, *tensor);
      }
    }
  }

  TorchFile file_;
  std::vector<Chunk> chunks_;
  std::vector<ZipRecord> state_records_;
  int64_t visited_ = 0;
};

Path rank_file_in(const Path& folder) {
  const Path converted = folder / "model_rng.pt";  // Pai's converter
  const Path usual = folder / "model_optim_rng.pt";
  return !is_present(usual) && is_present(converted) ? converted : usual;
}

/// With neither, one or both of a pipeline and sets of experts.
constexpr std::array kFirstFolders{"mp_rank_00", "mp_rank_00_000", "mp_rank_00_000_000"};

class RankFiles {
 public:
  explicit RankFiles(const Path& folder) {
    if (is_present(folder / "mp_rank_00_model_states.pt")) {
      fail(
          "{} is a DeepSpeed checkpoint, which cannot be read; convert it with "
          "Megatron-DeepSpeed's deepspeed_to_megatron.py first",
          folder.string());
    }
    const auto* first = std::ranges::find_if(
        kFirstFolders, [&](const char* name) { return is_present(folder / name); });
    const Path first_folder = folder / (first == kFirstFolders.end() ? kFirstFolders[1] : *first);
    files_.emplace_back(rank_file_in(first_folder));
    const PickleFields args = root()["args"];
    grid_ = read_grid(args);
    if (grid_.tp % grid_.expert_tp != 0) {
      fail(
          "{} has an `expert_tensor_parallel_size` of {} beside TP {}, so several ranks saved to "
          "one file; only --ckpt-format torch_dist can hold that",
          folder.string(), grid_.expert_tp, grid_.tp);
    }
    const bool staged = first_folder.filename() != grid_.folder_name(0, 0, false);
    // NVLM's pp_checkpoint_converter.py splits and joins stages, but leaves `args` as they were.
    pp_ = staged ? args.get<int64_t>("pipeline_model_parallel_size", 1) : 1;
    if (staged && pp_ == 1) {
      while (is_present(folder / grid_.folder_name(0, pp_, true))) ++pp_;
    }
    if (pp_ < 1 || pp_ > 1 << 12) {
      fail("{}: its folders do not match the PP {} in its args", folder.string(), pp_);
    }
    for (int64_t rank = 1; rank < stage_ranks() * pp_; ++rank) {
      files_.emplace_back(rank_file_in(
          folder / grid_.folder_name(rank % stage_ranks(), rank / stage_ranks(), staged)));
      if (files_.back().chunks().size() != files_.front().chunks().size()) {
        fail("{} has another number of model chunks than the first rank's file",
             files_.back().file().root().origin());
      }
    }
  }

  PickleFields root() const { return files_.front().file().root(); }
  const StageGrid& grid() const { return grid_; }
  /// Those of a stage's ranks that together hold all of it.
  int64_t stage_ranks() const { return std::max(grid_.tp, grid_.expert_ranks()); }
  /// The pipeline's runs of layers in model order, which goes round the stages when interleaved.
  int64_t run_count() { return pp_ * std::ssize(files_.front().chunks()); }
  Chunk& chunk(int64_t run, int64_t rank) {
    return files_[run % pp_ * stage_ranks() + rank].chunks()[run / pp_];
  }

  OptimizerProgress read_optimizer(const ModelSpec& model) {
    expect_plain_adam(root()["args"]);
    for (int64_t rank = 0; rank < std::ssize(files_); ++rank)
      files_[rank].add_states(model.tied_output && pp_ > 1, grid_, rank % stage_ranks());
    return read_optimizer_progress(root(), find_optimizer_parts(files_.front().file(), root()));
  }

  std::vector<ZipRecord> records() const {
    std::vector<ZipRecord> all;
    for (const RankFile& rank : files_) rank.add_records(all);
    return all;
  }

 private:
  std::deque<RankFile> files_;  // Stage after stage.
  StageGrid grid_;
  int64_t pp_ = 1;
};

void import_chunk(Chunk& chunk, const std::vector<Parameter>& parameters, bool with_adam,
                  Importer& importer) {
  for (const auto& [tensor, duplicate] : parameters) {
    if (duplicate && tensor.name == kOutputName) {
      chunk.weights.matrices.erase(tensor.name);  // Legacy models have another name for it.
      continue;
    }
    const TiledMatrix weights = chunk.weights.take(tensor);
    if (duplicate) continue;
    const auto state = chunk.states.find(tensor.name);
    place_parameter(importer, tensor, weights,
                    with_adam && state != chunk.states.end() ? &state->second : nullptr);
  }
  // Copies of the embedding and of the output layer, which Megatron does not load either.
  chunk.weights.matrices.erase(kHeadCopy);
  chunk.weights.matrices.erase("lm_head.weight");
  chunk.weights.expect_none_left();
}

}  // namespace

std::unique_ptr<Checkpoint> open_rank_files(const Path& folder, const Log& log) {
  RankFiles ranks(folder);
  const int64_t runs = ranks.run_count();
  const StageGrid& grid = ranks.grid();
  TensorEvidence evidence{.grid = grid};
  for (int64_t run = 0; run < runs; ++run) evidence.runs.push_back(&ranks.chunk(run, 0).weights);
  CheckpointInfo info = read_info(ranks.root(), evidence, folder, log);
  if (ranks.root().has("optimizer")) {
    add_optimizer(info, [&] { return ranks.read_optimizer(info.model); });
  }
  const ModelSpec& model = info.model;
  if (model.kv_groups % grid.tp != 0) {
    fail("{} splits {} key-value heads over TP {}, which is not supported", folder.string(),
         model.kv_groups, grid.tp);
  }
  if (model.mixture.experts % grid.ep != 0) {
    fail("{}: `expert_model_parallel_size` {} does not divide its {} experts", folder.string(),
         grid.ep, model.mixture.experts);
  }
  // Under their core_name(), the kinds of layers differ only in whether they split this matrix.
  const bool splits_latents =
      model.latent && evidence.shape("self_attention.linear_kv_down_proj.weight").rows <
                          model.latent->key_value_rank + model.latent->rotary_size;

  // With multi-token prediction the final norm follows the last layer, wherever a layout puts it.
  const auto run_with = [&](std::string_view module) {
    int64_t run = 0;
    while (run < runs - 1 && !ranks.chunk(run, 0).has_module(module)) ++run;
    return run;
  };
  const int64_t final_norm_run = run_with("decoder.final_layernorm.");
  const int64_t look_ahead_run = run_with(kMtpPrefix);

  std::vector<ModelSlice> slices;
  int64_t layers = 0;
  for (int64_t run = 0; run < runs; ++run) {
    slices.push_back(
        {.grid = grid,
         .first_layer = layers,
         .layers = ranks.chunk(run, 0).layer_count(),
         .has_embedding = run == 0,
         .has_head = run == runs - 1,
         .padded_vocab = evidence.first().at(kEmbeddingName).shape().rows * grid.tp,
         .layer_kind = splits_latents ? LayerKind::local : LayerKind::transformer_engine,
         .has_final_norm = run == final_norm_run,
         .has_look_ahead = run == look_ahead_run});
    layers += slices.back().layers;
  }
  if (layers != model.layers) {
    fail("{} holds {} layers, but its args say {}", folder.string(), layers, model.layers);
  }

  Importer importer(info);
  for (int64_t run = 0; run < runs; ++run) {
    for (ModelSlice slice = slices[run]; slice.rank < ranks.stage_ranks(); ++slice.rank) {
      Chunk& chunk = ranks.chunk(run, slice.rank);
      std::vector<Parameter> parameters = found_parameters(model, slice);
      if (run == 0) add_found_vision(parameters, model, slice, chunk.weights);
      import_chunk(chunk, parameters, info.training && info.training->optimizer, importer);
    }
  }
  return std::move(importer).finish(ranks.records());
}

}  // namespace bevatron::megatron
