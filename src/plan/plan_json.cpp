#include <nlohmann/json.hpp>

#include "base/json.h"
#include "plan/plan.h"

namespace bevatron {
namespace {

OrderedJson stages_of(const Forecast& forecast) {
  OrderedJson stages = OrderedJson::array();
  for (const RankMemory& stage : forecast.stages) {
    stages.push_back({{"weight_bytes", stage.weights},
                      {"gradient_bytes", stage.gradients},
                      {"optimizer_bytes", stage.optimizer},
                      {"activation_bytes", stage.activations},
                      {"peak_bytes", stage.peak()},
                      {"estimated_busy_seconds", forecast.busy_seconds[stages.size()]}});
  }
  return stages;
}

/// The fields that the run's own layout and the ranked ones share.
OrderedJson layout_of(const MeshShape& mesh, const Forecast& forecast, const Hardware& hardware) {
  const Traffic& sent = forecast.traffic;
  OrderedJson fields{{"tp", mesh.tp},
                     {"pp", mesh.pp},
                     {"dp", mesh.dp},
                     {"peak_bytes_per_rank", forecast.peak_bytes()},
                     {"device_bytes_per_rank", forecast.bytes_on(hardware)},
                     {"executed_flops_per_step", forecast.executed_flops},
                     {"sent_bytes_per_step",
                      {{"tp", std::llround(sent.tp)},
                       {"pp", std::llround(sent.pp)},
                       {"dp", std::llround(sent.dp)}}},
                     {"pipeline_bubble", forecast.bubble},
                     {"estimated_step_seconds", forecast.estimated_seconds}};
  if (const auto grid = mesh.experts) {
    fields.update({{"ep", grid->ep},
                   {"expert_tp", grid->tp},
                   {"expert_dp", mesh.tp * mesh.dp / grid->size()},
                   {"expert_imbalance", forecast.imbalance}});
    fields["sent_bytes_per_step"].update({{"all_to_all", std::llround(sent.all_to_all)},
                                          {"expert_dp", std::llround(sent.expert_dp)}});
  }
  return fields;
}

}  // namespace

std::string plan_as_json(const Plan& plan) {
  OrderedJson root = layout_of(plan.config.mesh, plan.forecast, plan.hardware);
  root.update({{"parameters", plan.parameters},
               {"trainable_parameters", plan.trainable_parameters},
               {"active_parameters", plan.active_parameters},
               {"world_size", plan.config.mesh.world_size()},
               {"flops_per_step", plan.model_flops},
               {"stages", stages_of(plan.forecast)},
               {"compared_ranks", plan.forecast.compared_ranks},
               {"device", plan.hardware.name},
               {"usable_bytes_per_rank", plan.hardware.usable_bytes},
               {"fits", plan.forecast.fits(plan.hardware)},
               {"warnings", plan.warnings}});
  if (plan.layouts) {
    OrderedJson& layouts = root["layouts"] = OrderedJson::array();
    for (const Layout& layout : *plan.layouts) {
      layouts.emplace_back(layout_of(layout.mesh, layout.forecast, plan.hardware))["flags"] =
          layout.flags;
    }
  }
  return json_text(root, JsonSpacing::none) + "\n";
}

}  // namespace bevatron
