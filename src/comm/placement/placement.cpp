#include <cmath>

#include "base/error.h"
#include "base/random.h"
#include "comm/placement.h"
#include "comm/placement/launchers.h"

namespace bevatron {
namespace {

constexpr int kHighestPort = 65535;
constexpr int kDefaultPort = 29500;  // As in PyTorch.
constexpr int kPortsToTry = 8;       // Where the port is our choice and not the user's.
// Ports made from a job id lie below those that Linux gives to outgoing connections.
constexpr int kFirstDerivedPort = 20000;
constexpr int kDerivedPortCount = 9000;

std::optional<Given> from_flag(std::string_view name, std::optional<int> value) {
  if (!value) return std::nullopt;
  return Given{*value, fmt::format("{} {}", name, *value)};
}

Claim claim_of(const LaunchFlags& flags) {
  // Scripts pass -1, the default of these flags elsewhere, to mean that they have no value.
  const auto optional_flag = [](std::string_view name, std::optional<int> value) {
    return value == -1 ? std::nullopt : from_flag(name, value);
  };
  Claim claim{.rank = optional_flag("--rank", flags.rank),
              .world_size = optional_flag("--world_size", flags.world_size),
              .local_rank = optional_flag("--local_rank", flags.local_rank)};
  if (claim.rank) claim.launcher = "--rank";
  return claim;
}

struct Address {
  std::optional<std::string> host;
  std::optional<Given> port;
};

std::optional<Address> parse_dist_url(const std::optional<std::string>& url) {
  if (!url || *url == "env://") return std::nullopt;
  constexpr std::string_view kScheme = "tcp://";
  const size_t colon = url->rfind(':');
  if (!url->starts_with(kScheme) || colon <= kScheme.size()) {
    fail<UsageError>("--dist_url {}: expected tcp://HOST:PORT or env://", *url);
  }
  std::string host = url->substr(kScheme.size(), colon - kScheme.size());
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const Given port = parse_given(url->substr(colon + 1), "the port of --dist_url " + *url);
  check_range(port, 1, kHighestPort);
  return Address{host, port};
}

MasterAddress find_master(const LaunchFlags& flags, const Environment& environment,
                          const Claim& claim, const std::string& job_id) {
  const std::optional<Given> master_port = number_variable(environment, "MASTER_PORT");
  auto [host, port] =
      parse_dist_url(flags.dist_url)
          .value_or(Address{text_variable(environment, "MASTER_ADDR"), master_port});
  if (port) check_range(*port, 1, kHighestPort);
  const bool port_is_held =
      claim.holds_master_port && port && master_port && port->value == master_port->value;

  if (claim.local_size && claim.local_size->value == claim.world_size->value) {
    if ((!port || port_is_held) && !job_id.empty()) return {};
    host = "127.0.0.1";
  }
  if (!host) host = claim.first_host;
  if (!host) {
    fail<UsageError>(
        "{} needs the address of rank 0: set MASTER_ADDR{}, or pass --dist_url "
        "tcp://HOST:PORT",
        claim.world_size->source,
        claim.launcher == "mpirun" ? " (with mpirun -x MASTER_ADDR=HOST)" : "");
  }
  if (port_is_held) {
    const bool fits_above = port->value + kPortsToTry <= kHighestPort;
    return {*host, fits_above ? port->value + 1 : port->value - kPortsToTry, kPortsToTry};
  }
  if (port) return {*host, port->value};
  if (claim.job_id.empty()) return {*host, kDefaultPort};
  const int offset = static_cast<int>(RandomKey{}.with(job_id).value % kDerivedPortCount);
  return {*host, kFirstDerivedPort + offset, kPortsToTry};
}

void check_numbers(const Claim& claim) {
  if (claim.world_size) check_range(*claim.world_size, 1, kMaxWorldSize);
  const int size = claim.world_size ? claim.world_size->value : 1;
  if (!claim.world_size && claim.rank && claim.rank->value != 0) {
    fail<UsageError>("{} needs the number of ranks: set WORLD_SIZE or pass --world_size",
                     claim.rank->source);
  }
  if (size > 1 && !claim.rank) {
    fail<UsageError>(
        "{} needs this process's rank: set RANK or pass --rank. To start {} ranks on this host, "
        "pass --nproc {}",
        claim.world_size->source, size, size);
  }
  if (claim.rank && (claim.rank->value < 0 || claim.rank->value >= size)) {
    fail<UsageError>("{} does not fit {}: ranks go from 0 to {}", claim.rank->source,
                     claim.world_size->source, size - 1);
  }
  if (claim.local_size) check_range(*claim.local_size, 1, size);
  if (claim.local_rank) {
    check_range(*claim.local_rank, 0,
                (claim.local_size ? claim.local_size->value : kMaxWorldSize) - 1);
  }
}

/// Under --nproc: the process that the user started, or one of its copies.
Placement place_local_rank(const LaunchFlags& flags, const Environment& environment,
                           const Claim& claim) {
  const Given count = *from_flag("--nproc", flags.nproc);
  check_range(count, 1, kMaxWorldSize);
  const int claimed_size = claim.world_size ? claim.world_size->value : 1;
  if (claimed_size != 1 && (claim.rank || claimed_size != count.value)) {
    fail<UsageError>(
        "{} starts every rank of a job, but {} says that they are started otherwise; "
        "remove one of them",
        count.source, claim.world_size->source);
  }
  if (claim.rank && claim.rank->value != 0) {
    fail<UsageError>("{} numbers the ranks itself; remove {}", count.source, claim.rank->source);
  }

  const std::optional<Given> copy = number_variable(environment, kNprocRankVariable);
  if (copy) check_range(*copy, 0, count.value - 1);
  const int rank = copy ? copy->value : 0;
  const std::optional<Address> url = parse_dist_url(flags.dist_url);
  return {.rank = rank,
          .world_size = count.value,
          .local_rank = rank,
          .local_size = count.value,
          .local_rank_given = true,
          .master = url ? MasterAddress{"127.0.0.1", url->port->value} : MasterAddress{},
          .job_id = text_variable(environment, kNprocJobVariable).value_or(""),
          .has_unique_id = true,
          .launcher = "--nproc",
          .shares_output = true,
          .starts_ranks = !copy && count.value > 1};
}

Placement place_launched_rank(const LaunchFlags& flags, const Environment& environment,
                              const Claim& claim) {
  check_numbers(claim);
  const std::optional<std::string> given_id = text_variable(environment, "BEVATRON_JOB_ID");
  Placement placement{.rank = claim.rank ? claim.rank->value : 0,
                      .world_size = claim.world_size ? claim.world_size->value : 1,
                      .local_rank = claim.local_rank ? claim.local_rank->value : 0,
                      .local_size = claim.local_size ? claim.local_size->value : 1,
                      .local_rank_given = claim.local_rank.has_value(),
                      .job_id = given_id.value_or(claim.job_id),
                      .has_unique_id = given_id || claim.has_unique_id,
                      .spans_hosts = spans_hosts(claim, environment),
                      .launcher = claim.launcher,
                      .shares_output = claim.shares_output};
  if (placement.world_size > 1) {
    placement.master = find_master(flags, environment, claim, placement.job_id);
    // Only a launcher's own ranks meet at its local socket.
    if (placement.master.host.empty()) placement.has_unique_id = true;
  }
  return placement;
}

}  // namespace

Placement find_placement(const LaunchFlags& flags, const Environment& environment) {
  if (!std::isfinite(flags.timeout_seconds) || flags.timeout_seconds <= 0) {
    fail<UsageError>("--distributed-timeout-minutes {:g}: expected a number above 0",
                     flags.timeout_seconds / 60);
  }
  Claim claim = read_launcher(environment);
  claim.merge(claim_of(flags));
  Placement placement = flags.nproc ? place_local_rank(flags, environment, claim)
                                    : place_launched_rank(flags, environment, claim);
  placement.ranks_sharing_cores = placement.local_size;
  placement.network_interface = text_variable(environment, "GLOO_SOCKET_IFNAME").value_or("");
  placement.timeout_seconds = flags.timeout_seconds;
  return placement;
}

}  // namespace bevatron
