#include "formats/foreign/foreign_tensor.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "tensor/host.h"

namespace bevatron {
namespace {

/// Several native blocks, so that few of them are read twice when the two do not line up.
constexpr int64_t kExportRunBytes = 8 * kRunBytes;

/// fp16 is the one target that can turn a finite weight into infinity.
void check_f16_range(const Tensor& run, std::string_view name) {
  const std::span bits(reinterpret_cast<const uint16_t*>(run.address()), run.count());
  if (std::ranges::none_of(bits, [](uint16_t code) { return (code & 0x7FFF) == 0x7C00; })) return;
  fail("{} has values beyond the range of fp16; convert to bf16 or fp32 instead", name);
}

std::vector<float> mean_row(const Checkpoint& source, const ForeignTensor::Segment& rows) {
  ForeignTensor whole;
  whole.stack(rows.name, rows.area);
  std::vector<double> sums(whole.shape.cols);
  stream_rows(source, whole, DType::f32, [&](const Tensor& run) {
    const auto values = run.values<float>();
    for (size_t first = 0; first < values.size(); first += sums.size()) {
      for (size_t col = 0; col < sums.size(); ++col) sums[col] += values[first + col];
    }
  });
  std::vector<float> mean(sums.size());
  std::ranges::transform(sums, mean.begin(), [&](double sum) {
    return static_cast<float>(sum / static_cast<double>(whole.shape.rows));
  });
  return mean;
}

}  // namespace

void ForeignTensor::stack(std::string tensor, const Rectangle& area) {
  segments.push_back({std::move(tensor), area});
  shape = {shape.rows + area.shape.rows, area.shape.cols};
}

std::vector<int64_t> ForeignTensor::stored_dims() const {
  if (!dims.empty()) return dims;
  if (vector) return {shape.rows};
  return transposed ? std::vector{shape.cols, shape.rows} : std::vector{shape.rows, shape.cols};
}

ForeignTensor ForeignTensor::turned_matrix(int64_t index) const {
  const int64_t count = std::ssize(segments) / turned_matrices;
  ForeignTensor matrix{.name = name};
  for (const Segment& segment : std::span(segments).subspan(index * count, count)) {
    matrix.stack(segment.name, segment.area);
  }
  return matrix;
}

ForeignTensor ForeignTensor::with_prefix(std::string_view prefix) const {
  ForeignTensor other = *this;
  other.averaged.reset();
  for (Segment& segment : other.segments) {
    if (!segment.name.empty()) segment.name.insert(0, prefix);
  }
  return other;
}

std::optional<LayerName> split_layer_name(std::string_view name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  const char* end = name.data() + name.size();
  uint16_t layer = 0;
  const auto [dot, error] = std::from_chars(name.data() + prefix.size(), end, layer);
  if (error != std::errc() || dot == end || *dot != '.') return std::nullopt;
  return LayerName{layer, {dot + 1, end}};
}

DType export_dtype(const Checkpoint& source, const ForeignTensor& tensor,
                   std::optional<DType> requested) {
  if (requested) return *requested;
  std::optional<DType> common;
  for (const ForeignTensor::Segment& segment : tensor.segments) {
    const auto stored = source.find(segment.name);
    if (stored)
      common = common.value_or(stored->dtype) == stored->dtype ? stored->dtype : DType::f32;
  }
  return common ? *common : source.find("embedding.words.weight").value().dtype;
}

void stream_rows(const Checkpoint& source, const ForeignTensor& tensor, DType dtype,
                 const std::function<void(const Tensor&)>& sink) {
  const int64_t step = rows_per_run(tensor.shape, dtype, kExportRunBytes);
  RunBuffer buffer;
  const auto stream = [&](const ForeignTensor::Segment& segment) {
    const auto stored = source.find(segment.name);
    const Rectangle& area = segment.area;
    for (int64_t row = area.row; row < area.row_end(); row += step) {
      const Tensor run =
          buffer.take(dtype, {std::min(step, area.row_end() - row), tensor.shape.cols});
      if (!stored || area.shape.cols < run.cols()) std::memset(run.address(), 0, run.byte_count());
      if (stored && area.shape.cols > 0) {
        const TensorPiece piece{segment.name, stored->shape, row, area.col,
                                run.slice_cols(0, area.shape.cols)};
        source.read({&piece, 1});
        if (dtype == DType::f16 && stored->dtype != dtype) check_f16_range(run, segment.name);
      }
      sink(run);
    }
  };
  int64_t padding = tensor.shape.rows;
  for (const ForeignTensor::Segment& segment : tensor.segments) {
    stream(segment);
    padding -= segment.area.shape.rows;
  }
  if (padding == 0 || !tensor.averaged) {
    return stream({.area = {0, 0, {padding, tensor.shape.cols}}});
  }
  std::vector<float> mean = mean_row(source, *tensor.averaged);
  const Tensor row = buffer.take(dtype, {1, tensor.shape.cols});
  copy_on_host(Tensor::borrow(std::span(mean)).reshape(row.shape()), row);
  for (; padding > 0; --padding) sink(row);
}

void read_whole(const Checkpoint& source, const ForeignTensor& tensor, const Tensor& values) {
  int64_t row = 0;
  stream_rows(source, tensor, values.dtype(), [&](const Tensor& run) {
    copy_on_host(run, values.slice_rows(row, run.rows()));
    row += run.rows();
  });
}

}  // namespace bevatron
