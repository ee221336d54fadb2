#include "checkpoint/heritage.h"

#include "checkpoint/folders.h"
#include "checkpoint/native/checksum.h"

namespace bevatron {

CarriedTensors::CarriedTensors(std::vector<CarriedTensor> tensors) : tensors_(std::move(tensors)) {
  for (const CarriedTensor& tensor : tensors_) {
    if (!files_.contains(tensor.file)) {
      files_.emplace(tensor.file, File::open_for_reading(tensor.file));
    }
  }
}

Tensor CarriedTensors::read(const CarriedTensor& tensor) const {
  const SafetensorsEntry& entry = tensor.entry;
  Tensor values = Tensor::on_host(entry.dtype, entry.shape());
  treating_errors_as_damage([&] { files_.at(tensor.file).read_at(entry.offset, values.bytes()); });
  if (tensor.checksum && checksum_of(values.bytes()) != tensor.checksum) {
    fail<DamagedCheckpoint>("{} is damaged: {} does not match its checksum", tensor.file.string(),
                            entry.name);
  }
  return values;
}

void CarriedTensors::verify() const {
  for (const CarriedTensor& tensor : tensors_) {
    if (tensor.checksum) read(tensor);
  }
}

void CarriedTensors::move_to(const Path& file) {
  std::vector<SafetensorsEntry> entries;
  entries.reserve(tensors_.size());
  for (const CarriedTensor& tensor : tensors_) entries.push_back(tensor.entry);
  SafetensorsWriter writer(file, entries);
  std::vector<CarriedTensor> moved;
  for (const CarriedTensor& tensor : tensors_) {
    const Tensor values = read(tensor);
    writer.append(values);
    moved.push_back({file, writer.entries()[moved.size()], checksum_of(values.bytes())});
  }
  writer.finish();
  *this = CarriedTensors(std::move(moved));
}

}  // namespace bevatron
