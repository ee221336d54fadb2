#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"

// WebDataset's tars: neighbouring members whose names agree up to the first dot of the file name
// form a sample. Other members, such as folders and hidden files, are passed over.

namespace bevatron {

inline constexpr int64_t kMaxTarSampleBytes = int64_t{1} << 30;

struct TarMember {
  std::string extension;  ///< All that follows the first dot.
  std::string contents;
};

struct TarSample {
  std::string name;
  std::vector<TarMember> members;
};

/// Where each sample's first header lies, and then where the last sample ends: what X.tar.idx
/// holds. `on_name`, if any, is given each sample's name. An Error cannot name the file.
std::vector<uint64_t> index_tar(std::span<const std::byte> tar,
                                const std::function<void(const std::string&)>& on_name = {});

/// `bytes` are those from one entry of the index to the next.
TarSample read_tar_sample(std::span<const std::byte> bytes);

/// X.tar.idx for X.tar.
Path tar_index_path(const Path& tar);

/// Writes a tar and its index. The same samples give the same bytes.
class TarWriter {
 public:
  explicit TarWriter(const Path& path);
  ~TarWriter();

  void add(const TarSample& sample);
  void finish();

  int64_t samples() const;
  int64_t bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bevatron
