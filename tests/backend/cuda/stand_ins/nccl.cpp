// NCCL's functions between processes of one host. An operation is two tasks of its stream: the
// first sends this rank's part to the others, and the second waits for theirs and writes the
// result.

#include <unistd.h>

#include <random>

#include "backend/cuda/stand_ins/clique.h"
#include "comm/simulated_nccl.h"

namespace bevatron::stand_in {
namespace {

using nccl::Comm;
using nccl::Operator;
using nccl::Result;
using nccl::StreamHandle;
using nccl::Type;
using test::simulated::Kind;
using test::simulated::Terms;

constexpr int kVersion = 22600;
constexpr auto kInvalidUsage = static_cast<Result>(5);
constexpr std::string_view kIdPrefix = "bevatron-stand-in-nccl-";

struct Member {
  int gpu;
  int rank;
  int ranks;
  std::map<int, Peer> peers;
  Point last_end;  ///< A communicator runs one operation at a time.
  bool aborted = false;
};

/// The last operation of a GPU, on any communicator.
struct Latest {
  Comm comm = nullptr;
  Point start;
  Point end;
};

struct Library {
  Handles<Comm, std::shared_ptr<Member>> members{"communicator"};
  std::string last_error;
  std::map<int, Latest> latest;  ///< By GPU.
};

/// Only inside a Call.
Library& library() {
  static auto& only = *new Library;
  return only;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string describe(const Terms& terms) {
  constexpr const char* kNames[] = {"all-reduce", "reduce-scatter", "all-gather", "broadcast",
                                    "message"};
  return fmt::format("{} (count {}, type {}, operator {}, root or sender {})",
                     kNames[static_cast<int>(terms.kind)], terms.count,
                     static_cast<int>(terms.type), static_cast<int>(terms.reduction), terms.root);
}

struct Operation {
  Terms terms;
  const void* from;         ///< Null where this rank gives nothing.
  void* to;                 ///< Null where it gets nothing.
  std::optional<int> peer;  ///< Of a message.

  size_t block_bytes() const {
    return terms.count * size_of(test::simulated::dtype_of(terms.type));
  }
  size_t from_bytes(int ranks) const {
    return block_bytes() * (terms.kind == Kind::reduce_scatter ? ranks : 1);
  }
  size_t to_bytes(int ranks) const {
    return block_bytes() * (terms.kind == Kind::all_gather ? ranks : 1);
  }
  bool involves(int other) const { return !peer || other == *peer; }
};

void check_buffers(const Call& call, const Member& member, const Operation& op) {
  const auto* from = static_cast<const std::byte*>(op.from);
  const auto* to = static_cast<const std::byte*>(op.to);
  const size_t from_bytes = op.from_bytes(member.ranks);
  const size_t to_bytes = op.to_bytes(member.ranks);
  const bool is_message = op.terms.kind == Kind::message;
  const bool is_root = op.terms.root == member.rank;
  const bool gives = is_root || (!is_message && op.terms.kind != Kind::broadcast);
  const bool gets = !is_message || !is_root;
  if (gives) call.memory().check_reach(from, from_bytes, member.gpu, call.name());
  if (gets) call.memory().check_reach(to, to_bytes, member.gpu, call.name());
  if (!gives || !gets || from + from_bytes <= to || to + to_bytes <= from) return;
  const size_t own = member.rank * op.block_bytes();
  call.insist(from + (op.terms.kind == Kind::reduce_scatter ? own : 0) ==
                  to + (op.terms.kind == Kind::all_gather ? own : 0),
              "the buffers overlap, but not as this rank's must in place");
}

void send_part(const Member& member, const Operation& op) {
  const std::string_view terms(reinterpret_cast<const char*>(&op.terms), sizeof(Terms));
  const std::string_view part(static_cast<const char*>(op.from),
                              op.from != nullptr ? op.from_bytes(member.ranks) : 0);
  for (const auto& [rank, peer] : member.peers) {
    if (op.involves(rank)) peer.wire->send(terms, part);
  }
}

bool has_all_parts(const Member& member, const Operation& op) {
  return std::ranges::all_of(member.peers, [&](const auto& entry) {
    const Wire& wire = *entry.second.wire;
    return !op.involves(entry.first) || (wire.has_message() && wire.has_sent_all());
  });
}

void write_result(const Member& member, const Operation& op) {
  std::map<int, std::string> messages;
  std::map<int, test::simulated::Arrival> arrivals{
      {member.rank,
       {op.terms, static_cast<const std::byte*>(op.from), static_cast<std::byte*>(op.to)}}};
  for (const auto& [rank, peer] : member.peers) {
    if (!op.involves(rank)) continue;
    const std::string& message = messages[rank] = peer.wire->take_message();
    Terms terms = op.terms;
    std::memcpy(&terms, message.data(), sizeof(Terms));
    if (terms != op.terms) {
      fail("rank {}'s {} meets rank {}'s {}", member.rank, describe(op.terms), rank,
           describe(terms));
    }
    arrivals[rank] = {terms, reinterpret_cast<const std::byte*>(message.data()) + sizeof(Terms)};
  }
  test::simulated::hold(arrivals);
}

/// Operations of one communicator and stream that start together.
struct Launch {
  Comm comm = nullptr;
  StreamHandle stream = nullptr;
  std::vector<Operation> ops;
};

/// What this thread has called since ncclGroupStart.
std::optional<Launch>& open_group() {
  thread_local std::optional<Launch> group;
  return group;
}

void start(const Call& call, Launch launch) {
  const std::shared_ptr<Member> member = library().members.at(launch.comm, call.name());
  Latest& latest = library().latest[member->gpu];
  const StreamState& stream = call.stream(reinterpret_cast<cudaStream_t>(launch.stream));
  call.insist(variable("NCCL_LAUNCH_ORDER_IMPLICIT") == "1" || latest.comm == launch.comm ||
                  latest.end.is_reached(),
              "two communicators at once may deadlock without NCCL_LAUNCH_ORDER_IMPLICIT=1");
  // Both ends of a wire then take its messages in the same order.
  std::ranges::stable_sort(launch.ops, {}, [](const Operation& op) { return op.terms.root; });

  const auto is_next = [before = latest.start, end = member->last_end] {
    return before.is_reached() && end.is_reached();
  };
  const auto send_parts = [member, ops = launch.ops] {
    if (member->aborted) return;
    for (const Operation& op : ops) send_part(*member, op);
  };
  call.submit(stream, {is_next, send_parts});
  latest.start = Point::end_of(stream);
  for (const Operation& op : launch.ops) {
    call.submit(stream, {[=] { return member->aborted || has_all_parts(*member, op); },
                         [=] {
                           if (!member->aborted) write_result(*member, op);
                         }});
  }
  latest.end = member->last_end = Point::end_of(stream);
  latest.comm = launch.comm;
}

Result queue(const char* name, Comm comm, StreamHandle handle, Operation op) {
  const Call call(name);
  const std::shared_ptr<Member> member = library().members.at(comm, name);
  const StreamState& stream = call.stream(reinterpret_cast<cudaStream_t>(handle));
  call.insist(stream.gpu == member->gpu, "the stream is not on the communicator's GPU");
  if (op.peer) {
    call.insist(member->peers.contains(*op.peer), "the peer is not another rank");
    op.terms.root = op.to == nullptr ? member->rank : *op.peer;
  }
  call.insist(op.terms.root >= 0 && op.terms.root < member->ranks, "the root is not a rank");
  if (op.terms.kind == Kind::broadcast && op.terms.root != member->rank) op.from = nullptr;
  if (op.terms.count == 0) return Result::success;
  check_buffers(call, *member, op);
  std::optional<Launch>& group = open_group();
  if (!group) {
    start(call, {comm, handle, {op}});
    return Result::success;
  }
  if (group->ops.empty()) group = Launch{comm, handle};
  call.insist(op.peer && group->comm == comm && group->stream == handle,
              "a group may hold only messages of one communicator and stream");
  group->ops.push_back(op);
  return Result::success;
}

/// Why NCCL would not link these ranks, if it would not.
std::string find_duplicate(const Member& member, const std::string& gpu) {
  std::map<std::string, int> users{{gpu, member.rank}};
  for (const auto& [rank, peer] : member.peers) {
    const int first = users.emplace(peer.gpu, rank).first->second;
    if (first != rank)
      return fmt::format("Duplicate GPU detected : rank {} and rank {}", first, rank);
  }
  return {};
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NCCL's names.
extern "C" {

Result ncclGetVersion(int* code) {
  *code = kVersion;
  return Result::success;
}

const char* ncclGetErrorString(Result result) {
  return result == Result::success ? "no error" : "invalid usage";
}

const char* ncclGetLastError(Comm /*comm*/) {
  const Call call(__func__);
  return library().last_error.c_str();
}

Result ncclGetUniqueId(nccl::UniqueId* id) {
  *id = {};
  fmt::format_to(id->bytes.data(), "{}{}-{:x}", kIdPrefix, ::getpid(), std::random_device()());
  return Result::success;
}

Result ncclCommInitRank(Comm* comm, int ranks, nccl::UniqueId id, int rank) {
  Call call(__func__);
  call.insist(rank >= 0 && rank < ranks, "the rank is out of range");
  id.bytes.back() = 0;
  const std::string name = id.bytes.data();
  call.insist(name.starts_with(kIdPrefix), "the id did not come from ncclGetUniqueId");
  const int current = call.gpu();
  const std::string gpu =
      fmt::format("{} on {}", call.settings().gpus[current], variable("NCCL_HOSTID"));
  Member member{current, rank, ranks, join_clique(call, name, rank, ranks, gpu)};
  if (std::string duplicate = find_duplicate(member, gpu); !duplicate.empty()) {
    library().last_error = std::move(duplicate);
    return kInvalidUsage;
  }
  *comm = library().members.add(std::make_shared<Member>(std::move(member)));
  return Result::success;
}

Result ncclCommGetAsyncError(Comm comm, Result* error) {
  const Call call(__func__);
  library().members.at(comm, __func__);
  return *error = Result::success;
}

Result ncclCommDestroy(Comm comm) {
  Call call(__func__);
  const Point end = library().members.at(comm, __func__)->last_end;
  library().members.remove(comm, __func__);
  call.wait_until([&] { return end.is_reached(); });
  return Result::success;
}

Result ncclCommAbort(Comm comm) {
  const Call call(__func__);
  library().members.at(comm, __func__)->aborted = true;
  library().members.remove(comm, __func__);
  return Result::success;
}

Result ncclAllReduce(const void* from, void* to, size_t count, Type type, Operator reduction,
                     Comm comm, StreamHandle stream) {
  return queue(__func__, comm, stream, {{Kind::all_reduce, count, type, reduction}, from, to});
}

Result ncclReduceScatter(const void* from, void* to, size_t block, Type type, Operator reduction,
                         Comm comm, StreamHandle stream) {
  return queue(__func__, comm, stream, {{Kind::reduce_scatter, block, type, reduction}, from, to});
}

Result ncclAllGather(const void* from, void* to, size_t block, Type type, Comm comm,
                     StreamHandle stream) {
  return queue(__func__, comm, stream, {{Kind::all_gather, block, type}, from, to});
}

Result ncclBroadcast(const void* from, void* to, size_t count, Type type, int root, Comm comm,
                     StreamHandle stream) {
  return queue(__func__, comm, stream, {{Kind::broadcast, count, type, {}, root}, from, to});
}

Result ncclSend(const void* from, size_t count, Type type, int peer, Comm comm,
                StreamHandle stream) {
  return queue(__func__, comm, stream, {{Kind::message, count, type}, from, nullptr, peer});
}

Result ncclRecv(void* to, size_t count, Type type, int peer, Comm comm, StreamHandle stream) {
  insist(to != nullptr, __func__, "an address is null");
  return queue(__func__, comm, stream, {{Kind::message, count, type}, nullptr, to, peer});
}

Result ncclGroupStart() {
  insist(!open_group(), __func__, "a group is open already");
  open_group().emplace();
  return Result::success;
}

Result ncclGroupEnd() {
  const Call call(__func__);
  const std::optional<Launch> group = std::exchange(open_group(), std::nullopt);
  call.insist(group.has_value(), "no group is open");
  if (group && !group->ops.empty()) start(call, *group);
  return Result::success;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace bevatron::stand_in
