#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "checkpoint/saver.h"
#include "comm/mesh.h"
#include "support/files.h"
#include "support/messages.h"

// Small models whose every element is a known function of its name and place.

namespace bevatron::test {

ModelSpec small_gpt2();
ModelSpec small_llama();

/// A run at `iteration`, with no setting at its default.
CheckpointInfo run_at(int64_t iteration, const ModelSpec& model = small_llama());

/// A multiple of 1/64 below 2, and so exact in every 16-bit type.
double known_value(std::string_view name, int64_t iteration, int64_t row, int64_t col);
TensorPiece known_tensor(const std::string& name, Shape shape, int64_t iteration = 0,
                         DType dtype = DType::f32);
/// The weights, and Adam's tensors if `info` has an optimizer.
std::vector<TensorPiece> known_state(const CheckpointInfo& info);
TensorPiece part_of(const TensorPiece& whole, int64_t row, int64_t col, Shape shape);

/// Reads the places of `expected` from the checkpoint, in their types, and compares.
::testing::AssertionResult holds(const Checkpoint& checkpoint,
                                 const std::vector<TensorPiece>& expected);

/// A saver with a world of one rank.
struct LoneSaver {
  explicit LoneSaver(const SaveConfig& config, const Log& log = {})
      : saver(config, *mesh.world, log) {}
  void save(const CheckpointInfo& info) { saver.save(info, known_state(info)); }

  Mesh mesh;
  CheckpointSaver saver;
};

/// The names of the folder's entries, hidden ones included, sorted and joined by spaces.
std::string listing(const Path& folder);
void flip_byte(const Path& file, int64_t offset);
/// The text of the DamagedCheckpoint that `action` throws; fails the test if it throws none.
std::string damage_of(const std::function<void()>& action);

}  // namespace bevatron::test
