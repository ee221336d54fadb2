#pragma once

#include <functional>

#include "comm/recording/trace.h"

namespace bevatron {

/// Writes one rank's Trace.
class Recorder {
 public:
  explicit Recorder(int rank) : trace_{.rank = rank} {}

  /// Where moments get their busy_seconds from. It must outlive the rank's last transfer.
  void follow_clock(const double& busy_seconds) { clock_ = &busy_seconds; }
  /// A point whose time replay() reports. All ranks must mark equally often.
  void mark() { add(Moment::Kind::mark, 0); }

  /// Returns the transfer's number.
  size_t issue(const Transfer& transfer);
  void wait(size_t transfer) { add(Moment::Kind::wait, transfer); }

  int rank() const { return trace_.rank; }
  Trace take() { return std::move(trace_); }

 private:
  void add(Moment::Kind kind, size_t transfer);

  Trace trace_;
  const double* clock_ = nullptr;
};

/// Runs `body` for each stage of the pipeline that holds the world rank `rank`, on a thread each,
/// and returns their traces. The meshes only record: a collective waits for nobody and changes no
/// value. Messages along the pipeline do arrive, but carry the values of int64 tensors only.
///
/// The first exception of any stage is rethrown here. If all stages await a message, that is an
/// Error.
std::vector<Trace> record_pipeline(const MeshShape& shape, int rank,
                                   const std::function<void(Mesh&, Recorder&)>& body);

}  // namespace bevatron
