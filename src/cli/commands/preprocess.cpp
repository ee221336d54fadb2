#include "data/corpus/preprocess.h"

#include "cli/commands/commands.h"
#include "config/corpus_settings.h"
#include "config/data_settings.h"
#include "config/loading.h"
#include "config/vocabulary.h"
#include "data/multimodal/llava_import.h"
#include "data/rows/inputs.h"

namespace bevatron {
namespace {

/// Image data keeps its text as text, so no tokenizer is needed.
void pack_images(const Flags& flags, Findings& findings, const Log& log) {
  for (const std::string_view name :
       {"--append-eod", "--json-keys", "--document-per", "--workers", "--load"}) {
    if (flags.has(name)) findings.warn("{} has no effect beside --image-folder", name);
  }
  if (names_tokenizer(flags)) findings.note("image data is tokenized in training, not here");
  LlavaImport config{.image_folder = flags.text("--image-folder"),
                     .output = flags.text("--output-prefix"),
                     .split = read_split(flags, findings),
                     .overwrite = flags.has("--overwrite")};
  findings.finish(log);
  config.inputs = expand_inputs(flags.list("--input"), Part::train, log);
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

  PreprocessConfig config{read_corpus(flags, flags.list("--input")), flags.text("--output-prefix"),
                          flags.has("--overwrite")};
  config.append_eod = flags.has("--append-eod");
  config.workers = static_cast<int>(flags.integer("--workers").value_or(0));
  preprocess(config, *vocabulary.tokenizer, log);
  return 0;
}

}  // namespace bevatron
