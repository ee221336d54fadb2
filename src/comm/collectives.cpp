#include "comm/collectives.h"

#include <algorithm>

namespace bevatron {
namespace {

Tensor view_of(std::string_view text) {
  return Tensor::borrow(std::span(reinterpret_cast<const uint8_t*>(text.data()), text.size()));
}

std::vector<int64_t> all_gather_lengths(Communicator& group, std::string_view text,
                                        std::string_view what) {
  std::vector<int64_t> lengths(group.size());
  lengths[group.rank()] = std::ssize(text);
  group.on_host().all_gather(Tensor::borrow(std::span(lengths)), what).wait();
  return lengths;
}

}  // namespace

void barrier(Communicator& group, std::string_view what) {
  double token = 0;
  all_reduce(group, {&token, 1}, Reduction::sum, what);
}

void all_reduce(Communicator& group, std::span<double> values, Reduction reduction,
                std::string_view what) {
  group.on_host().all_reduce(Tensor::borrow(values), reduction, what).wait();
}

std::string broadcast_text(Communicator& group, std::string_view text, int root,
                           std::string_view what) {
  int64_t length = std::ssize(text);
  group.on_host().broadcast(Tensor::borrow(std::span(&length, 1)), root, what).wait();
  std::string result = group.rank() == root ? std::string(text) : std::string(length, '\0');
  group.on_host().broadcast(view_of(result), root, what).wait();
  return result;
}

std::vector<std::string> all_gather_text(Communicator& group, std::string_view text,
                                         std::string_view what) {
  const std::vector<int64_t> lengths = all_gather_lengths(group, text, what);
  const int64_t longest = std::ranges::max(lengths);
  std::string padded(longest * group.size(), '\0');
  padded.replace(longest * group.rank(), text.size(), text);
  group.on_host().all_gather(view_of(padded), what).wait();

  std::vector<std::string> texts(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    texts[rank] = padded.substr(longest * rank, lengths[rank]);
  }
  return texts;
}

std::vector<std::string> gather_text(Communicator& group, std::string_view text, int root,
                                     std::string_view what) {
  const std::vector<int64_t> lengths = all_gather_lengths(group, text, what);
  if (group.rank() != root) {
    group.on_host().send(view_of(text), root, Channel::forward, what).wait();
    return {};
  }
  std::vector<std::string> texts(group.size());
  texts[root] = text;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank == root) continue;
    texts[rank].resize(lengths[rank]);
    group.on_host().receive(view_of(texts[rank]), rank, Channel::forward, what).wait();
  }
  return texts;
}

}  // namespace bevatron
