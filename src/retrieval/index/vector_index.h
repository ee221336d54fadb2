#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/files.h"
#include "tensor/tensor.h"

namespace bevatron::retrieval {

class FaissIndex;

inline constexpr std::string_view kExactIndex = "Flat";

struct Hit {
  int64_t id = 0;
  float distance = 0;  ///< Squared Euclidean.
};

/// Nearest first.
using Hits = std::vector<Hit>;

/// What an index was made from.
struct IndexSource {
  uint64_t database = 0;
  int64_t training_vectors = 0;
  int64_t vectors = 0;  ///< Once it is complete.

  bool operator==(const IndexSource&) const = default;
};

/// A Faiss index. Vectors are the rows of contiguous fp32 host tensors, numbered as they are added.
class VectorIndex {
 public:
  /// An empty one. `threads` is for all of Faiss; 0 keeps its choice.
  VectorIndex(std::string description, int64_t vector_size, int threads);
  VectorIndex(VectorIndex&&) noexcept;
  VectorIndex& operator=(VectorIndex&&) noexcept;
  ~VectorIndex();

  bool needs_training() const;
  int64_t size() const;
  void train(const Tensor& vectors);
  void add(const Tensor& vectors);

  /// Each applies to the kinds of index that have such a setting.
  void set_effort(int64_t cells, int64_t breadth);
  /// Up to `count` hits for each query.
  std::vector<Hits> search(const Tensor& queries, int64_t count) const;

  /// Faiss's own format, followed by `source` and a checksum.
  void save(const Path& path, const IndexSource& source) const;
  /// Takes on the contents of such a file.
  IndexSource load(const Path& path);

 private:
  template <class Action>
  void call(std::string_view advice, const Action& action) const;

  std::string description_;
  std::unique_ptr<FaissIndex> index_;
  int64_t cells_ = 1;
};

}  // namespace bevatron::retrieval
