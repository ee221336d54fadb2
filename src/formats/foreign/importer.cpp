#include "formats/foreign/importer.h"

#include <algorithm>
#include <set>
#include <utility>

#include "checkpoint/folders.h"

namespace bevatron {
namespace {

class ImportedCheckpoint final : public Checkpoint {
 public:
  ImportedCheckpoint(CheckpointInfo info, std::map<std::string, TiledMatrix, std::less<>> tensors,
                     std::vector<ZipRecord> records)
      : info_(std::move(info)), tensors_(std::move(tensors)), records_(std::move(records)) {}

  const CheckpointInfo& info() const override { return info_; }

  std::vector<std::string> tensor_names() const override {
    std::vector<std::string> names;
    names.reserve(tensors_.size());
    for (const auto& [name, matrix] : tensors_) names.push_back(name);
    return names;
  }

  std::optional<StoredTensor> find(std::string_view name) const override {
    const auto tensor = tensors_.find(name);
    if (tensor == tensors_.end()) return std::nullopt;
    return StoredTensor{tensor->second.shape(), tensor->second.dtype()};
  }

  void read(std::span<const TensorPiece> pieces) const override {
    for (const TensorPiece& piece : pieces) check_request(*this, piece);
    for (const TensorPiece& piece : pieces) {
      tensors_.at(piece.name).read(piece.row, piece.col, piece.values);
    }
  }

  void verify_files() const override {
    for (const ZipRecord& record : records_) treating_errors_as_damage([&] { record.verify(); });
  }

  void verify(std::span<const TensorPiece> pieces) const override {
    if (records_.empty()) return;
    std::map<Path, std::set<int64_t>> starts;
    for (const TensorPiece& piece : pieces) {
      check_request(*this, piece);
      for (const FileMatrix& part : tensors_.at(piece.name).slice(area_of(piece)).parts()) {
        starts[*part.file].insert(part.offset);
      }
    }
    for (const ZipRecord& record : records_) {
      const std::set<int64_t>& in_file = starts[*record.file];
      const auto start = in_file.lower_bound(record.offset);
      if (start == in_file.end() || *start >= record.offset + record.size) continue;
      treating_errors_as_damage([&] { record.verify(); });
    }
  }

 private:
  CheckpointInfo info_;
  std::map<std::string, TiledMatrix, std::less<>> tensors_;
  std::vector<ZipRecord> records_;
};

bool is_unquantized(DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16 || dtype == DType::f64;
}

/// Columns of padding read the heads that a tower was given to divide evenly. A converter zeroes
/// them, but a run from random weights trains them, which shows in any row.
void expect_idle_heads(const ForeignTensor& tensor, const TiledMatrix& matrix, const Path& folder) {
  if (tensor.segments.empty()) return;
  const int64_t real = tensor.segments.front().area.shape.cols;
  std::vector<float> padding(tensor.shape.cols - real);
  if (padding.empty()) return;
  matrix.read(0, real, Tensor::borrow(std::span(padding)).reshape({1, std::ssize(padding)}));
  if (std::ranges::count(padding, 0.0F) == std::ssize(padding)) return;
  fail(
      "{}: the heads that pad {} are not zero, which is not supported; Megatron leaves them so "
      "when the tower starts from random weights",
      folder.string(), tensor.name);
}

}  // namespace

void FoundTensors::add(const std::string& name, TiledMatrix matrix) {
  if (!matrices.emplace(name, std::move(matrix)).second) fail("{} holds {} twice", origin, name);
}

const TiledMatrix& FoundTensors::at(std::string_view name) const {
  const auto found = matrices.find(name);
  if (found == matrices.end()) fail("{} lacks the tensor {}, which its model needs", origin, name);
  return found->second;
}

TiledMatrix FoundTensors::take(const ForeignTensor& tensor) {
  const TiledMatrix stored = at(tensor.name);
  const Shape expected =
      tensor.transposed ? Shape{tensor.shape.cols, tensor.shape.rows} : tensor.shape;
  if (stored.shape() != expected) {
    fail("{}: {} has shape {}, but the settings saved with it imply {}", origin, tensor.name,
         format_shape(stored.shape()), format_shape(expected));
  }
  if (!is_unquantized(stored.dtype())) {
    fail(
        "{}: {} is {}, but weights that are quantized in this way are not supported; use the "
        "16-bit or 32-bit ones",
        origin, tensor.name, name_of(stored.dtype()));
  }
  matrices.erase(tensor.name);
  return tensor.transposed ? stored.transposed() : stored;
}

void FoundTensors::expect_none_left() const {
  if (matrices.empty()) return;
  fail(
      "{} holds the tensor {}{}, for which the model has no place; its architecture is not "
      "supported",
      origin, matrices.begin()->first,
      matrices.size() > 1 ? fmt::format(" and {} more", matrices.size() - 1) : "");
}

Importer::Importer(CheckpointInfo info, const std::vector<LogicalTensor>& tensors)
    : info_(std::move(info)) {
  const bool has_adam = info_.training && info_.training->optimizer;
  for (const LogicalTensor& tensor : tensors) {
    tensors_.emplace(tensor.name, TiledMatrix(tensor.shape));
    if (!has_adam) continue;
    for (const std::string_view prefix : {kAdamMeanPrefix, kAdamVariancePrefix}) {
      tensors_.emplace(std::string(prefix) + tensor.name, TiledMatrix(tensor.shape));
    }
  }
}

void Importer::place(const ForeignTensor& tensor, const TiledMatrix& matrix) {
  expect_idle_heads(tensor, matrix, info_.folder);
  int64_t row = 0;
  for (const auto& [name, area] : tensor.segments) {
    if (!name.empty())
      tensors_.at(name).place(area.row, area.col, matrix.slice({row, 0, area.shape}));
    row += area.shape.rows;
  }
}

void Importer::leave_out_adam(const ForeignTensor& tensor) {
  for (const std::string_view prefix : {kAdamMeanPrefix, kAdamVariancePrefix}) {
    for (const auto& [name, area] : tensor.segments) tensors_.erase(std::string(prefix) + name);
  }
}

TiledMatrix Importer::view(const ForeignTensor& tensor) const {
  TiledMatrix matrix(tensor.shape);
  int64_t row = 0;
  for (const auto& [name, area] : tensor.segments) {
    if (!name.empty()) matrix.place(row, 0, tensors_.at(name).slice(area));
    row += area.shape.rows;
  }
  return matrix;
}

std::unique_ptr<Checkpoint> Importer::finish(std::vector<ZipRecord> records) && {
  for (const auto& [name, matrix] : tensors_) {
    if (matrix.complete()) continue;
    fail<DamagedCheckpoint>("{} does not hold each part of {} exactly once", info_.folder.string(),
                            name);
  }
  return std::make_unique<ImportedCheckpoint>(std::move(info_), std::move(tensors_),
                                              std::move(records));
}

}  // namespace bevatron
