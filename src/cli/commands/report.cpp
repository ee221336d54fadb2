#include <algorithm>

#include "cli/commands/commands.h"
#include "config/output_files.h"
#include "report/page.h"

namespace bevatron {
namespace {

/// The file's name, or its whole path where another run's file has the same name.
std::string default_name(const Path& file, const std::vector<std::string>& files) {
  const auto namesakes =
      std::ranges::count_if(files, [&](const Path& other) { return other.stem() == file.stem(); });
  return namesakes > 1 ? Path(file).replace_extension() : file.stem();
}

/// The page's content policy, which its first lines state.
constexpr std::string_view kPageMarker =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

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
  check_replaced_file({"--output", output, "a report", kPageMarker}, flags, findings);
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
