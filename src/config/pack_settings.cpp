#include <fmt/ranges.h>

#include <algorithm>

#include "base/numbers.h"
#include "base/text.h"
#include "config/data_kinds.h"
#include "config/data_settings.h"
#include "config/record_settings.h"
#include "config/template_settings.h"
#include "data/chat/jinja.h"
#include "data/order/shares.h"
#include "data/rows/inputs.h"
#include "data/sources/pack_source.h"
#include "data/tokenizers/auto_tokenizer.h"
#include "data/tokenizers/lookup.h"

namespace bevatron {
namespace {

constexpr std::string_view kPackFormatFlag = "--sft-tokenizer-prompt-format";

void check_pack_flags(const DataRequest& request) {
  const Flags& flags = request.flags;
  Findings& findings = request.findings;
  for (const std::string_view flag :
       {"--dataset", "--epochs", "--keep-last", "--max-padding-length", "--data-folder"}) {
    if (flags.has(flag))
      findings.problem("{} is for data without --sft; remove one of the two", flag);
  }
  if (flags.has("--mock-data"))
    findings.problem("--mock-data has no conversations; give --sft a --data-path");
  if (request.vision || request.retro)
    findings.problem("--sft is for models of text alone, not for images or Retro; remove it");
  if (flags.choice<PackStyle>(kPackFormatFlag) != PackStyle::tokenizers_own) {
    for (const std::string_view flag : {"--sft-template", "--chat-template-kwargs"}) {
      if (flags.has(flag))
        findings.problem("beside --sft, {} needs {} default", flag, kPackFormatFlag);
    }
  }
  // Megatron passes over the first, and the others are what --sft does anyway.
  findings.idle_without("pretraining text",
                        {"--eod-mask-loss", "--reset-position-ids", "--reset-attention-mask"});
}

/// The token that Megatron pads with, and so never learns. Here the end token is learned even then.
std::optional<int32_t> pack_padding(PackStyle style, const Vocabulary& vocabulary) {
  const Tokenizer& tokenizer = *vocabulary.tokenizer;
  std::map<std::string, std::string> roles;
  if (is_folder(vocabulary.spec.kind)) roles = read_special_tokens(vocabulary.spec.model);
  const bool is_own = style == PackStyle::tokenizers_own;
  std::optional<int32_t> id =
      find_token(tokenizer, is_own                                   ? roles["pad_token"]
                            : style == PackStyle::nemotron_h_aligned ? "<SPECIAL_233>"
                                                                     : "<unk>");
  if (!id && !is_own) id = find_token(tokenizer, roles["unk_token"]);
  return id == vocabulary.eod ? std::nullopt : id;
}

std::optional<PackFormat> read_pack_format(const DataRequest& request) {
  const Flags& flags = request.flags;
  Findings& findings = request.findings;
  const Vocabulary& vocabulary = request.vocabulary;
  const auto style = flags.choice<PackStyle>(kPackFormatFlag);
  PackFormat format;
  if (style != PackStyle::tokenizers_own) {
    format = built_in_pack_format(style);
    if (style != PackStyle::identity && !find_token(*vocabulary.tokenizer, "<SPECIAL_11>")) {
      findings.warn(
          "{} {} marks turns with <SPECIAL_11>, which is no token of this tokenizer; default takes "
          "the tokenizer's own template",
          kPackFormatFlag, format.chat.name);
    }
  } else if (!flags.has("--sft-template") && !find_jinja_template(vocabulary.spec)) {
    findings.problem(
        "{} default needs the tokenizer's chat template, and it has none; name one with "
        "--sft-template",
        kPackFormatFlag);
    return std::nullopt;
  } else {
    // Only a run that goes on keeps the template that it had.
    const CheckpointInfo* saved = request.source.resumed() ? request.source.info() : nullptr;
    const auto chat = read_chat_template(flags, vocabulary, saved, true, findings);
    if (!chat) return std::nullopt;
    format = {.chat = *chat, .learns_all = true};
  }
  format.padding = pack_padding(style, vocabulary);
  return format;
}

void describe_packs(const Packs& packs, const std::string& name, int64_t seq_length,
                    Findings& findings) {
  constexpr size_t kMostKeys = 20;
  const EncodedRecords& texts = packs.conversations();
  findings.note("{}: {} samples of {} conversations, with {} tokens, {} of them learned", name,
                format_count(packs.size()), format_count(texts.size()),
                format_count(texts.token_count() - texts.size()),
                format_count(texts.trained_count()));
  const auto& [cut, unlearned, omitted] = packs.faults();
  if (cut.count > 0) {
    findings.warn("{} samples are cut to {} tokens (the first is {}); --seq-length {} keeps all",
                  format_count(cut.count), seq_length, cut.first, cut.longest);
  }
  if (unlearned.count > 0) {
    findings.warn("{} samples have no answer to learn (the first is {})",
                  format_count(unlearned.count), unlearned.first);
  }
  std::vector<std::string> keys;
  for (const auto& [key, rows] : omitted) {
    if (keys.size() < kMostKeys)
      keys.push_back(fmt::format("{} in {}", excerpt(key), format_count(rows.count)));
  }
  if (!keys.empty())
    findings.warn("{}: keys that do not reach the text: {}", name, fmt::join(keys, ", "));
}

/// Reads each file once, and gives the parts their rows.
class PackFiles {
 public:
  PackFiles(const DataRequest& request, const TextFiles& files, const PackFormat& format)
      : request_(request),
        files_(files),
        format_(format),
        settings_(read_record_settings(request.flags, request.seq_length, request.findings)) {}

  PackBlend blend_of(Part part) {
    const auto index = static_cast<size_t>(part);
    const bool is_split = !files_.blend.prefixes.empty();
    const Blend& named = is_split ? files_.blend : files_.part_blends[index];
    PackBlend blend{.weights = named.weights};
    for (const Path& word : named.prefixes) {
      PackRange set{read(word, is_split ? Part::train : part), word};
      set.end = set.packs->size();
      if (is_split) {
        const auto bounds = split_bounds(files_.split, set.packs->size(), false);
        set.begin = bounds[index];
        set.end = bounds[index + 1];
      }
      if (set.size() == 0) {
        fail(
            "--split {} gives the {} part none of the {} rows of {}; raise its share, or set it "
            "to 0",
            fmt::join(files_.split, ","), kPartNames[index], set.packs->size(), set.name);
      }
      blend.sets.push_back(std::move(set));
    }
    return blend;
  }

 private:
  std::shared_ptr<const Packs> read(const std::string& word, Part part) {
    const std::vector<Path> paths = expand_inputs({word}, part, request_.log);
    std::shared_ptr<const Packs>& packs = read_[paths];
    if (packs) return packs;
    if (request_.world_size > 1 && std::ranges::any_of(paths, is_pipe)) {
      fail("{} can be read once, but each of {} ranks reads it; save it in a file",
           input_name(word), request_.world_size);
    }
    packs = std::make_shared<const Packs>(paths, format_, *request_.vocabulary.tokenizer, settings_,
                                          request_.log);
    if (packs->conversations().trained_count() == 0) {
      fail(
          "{} has no answer to learn in the first {} tokens of any row; name a file of "
          "conversations, or raise --seq-length",
          word, request_.seq_length);
    }
    describe_packs(*packs, word, request_.seq_length, request_.findings);
    return packs;
  }

  const DataRequest& request_;
  const TextFiles& files_;
  const PackFormat& format_;
  RecordSettings settings_;
  std::map<std::vector<Path>, std::shared_ptr<const Packs>> read_;
};

}  // namespace

std::shared_ptr<const DataSource> read_pack_source(const DataRequest& request, RunData& data) {
  Findings& findings = request.findings;
  if (!request.flags.has("--sft")) {
    findings.idle_without("--sft", {kPackFormatFlag});
    return nullptr;
  }
  check_pack_flags(request);
  // A plan takes every sample to have the full length, and so needs no files.
  if (request.flags.command() == Command::plan || !request.vocabulary.tokenizer)
    return pack_source({}, {});
  try {
    const std::optional<PackFormat> format = read_pack_format(request);
    if (!format || !findings.clean()) return pack_source({}, {});
    PackFiles files(request, data.text, *format);
    PerPart<PackBlend> parts;
    for (const Part part : kParts) {
      const auto index = static_cast<size_t>(part);
      if (request.wanted[index] && has_part(data.text, part)) parts[index] = files.blend_of(part);
    }
    return pack_source(std::move(parts), format->chat);
  } catch (const Error& error) {
    findings.failure(error.what());
    return pack_source({}, {});
  }
}

}  // namespace bevatron
