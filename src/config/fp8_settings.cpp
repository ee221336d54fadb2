#include "config/fp8_settings.h"

namespace bevatron {
namespace {

constexpr std::string_view kFp8Recipe = "--fp8-recipe";
constexpr std::string_view kWideEnds = "--first-last-layers-bf16";
constexpr std::string_view kWideFirst = "--num-layers-at-start-in-bf16";
constexpr std::string_view kWideLast = "--num-layers-at-end-in-bf16";

void read_wide_layers(Fp8Config& fp8, const Flags& flags, int64_t layers, Findings& findings) {
  if (!flags.has(kWideEnds)) return findings.idle_without(kWideEnds, {kWideFirst, kWideLast});
  fp8.wide_first_layers = *flags.integer(kWideFirst);
  fp8.wide_last_layers = *flags.integer(kWideLast);
  if (layers == 0) return;
  for (const std::string_view flag : {kWideFirst, kWideLast}) {
    if (const int64_t count = *flags.integer(flag); count > layers)
      findings.problem("{} {} is above --num-layers {}; lower it", flag, count, layers);
  }
  if (fp8.wide_first_layers + fp8.wide_last_layers >= layers)
    findings.warn("{} leaves none of the {} layers in fp8", kWideEnds, layers);
}

}  // namespace

std::optional<Fp8Config> read_fp8(const Flags& flags, const ModelSpec& model, Findings& findings) {
  const bool hybrid = flags.text("--fp8-format") == "hybrid" || flags.has("--fp8-hybrid");
  const bool e4m3 = flags.text("--fp8-format") == "e4m3" || flags.has("--fp8-e4m3");
  if (hybrid && e4m3) findings.problem("flags ask for both the hybrid and the e4m3 --fp8-format");
  if (!hybrid && !e4m3) {
    findings.idle_without("--fp8-format",
                          {"--fp8-margin", "--fp8-amax-history-len", "--fp8-amax-compute-algo",
                           "--no-fp8-wgrad", kFp8Recipe, kWideEnds, kWideFirst, kWideLast});
    return std::nullopt;
  }
  Fp8Config fp8{.hybrid = hybrid,
                .margin = static_cast<int>(*flags.integer("--fp8-margin")),
                .history_length = *flags.integer("--fp8-amax-history-len"),
                .history_max = flags.text("--fp8-amax-compute-algo") == "max",
                .weight_gradient = !flags.has("--no-fp8-wgrad"),
                .recipe = flags.choice<Fp8Recipe>(kFp8Recipe)};
  read_wide_layers(fp8, flags, model.layers, findings);
  if (fp8.recipe != Fp8Recipe::delayed) {
    findings.idle_without("--fp8-recipe delayed",
                          {"--fp8-margin", "--fp8-amax-history-len", "--fp8-amax-compute-algo"});
  }
  if (fp8.scales_blocks()) {
    findings.note(
        "{} {}: the operands are rounded to 8 bits but multiplied in the run's type, which is "
        "slower than without --fp8-format",
        kFp8Recipe, flags.text(kFp8Recipe));
  } else if (model.has_experts()) {
    findings.note(
        "--fp8-format: the experts' operands are rounded to 8 bits by their current magnitudes, "
        "but multiplied in the run's type, so their products are no faster");
  }
  return fp8;
}

}  // namespace bevatron
