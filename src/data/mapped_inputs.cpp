#include "data/mapped_inputs.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <charconv>
#include <climits>
#include <csignal>
#include <set>

#include "data/data_survey.h"

namespace bevatron {
namespace {

struct Mapping {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  bool is_input = false;  ///< Shared and read-only, as a MappedFile is.
  std::string_view file;
};

/// `line` is "BEGIN-END RIGHTS OFFSET DEVICE INODE PATH".
Mapping parse_mapping(std::string_view line) {
  Mapping mapping;
  const char* const end = line.data() + line.size();
  const char* const dash = std::from_chars(line.data(), end, mapping.begin, 16).ptr;
  if (dash == end) return {};
  const char* const rights = std::from_chars(dash + 1, end, mapping.end, 16).ptr;
  mapping.is_input = std::string_view(rights, end).starts_with(" r--s");
  mapping.file = line.substr(std::min(line.find('/'), line.size()));
  return mapping;
}

/// Calls `visit` for each mapped file. It allocates nothing, so a signal handler may use it.
template <class Visit>
void for_each_mapping(const Visit& visit) {
  const int maps = ::open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  if (maps < 0) return;
  std::array<char, 4096> block{};
  std::array<char, PATH_MAX + 256> line{};
  size_t length = 0;
  for (ssize_t count = 0; (count = ::read(maps, block.data(), block.size())) > 0;) {
    for (const char letter : std::span(block).first(count)) {
      if (letter == '\n') {
        const Mapping mapping = parse_mapping({line.data(), std::exchange(length, 0)});
        if (!mapping.file.empty()) visit(mapping);
      } else if (length < line.size()) {
        line[length++] = letter;
      }
    }
  }
  ::close(maps);
}

[[noreturn]] void exit_naming(std::string_view file) {
  // Other threads may fault too, and then wait for the first one to end the process.
  static std::atomic_flag reporting;
  while (reporting.test_and_set()) ::pause();
  const auto piece = [](std::string_view text) {
    return iovec{const_cast<char*>(text.data()), text.size()};
  };
  const std::array pieces{
      piece("error: "), piece(file),
      piece(" was cut short, or could no longer be read, while it was in use. Restore it and run "
            "the command again; what was saved before is intact\n")};
  [[maybe_unused]] const ssize_t written = ::writev(STDERR_FILENO, pieces.data(), pieces.size());
  ::_exit(1);
}

void on_bus_error(int signal, siginfo_t* fault, void* /*context*/) {
  if (fault->si_code == BUS_ADRERR) {
    const auto address = reinterpret_cast<uintptr_t>(fault->si_addr);
    for_each_mapping([&](const Mapping& mapping) {
      if (mapping.is_input && address >= mapping.begin && address < mapping.end) {
        exit_naming(mapping.file);
      }
    });
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

void name_files_that_fault() {
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  ::sigaction(SIGBUS, &action, nullptr);
}

MappedInputs::MappedInputs() {
  std::set<Path> files;
  for_each_mapping([&](const Mapping& mapping) {
    if (mapping.is_input) files.emplace(mapping.file);
  });
  for (const Path& file : files) {
    if (const Stamp stamp = Stamp::of(file); stamp.size > 0) {
      inputs_.push_back({file, stamp, file_digest(file)});
    }
  }
}

std::optional<MappedInputs::Rewrite> MappedInputs::find_rewrite() const {
  std::optional<Rewrite> found;
  for (const auto& [file, stamp, digest] : inputs_) {
    const Stamp now = Stamp::of(file);
    if (now.inode != stamp.inode || now == stamp) continue;
    found = Rewrite{file, now.size == stamp.size && file_digest(file) == digest};
    if (!found->looks_the_same) break;
  }
  return found;
}

MappedInputs::Stamp MappedInputs::Stamp::of(const Path& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) != 0) return {};
  return {status.st_ino, status.st_size,
          status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

}  // namespace bevatron
