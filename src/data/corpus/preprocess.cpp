#include "data/corpus/preprocess.h"

#include <sched.h>

#include <algorithm>
#include <deque>
#include <future>

#include "base/error.h"
#include "base/numbers.h"
#include "base/stopwatch.h"
#include "data/corpus/chunk_encoder.h"
#include "data/corpus/corpus_reader.h"
#include "data/io/dataset_writer.h"

namespace bevatron {
namespace {

constexpr double kSecondsBetweenReports = 5;
constexpr int kMaxWorkers = 256;  // One reader cannot keep more of them busy.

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

/// The size of all inputs that have one. A missing input is reported now, not hours from now.
int64_t total_bytes(const std::vector<Path>& inputs) {
  int64_t total = 0;
  for (const Path& input : inputs) {
    std::error_code ignored;
    // Opening a named pipe twice would cut its writer off.
    if (!std::filesystem::is_fifo(input, ignored)) total += File::open_for_reading(input).size();
  }
  return total;
}

size_t worker_count(int requested) {
  if (requested > 0) return std::min(requested, kMaxWorkers);
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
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

/// Reads and writes on the calling thread. Each chunk is encoded on a thread of its own, and the
/// results are taken in the order of reading.
class Preprocessor {
 public:
  Preprocessor(const PreprocessConfig& config, const Tokenizer& tokenizer, const Log& log)
      : config_(config),
        tokenizer_(tokenizer),
        log_(log),
        workers_(worker_count(config.workers)),
        total_bytes_(total_bytes(config.inputs)) {
    create_folder(config.output_prefix.parent_path());
    for (const std::string& key : config.json_keys) {
      results_.push_back({fmt::format("{}_{}_document", config.output_prefix.string(), key)});
      remove_leftovers(results_.back().prefix);
      writers_.emplace_back(results_.back().prefix, tokenizer.vocab_size(), config.overwrite);
    }
  }

  void add_file(const Path& input) {
    CorpusReader reader(input);
    const bool is_plain = reader.format() == CorpusFormat::plain_text;
    if (is_plain && config_.json_keys.size() > 1) {
      fail("{} is plain text, so it has no keys; give --json-keys one name at most",
           input.string());
    }
    log_.info("reading {} as {}", input.string(),
              is_plain ? "plain text, a document per paragraph" : "JSON records");
    while (std::optional<CorpusChunk> chunk = reader.next()) {
      std::vector<EncodedChunk> done;
      if (pending_.size() == workers_) done = take_oldest();
      pending_.push_back(std::async(std::launch::async, encode_chunk, std::move(*chunk),
                                    std::cref(config_), std::cref(tokenizer_)));
      write(done);
      report_progress(finished_bytes_ + reader.file_position());
    }
    finished_bytes_ += reader.file_position();
  }

  std::vector<PreprocessedDataset> finish() {
    while (!pending_.empty()) write(take_oldest());
    for (const PreprocessedDataset& result : results_) {
      if (result.documents > 0) continue;
      fail("{} has no text for {} ({} empty documents); nothing was written",
           config_.inputs.size() == 1 ? config_.inputs[0].string() : "--input",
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
  std::vector<EncodedChunk> take_oldest() {
    std::vector<EncodedChunk> encoded = pending_.front().get();
    pending_.pop_front();
    return encoded;
  }

  void write(const std::vector<EncodedChunk>& encoded) {
    for (size_t k = 0; k < encoded.size(); ++k) {
      writers_[k].append(encoded[k].documents);
      results_[k].documents += std::ssize(encoded[k].documents.document_ends);
      results_[k].tokens += std::ssize(encoded[k].documents.ids);
      results_[k].skipped_empty += encoded[k].skipped_empty;
    }
  }

  void report_progress(int64_t bytes) {
    const double now = stopwatch_.seconds();
    if (now < last_report_ + kSecondsBetweenReports) return;
    last_report_ = now;
    std::string forecast;
    if (bytes > 0 && bytes <= total_bytes_) {
      const double share = static_cast<double>(bytes) / static_cast<double>(total_bytes_);
      forecast = fmt::format(", {:.0f}% of the input, {} left", 100 * share,
                             format_duration(now / share - now));
    }
    log_.info("{} documents, {} tokens{}", format_count(results_[0].documents),
              format_count(results_[0].tokens), forecast);
  }

  const PreprocessConfig& config_;
  const Tokenizer& tokenizer_;
  const Log& log_;
  size_t workers_;
  int64_t total_bytes_;
  int64_t finished_bytes_ = 0;
  Stopwatch stopwatch_;
  double last_report_ = 0;
  std::vector<PreprocessedDataset> results_;
  std::deque<DatasetWriter> writers_;
  std::deque<std::future<std::vector<EncodedChunk>>> pending_;
};

}  // namespace

std::vector<PreprocessedDataset> preprocess(const PreprocessConfig& config,
                                            const Tokenizer& tokenizer, const Log& log) {
  check(config);
  Preprocessor preprocessor(config, tokenizer, log);
  for (const Path& input : config.inputs) preprocessor.add_file(input);
  return preprocessor.finish();
}

}  // namespace bevatron
