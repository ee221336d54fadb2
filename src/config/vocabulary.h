#pragma once

#include <memory>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "config/findings.h"
#include "data/tokenizer.h"

namespace bevatron {

/// Whether any flag names a tokenizer. --vocab-size alone does not.
bool names_tokenizer(const Flags& flags);

/// The tokenizer that the flags name, else the checkpoint's (`saved` may be null), else one that
/// --vocab-size stands in for. Nothing after a problem.
std::optional<TokenizerSpec> read_tokenizer_spec(const Flags& flags, const CheckpointInfo* saved,
                                                 Findings& findings);

struct Vocabulary {
  TokenizerSpec spec;
  std::unique_ptr<Tokenizer> tokenizer;  ///< Null after a problem.
  int64_t size = 0;  ///< The model's: a checkpoint may have more ids than its tokenizer.
  int32_t eod = 0;
  DeclaredIds declared_ids;
  bool assumed = false;  ///< `plan` found no files, so `tokenizer` knows nothing but its size.
};

/// Opens that tokenizer, and checks that the checkpoint has room for its ids.
Vocabulary read_vocabulary(const Flags& given, const CheckpointInfo* saved, Findings& findings);

}  // namespace bevatron
