#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"

namespace bevatron {

using Words = std::vector<std::string>;

/// The command line of `bevatron run`.
struct RunOptions {
  enum class Mode { train, plan, dry_run };

  Mode mode = Mode::train;
  bool json = false;
  bool help = false;
  Words set;    ///< Flags with their values, less the number of ranks.
  Words unset;  ///< Names only.
  std::optional<int> world_size;
  Words entry_points;  ///< Besides the known ones.
  Path start_folder;   ///< Where the user typed the command.

  /// In a task of srun or mpirun: the folder of the session that started it.
  std::optional<Path> task_of;
  Words command;  ///< The script and its arguments, or a task's command.

  bool trains() const { return mode == Mode::train; }
  /// Reads back as these options, without `task_of` and `command`.
  Words as_words() const;
};

/// Options end at the first other word, so those after the script's name are the script's.
RunOptions read_run_options(std::span<const std::string> words);

}  // namespace bevatron
