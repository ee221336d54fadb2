#include "base/error.h"
#include "data/energon_sets.h"
#include "data/images/decode.h"
#include "data/multimodal/verify.h"
#include "fuzz/target.h"

namespace bevatron::test {
namespace {

/// Throws the first fault of a sample too.
void read_whole(const Path& data) {
  for (const DatasetReport& report : verify_image_data(data, 1)) {
    if (!report.faults.empty()) fail("{}", report.faults.front().reason);
  }
}

/// Each input takes the place of `file`, whose own contents are the seed.
FuzzTarget file_target(const std::string& name, const Path& file, const Path& data) {
  return {name, {bytes_of_file(file)}, [file, data](std::string_view input) {
            replace_file(file, input);
            read_whole(data);
          }};
}

Path write_dialogues(const Path& folder) {
  const TarMember image{"png", bytes_of_file(fixture_path("images/palette.png"))};
  const TarMember turns{
      "json", R"([{"from": "human", "value": "<image-1>?"}, {"from": "gpt", "value": "Yes"}])"};
  return write_energon_set(folder, "SimilarityInterleavedSample", "images: '*', texts: json",
                           {{"a", {image, turns}}, {std::string(120, 'b'), {turns, image}}});
}

FuzzTarget image_target() {
  FuzzTarget target{"image", {}, [](std::string_view input) { decode_image(input); }};
  for (const char* name :
       {"turned.jpg", "progressive.jpg", "cmyk.jpg", "turned.png", "clear.png", "turned.webp"}) {
    target.seeds.push_back(bytes_of_file(fixture_path("images") / name));
  }
  return target;
}

}  // namespace

std::vector<FuzzTarget> image_data_targets(const Path& scratch) {
  const Path unindexed = write_dialogues(scratch / "unindexed");
  std::filesystem::remove(unindexed / "s.tar.idx");
  const Path indexed = write_dialogues(scratch / "indexed");
  const Path split = write_dialogues(scratch / "split");
  replace_file(split / ".nv-meta/split.yaml",
               "exclude: ['s.tar/{0..3}']\nsplit_parts:\n  train: ['{s,s}.tar']\n");
  write_dialogues(scratch / "blended");
  const Path blend = scratch / "blend.yaml";
  replace_file(blend,
               "splits:\n  train:\n    datasets:\n    - &a {path: blended, weight: 2}\n"
               "    - {<<: *a, split_part: val, subflavors: {x: true}}\n");
  return {image_target(), file_target("tar", unindexed / "s.tar", unindexed),
          file_target("tar-index", indexed / "s.tar.idx", indexed),
          file_target("split", split / ".nv-meta/split.yaml", split),
          file_target("metadataset", blend, blend)};
}

}  // namespace bevatron::test
