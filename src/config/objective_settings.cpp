#include "config/objective_settings.h"

#include <algorithm>

#include "base/json.h"
#include "config/context_settings.h"
#include "config/execution_settings.h"
#include "config/expert_settings.h"
#include "config/flags/value_type.h"
#include "config/hub_names.h"
#include "data/sources/data_survey.h"

namespace bevatron {
namespace {

constexpr std::string_view kObjectiveFlag = "--objective";
constexpr std::string_view kTeacherFlag = "--teacher";
constexpr std::string_view kReferenceFlag = "--reference-model";

class ObjectiveReader {
 public:
  ObjectiveReader(const ObjectiveRequest& request, Findings& findings)
      : request_(request), findings_(findings), flags_(findings.flags()), name_(choose()) {}

  ObjectiveSettings read() && {
    refuse_unless(name_ == "dpo", {"--dpo-beta"});
    refuse_unless(name_ == "kto",
                  {"--kto-beta", "--kto-desirable-weight", "--kto-undesirable-weight"});
    refuse_unless(name_ == "dpo" || name_ == "kto", {kReferenceFlag});
    refuse_unless(name_ == "distill", {kTeacherFlag, "--distill-temperature", "--distill-beta",
                                       "--distill-next-token-weight"});
    const DataFact* saved = saved_fact(kObjectiveFlag);
    const std::string before = saved != nullptr ? saved->value : "next-token";
    if (goes_on() && before != name_ && is_chosen()) {
      findings_.problem(
          "the run in {} has --objective {}, and this one {}. Keep to that, or add --finetune to "
          "start a new run from its weights",
          request_.source.info()->folder.string(), before, name_);
    }
    if (name_ == "next-token") return {};
    settings_.facts.push_back({std::string(kObjectiveFlag), name_});
    check_model();
    name_ == "distill" ? read_distillation() : read_preference();
    return std::move(settings_);
  }

 private:
  std::string choose() const {
    if (flags_.has(kObjectiveFlag)) return flags_.text(kObjectiveFlag);
    if (flags_.has(kTeacherFlag)) return "distill";
    if (request_.records == RecordKind::examples) return "next-token";
    const bool paired = request_.records == RecordKind::pairs;
    std::string name = paired ? "dpo" : "kto";
    findings_.note("the records are {}, so --objective is {}",
                   paired ? "pairs of answers" : "labelled answers", name);
    return name;
  }

  /// Records that could not be read have chosen nothing.
  bool is_chosen() const { return wanted_records(flags_) || findings_.clean(); }

  bool goes_on() const {
    return request_.source.resumed() != nullptr && flags_.command() != Command::eval &&
           !flags_.has("--skip-train");
  }

  const DataFact* saved_fact(std::string_view name) const {
    const TrainingState* state = request_.source.resumed();
    if (state == nullptr || !state->implied) return nullptr;
    const auto found = std::ranges::find(*state->implied, name, &DataFact::name);
    return found != state->implied->end() ? &*found : nullptr;
  }

  /// A resumed run keeps its own where no flag gives another.
  double setting(std::string_view flag) {
    const DataFact* saved = goes_on() && !flags_.has(flag) ? saved_fact(flag) : nullptr;
    const auto kept = saved != nullptr ? parse_real(saved->value) : std::nullopt;
    const double value = kept.value_or(*flags_.real(flag));
    settings_.facts.push_back({std::string(flag), fmt::format("{}", value)});
    return value;
  }

  void refuse_unless(bool applies, std::initializer_list<std::string_view> names) const {
    if (applies || !is_chosen()) return;
    for (const std::string_view flag : names) {
      if (flags_.has(flag))
        findings_.problem("{} does not go with --objective {}; remove it", flag, name_);
    }
  }

  void check_model() const {
    const ModelSpec& model = request_.model;
    if (model.vision || model.retro)
      findings_.problem("--objective {} is for models of text, with no images or neighbours",
                        name_);
    if (model.look_ahead.depths > 0 && flags_.command() != Command::eval) {
      findings_.problem(
          "--objective {} does not train multi-token prediction; give --mtp-num-layers 0", name_);
    }
  }

  void read_distillation() {
    request_.execution.objective =
        distillation_objective({setting("--distill-temperature"), setting("--distill-beta"),
                                setting("--distill-next-token-weight")});
    if (!flags_.has(kTeacherFlag))
      return findings_.missing(kTeacherFlag, "--objective distill needs a model to learn from");
    request_.execution.teacher = open_frozen(kTeacherFlag, goes_on());
  }

  void read_preference() {
    const bool paired = name_ == "dpo";
    if (request_.records == RecordKind::examples) {
      findings_.problem(
          "--objective {} learns from preference records; give --train-data a file of them", name_);
    }
    if (request_.execution.fp8) {
      findings_.problem(
          "--fp8-format rounds by scales that change, which --objective {} would take for "
          "rewards; use --bf16 alone",
          name_);
    }
    request_.execution.objective = preference_objective(
        {paired, setting(paired ? "--dpo-beta" : "--kto-beta"), setting("--kto-desirable-weight"),
         setting("--kto-undesirable-weight")});
    if (flags_.command() != Command::eval) turn_dropout_off();

    const DataFact* saved = saved_fact(kReferenceFlag);
    ReferenceConfig& reference = settings_.reference;
    reference.is_stored = saved != nullptr && (goes_on() || !flags_.has(kReferenceFlag));
    const Source& source = request_.source;
    const std::optional<AdapterSpec>& adapter = request_.model.adapter;
    if (goes_on() && adapter && source.info()->model.adapter &&
        source.info()->model.adapter->nf4 != adapter->nf4) {
      findings_.problem(
          "--lora-base-dtype {} changes the model that the run in {} has its reference's scores "
          "from; remove it, or add --finetune to start a new run",
          flags_.text("--lora-base-dtype"), source.info()->folder.string());
    }
    if (flags_.has(kReferenceFlag)) {
      reference.model = open_frozen(kReferenceFlag, goes_on());
    } else if (saved != nullptr) {
      settings_.facts.push_back(*saved);
    } else if (flags_.command() == Command::eval && adapter) {
      reference.is_base = true;
      findings_.note("without {}, the adapter's base is the reference", kReferenceFlag);
    } else if (flags_.command() == Command::eval) {
      findings_.note("without {}, the model is its own reference, and every reward is 0",
                     kReferenceFlag);
    } else if (source.checkpoint) {
      settings_.facts.push_back(identity_of(kReferenceFlag, *source.checkpoint));
    } else {
      settings_.facts.push_back({std::string(kReferenceFlag), "none", "random weights"});
    }
    if (adapter && adapter->base.fingerprint != 0) {
      reference.is_base |=
          settings_.facts.back().value == digest_fact("", adapter->base.fingerprint, "").value;
    }
  }

  /// As trl does: the reference has none, so dropout would count as a change of the model.
  void turn_dropout_off() const {
    ModelSpec& model = request_.model;
    bool changed = false;
    if (!flags_.has("--hidden-dropout")) {
      changed |= std::exchange(model.hidden_dropout, 0) > 0;
      changed |= std::exchange(model.embedding_dropout, std::nullopt) > 0;
    }
    if (!flags_.has("--attention-dropout"))
      changed |= std::exchange(model.attention_dropout, 0) > 0;
    if (model.adapter && !flags_.has("--lora-dropout"))
      changed |= std::exchange(model.adapter->dropout, 0) > 0;
    if (changed)
      findings_.note("--objective {} turns off the dropout that no flag asks for", name_);
  }

  DataFact identity_of(std::string_view flag, const Checkpoint& checkpoint) const {
    return digest_fact(flag, reads_weights(flags_.command()) ? checkpoint.fingerprint() : 0,
                       checkpoint.info().folder.string());
  }

  /// With `must_be_saved`, it must be the model that the resumed run had.
  std::shared_ptr<const FrozenModel> open_frozen(std::string_view flag, bool must_be_saved) {
    const std::string value = flags_.text(flag);
    Source source = open_source(locate(flag, value, FolderUse::model, findings_), findings_, Log(),
                                where_it_was);
    if (!source.checkpoint)
      findings_.stop(fmt::format("{}; {}", nothing_in(flag, value), kWhatLoads));
    keep_to_newest(source, findings_);
    const CheckpointInfo& info = *source.info();
    const std::string named = fmt::format("{} {}", flag, value);

    const DataFact identity = identity_of(flag, *source.checkpoint);
    if (const DataFact* saved = saved_fact(flag); must_be_saved && saved != nullptr &&
                                                  reads_weights(flags_.command()) &&
                                                  saved->value != identity.value) {
      findings_.problem(
          "{} has other weights than the run in {} had for it ({}). Give it those, or add "
          "--finetune to start a new run",
          named, request_.source.info()->folder.string(), saved->files);
    }
    settings_.facts.push_back(identity);

    ModelSpec model = info.model;
    if (!info.doubts.empty()) {
      findings_.problem(
          "{} does not record all of its settings; `bevatron convert --to native` asks for them, "
          "and writes a checkpoint that does",
          named);
    }
    if (model.vision || model.retro) findings_.problem("{} must be a model of text alone", named);
    if (model.positions == PositionKind::learned && model.max_positions < request_.seq_length) {
      findings_.problem("{} has {} positions; lower --seq-length ({}) to that", named,
                        model.max_positions, request_.seq_length);
    }
    model.look_ahead = {};
    fit_vocabulary(named, info, model);
    if (findings_.clean())
      fit_frozen_model(named, model, request_.mesh, request_.execution, findings_);
    return std::make_shared<FrozenModel>(FrozenModel{model, source.candidates.front()});
  }

  void fit_vocabulary(const std::string& named, const CheckpointInfo& info,
                      ModelSpec& model) const {
    const ModelSpec& own = request_.model;
    if (info.vocab_may_be_padded) model.vocab_size = std::min(model.vocab_size, own.vocab_size);
    model.vocab_multiple = own.vocab_multiple;  // So that both are split alike.
    const Vocabulary& vocabulary = request_.vocabulary;
    if (!vocabulary.tokenizer || vocabulary.assumed) return;
    if (model.vocab_size != own.vocab_size) {
      findings_.problem("{} has {} ids, and the model {}; name one with the same vocabulary", named,
                        model.vocab_size, own.vocab_size);
    } else if (!info.tokenizer) {
      findings_.warn("{} has no tokenizer, so its ids are taken to mean the same as the model's",
                     named);
    } else {
      compare_tokens(named, *make_tokenizer(*info.tokenizer), *vocabulary.tokenizer);
    }
  }

  /// A base model and its tuned form may end documents with different ids, which does no harm.
  void compare_tokens(const std::string& named, const Tokenizer& theirs,
                      const Tokenizer& ours) const {
    for (int32_t id = 0; id < std::min(theirs.vocab_size(), ours.vocab_size()); ++id) {
      const std::string their_text = theirs.decode({&id, 1});
      const std::string our_text = ours.decode({&id, 1});
      // An export gives a spelling to an end token that had none.
      const bool ends_both = id == theirs.eod() && id == ours.eod();
      if (their_text == our_text || (ends_both && (their_text.empty() || our_text.empty())))
        continue;
      return findings_.problem(
          "{} has another tokenizer: its id {} is {}, and the model's is {}; name one with the "
          "same vocabulary",
          named, id, json_quoted(their_text), json_quoted(our_text));
    }
  }

  const ObjectiveRequest& request_;
  Findings& findings_;
  const Flags& flags_;
  std::string name_;
  ObjectiveSettings settings_;
};

}  // namespace

void fit_frozen_model(std::string_view named, const ModelSpec& model, MeshShape& mesh,
                      ExecutionConfig& execution, Findings& findings) {
  const Flags& flags = findings.flags();
  Findings own = Findings::apart(flags);
  check_tensor_split(model, mesh.tp, own);
  read_context_exchanges(flags, model, mesh, own);
  if (model.has_experts()) {
    mesh.experts = read_expert_grid(flags, model, mesh, own);
    execution.sequence_parallel = mesh.tp > 1;
  }
  if (!own.clean())
    findings.problem("{} is divided as the model is, but in it {}", named, own.summary());
}

std::optional<RecordKind> wanted_records(const Flags& flags) {
  const std::string name = flags.text(kObjectiveFlag);
  if (name == "dpo") return RecordKind::pairs;
  if (name == "kto") return RecordKind::labelled;
  if (!name.empty() || flags.has(kTeacherFlag)) return RecordKind::examples;
  return std::nullopt;
}

ObjectiveSettings read_objective(const ObjectiveRequest& request, Findings& findings) {
  return ObjectiveReader(request, findings).read();
}

}  // namespace bevatron
