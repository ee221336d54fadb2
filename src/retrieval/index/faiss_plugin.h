#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>

// Faiss links OpenMP, BLAS and LAPACK, which act as they load: OpenBLAS starts a thread per core,
// and under OMP_PROC_BIND the OpenMP runtime pins the process to one core. So Faiss lives in a
// plug-in that only retrieval opens, and this is all that the two sides share.

namespace bevatron::retrieval {

inline constexpr const char* kFaissPlugin = "libbevatron_faiss.so";

/// What Faiss throws, in its own words.
class FaissRefusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Vectors and queries are `rows` rows of floats.
class FaissIndex {
 public:
  using Sink = std::function<void(std::span<const std::byte>)>;

  virtual ~FaissIndex() = default;

  virtual bool is_trained() const = 0;
  virtual bool is_nsg_graph() const = 0;
  virtual int64_t size() const = 0;
  virtual void train(int64_t rows, const float* vectors) = 0;
  virtual void add(int64_t rows, const float* vectors) = 0;
  /// False if this kind of index has no such setting.
  virtual bool set(const char* setting, int64_t value) = 0;
  /// Both results are [rows, count], with ids of -1 where there are fewer hits.
  virtual void search(int64_t rows, const float* queries, int64_t count, float* distances,
                      int64_t* ids) const = 0;
  virtual void write(const Sink& sink) const = 0;
  /// Becomes the index that wrote `bytes`.
  virtual void read(std::span<const std::byte> bytes) = 0;
};

/// An empty index, which the caller owns. `threads` is for all of Faiss; 0 keeps its choice.
extern "C" FaissIndex* bevatron_make_faiss_index(const char* description, int vector_size,
                                                 int threads);

}  // namespace bevatron::retrieval
