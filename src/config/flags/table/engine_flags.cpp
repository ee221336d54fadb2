#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using enum Command;

constexpr FlagSpec kBatching[] = {
    flag("--max-batch-sequences", integer(1, 4096),
         "The most sequences that are generated at once; further ones wait.")
        .by_default("64"),
    flag("--max-batch-tokens", integer(1, 1 << 20),
         "The most tokens in one pass of the model; a longer prompt is read in chunks.")
        .by_default("512"),
    flag("--cache-memory-gb", {ValueKind::real, "X", 0, 1e6, true},
         "The most GiB that keys, values and states take on each rank; by default up to half of "
         "what the weights leave."),
};

constexpr FlagSpec kManyPrompts[] = {
    flag("--prompts-file", path("FILE"),
         R"(In place of --prompt: a file of records such as {"prompt": "..."}, or - for standard )"
         "input. They run in one batch, and each gets a line of JSON."),
};

constexpr FlagGroup kEngineGroups[] = {
    {"Many prompts", {generate}, kManyPrompts},
    {"Batching", {generate, eval, train}, kBatching},
};

}  // namespace

std::span<const FlagGroup> engine_flags() { return kEngineGroups; }

}  // namespace bevatron
