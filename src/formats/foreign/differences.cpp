#include "formats/foreign/differences.h"

namespace bevatron {

void settle_differences(const Differences& differences, const ConvertOptions& options,
                        const Log& log) {
  std::string list;
  for (const std::string& difference : differences) {
    if (options.allow_differences) log.warn("{}", difference);
    list += "\n  " + difference;
  }
  if (list.empty() || options.allow_differences) return;
  fail<UsageError>(
      "--to {}: the export would not behave as its source does:{}\nChoose another --to, or add "
      "--allow-differences if you will adapt the program that loads it",
      options.format == CheckpointFormat::megatron ? "megatron" : "hf", list);
}

}  // namespace bevatron
