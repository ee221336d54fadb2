#include "data/sources/infilling_source.h"

#include <algorithm>
#include <utility>

#include "base/random.h"
#include "data/sources/row_source.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

using TokenSpan = std::span<const int32_t>;

/// One sample's random numbers, in the order in which they are asked for.
class InfillingDraws {
 public:
  explicit InfillingDraws(RandomKey key) : key_(key) {}

  bool happens(double chance) { return next() < chance; }
  size_t up_to(size_t last) { return static_cast<size_t>(next() * static_cast<double>(last + 1)); }

 private:
  double next() { return random_unit(key_, drawn_++); }

  RandomKey key_;
  uint32_t drawn_ = 0;
};

/// Rearranges rows of tokens. Thread-safe.
class Infiller {
 public:
  explicit Infiller(InfillingConfig config) : config_(std::move(config)) {
    if (!config_.tokenizer) return;
    tokenizer_ = make_tokenizer(*config_.tokenizer);
    std::vector<int32_t> ids;
    tokenizer_->encode("a", ids);
    adds_space_ = tokenizer_->decode(ids) == " a";
  }

  std::vector<int32_t> rearranged(TokenSpan row, RandomKey key) const {
    InfillingDraws draws(key);
    std::vector<int32_t> result;
    for_each_between(row, config_.eod, result,
                     [&](TokenSpan document) { add_document(document, draws, result); });
    result.resize(row.size(), config_.pad);
    return result;
  }

 private:
  /// What no cut goes through: a character, or a token that is no plain text.
  struct Unit {
    std::string spelling;
    std::optional<int32_t> token;
  };

  /// As in Megatron, a `mark` that follows nothing is dropped.
  template <class Add>
  static void for_each_between(TokenSpan rest, int32_t mark, std::vector<int32_t>& result,
                               const Add& add) {
    for (auto end = std::ranges::find(rest, mark); end != rest.end();
         end = std::ranges::find(rest, mark)) {
      if (end != rest.begin()) {
        add(TokenSpan(rest.begin(), end));
        result.push_back(mark);
      }
      rest = {end + 1, rest.end()};
    }
    add(rest);
  }

  void add_document(TokenSpan document, InfillingDraws& draws, std::vector<int32_t>& result) const {
    const auto add = [&](TokenSpan text, double rate) {
      if (!draws.happens(rate) || !add_cut(text, draws, result))
        result.insert(result.end(), text.begin(), text.end());
    };
    if (!config_.separator || std::ranges::count(document, *config_.separator) == 0) {
      add(document, config_.rate);
    } else if (draws.happens(config_.rate)) {
      for_each_between(document, *config_.separator, result,
                       [&](TokenSpan fragment) { add(fragment, config_.fragment_rate); });
    } else {
      result.insert(result.end(), document.begin(), document.end());
    }
  }

  /// False, with nothing added, if the text is to stay whole.
  bool add_cut(TokenSpan text, InfillingDraws& draws, std::vector<int32_t>& result) const {
    const bool has_start = tokenizer_ && !text.empty() && text.front() == tokenizer_->bos();
    const std::vector<Unit> units = units_of(text.subspan(has_start ? 1 : 0));
    if (is_spared(units)) return false;
    if (has_start) result.push_back(text.front());
    std::array cuts{draws.up_to(units.size()), draws.up_to(units.size())};
    std::ranges::sort(cuts);
    const bool suffix_first = draws.happens(config_.suffix_first_rate);
    const std::span all(units);
    result.push_back(config_.prefix);
    if (!suffix_first) add_tokens(all.first(cuts[0]), result);
    result.push_back(config_.suffix);
    add_tokens(all.subspan(cuts[1]), result);
    result.push_back(config_.middle);
    if (suffix_first) add_tokens(all.first(cuts[0]), result);
    add_tokens(all.subspan(cuts[0], cuts[1] - cuts[0]), result);
    return true;
  }

  bool is_spared(const std::vector<Unit>& units) const {
    const std::string& wanted = config_.spared_start;
    std::string start;
    for (size_t at = 0; at < units.size() && start.size() < wanted.size(); ++at)
      start += units[at].spelling;
    return !wanted.empty() && start.starts_with(wanted);
  }

  std::vector<Unit> units_of(TokenSpan text) const {
    std::vector<Unit> units;
    std::string plain;
    for (const int32_t& id : text) {
      const std::string spelling = tokenizer_ ? tokenizer_->decode({&id, 1}) : "";
      if (spelling.empty() || tokenizer_->is_added(id) || tokenizer_->finds_in_text(id)) {
        add_characters(std::exchange(plain, {}), units);
        units.push_back({spelling, id});
      } else {
        plain += spelling;
      }
    }
    add_characters(plain, units);
    return units;
  }

  /// A row may begin or end inside a character, whose bytes then become U+FFFD.
  void add_characters(std::string_view text, std::vector<Unit>& units) const {
    if (adds_space_ && text.starts_with(' ')) text.remove_prefix(1);
    while (!text.empty()) {
      const auto [code_point, size] = first_character(text);
      units.push_back({std::string(code_point < 0 ? "\xEF\xBF\xBD" : text.substr(0, size))});
      text.remove_prefix(size);
    }
  }

  void add_tokens(std::span<const Unit> units, std::vector<int32_t>& result) const {
    std::string plain;
    const auto flush = [&] {
      if (!plain.empty()) tokenizer_->encode(std::exchange(plain, {}), result);
    };
    for (const Unit& unit : units) {
      if (unit.token) {
        flush();
        result.push_back(*unit.token);
      } else {
        plain += unit.spelling;
      }
    }
    flush();
  }

  InfillingConfig config_;
  std::unique_ptr<Tokenizer> tokenizer_;
  bool adds_space_ = false;  ///< Encoding puts one before a text, and decoding keeps it.
};

class InfilledSamples final : public BatchSource {
 public:
  InfilledSamples(std::unique_ptr<BatchSource> text, std::shared_ptr<const Infiller> infiller,
                  const DataSettings& settings, Part part)
      : text_(std::move(text)),
        infiller_(std::move(infiller)),
        rules_(settings),
        key_(RandomKey{settings.seed}.with("fill in the middle").with(part_name(part))) {}

  Sample sample(int64_t number) const override {
    Sample plain = text_->sample(number);
    plain.tokens.push_back(plain.labels.back());
    Sample sample = rules_.make_sample(infiller_->rearranged(plain.tokens, key_.with(number)));
    sample.origin = std::move(plain.origin);
    return sample;
  }

 private:
  std::unique_ptr<BatchSource> text_;
  std::shared_ptr<const Infiller> infiller_;
  EodRules rules_;
  RandomKey key_;
};

class InfilledText final : public DataSource {
 public:
  InfilledText(std::shared_ptr<const DataSource> text, InfillingConfig config)
      : text_(std::move(text)), infiller_(std::make_shared<Infiller>(std::move(config))) {}

  OpenParts open(const DataSettings& settings, const PerPart<int64_t>& requested,
                 const Log& log) const override {
    OpenParts parts = text_->open(settings, requested, log);
    for (const Part part : kParts) {
      auto& samples = parts[static_cast<size_t>(part)];
      if (samples)
        samples = std::make_unique<InfilledSamples>(std::move(samples), infiller_, settings, part);
    }
    return parts;
  }

  WholePart open_whole(const DataSettings& settings, Part part, const Log& log) const override {
    WholePart whole = text_->open_whole(settings, part, log);
    return ending_at(whole.count, std::make_unique<InfilledSamples>(std::move(whole.source),
                                                                    infiller_, settings, part));
  }

  void survey(DataSurvey& survey) const override { text_->survey(survey); }
  void check_present(const PerPart<int64_t>& requested) const override {
    text_->check_present(requested);
  }

 private:
  std::shared_ptr<const DataSource> text_;
  std::shared_ptr<const Infiller> infiller_;
};

}  // namespace

std::shared_ptr<const DataSource> with_infilling(std::shared_ptr<const DataSource> text,
                                                 InfillingConfig config) {
  return std::make_shared<InfilledText>(std::move(text), std::move(config));
}

}  // namespace bevatron
