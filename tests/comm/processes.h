#pragma once

#include <chrono>
#include <fstream>
#include <string>
#include <thread>

#include "support/process.h"

// Shared by the tests that run ranks as processes.

namespace bevatron::test {

inline int occurrences(std::string_view text, std::string_view part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

inline std::vector<pid_t> children_of(pid_t parent) {
  const std::string id = std::to_string(parent);
  std::ifstream list("/proc/" + id + "/task/" + id + "/children");
  return {std::istream_iterator<pid_t>(list), std::istream_iterator<pid_t>()};
}

/// Whether a process that is not our child ends, or has ended, within a generous time.
inline bool ends_soon(pid_t process) {
  for (int attempt = 0; attempt < 3000; ++attempt) {
    std::string id, name, state;
    std::ifstream("/proc/" + std::to_string(process) + "/stat") >> id >> name >> state;
    if (state.empty() || state == "Z") return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

}  // namespace bevatron::test
