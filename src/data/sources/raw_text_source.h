#pragma once

#include "data/corpus/preprocess.h"
#include "data/sources/data_source.h"

namespace bevatron {

/// Files of text that `eval` tokenizes as it starts.
struct RawTextConfig {
  CorpusConfig corpus;
  TokenizerSpec tokenizer;
  /// Shares of the documents. Without it all are measured.
  std::optional<PerPart<double>> split;
  /// The splits that a folder is asked for: the first that it has, or else the last.
  std::vector<Part> folder_parts;
};

/// Its whole parts are those that `preprocess` would make of all the inputs. Nothing trains on it.
std::shared_ptr<const DataSource> raw_text_source(RawTextConfig config);

}  // namespace bevatron
