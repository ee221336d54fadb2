#include "data/sources/raw_text_source.h"

#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"
#include "data/corpus/chunk_encoder.h"
#include "data/io/file_digest.h"
#include "data/order/shares.h"
#include "data/rows/inputs.h"
#include "data/sources/data_survey.h"
#include "data/sources/row_source.h"

namespace bevatron {
namespace {

/// Every token but the first is a label once.
class TokensInOrder final : public BatchSource {
 public:
  TokensInOrder(std::vector<int32_t> ids, const DataSettings& settings)
      : ids_(std::move(ids)), rules_(settings), seq_length_(settings.seq_length) {}

  Sample sample(int64_t number) const override {
    const auto rest = std::span(ids_).subspan(number * seq_length_);
    return rules_.make_sample(rest.first(std::min(seq_length_ + 1, std::ssize(rest))));
  }

 private:
  std::vector<int32_t> ids_;
  EodRules rules_;
  int64_t seq_length_;
};

class RawText final : public DataSource {
 public:
  explicit RawText(RawTextConfig config) : config_(std::move(config)) {}

  OpenParts open(const DataSettings& /*settings*/, const PerPart<int64_t>& /*requested*/,
                 const Log& /*log*/) const override {
    fail_invariant("raw text is only measured", std::source_location::current());
  }

  WholePart open_whole(const DataSettings& settings, Part part, const Log& log) const override {
    std::vector<int32_t> ids = tokens_of(part, log);
    if (ids.size() < 2) {
      fail("{} has {} tokens to measure, so there is nothing to predict; give it more text{}",
           input_name(config_.corpus.inputs[0]), ids.size(),
           config_.split ? ", or a larger share in --split" : "");
    }
    if (const int32_t largest = std::ranges::max(ids); largest >= settings.vocab_size) {
      fail("the text of {} has token id {}, but the model has only {} ids; name its own tokenizer",
           input_name(config_.corpus.inputs[0]), largest, settings.vocab_size);
    }
    const int64_t count = ceil_div(std::ssize(ids) - 1, settings.seq_length);
    return ending_at(count, std::make_unique<TokensInOrder>(std::move(ids), settings));
  }

  void survey(DataSurvey& survey) const override {
    survey.begin("text", survey.settings().seq_length, std::nullopt);
    if (config_.split) survey.add({std::string(kSplitFact), shares_text(*config_.split)});
    RandomKey contents;
    for (const Path& file : files({})) contents = contents.with(file_digest(file));
    for (const Part part : survey.parts()) survey.add_part(part, contents, config_.corpus.inputs);
  }

  void check_present(const PerPart<int64_t>& /*requested*/) const override { files({}); }

 private:
  std::vector<Path> files(const Log& log) const {
    const std::vector<std::string>& words = config_.corpus.inputs;
    const auto is_in_a_folder = [&](Part part) {
      return std::ranges::any_of(words, [&](auto& word) { return folder_has_split(word, part); });
    };
    const std::vector<Part>& parts = config_.folder_parts;
    return expand_inputs(words, *std::find_if(parts.begin(), parts.end() - 1, is_in_a_folder), log);
  }

  std::vector<int32_t> tokens_of(Part part, const Log& log) const {
    std::vector<int32_t> ids;
    std::vector<int64_t> starts{0};  // Of each sequence.
    encode_corpus(files(log), config_.corpus, *make_tokenizer(config_.tokenizer), log,
                  [&](const std::vector<EncodedChunk>& encoded) {
                    const TokenizedDocuments& documents = encoded[0].documents;
                    ids.insert(ids.end(), documents.ids.begin(), documents.ids.end());
                    for (const int32_t length : documents.sequence_lengths) {
                      starts.push_back(starts.back() + length);
                    }
                  });
    if (!config_.split) return ids;
    const auto bounds = split_bounds(*config_.split, std::ssize(starts) - 1, false);
    const auto index = static_cast<size_t>(part);
    return {ids.begin() + starts[bounds[index]], ids.begin() + starts[bounds[index + 1]]};
  }

  RawTextConfig config_;
};

}  // namespace

std::shared_ptr<const DataSource> raw_text_source(RawTextConfig config) {
  return std::make_shared<RawText>(std::move(config));
}

}  // namespace bevatron
