#include <algorithm>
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

/// One rank's run of layers. With interleaving, a rank has several.
struct Chunk {
  FoundTensors weights;
  std::vector<std::pair<std::string, TorchTensor>> in_order;  ///< The same, as the file has them.
  std::map<std::string, AdamMatrices> states;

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
  void add_states(bool shares_embedding) {
    const PickleFields args = file_.root()["args"];
    std::vector<Chunk*> trained;
    for (Chunk& chunk : chunks_) {
      std::erase_if(chunk.in_order, [&](auto& named) { return !was_trained(named.first, args); });
      if (!chunk.in_order.empty()) trained.push_back(&chunk);
    }
    if (trained.empty()) return;
    if (args.get("use_distributed_optimizer", false)) {
      return add_flat_states(trained, shares_embedding, args);
    }
    std::vector<TorchTensor> parameters;
    for (const Chunk& chunk : chunks_) {
      for (const auto& [name, tensor] : chunk.in_order) parameters.push_back(tensor);
    }
    const std::vector<AdamMatrices> states = read_numbered_state(file_, parameters);
    auto state = states.begin();
    for (Chunk& chunk : chunks_) {
      for (const auto& [name, tensor] : chunk.in_order) chunk.states.emplace(name, *state++);
    }
  }

  void add_records(std::vector<ZipRecord>& all) const {
    all.insert(all.end(), file_.records().begin(), file_.records().end());
    all.insert(all.end(), state_records_.begin(), state_records_.end());
  }

 private:
  void add_flat_states(std::span<Chunk* const> chunks, bool shares_embedding,
                       const PickleFields& args) {
    expect_one_buffer_each(args);
    const Path path = Path(file_.root().origin()).replace_filename("distrib_optim.pt");
    std::vector<StateBuffer> buffers;
    try {
      const TorchFile file = TorchFile::open(path);
      buffers = read_gathered_buffers(file, file.root().value());
      state_records_ = file.records();
    } catch (const DamagedCheckpoint& damage) {
      fail("{}", damage.what());  // The weights are whole without this file.
    }
    if (buffers.size() != chunks.size()) {
      fail("{} has {} buffers for {} runs of layers", path.string(), buffers.size(), chunks.size());
    }
    for (size_t index = 0; index < chunks.size(); ++index) {
      Chunk& chunk = *chunks[index];
      std::vector<FlatParameter> parameters;
      for (const auto& [name, tensor] : chunk.in_order) {
        const bool is_words = name == kEmbeddingName || name == kOutputName || name == kHeadCopy;
        parameters.push_back({chunk.weights.at(name), is_words && shares_embedding});
      }
      const auto states = split_buffer(buffers[index], parameters, args);
      if (!states) fail("{} does not hold the weights of the model beside it", path.string());
      for (size_t i = 0; i < states->size(); ++i) {
        chunk.states.emplace(chunk.in_order[i].first, (*states)[i]);
      }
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
      if (path.size() > 200 || ++visited_ > 100'000) {
        fail<DamagedCheckpoint>("{} holds no model of a known kind", file_.root().origin());
      }
      if (is_buffer(path)) continue;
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

class RankFiles {
 public:
  explicit RankFiles(const Path& folder) {
    if (is_present(folder / "mp_rank_00_model_states.pt")) {
      fail(
          "{} is a DeepSpeed checkpoint, which cannot be read; convert it with "
          "Megatron-DeepSpeed's deepspeed_to_megatron.py first",
          folder.string());
    }
    const bool staged = !is_present(folder / "mp_rank_00");
    const auto open = [&](int64_t tp_rank, int64_t stage) {
      files_.emplace_back(rank_file_in(folder / rank_folder_name(tp_rank, stage, staged)));
    };
    open(0, 0);
    const PickleFields args = root()["args"];
    tp_ = args.get("tensor_model_parallel_size", args.get<int64_t>("model_parallel_size", 1));
    // NVLM's pp_checkpoint_converter.py splits and joins stages, but leaves `args` as they were.
    pp_ = staged ? args.get<int64_t>("pipeline_model_parallel_size", 1) : 1;
    if (staged && pp_ == 1) {
      while (is_present(folder / rank_folder_name(0, pp_, true))) ++pp_;
    }
    if (tp_ < 1 || pp_ < 1 || tp_ > 1 << 12 || pp_ > 1 << 12) {
      fail("{}: its folders do not match the TP {} and PP {} in its args", folder.string(), tp_,
           pp_);
    }
    for (int64_t rank = 1; rank < tp_ * pp_; ++rank) {
      open(rank % tp_, rank / tp_);
      if (files_.back().chunks().size() != files_.front().chunks().size()) {
        fail("{} has another number of model chunks than the first rank's file",
             files_.back().file().root().origin());
      }
    }
  }

  PickleFields root() const { return files_.front().file().root(); }
  int64_t tp() const { return tp_; }
  /// The pipeline's runs of layers in model order, which goes round the stages when interleaved.
  int64_t run_count() { return pp_ * std::ssize(files_.front().chunks()); }
  Chunk& chunk(int64_t run, int64_t tp_rank) {
    return files_[run % pp_ * tp_ + tp_rank].chunks()[run / pp_];
  }

  OptimizerProgress read_optimizer(const ModelSpec& model) {
    expect_plain_adam(root()["args"]);
    for (RankFile& file : files_) file.add_states(model.tied_output && pp_ > 1);
    return read_optimizer_progress(root(), find_optimizer_parts(files_.front().file(), root()));
  }

  std::vector<ZipRecord> records() const {
    std::vector<ZipRecord> all;
    for (const RankFile& rank : files_) rank.add_records(all);
    return all;
  }

 private:
  std::deque<RankFile> files_;  // The tensor-parallel rank varies fastest.
  int64_t tp_ = 1;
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
  const TensorEvidence evidence{ranks.chunk(0, 0).weights, ranks.chunk(runs - 1, 0).weights,
                                ranks.tp()};
  CheckpointInfo info = read_info(ranks.root(), evidence, folder, log);
  if (ranks.root().has("optimizer")) {
    add_optimizer(info, [&] { return ranks.read_optimizer(info.model); });
  }
  const ModelSpec& model = info.model;
  if (model.kv_groups % ranks.tp() != 0) {
    fail("{} splits {} key-value heads over TP {}, which is not supported", folder.string(),
         model.kv_groups, ranks.tp());
  }

  std::vector<ModelSlice> slices;
  int64_t layers = 0;
  for (int64_t run = 0; run < runs; ++run) {
    slices.push_back({.tp = ranks.tp(),
                      .first_layer = layers,
                      .layers = ranks.chunk(run, 0).layer_count(),
                      .has_embedding = run == 0,
                      .has_head = run == runs - 1,
                      .padded_vocab = evidence.first.at(kEmbeddingName).shape().rows * ranks.tp()});
    layers += slices.back().layers;
  }
  if (layers != model.layers) {
    fail("{} holds {} layers, but its args say {}", folder.string(), layers, model.layers);
  }

  Importer importer(info);
  for (int64_t run = 0; run < runs; ++run) {
    for (ModelSlice slice = slices[run]; slice.tp_rank < slice.tp; ++slice.tp_rank) {
      Chunk& chunk = ranks.chunk(run, slice.tp_rank);
      std::vector<Parameter> parameters = slice_parameters(model, slice);
      if (run == 0) add_found_vision(parameters, model, slice, chunk.weights);
      import_chunk(chunk, parameters, info.training && info.training->optimizer, importer);
    }
  }
  return std::move(importer).finish(ranks.records());
}

}  // namespace bevatron::megatron
