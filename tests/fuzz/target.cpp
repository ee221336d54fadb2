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
  std::vector<FuzzTarget> targets = checkpoint_targets(scratch);
  targets.push_back(index_target(scratch));
  targets.push_back(rendezvous_target());
  targets.push_back(flags_target(scratch));
  targets.push_back(deepspeed_target(scratch));
  for (FuzzTarget& target : image_data_targets(scratch)) targets.push_back(std::move(target));
  for (FuzzTarget& target : row_targets(scratch)) targets.push_back(std::move(target));
  for (FuzzTarget& target : chat_targets()) targets.push_back(std::move(target));
  for (FuzzTarget& target : serving_targets(scratch)) targets.push_back(std::move(target));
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
