#include "config/data_settings.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "config/flags/value_type.h"
#include "config/flags/words.h"
#include "config/instruction_settings.h"
#include "config/record_settings.h"
#include "data/sources/mock_source.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxBlendFileBytes = int64_t{64} << 20;

/// "PREFIX..." or "WEIGHT PREFIX WEIGHT PREFIX...".
Blend parse_blend(std::string_view flag, const std::vector<std::string>& words,
                  Findings& findings) {
  const auto is_number = [](const std::string& word) { return parse_real(word).has_value(); };
  Blend blend;
  if (words.size() == 1 || std::ranges::none_of(words, is_number)) {
    blend.prefixes.assign(words.begin(), words.end());
    return blend;
  }
  for (size_t at = 0; at < words.size(); at += 2) {
    const std::optional<double> weight = parse_real(words[at]);
    if (!weight || at + 1 == words.size()) {
      findings.problem("{}: '{}' has no {}; give WEIGHT PREFIX pairs, or prefixes alone", flag,
                       words[at], weight ? "prefix after it" : "weight before it");
      return {.prefixes = {words[at]}};
    }
    if (std::isnan(*weight) || *weight <= 0 || *weight > kMaxReal) {
      findings.problem("{}: the weight {} of {} must be a finite number above 0", flag, words[at],
                       words[at + 1]);
    }
    blend.weights.push_back(*weight);
    blend.prefixes.emplace_back(words[at + 1]);
  }
  return blend;
}

Blend read_blend_file(const Path& path, Findings& findings) {
  if (findings.does_without(path, "the blend is not checked")) return {};
  try {
    const std::string text = read_text_file(path, kMaxBlendFileBytes);
    const std::vector<std::string_view> words = split_words(text, " \t\r\n");
    if (words.empty()) fail("{} is empty; it should list [WEIGHT] PREFIX...", path.string());
    return parse_blend(path.string(), {words.begin(), words.end()}, findings);
  } catch (const Error& error) {
    findings.failure(fmt::format("--data-args-path: {}", error.what()));
    return {};
  }
}

bool has_part_blends(const PretrainingDataConfig& data) {
  return std::ranges::any_of(data.part_blends, [](auto& blend) { return !blend.prefixes.empty(); });
}

void read_sources(PretrainingDataConfig& data, const Flags& flags, Findings& findings) {
  data.blend = flags.has("--data-args-path")
                   ? read_blend_file(flags.text("--data-args-path"), findings)
                   : parse_blend("--data-path", flags.list("--data-path"), findings);
  std::string_view part_flag = kPartFlags[0];
  const bool has_records = reads_instructions(flags);
  const auto records =
      has_records ? record_words(flags, findings) : PerPart<std::vector<std::string>>();
  for (size_t part = 0; part < kPartFlags.size(); ++part) {
    data.part_blends[part] = parse_blend(
        kPartFlags[part], has_records ? records[part] : flags.list(kPartFlags[part]), findings);
    if (has_records && !data.part_blends[part].weights.empty()) {
      findings.problem("{}: records take no weights; name a file twice to see it twice as often",
                       kPartFlags[part]);
    }
    if (!flags.has(part_flag)) part_flag = kPartFlags[part];
  }

  const auto sources = {std::string_view("--data-path"), std::string_view("--data-args-path"),
                        std::string_view("--mock-data"), part_flag};
  findings.at_most_one_of(sources);
  if (std::ranges::none_of(sources, [&](auto flag) { return flags.has(flag); })) {
    if (has_records) {
      findings.missing("--train-data", "name a file or folder of records");
    } else {
      findings.missing("--data-path",
                       "name the output of `bevatron preprocess`, or give --mock-data");
    }
  }
  if (!has_part_blends(data)) {
    data.split = read_split(flags, findings);
  } else if (!has_records) {
    findings.idle_without("--data-path", {"--split"});
  }
}

}  // namespace

PerPart<double> read_split(const Flags& flags, Findings& findings) {
  const std::string text = flags.text("--split");
  // Megatron picks out the numbers, so scripts get away with quotes that no shell has removed.
  const std::vector<std::string_view> words = split_words(text, ",/ :;'\"()[]\\");
  PerPart<double> shares{};
  bool valid = words.size() <= shares.size();
  for (size_t part = 0; valid && part < words.size(); ++part) {
    shares[part] = parse_real(words[part]).value_or(-1);
    valid = shares[part] >= 0 && shares[part] <= kMaxReal;
  }
  if (valid && std::ranges::max(shares) > 0) return shares;
  findings.problem(
      "--split {}: give up to three shares such as 98,2,0, none negative and not all 0", text);
  return TextFiles{}.split;
}

PretrainingDataConfig read_data(const Flags& flags, const Vocabulary& vocabulary,
                                int64_t seq_length, Findings& findings) {
  const DataSettings settings{.seq_length = seq_length,
                              .seed = static_cast<uint32_t>(*flags.integer("--seed")),
                              .order = {.cyclic = flags.text("--dataloader-type") == "cyclic",
                                        .sharded = !flags.has("--no-data-sharding")},
                              .vocab_size = vocabulary.size,
                              .eod = vocabulary.eod,
                              .eod_mask_loss = flags.has("--eod-mask-loss"),
                              .reset_position_ids = flags.has("--reset-position-ids"),
                              .reset_attention_mask = flags.has("--reset-attention-mask")};
  PretrainingDataConfig data{settings,
                             {.deepspeed_rounding = flags.has("--deepspeed"),
                              .cache_folder = flags.text("--data-cache-path")}};
  read_sources(data, flags, findings);
  return data;
}

std::shared_ptr<const DataSource> text_source(const Flags& flags, const TextFiles& files) {
  if (flags.has("--mock-data")) return mock_source(files.split);
  return std::make_shared<PreprocessedText>(files);
}

bool has_part(const PretrainingDataConfig& data, Part part) {
  const auto index = static_cast<size_t>(part);
  return has_part_blends(data) ? !data.part_blends[index].prefixes.empty() : data.split[index] > 0;
}

void require_part(const PretrainingDataConfig& data, Part part, Findings& findings) {
  if (has_part(data, part)) return;
  const auto index = static_cast<size_t>(part);
  if (has_part_blends(data)) {
    findings.missing(kPartFlags[index], fmt::format("there is no {} data", kPartNames[index]));
  } else {
    findings.problem("--split {},{},{} leaves no {} data; give that part a share", data.split[0],
                     data.split[1], data.split[2], kPartNames[index]);
  }
}

}  // namespace bevatron
