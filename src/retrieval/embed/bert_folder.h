#pragma once

#include <map>
#include <string>

#include "formats/foreign/file_matrix.h"
#include "ops/options.h"

namespace bevatron::retrieval {

/// How the last states of a text become one vector.
enum class Pooling {
  automatic,  ///< As a sentence-transformers folder says, and otherwise `words`.
  words,      ///< Their mean without [CLS] and [SEP], as in Megatron.
  mean,
  cls,
};

struct BertConfig {
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t mlp_width = 0;
  int64_t vocab_size = 0;
  int64_t max_positions = 0;
  int64_t token_types = 0;  ///< DistilBERT has none.
  Activation activation = Activation::gelu_erf;
  double norm_epsilon = 1e-12;
  Pooling pooling = Pooling::words;  ///< Never automatic.
  bool unit_length = false;
};

/// A BERT or DistilBERT model as transformers saves it, with or without a head.
class BertFolder {
 public:
  BertFolder(const Path& folder, Pooling pooling);

  const Path& path() const { return path_; }
  const BertConfig& config() const { return config_; }
  const Path& weights_file() const { return weights_file_; }

  /// Fills the host tensor `into` with what our layers call `name`, such as
  /// "layers.0.attention.query.weight".
  void read(std::string_view name, const Tensor& into) const;

 private:
  void find_weights();
  void add_weight(std::string name, const FileMatrix& matrix);

  Path path_;
  bool distilled_ = false;
  BertConfig config_;
  Path weights_file_;
  std::map<std::string, FileMatrix> weights_;
};

}  // namespace bevatron::retrieval
