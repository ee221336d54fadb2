#include <algorithm>

#include "cli/commands/commands.h"
#include "cli/config/findings.h"
#include "cli/report/page.h"

namespace bevatron {
namespace {

/// The file's name, or its whole path where another run's file has the same name.
std::string default_name(const Path& file, const std::vector<std::string>& files) {
  const auto namesakes =
      std::ranges::count_if(files, [&](const Path& other) { return other.stem() == file.stem(); });
  return namesakes > 1 ? Path(file).replace_extension() : file.stem();
}

/// Guards against `--output *.jsonl`, which would put the page in place of the first run.
bool may_be_replaced(const Path& output) {
  std::error_code ignored;
  return output.extension() == ".html" || output.extension() == ".htm" ||
         !std::filesystem::exists(output, ignored);
}

}  // namespace

int run_report(const Flags& flags) {
  const Log log = Log::console();
  const std::vector<std::string>& files = flags.operands();
  const std::vector<std::string> names = flags.list("--names");
  const Path output = flags.text("--output");
  Findings findings(flags);
  if (files.empty()) {
    findings.problem("no metrics file is given; name one or more before the flags");
  } else if (!names.empty() && names.size() != files.size()) {
    findings.problem("--names has {} names for {} files; give one each", names.size(),
                     files.size());
  }
  if (!may_be_replaced(output)) {
    findings.problem("--output {} exists and is no .html file; name another", output.string());
  }
  findings.finish(log);

  std::vector<RunHistory> runs;
  for (const std::string& file : files) {
    runs.push_back(read_history(file, log));
    runs.back().name = names.empty() ? default_name(file, files) : names[runs.size() - 1];
  }
  create_folder(output.parent_path());
  write_file_atomically(output, report_page(flags.text("--title"), runs));
  log.info("wrote {}", output.string());
  return 0;
}

}  // namespace bevatron
