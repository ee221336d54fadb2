#pragma once

#include <functional>

#include "comm/mesh.h"

namespace bevatron {

/// A group for tensors on a device, beside the group of the same ranks that joins their hosts.
class DeviceGroup : public Communicator {
 public:
  explicit DeviceGroup(Communicator& host) : host_(host) {}

  int rank() const final { return host_.rank(); }
  int size() const final { return host_.size(); }
  Communicator& on_host() final { return host_; }

 protected:
  /// This rank's one of size() equal blocks, as a vector.
  Tensor own_block(const Tensor& whole) const {
    require(whole.count() % size() == 0, "a collective of unequal blocks");
    const int64_t count = whole.count() / size();
    return whole.flatten().slice_rows(rank() * count, count);
  }

 private:
  Communicator& host_;
};

using GroupMaker =
    std::function<std::unique_ptr<DeviceGroup>(Communicator& host, const char* name)>;

/// Makes a device's group for each group of `host` that has several ranks, in one order on every
/// rank. `host` must outlive the result.
inline Mesh map_groups(Mesh& host, const GroupMaker& make) {
  return make_mesh(host.shape, host.world->rank(), [&](const GroupSpec& spec, const RankGroup&) {
    return make(host[spec.purpose], spec.name);
  });
}

}  // namespace bevatron
