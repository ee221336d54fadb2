#include "data/multimodal/verify.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "data/images/decode.h"
#include "data/parallel_for.h"

namespace bevatron {
namespace {

constexpr int64_t kSamplesAtOnce = 1 << 14;

DatasetReport verify_dataset(const DatasetEntry& entry, std::string_view split, int threads) {
  const DialogueSets sets({entry}, PromptBook::wordless());
  DatasetReport report{.split = split,
                       .folder = entry.folder,
                       .type = entry.type,
                       .weight = entry.weight,
                       .shards = std::ssize(entry.shards),
                       .samples = sets.size()};
  std::atomic<int64_t> images = 0;
  const auto check = [&](const Dialogue& dialogue) {
    if (std::ranges::count(dialogue.turns, Role::assistant, &ChatTurn::role) == 0) {
      fail("there is no answer to learn");
    }
    for (const std::string_view file : dialogue.image_files) decode_image(file);
    images += std::ssize(dialogue.image_files);
  };
  for (int64_t first = 0; first < sets.size(); first += kSamplesAtOnce) {
    std::vector<std::optional<SampleFault>> faults(std::min(kSamplesAtOnce, sets.size() - first));
    parallel_for(std::ssize(faults), threads, [&](int64_t at) {
      faults[at] = sets.read(sets.in_file_order(first + at), RandomKey().with(at), check);
    });
    for (std::optional<SampleFault>& fault : faults) {
      if (!fault) continue;
      ++report.unusable;
      if (report.faults.size() < kMaxListedFaults) report.faults.push_back(std::move(*fault));
    }
  }
  report.images = images;
  return report;
}

}  // namespace

std::vector<DatasetReport> verify_image_data(const Path& path, int threads) {
  std::vector<DatasetReport> reports;
  for (const std::string_view split : kSplitNames) {
    for (const DatasetEntry& entry : read_catalog(path, split)) {
      reports.push_back(verify_dataset(entry, split, threads));
    }
  }
  if (reports.empty()) fail("{} has no train, val or test split", path.string());
  return reports;
}

}  // namespace bevatron
