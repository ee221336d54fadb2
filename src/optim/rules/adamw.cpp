#include "optim/update_rule.h"

namespace bevatron::rules {

UpdateRule adamw() {
  return {.name = "adam",
          .title = "Adam",
          .states = {"adam_mean.", "adam_variance."},
          .divisor = 1,
          .flags = {"--adam-beta1", "--adam-beta2", "--adam-eps"},
          .apply =
              [](Backend& backend, const Update& update) {
                backend.run(AdamStep{.master = update.master,
                                     .grad = update.grad,
                                     .mean = update.states[0],
                                     .variance = update.states[1],
                                     .narrow = update.narrow,
                                     .guard = update.guard,
                                     .lr = update.lr,
                                     .weight_decay = update.weight_decay,
                                     .beta1 = update.settings[0],
                                     .beta2 = update.settings[1],
                                     .epsilon = update.settings[2],
                                     .step = update.step,
                                     .undecayed = update.undecayed});
              },
          .takes_undecayed = true};
}

}  // namespace bevatron::rules
