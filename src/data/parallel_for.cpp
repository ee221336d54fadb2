#include "data/parallel_for.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace bevatron {

void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  const auto take_turns = [&] {
    try {
      for (int64_t index = next++; index < count; index = next++) work(index);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> helpers;  // Destroying one waits for its thread.
  for (int64_t helper = 1; helper < std::min<int64_t>(threads, count); ++helper) {
    helpers.push_back(std::async(std::launch::async, take_turns));
  }
  take_turns();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace bevatron
