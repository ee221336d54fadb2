#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/parts.h"

// What a run has been fed, so that a resume can tell other data and go on in the same order.

namespace bevatron {

/// One thing that a run's samples depend on.
struct DataFact {
  std::string name;   ///< As messages say it: "--seed", "the training data".
  std::string value;  ///< What is compared: a setting, or a digest of contents.
  /// Where a digest comes from. It is only shown, so that data may move.
  std::string files;
};

/// A run of sequences of a training set, or a set of images, and how far it has been read.
struct SetPlace {
  uint64_t digest = 0;  ///< Of the whole set.
  int64_t source = 0;   ///< The set's place in the blend that the flags give.
  double weight = 0;    ///< 0 while the run does without it.
  int64_t begin = 0;
  int64_t end = 0;
  int64_t tokens = 0;
  uint64_t seed = 0;         ///< Of its shuffle.
  int64_t planned_rows = 0;  ///< The length that its order was made for.
  int64_t first_row = 0;     ///< How many were read before the data last changed.
  std::optional<LoaderOrder> cyclic;
};

struct DataHistory {
  std::vector<DataFact> facts;
  int64_t planned_samples = 0;  ///< The run's length when it began.
  /// The sample from which the training data is this, if it has been another.
  std::optional<int64_t> changed_at;
  std::vector<SetPlace> sets;  ///< Those in use first, by `source`.
  /// True for a run on questions that began before histories, or in Megatron. The passes of its
  /// cyclic loader all have the same records, its loss may cover their padding, and it cuts
  /// those that are too long.
  std::optional<bool> megatron_questions;

  /// Counts from the last change. Samples from before it are of no more use, and read as the first.
  int64_t since_change(int64_t sample) const {
    return std::max<int64_t>(sample - changed_at.value_or(0), 0);
  }
};

inline constexpr std::string_view kKindFact = "the kind of data";
inline constexpr std::string_view kSeedFact = "--seed";
inline constexpr std::string_view kLengthFact = "--seq-length";
inline constexpr std::string_view kLoaderFact = "--dataloader-type";
inline constexpr std::string_view kSplitFact = "--split";
inline constexpr std::string_view kWeightsFact = "the weights of the blend";
/// In DataFact::files, between the sets of a part and the weights that its digest covers.
inline constexpr std::string_view kWeightsNote = " with the weights ";
inline constexpr PerPart<std::string_view> kPartFacts{"the training data", "the validation data",
                                                      "the test data"};
inline constexpr std::string_view kImageKind = "images";
inline constexpr std::string_view kQuestionKind = "questions";

/// Whether both know the fact, and disagree.
bool differ_in(const DataHistory& one, const DataHistory& other, std::string_view name);

/// An indented line for each fact that both lists have and that differs. `one` and `other` say
/// whose the lists are: "saved" and "given".
std::string fact_differences(const std::vector<DataFact>& first, std::string_view one,
                             const std::vector<DataFact>& second, std::string_view other);

/// As fact_differences, but it tells sets that are only divided otherwise from sets that changed.
std::string data_differences(const DataHistory& saved, const DataHistory& given);

/// The history of a run that has read `consumed` samples under `saved`, and goes on with data of
/// which `fresh` is the survey. The same data keeps its order, whatever the run's length now is.
/// With other data, each set that the run had goes on from where it was, unless it is shuffled or
/// cut anew.
DataHistory continue_history(const DataHistory& saved, DataHistory fresh, int64_t consumed);

}  // namespace bevatron
