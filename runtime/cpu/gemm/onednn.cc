// Uses oneDNN's C interface, because the C++ one allocates a map for every call.

#include "runtime/cpu/gemm/onednn.h"

#include <dlfcn.h>
#include <glog/logging.h>
#include <oneapi/dnnl/dnnl.h>

#include <array>
#include <string_view>

namespace deeppipe::cpu {
namespace {

template <auto kDestroy>
struct Destroyer {
  template <typename T>
  void operator()(T* handle) const {
    kDestroy(handle);
  }
};

template <typename T, auto kDestroy>
using Owned = std::unique_ptr<T, Destroyer<kDestroy>>;

void Check(dnnl_status_t status) { CHECK_EQ(status, dnnl_success) << "oneDNN failed"; }

// All that a primitive depends on.
using Key = std::array<int, 8>;

Key KeyOf(const Product& product) {
  const Matrix& a = product.a;
  const Matrix& b = product.b;
  return {a.rows(),
          a.cols(),
          b.cols(),
          a.stored.stride,
          b.stored.stride,
          product.c.stride,
          (a.transposed ? 1 : 0) + (b.transposed ? 2 : 0) + (product.accumulate ? 4 : 0),
          static_cast<int>(a.stored.dtype)};
}

size_t Hash(const Key& key) {
  uint64_t hash = 0;
  for (const int part : key) hash = (hash + part) * 0x9E3779B97F4A7C15;
  return hash >> 40;
}

// The three calls that oneDNN 3 changed.
#if DNNL_VERSION_MAJOR >= 3
using Description = Owned<dnnl_memory_desc, dnnl_memory_desc_destroy>;

Description DescribeStrided(const dnnl_dims_t sizes, dnnl_data_type_t type,
                            const dnnl_dims_t strides) {
  dnnl_memory_desc_t description = nullptr;
  Check(dnnl_memory_desc_create_with_strides(&description, 2, sizes, type, strides));
  return Description(description);
}

void AppendSum(dnnl_post_ops_t operations) {
  Check(dnnl_post_ops_append_sum(operations, 1, 0, dnnl_data_type_undef));
}

dnnl_status_t PlanMatmul(dnnl_primitive_desc_t* plan, const std::array<Description, 3>& abc,
                         dnnl_primitive_attr_t attributes, dnnl_engine_t engine) {
  return dnnl_matmul_primitive_desc_create(plan, engine, abc[0].get(), abc[1].get(), nullptr,
                                           abc[2].get(), attributes);
}
#else
using Description = dnnl_memory_desc_t;

Description DescribeStrided(const dnnl_dims_t sizes, dnnl_data_type_t type,
                            const dnnl_dims_t strides) {
  Description description;
  Check(dnnl_memory_desc_init_by_strides(&description, 2, sizes, type, strides));
  return description;
}

void AppendSum(dnnl_post_ops_t operations) { Check(dnnl_post_ops_append_sum(operations, 1)); }

dnnl_status_t PlanMatmul(dnnl_primitive_desc_t* plan, const std::array<Description, 3>& abc,
                         dnnl_primitive_attr_t attributes, dnnl_engine_t engine) {
  const auto& [a, b, c] = abc;
  dnnl_matmul_desc_t matmul;
  Check(dnnl_matmul_desc_init(&matmul, &a, &b, nullptr, &c));
  return dnnl_primitive_desc_create(plan, &matmul, attributes, engine, nullptr);
}
#endif

Description Describe(const Matrix& matrix) {
  const dnnl_dims_t sizes = {matrix.rows(), matrix.cols()};
  const dnnl_dim_t stride = matrix.stored.stride;
  const dnnl_dims_t strides = {matrix.transposed ? 1 : stride, matrix.transposed ? stride : 1};
  const dnnl_data_type_t type = matrix.stored.dtype == DType::kBf16 ? dnnl_bf16 : dnnl_f32;
  return DescribeStrided(sizes, type, strides);
}

using Plan = Owned<dnnl_primitive_desc, dnnl_primitive_desc_destroy>;

// Null if oneDNN cannot compute the product.
Plan MakePlan(const Product& product, dnnl_engine_t engine) {
  const std::array abc = {Describe(product.a), Describe(product.b), Describe({product.c})};
  dnnl_primitive_attr_t attributes = nullptr;
  Check(dnnl_primitive_attr_create(&attributes));
  Check(dnnl_primitive_attr_set_scratchpad_mode(attributes, dnnl_scratchpad_mode_user));
  if (product.accumulate) {
    dnnl_post_ops_t sum = nullptr;
    Check(dnnl_post_ops_create(&sum));
    AppendSum(sum);
    Check(dnnl_primitive_attr_set_post_ops(attributes, sum));
    dnnl_post_ops_destroy(sum);
  }
  dnnl_primitive_desc_t plan = nullptr;
  const dnnl_status_t status = PlanMatmul(&plan, abc, attributes, engine);
  dnnl_primitive_attr_destroy(attributes);
  return Plan(status == dnnl_success ? plan : nullptr);
}

// oneDNN's last resort, named "ref:...", is a scalar loop.
bool IsUsable(const Plan& plan) {
  if (!plan) return false;
  const char* name = nullptr;
  Check(dnnl_primitive_desc_query(plan.get(), dnnl_query_impl_info_str, 0, &name));
  const auto* scratch = dnnl_primitive_desc_query_md(plan.get(), dnnl_query_scratchpad_md, 0);
  return !std::string_view(name).starts_with("ref") &&
         dnnl_memory_desc_get_size(scratch) <= OneDnn::kScratchBytes;
}

struct Argument {
  int role;
  dnnl_query_t query;
};
constexpr std::array<Argument, 4> kArguments = {{{DNNL_ARG_SRC, dnnl_query_src_md},
                                                 {DNNL_ARG_WEIGHTS, dnnl_query_weights_md},
                                                 {DNNL_ARG_DST, dnnl_query_dst_md},
                                                 {DNNL_ARG_SCRATCHPAD, dnnl_query_scratchpad_md}}};

struct Entry {
  Key key = {};
  uint64_t last_use = 0;
  Owned<dnnl_primitive, dnnl_primitive_destroy> primitive;  // Null if oneDNN is of no use.
  std::array<Owned<dnnl_memory, dnnl_memory_destroy>, kArguments.size()> memories;
};

Entry MakeEntry(const Product& product, dnnl_engine_t engine) {
  Entry entry = {.key = KeyOf(product)};
  const Plan plan = MakePlan(product, engine);
  if (!IsUsable(plan)) return entry;
  dnnl_primitive_t primitive = nullptr;
  Check(dnnl_primitive_create(&primitive, plan.get()));
  entry.primitive.reset(primitive);
  for (size_t i = 0; i < kArguments.size(); ++i) {
    const auto* description = dnnl_primitive_desc_query_md(plan.get(), kArguments[i].query, 0);
    dnnl_memory_t memory = nullptr;
    Check(dnnl_memory_create(&memory, description, engine, DNNL_MEMORY_NONE));
    entry.memories[i].reset(memory);
  }
  return entry;
}

}  // namespace

Isa DetectIsa() {
  const dnnl_cpu_isa_t isa = dnnl_get_effective_cpu_isa();
  const auto includes = [isa](dnnl_cpu_isa_t other) { return (isa & other) == other; };
  if (includes(dnnl_cpu_isa_avx512_core_amx)) return Isa::kAmx;
  if (includes(dnnl_cpu_isa_avx512_core_bf16)) return Isa::kAvx512Bf16;
  if (includes(dnnl_cpu_isa_avx512_core)) return Isa::kAvx512;
  return includes(dnnl_cpu_isa_avx2) ? Isa::kAvx2 : Isa::kBaseline;
}

struct OneDnn::State {
  static constexpr size_t kSets = 128;
  static constexpr size_t kWays = 8;

  // Replaces the entry of the set that has gone unused for longest.
  Entry& Find(const Product& product) {
    const Key key = KeyOf(product);
    auto& set = entries[Hash(key) % kSets];
    Entry* oldest = set.data();
    for (Entry& entry : set) {
      if (entry.key == key) return entry;
      if (entry.last_use < oldest->last_use) oldest = &entry;
    }
    return *oldest = MakeEntry(product, engine.get());
  }

  // From whichever OpenMP runtime oneDNN was linked with, if any.
  void (*set_threads)(int) = reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT,
                                                                   "omp_set_num_threads"));
  Owned<dnnl_engine, dnnl_engine_destroy> engine;
  Owned<dnnl_stream, dnnl_stream_destroy> stream;
  std::array<std::array<Entry, kWays>, kSets> entries;
  uint64_t uses = 0;
};

OneDnn::OneDnn() : state_(std::make_unique<State>()) {
  dnnl_engine_t engine = nullptr;
  Check(dnnl_engine_create(&engine, dnnl_cpu, 0));
  state_->engine.reset(engine);
  dnnl_stream_t stream = nullptr;
  Check(dnnl_stream_create(&stream, engine, dnnl_stream_default_flags));
  state_->stream.reset(stream);
}

OneDnn::~OneDnn() = default;

bool OneDnn::Multiply(const Product& product, std::byte* scratch) {
  // With threads of its own, oneDNN may split a sum among them. The setting is per thread.
  if (state_->set_threads != nullptr) state_->set_threads(1);
  Entry& entry = state_->Find(product);
  entry.last_use = ++state_->uses;
  if (!entry.primitive) return false;
  const std::array data = {product.a.stored.data, product.b.stored.data, product.c.data, scratch};
  std::array<dnnl_exec_arg_t, kArguments.size()> arguments;
  for (size_t i = 0; i < kArguments.size(); ++i) {
    Check(dnnl_memory_set_data_handle(entry.memories[i].get(), data[i]));
    arguments[i] = {kArguments[i].role, entry.memories[i].get()};
  }
  Check(dnnl_primitive_execute(entry.primitive.get(), state_->stream.get(), arguments.size(),
                               arguments.data()));
  Check(dnnl_stream_wait(state_->stream.get()));
  return true;
}

}  // namespace deeppipe::cpu
