#include "config/vocabulary.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "checkpoint/tokenizer_copy.h"
#include "config/assumed_tokenizer.h"
#include "config/hub_names.h"
#include "data/declared_ids.h"

namespace bevatron {
namespace {

constexpr std::array<std::string_view, 5> kNamingFlags{"--tokenizer-type", "--patch-tokenizer-type",
                                                       "--vocab-file", "--merge-file",
                                                       "--tokenizer-model"};

bool is_hugging_face_path(const Path& path) {
  std::error_code ignored;
  return path.extension() == ".json" || std::filesystem::is_directory(path, ignored);
}

TokenizerKind named_kind(const Flags& flags) {
  const std::string type = flags.text("--tokenizer-type");
  if (type.empty()) {
    if (!flags.has("--tokenizer-model")) return TokenizerKind::gpt2_bpe;
    return is_hugging_face_path(flags.text("--tokenizer-model")) ? TokenizerKind::transformers
                                                                 : TokenizerKind::gpt_sentencepiece;
  }
  return megatron_kind(type).value_or(TokenizerKind::transformers);
}

/// Release 0.1.0 made other tokenizers of some types. Its models keep those, whose ids they know.
TokenizerKind kind_for_model(const Flags& flags, const CheckpointInfo* saved) {
  const TokenizerKind named = named_kind(flags);
  if (saved == nullptr || !saved->tokenizer) return named;
  const TokenizerKind own = saved->tokenizer->kind;
  const bool is_earlier = own == TokenizerKind::hugging_face
                              ? named == TokenizerKind::transformers
                              : own == TokenizerKind::sentencepiece && is_sentencepiece(named);
  const bool makes_new_data =
      flags.command() == Command::preprocess && flags.has("--tokenizer-model");
  return is_earlier && !makes_new_data ? own : named;
}

/// The flags that a tokenizer of this kind is made from.
std::vector<std::string_view> ingredients(TokenizerKind kind) {
  switch (kind) {
    case TokenizerKind::byte: return {};
    case TokenizerKind::null: return {"--vocab-size"};
    case TokenizerKind::gpt2_bpe: return {"--vocab-file", "--merge-file"};
    default: return {"--tokenizer-model"};
  }
}

/// The tokenizer of that kind which the files of `spec` make, if any.
std::optional<TokenizerSpec> as_kind(TokenizerSpec spec, TokenizerKind kind) {
  if (is_folder(spec.kind) && spec.kind != kind) {
    const auto found = find_tokenizer(spec.model, kind);
    return found && found->kind == kind ? found : std::nullopt;
  }
  if (is_sentencepiece(spec.kind) && is_sentencepiece(kind)) spec.kind = kind;
  return spec.kind == kind ? std::optional(spec) : std::nullopt;
}

/// Since Megatron 0.18, --vocab-size counts the end token. A checkpoint shows which is meant.
int64_t null_text_ids(const Flags& flags, const CheckpointInfo* saved) {
  const int64_t size = *flags.integer("--vocab-size");
  if (saved == nullptr || flags.has("--extra-vocab-size")) return size;
  const bool was_null = saved->tokenizer && saved->tokenizer->kind == TokenizerKind::null;
  const bool counts_end = size == saved->model.vocab_size ||
                          (was_null && size == saved->tokenizer->null_vocab_size + 1);
  return counts_end ? size - 1 : size;
}

std::optional<TokenizerSpec> named_tokenizer(const Flags& flags, const CheckpointInfo* saved,
                                             Findings& findings) {
  TokenizerSpec spec{.kind = kind_for_model(flags, saved)};
  const std::string type = flags.text("--tokenizer-type");
  const std::vector<std::string_view> needed = ingredients(spec.kind);
  const auto given = [&](std::string_view name) { return flags.has(name); };
  if (saved != nullptr && saved->tokenizer && std::ranges::none_of(needed, given)) {
    if (auto own = as_kind(*saved->tokenizer, spec.kind)) return own;
  }
  for (const std::string_view name : {"--vocab-file", "--merge-file", "--tokenizer-model"}) {
    if (given(name) && std::ranges::count(needed, name) == 0) {
      findings.warn("{} has no effect beside {}", name, type.empty() ? "--tokenizer-model" : type);
    }
  }
  for (const std::string_view name : needed) {
    if (given(name)) continue;
    findings.missing(name, fmt::format("{} needs it", type.empty() ? "GPT2BPETokenizer" : type));
  }
  if (!std::ranges::all_of(needed, given)) return std::nullopt;

  if (spec.kind == TokenizerKind::null) spec.null_vocab_size = null_text_ids(flags, saved);
  if (spec.kind == TokenizerKind::gpt2_bpe) {
    spec.vocab_file = flags.text("--vocab-file");
    spec.merge_file = flags.text("--merge-file");
  }
  if (is_sentencepiece(spec.kind) || is_folder(spec.kind)) {
    spec.model = flags.text("--tokenizer-model");
  }
  if (is_folder(spec.kind) && spec.model.filename() == "tokenizer.json") {
    spec.model = spec.model.has_parent_path() ? spec.model.parent_path() : ".";
  }
  return spec;
}

TokenizerSpec as_transformers_runs(TokenizerSpec spec) {
  if (is_sentencepiece(spec.kind) && spec.kind != TokenizerKind::marked_sentencepiece) {
    spec.kind = TokenizerKind::llama_sentencepiece;
  }
  return spec;
}

/// LLamaTokenizer is whatever transformers finds in the folder of the model.
std::optional<TokenizerSpec> patch_tokenizer(const Flags& flags, const CheckpointInfo* saved,
                                             Findings& findings) {
  findings.at_most_one_of({"--patch-tokenizer-type", "--tokenizer-type", "--vocab-file"});
  std::optional<TokenizerSpec> spec = saved != nullptr ? saved->tokenizer : std::nullopt;
  if (flags.has("--tokenizer-model")) spec = named_tokenizer(flags, saved, findings);
  if (!spec) {
    findings.problem(
        "--patch-tokenizer-type {} takes the tokenizer from --load, {}; copy tokenizer.model or "
        "tokenizer.json there, or give --tokenizer-model",
        flags.text("--patch-tokenizer-type"),
        saved != nullptr
            ? "but " + (flags.has("--load") ? flags.text("--load") : saved->folder.string()) +
                  " has none"
            : "which holds no model");
    return std::nullopt;
  }
  return as_transformers_runs(*spec);
}

/// The tokenizer's ids and --extra-vocab-size, but never fewer than the checkpoint has.
void add_extra_ids(Vocabulary& vocabulary, int64_t extra, const CheckpointInfo* saved,
                   Findings& findings) {
  const int64_t wanted = vocabulary.tokenizer->vocab_size() + extra;
  if (wanted < vocabulary.size) {
    findings.warn("--extra-vocab-size {} asks for {} ids, but the checkpoint has {} and keeps them",
                  extra, wanted, vocabulary.size);
  } else if (wanted > vocabulary.size && saved != nullptr) {
    findings.note("--extra-vocab-size {}: the vocabulary grows from {} to {}, with new random rows",
                  extra, vocabulary.size, wanted);
  }
  vocabulary.size = std::max(vocabulary.size, wanted);
}

/// Tokens that were added to the tokenizer but never to the model do no harm until a text has one.
void limit_to_model(Vocabulary& vocabulary, const CheckpointInfo& saved, Findings& findings) {
  const Tokenizer& tokenizer = *vocabulary.tokenizer;
  const auto first = static_cast<int32_t>(vocabulary.size);
  const int64_t ids = tokenizer.vocab_size();
  const Framing framing = tokenizer.framing();
  std::vector<int32_t> needed{tokenizer.eod(), tokenizer.bos().value_or(0)};
  for (const auto& side : {framing.before, framing.after}) {
    needed.insert(needed.end(), side.begin(), side.end());
  }
  bool are_spare = std::ranges::max(needed) < first;
  for (int32_t id = first; id < ids && are_spare; ++id) are_spare = tokenizer.is_added(id);
  if (!are_spare) {
    findings.problem(
        "the tokenizer has {} ids, but the model in {} has only {}; name the tokenizer that it was "
        "trained with",
        ids, saved.folder.string(), vocabulary.size);
    return;
  }
  findings.warn(
      "the model in {} has no embedding for the added token {}{}; a text that has such a token is "
      "refused",
      saved.folder.string(), excerpt(tokenizer.decode({&first, 1})),
      ids - first > 1 ? fmt::format(" and {} more", ids - first - 1) : "");
  vocabulary.spec.id_limit = first;
  vocabulary.tokenizer = with_id_limit(std::move(vocabulary.tokenizer), first);
}

void take_declared_ids(Vocabulary& vocabulary, const CheckpointInfo* saved, Findings& findings) {
  const DeclaredIds declared = saved != nullptr ? saved->declared_ids : DeclaredIds();
  vocabulary.declared_ids =
      declared_ids_with(declared, saved != nullptr ? saved->tokenizer : std::nullopt,
                        vocabulary.spec, *vocabulary.tokenizer);
  const std::vector<int32_t> kept = vocabulary.declared_ids.all_stops();
  std::vector<int32_t> dropped = declared.all_stops();
  std::erase_if(dropped, [&](int32_t id) { return std::ranges::count(kept, id) > 0; });
  if (dropped.empty() || vocabulary.assumed) return;
  findings.warn(
      "the tokenizer is not the one that {} came with, so generation no longer stops at its "
      "eos_token_id {}",
      saved->folder.string(), fmt::join(dropped, ", "));
}

/// A run keeps its own copy of the tokenizer that it took from the hub, whatever the name is now.
std::optional<Path> saved_copy_of(const std::string& name, const CheckpointInfo* saved) {
  if (saved == nullptr || !saved->tokenizer || !saved->training) return std::nullopt;
  const Flags run(Command::train, saved->training->flags);
  const Path& copy = saved->tokenizer->model;
  const bool was_named = names_tokenizer(run) ? run.text("--tokenizer-model") == name
                                              : run.text("--load") == name ||
                                                    run.text("--pretrained-checkpoint") == name;
  if (!was_named || copy.empty()) return std::nullopt;
  return is_folder(saved->tokenizer->kind) ? copy : copy.parent_path();
}

/// The same flags, with a path in place of a --tokenizer-model on the hub.
Flags with_local_tokenizer(const Flags& flags, const CheckpointInfo* saved, Findings& findings) {
  constexpr std::string_view kFlag = "--tokenizer-model";
  const std::string name = flags.text(kFlag);
  const TokenizerKind kind =
      flags.has("--tokenizer-type") ? named_kind(flags) : TokenizerKind::transformers;
  if (!is_hub_name(name, flags) || std::ranges::count(ingredients(kind), kFlag) == 0) return flags;
  const std::optional<Path> copy = saved_copy_of(name, saved);
  const Path folder = copy ? *copy : locate(kFlag, name, FolderUse::tokenizer, findings);
  std::vector<std::string> words = flags.words();
  words.emplace_back(kFlag);
  words.push_back(is_sentencepiece(kind) ? folder / "tokenizer.model" : folder);
  return {flags.command(), std::move(words)};
}

}  // namespace

bool names_tokenizer(const Flags& flags) {
  return std::ranges::any_of(kNamingFlags, [&](auto name) { return flags.has(name); });
}

std::optional<TokenizerSpec> read_tokenizer_spec(const Flags& flags, const CheckpointInfo* saved,
                                                 Findings& findings) {
  if (std::ranges::any_of(kNamingFlags, [&](auto name) { return flags.is_faulty(name); })) {
    return std::nullopt;
  }
  if (flags.has("--patch-tokenizer-type")) return patch_tokenizer(flags, saved, findings);
  if (names_tokenizer(flags)) return named_tokenizer(flags, saved, findings);
  if (saved != nullptr && saved->tokenizer) return saved->tokenizer;
  if (const auto size = flags.integer("--vocab-size")) {
    return TokenizerSpec{.kind = TokenizerKind::null, .null_vocab_size = *size - 1};
  }
  if (flags.is_faulty("--vocab-size")) return std::nullopt;
  findings.missing(
      "--tokenizer-type",
      fmt::format("{}name a tokenizer (ByteTokenizer needs no files){}",
                  saved != nullptr ? saved->folder.string() + " has none, so " : "",
                  flags.has("--mock-data") ? ", or give --mock-data a --vocab-size" : ""));
  return std::nullopt;
}

Vocabulary read_vocabulary(const Flags& given, const CheckpointInfo* saved, Findings& findings) {
  const Flags flags = with_local_tokenizer(given, saved, findings);
  const bool assumed = plans_without_tokenizer(flags, saved);
  const auto spec = (assumed ? assumed_tokenizer : read_tokenizer_spec)(flags, saved, findings);
  if (!spec) return {};
  Vocabulary vocabulary{.spec = *spec, .assumed = assumed};
  try {
    vocabulary.tokenizer = make_tokenizer(*spec);
    take_declared_ids(vocabulary, saved, findings);
  } catch (const Error& error) {
    findings.failure(error.what());
    return {};
  }
  const int64_t ids = vocabulary.tokenizer->vocab_size();
  vocabulary.size = saved != nullptr ? saved->model.vocab_size : ids;
  vocabulary.eod = vocabulary.tokenizer->eod();
  if (const auto extra = flags.integer("--extra-vocab-size")) {
    add_extra_ids(vocabulary, *extra, saved, findings);
  }
  if (saved != nullptr && vocabulary.size < ids) limit_to_model(vocabulary, *saved, findings);
  const int64_t stated = flags.integer("--vocab-size").value_or(ids);
  const bool sizes_tokenizer = spec->kind == TokenizerKind::null && stated == spec->null_vocab_size;
  if (stated != ids && stated != vocabulary.size && !sizes_tokenizer) {
    findings.warn("--vocab-size {} has no effect: the {} sets the vocabulary to {}", stated,
                  saved != nullptr ? "checkpoint" : "tokenizer", vocabulary.size);
  }
  return vocabulary;
}

}  // namespace bevatron
