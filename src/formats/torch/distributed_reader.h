#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/torch/torch_reader.h"

namespace bevatron {

/// A folder written by torch.distributed.checkpoint: a pickled `.metadata` that lists the chunks of
/// each tensor, and `.distcp` files in which each chunk is the output of one torch.save.
class DistributedCheckpoint {
 public:
  struct Chunk {
    std::vector<int64_t> origin;
    TorchTensor values;
  };

  struct Array {
    std::vector<int64_t> dims;
    std::vector<Chunk> chunks;  ///< Each lies inside `dims`.
  };

  explicit DistributedCheckpoint(const Path& folder);

  std::vector<std::string> tensor_names() const;
  bool has_tensor(const std::string& name) const { return dims_.contains(name); }
  /// The first whose name begins so, in the order of tensor_names().
  std::optional<std::string> first_tensor(const std::string& prefix) const;
  /// Whether the name of any item begins so.
  bool has_prefix(const std::string& prefix) const;
  const std::vector<int64_t>& dims(const std::string& name) const { return dims_.at(name); }
  Array tensor(const std::string& name);
  /// An item that is no tensor; nothing if it is absent.
  std::optional<TorchFile> object(const std::string& name);

  /// The checksums of what has been asked for so far.
  const std::vector<ZipRecord>& records() const { return records_; }

 private:
  struct Place {
    std::vector<int64_t> origin;
    std::shared_ptr<const Path> file;
    int64_t offset = 0;
    int64_t length = 0;
  };

  void read_metadata(const Path& folder, std::string_view bytes);
  TorchFile open(const Place& place);

  std::map<std::string, std::vector<int64_t>> dims_;
  std::map<std::string, std::vector<Place>> places_;
  std::vector<ZipRecord> records_;
};

}  // namespace bevatron
