#include "config/adapter_settings.h"

#include <set>

#include "checkpoint/folders.h"
#include "config/flags/words.h"
#include "config/hub_names.h"
#include "formats/adapters/modules.h"
#include "hub/name.h"

namespace bevatron {
namespace {

constexpr std::string_view kAllLinear = "all-linear";

/// With its name on the hub, if the command has fetched it from there.
BaseModel base_at(const Path& folder, const Flags& flags) {
  BaseModel base{resolve_folder(folder)};
  for (const auto& [name, commit] : flags.hub_commits()) {
    if (folder.filename() == commit) base.hub_name = name.substr(0, name.find('@')) + "@" + commit;
  }
  return base;
}

/// The modules of a model that some of peft's names choose.
class TargetChoice {
 public:
  TargetChoice(const ModelSpec& model, const hugging_face::Family* family,
               std::vector<std::string> targets)
      : targets_(std::move(targets)), unused_(targets_.begin(), targets_.end()) {
    const std::string body(family != nullptr ? family->body_prefix : "model.");
    for (const peft::Module& module : peft::modules_of(model, family)) {
      known_.insert(module.name.substr(module.name.rfind('.') + 1));
      const bool by_default = module.kind != peft::Module::Kind::router && uses(kAllLinear);
      const bool by_name = uses(body + module.name);
      if (by_older_names(module) || by_default || by_name)
        chosen.push_back({module.output_names()});
    }
  }

  /// Empty if all is well.
  std::string fault() const {
    if (splits_experts_) {
      return "has only one of the experts' gate_proj and up_proj, which share an adapter; name "
             "both";
    }
    if (unused_.empty()) return {};
    return fmt::format("{} is no linear layer within this model's blocks; choose from {}, or {}",
                       *unused_.begin(),
                       join_words(std::vector(known_.begin(), known_.end()), ", "), kAllLinear);
  }

  std::vector<AdaptedModule> chosen;

 private:
  bool uses(std::string_view name) {
    bool found = false;
    for (const std::string& target : targets_) {
      if (!peft::is_named_by(name, target)) continue;
      unused_.erase(target);
      found = true;
    }
    return found;
  }

  /// Those that the experts' matrices had before transformers fused them.
  bool by_older_names(const peft::Module& module) {
    if (module.kind != peft::Module::Kind::experts) return false;
    size_t named = 0;
    for (const LogicalTensor& output : module.outputs) {
      const std::string matrix = output.name.substr(output.name.rfind('.') + 1);
      const bool as_llama = uses(matrix + "_proj");
      const std::string_view gate_or_down = matrix == "gate" ? "w1" : "w2";
      if (uses(matrix == "up" ? "w3" : gate_or_down) || as_llama) ++named;
    }
    splits_experts_ = splits_experts_ || (named > 0 && named < module.outputs.size());
    return named > 0;
  }

  std::vector<std::string> targets_;
  std::set<std::string> unused_;
  std::set<std::string> known_;
  bool splits_experts_ = false;
};

std::vector<AdaptedModule> targeted_modules(const ModelSpec& model, const Source& source,
                                            Findings& findings) {
  std::vector<std::string> targets;
  for (const std::string& word : findings.flags().list("--lora-targets")) {
    for (const std::string_view name : split_words(word, ",")) targets.emplace_back(name);
  }
  if (targets.empty()) targets.emplace_back(kAllLinear);
  const std::string origin = source.checkpoint ? source.info()->family : "";
  const TargetChoice choice(model, peft::family_of(model, origin), targets);
  if (choice.fault().empty()) return choice.chosen;
  // A model that came from no family has no names of its own.
  if (const TargetChoice usual(model, nullptr, targets); origin.empty() && usual.fault().empty()) {
    return usual.chosen;
  }
  findings.problem("--lora-targets {}", choice.fault());
  return {};
}

void add_new_adapter(ModelSpec& model, const Source& source, Findings& findings) {
  const Flags& flags = findings.flags();
  if (!source.checkpoint && flags.command() != Command::plan) {
    return findings.problem("--lora-rank needs a model to adapt; name one with --load");
  }
  if (model.vision || model.retro) {
    return findings.problem("--lora-rank is not supported for {} models; train it in full",
                            model.vision ? "image" : "Retro");
  }
  if (!findings.clean()) return;
  AdapterSpec adapter{targeted_modules(model, source, findings)};
  if (adapter.modules.empty()) return;
  for (AdaptedModule& module : adapter.modules) {
    module.rank = flags.integer("--lora-rank").value();
    module.alpha = flags.real("--lora-alpha").value_or(2.0 * static_cast<double>(module.rank));
  }
  if (source.checkpoint) {
    adapter.base = base_at(source.info()->folder, flags);
    if (reads_weights(flags.command())) adapter.base.fingerprint = source.checkpoint->fingerprint();
  }
  model.adapter = std::move(adapter);
}

void expect_same_adapter(const ModelSpec& model, const Source& source, Findings& findings) {
  const Flags& flags = findings.flags();
  const std::vector<AdaptedModule>& modules = model.adapter.value().modules;
  const auto refuse = [&](std::string_view flag, const std::string& saved) {
    findings.problem(
        "{} {} contradicts the adapter in {}, which has {}. Leave the flag out, or merge that "
        "adapter with `bevatron convert --to native` and give the result a new one",
        flag, join_words(flags.list(flag)), source.info()->folder.string(), saved);
  };
  for (const std::string_view flag : {"--lora-rank", "--lora-alpha"}) {
    if (!flags.has(flag)) continue;
    for (const AdaptedModule& module : modules) {
      const double saved = flag == "--lora-rank" ? static_cast<double>(module.rank) : module.alpha;
      if (saved == flags.number(flag)) continue;
      refuse(flag, fmt::format("{:g}", saved));
      break;
    }
  }
  if (flags.has("--lora-targets") && findings.clean() &&
      !std::ranges::equal(targeted_modules(model, source, findings), modules, {},
                          &AdaptedModule::outputs, &AdaptedModule::outputs)) {
    refuse("--lora-targets", "other targets");
  }
}

}  // namespace

BaseFinder base_finder(Findings& findings) {
  return [&findings](const BaseModel& recorded) {
    const Flags& flags = findings.flags();
    std::string name = flags.text("--lora-base");
    const std::string_view flag = name.empty() ? "the adapter's base" : "--lora-base";
    if (name.empty()) {
      if (is_present(recorded.folder) || !hub::parse_name(recorded.hub_name))
        return where_it_was(recorded);
      name = recorded.hub_name;
    }
    return base_at(locate(flag, name, FolderUse::model, findings), flags);
  };
}

void add_named_adapter(Source& source, Findings& findings, const Log& log) {
  const Flags& flags = findings.flags();
  if (!flags.has("--lora-adapter")) return;
  const Path folder =
      locate("--lora-adapter", flags.text("--lora-adapter"), FolderUse::model, findings);
  BaseFinder find = base_finder(findings);
  if (source.checkpoint) {
    findings.at_most_one_of({"--lora-adapter", "--lora-base"});
    find = [base = base_at(source.info()->folder, flags)](const BaseModel&) { return base; };
  }
  Source adapter = open_source(folder, findings, log, find);
  if (!adapter.checkpoint || !adapter.info()->model.adapter) {
    findings.stop(
        fmt::format("--lora-adapter {} {}; name a folder with an {}, or one that a run with "
                    "--lora-rank saved to",
                    folder.string(), is_present(folder) ? "holds no adapter" : "does not exist",
                    kAdapterConfigName));
  }
  keep_to_newest(adapter, findings);
  source.candidates = adapter.candidates;
  source.checkpoint = std::move(adapter.checkpoint);
  source.weights_only = true;
}

void read_adapter(ModelSpec& model, const Source& source, Findings& findings) {
  const Flags& flags = findings.flags();
  if (model.adapter) {
    expect_same_adapter(model, source, findings);
  } else if (flags.has("--lora-rank")) {
    add_new_adapter(model, source, findings);
  } else if (!flags.is_faulty("--lora-rank")) {
    for (const std::string_view flag :
         {"--lora-alpha", "--lora-dropout", "--lora-targets", "--lora-base", "--lora-base-dtype"}) {
      if (flags.has(flag))
        findings.problem("{} needs an adapter: a new one by --lora-rank, or a loaded one", flag);
    }
  }
  if (!model.adapter) return;
  AdapterSpec& adapter = *model.adapter;
  adapter.dropout = flags.real("--lora-dropout").value_or(adapter.dropout);
  if (flags.has("--lora-base-dtype")) adapter.nf4 = flags.text("--lora-base-dtype") == "nf4";
}

void check_adapter_training(const TrainConfig& config, const Source& source, Findings& findings) {
  if (!config.model.adapter) return;
  const AdapterSpec& adapter = *config.model.adapter;
  if (config.execution.fp8)
    findings.problem("--fp8-format cannot be used with an adapter; remove it");
  if (adapter.dropout > 0 && !config.skip_training &&
      std::ranges::any_of(adapter.modules, &AdaptedModule::of_experts)) {
    findings.problem(
        "the experts' adapters have no dropout, as in peft, but its rate is {}; give "
        "--lora-dropout 0, "
        "or leave them out of --lora-targets",
        adapter.dropout);
  }
  if (!source.checkpoint) return;
  const ModelSpec& saved = source.checkpoint->info().model;
  if (config.model.vocab_size > saved.vocab_size) {
    findings.problem(
        "the tokenizer has {} ids and the model {}, but an adapter cannot train new rows; use the "
        "model's own tokenizer",
        config.model.vocab_size, saved.vocab_size);
  }
  if (has_more_parts(config.model, saved) || config.model.has_experts() != saved.has_experts()) {
    findings.problem(
        "the flags add parts to the model in {}, and an adapter would leave those untrained; train "
        "it in full",
        source.info()->folder.string());
  }
  if (config.save && lies_in(adapter.base.folder, config.save->folder)) {
    findings.problem(
        "--save {} holds the adapter's base, which must stay as it is; name another folder",
        config.save->folder.string());
  }
}

}  // namespace bevatron
