#include "data/datasets.h"
#include "fuzz/target.h"

namespace bevatron::test {
namespace {

/// The same two sequences in the form that came before MMIDIDX.
std::string old_index() {
  constexpr int64_t kFields[] = {1, 8, 2, 2, 2, 3, 0, 1, 2, 0, 3, 5, 3, 2, 0, 1, 2};
  return std::string(kOldIndexMagic)
      .append(reinterpret_cast<const char*>(kFields), sizeof(kFields));
}

}  // namespace

FuzzTarget index_target(const Path& scratch) {
  const Path prefix = write_dataset(scratch / "set", {{1, 2, 3}, {100, 5}});
  const Path index = scratch / "set.idx";
  return {"index", {bytes_of_file(index), old_index()}, [prefix, index](std::string_view input) {
            replace_file(index, input);
            // Training checks an entry only when it comes to it, and never the file as a whole.
            const IndexedDataset dataset(prefix);
            for (int64_t sequence = 0; sequence < dataset.sequence_count(); ++sequence) {
              const int64_t length = dataset.length(sequence);
              Ids last(std::min<int64_t>(length, 4));
              dataset.read(sequence, length - std::ssize(last), last);
            }
            verify_dataset(prefix);
          }};
}

}  // namespace bevatron::test
