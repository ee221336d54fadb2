#pragma once

#include <map>
#include <memory>
#include <string>

#include "formats/foreign/file_matrix.h"
#include "formats/foreign/foreign_tensor.h"
#include "formats/torch/zip_reader.h"

namespace bevatron {

/// The tensors of another program's files, under their names there. Each must be accounted for.
struct FoundTensors {
  std::string origin;  ///< The file or folder, for errors.
  std::map<std::string, TiledMatrix, std::less<>> matrices;

  void add(const std::string& name, TiledMatrix matrix);
  /// A tensor that is absent is an error that names it.
  const TiledMatrix& at(std::string_view name) const;
  /// Removes the tensor, checks it, and returns it untransposed.
  TiledMatrix take(const ForeignTensor& tensor);
  /// Refuses tensors that are left over, since the model would not be the same without them.
  void expect_none_left() const;
};

/// Assembles a Checkpoint from foreign tensors, without reading their values.
class Importer {
 public:
  explicit Importer(const CheckpointInfo& info) : Importer(info, logical_tensors(info.model)) {}
  /// For only a part of a model.
  Importer(CheckpointInfo info, const std::vector<LogicalTensor>& tensors);

  /// Makes the segments of `tensor` refer to `matrix`.
  void place(const ForeignTensor& tensor, const TiledMatrix& matrix);
  /// Says that `tensor` was frozen, and so has no state.
  void leave_out_adam(const ForeignTensor& tensor);
  /// What has been placed, in the form of `tensor`.
  TiledMatrix view(const ForeignTensor& tensor) const;
  /// `records` are the files' own checksums, for Checkpoint::verify_files.
  std::unique_ptr<Checkpoint> finish(std::vector<ZipRecord> records) &&;

 private:
  CheckpointInfo info_;
  std::map<std::string, TiledMatrix, std::less<>> tensors_;
};

}  // namespace bevatron
