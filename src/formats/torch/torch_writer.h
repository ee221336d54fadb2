#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"
#include "tensor/tensor.h"

namespace bevatron {

/// A Python value, already pickled with protocol 2. Scalars convert implicitly so that dicts read
/// as literals.
class Pickled {
 public:
  using Entries = std::vector<std::pair<Pickled, Pickled>>;

  Pickled();  ///< None
  // NOLINTBEGIN(google-explicit-constructor)
  Pickled(bool value);
  Pickled(int64_t value);
  Pickled(int value) : Pickled(int64_t{value}) {}
  Pickled(double value);
  Pickled(std::string_view value);
  Pickled(const std::string& value) : Pickled(std::string_view(value)) {}
  Pickled(const char* value) : Pickled(std::string_view(value)) {}
  // NOLINTEND(google-explicit-constructor)

  static Pickled tuple(const std::vector<Pickled>& items);
  static Pickled list(const std::vector<Pickled>& items);
  static Pickled dict(const Entries& entries);
  /// An argparse.Namespace.
  static Pickled arguments(const Entries& attributes);
  static Pickled dtype(DType dtype);

 private:
  friend class TorchWriter;

  static Pickled of_code(std::string code);
  static Pickled name(std::string_view dotted);
  static Pickled call(std::string_view function, const std::vector<Pickled>& arguments);

  std::string code_;
};

/// Writes a file that torch.load opens.
class TorchWriter {
 public:
  using Sink = std::function<void(const Tensor& run)>;
  /// Gives the sink a tensor's elements in row-major order, in contiguous runs.
  using Producer = std::function<void(const Sink& sink)>;

  /// The value that stands for the tensor. Its elements are asked for only by write().
  Pickled tensor(DType dtype, const std::vector<int64_t>& dims, Producer producer);
  /// Returns once the complete file is on stable storage.
  void write(const Path& path, const Pickled& root) const;

 private:
  struct Storage {
    int64_t bytes;
    Producer producer;
  };

  std::vector<Storage> storages_;
};

}  // namespace bevatron
