#include "data/tokenizers/bpe_tokenizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <mutex>
#include <set>

#include "base/error.h"
#include "data/tokenizers/added_tokens.h"
#include "data/tokenizers/bpe_model.h"
#include "data/tokenizers/pattern.h"
#include "data/tokenizers/spelling.h"
#include "data/tokenizers/word_cache.h"

namespace bevatron {
namespace {

using Kind = TextStep::Kind;

std::string composed(std::string_view text, int options) {
  if (std::ranges::all_of(text, [](char byte) { return static_cast<uint8_t>(byte) < 0x80; })) {
    return std::string(text);
  }
  uint8_t* bytes = nullptr;
  const auto size =
      utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &bytes,
                   static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE | options));
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(bytes, std::free);
  if (size < 0) fail("the tokenizer cannot normalise the text: {}", utf8proc_errmsg(size));
  return {reinterpret_cast<const char*>(bytes), static_cast<size_t>(size)};
}

std::string rewritten(std::string_view text, const TextStep& step, bool at_start) {
  if (step.kind == Kind::nfc) return composed(text, 0);
  if (step.kind == Kind::nfkc) return composed(text, UTF8PROC_COMPAT);
  if (step.kind == Kind::replace) return replace_all(text, step.text, step.replacement);
  const bool prepends =
      step.kind == Kind::prepend ||
      ((step.kind == Kind::ensure_prefix || at_start) && !text.starts_with(step.text));
  return prepends && !text.empty() ? step.text + std::string(text) : std::string(text);
}

std::string normalize(std::string_view text, const std::vector<TextStep>& steps) {
  std::string result(text);
  for (const TextStep& step : steps) result = rewritten(result, step, false);
  return result;
}

std::vector<AddedToken> added_tokens(const BpeDescription& description, bool normalized) {
  std::vector<AddedToken> tokens;
  for (AddedToken token : description.added_tokens) {
    if (token.normalized != normalized) continue;
    if (normalized) token.content = normalize(token.content, description.normalizer);
    tokens.push_back(std::move(token));
  }
  return tokens;
}

/// SentencePiece-style tokenizers merge over a whole text at once. Cutting it at the starts of
/// words that no token reaches across changes no id, and lets words be cached. Gemma's ">▁</" is
/// why a space after some signs may start none. Empty if there are no such cuts.
std::string pattern_of_words(const BpeVocabulary& vocabulary) {
  if (vocabulary.byte_level || vocabulary.ignore_merges ||
      (!vocabulary.unknown && !vocabulary.byte_fallback) ||
      !vocabulary.ids.contains(std::string(kSpaceMark))) {
    return {};
  }
  std::set<char> signs;
  for (const auto& [token, id] : vocabulary.ids) {
    for (size_t at = 0; (at = token.find(kSpaceMark, at + 1)) != token.npos;) {
      if (!std::string_view(token).substr(0, at).ends_with(kSpaceMark)) signs.insert(token[at - 1]);
    }
  }
  if (signs.empty()) return fmt::format("{0}+[^{0}]*", kSpaceMark);
  std::string escaped;
  for (const char sign : signs) {
    if (sign < '!' || sign > '~' || std::isalnum(sign) != 0) return {};
    escaped += {'\\', sign};
  }
  // The bound keeps the matcher's stack small: what follows it stays in one piece.
  return fmt::format("{0}*+[^{0}]*+(?:(?<=[{1}]){0}++[^{0}]*+){{0,16}}+(?:(?<=[{1}])(?s:.*+))?",
                     kSpaceMark, escaped);
}

std::vector<std::string> bytes_of_tokens(const BpeDescription& description) {
  const BpeVocabulary& vocabulary = description.vocabulary;
  std::vector<std::string> bytes;
  const auto entry = [&](size_t id) -> std::string& {
    if (id >= bytes.size()) bytes.resize(id + 1);
    return bytes[id];
  };
  for (const auto& [token, id] : vocabulary.ids) {
    entry(id) = vocabulary.byte_level ? bytes_of_byte_level(token)
                                      : bytes_of_piece(token, vocabulary.byte_fallback);
  }
  for (const AddedToken& token : description.added_tokens) {
    entry(token.id) = vocabulary.byte_level ? token.content : bytes_of_piece(token.content, false);
  }
  return bytes;
}

class BpeTokenizer final : public Tokenizer {
 public:
  explicit BpeTokenizer(const BpeDescription& description)
      : raw_tokens_(added_tokens(description, false)),
        normalizer_(description.normalizer),
        normalized_tokens_(added_tokens(description, true)),
        model_(description.vocabulary),
        token_bytes_(bytes_of_tokens(description)),
        eod_(description.eod),
        bos_(description.bos),
        framing_(description.framing),
        fill_token_(description.fill_token) {
    for (const auto* ids : {&framing_.before, &framing_.after, &framing_.before_prompt}) {
      for (const int32_t id : *ids) {
        if (id < std::ssize(token_bytes_)) continue;
        fail("its post_processor adds the id {}, but the vocabulary has only {}; correct the id",
             id, token_bytes_.size());
      }
    }
    for (const AddedToken& token : description.added_tokens) added_ids_.insert(token.id);
    for (const TextStep& step : description.pre_tokenizer) add_step(step);
    if (const std::string words = pattern_of_words(description.vocabulary); !words.empty()) {
      add_step({Kind::split, words});
    }
  }

  void encode(std::string_view text, std::vector<int32_t>& ids) const override {
    if (!fill_token_.empty() && text.find(fill_token_) != text.npos) {
      fail(
          "the text has {}, around which CodeLlamaTokenizer would rearrange it; write it as "
          "\"▁<PRE> prefix▁<SUF> suffix▁<MID>\", or set fill_token to null in "
          "tokenizer_config.json",
          fill_token_);
    }
    Job job{borrow_cache(), ids};
    const auto on_token = [&](int32_t id) {
      ids.push_back(id);
      job.at_start = false;
    };
    const auto on_normalized = [&](std::string_view piece) { cut_and_merge(piece, 0, job); };
    const auto on_raw = [&](std::string_view piece) {
      normalized_tokens_.split(normalize(piece, normalizer_), on_normalized, on_token);
    };
    raw_tokens_.split(text, on_raw, on_token);
    const std::scoped_lock lock(mutex_);
    idle_caches_.push_back(std::move(job.cache));
  }

  std::string decode(std::span<const int32_t> ids) const override {
    std::string text;
    for (const int32_t id : ids) {
      if (id >= 0 && id < vocab_size()) text += token_bytes_[id];
    }
    return text;
  }

  int64_t vocab_size() const override { return std::ssize(token_bytes_); }
  int32_t eod() const override { return eod_; }
  std::optional<int32_t> bos() const override { return bos_; }
  bool finds_in_text(int32_t id) const override {
    return raw_tokens_.contains(id) || normalized_tokens_.contains(id);
  }
  Framing framing() const override { return framing_; }
  bool is_added(int32_t id) const override { return added_ids_.contains(id); }

 private:
  struct Step {
    TextStep description;
    std::optional<Pattern> pattern;
  };

  /// The state of one call of encode().
  struct Job {
    std::unique_ptr<WordCache> cache;
    std::vector<int32_t>& ids;
    bool at_start = true;
  };

  void add_step(const TextStep& step) {
    steps_.push_back({step, std::nullopt});
    if (step.kind == Kind::split) steps_.back().pattern.emplace(step.text, step.cut);
  }

  std::unique_ptr<WordCache> borrow_cache() const {
    const std::scoped_lock lock(mutex_);
    if (idle_caches_.empty()) return std::make_unique<WordCache>(model_);
    std::unique_ptr<WordCache> cache = std::move(idle_caches_.back());
    idle_caches_.pop_back();
    return cache;
  }

  /// Takes `piece` through the steps from `first_step` on, and merges the words that come out.
  void cut_and_merge(std::string_view piece, size_t first_step, Job& job) const {
    if (first_step == steps_.size()) {
      job.cache->encode(piece, job.ids);
      job.at_start = false;
    } else if (const Step& step = steps_[first_step]; step.pattern) {
      std::vector<std::string_view> parts;
      step.pattern->split(piece, parts);
      for (const std::string_view part : parts) cut_and_merge(part, first_step + 1, job);
    } else {
      cut_and_merge(rewritten(piece, step.description, job.at_start), first_step + 1, job);
    }
  }

  AddedTokenFinder raw_tokens_;
  std::vector<TextStep> normalizer_;
  AddedTokenFinder normalized_tokens_;
  std::vector<Step> steps_;
  BpeModel model_;
  std::vector<std::string> token_bytes_;
  int32_t eod_;
  std::optional<int32_t> bos_;
  Framing framing_;
  std::string fill_token_;
  std::set<int32_t> added_ids_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<WordCache>> idle_caches_;
};

}  // namespace

std::unique_ptr<Tokenizer> make_bpe_tokenizer(const BpeDescription& description) {
  try {
    return std::make_unique<BpeTokenizer>(description);
  } catch (const Error& error) {
    fail("{}: {}", description.origin, error.what());
  }
}

}  // namespace bevatron
