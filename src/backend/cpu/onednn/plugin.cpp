#include "backend/cpu/onednn/plugin.h"

#include <omp.h>

#include <array>
#include <oneapi/dnnl/dnnl.hpp>
#include <stdexcept>
#include <string_view>

namespace bevatron::cpu::onednn {
namespace {

using Layout = dnnl::memory::desc;
using Type = dnnl::memory::data_type;

/// Our own threads divide the work. oneDNN asks OpenMP for its number both when it generates code
/// and when it runs it, and Faiss or a host program may want theirs back.
class OneThread {
 public:
  OneThread() { omp_set_num_threads(1); }
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;
  ~OneThread() { omp_set_num_threads(saved_); }

 private:
  int saved_ = omp_get_max_threads();
};

struct TileLayouts {
  Layout a, b, bias, out;
};

TileLayouts layouts_of(const TileForm& form) {
  using Tag = dnnl::memory::format_tag;
  const Type type = form.bf16_operands ? Type::bf16 : Type::f32;
  // For one block of columns, the first tag is plain pairs, which the kernels read where they lie.
  return {Layout({form.rows, form.depth}, type, Tag::ab),
          Layout({form.depth, kTileCols}, type, form.bf16_operands ? Tag::BA16a64b2a : Tag::ab),
          form.has_bias ? Layout({1, kTileCols}, Type::f32, Tag::ab) : Layout(),
          Layout({form.rows, kTileCols}, form.bf16_out ? Type::bf16 : Type::f32,
                 dnnl::memory::dims{form.out_stride, 1})};
}

/// Empty if oneDNN has no implementation.
dnnl::matmul::primitive_desc choose_implementation(const dnnl::engine& engine,
                                                   const TileForm& form) {
  constexpr bool kAllowEmpty = true;
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);  // Whatever the environment says.
  if (form.accumulates) {
    dnnl::post_ops sum;
    sum.append_sum();
    attributes.set_post_ops(sum);
  }
  const auto [a, b, bias, out] = layouts_of(form);
#if DNNL_VERSION_MAJOR >= 3
  return {engine, a, b, bias, out, attributes, kAllowEmpty};
#else
  return {dnnl::matmul::desc(a, b, bias, out), attributes, engine, kAllowEmpty};
#endif
}

class MatmulMultiplier final : public Multiplier {
 public:
  MatmulMultiplier(const dnnl::engine& engine, const dnnl::matmul& matmul,
                   const TileLayouts& layouts, const Layout& scratch_layout, void* scratch)
      : matmul_(matmul),
        stream_(engine),
        a_(layouts.a, engine, DNNL_MEMORY_NONE),
        b_(layouts.b, engine, DNNL_MEMORY_NONE),
        bias_(layouts.bias, engine, DNNL_MEMORY_NONE),
        out_(layouts.out, engine, DNNL_MEMORY_NONE),
        scratch_(scratch_layout, engine, scratch) {}

  void multiply(const void* a, const void* b, const float* bias, void* out) override {
    const OneThread alone;
    a_.set_data_handle(const_cast<void*>(a));
    b_.set_data_handle(const_cast<void*>(b));
    out_.set_data_handle(out);
    if (bias != nullptr) bias_.set_data_handle(const_cast<float*>(bias));
    // The C interface, since the other wants a hash table for each call.
    const std::array<dnnl_exec_arg_t, 5> arguments{{{DNNL_ARG_SRC, a_.get()},
                                                    {DNNL_ARG_WEIGHTS, b_.get()},
                                                    {DNNL_ARG_DST, out_.get()},
                                                    {DNNL_ARG_SCRATCHPAD, scratch_.get()},
                                                    {DNNL_ARG_BIAS, bias_.get()}}};
    dnnl::error::wrap_c_api(dnnl_primitive_execute(matmul_.get(), stream_.get(),
                                                   bias != nullptr ? 5 : 4, arguments.data()),
                            "could not run a matmul primitive");
    stream_.wait();
  }

 private:
  const dnnl::matmul& matmul_;
  dnnl::stream stream_;
  dnnl::memory a_, b_, bias_, out_, scratch_;
};

class MatmulPrimitive final : public Primitive {
 public:
  MatmulPrimitive(dnnl::engine engine, const TileForm& form,
                  const dnnl::matmul::primitive_desc& implementation)
      : engine_(std::move(engine)),
        matmul_(implementation),
        layouts_(layouts_of(form)),
        scratch_(implementation.scratchpad_desc()) {}

  int64_t scratch_bytes() const override { return static_cast<int64_t>(scratch_.get_size()); }

  std::unique_ptr<Multiplier> multiplier(void* scratch) const override {
    return std::make_unique<MatmulMultiplier>(engine_, matmul_, layouts_, scratch_, scratch);
  }

 private:
  dnnl::engine engine_;
  dnnl::matmul matmul_;
  TileLayouts layouts_;
  Layout scratch_;
};

class LoadedLibrary final : public Library {
 public:
  std::unique_ptr<Primitive> generate(const TileForm& form) override {
    const OneThread alone;
    const dnnl::matmul::primitive_desc implementation = choose_implementation(engine_, form);
    if (!implementation || std::string_view(implementation.impl_info_str()).starts_with("ref")) {
      return nullptr;
    }
    return std::make_unique<MatmulPrimitive>(engine_, form, implementation);
  }

 private:
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
};

}  // namespace

Library* bevatron_make_onednn_library() {
  const unsigned runtime = dnnl::version()->cpu_runtime;
  if (runtime != DNNL_RUNTIME_OMP && runtime != DNNL_RUNTIME_SEQ) {
    throw std::runtime_error("it has threads of its own; install a build of it for OpenMP");
  }
  return new LoadedLibrary;
}

}  // namespace bevatron::cpu::onednn
