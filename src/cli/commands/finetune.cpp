// `finetune` is `train` with chosen flags, and then `convert`.

#include <algorithm>

#include "backend/cpu/bf16_units.h"
#include "checkpoint/folders.h"
#include "cli/commands/commands.h"
#include "cli/commands/train.h"
#include "config/configs.h"
#include "config/device.h"
#include "config/findings.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"
#include "config/gpus.h"
#include "config/same_run.h"
#include "formats/convert.h"
#include "formats/open.h"
#include "launch/shell_words.h"
#include "plan/tuning/recipe.h"

namespace bevatron {
namespace {

using Words = std::vector<std::string>;

Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

/// The flags that go on to `train`.
Words passed_on(const Flags& flags) {
  Words words;
  for (const Flags::Given& given : flags.given()) {
    if (given.spec->name == "--save" || !given.spec->commands.contains(Command::train)) continue;
    const bool looks_like_flag = given.values.size() == 1 && is_flag(given.values[0]);
    words = looks_like_flag ? words + Words{given.spelling + "=" + given.values[0]}
                            : words + Words{given.spelling} + given.values;
  }
  return words;
}

void check_request(const Flags& flags, const Flags& as_train) {
  Findings findings(flags);
  if (flags.operands().size() < 2) {
    findings.problem(
        "name a model and its records, as in `bevatron finetune MODEL data.jsonl --save tuned`");
  }
  if (!as_train.has("--save")) findings.missing("--save", "name the folder for the tuned model");
  for (const std::string_view flag :
       {"--load", "--pretrained-checkpoint", "--train-data-path", "--skip-train", "--new-data"}) {
    if (as_train.has(flag))
      findings.problem(
          "{} does not go with `finetune`, which takes MODEL and DATA; remove it, or use `bevatron "
          "train`",
          flag);
  }
  if (flags.has("--fp32") && (as_train.has("--bf16") || as_train.has("--fp16")))
    findings.problem("--fp32 does not go with --bf16 or --fp16; keep one");
  findings.finish(Log());

  const Path save = as_train.text("--save");
  if (is_present(flags.operands()[0]) && lies_in(flags.operands()[0], save)) {
    fail<UsageError>("--save {} holds the model that is being tuned; name another folder",
                     save.string());
  }
  for (const std::string& data : std::span(flags.operands()).subspan(1)) {
    if (data != "-" && !std::filesystem::is_fifo(data)) continue;
    fail<UsageError>(
        "{} can be read once, but `finetune` reads the records twice; save them in a file", data);
  }
}

/// Null if `folder` holds no run that opens.
std::unique_ptr<Checkpoint> saved_run(const Path& folder) {
  try {
    auto checkpoint = open_best_checkpoint(folder, Log());
    return checkpoint->info().training ? std::move(checkpoint) : nullptr;
  } catch (const Error&) {
    return nullptr;  // `train` says what is wrong with it.
  }
}

/// It exists once a run has begun to write a model into `save`, and then names that model.
Path export_record(const Path& save) { return save / kTuningRunName / "exported.txt"; }

void note_export(const Path& record, std::string_view text) {
  AtomicFile file(record);
  file.file().write(text);
  file.commit();
}

/// A tune's result replaces only that of the run beside it.
void expect_room(const Path& save, bool overwrite) {
  if (!is_present(save)) return;
  if (!std::filesystem::is_directory(save))
    fail<UsageError>("--save {} is a file; name a folder", save.string());
  if (overwrite || is_present(export_record(save)) || checkpoint_entries(save).empty()) return;
  fail<UsageError>(
      "--save {} holds a model that `finetune` is not continuing; name another folder, or add "
      "--overwrite to replace it",
      save.string());
}

/// It takes all GPUs unless the flags or a launcher say how many ranks there are.
Words ranks_for(const Flags& as_train) {
  const RuntimeConfig runtime = runtime_config(as_train);
  const bool is_open = find_placement(runtime.launch(), process_environment()).launcher == "none";
  if (!is_open || runtime.nproc || runtime.device == DeviceChoice::cpu || gpu_count() < 2)
    return {};
  return {"--nproc", std::to_string(gpu_count())};
}

TuningMachine survey_machine(const RuntimeConfig& runtime, const Placement& placement) {
  const auto backend = make_backend(runtime, DType::f32, Log(), placement);
  const bool is_gpu = runtime.device != DeviceChoice::cpu && gpu_count() > 0;
  const int on_host = placement.starts_ranks ? placement.world_size : placement.local_size;
  const int sharing = is_gpu ? (on_host + gpu_count() - 1) / gpu_count() : on_host;
  return {.ranks = placement.world_size,
          .is_gpu = is_gpu,
          .has_fast_bf16 = is_gpu || cpu::Bf16Units::on_this_cpu() ||
                           cpu::supported_kernels().front().product.takes_pairs,
          .memory = backend->memory_available() / sharing};
}

/// Writes the run's model into `save`, unless it has written that one before.
int export_result(const Checkpoint& run, const Path& save, const Log& log) {
  const Path record = export_record(save);
  const std::string fingerprint = fmt::format("{:016x}\n", run.fingerprint());
  if (!is_present(record) || read_file(record, 64) != fingerprint || !format_of(save)) {
    const bool is_adapter = run.info().model.adapter.has_value();
    // The run's own type, since rounding to a narrower one would undo much of a gentle tune.
    const DType dtype =
        is_adapter ? DType::f32 : run.info().training->precision.value_or(DType::f32);
    Words words{"--load", run.info().folder.string(), "--save", save.string(), "--overwrite"};
    words =
        words + Words{"--to", is_adapter ? "peft" : "hf", "--dtype", std::string(name_of(dtype))};
    note_export(record, "begun\n");
    try {
      run_convert({Command::convert, words});
    } catch (const Error& error) {
      fail(
          "the tune is complete, and --load {} takes it, but `bevatron convert` could not export "
          "it: {}",
          record.parent_path().string(), error.what());
    }
    note_export(record, fingerprint);
  }
  log.info("the tuned model is in {0}; try it with\n  bevatron generate --load {0} --prompt Hello",
           quote_for_shell(save.string()));
  return 0;
}

}  // namespace

int run_finetune(const Flags& flags) {
  const Flags as_train(Command::train, flags.words());
  check_request(flags, as_train);
  const Path save = as_train.text("--save");
  const Path run_folder = save / kTuningRunName;
  const bool overwrite = as_train.has("--overwrite");

  const Words& operands = flags.operands();
  const Words sources = Words{"--load", operands[0], "--finetune", "--train-data"} +
                        Words(operands.begin() + 1, operands.end());
  const Words given = ranks_for(as_train) + passed_on(flags);
  TuningRequest request{.words = sources + given, .fp32 = flags.has("--fp32")};
  const auto earlier = saved_run(run_folder);
  expect_room(save, overwrite);
  if (earlier) {
    const Words& had = earlier->info().training->flags;
    if (!overwrite || std::ranges::count(had, "--overwrite") > 0) request.earlier = had;
  }
  const RuntimeConfig runtime = runtime_config({Command::train, request.words});
  const Placement placement = find_placement(runtime.launch(), process_environment());
  request.machine = survey_machine(runtime, placement);

  const Log log = placement.rank == 0 ? Log::console() : Log();
  const auto command = [&] {
    return Flags(Command::train, sources + Words{"--save", run_folder.string()} +
                                     choose_recipe(request, log) + given);
  };
  Flags trained = command();
  if (overwrite && request.earlier &&
      !run_difference({Command::train, *request.earlier}, trained).empty()) {
    request.earlier.reset();  // It is about to be replaced, and says nothing of this run.
    trained = command();
  }
  log.info("this stands for\n  bevatron train {}", join_for_shell(trained.words()));
  TrainConfig config;
  if (const int status = train_as_told(trained, config); status != 0 || placement.rank != 0)
    return status;

  const auto run = saved_run(run_folder);
  if (run && config.schedule.finished(run->info().training->progress)) {
    expect_room(save, overwrite);  // Again, since a run takes its time.
    return export_result(*run, save, log);
  }
  log.info("the tune is not finished; run the same command again to go on with it");
  return 0;
}

}  // namespace bevatron
