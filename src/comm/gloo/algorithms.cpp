#include "comm/gloo/algorithms.h"

#include <algorithm>

#include "base/numbers.h"
#include "comm/gloo/reduce.h"

namespace bevatron {
namespace {

/// While a rank sends no more than this in all, a second round costs more than the bytes it saves.
constexpr size_t kOneRoundBytes = 512 << 10;

/// Large blocks are reduced in chunks, which bounds the scratch space and keeps it in cache.
size_t chunk_bytes(int ranks) {
  return std::clamp<size_t>(std::bit_floor((size_t{4} << 20) / ranks), 32 << 10, 1 << 20);
}

std::span<std::byte> clipped(std::span<std::byte> bytes, size_t offset, size_t length) {
  offset = std::min(offset, bytes.size());
  return bytes.subspan(offset, std::min(length, bytes.size() - offset));
}

uint64_t scatter_tag(const Algorithms::Call& call) { return call.tag.with(0).value; }
uint64_t gather_tag(const Algorithms::Call& call) { return call.tag.with(1).value; }

}  // namespace

void Algorithms::all_reduce(const Call& call, Reduction reduction) {
  if (call.bytes.size() * (size() - 1) <= kOneRoundBytes) {
    reduce_everywhere(call, reduction);
  } else {
    reduce_blocks(call, reduction, AfterReducing::share);
  }
}

void Algorithms::reduce_scatter(const Call& call) {
  reduce_blocks(call, Reduction::sum, AfterReducing::keep);
}

void Algorithms::all_gather(const Call& call) {
  for_each_peer([&](int peer) {
    call.transfers.receive(block(call, peer), members_[peer], gather_tag(call));
    call.transfers.send(block(call, rank_), members_[peer], gather_tag(call));
  });
}

void Algorithms::broadcast(const Call& call, int root) {
  Transfers& transfers = call.transfers;
  if (size() == 2 || call.bytes.size() * (size() - 1) <= kOneRoundBytes) {
    if (rank_ != root) return transfers.receive(call.bytes, members_[root], scatter_tag(call));
    for_each_peer([&](int peer) { transfers.send(call.bytes, members_[peer], scatter_tag(call)); });
    return;
  }

  // The root deals out the blocks and their owners pass them on, so no rank sends more than twice
  // the whole.
  if (rank_ == root) {
    for_each_peer(
        [&](int peer) { transfers.send(block(call, peer), members_[peer], scatter_tag(call)); });
  } else {
    transfers.receive(block(call, rank_), members_[root], scatter_tag(call));
    transfers.wait();
  }
  for_each_peer([&](int peer) {
    if (rank_ != root) transfers.receive(block(call, peer), members_[peer], gather_tag(call));
    if (peer != root) transfers.send(block(call, rank_), members_[peer], gather_tag(call));
  });
}

std::span<std::byte> Algorithms::block(const Call& call, int owner) const {
  const size_t length = round_up(ceil_div(std::ssize(call.bytes), size()), size_of(call.dtype));
  return clipped(call.bytes, owner * length, length);
}

void Algorithms::reduce_everywhere(const Call& call, Reduction reduction) {
  const size_t length = call.bytes.size();
  std::byte* inbox = scratch(size() * length);
  for_each_peer([&](int peer) {
    call.transfers.receive({inbox + peer * length, length}, members_[peer], scatter_tag(call));
    call.transfers.send(call.bytes, members_[peer], scatter_tag(call));
  });
  call.transfers.wait();
  reduce_with(call.bytes, inbox, length, call.dtype, reduction);
}

void Algorithms::reduce_blocks(const Call& call, Reduction reduction, AfterReducing after) {
  Transfers& transfers = call.transfers;
  const size_t longest = block(call, 0).size();
  const size_t stride = std::min(chunk_bytes(size()), longest);
  const auto chunk = [&](int owner, size_t round) {
    return clipped(block(call, owner), round * stride, stride);
  };
  // Two inboxes: one fills while the other is reduced.
  std::byte* inboxes = scratch(2 * stride * size());
  const auto inbox = [&](size_t round) { return inboxes + round % 2 * size() * stride; };
  const auto scatter = [&](size_t round) {
    for_each_peer([&](int peer) {
      transfers.receive({inbox(round) + peer * stride, chunk(rank_, round).size()}, members_[peer],
                        scatter_tag(call));
      transfers.send(chunk(peer, round), members_[peer], scatter_tag(call));
    });
  };

  scatter(0);
  int64_t scattered = transfers.mark();
  for (size_t round = 0; round * stride < longest; ++round) {
    scatter(round + 1);
    transfers.wait_until(std::exchange(scattered, transfers.mark()));
    reduce_with(chunk(rank_, round), inbox(round), stride, call.dtype, reduction);
    if (after == AfterReducing::keep) continue;
    for_each_peer([&](int peer) {
      transfers.receive(chunk(peer, round), members_[peer], gather_tag(call));
      transfers.send(chunk(rank_, round), members_[peer], gather_tag(call));
    });
  }
}

void Algorithms::reduce_with(std::span<std::byte> own, const std::byte* inbox, size_t stride,
                             DType dtype, Reduction reduction) const {
  std::vector<const std::byte*> terms(size(), own.data());
  for_each_peer([&](int peer) { terms[peer] = inbox + peer * stride; });
  reduce_terms(terms, dtype, reduction, own);
}

std::byte* Algorithms::scratch(size_t bytes) {
  if (scratch_.size() < bytes) scratch_.resize(bytes);
  return scratch_.data();
}

}  // namespace bevatron
