// Where the program looks for NVIDIA's libraries, it finds the stand-ins.

#include "backend/cuda/stand_ins/libraries.h"

#include <gtest/gtest.h>

#include "backend/cuda/stand_ins/driver.h"

namespace bevatron::stand_in {
namespace {

/// Those two stand-ins state their rules as expectations, and here no test would fail for them.
class RefuseFailures final : public ::testing::EmptyTestEventListener {
  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (result.failed())
      refuse("{}:{}: {}", result.file_name(), result.line_number(), result.message());
  }
};

void queue(const char* name, void* handle, std::span<const cuda::HostMachine::Operand> operands,
           const std::function<void()>& work) {
  const Call call(name);
  const StreamState& stream = call.current_stream(static_cast<cudaStream_t>(handle));
  call.insist(call.last_error() == cudaSuccess, "it takes an earlier call's error for its own");
  for (const auto& [address, bytes] : operands) {
    if (address != nullptr) call.memory().check_reach(address, bytes, stream.gpu, name);
  }
  call.submit(stream, {.run = work});
}

cuda::HostMachine& make_machine() {
  ::testing::UnitTest::GetInstance()->listeners().Append(new RefuseFailures);
  return *new cuda::HostMachine{.fault = Call("start").settings().fault, .queue = queue};
}

}  // namespace

cuda::HostMachine& library_machine() {
  static cuda::HostMachine& machine = make_machine();
  return machine;
}

// The linker sends the program's calls of open_cudnn() and dlopen() to these.
// NOLINTBEGIN(readability-identifier-naming)
std::unique_ptr<cuda::AttentionLibrary> open_stand_in_cudnn(void* stream) asm(
    "__wrap__ZN8bevatron4cuda10open_cudnnEPv");

std::unique_ptr<cuda::AttentionLibrary> open_stand_in_cudnn(void* stream) {
  return host_cudnn(library_machine(), stream);
}

extern "C" void* __real_dlopen(const char* name, int flags);

/// The program itself exports the stand-ins. As libraries under NVIDIA's names, they could be
/// packed beside the product and be taken for the real ones.
extern "C" void* __wrap_dlopen(const char* name, int flags) {
  const std::string_view wanted = name != nullptr ? name : "";
  const bool is_ours = wanted == "libnccl.so.2" || wanted.starts_with("libcublasLt.so.");
  return __real_dlopen(is_ours ? nullptr : name, flags);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace bevatron::stand_in
