#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/files.h"
#include "base/log.h"
#include "data/batch_source.h"

namespace bevatron {

enum class Part { train, valid, test };

/// One value for each Part, in that order.
template <class T>
using PerPart = std::array<T, 3>;

/// Indexed data sets, named by the prefix of their .bin and .idx files.
struct Blend {
  std::vector<Path> prefixes;
  std::vector<double> weights;  ///< One per prefix, or none to weigh them by length.
};

/// The order in which a part's samples are read.
struct LoaderOrder {
  bool cyclic = false;
  bool sharded = true;
  /// The cyclic order depends on these two, so a run keeps the values that it began with.
  int64_t micro_batch = 1;
  int dp_size = 1;
};

struct DataHistory;
struct ImageData;
struct QuestionData;
struct SetPlace;

struct PretrainingDataConfig {
  Blend blend;                        ///< --data-path, divided by `split`.
  PerPart<double> split{969, 30, 1};  ///< Shares, not yet normalised.
  PerPart<Blend> part_blends;         ///< --train-data-path and its siblings, instead of `blend`.
  bool mock = false;                  ///< --mock-data: synthetic documents, no files.
  /// Round splits and blends, and set the last epoch apart, as Megatron-DeepSpeed does.
  bool deepspeed_rounding = false;
  Path cache_folder;  ///< --data-cache-path

  int64_t seq_length = 0;
  uint32_t seed = 1234;
  LoaderOrder order;
  /// Of a resumed run, from continue_history. The training part then goes on in that order.
  std::shared_ptr<const DataHistory> history;

  int64_t vocab_size = 0;  ///< An id from here on is an error.
  int32_t eod = 0;
  bool eod_mask_loss = false;
  bool reset_position_ids = false;
  bool reset_attention_mask = false;

  /// Questions and answers, which take the place of the blends and the split.
  std::shared_ptr<const QuestionData> questions;

  /// Conversations about images, which take the place of all of the above but the seed.
  std::shared_ptr<const ImageData> images;
  bool with_pixels = true;  ///< A rank that holds no vision tower can do without.
};

/// Megatron's train, validation and test samples, `requested` of each. A part is null if it has
/// no share of the data or none of it is requested.
PerPart<std::unique_ptr<BatchSource>> open_pretraining_data(const PretrainingDataConfig& config,
                                                            const PerPart<int64_t>& requested,
                                                            const Log& log);

/// Fails if files of the parts with `requested` samples are missing. It takes next to no time.
void check_data_files(const PretrainingDataConfig& config, const PerPart<int64_t>& requested);

/// The preprocessed sets from which that takes `samples` for training, without their digests.
std::vector<SetPlace> plan_training_sets(const PretrainingDataConfig& config, int64_t samples);

/// One pass over a part in file order, in which every token but each file's first is a label
/// exactly once. The last sample of a file may be short, and samples from `count` on have no
/// loss, so that a batch can run past the end.
struct WholePart {
  std::unique_ptr<BatchSource> source;
  int64_t count = 0;
};
WholePart open_whole_part(const PretrainingDataConfig& config, Part part);

}  // namespace bevatron
