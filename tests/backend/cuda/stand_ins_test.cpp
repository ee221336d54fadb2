// That the stand-ins are as strict as they claim. Each misuse runs in a process of its own.

#include <gtest/gtest.h>

#include <future>

#include "backend/cuda/stand_ins/driver.h"
#include "backend/cuda/stand_ins/grid.h"
#include "comm/nccl/api.h"

namespace bevatron::stand_in {
namespace {

constexpr size_t kFloats = 1024;
constexpr size_t kBytes = kFloats * sizeof(float);

/// A stream and some memory on a GPU, which becomes the current one.
struct Rig {
  explicit Rig(int gpu = 0) {
    cudaSetDevice(gpu);
    cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
    cudaMalloc(reinterpret_cast<void**>(&memory), kBytes);
  }

  cudaEvent_t record(unsigned flags = cudaEventDisableTiming) const {
    cudaEvent_t event = nullptr;
    cudaEventCreateWithFlags(&event, flags);
    cudaEventRecord(event, stream);
    return event;
  }

  float read(const float* address) const {
    float value = 0;
    cudaMemcpyAsync(&value, address, sizeof(value), cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(stream);
    return value;
  }

  void run(void (*kernel)(float*), float* argument, dim3 grid = 1, dim3 block = 64) const {
    void* arguments[] = {static_cast<void*>(&argument)};
    launch(kernel, grid, block, arguments, 0, stream);
  }

  nccl::StreamHandle link() const { return reinterpret_cast<nccl::StreamHandle>(stream); }

  cudaStream_t stream = nullptr;
  float* memory = nullptr;
};

void store_one(float* out) { *out = 1; }

/// Two ranks of one communicator, both driven by the calling thread.
struct Pair {
  explicit Pair(int second_gpu = 1) : rigs{Rig(0), Rig(second_gpu)} {
    nccl::UniqueId id{};
    api.get_unique_id(&id);
    const auto join = [&](int rank) {
      cudaSetDevice(rank * second_gpu);
      return api.comm_init_rank(&comms[rank], 2, id, rank);
    };
    auto other = std::async(std::launch::async, join, 1);
    result = join(0);
    EXPECT_EQ(other.get(), result);
  }

  void all_reduce(int rank, size_t count) const {
    api.all_reduce(rigs[rank].memory, rigs[rank].memory, count, nccl::Type::f32,
                   nccl::Operator::sum, comms[rank], rigs[rank].link());
  }

  void send(int rank) const {
    api.send(rigs[rank].memory, 4, nccl::Type::u8, 1 - rank, comms[rank], rigs[rank].link());
  }

  nccl::Api api = nccl::load();
  std::array<Rig, 2> rigs;
  std::array<nccl::Comm, 2> comms{};
  nccl::Result result;
};

class StandIns : public ::testing::Test {
 protected:
  StandIns() {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    Call("a test").allow_several_gpus(true);
  }

  static void expect_refusal(const char* text, const std::function<void(const Rig&)>& misuse) {
    EXPECT_EXIT(misuse(Rig(1)), ::testing::ExitedWithCode(kRefusalStatus), text);
  }
};

TEST_F(StandIns, DeviceMemoryStartsAsNanAndFaultsOnTheHost) {
  const Rig rig;
  EXPECT_TRUE(std::isnan(rig.read(rig.memory)));
  rig.run(store_one, rig.memory);
  EXPECT_EQ(rig.read(rig.memory), 1);
  EXPECT_DEATH(std::ignore = *static_cast<volatile float*>(rig.memory) + 1,
               "the host touched device memory");
}

TEST_F(StandIns, DeviceMemoryIsFinite) {
  const Rig rig;
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  void* all = nullptr;
  void* more = nullptr;
  ASSERT_EQ(cudaMalloc(&all, free), cudaSuccess);
  EXPECT_EQ(cudaMalloc(&more, 1), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  cudaFree(all);
  EXPECT_EQ(cudaMalloc(&more, 1), cudaSuccess);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST_F(StandIns, OnlyEventsOrderTwoStreams) {
  const auto stale_reads = [](bool waits) {
    const Rig writer;
    const Rig reader;
    int count = 0;
    for (int i = 0; i < 500; ++i) {
      writer.run(store_one, writer.memory + i);
      if (waits) cudaStreamWaitEvent(reader.stream, writer.record(), 0);
      count += reader.read(writer.memory + i) == 1 ? 0 : 1;
    }
    return count;
  };
  EXPECT_EQ(stale_reads(true), 0);
  EXPECT_GT(stale_reads(false), 0);
}

TEST_F(StandIns, WorkEndsWithoutAWait) {
  const Rig rig;
  rig.run(store_one, rig.memory);
  cudaEvent_t end = rig.record();
  while (cudaEventQuery(end) == cudaErrorNotReady) std::this_thread::yield();
  EXPECT_EQ(cudaEventQuery(end), cudaSuccess);
}

TEST_F(StandIns, StaleHandlesAndMemoryAreRefused) {
  expect_refusal("the stream was destroyed", [](const Rig& rig) {
    cudaStreamDestroy(rig.stream);
    rig.record();
  });
  expect_refusal("the event was destroyed", [](const Rig& rig) {
    cudaEvent_t event = rig.record();
    cudaEventDestroy(event);
    cudaEventQuery(event);
  });
  expect_refusal("the memory was freed", [](const Rig& rig) {
    cudaFree(rig.memory);
    rig.read(rig.memory);
  });
  expect_refusal("not one that its allocator", [](const Rig& rig) { cudaFreeHost(rig.memory); });
  expect_refusal("made without timing", [](const Rig& rig) {
    float milliseconds = 0;
    cudaEventElapsedTime(&milliseconds, rig.record(cudaEventDefault), rig.record());
  });
}

TEST_F(StandIns, TheWrongGpuIsRefused) {
  expect_refusal("a context on a second GPU", [](const Rig&) {
    Call("a test").allow_several_gpus(false);
    cudaSetDevice(2);
  });
  expect_refusal("the stream is on GPU 1, but the current one is 2", [](const Rig& rig) {
    cudaSetDevice(2);
    rig.run(store_one, rig.memory);
  });
  expect_refusal("the event and the stream are on different GPUs", [](const Rig& rig) {
    cudaSetDevice(2);
    rig.record();
  });
  expect_refusal("has not called cudaSetDevice", [](const Rig& rig) {
    std::jthread([event = rig.record()] { cudaEventQuery(event); }).join();
  });
}

TEST_F(StandIns, BadCopiesAreRefused) {
  expect_refusal("pass the end of an allocation by 4",
                 [](const Rig& rig) { rig.read(rig.memory + kFloats); });
  std::array<float, 64> host{};
  expect_refusal("the direction", [&](const Rig& rig) {
    cudaMemcpyAsync(host.data(), rig.memory, 4, cudaMemcpyHostToDevice, rig.stream);
  });
  expect_refusal("the width exceeds a pitch", [&](const Rig& rig) {
    cudaMemcpy2DAsync(host.data(), 16, rig.memory, 4, 16, 2, cudaMemcpyDefault, rig.stream);
  });
  expect_refusal("pass the end of an allocation by 16", [&](const Rig& rig) {
    cudaMemcpy2DAsync(host.data(), 16, rig.memory, kBytes, 16, 2, cudaMemcpyDefault, rig.stream);
  });
}

TEST_F(StandIns, BadLaunchesAreRefused) {
  expect_refusal("the grid's size", [](const Rig& rig) { rig.run(store_one, rig.memory, 0); });
  expect_refusal("the block's size",
                 [](const Rig& rig) { rig.run(store_one, rig.memory, 1, {512, 4}); });
#if __has_builtin(__builtin_clear_padding)
  float host = 0;
  expect_refusal("in pageable host memory", [&](const Rig& rig) { rig.run(store_one, &host); });
  expect_refusal("on another GPU", [](const Rig& rig) { Rig(2).run(store_one, rig.memory); });
#endif
  expect_refusal("only some lanes", [](const Rig& rig) {
    rig.run([](float*) { std::ignore = place().thread.x == 3 || shuffle_xor(UINT32_MAX, 0, 1); },
            nullptr);
    cudaDeviceSynchronize();
  });
  expect_refusal("only some warps", [](const Rig& rig) {
    const auto kernel = [](float*) {
      if (place().thread.x < 32) synchronize_block();
    };
    rig.run(kernel, nullptr);
    cudaDeviceSynchronize();
  });
}

TEST_F(StandIns, NcclSumsAndRefusesASharedGpu) {
  const Pair pair;
  for (const int rank : {1, 0}) {
    cudaSetDevice(rank);
    pair.rigs[rank].run(store_one, pair.rigs[rank].memory);
    pair.all_reduce(rank, 1);
  }
  for (const Rig& rig : pair.rigs) EXPECT_EQ(rig.read(rig.memory), 2);

  const Pair sharing(0);
  EXPECT_NE(sharing.result, nccl::Result::success);
  EXPECT_TRUE(std::string_view(sharing.api.get_last_error(nullptr)).starts_with("Duplicate GPU"));
}

TEST_F(StandIns, MisuseOfNcclIsRefused) {
  const auto expect_of_pair = [](const char* text, const std::function<void(const Pair&)>& misuse) {
    expect_refusal(text, [&](const Rig&) {
      const Pair pair;
      misuse(pair);
      cudaDeviceSynchronize();
    });
  };
  expect_of_pair("all-reduce .count [34].* meets .* all-reduce .count [34]", [](const Pair& pair) {
    for (const int rank : {0, 1}) pair.all_reduce(rank, 3 + rank);
  });
  expect_of_pair("message .* meets .* message", [](const Pair& pair) {
    for (const int rank : {0, 1}) pair.send(rank);
  });
  expect_of_pair("pass the end", [](const Pair& pair) { pair.all_reduce(0, kBytes); });
  expect_of_pair("in place", [](const Pair& pair) {
    const Rig& rig = pair.rigs[1];
    pair.api.all_gather(rig.memory, rig.memory, 4, nccl::Type::f32, pair.comms[1], rig.link());
  });
  expect_of_pair("not on the communicator's GPU", [](const Pair& pair) {
    pair.api.send(pair.rigs[0].memory, 4, nccl::Type::u8, 1, pair.comms[0], pair.rigs[1].link());
  });
  expect_of_pair("the communicator was destroyed", [](const Pair& pair) {
    pair.api.comm_abort(pair.comms[0]);
    pair.send(0);
  });
  expect_of_pair("NCCL_LAUNCH_ORDER_IMPLICIT", [](const Pair& pair) {
    ::unsetenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    pair.send(0);
    Pair().send(0);
  });
}

}  // namespace
}  // namespace bevatron::stand_in
