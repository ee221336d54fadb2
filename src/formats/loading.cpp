#include "formats/loading.h"

#include <algorithm>

#include "base/stopwatch.h"
#include "checkpoint/same_inputs.h"
#include "data/sources/data_survey.h"
#include "formats/open.h"

namespace bevatron {

std::vector<TensorPiece> with_prefix(std::string_view prefix, std::vector<TensorPiece> pieces) {
  for (TensorPiece& piece : pieces) piece.name.insert(0, prefix);
  return pieces;
}

void read_pieces(const Checkpoint& checkpoint, Backend& backend,
                 const std::vector<TensorPiece>& pieces) {
  checkpoint.verify(pieces);
  std::vector<TensorPiece> staged = pieces;
  for (TensorPiece& piece : staged) piece.values = backend.staging_for(piece.values);
  checkpoint.read(staged);
  for (size_t i = 0; i < pieces.size(); ++i) backend.from_host(staged[i].values, pieces[i].values);
}

void read_packed(const Checkpoint& checkpoint, ParamStore& params) {
  std::string verified;
  params.fill_packed([&](const TensorPiece& piece) {
    if (std::exchange(verified, piece.name) != piece.name) {  // Checksums cover more than a run.
      const Tensor area(nullptr, nullptr, DType::f32, piece.logical_shape);
      const TensorPiece whole{piece.name, piece.logical_shape, 0, 0, area};
      checkpoint.verify({&whole, 1});
    }
    checkpoint.read({&piece, 1});
  });
}

void load_first_intact(const std::vector<Path>& candidates, Communicator& world, const Log& log,
                       const std::function<void(const Checkpoint&)>& load,
                       const std::optional<AdapterSpec>& adapter) {
  for (const Path& folder : candidates) {
    const Stopwatch stopwatch;
    std::string damage;
    int64_t iteration = 0;
    uint64_t fingerprint = 0;
    try {
      // Whoever chose the candidates has already shown what opening has to say.
      const auto checkpoint = open_checkpoint(folder, Log(), [&](const BaseModel& recorded) {
        return adapter ? adapter->base : where_it_was(recorded);
      });
      load(*checkpoint);
      if (world.size() > 1) fingerprint = checkpoint->fingerprint();
      if (const auto& training = checkpoint->info().training)
        iteration = training->progress.iteration;
    } catch (const DamagedCheckpoint& error) {
      damage = error.what();
    }
    const auto report = first_report(world, damage, "the agreement on a checkpoint");
    if (!report) {
      expect_same_inputs(world, {digest_fact("the checkpoint", fingerprint, folder),
                                 {"its iteration", std::to_string(iteration)}});
      log.info("loaded checkpoint of iteration {} from {} in {:.3f} s", iteration, folder.string(),
               stopwatch.seconds());
      return;
    }
    if (&folder == &candidates.back()) {
      fail("{}. Restore it from a copy, or name the folder of an intact checkpoint", report->text);
    }
    log.warn("{}. Falling back on an older checkpoint", report->text);
  }
}

void read_fp8_scales(const Checkpoint& checkpoint, Backend& backend, const Model& model,
                     const Log& log) {
  if (model.fp8() == nullptr) return;
  std::vector<TensorPiece> pieces = model.fp8()->pieces();
  std::erase_if(pieces, [&](const TensorPiece& piece) {
    return lacks_part_of(checkpoint.info().model, piece.name);
  });
  pieces = with_prefix(kFp8HistoryPrefix, std::move(pieces));
  // Each product goes by itself, since the layout decides which others share its rank.
  const size_t missing = std::erase_if(pieces, [&](const TensorPiece& piece) {
    const auto stored = checkpoint.find(piece.name);
    return !stored || stored->shape != piece.logical_shape;
  });
  read_pieces(checkpoint, backend, pieces);
  if (missing == 0) return;
  log.warn(
      "{} has no fp8 history of --fp8-amax-history-len {} for {} matrices, so their scales start "
      "again at 1",
      checkpoint.info().folder.string(), model.fp8()->config().history_length,
      pieces.empty() ? "the" : "some");
}

void load_for_inference(Model& model, const std::vector<Path>& candidates, Backend& backend,
                        Communicator& world, const Log& log) {
  model.allocate();
  std::vector<TensorPiece> weights;
  for (const Param& param : model.params().params()) {
    if (param.spec().nf4) continue;
    for (TensorPiece& piece : param.pieces(param.value())) weights.push_back(std::move(piece));
  }
  load_first_intact(
      candidates, world, log,
      [&](const Checkpoint& checkpoint) {
        std::vector<TensorPiece> stored;
        for (const TensorPiece& piece : weights) {
          if (is_adapter_tensor(piece.name) && !checkpoint.info().model.adapter) {
            backend.run(Fill{piece.values, 0});
          } else {
            stored.push_back(piece);
          }
        }
        read_pieces(checkpoint, backend, stored);
        read_packed(checkpoint, model.params());
        read_fp8_scales(checkpoint, backend, model, log);
      },
      model.adapter());
}

}  // namespace bevatron
