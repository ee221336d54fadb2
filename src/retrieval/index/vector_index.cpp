#include "retrieval/index/vector_index.h"

#include <faiss/AutoTune.h>
#include <faiss/IndexNSG.h>
#include <faiss/IndexPreTransform.h>
#include <faiss/impl/FaissException.h>
#include <faiss/impl/ProductQuantizer.h>
#include <faiss/impl/io.h>
#include <faiss/index_factory.h>
#include <faiss/index_io.h>

#include <algorithm>
#include <cstring>

#include "checkpoint/native/checksum.h"
#include "retrieval/block_file.h"
#include "retrieval/index/late_linking.h"

namespace bevatron::retrieval {
namespace {

/// Faiss keeps 12 bytes for each cell and each hit of every query in a call.
constexpr int64_t kMaxSearchEntries = 1 << 24;

struct Trailer {
  IndexSource source;
  uint64_t checksum = 0;
  int64_t version = kFormatVersion;
};

struct FileWriter final : faiss::IOWriter {
  explicit FileWriter(File& target) : file(target) {}

  size_t operator()(const void* items, size_t size, size_t count) override {
    file.write({static_cast<const std::byte*>(items), size * count});
    return count;
  }

  File& file;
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

/// Without the function, the line and the condition that Faiss puts first.
std::string_view reason_of(std::string_view message) {
  for (const std::string_view mark : {"' failed: ", ": Error: ", ": "}) {
    const size_t at = message.find(mark, message.find(" at "));
    if (at != message.npos) return message.substr(at + mark.size());
  }
  return message;
}

const faiss::Index* below_transforms(const faiss::Index* index) {
  const auto* outer = dynamic_cast<const faiss::IndexPreTransform*>(index);
  return outer != nullptr ? outer->index : index;
}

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

}  // namespace

template <class Action>
void VectorIndex::call(std::string_view advice, const Action& action) const {
  try {
    action();
  } catch (const faiss::FaissException& error) {
    fail("--retro-index-str {}: {}; {}", description_, reason_of(error.what()), advice);
  }
}

VectorIndex::VectorIndex(std::string description, int64_t vector_size, int threads)
    : description_(std::move(description)) {
  load_faiss_libraries(threads);
  call(fmt::format("give a Faiss index string for vectors of {}, such as Flat or IVF1024,PQ32",
                   vector_size),
       [&] {
         index_.reset(faiss::index_factory(static_cast<int>(vector_size), description_.c_str()));
       });
  if (dynamic_cast<const faiss::IndexNSG*>(below_transforms(index_.get())) != nullptr) {
    fail("--retro-index-str {}: an NSG graph cannot be built in blocks; use HNSW32", description_);
  }
}

VectorIndex::VectorIndex(VectorIndex&&) noexcept = default;
VectorIndex& VectorIndex::operator=(VectorIndex&&) noexcept = default;
VectorIndex::~VectorIndex() = default;

bool VectorIndex::needs_training() const { return !index_->is_trained; }

int64_t VectorIndex::size() const { return index_->ntotal; }

void VectorIndex::train(const Tensor& vectors) {
  call("choose a smaller index, or raise --retro-index-ntrain", [&] {
    const auto quantizer = lend_quiet_quantizer(*index_);
    index_->train(vectors.rows(), vectors.values<float>().data());
  });
}

void VectorIndex::add(const Tensor& vectors) {
  call("choose an index that takes vectors in several steps and numbers them itself",
       [&] { index_->add(vectors.rows(), vectors.values<float>().data()); });
}

void VectorIndex::set_effort(int64_t cells, int64_t breadth) {
  const auto set = [&](const char* name, int64_t value) {
    try {
      faiss::ParameterSpace().set_index_parameter(index_.get(), name, static_cast<double>(value));
      return true;
    } catch (const faiss::FaissException&) {
      return false;  // Faiss has no other way to ask whether an index has the setting.
    }
  };
  cells = std::clamp<int64_t>(cells, 1, std::max<int64_t>(size(), 1));
  cells_ = set("nprobe", cells) ? cells : 1;
  set("efSearch", breadth);
}

std::vector<Hits> VectorIndex::search(const Tensor& queries, int64_t count) const {
  std::vector<Hits> found(queries.rows());
  count = std::min(count, size());
  if (count == 0) return found;
  const int64_t step = std::max<int64_t>(kMaxSearchEntries / (cells_ + count), 1);
  for (int64_t first = 0; first < queries.rows(); first += step) {
    const int64_t rows = std::min(step, queries.rows() - first);
    std::vector<int64_t> ids(rows * count);
    std::vector<float> distances(ids.size());
    call("choose another index", [&] {
      index_->search(rows, queries.data<float>(first), count, distances.data(), ids.data());
    });
    for (int64_t at = 0; at < std::ssize(ids); ++at) {
      if (ids[at] >= 0) found[first + at / count].push_back({ids[at], distances[at]});
    }
  }
  return found;
}

void VectorIndex::save(const Path& path, const IndexSource& source) const {
  create_folder(path.parent_path());
  AtomicFile out(path);
  FileWriter writer(out.file());
  call("choose an index that Faiss can save", [&] { faiss::write_index(index_.get(), &writer); });
  const Trailer trailer{source, checksum_of(MappedFile(out.file().path()).bytes())};
  out.file().write(std::as_bytes(std::span(&trailer, 1)));
  out.commit();
}

IndexSource VectorIndex::load(const Path& path) {
  const MappedFile file(path);
  if (file.bytes().size() < sizeof(Trailer)) fail_damaged(path, "it is cut short");
  const auto contents = file.bytes().first(file.bytes().size() - sizeof(Trailer));
  Trailer trailer;
  std::memcpy(&trailer, file.bytes().last(sizeof trailer).data(), sizeof trailer);
  if (trailer.checksum != checksum_of(contents)) fail_damaged(path, "its checksum is wrong");
  check_format_version(path, trailer.version);
  MemoryReader reader(contents);
  call(fmt::format("delete {} and run `bevatron retro build` again", path.string()),
       [&] { index_.reset(faiss::read_index(&reader)); });
  return trailer.source;
}

}  // namespace bevatron::retrieval
