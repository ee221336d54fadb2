#include "nn/recomputed_branch.h"

namespace bevatron {

Branch recomputed_branch(Backend& backend, const Pass& pass, const Var& x,
                         std::function<Branch(const Pass&, const Var&)> layer) {
  if (!pass.tape->recording()) return layer(pass, x);
  return {pass, [&backend, &pass, x, layer = std::move(layer)](const Var& stream) {
            Tape silent(false);
            Pass first = pass;
            first.tape = &silent;
            Var y = pass.tape->track(layer(first, {x.value}).join({stream.value}).value);
            // No gradient depends on the stream's value, so the second run does without it.
            pass.tape->record([&backend, pass, layer, saved_x = x.save(), x_grad = x.grad,
                               stream_grad = stream.grad, y_grad = y.grad] {
              Tape tape(true);
              const Pass second = pass.again(tape);
              const GradSlot sum = layer(second, {saved_x(), x_grad}).join({{}, stream_grad}).grad;
              sum.add(backend, y_grad.take());
              tape.backward();
            });
            return y;
          }};
}

}  // namespace bevatron
