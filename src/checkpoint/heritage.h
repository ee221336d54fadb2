#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"

namespace bevatron {

/// A tensor that is no part of the model, and is handed on byte for byte.
struct CarriedTensor {
  Path file;
  SafetensorsEntry entry;
  std::optional<uint64_t> checksum;
};

/// What a model's Hugging Face folder held that no run uses, and that an export gives back.
struct Heritage {
  std::map<std::string, std::string> files;   ///< config.json and the processor's, by their names.
  DType dtype = DType::f32;                   ///< That of the stored weights.
  std::map<std::string, DType> other_dtypes;  ///< The exceptions, by our names.
  std::string body_prefix;                    ///< Of the decoder's tensors, beside a vision tower.
  std::set<std::string> other_names;  ///< Where it did not store its experts as its family does.
  std::vector<CarriedTensor> tensors;
};

/// Keeps the files of carried tensors open, so that they may be moved or deleted meanwhile.
class CarriedTensors {
 public:
  explicit CarriedTensors(std::vector<CarriedTensor> tensors);

  const std::vector<CarriedTensor>& all() const { return tensors_; }
  /// In host memory. Bytes that do not match their checksum are a DamagedCheckpoint.
  Tensor read(const CarriedTensor& tensor) const;
  void verify() const;
  /// Writes them into one safetensors file, durably, and reads from that from now on.
  void move_to(const Path& file);

 private:
  std::vector<CarriedTensor> tensors_;
  std::map<Path, File> files_;
};

}  // namespace bevatron
