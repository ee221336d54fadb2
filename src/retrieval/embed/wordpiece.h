#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/files.h"
#include "retrieval/embed/words.h"

namespace bevatron::retrieval {

/// BERT's tokenizer, as transformers runs it.
class WordPiece {
 public:
  /// From the tokenizer.json or vocab.txt of a Hugging Face folder.
  explicit WordPiece(const Path& folder);

  /// [CLS], as many of the text's ids as fit into `max_length`, and [SEP].
  std::vector<int32_t> encode(std::string_view text, int64_t max_length) const;

  /// One more than the largest id.
  int64_t id_limit() const { return id_limit_; }

 private:
  void read_description(const Path& file);
  void read_list(const Path& file);
  void read_options(const Path& file);
  void add(std::string piece, int64_t id);
  void encode_word(std::string_view word, std::vector<int32_t>& ids) const;

  WordRules rules_;
  std::unordered_map<std::string, int32_t> ids_;
  int64_t id_limit_ = 0;
};

}  // namespace bevatron::retrieval
