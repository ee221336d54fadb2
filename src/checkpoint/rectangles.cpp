#include "checkpoint/rectangles.h"

#include <algorithm>

namespace bevatron {

bool Rectangle::inside(Shape whole) const {
  return row >= 0 && col >= 0 && shape.rows >= 0 && shape.cols >= 0 && row_end() <= whole.rows &&
         col_end() <= whole.cols;
}

std::optional<Rectangle> overlap(const Rectangle& a, const Rectangle& b) {
  const int64_t row = std::max(a.row, b.row);
  const int64_t col = std::max(a.col, b.col);
  const Shape shape{std::min(a.row_end(), b.row_end()) - row,
                    std::min(a.col_end(), b.col_end()) - col};
  if (shape.rows <= 0 || shape.cols <= 0) return std::nullopt;
  return Rectangle{row, col, shape};
}

bool covers_once(std::vector<Rectangle> parts, Shape whole) {
  std::ranges::sort(parts, {}, &Rectangle::row);
  int64_t covered = 0;
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    if (!part->inside(whole)) return false;
    for (auto later = part + 1; later != parts.end() && later->row < part->row_end(); ++later) {
      if (overlap(*part, *later)) return false;
    }
    covered += part->shape.count();
  }
  return covered == whole.count();
}

Tensor view_of(const Tensor& values, const Rectangle& area, const Rectangle& part) {
  return values.slice_rows(part.row - area.row, part.shape.rows)
      .slice_cols(part.col - area.col, part.shape.cols);
}

int64_t rows_per_run(Shape shape, DType dtype, int64_t bytes) {
  return std::max<int64_t>(1, bytes / std::max<int64_t>(1, shape.cols * size_of(dtype)));
}

std::optional<int64_t> element_count(std::span<const int64_t> dims) {
  int64_t count = 1;
  int64_t bound = 1;  // A zero must not hide an overflow among the others.
  for (const int64_t dim : dims) {
    if (dim < 0 || dim > kMaxElements / bound) return std::nullopt;
    count *= dim;
    bound *= std::max<int64_t>(dim, 1);
  }
  return count;
}

std::optional<Shape> weight_shape(std::span<const int64_t> dims) {
  if (dims.size() < 2) return Shape{dims.empty() ? 1 : dims[0]};
  if (dims.size() == 3 && dims[0] == 1) return Shape{dims[1], dims[2]};
  const auto cols = element_count(dims.subspan(1));
  if (!cols || (dims.size() != 2 && dims.size() != 4)) return std::nullopt;
  return Shape{dims[0], *cols};
}

std::string format_shape(Shape shape) {
  if (shape.cols == 1) return fmt::format("[{}]", shape.rows);
  return fmt::format("[{}, {}]", shape.rows, shape.cols);
}

bool has_vocabulary_rows(std::string_view name) {
  name = without_state_prefix(name);
  return name == "embedding.words.weight" || name == "output.weight";
}

StoredTensor expect_tensor(const Checkpoint& checkpoint, std::string_view name, Shape shape) {
  const auto stored = checkpoint.find(name);
  if (!stored) {
    fail("{} has no tensor {}; check that the flags describe the saved model",
         checkpoint.info().folder.string(), name);
  }
  const bool trimmed = checkpoint.info().vocab_may_be_padded && has_vocabulary_rows(name) &&
                       shape.rows < stored->shape.rows && shape.cols == stored->shape.cols;
  if (stored->shape != shape && !trimmed) {
    fail(
        "{} holds {} with shape {}, but the model needs {}; check that the flags describe the "
        "saved model",
        checkpoint.info().folder.string(), name, format_shape(stored->shape), format_shape(shape));
  }
  return *stored;
}

void check_request(const Checkpoint& checkpoint, const TensorPiece& wanted) {
  expect_tensor(checkpoint, wanted.name, wanted.logical_shape);
  require(area_of(wanted).inside(wanted.logical_shape), "a piece lies outside its tensor");
}

Tensor RunBuffer::take(DType dtype, Shape shape) {
  const int64_t needed = shape.count() * size_of(dtype);
  if (needed > bytes_.count()) {
    bytes_ = {};  // The old and the new one are never held together.
    bytes_ = Tensor::on_host(DType::u8, {needed});
  }
  return {nullptr, bytes_.address(), dtype, shape};
}

}  // namespace bevatron
