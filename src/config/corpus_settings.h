#pragma once

#include "config/data_kinds.h"
#include "data/corpus/preprocess.h"

namespace bevatron {

/// How the text of `inputs` is read and cut into documents.
CorpusConfig read_corpus(const Flags& flags, std::vector<std::string> inputs);

/// For `eval`, where no other kind has taken a --data-path that is not preprocessed.
DataKind read_raw_text_source;

}  // namespace bevatron
