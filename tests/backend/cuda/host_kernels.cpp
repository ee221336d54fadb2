// Compiled with the sanitizers. All work runs backwards, since no body may rely on an order.

#include <typeinfo>

#include "backend/cuda/host_gpu.h"
#include "backend/cuda/kernels/kernel.h"

namespace bevatron::cuda {
namespace {

struct HostTeam {
  template <class Visit>
  void each(int64_t count, const Visit& visit) const {
    for (int64_t i = count - 1; i >= 0; --i) visit(i);
  }

  template <class Action>
  void once(const Action& action) const {
    action();
  }

  template <class Make>
  auto hold(int64_t count, const Make& make) const {
    std::vector<decltype(make(0))> values(count);
    each(count, [&](int64_t i) { values[i] = make(i); });
    return values;
  }

  /// In as many partial results as a warp has lanes, for rounding errors of the same size.
  template <class T, class Term, class Combine>
  T reduce(int64_t count, const T& none, const Term& term, const Combine& combine) const {
    T total = none;
    each(std::min<int64_t>(count, kWarp), [&](int64_t lane) {
      T partial = none;
      for (int64_t i = lane; i < count; i += kWarp) partial = combine(partial, term(i));
      total = combine(total, partial);
    });
    return total;
  }
};

template <class Body, class Access>
std::string name_of() {
  return std::string(typeid(Body).name()) + " " + typeid(Access).name();
}

template <class Body, class Access>
std::string run_body(const Body& body, Access access) {
  const Extent extent = body.extent();
  const HostTeam team;
  team.each(extent.rows, [&](int64_t row) {
    if constexpr (RunsOnChunks<Body>) {
      team.each(extent.chunks, [&](int64_t chunk) { body.at(access, row, chunk); });
    } else {
      body.on(access, team, row);
    }
  });
  return extent.rows * extent.chunks > 0 ? name_of<Body, Access>() : "";
}

template <class Body>
void add_names(std::set<std::string>& names) {
  names.insert(name_of<Body, General>());
  if constexpr (requires(const Body& body) { body.packing(); }) {
    names.insert({name_of<Body, Packed<DType::bf16>>(), name_of<Body, Packed<DType::f16>>()});
  }
}

}  // namespace

std::string run_on_host(const Kernel& kernel) {
  std::string name;
  std::visit(
      [&](const auto& body) {
        with_access(body, [&](auto access) { name = run_body(body, access); });
      },
      kernel.body);
  return name;
}

std::set<std::string> all_kernel_names() {
  std::set<std::string> names;
  [&]<class... Bodies>(std::type_identity<std::variant<Bodies...>>) {
    (add_names<Bodies>(names), ...);
  }(std::type_identity<kernels::AnyBody>{});
  return names;
}

}  // namespace bevatron::cuda
