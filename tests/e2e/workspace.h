#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.h"
#include "support/messages.h"
#include "support/process.h"

namespace bevatron::test {

inline constexpr std::string_view kGpt = "";
inline constexpr std::string_view kLlama =
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights --group-query-attention --num-query-groups 4";
/// Each adds to kLlama; together they have nearly every option of the layers.
inline constexpr std::string_view kOptions =
    "--norm-placement both --apply-layernorm-1p --qk-layernorm --attention-output-gate "
    "--softmax-type learnable --window-size 3,0 --window-attn-skip-freq 2 --window-rotary-base 30 "
    "--attn-logit-softcapping 2 --final-logit-softcapping 3 --embedding-multiplier 4 "
    "--embedding-padding-id 5";
inline constexpr std::string_view kOtherOptions =
    "--norm-placement after --qk-norm-across-heads --parallel-residual --softmax-type off-by-one "
    "--no-rope-freq 2 --residual-multiplier 0.4 --logit-multiplier 0.5 --softmax-scale 0.7 "
    "--dynamic-rope-factor 3 --original-max-position-embeddings 5";

/// The numbers of one line of a metrics file. Booleans are 0 or 1, and null is NaN. A list's
/// entries have names such as "tokens_per_expert/LAYER/EXPERT".
using MetricsLine = std::map<std::string, double>;

struct Metrics {
  std::vector<MetricsLine> steps;
  std::vector<MetricsLine> validations;

  std::vector<double> column(const std::string& field) const;
};

/// A folder with a small byte-level data set, in which to train a small model for 8 iterations with
/// dropout and clipping. Further flags come last, and so win.
class Workspace : public TempFolder {
 public:
  Workspace();

  /// The command of the run called `name`, which appends to the metrics file NAME.jsonl.
  static std::string command(std::string_view name, std::string_view flags);
  Outcome run(const std::string& command) const { return test::run(command, path()); }
  /// Fails the test unless the command succeeds.
  Outcome succeed(const std::string& command) const;
  /// Fails the test unless the run succeeds. Returns all metrics under that name so far.
  Metrics train(std::string_view name, std::string_view flags) const;
  /// Fails the test unless the run ends with `status`. Returns its standard error.
  std::string failure(std::string_view flags, int status = 1) const;
  /// Every file below `folder` with its contents, to show that nothing has changed.
  std::map<Path, std::string> snapshot(const Path& folder) const;
  Metrics metrics(std::string_view name) const;
};

/// Loss, gradient norm and validation loss agree to a relative tolerance; 0 asks for equal bits.
void expect_same_training(const Metrics& actual, const Metrics& expected, double tolerance);

}  // namespace bevatron::test
