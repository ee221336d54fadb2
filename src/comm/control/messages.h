#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "comm/activity.h"
#include "comm/job.h"

// What the ranks and the coordinator on rank 0 say to each other, in this order:
//
//   coordinator        rank
//   Greeting     ->
//                <-    Proof
//   Proof        ->                all later messages are Sealed
//   Introduction ->
//                <-    Hello
//   Welcome      ->                once all have said hello
//                <-    Parcels
//   Parcels      ->                once all have sent theirs
//                <-    RankOutcome or sooner, on an error
//   Verdict      ->                once all have succeeded, or as soon as one has not
//                <-    Farewell
//
// Between Hello and Verdict, both sides also send Heartbeats. Two ranks open their own connection
// in the same way, up to Hello.

namespace bevatron {

inline constexpr uint32_t kProtocolVersion = 2;
inline constexpr size_t kMaxMessageBytes = 2 << 20;
inline constexpr size_t kMaxSettings = 1024;
inline constexpr size_t kMaxNameBytes = 512;   ///< Of a name, a value, a job id or a parcel.
inline constexpr size_t kMaxTextBytes = 8192;  ///< Of an error.

/// The coordinator speaks first, so that a rank sends nothing to a port held by something else.
/// Its layout is the same in every version.
struct Greeting {
  uint32_t version = kProtocolVersion;
  std::string challenge;
};

/// Shows that the sender holds the job's secret. The coordinator refuses with an empty one.
struct Proof {
  std::string challenge;  ///< The rank's own; empty from the coordinator.
  std::string answer;
};

/// Another message, encrypted and authenticated.
struct Sealed {
  std::string box;
};

struct Introduction {
  std::string job_id;
};

/// How a rank's own work ended.
struct RankOutcome {
  int status = 0;
  std::string error;
};

struct Hello {
  std::string job_id;
  int rank = 0;
  int world_size = 1;
  std::string host;
  std::string cores;  ///< Equal for ranks with the same affinity mask.
  std::vector<Setting> settings;
  RankOutcome early;  ///< With a status other than 0, the rank came only to report this error.
};

struct Welcome {
  int local_rank = 0;
  int local_size = 1;
  int ranks_sharing_cores = 1;
  /// Where a rank on the coordinator's host should listen for its peers.
  std::string coordinator_address;
};

/// From a rank: one for each rank. To a rank: one from each rank.
struct Parcels {
  std::vector<std::string> by_rank;
};

struct Heartbeat {
  Activity activity;
};

struct Verdict {
  int status = 0;
  std::string text;              ///< For this rank to print, unless it is empty.
  bool names_operation = false;  ///< Whether the rank should add what it was doing.
};

struct Farewell {};

using Message = std::variant<Greeting, Hello, Welcome, Parcels, Heartbeat, RankOutcome, Verdict,
                             Farewell, Proof, Sealed, Introduction>;

/// `text`, or if it is longer than `limit`, its start and a digest of all of it.
std::string abbreviate(std::string_view text, size_t limit);

/// Strings past their limits are abbreviated.
std::string encode_message(Message message);

/// Takes one message off the front of `bytes`, or nothing if more must arrive first. Throws an
/// Error if the bytes are no message or break a limit.
std::optional<Message> parse_message(std::string_view& bytes);

/// How many bytes must follow `start`, which parse_message() has found short, before it is worth
/// parsing again.
size_t missing_bytes(std::string_view start);

inline double heartbeat_seconds(double timeout_seconds) {
  return std::clamp(timeout_seconds / 10, 0.01, 1.0);
}

}  // namespace bevatron
