#include "backend/cpu/row_blocks.h"

namespace bevatron::cpu {
namespace {

/// Below this, a task costs more to start than to do.
constexpr int64_t kSmallestRowTask = 4096;

int64_t rows_holding(int64_t elements, Shape shape) {
  return ceil_div(elements, std::max<int64_t>(shape.cols, 1));
}

}  // namespace

int64_t rows_per_task(Shape shape) {
  constexpr int64_t kEnoughTasks = 256;
  return std::clamp(shape.rows / kEnoughTasks, rows_holding(kSmallestRowTask, shape),
                    rows_holding(4 * Team::kTaskElements, shape));
}

int64_t rows_per_partial(Shape shape) {
  constexpr int64_t kFewestRows = 16;  // Or the partial sums would rival the rows in bytes.
  constexpr int64_t kMostPartials = 128;
  return std::max(
      {kFewestRows, rows_holding(kSmallestRowTask, shape), ceil_div(shape.rows, kMostPartials)});
}

RowType::RowType(const Kernels& target, std::initializer_list<const Tensor*> operands)
    : dtype((*operands.begin())->dtype()), kernels(target.typed.of(dtype)) {
  converts = kernels == nullptr || std::ranges::any_of(operands, [&](const Tensor* operand) {
               return *operand && operand->dtype() != dtype;
             });
  if (!converts) return;
  dtype = DType::f32;
  kernels = target.typed.f32;
}

TypedRows RowBlock::place(const Tensor& tensor) {
  if (!tensor) return {};
  if (tensor.dtype() == dtype) return {tensor.address(first), tensor.row_stride() * size_of(dtype)};
  return {reinterpret_cast<std::byte*>(worker.scratch(rows * tensor.cols())),
          tensor.cols() * size_of(DType::f32)};
}

TypedRows RowBlock::read(const Tensor& tensor) {
  const TypedRows values = place(tensor);
  if (tensor && tensor.dtype() != dtype)
    worker.read(tensor, first, 0, {rows, tensor.cols()}, values.row<float>(0));
  return values;
}

TypedRows RowBlock::read_vector(const Tensor& tensor) {
  if (!tensor || tensor.dtype() == dtype) return {tensor.address()};
  float* values = worker.scratch(tensor.count());
  worker.read(tensor, 0, 0, {1, tensor.count()}, values);
  return {reinterpret_cast<std::byte*>(values)};
}

TypedRows RowBlock::written(const Tensor& tensor, TypedRows values) {
  if (tensor && tensor.dtype() != dtype) unstored_.emplace_back(&tensor, values);
  return values;
}

void RowBlock::finish() {
  for (const auto& [tensor, values] : unstored_)
    worker.write(values.row<float>(0), *tensor, first, 0, Shape{rows, tensor->cols()});
}

PartialSums::PartialSums(OpRunner& memory, Shape shape, std::initializer_list<GradientSink> sinks)
    : shape_(shape), step_(rows_per_partial(shape)) {
  for (const GradientSink& sink : sinks) {
    places_.push_back(sink.sum ? std::ssize(wanted_) : -1);
    if (sink.sum) wanted_.push_back(sink);
  }
  if (wanted_.empty()) return;
  padded_width_ = round_up(wanted_.front().sum.count(), kColumnGroup);
  partials_ =
      memory.empty(DType::f32, {ceil_div(shape.rows, step_), std::ssize(wanted_) * padded_width_});
}

float* PartialSums::of(int64_t part, size_t sink) const {
  return places_[sink] >= 0 ? partials_.data<float>(part) + places_[sink] * padded_width_ : nullptr;
}

void PartialSums::finish(Team& team, const RowType& type) const {
  const int64_t width = wanted_.front().sum.count();
  const int64_t step =
      round_up(ceil_div(kSmallestRowTask, std::max<int64_t>(partials_.rows(), 1)), kColumnGroup);
  const int64_t pieces = ceil_div(width, step);
  team.for_tasks(std::ssize(wanted_) * pieces, [&](Worker& worker, int64_t task) {
    const GradientSink& sink = wanted_[task / pieces];
    const int64_t first = task % pieces * step;
    const int64_t padded = std::min(step, padded_width_ - first);
    float* total = worker.scratch(padded);
    std::fill_n(total, padded, 0.0F);
    const TypedRows parts{partials_.address(0, task / pieces * padded_width_ + first),
                          partials_.cols() * size_of(DType::f32)};
    worker.kernels.typed.f32->sum_rows(parts, {partials_.rows(), padded}, total);
    type.kernels->order(total, padded);
    float* out = sink.sum.data<float>() + first;
    worker.scale(total, 1, sink.accumulate ? out : nullptr, out, std::min(step, width - first));
  });
}

}  // namespace bevatron::cpu
