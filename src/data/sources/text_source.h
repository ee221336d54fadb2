#pragma once

#include <vector>

#include "base/files.h"
#include "data/sources/data_source.h"

namespace bevatron {

/// Indexed data sets, named by the prefix of their .bin and .idx files.
struct Blend {
  std::vector<Path> prefixes;
  std::vector<double> weights;  ///< One per prefix, or none to weigh them by length.
};

struct TextFiles {
  Blend blend;                        ///< --data-path, divided by `split`.
  PerPart<double> split{969, 30, 1};  ///< Shares, not yet normalised.
  PerPart<Blend> part_blends;         ///< --train-data-path and its siblings, instead of `blend`.
  /// Round splits and blends, and set the last epoch apart, as Megatron-DeepSpeed does.
  bool deepspeed_rounding = false;
  Path cache_folder;  ///< --data-cache-path
};

struct PretrainingDataConfig : DataSettings, TextFiles {
  const DataSettings& settings() const { return *this; }
  const TextFiles& files() const { return *this; }
};

/// Megatron's train, validation and test samples, `requested` of each. A part is null if it has
/// no share of the data or none of it is requested.
OpenParts open_pretraining_data(const PretrainingDataConfig& config,
                                const PerPart<int64_t>& requested, const Log& log);

/// Every token but each file's first is a label exactly once. The last sample of a file may be
/// short.
WholePart open_whole_part(const PretrainingDataConfig& config, Part part);

/// The output of `bevatron preprocess`.
class PreprocessedText final : public DataSource {
 public:
  explicit PreprocessedText(TextFiles files) : files_(std::move(files)) {}

  const TextFiles& files() const { return files_; }

  OpenParts open(const DataSettings& settings, const PerPart<int64_t>& requested,
                 const Log& log) const override;
  WholePart open_whole(const DataSettings& settings, Part part, const Log& log) const override;
  /// It reads the lengths of all sequences, and what file_digest does of each file.
  void survey(DataSurvey& survey) const override;
  void check_present(const PerPart<int64_t>& requested) const override;

 private:
  TextFiles files_;
};

}  // namespace bevatron
