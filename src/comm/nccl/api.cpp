#include "comm/nccl/api.h"

#include <cstdlib>

#include "base/error.h"
#include "base/shared_library.h"

namespace bevatron::nccl {
namespace {

constexpr int kOldestVersion = 22600;  // The first with NCCL_LAUNCH_ORDER_IMPLICIT.

Api bind(const SharedLibrary& library) {
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    function = library.function<Function>(name);
  };
  Result (*get_version)(int* code) = nullptr;
  find(get_version, "ncclGetVersion");
  int code = 0;
  get_version(&code);
  if (code < kOldestVersion) fail("its version code is {}", code);

  Api api{.version = fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100)};
  find(api.get_error_string, "ncclGetErrorString");
  find(api.get_last_error, "ncclGetLastError");
  find(api.get_unique_id, "ncclGetUniqueId");
  find(api.comm_init_rank, "ncclCommInitRank");
  find(api.comm_get_async_error, "ncclCommGetAsyncError");
  find(api.comm_destroy, "ncclCommDestroy");
  find(api.comm_abort, "ncclCommAbort");
  find(api.all_reduce, "ncclAllReduce");
  find(api.reduce_scatter, "ncclReduceScatter");
  find(api.all_gather, "ncclAllGather");
  find(api.broadcast, "ncclBroadcast");
  find(api.send, "ncclSend");
  find(api.recv, "ncclRecv");
  find(api.group_start, "ncclGroupStart");
  find(api.group_end, "ncclGroupEnd");
  return api;
}

}  // namespace

Api load() {
  try {
    return bind(SharedLibrary({"libnccl.so.2"}));
  } catch (const Error& error) {
    fail(
        "cannot use NCCL: {}. Put the folder of libnccl.so.2, version 2.26 or newer, on "
        "LD_LIBRARY_PATH, or use --distributed-backend gloo",
        error.what());
  }
}

void ask_for_launch_order() { ::setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0); }

void close_needless_ports(bool on_one_host) {
  ::setenv("NCCL_RAS_ENABLE", "0", /*replace=*/0);  // It describes the job to whoever asks.
  if (on_one_host) ::setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
}

}  // namespace bevatron::nccl
