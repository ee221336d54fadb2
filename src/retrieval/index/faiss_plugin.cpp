#include "retrieval/index/faiss_plugin.h"

#include <faiss/AutoTune.h>
#include <faiss/IndexNSG.h>
#include <faiss/IndexPreTransform.h>
#include <faiss/impl/FaissException.h>
#include <faiss/impl/ProductQuantizer.h>
#include <faiss/impl/io.h>
#include <faiss/index_factory.h>
#include <faiss/index_io.h>
#include <omp.h>

#include <cstring>
#include <memory>

namespace bevatron::retrieval {
namespace {

struct SinkWriter final : faiss::IOWriter {
  explicit SinkWriter(const FaissIndex::Sink& target) : sink(target) {}

  size_t operator()(const void* items, size_t size, size_t count) override {
    sink({static_cast<const std::byte*>(items), size * count});
    return count;
  }

  const FaissIndex::Sink& sink;
};

struct MemoryReader final : faiss::IOReader {
  explicit MemoryReader(std::span<const std::byte> contents) : left(contents) {}

  size_t operator()(void* items, size_t size, size_t count) override {
    if (size == 0 || count == 0 || count > left.size() / size) return 0;
    std::memcpy(items, left.data(), size * count);
    left = left.subspan(size * count);
    return count;
  }

  std::span<const std::byte> left;
};

/// Gives an OPQ rotation the quantizer that it would make for itself, but for a warning about
/// small samples that it would print hundreds of times. Keep the result while `index` trains.
std::unique_ptr<faiss::ProductQuantizer> lend_quiet_quantizer(faiss::Index& index) {
  const auto* outer = dynamic_cast<faiss::IndexPreTransform*>(&index);
  auto* rotation = outer != nullptr ? dynamic_cast<faiss::OPQMatrix*>(outer->chain[0]) : nullptr;
  if (rotation == nullptr) return nullptr;
  auto quantizer = std::make_unique<faiss::ProductQuantizer>(rotation->d_out, rotation->M, 8);
  quantizer->cp.min_points_per_centroid = 1;
  rotation->pq = quantizer.get();
  return quantizer;
}

void passing_refusals(const auto& action) {
  try {
    action();
  } catch (const faiss::FaissException& error) {
    throw FaissRefusal(error.what());
  }
}

class LoadedIndex final : public FaissIndex {
 public:
  LoadedIndex(const char* description, int vector_size) {
    passing_refusals([&] { index_.reset(faiss::index_factory(vector_size, description)); });
  }

  bool is_trained() const override { return index_->is_trained; }

  bool is_nsg_graph() const override {
    const auto* outer = dynamic_cast<const faiss::IndexPreTransform*>(index_.get());
    const faiss::Index* inner = outer != nullptr ? outer->index : index_.get();
    return dynamic_cast<const faiss::IndexNSG*>(inner) != nullptr;
  }

  int64_t size() const override { return index_->ntotal; }

  void train(int64_t rows, const float* vectors) override {
    passing_refusals([&] {
      const auto quantizer = lend_quiet_quantizer(*index_);
      index_->train(rows, vectors);
    });
  }

  void add(int64_t rows, const float* vectors) override {
    passing_refusals([&] { index_->add(rows, vectors); });
  }

  bool set(const char* setting, int64_t value) override {
    try {
      faiss::ParameterSpace().set_index_parameter(index_.get(), setting,
                                                  static_cast<double>(value));
      return true;
    } catch (const faiss::FaissException&) {
      return false;  // Faiss has no other way to ask whether an index has the setting.
    }
  }

  void search(int64_t rows, const float* queries, int64_t count, float* distances,
              int64_t* ids) const override {
    passing_refusals([&] { index_->search(rows, queries, count, distances, ids); });
  }

  void write(const Sink& sink) const override {
    SinkWriter writer(sink);
    passing_refusals([&] { faiss::write_index(index_.get(), &writer); });
  }

  void read(std::span<const std::byte> bytes) override {
    MemoryReader reader(bytes);
    passing_refusals([&] { index_.reset(faiss::read_index(&reader)); });
  }

 private:
  std::unique_ptr<faiss::Index> index_;
};

}  // namespace

FaissIndex* bevatron_make_faiss_index(const char* description, int vector_size, int threads) {
  if (threads > 0) omp_set_num_threads(threads);
  return new LoadedIndex(description, vector_size);
}

}  // namespace bevatron::retrieval
