#include "fuzz/target.h"

#include <fstream>
#include <iterator>

#include "base/error.h"

namespace bevatron::test {

bool FuzzTarget::accepts(std::string_view input) const {
  try {
    parse(input);
    return true;
  } catch (const Error& error) {
    if (std::string_view(error.what()).starts_with("internal error")) throw;
    return false;
  }
}

std::vector<FuzzTarget> fuzz_targets(const Path& scratch) {
  std::vector<FuzzTarget> targets{index_target(scratch),   rendezvous_target(),
                                  flags_target(scratch),   deepspeed_target(scratch),
                                  metrics_target(scratch), short_texts_target()};
  for (const auto& group :
       {checkpoint_targets(scratch), image_data_targets(scratch), row_targets(scratch),
        chat_targets(), serving_targets(scratch), model_folder_targets(scratch)}) {
    targets.insert(targets.end(), group.begin(), group.end());
  }
  return targets;
}

void replace_file(const Path& file, std::string_view contents) {
  std::filesystem::remove(file);  // Overwriting would make ext4 wait for the disk.
  std::ofstream(file, std::ios::binary) << contents;
}

Path fixture_path(const Path& relative) { return BEVATRON_FIXTURES / relative; }

std::string bytes_of_file(const Path& file) {
  std::ifstream stream(file, std::ios::binary);
  return {std::istreambuf_iterator<char>(stream), {}};
}

}  // namespace bevatron::test
