#include "formats/megatron/look_ahead_arguments.h"

#include "formats/megatron/arguments_reader.h"

namespace bevatron::megatron {

LookAhead read_look_ahead(const PickleFields& args) {
  if (args.get<int64_t>("mtp_num_layers", 0) == 0) return {};
  refuse_settings(args, {"mtp_hsm", "mtp_hybrid_override_pattern"});
  return {.depths = read_size(args, "mtp_num_layers"),
          .loss_factor = args.get("mtp_loss_scaling_factor", LookAhead().loss_factor),
          .repeated = args.get("mtp_use_repeated_layer", false),
          .detached = args.get("mtp_detach_heads", false)};
}

Pickled::Entries look_ahead_arguments(const LookAhead& look_ahead) {
  return {{"mtp_num_layers", look_ahead.depths},
          {"mtp_loss_scaling_factor", look_ahead.loss_factor},
          {"mtp_use_repeated_layer", look_ahead.repeated},
          {"mtp_detach_heads", look_ahead.detached}};
}

void add_look_ahead_flags(CommandLine& line, const LookAhead& look_ahead) {
  line.add("--mtp-num-layers", look_ahead.depths);
  line.add("--mtp-loss-scaling-factor", look_ahead.loss_factor);
  line.toggle("--mtp-use-repeated-layer", look_ahead.repeated);
  line.toggle("--mtp-detach-heads", look_ahead.detached);
}

}  // namespace bevatron::megatron
