#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "formats/foreign/file_matrix.h"
#include "formats/torch/pickle_reader.h"
#include "formats/torch/zip_reader.h"

namespace bevatron {

/// A tensor in a file, known to lie inside its storage.
struct TorchTensor {
  std::shared_ptr<const Path> file;
  int64_t offset = 0;
  DType dtype = DType::f32;
  std::vector<int64_t> dims;
  std::vector<int64_t> strides;

  /// tensor[index]
  TorchTensor at(int64_t index) const;
  /// In its weight_shape(). Fails, naming `name`, if it has none.
  FileMatrix matrix(std::string_view name) const;
};

/// What torch.save wrote, as a zip archive or in the format before PyTorch 1.6. Only the pickle is
/// read; tensors stay in the file.
class TorchFile {
 public:
  /// Faults of structure are a DamagedCheckpoint.
  static TorchFile open(const Path& path);
  /// `bytes` are those of `file` from `offset` on. They are not needed afterwards.
  TorchFile(std::string_view bytes, std::shared_ptr<const Path> file, int64_t offset);

  PickleFields root() const { return {pickle_->root(), file_->string()}; }
  const std::vector<ZipRecord>& records() const { return records_; }

  /// Nothing if `value` is no tensor. `name` is for errors.
  std::optional<TorchTensor> tensor(const PickleValue& value, std::string_view name) const;
  /// A Python number, or the only element of a tensor.
  double number(const PickleFields& parent, std::string_view key) const;

 private:
  struct Storage {
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  void read_zip(std::string_view bytes, int64_t offset);
  void read_legacy(std::string_view bytes, int64_t offset);

  std::shared_ptr<const Path> file_;
  std::optional<Pickle> pickle_;
  std::map<std::string, Storage, std::less<>> storages_;
  std::vector<ZipRecord> records_;
};

inline std::string_view text_of(const MappedFile& file) {
  return {reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()};
}

}  // namespace bevatron
