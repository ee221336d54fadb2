#include "config/infilling_settings.h"

#include "base/text.h"
#include "config/flags/value_type.h"
#include "data/sources/infilling_source.h"
#include "data/tokenizers/lookup.h"

namespace bevatron {
namespace {

/// NullTokenizer's tokens are spelled as numbers.
std::optional<int32_t> named_token(const Vocabulary& vocabulary, const std::string& text) {
  if (vocabulary.spec.kind != TokenizerKind::null) return find_token(*vocabulary.tokenizer, text);
  const int64_t id = parse_integer(text).value_or(-1);
  return id >= 0 && id < vocabulary.size ? std::optional(static_cast<int32_t>(id)) : std::nullopt;
}

void read_infilling_tokens(InfillingConfig& config, const DataRequest& request) {
  const Flags& flags = request.flags;
  const Vocabulary& vocabulary = request.vocabulary;
  const bool is_made_up = flags.has("--mock-data") || vocabulary.assumed;
  int64_t stand_ins = 0;
  const auto token = [&](std::string_view flag) {
    const auto id = named_token(vocabulary, flags.text(flag));
    if (id && *id < vocabulary.size) return *id;
    if (!is_made_up) {
      request.findings.problem(
          "{} {} is no token of the tokenizer, or the model has no embedding for it; add it, or "
          "name one that the data does not use",
          flag, excerpt(flags.text(flag)));
    }
    ++stand_ins;
    return static_cast<int32_t>((vocabulary.eod + stand_ins) % vocabulary.size);
  };
  config.prefix = token("--fim-prefix-token");
  config.middle = token("--fim-middle-token");
  config.suffix = token("--fim-suffix-token");
  config.pad = token("--fim-pad-token");
  config.eod =
      flags.has("--fim-eod-token")
          ? token("--fim-eod-token")
          : named_token(vocabulary, flags.text("--fim-eod-token")).value_or(vocabulary.eod);
  if (flags.has("--fim-split-sample")) config.separator = token("--fim-split-sample");
  if (stand_ins > 0 && flags.has("--mock-data"))
    request.findings.note("--fim-data: other ids stand in for the tokens that the tokenizer lacks");
}

}  // namespace

std::shared_ptr<const DataSource> read_infilling(const DataRequest& request,
                                                 std::shared_ptr<const DataSource> source,
                                                 bool is_text) {
  const Flags& flags = request.flags;
  Findings& findings = request.findings;
  if (!flags.has("--fim-data")) {
    findings.idle_without(
        "--fim-data", {"--fim-rate", "--fim-spm-rate", "--fim-split-sample", "--fim-fragment-rate",
                       "--fim-no-prefix", "--fim-prefix-token", "--fim-middle-token",
                       "--fim-suffix-token", "--fim-pad-token", "--fim-eod-token"});
    return source;
  }
  if (!is_text) {
    findings.problem(
        "--fim-data is for pretraining text, not for records, --sft, images or Retro; remove it");
    return source;
  }
  if (!request.vocabulary.tokenizer) return source;
  InfillingConfig config{.rate = *flags.real("--fim-rate"),
                         .suffix_first_rate = *flags.real("--fim-spm-rate"),
                         .fragment_rate = flags.real("--fim-fragment-rate").value_or(0),
                         .spared_start = flags.text("--fim-no-prefix")};
  if (!flags.has("--fim-split-sample")) {
    findings.idle_without("--fim-split-sample", {"--fim-fragment-rate"});
  } else if (!flags.has("--fim-fragment-rate")) {
    findings.missing("--fim-fragment-rate", "--fim-split-sample needs it");
  }
  read_infilling_tokens(config, request);
  if (!flags.has("--mock-data") && request.vocabulary.spec.kind != TokenizerKind::null) {
    config.tokenizer = request.vocabulary.spec;
  } else if (flags.has("--fim-no-prefix") && !flags.has("--mock-data") &&
             !request.vocabulary.assumed) {
    findings.problem("--fim-no-prefix needs a tokenizer that knows the text, not NullTokenizer");
  }
  return with_infilling(std::move(source), std::move(config));
}

}  // namespace bevatron
