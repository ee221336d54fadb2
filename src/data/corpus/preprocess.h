#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/log.h"
#include "data/rows/reader.h"
#include "data/tokenizer.h"

namespace bevatron {

/// How files become documents of tokens.
struct CorpusConfig {
  std::vector<std::string> inputs;  ///< As expand_inputs takes them.
  std::vector<std::string> json_keys{"text"};
  std::optional<TextUnit> text_unit;  ///< By default the paragraph, with a warning if one is huge.
  bool append_eod = false;
  bool frames_texts = true;  ///< Whether each text gets the ids of Tokenizer::framing.
  int workers = 0;           ///< 0 uses every core. The output does not depend on it.
};

struct PreprocessConfig : CorpusConfig {
  /// Key K goes to `output_prefix`_K_document.bin and .idx.
  Path output_prefix;
  bool overwrite = false;  ///< Without it, an output that exists must be the one that is made.
};

/// One data set that preprocess() wrote.
struct PreprocessedDataset {
  Path prefix;
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t skipped_empty = 0;
};

/// Tokenizes the inputs into one data set per key, with progress and a summary on `log`. After an
/// error nothing is left behind, and earlier outputs of the same name are untouched.
std::vector<PreprocessedDataset> preprocess(const PreprocessConfig& config,
                                            const Tokenizer& tokenizer, const Log& log);

}  // namespace bevatron
