#include "formats/hugging_face/carried_export.h"

#include <algorithm>

#include "formats/hugging_face/kept_config.h"

namespace bevatron::hugging_face {

CarriedExport::CarriedExport(const Heritage& heritage) : carried_(heritage.tensors) {
  const std::optional<JsonField> config = source_settings(heritage);
  QuantizedTensors quantized(config ? read_quantization(*config) : Quantization());
  for (const CarriedTensor& tensor : heritage.tensors) {
    if (!quantized.take(tensor.file, tensor.entry)) {
      plain_.push_back(tensor);
    } else if (tensor.checksum) {
      carried_.read(tensor);  // Widening looks at no checksum.
    }
  }
  widened_ = quantized.widened();
}

std::vector<SafetensorsEntry> CarriedExport::entries() const {
  std::vector<SafetensorsEntry> entries;
  entries.reserve(plain_.size() + widened_.size());
  for (const CarriedTensor& tensor : plain_) entries.push_back(tensor.entry);
  for (const WidenedTensor& tensor : widened_) {
    entries.push_back({tensor.name, DType::bf16, tensor.dims});
  }
  return entries;
}

void CarriedExport::write(size_t index, SafetensorsWriter& writer) const {
  if (index < plain_.size()) {
    if (plain_[index].entry.byte_count() > 0) writer.append(carried_.read(plain_[index]));
    return;
  }
  const TiledMatrix& values = widened_.at(index - plain_.size()).values;
  const auto [rows, cols] = values.shape();
  const int64_t step = rows_per_run(values.shape(), DType::bf16);
  RunBuffer buffer;
  for (int64_t row = 0; row < rows; row += step) {
    const Tensor run = buffer.take(DType::bf16, {std::min(step, rows - row), cols});
    values.read(row, 0, run);
    writer.append(run);
  }
}

}  // namespace bevatron::hugging_face
