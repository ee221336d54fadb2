// Our declarations of NCCL's interface against NVIDIA's header and library, where they are
// installed.

#include <gtest/gtest.h>

#include "comm/nccl/api.h"

#if __has_include(<nccl.h>) && __has_include(<cuda_runtime.h>)
#include <nccl.h>

namespace bevatron::nccl {
namespace {

/// NVIDIA's type for one of ours.
template <class T>
struct Theirs {
  using type = T;
};
template <>
struct Theirs<Result> {
  using type = ncclResult_t;
};
template <>
struct Theirs<Result*> {
  using type = ncclResult_t*;
};
template <>
struct Theirs<Type> {
  using type = ncclDataType_t;
};
template <>
struct Theirs<Operator> {
  using type = ncclRedOp_t;
};
template <>
struct Theirs<UniqueId> {
  using type = ncclUniqueId;
};
template <>
struct Theirs<UniqueId*> {
  using type = ncclUniqueId*;
};
template <>
struct Theirs<Comm> {
  using type = ncclComm_t;
};
template <>
struct Theirs<Comm*> {
  using type = ncclComm_t*;
};
template <>
struct Theirs<StreamHandle> {
  using type = cudaStream_t;
};
template <class R, class... Arguments>
struct Theirs<R (*)(Arguments...)> {
  using type = typename Theirs<R>::type(typename Theirs<Arguments>::type...);
};

template <class Ours, class Function>
constexpr bool kSame = std::is_same_v<typename Theirs<Ours>::type, Function>;

static_assert(kSame<decltype(Api::get_error_string), decltype(ncclGetErrorString)>);
static_assert(kSame<decltype(Api::get_last_error), decltype(ncclGetLastError)>);
static_assert(kSame<decltype(Api::get_unique_id), decltype(ncclGetUniqueId)>);
static_assert(kSame<decltype(Api::comm_init_rank), decltype(ncclCommInitRank)>);
static_assert(kSame<decltype(Api::comm_get_async_error), decltype(ncclCommGetAsyncError)>);
static_assert(kSame<decltype(Api::comm_destroy), decltype(ncclCommDestroy)>);
static_assert(kSame<decltype(Api::comm_abort), decltype(ncclCommAbort)>);
static_assert(kSame<decltype(Api::all_reduce), decltype(ncclAllReduce)>);
static_assert(kSame<decltype(Api::reduce_scatter), decltype(ncclReduceScatter)>);
static_assert(kSame<decltype(Api::all_gather), decltype(ncclAllGather)>);
static_assert(kSame<decltype(Api::broadcast), decltype(ncclBroadcast)>);
static_assert(kSame<decltype(Api::send), decltype(ncclSend)>);
static_assert(kSame<decltype(Api::recv), decltype(ncclRecv)>);
static_assert(kSame<decltype(Api::group_start), decltype(ncclGroupStart)>);
static_assert(kSame<decltype(Api::group_end), decltype(ncclGroupEnd)>);

template <class Ours>
constexpr bool equal(Ours ours, typename Theirs<Ours>::type theirs) {
  return sizeof(ours) == sizeof(theirs) && static_cast<int>(ours) == static_cast<int>(theirs);
}

static_assert(sizeof(UniqueId) == sizeof(ncclUniqueId));
static_assert(equal(Result::success, ncclSuccess));
static_assert(equal(Operator::sum, ncclSum) && equal(Operator::max, ncclMax));
static_assert(equal(Type::u8, ncclUint8) && equal(Type::f16, ncclFloat16) &&
              equal(Type::bf16, ncclBfloat16) && equal(Type::f32, ncclFloat32) &&
              equal(Type::f64, ncclFloat64));

TEST(Nccl, TheInstalledLibraryHasEveryFunction) {
  if (NCCL_VERSION_CODE < NCCL_VERSION(2, 26, 0)) GTEST_SKIP() << "the installed NCCL is too old";
  const Api api = load();
  EXPECT_TRUE(api.version.starts_with("2.")) << api.version;
  EXPECT_STREQ(api.get_error_string(Result::success), "no error");
}

}  // namespace
}  // namespace bevatron::nccl

#else

TEST(Nccl, TheInstalledLibraryHasEveryFunction) { GTEST_SKIP() << "nccl.h is not installed"; }

#endif
