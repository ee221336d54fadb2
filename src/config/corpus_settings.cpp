#include "config/corpus_settings.h"

#include <algorithm>

#include "data/io/indexed_dataset.h"
#include "data/rows/inputs.h"
#include "data/sources/raw_text_source.h"

namespace bevatron {
namespace {

/// A path that leads nowhere, or to a folder of data sets, is taken for a mistyped prefix.
bool names_raw_text(const Path& word) {
  if (find_dataset(word)) return false;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(word, ignored)) {
    if (entry.path().extension() == ".idx") return false;
  }
  return word == "-" || word.string().find_first_of("*?[{") != std::string::npos ||
         std::filesystem::exists(word, ignored);
}

}  // namespace

CorpusConfig read_corpus(const Flags& flags, std::vector<std::string> inputs) {
  CorpusConfig corpus{.inputs = std::move(inputs),
                      .json_keys = flags.list("--json-keys"),
                      .frames_texts = !flags.has("--tokenizer-hf-no-include-special-tokens")};
  if (flags.has("--document-per")) corpus.text_unit = flags.choice<TextUnit>("--document-per");
  return corpus;
}

std::shared_ptr<const DataSource> read_raw_text_source(const DataRequest& request, RunData& data) {
  const Flags& flags = request.flags;
  Findings& findings = request.findings;
  if (flags.command() != Command::eval) return nullptr;
  const std::vector<Path>& words = data.text.blend.prefixes;
  const auto raw = std::ranges::find_if(words, names_raw_text);
  if (data.source || raw == words.end()) {
    findings.idle_without("files of text to measure", {"--json-keys", "--document-per",
                                                       "--tokenizer-hf-no-include-special-tokens"});
    return nullptr;
  }
  if (const auto set =
          std::ranges::find_if(words, [](auto& word) { return find_dataset(word).has_value(); });
      set != words.end()) {
    findings.problem("{} is a preprocessed data set and {} is not; measure each by itself",
                     set->string(), raw->string());
  }
  if (request.retro) {
    findings.problem("a Retro model finds neighbours in preprocessed data only; preprocess {}",
                     raw->string());
  }
  if (request.world_size > 1 && std::ranges::any_of(words, is_pipe)) {
    findings.problem(
        "each of {} ranks reads the text, so it cannot come through a pipe; name a file",
        request.world_size);
  }
  RawTextConfig config{.corpus = read_corpus(flags, {words.begin(), words.end()}),
                       .tokenizer = request.vocabulary.spec,
                       .folder_parts = {*data.part}};
  if (config.corpus.json_keys.size() > 1) findings.problem("--json-keys: `eval` measures one key");
  config.corpus.append_eod = true;
  if (flags.has("--split")) {
    config.split = data.text.split;
    config.folder_parts = {Part::train};
  } else if (!flags.has("--part")) {
    config.folder_parts = {Part::valid, Part::test, Part::train};
  }
  return raw_text_source(std::move(config));
}

}  // namespace bevatron
