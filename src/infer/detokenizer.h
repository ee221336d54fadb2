#pragma once

#include <string>

#include "data/tokenizer.h"

namespace bevatron {

/// Turns ids into text as they come. Every piece is valid UTF-8: a character that spans tokens is
/// held back until it is whole, and bytes that make none become U+FFFD.
class Detokenizer {
 public:
  explicit Detokenizer(const Tokenizer& tokenizer) : tokenizer_(&tokenizer) {}

  std::string add(int32_t id);
  /// What is still held back, at the end of a text.
  std::string finish();

 private:
  const Tokenizer* tokenizer_;
  std::string held_;
};

}  // namespace bevatron
