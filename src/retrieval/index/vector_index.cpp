#include "retrieval/index/vector_index.h"

#include <algorithm>
#include <cstring>

#include "base/shared_library.h"
#include "checkpoint/native/checksum.h"
#include "retrieval/block_file.h"
#include "retrieval/index/faiss_plugin.h"

namespace bevatron::retrieval {
namespace {

/// Faiss keeps 12 bytes for each cell and each hit of every query in a call.
constexpr int64_t kMaxSearchEntries = 1 << 24;

struct Trailer {
  IndexSource source;
  uint64_t checksum = 0;
  int64_t version = kFormatVersion;
};

SharedLibrary open_plugin() {
  try {
    return {kFaissPlugin};
  } catch (const Error& error) {
    fail(
        "retrieval needs {}, which is installed in lib/bevatron, and OpenMP, BLAS and LAPACK (on "
        "Debian, libgomp1 and "
        "libopenblas0-openmp): {}",
        kFaissPlugin, error.what());
  }
}

/// Without the function, the line and the condition that Faiss puts first.
std::string_view reason_of(std::string_view message) {
  for (const std::string_view mark : {"' failed: ", ": Error: ", ": "}) {
    const size_t at = message.find(mark, message.find(" at "));
    if (at != message.npos) return message.substr(at + mark.size());
  }
  return message;
}

}  // namespace

template <class Action>
void VectorIndex::call(std::string_view advice, const Action& action) const {
  try {
    action();
  } catch (const FaissRefusal& error) {
    fail("--retro-index-str {}: {}; {}", description_, reason_of(error.what()), advice);
  }
}

VectorIndex::VectorIndex(std::string description, int64_t vector_size, int threads)
    : description_(std::move(description)) {
  const auto make = BEVATRON_SYMBOL(open_plugin(), bevatron_make_faiss_index);
  call(fmt::format("give a Faiss index string for vectors of {}, such as Flat or IVF1024,PQ32",
                   vector_size),
       [&] { index_.reset(make(description_.c_str(), static_cast<int>(vector_size), threads)); });
  if (index_->is_nsg_graph()) {
    fail("--retro-index-str {}: an NSG graph cannot be built in blocks; use HNSW32", description_);
  }
}

VectorIndex::VectorIndex(VectorIndex&&) noexcept = default;
VectorIndex& VectorIndex::operator=(VectorIndex&&) noexcept = default;
VectorIndex::~VectorIndex() = default;

bool VectorIndex::needs_training() const { return !index_->is_trained(); }

int64_t VectorIndex::size() const { return index_->size(); }

void VectorIndex::train(const Tensor& vectors) {
  call("choose a smaller index, or raise --retro-index-ntrain",
       [&] { index_->train(vectors.rows(), vectors.values<float>().data()); });
}

void VectorIndex::add(const Tensor& vectors) {
  call("choose an index that takes vectors in several steps and numbers them itself",
       [&] { index_->add(vectors.rows(), vectors.values<float>().data()); });
}

void VectorIndex::set_effort(int64_t cells, int64_t breadth) {
  cells = std::clamp<int64_t>(cells, 1, std::max<int64_t>(size(), 1));
  cells_ = index_->set("nprobe", cells) ? cells : 1;
  index_->set("efSearch", breadth);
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
  call("choose an index that Faiss can save",
       [&] { index_->write([&](std::span<const std::byte> bytes) { out.file().write(bytes); }); });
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
  call(fmt::format("delete {} and run `bevatron retro build` again", path.string()),
       [&] { index_->read(contents); });
  return trailer.source;
}

}  // namespace bevatron::retrieval
