#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kServer[] = {
    flag("--host", text("ADDRESS"), "Where to listen. Any address but loopback needs a key.")
        .by_default("127.0.0.1")
        .local(),
    flag("--port", integer(0, 65535), "The port; 0 takes a free one.").by_default("8000").local(),
    flag("--api-key", text("KEY"),
         "What clients must send as their bearer token. Other users of the machine can see flags, "
         "so prefer the variable BEVATRON_API_KEY.")
        .local(),
    flag("--served-model-name", text("NAME"),
         "The model's name, which requests must then use. By default it is that of --load, and "
         "requests may use any."),
    flag("--max-requests", integer(1, 4096),
         "The most requests that run or wait. Further ones get status 429.")
        .by_default("256"),
    flag("--max-answer-tokens", integer(1, kMaxLength),
         "The most tokens of one answer; by default all that the context has room for."),
    flag("--max-body-mb", {ValueKind::real, "X", 0.01, 1024},
         "The largest body of a request, in MiB.")
        .by_default("8"),
};

constexpr FlagSpec kChat[] = {
    flag("--tokens", integer(1, kMaxLength),
         "The most tokens of one answer; by default all that the context has room for."),
    toggle("--json", "Print each answer, with its counts of tokens, as one JSON object."),
};

constexpr FlagSpec kTasks[] = {
    flag("--task", path("FILE...").list(),
         "Measure accuracy on records in the layout of HellaSwag, ARC, MMLU or LAMBADA. Each file, "
         "folder or quoted pattern is one task.")
        .used_by({eval}),
    toggle("--per-record", "With --task and --json: also list each choice's log-likelihood.")
        .used_by({eval}),
    flag("--eval-task", path("FILE...").list(),
         "Measure those tasks during the run and at its end, as `bevatron eval --task` does.")
        .used_by({train}),
    flag("--eval-task-interval", integer(0, kMaxIterations),
         "Do so every N iterations; by default as --eval-interval says, and 0 only at the end.")
        .used_by({train}),
    flag("--task-limit", integer(1, kMaxCount), "Use only the first N records of each task."),
};

constexpr FlagGroup kServingGroups[] = {
    {"Serving", {serve}, kServer},
    {"Chat", {chat}, kChat},
    {"Tasks", {train, eval}, kTasks},
};

}  // namespace

std::span<const FlagGroup> serving_flags() { return kServingGroups; }

}  // namespace bevatron
