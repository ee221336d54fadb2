#include "data/preprocess.h"

#include "cli/commands/commands.h"
#include "cli/config/loading.h"
#include "cli/config/vocabulary.h"

namespace bevatron {

int run_preprocess(const Flags& flags) {
  const Log log = Log::console();
  Findings findings(flags);
  for (const std::string_view name : {"--input", "--output-prefix"}) {
    if (!flags.has(name)) findings.missing(name);
  }
  const Source source = flags.has("--load") ? read_required_source(flags, findings, log) : Source{};
  const Vocabulary vocabulary = read_vocabulary(flags, source.info(), findings);
  findings.finish(log);

  const std::vector<std::string> inputs = flags.list("--input");
  preprocess({.inputs = {inputs.begin(), inputs.end()},
              .output_prefix = flags.text("--output-prefix"),
              .json_keys = flags.list("--json-keys"),
              .append_eod = flags.has("--append-eod"),
              .workers = static_cast<int>(flags.integer("--workers").value_or(0))},
             *vocabulary.tokenizer, log);
  return 0;
}

}  // namespace bevatron
