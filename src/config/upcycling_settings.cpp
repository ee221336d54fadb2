#include "config/upcycling_settings.h"

#include "config/expert_settings.h"
#include "config/model_changes.h"
#include "config/same_run.h"
#include "models/options.h"

namespace bevatron {
namespace {

constexpr std::string_view kUpcycle = "--moe-use-upcycling";
constexpr std::string_view kGranularity = "--moe-upcycling-granularity";

/// As in Megatron, --ffn-hidden-size is the width after the cut, and the experts' by default.
void cut_into_experts(ModelSpec& model, const Path& folder, const Flags& flags,
                      Findings& findings) {
  const int64_t whole = model.ffn_hidden;
  const int64_t granularity = *flags.integer(kGranularity);
  if (whole % granularity != 0) {
    return findings.problem("{} {} does not divide the width of the MLPs in {}, which is {}",
                            kGranularity, granularity, folder.string(), whole);
  }
  const int64_t cut = whole / granularity;
  const bool keeps_mlps = model.expert_layers.size() < model.layers;
  if (!keeps_mlps) model.ffn_hidden = flags.integer("--ffn-hidden-size").value_or(cut);
  if (const int64_t given = flags.integer("--ffn-hidden-size").value_or(whole);
      given != whole && (given != cut || keeps_mlps)) {
    findings.problem(
        "--ffn-hidden-size {} with {} {} does not fit the MLPs in {}, whose width is {}{}; remove "
        "--ffn-hidden-size",
        given, kGranularity, granularity, folder.string(), whole,
        keeps_mlps ? " and stays so in the layers without experts" : "");
  }
  Mixture& mixture = model.mixture;
  if (mixture.width == 0) mixture.width = cut;
  if (whole % mixture.width != 0) {
    findings.problem(
        "--moe-ffn-hidden-size {} does not divide the width of the MLPs in {}, which is {}",
        mixture.width, folder.string(), whole);
  } else if (mixture.experts % (whole / mixture.width) != 0) {
    findings.problem(
        "upcycling cuts each MLP into {} experts, so --num-experts {} must be a multiple of that",
        whole / mixture.width, mixture.experts);
  }
}

ModelSpec upcycled_model(const CheckpointInfo& dense, const Flags& flags, Findings& findings) {
  ModelChanges changes(flags, nullptr, findings);
  ModelSpec& model = changes.model;
  model = dense.model;
  if (flags.has("--init-method-std")) model.init_std = *flags.real("--init-method-std");
  read_experts(changes);
  if (!model.has_experts()) {
    if (!flags.is_faulty("--num-experts"))
      findings.problem("{} needs --num-experts, of 2 or more, in at least one layer", kUpcycle);
    return model;
  }
  cut_into_experts(model, dense.folder, flags, findings);
  simplify_options(model);
  if (!findings.clean()) return model;
  for (const std::string& fault : option_faults(model)) findings.problem("{}", fault);
  return model;
}

}  // namespace

void read_upcycling(Source& source, const Flags& flags, Findings& findings, const Log& log) {
  if (flags.command() != Command::train && flags.command() != Command::plan) return;
  if (!flags.has(kUpcycle)) return findings.idle_without(kUpcycle, {kGranularity});
  if (source.own) return;
  if (!source.checkpoint) {
    if (flags.command() == Command::plan) return;
    return findings.problem("{} needs a dense model to start from; name it with --load", kUpcycle);
  }
  const CheckpointInfo& dense = *source.info();
  if (dense.model.has_experts()) {
    return findings.problem("{} needs a dense model, but {} has experts already; remove the flag",
                            kUpcycle, dense.folder.string());
  }
  if (same_folder(flags.text("--load"), flags.text("--save")) && !source.save_is_vacant) {
    findings.problem(
        "{} starts a new run, but --save {} holds the dense model; name another folder", kUpcycle,
        flags.text("--save"));
  }
  // Reading the model goes over the same flags again, and gives their warnings.
  Findings trial(flags);
  CheckpointInfo info = dense;
  info.model = upcycled_model(dense, flags, trial);
  if (!trial.clean()) {
    upcycled_model(dense, flags, findings);
    findings.finish(log);
  }
  const Mixture& mixture = info.model.mixture;
  findings.note("upcycling the MLPs of {}, of width {}, into {} experts of width {}",
                dense.folder.string(), dense.model.ffn_hidden, mixture.experts, mixture.width);
  source.upcycled = std::move(info);
}

}  // namespace bevatron
