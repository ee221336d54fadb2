#include "plan/hardware.h"

namespace bevatron {
namespace {

/// The maker's figures, without sparsity. Links count one direction, for one GPU.
struct DataSheet {
  std::string_view name;
  int64_t mebibytes;
  double fp32_teraflops;
  double half_teraflops;
  double fp8_teraflops;  ///< As half_teraflops where there are no 8-bit units.
  double memory_gigabytes_per_second;
  double peer_gigabytes_per_second;
  double host_gigabytes_per_second;  ///< PCIe.
  // These two are of the usual server, for each of its GPUs.
  double network_gigabytes_per_second;
  int64_t host_gibibytes;
};

constexpr DataSheet kDataSheets[] = {
    {"rtx4090", 24'564, 82.6, 165, 330, 1008, 32, 32, 3, 32},
    {"a100-40gb", 40'960, 19.5, 312, 312, 1555, 300, 32, 25, 128},
    {"l40s", 46'068, 91.6, 362, 733, 864, 32, 32, 12, 64},
    {"h100", 81'559, 67, 989, 1979, 3350, 450, 64, 50, 256},
    {"a100", 81'920, 19.5, 312, 312, 2039, 300, 32, 25, 256},
    {"h200", 143'771, 67, 989, 1979, 4800, 450, 64, 50, 256},
    {"b200", 183'359, 75, 2250, 4500, 7700, 900, 64, 50, 256},
};

// The shares of those figures that a run is assumed to reach.
constexpr double kGpuProductShare = 0.65;
constexpr double kGpuMemoryShare = 0.8;
constexpr double kGpuLinkShare = 0.75;
constexpr double kCpuProductShare = 0.8;
constexpr double kAttentionShare = 0.6;  ///< Of a product's rate.

/// For the driver, the libraries' workspaces and NCCL's buffers.
constexpr int64_t kGpuReserveBytes = int64_t{3} << 30;
constexpr int kGpusPerHost = 8;

Hardware from_data_sheet(const DataSheet& sheet) {
  constexpr double kFlops = 1e12 * kGpuProductShare;
  constexpr double kLink = 1e9 * kGpuLinkShare;
  return {.name = std::string(sheet.name),
          .usable_bytes = (sheet.mebibytes << 20) - kGpuReserveBytes,
          .backs_gaps = true,
          .rates = {.fp32_flops = sheet.fp32_teraflops * kFlops,
                    .half_flops = sheet.half_teraflops * kFlops,
                    .fp8_flops = sheet.fp8_teraflops * kFlops,
                    .fused_share = kAttentionShare,
                    .bytes = sheet.memory_gigabytes_per_second * 1e9 * kGpuMemoryShare,
                    .op_seconds = 3e-6,
                    .host_bytes = sheet.host_gigabytes_per_second * kLink},
          .network = {.ranks_per_host = kGpusPerHost,
                      .bytes_per_second_inside = sheet.peer_gigabytes_per_second * kLink,
                      .bytes_per_second_between = sheet.network_gigabytes_per_second * kLink,
                      .latency_seconds = 10e-6,
                      .hop_seconds = 1e-6,
                      .launches_in_order = true},
          .host_bytes = sheet.host_gibibytes << 30};
}

}  // namespace

std::vector<Hardware> known_gpus() {
  std::vector<Hardware> gpus;
  for (const DataSheet& sheet : kDataSheets) gpus.push_back(from_data_sheet(sheet));
  return gpus;
}

std::optional<Hardware> find_gpu(std::string_view name) {
  for (const DataSheet& sheet : kDataSheets) {
    if (sheet.name == name) return from_data_sheet(sheet);
  }
  return std::nullopt;
}

Hardware share_of(Backend& backend, DType dtype, int ranks) {
  constexpr double kLoopbackBytesPerSecond = 2e9;
  const DeviceLimits limits = backend.measure_limits(dtype);
  const DeviceLimits wide = dtype == DType::f32 ? limits : backend.measure_limits(DType::f32);
  const double share = kCpuProductShare / ranks;
  return {.name = backend.description(),
          .usable_bytes = backend.memory_available() / ranks,
          .rates = {.fp32_flops = share * wide.flops_per_second,
                    .half_flops = share * limits.flops_per_second,
                    .fp8_flops = share * wide.flops_per_second,
                    .fused_share =
                        kAttentionShare * limits.fused_flops_per_second / limits.flops_per_second,
                    .bytes = limits.bytes_per_second / ranks,
                    .op_seconds = 2e-6},
          .network = {.ranks_per_host = ranks,
                      .bytes_per_second_inside = kLoopbackBytesPerSecond,
                      .latency_seconds = 100e-6}};
}

}  // namespace bevatron
