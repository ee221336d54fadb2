#include "launch/python_call.h"

#include <algorithm>
#include <map>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "config/flags/value_type.h"
#include "config/flags/words.h"
#include "launch/launcher_options.h"

namespace bevatron {
namespace {

using Arguments = std::span<const std::string>;

constexpr std::string_view kEntryPoints =
    "pretrain_gpt.py finetune_megatron_llama.py pretrain_retro.py sft_retro.py multimodal/train.py";

/// Pai-Megatron-Patch has one for each family, and all these build the decoder that the flags
/// describe.
constexpr std::string_view kFamilyEntryPoints =
    "pretrain_llama.py pretrain_megatron_llama.py pretrain_mcore_llama.py pretrain_qwen.py "
    "pretrain_mcore_qwen.py pretrain_mcore_mistral.py pretrain_deepseek.py "
    "pretrain_megatron_gpt3.py";

constexpr OptionSyntax kTorchrun{
    .program = "torchrun",
    .without_value = "standalone module no-python run-path use-env virtual-local-rank help",
    .with_value = "r t",
    .runs_python_file = true};
constexpr OptionSyntax kDeepSpeed{
    .program = "deepspeed",
    .without_value =
        "module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid elastic-training "
        "bind-cores-to-rank quiet help",
    .with_value = "H i e",
    .runs_python_file = true};

bool is_entry_point(const std::string& file, const CallContext& context) {
  const std::string path = std::filesystem::absolute(file).lexically_normal();
  return std::ranges::any_of(entry_point_names(context.entry_points),
                             [&](const std::string& name) { return path.ends_with("/" + name); });
}

PythonCall call_of_file(Arguments words, const CallContext& context) {
  if (words.empty()) return {};
  std::error_code ignored;
  // An unquoted path with spaces arrives in pieces, of which the first is no Python file.
  for (size_t count = 1; count <= words.size() && !words[count - 1].starts_with("--"); ++count) {
    const std::string file = join_words(words.first(count));
    if (!file.empty() && is_entry_point(file, context)) {
      return {file, true, {words.begin() + count, words.end()}};
    }
    if (file.ends_with(".py") || std::filesystem::is_regular_file(file, ignored)) break;
  }
  return {words[0]};
}

PythonCall call_of_module(std::string module, Arguments flags, const CallContext& context) {
  std::ranges::replace(module, '.', '/');
  module += ".py";
  return {module, is_entry_point(module, context), {flags.begin(), flags.end()}};
}

/// What a launcher starts. Scripts sometimes name Python there once more.
PythonCall launched_call(Arguments words, bool is_module, const CallContext& context) {
  if (words.empty()) return {};
  const std::string program = Path(words[0]).filename();
  PythonCall call = is_module            ? call_of_module(words[0], words.subspan(1), context)
                    : is_python(program) ? read_python_call(program, words.subspan(1), context)
                                         : call_of_file(words, context);
  call.is_launched = true;
  return call;
}

void read_master(NodeLaunch& launch, const LauncherOptions& options) {
  const auto take = [](std::string& field, const std::optional<std::string>& value) {
    if (value && !value->empty()) field = *value;
  };
  take(launch.master_host, options.text("master-addr"));
  take(launch.master_port, options.text("master-port"));
  const std::string endpoint = options.text("rdzv-endpoint").value_or("");
  const size_t colon = endpoint.ends_with(']') ? std::string::npos : endpoint.rfind(':');
  std::string host = endpoint.substr(0, colon);
  std::erase_if(host, [](char letter) { return letter == '[' || letter == ']'; });
  take(launch.master_host, host);
  if (colon != std::string::npos) take(launch.master_port, endpoint.substr(colon + 1));
}

PythonCall read_torchrun(Arguments arguments, const CallContext& context) {
  LauncherOptions options(kTorchrun, arguments);
  if (context.has_world_size) options.forgive_numbers();
  PythonCall call =
      launched_call(arguments.subspan(options.length()), options.has("m module"), context);
  if (!call.is_entry_point) return call;

  NodeLaunch& launch = call.launch.emplace(NodeLaunch{"torchrun"});
  constexpr std::string_view kPerNode = "nproc_per_node nproc";
  const std::string per_node = options.text(kPerNode).value_or("");
  if (per_node == "gpu" || per_node == "auto") {
    launch.ranks_per_node = std::max(context.count_gpus(), 1);
  } else if (per_node == "cpu") {
    launch.ranks_per_node = static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
  } else {
    launch.ranks_per_node = options.number(kPerNode).value_or(1);
  }
  launch.nodes = options.number("nnodes nnode").value_or(1);
  if (launch.nodes == 1) return call;
  launch.node_rank = options.number("node_rank", 0);
  if (!launch.node_rank && options.text("rdzv-backend").value_or("static") == "static") {
    launch.node_rank = 0;
  }
  read_master(launch, options);
  return call;
}

struct Host {
  std::string name;
  int slots = 0;
};

/// Lines of "NAME slots=N".
std::vector<Host> read_hostfile(const Path& file) {
  std::vector<Host> hosts;
  const std::string text = read_text_file(file, 1 << 20, Unmarked::any_bytes);
  for (const std::string_view line : split_words(text, "\n")) {
    const std::vector<std::string_view> words = split_words(line.substr(0, line.find('#')), " \t=");
    if (words.empty()) continue;
    const auto slots = words.size() == 3 && words[1] == "slots" ? parse_integer(words[2]) : 0;
    if (slots.value_or(0) < 1 || static_cast<double>(*slots) > kMaxRanks) {
      fail("{}: expected a line such as 'node1 slots=8', not {}", file.string(), excerpt(line));
    }
    hosts.push_back({std::string(words[0]), static_cast<int>(*slots)});
  }
  return hosts;
}

/// Applies --include or --exclude, which look like "one@two:0,2".
void filter_hosts(std::vector<Host>& hosts, std::string_view filter, bool includes) {
  if (filter.empty()) return;
  std::map<std::string_view, int> named;  // To how many slots are listed; 0 stands for all.
  for (const std::string_view entry : split_words(filter, "@")) {
    const std::vector<std::string_view> parts = split_words(entry, ":,");
    if (!parts.empty()) named[parts[0]] = static_cast<int>(parts.size() - 1);
  }
  for (Host& host : hosts) {
    const auto entry = named.find(host.name);
    const int listed = entry == named.end() ? 0 : entry->second > 0 ? entry->second : host.slots;
    host.slots = includes ? listed : host.slots - listed;
  }
  std::erase_if(hosts, [](const Host& host) { return host.slots <= 0; });
}

PythonCall read_deepspeed(Arguments arguments, const CallContext& context) {
  LauncherOptions options(kDeepSpeed, arguments);
  if (context.has_world_size) options.forgive_numbers();
  PythonCall call =
      launched_call(arguments.subspan(options.length()), options.has("module"), context);
  if (!call.is_entry_point) return call;

  // As in DeepSpeed, a host file that does not exist means this machine alone.
  const Path hostfile = options.text("hostfile H").value_or("/job/hostfile");
  std::error_code ignored;
  std::vector<Host> hosts{{"localhost", std::max(context.count_gpus(), 1)}};
  if (std::filesystem::is_regular_file(hostfile, ignored)) hosts = read_hostfile(hostfile);
  filter_hosts(hosts, options.text("include i").value_or(""), true);
  filter_hosts(hosts, options.text("exclude e").value_or(""), false);
  if (hosts.empty() && context.has_world_size) hosts.push_back({"localhost", 1});
  if (hosts.empty()) fail<UsageError>("deepspeed's --include or --exclude leaves no host");

  const auto count = [&](std::string_view names, int otherwise) {
    return options.text(names) == "-1" ? otherwise : options.number(names).value_or(otherwise);
  };
  NodeLaunch& launch = call.launch.emplace(
      NodeLaunch{.launcher = "deepspeed",
                 .nodes = count("num_nodes", static_cast<int>(hosts.size())),
                 .ranks_per_node = count("num_gpus num_accelerators", hosts[0].slots),
                 .master_host = hosts[0].name});
  if (launch.nodes == 1) return call;
  launch.uses_ssh = !options.has("no-ssh");
  if (!launch.uses_ssh) launch.node_rank = options.number("node_rank", 0);
  read_master(launch, options);
  return call;
}

PythonCall read_module(const std::string& module, Arguments rest, const CallContext& context) {
  if (module == "torch.distributed.run" || module == "torch.distributed.launch") {
    return read_torchrun(rest, context);
  }
  if (module == "deepspeed.launcher.runner") return read_deepspeed(rest, context);
  return call_of_module(module, rest, context);
}

PythonCall read_python(Arguments words, const CallContext& context) {
  while (!words.empty() && words[0].size() > 1 && words[0].starts_with('-')) {
    const std::string& word = words[0];
    words = words.subspan(1);
    const size_t letter = word.starts_with("--") ? std::string::npos : word.find_first_of("cmWX");
    if (letter == std::string::npos) continue;
    std::string value = word.substr(letter + 1);
    if (value.empty() && !words.empty()) {
      value = words[0];
      words = words.subspan(1);
    }
    if (word[letter] == 'c') return {};
    if (word[letter] == 'm') return read_module(value, words, context);
  }
  return !words.empty() && words[0] == "-" ? PythonCall{} : call_of_file(words, context);
}

}  // namespace

bool is_python(std::string_view program) {
  return program.starts_with("python") &&
         program.find_first_not_of("0123456789.", 6) == std::string_view::npos;
}

bool runs_python(std::string_view program) {
  return is_python(program) || program == "torchrun" || program == "deepspeed";
}

Words entry_point_names(const Words& more) {
  const std::vector<std::string_view> known = split_words(kEntryPoints);
  Words names(known.begin(), known.end());
  for (const std::string_view name : split_words(kFamilyEntryPoints)) names.emplace_back(name);
  for (const std::string& name : more)
    names.push_back(Path(name).lexically_normal().relative_path());
  return names;
}

std::string known_entry_points() {
  const std::vector<std::string_view> names = split_words(kEntryPoints);
  return join_words(Words(names.begin(), names.end()), ", ") + " and their like";
}

PythonCall read_python_call(std::string_view program, Arguments arguments,
                            const CallContext& context) {
  if (program == "torchrun") return read_torchrun(arguments, context);
  if (program == "deepspeed") return read_deepspeed(arguments, context);
  return read_python(arguments, context);
}

}  // namespace bevatron
