#include "comm/placement.h"
#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;

constexpr FlagSpec kPlan[] = {
    flag("--device", choice("auto|cpu|cuda|rtx4090|a100-40gb|l40s|h100|a100|h200|b200"),
         "What to forecast for: cpu is this machine, shared by all ranks; cuda is an h100; auto is "
         "cpu if there is no GPU and the run fits."),
    flag("--world-size", integer(1, kMaxWorldSize),
         "The ranks of the run; by default those of one model replica.")
        .also("--nproc"),
    flag("--layouts", integer(0, 1000),
         "List the N fastest layouts that fit. With --world-size, the default is 5 if --device "
         "names a GPU "
         "or the run does not fit one."),
    flag("--expert-imbalance", {ValueKind::real, "X", 1, 4096},
         "Assume that the experts of a rank get X times an even share of the tokens; by default "
         "1.25."),
    toggle("--json", "Print the plan as one JSON object."),
};

constexpr FlagGroup kPlanGroups[] = {{"Planning", {Command::plan}, kPlan}};

}  // namespace

std::span<const FlagGroup> plan_flags() { return kPlanGroups; }

}  // namespace bevatron
