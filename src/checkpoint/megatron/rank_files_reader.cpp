#include <algorithm>
#include <deque>

#include "checkpoint/folders.h"
#include "checkpoint/megatron/arguments_reader.h"
#include "checkpoint/megatron/optimizer_reader.h"
#include "checkpoint/megatron/reader.h"
#include "checkpoint/megatron/retro.h"
#include "checkpoint/megatron/tensors.h"
#include "checkpoint/megatron/vision.h"

namespace bevatron::megatron {
namespace {

/// One rank's run of layers. With interleaving, a rank has several.
struct Chunk {
  FoundTensors weights;
  FoundTensors means;
  FoundTensors variances;
  FoundTensors masters;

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

  void add_adam_tensors() {
    const std::vector<AdamTensors> states = read_adam_tensors(file_, parameters_);
    for (size_t i = 0; i < states.size(); ++i) {
      const auto& [index, name] = names_[i];
      Chunk& chunk = chunks_[index];
      chunk.means.add(name, TiledMatrix(states[i].mean.matrix(name)));
      chunk.variances.add(name, TiledMatrix(states[i].variance.matrix(name)));
      if (states[i].master) chunk.masters.add(name, TiledMatrix(states[i].master->matrix(name)));
    }
  }

 private:
  std::string next_chunk_key() const { return fmt::format("model{}", chunks_.size()); }

  void add_chunk(const PickleValue& model) {
    const FoundTensors none{file_.root().origin()};
    chunks_.push_back({none, none, none, none});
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
        parameters_.push_back(*tensor);
        names_.emplace_back(chunks_.size() - 1, name);
      }
    }
  }

  TorchFile file_;
  std::vector<Chunk> chunks_;
  std::vector<TorchTensor> parameters_;                // In the file's order, over all chunks.
  std::vector<std::pair<size_t, std::string>> names_;  // The chunk and the name of each.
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

  std::optional<OptimizerProgress> read_optimizer(const Log& log) {
    if (!root().has("optimizer")) return std::nullopt;
    try {
      for (RankFile& file : files_) file.add_adam_tensors();
      return read_optimizer_progress(files_.front().file());
    } catch (const DamagedCheckpoint&) {
      throw;
    } catch (const Error& reason) {
      log.warn("the optimizer state in {} is left out: {}", root().origin(), reason.what());
      return std::nullopt;
    }
  }

  std::vector<ZipRecord> records() const {
    std::vector<ZipRecord> all;
    for (const RankFile& rank : files_) {
      all.insert(all.end(), rank.file().records().begin(), rank.file().records().end());
    }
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
    const bool has_master = with_adam && !chunk.masters.matrices.empty();
    importer.place(tensor, has_master ? chunk.masters.take(tensor) : weights);
    if (!with_adam) continue;
    importer.place(tensor.with_prefix(kAdamMeanPrefix), chunk.means.take(tensor));
    importer.place(tensor.with_prefix(kAdamVariancePrefix), chunk.variances.take(tensor));
  }
  // Copies of the embedding and of the output layer, which Megatron does not load either.
  chunk.weights.matrices.erase("word_embeddings_for_head.weight");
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
  if (info.training) info.training->optimizer = ranks.read_optimizer(log);
  const GptConfig& model = info.model;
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
