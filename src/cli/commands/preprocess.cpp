#include "data/corpus/preprocess.h"

#include "cli/commands/commands.h"
#include "config/data_settings.h"
#include "config/loading.h"
#include "config/vocabulary.h"
#include "data/multimodal/llava_import.h"

namespace bevatron {
namespace {

/// Image data keeps its text as text, so no tokenizer is needed.
void pack_images(const Flags& flags, Findings& findings, const Log& log) {
  for (const std::string_view name : {"--append-eod", "--json-keys", "--workers", "--load"}) {
    if (flags.has(name)) findings.warn("{} has no effect beside --image-folder", name);
  }
  if (names_tokenizer(flags)) findings.note("image data is tokenized in training, not here");
  const std::vector<std::string> inputs = flags.list("--input");
  const LlavaImport config{.inputs = {inputs.begin(), inputs.end()},
                           .image_folder = flags.text("--image-folder"),
                           .output = flags.text("--output-prefix"),
                           .split = read_split(flags, findings),
                           .overwrite = flags.has("--overwrite")};
  findings.finish(log);
  import_llava(config, log);
}

}  // namespace

int run_preprocess(const Flags& flags) {
  const Log log = Log::console();
  Findings findings(flags);
  for (const std::string_view name : {"--input", "--output-prefix"}) {
    if (!flags.has(name)) findings.missing(name);
  }
  if (flags.has("--image-folder")) {
    pack_images(flags, findings, log);
    return 0;
  }
  findings.idle_without("--image-folder", {"--split"});
  const Source source = flags.has("--load") ? read_required_source(flags, findings, log) : Source{};
  const Vocabulary vocabulary = read_vocabulary(flags, source.info(), findings);
  findings.finish(log);

  preprocess({.inputs = flags.list("--input"),
              .output_prefix = flags.text("--output-prefix"),
              .json_keys = flags.list("--json-keys"),
              .append_eod = flags.has("--append-eod"),
              .frames_texts = !flags.has("--tokenizer-hf-no-include-special-tokens"),
              .workers = static_cast<int>(flags.integer("--workers").value_or(0)),
              .overwrite = flags.has("--overwrite")},
             *vocabulary.tokenizer, log);
  return 0;
}

}  // namespace bevatron
