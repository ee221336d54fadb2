#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kLoading[] = {
    flag("--load", path("DIR"),
         "Continue from this native, Megatron or Hugging Face checkpoint, or from "
         "ORG/NAME[@REVISION] on the hub. It supplies what flags leave out. Only a folder that is "
         "also --save may hold none yet.")
        .used_by({train, batches, retro}),
    toggle("--finetune", "Take only the weights of --load, and start all counters at zero.")
        .used_by({train, batches}),
    flag("--pretrained-checkpoint", path("DIR"), "Fine-tune this one while --load holds none.")
        .used_by({train, batches}),
    toggle("--exit-on-missing-checkpoint", "Fail if --load holds no checkpoint."),
    toggle("--new-data",
           "Let a resumed run change its data, blend or split; each set that it had goes on from "
           "where it was. With another seed or sample length, each begins again.")
        .used_by({train, batches, retro}),
    toggle("--no-load-optim", "Restart the optimizer, the loss scale and the learning rate."),
    toggle("--no-load-rng", "Key dropout by --seed, not by the saved seed."),
    toggle("--override-opt_param-scheduler",
           "If the learning-rate flags differ from the saved ones, follow the flags.")
        .also("--override-lr-scheduler"),
    toggle("--use-checkpoint-opt_param-scheduler", "In that case, follow the saved ones.")
        .also("--use-checkpoint-lr-scheduler"),
};

constexpr FlagSpec kSaving[] = {
    flag("--save", path("DIR"),
         "Write checkpoints here: at each interval, at the end, and on a request to stop. A run "
         "that the same command saved here is continued."),
    flag("--save-interval", integer(1, kMaxCount), "Steps between checkpoints.")
        .also("--persistent-save-interval"),
    flag("--keep-last-checkpoints", integer(1, kMaxCount), "Delete all but the newest N."),
    flag("--save-retain-interval", integer(1, kMaxCount),
         "Keep the checkpoints of every Nth step, and delete each other one once the next is "
         "saved."),
    toggle("--async-save", "Write in the background, from a copy in memory."),
    toggle("--no-save-optim", "Leave the optimizer's state out."),
};

constexpr FlagSpec kReplacing[] = {
    toggle("--overwrite",
           "Replace a checkpoint, data set or other output that the command is not continuing."),
};

constexpr FlagSpec kLogging[] = {
    flag("--log-interval", integer(1, kMaxCount), "Steps between log lines.").by_default("100"),
    flag("--log-style", choice("auto|megatron|compact"),
         "Megatron's lines, or short ones that come by the clock. auto is compact on a "
         "terminal, unless a flag adds a field to Megatron's.")
        .by_default("auto"),
    toggle("--eval-before-training", "Also validate before a new run's first step."),
    toggle("--log-throughput", "Add TFLOP/s per rank."),
    toggle("--log-params-norm", "Add the norm of the weights."),
    toggle("--log-num-zeros-in-grad", "Add the number of zeros in the gradient."),
    flag("--metrics-file", path("FILE"), "Append a JSON line for each step and each validation.")
        .local(),
    flag("--tensorboard-dir", path("DIR"), "Write TensorBoard events here.").local(),
    flag("--tensorboard-log-interval", integer(1, kMaxCount), "Steps between those events.")
        .by_default("1"),
    toggle("--log-timers-to-tensorboard", "Add step time and throughput to them."),
    toggle("--log-validation-ppl-to-tensorboard", "Add the validation perplexity to them."),
    flag("--timing-log-level", integer(0, 2),
         "At the end, print where a step's time went: 1 by op, 2 by op and size. At 2, a "
         "trace shows each thread's tasks too.")
        .by_default("0"),
    flag("--trace-file", path("FILE"),
         "Write a timeline of the ops that Perfetto opens; rank N > 0 writes FILE.N.")
        .local(),
};

constexpr FlagGroup kOutputGroups[] = {
    {"Loading", {train}, kLoading},
    {"Saving", {train}, kSaving},
    {"Replacing outputs", {train, preprocess, convert, generate, retro, report}, kReplacing},
    {"Logging", {train}, kLogging},
};

}  // namespace

std::span<const FlagGroup> output_flags() { return kOutputGroups; }

}  // namespace bevatron
