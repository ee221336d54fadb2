#include "data/io/mapped_inputs.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <climits>
#include <csignal>
#include <utility>

#include "data/io/file_digest.h"

namespace bevatron {
namespace {

struct Mapping {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  bool is_input = false;      ///< Shared and read-only, as a MappedFile is.
  std::string_view identity;  ///< "DEVICE INODE"
  std::string_view file;      ///< Its present name.
};

/// `line` is "BEGIN-END RIGHTS OFFSET DEVICE INODE PATH".
Mapping parse_mapping(std::string_view line) {
  Mapping mapping;
  const char* const end = line.data() + line.size();
  const char* const dash =
      std::from_chars(line.data(), line.data() + line.size(), mapping.begin, 16).ptr;
  if (dash == end) return {};
  const char* const rights = std::from_chars(dash + 1, end, mapping.end, 16).ptr;
  mapping.is_input = std::string_view(rights, end).starts_with(" r--s");
  mapping.file = line.substr(std::min(line.find('/'), line.size()));
  const char* device = rights;
  for (int field = 0; field < 2 && device != end; ++field) device = std::find(device + 1, end, ' ');
  const char* past = device;
  for (int field = 0; field < 2 && past != end; ++field) past = std::find(past + 1, end, ' ');
  mapping.identity = {device, past};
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

struct MappedName {
  Path file;
  const std::byte* start = nullptr;
};

std::map<std::string, MappedName> mapped_names() {
  std::map<std::string, MappedName> names;
  for_each_mapping([&](const Mapping& mapping) {
    if (!mapping.is_input) return;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel lists addresses as numbers.
    const auto* start = reinterpret_cast<const std::byte*>(mapping.begin);
    names.try_emplace(std::string(mapping.identity), MappedName{mapping.file, start});
  });
  return names;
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
  for (const auto& [identity, name] : mapped_names()) {
    if (const Stamp stamp = Stamp::of(name.file); stamp.size > 0) {
      inputs_[identity] = {name.file, stamp, file_digest(name.file)};
    }
  }
}

MappedInputs::Finding MappedInputs::find_change() {
  Finding worst;
  for (const auto& [identity, name] : mapped_names()) {
    const auto input = inputs_.find(identity);
    if (input == inputs_.end()) continue;
    const Change change = input->second.compare(name.file, name.start);
    if (change > worst.change) worst = {change, input->second.file};
  }
  return worst;
}

MappedInputs::Change MappedInputs::Input::compare(const Path& name, const std::byte* start) {
  const Stamp now = Stamp::of(name);
  if (now == stamp) return Change::none;
  if (now.inode != stamp.inode) {  // Only the mapping is left of it.
    const std::span contents(start, static_cast<size_t>(stamp.size));
    return contents_digest(contents) == digest ? Change::none : Change::rewritten;
  }
  if (now.size != stamp.size || file_digest(name) != digest) return Change::rewritten;
  const bool is_verified = stamp.size <= kWholeDigestBytes;
  if (now.modified != stamp.modified) return is_verified ? Change::touched : Change::unverified;
  const bool is_explained = name != file || now.links_and_rights != stamp.links_and_rights;
  if (!is_verified && !is_explained) return Change::unverified;
  file = name;
  stamp = now;
  return Change::none;
}

MappedInputs::Stamp MappedInputs::Stamp::of(const Path& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) != 0) return {};
  const auto nanoseconds = [](timespec time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; };
  return {status.st_ino,
          status.st_size,
          nanoseconds(status.st_mtim),
          nanoseconds(status.st_ctim),
          {status.st_nlink, status.st_mode, status.st_uid, status.st_gid}};
}

}  // namespace bevatron
