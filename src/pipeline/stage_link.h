#pragma once

#include <deque>
#include <vector>

#include "backend/backend.h"
#include "comm/communicator.h"

namespace bevatron {

/// Carries lists of tensors of any shape one way around the ring of pipeline ranks. Their shapes
/// travel from host to host, so that learning them never waits for a device.
class StageLink {
 public:
  StageLink(Backend& backend, Communicator& ranks, Channel channel)
      : backend_(backend), ranks_(ranks), channel_(channel) {}

  /// Does not wait for the receiver.
  void send(const std::vector<Tensor>& tensors);
  /// Starts to receive the next message that is not yet expected. Waits for its shapes only.
  void expect();
  /// The next message, whether or not it was expected.
  std::vector<Tensor> receive();

  /// Lets go of what has arrived, and waits until no more than `messages` are under way.
  void drain_to(size_t messages);

 private:
  struct Incoming {
    std::vector<Tensor> tensors;
    std::vector<Pending> parts;
  };

  int neighbour(bool downstream) const;
  std::string_view what() const;

  Backend& backend_;
  Communicator& ranks_;
  Channel channel_;
  std::deque<std::vector<Pending>> sending_;
  std::deque<Incoming> expected_;
};

}  // namespace bevatron
