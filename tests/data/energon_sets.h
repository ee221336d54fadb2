#pragma once

#include <fmt/core.h>

#include "data/energon/tar.h"

namespace bevatron::test {

inline void write_tar(const Path& path, const std::vector<TarSample>& samples) {
  create_folder(path.parent_path());
  TarWriter writer(path);
  for (const TarSample& sample : samples) writer.add(sample);
  writer.finish();
}

/// A data set whose one shard, s.tar, is both its training and its validation split.
inline Path write_energon_set(const Path& folder, std::string_view type, std::string_view field_map,
                              const std::vector<TarSample>& samples) {
  write_tar(folder / "s.tar", samples);
  const Path meta = folder / ".nv-meta";
  create_folder(meta);
  write_file_atomically(meta / ".info.yaml",
                        fmt::format("shard_counts:\n  s.tar: {}\n", samples.size()));
  write_file_atomically(meta / "split.yaml", "split_parts:\n  train: [s.tar]\n  val: [s.tar]\n");
  write_file_atomically(
      meta / "dataset.yaml",
      fmt::format("sample_type:\n  __class__: {}\nfield_map: {{{}}}\n", type, field_map));
  return folder;
}

}  // namespace bevatron::test
