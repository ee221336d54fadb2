#include "infer/pass_plan.h"

namespace bevatron {
namespace {

/// Calls `number` with each of a plan's numbers, and `list` with each list ahead of its items.
void visit_plan(PassPlan& plan, const auto& number, const auto& list) {
  const auto numbers = [&](std::vector<int32_t>& values) {
    list(values);
    for (int32_t& value : values) number(value);
  };
  number(plan.dismisses);
  number(plan.pool.pages);
  number(plan.pool.states);
  for (auto* copies : {&plan.copies.pages, &plan.copies.states}) {
    list(*copies);
    for (auto& [from, to] : *copies) {
      number(from);
      number(to);
    }
  }
  list(plan.runs);
  for (CachedRun& run : plan.runs) {
    for (int32_t* field : {&run.first_position, &run.tokens, &run.read_length, &run.state})
      number(*field);
    numbers(run.pages);
  }
  numbers(plan.tokens);
  numbers(plan.wanted);
  list(plan.tiles);
  for (ImageTile& tile : plan.tiles) {
    Shape shape = tile.patches.shape();
    number(tile.first_token);
    number(tile.token_count);
    number(shape.rows);
    number(shape.cols);
    if (!tile.patches) tile.patches = Tensor::on_host(DType::f32, shape);
  }
}

}  // namespace

void share_plan(Communicator& group, PassPlan& plan) {
  if (group.size() == 1) return;
  const auto share = [&](const Tensor& values) {
    group.on_host().broadcast(values, 0, "the next pass of generation").wait();
  };
  std::vector<int32_t> words;
  if (group.rank() == 0) {
    const auto add = [&](auto value) { words.push_back(static_cast<int32_t>(value)); };
    visit_plan(plan, add, [&](const auto& items) { add(items.size()); });
  }
  int64_t count = std::ssize(words);
  share(Tensor::borrow(std::span(&count, 1)));
  words.resize(count);
  share(Tensor::borrow(std::span(words)));
  if (group.rank() != 0) {
    auto next = words.begin();
    visit_plan(
        plan, [&]<class T>(T& value) { value = static_cast<T>(*next++); },
        [&](auto& items) { items.resize(*next++); });
  }
  for (const ImageTile& tile : plan.tiles) share(tile.patches);
}

}  // namespace bevatron
