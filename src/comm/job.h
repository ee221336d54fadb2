#pragma once

#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "comm/mesh.h"
#include "comm/placement.h"

namespace bevatron {

/// Something that every rank must have been given alike, such as {"--seq-length", "1024"}.
struct Setting {
  std::string name;
  std::string value;

  bool operator==(const Setting&) const = default;
};

struct JobSpec {
  MeshShape shape;  ///< Its world size is the placement's.
  std::vector<Setting> settings;
};

/// This rank's part in a running job.
class Job {
 public:
  /// Ends the whole job with an error, from any thread and without waiting for this rank's own.
  using Abandon = std::function<void(const std::exception& error)>;

  /// By default a host's ranks all compute on that host.
  Job(Placement placement, Mesh mesh, Abandon abandon = {}, std::optional<int> sharing_device = {})
      : placement_(std::move(placement)),
        mesh_(std::move(mesh)),
        abandon_(std::move(abandon)),
        sharing_device_(sharing_device.value_or(placement_.local_size)) {}

  const Placement& placement() const { return placement_; }
  Mesh& mesh() { return mesh_; }
  /// Empty in a job of one rank.
  const Abandon& abandon() const { return abandon_; }
  /// How many ranks take their tensors from the same memory, this one included.
  int ranks_sharing_device() const { return sharing_device_; }

 private:
  Placement placement_;
  Mesh mesh_;
  Abandon abandon_;
  int sharing_device_;
};

/// Joins the other ranks, runs `body`, waits for them to finish and returns the exit status: 0, or
/// 2 after a UsageError, or 1. It does not throw: the first error of the whole job is written to
/// standard error, once, and ends every rank with the same status.
///
/// When another rank fails, dies or stalls, communication throws. If `body` does not return soon
/// after, being deep in compute, the process exits from under it.
///
/// A job of one rank opens no socket and starts no thread.
int run_job(const Placement& placement, const JobSpec& spec, const std::function<void(Job&)>& body);

/// Ends the job with an error that came before run_job, such as a bad flag, and returns the exit
/// status. Ranks that meet within a few seconds report it once between them.
int fail_before_joining(const Placement& placement, const std::exception& error);

}  // namespace bevatron
