#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "base/log.h"
#include "checkpoint/training_state.h"
#include "data/chat/chat_template.h"
#include "data/images/image_format.h"
#include "data/tokenizer.h"
#include "models/spec.h"
#include "tensor/piece.h"

namespace bevatron {

/// Weights have the names of logical_tensors(), and a native checkpoint holds them in fp32: under
/// 16-bit training they are the master weights. Frozen ones have the type that the run held them
/// in. Other state has these prefixes.
inline constexpr std::string_view kAdamMeanPrefix = "adam_mean.";
inline constexpr std::string_view kAdamVariancePrefix = "adam_variance.";
inline constexpr std::string_view kFp8HistoryPrefix = "fp8_history.";
/// LoadLedger's earlier shares, in a run with experts.
inline constexpr std::string_view kExpertSharesName = "expert_shares";

/// GGUF is only written.
enum class CheckpointFormat { native, hugging_face, megatron, peft, gguf };

/// What another trainer's checkpoint leaves uncertain about its model. The model has a guess
/// for each, which no command may use until a flag settles it.
enum class Doubt {
  norm_epsilon,
  rotary_base,
  max_positions,
  tower_heads,
  chunk_length,
  rope_factor,         ///< It is recorded, but most of Megatron's entry points ignore it.
  rope_interpolation,  ///< The same, before Megatron 0.19.
  legacy_rotary_base,  ///< Megatron's legacy model ignores these two, but some forks do not.
  legacy_rope_scaling,
  idle_openai_gelu,    ///< Its run had that flag, to no effect.
  core_retro_encoder,  ///< Megatron Core's differs from ours.
};

struct Heritage;

struct CheckpointInfo {
  CheckpointFormat format = CheckpointFormat::native;
  Path folder;
  ModelSpec model;
  std::optional<TokenizerSpec> tokenizer;
  std::optional<TrainingState> training;  ///< Absent where there are only weights.
  /// Megatron does not always record the real vocabulary, and then model.vocab_size may count
  /// padding rows. If so, read() also accepts logical shapes with a smaller vocabulary.
  bool vocab_may_be_padded = false;
  std::optional<ChatTemplate> chat_template;  ///< The one that it was instruction-tuned with.
  std::optional<ImageFormat> image_format;    ///< How an image model was fed.
  DeclaredIds declared_ids;
  std::string family;  ///< The `model_type` of the Hugging Face folder that it comes from, if any.
  std::shared_ptr<const Heritage> heritage;  ///< The rest of that folder. May be null.
  std::string optimizer_fault;  ///< Why optimizer state that is there cannot be read, if so.
  std::vector<Doubt> doubts;
};

struct StoredTensor {
  Shape shape;
  DType dtype = DType::f32;
};

/// Files of a checkpoint are missing, cut short or changed, so an older one may serve instead.
class DamagedCheckpoint : public Error {
 public:
  using Error::Error;
};

/// A checkpoint of any format, seen as logical tensors under our names. Opening reads only its
/// description; tensors are read on request, piece by piece. So every method but info() may find
/// damage.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  virtual const CheckpointInfo& info() const = 0;
  virtual std::vector<std::string> tensor_names() const = 0;
  virtual std::optional<StoredTensor> find(std::string_view name) const = 0;

  /// Fills each piece's `values` (host memory, maybe strided), converting the element type.
  /// A tensor that is absent or has another logical shape is an error that names it.
  virtual void read(std::span<const TensorPiece> pieces) const = 0;

  /// The same for copies of a checkpoint, and another for other weights. It reads little: nothing
  /// of a native checkpoint, and a few rows of each tensor of any other.
  virtual uint64_t fingerprint() const;

  /// Checks what reading every tensor would not. See verify_checkpoint.
  virtual void verify_files() const {}
  /// Checks the bytes behind `pieces` against the checksums that read() does not look at.
  virtual void verify(std::span<const TensorPiece> /*pieces*/) const {}
};

/// The checkpoints that `--load folder` can mean, best first: the one that the tracker names and
/// then older ones, or `folder` itself if it is a single checkpoint. Empty if the folder is missing
/// or holds nothing committed yet.
std::vector<Path> find_checkpoints(const Path& folder, const Log& log);

}  // namespace bevatron
