#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tensor/tensor.h"

namespace bevatron {

class IndexedDataset;

/// Where a sample of pretraining text comes from.
struct SampleOrigin {
  const IndexedDataset* dataset = nullptr;  ///< Null for made-up text.
  std::vector<int64_t> sequences;           ///< Those that it has tokens of.
  /// Its number before the cyclic loader reorders, and how many that loader draws from.
  int64_t row = 0;
  int64_t row_count = 0;
  int64_t set = 0;  ///< Its place in a blend.
};

/// The passages retrieved for one sample's chunks.
struct Neighbours {
  /// [chunks, neighbours, neighbour length]
  std::vector<int32_t> tokens;
  /// Instruction records only: where the answer starts, which sets a microbatch's chunk length.
  int32_t prompt_length = 0;
  /// The length that chunks are counted back from, where the sample has lost its end.
  int32_t uncut_length = 0;
};

/// One tile of an image, and the tokens that stand in for it.
struct ImageTile {
  /// Normalised fp32 [patches, 3 * patch * patch]: patches row by row, each as channel, row,
  /// column. Absent if the batch was loaded without pixels.
  Tensor patches;
  /// The tile's embeddings replace those of `token_count` tokens from `first_token` on, counted in
  /// the sample or microbatch that holds it. A tile that a cut runs through keeps its first ones.
  int32_t first_token = 0;
  int32_t token_count = 0;
};

/// What a file's records teach.
enum class RecordKind {
  examples,  ///< Answers or texts to imitate.
  pairs,     ///< A chosen and a rejected answer to each prompt.
  labelled,  ///< Answers that are each marked as good or bad.
};

enum class Verdict {
  rejected = -1,
  mismatched = 0,  ///< It follows another record's prompt, for KTO's estimate of the divergence.
  chosen = 1,
};

/// A segment of a preference record, which is a prompt and then the tokens that the loss covers.
struct Answer {
  int32_t end = 0;  ///< Counted in the sample or microbatch that holds it.
  Verdict verdict = Verdict::chosen;
  uint64_t digest = 0;   ///< Of its tokens and mask.
  double reference = 0;  ///< Its log-probability under the reference model.
};

/// One row of a batch. The four per-token lists have one length, which is 0 for a place that a
/// short batch leaves unused.
struct Sample {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
  std::vector<int32_t> positions;
  std::vector<float> loss_mask;
  /// Where attention restarts: the first token of every segment but the first, ascending.
  std::vector<int32_t> segment_starts;
  SampleOrigin origin;
  Neighbours neighbours;
  std::vector<ImageTile> tiles;  ///< In the order of their tokens.
  std::vector<Answer> answers;   ///< One for each segment of a preference record.
  /// At most one: a sample that is scored ahead of this one, and not trained on.
  std::vector<Sample> companion;
  /// What keys its dropout, in place of its number, where that depends on the layout.
  std::optional<int64_t> key;
};

/// The samples of one part of the data, in the order of training. Sample n is row n - c of the
/// global batch that starts after c consumed samples, whatever the parallel layout; so a count of
/// consumed samples is all that a resume needs.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  /// Thread-safe.
  virtual Sample sample(int64_t number) const = 0;
  /// How many threads should make the samples of a batch.
  virtual int loading_threads() const { return 1; }
};

}  // namespace bevatron
