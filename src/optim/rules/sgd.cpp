#include "optim/update_rule.h"

namespace bevatron::rules {

/// PyTorch's SGD, as Megatron sets it up: weight decay joins the gradient before the momentum.
UpdateRule sgd() {
  return {.name = "sgd",
          .title = "SGD",
          .states = {"sgd_momentum."},
          .flags = {"--sgd-momentum"},
          .apply = [](Backend& backend, const Update& update) {
            const Tensor& velocity = update.states[0];
            backend.run(LinearUpdate{.target = velocity,
                                     .keep = update.settings[0],
                                     .grad = update.grad,
                                     .other = update.master,
                                     .other_factor = update.weight_decay,
                                     .guard = update.guard});
            backend.run(LinearUpdate{.target = update.master,
                                     .other = velocity,
                                     .other_factor = -update.lr,
                                     .narrow = update.narrow,
                                     .guard = update.guard});
          }};
}

}  // namespace bevatron::rules
