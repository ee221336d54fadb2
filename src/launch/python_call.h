#pragma once

// Reads the command lines of python, torchrun and deepspeed.

#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "launch/run_options.h"

namespace bevatron {

/// What torchrun or deepspeed is asked to start. The script runs it once on each node.
struct NodeLaunch {
  std::string launcher;
  int nodes = 1;
  int ranks_per_node = 1;
  std::optional<int> node_rank;  ///< Absent where the nodes would draw lots for it.
  std::string master_host = "127.0.0.1";
  std::string master_port = "29500";
  bool uses_ssh = false;  ///< DeepSpeed would log in to the other nodes itself.
};

struct PythonCall {
  std::string file;  ///< Empty if it runs none, as with -c. A module is named as its file.
  bool is_entry_point = false;
  Words flags;
  bool is_launched = false;          ///< By torchrun or deepspeed.
  std::optional<NodeLaunch> launch;  ///< Read only for an entry point.
};

struct CallContext {
  Words entry_points;               ///< Besides the known ones.
  std::function<int()> count_gpus;  ///< Called only where needed, since it may load a driver.
  /// Then a script may count its GPUs as 0, or not at all, as happens on a laptop.
  bool has_world_size = false;
};

bool is_python(std::string_view program);
/// Whether read_python_call knows the program.
bool runs_python(std::string_view program);
/// The known ones and `more`, as the ends of their paths.
Words entry_point_names(const Words& more);
/// "pretrain_gpt.py, ...", for messages.
std::string known_entry_points();

/// `arguments` follow the program's name. Only a call of an entry point can be a UsageError.
PythonCall read_python_call(std::string_view program, std::span<const std::string> arguments,
                            const CallContext& context);

}  // namespace bevatron
