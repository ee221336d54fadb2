#include "data/corpus/preprocess.h"

#include <algorithm>
#include <deque>

#include "base/error.h"
#include "base/numbers.h"
#include "base/stopwatch.h"
#include "data/corpus/chunk_encoder.h"
#include "data/io/dataset_writer.h"
#include "data/rows/inputs.h"

namespace bevatron {
namespace {

void check(const PreprocessConfig& config) {
  if (config.inputs.empty()) fail<UsageError>("name the text to preprocess with --input");
  if (config.output_prefix.empty()) fail<UsageError>("name the output with --output-prefix");
  if (config.json_keys.empty()) fail<UsageError>("--json-keys needs at least one key");
  if (config.workers < 0) fail<UsageError>("--workers {} is negative", config.workers);
  for (const std::string& key : config.json_keys) {
    if (std::ranges::count(config.json_keys, key) > 1) {
      fail<UsageError>("--json-keys names '{}' twice", key);
    }
  }
}

/// Removes the unfinished files that a killed run left for the data set `prefix`.
void remove_leftovers(const Path& prefix) {
  std::error_code ignored;
  const Path folder = prefix.has_parent_path() ? prefix.parent_path() : ".";
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    const Path name = entry.path().filename();  // PREFIX.bin.RANDOM.partial
    const Path target = name.stem().stem();
    if (name.extension() == ".partial" && target.stem() == prefix.filename() &&
        (target.extension() == ".bin" || target.extension() == ".idx")) {
      std::filesystem::remove(entry.path(), ignored);
    }
  }
}

class Preprocessor {
 public:
  Preprocessor(const PreprocessConfig& config, const Tokenizer& tokenizer, const Log& log)
      : config_(config), tokenizer_(tokenizer), log_(log) {
    create_folder(config.output_prefix.parent_path());
    for (const std::string& key : config.json_keys) {
      results_.push_back({fmt::format("{}_{}_document", config.output_prefix.string(), key)});
      remove_leftovers(results_.back().prefix);
      writers_.emplace_back(results_.back().prefix, tokenizer.vocab_size(), config.overwrite);
    }
  }

  std::vector<PreprocessedDataset> run(const std::vector<Path>& files) {
    encode_corpus(files, config_, tokenizer_, log_,
                  [&](const std::vector<EncodedChunk>& encoded) { write(encoded); });
    for (const PreprocessedDataset& result : results_) {
      if (result.documents > 0) continue;
      fail("{} has no text for {} ({} empty documents); nothing was written",
           config_.inputs.size() == 1 ? input_name(config_.inputs[0]) : "--input",
           result.prefix.string(), format_count(result.skipped_empty));
    }
    for (DatasetWriter& writer : writers_) writer.finish();
    for (DatasetWriter& writer : writers_) writer.commit();
    for (const PreprocessedDataset& result : results_) {
      log_.info("wrote {}.bin and .idx: {} documents, {} tokens, {} empty documents skipped, in {}",
                result.prefix.string(), format_count(result.documents), format_count(result.tokens),
                format_count(result.skipped_empty), format_duration(stopwatch_.seconds()));
    }
    return results_;
  }

 private:
  void write(const std::vector<EncodedChunk>& encoded) {
    for (size_t k = 0; k < encoded.size(); ++k) {
      writers_[k].append(encoded[k].documents);
      results_[k].documents += std::ssize(encoded[k].documents.document_ends);
      results_[k].tokens += std::ssize(encoded[k].documents.ids);
      results_[k].skipped_empty += encoded[k].skipped_empty;
    }
  }

  const PreprocessConfig& config_;
  const Tokenizer& tokenizer_;
  const Log& log_;
  Stopwatch stopwatch_;
  std::vector<PreprocessedDataset> results_;
  std::deque<DatasetWriter> writers_;
};

}  // namespace

std::vector<PreprocessedDataset> preprocess(const PreprocessConfig& config,
                                            const Tokenizer& tokenizer, const Log& log) {
  check(config);
  const std::vector<Path> files = expand_inputs(config.inputs, Part::train, log);
  return Preprocessor(config, tokenizer, log).run(files);
}

}  // namespace bevatron
