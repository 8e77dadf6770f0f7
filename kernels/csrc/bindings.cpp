// The Python module. Tensors arrive as plain descriptions, so nothing here links libtorch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

#include "checks.h"
#include "thread_pool.h"

namespace nb = nanobind;

namespace tectum {
namespace {

enum class Element { kFloat32, kBFloat16, kInt32, kFp8 };

// Address, rows, columns, row stride and element type.
using View = std::tuple<std::uintptr_t, Index, Index, Index, Element>;
// Keys, values, page size and head size.
using PagesView = std::tuple<View, View, Index, Index>;
// Memory, page size, offset, query_start_loc, sources and targets.
using StatesView = std::tuple<View, Index, Index, View, View, View>;
// Panels, format, group size, bias and activation.
using WeightsView = std::tuple<View, WeightFormat, Index, std::optional<View>, Activation>;

Element element_of(const View& view) { return std::get<Element>(view); }

template <class T>
Matrix<T> matrix(const std::optional<View>& view) {
  if (!view) return {};
  constexpr Element kExpected = std::is_same_v<T, float>      ? Element::kFloat32
                                : std::is_same_v<T, BFloat16> ? Element::kBFloat16
                                : std::is_same_v<T, Fp8>      ? Element::kFp8
                                                              : Element::kInt32;
  const auto [address, rows, cols, stride, element] = *view;
  require(element == kExpected, "a tensor has the wrong dtype for this kernel");
  return {reinterpret_cast<T*>(address), rows, cols, stride};
}

bool is_fp8(const PagesView& view) { return element_of(std::get<0>(view)) == Element::kFp8; }

template <class T>
Pages<T> pages(const PagesView& view) {
  const auto& [keys, values, page_size, head_size] = view;
  return {matrix<T>(keys), matrix<T>(values), page_size, head_size};
}

States states(const StatesView& view) {
  const auto& [memory, page_size, offset, query_start_loc, sources, targets] = view;
  return {matrix<float>(memory),
          page_size,
          offset,
          matrix<std::int32_t>(query_start_loc),
          matrix<std::int32_t>(sources),
          matrix<std::int32_t>(targets)};
}

template <class T, class Out>
LinearArgs<T, Out> linear_args(const View& x, const WeightsView& weights,
                               const std::optional<View>& addend, const View& out,
                               bool accumulate) {
  const auto& [panels, format, group_size, bias, activation] = weights;
  // The weights go in one of two fields, by whether they are quantized.
  std::optional<View> plain, quantized;
  if (format == WeightFormat::kPlain) {
    plain = panels;
  } else {
    quantized = panels;
  }
  const Epilogue<Out> epilogue{matrix<float>(bias), matrix<float>(addend), matrix<Out>(out),
                               activation, accumulate};
  return {matrix<T>(x), matrix<T>(plain), matrix<std::int32_t>(quantized),
          format,       group_size,       epilogue};
}

template <class Body>
void with_kernels(const Build& build, const View& typed, const Body& body) {
  if (element_of(typed) == Element::kBFloat16) return body(build.bfloat16);
  body(build.float32);
}

// The CPU's counterpart of a CUDA graph: kernel calls that are captured once, and then replayed
// with no Python between them.
class Program {
 public:
  // Calls `step`, and keeps the kernel calls that it makes.
  void record(const nb::callable& step) {
    recording_ = this;
    const StopRecording even_if_step_throws;
    step();
  }

  void replay() const {
    for (const auto& call : calls_) call();
  }

  template <class Call>
  static void capture(const Call& call) {
    if (recording_) recording_->calls_.emplace_back(call);
  }

 private:
  struct StopRecording {
    ~StopRecording() { recording_ = nullptr; }
  };

  static inline thread_local Program* recording_ = nullptr;
  std::vector<std::function<void()>> calls_;
};

template <class Args, class... Extra>
void run(void (*kernel)(const Args&), const std::type_identity_t<Args>& args, Extra... extra) {
  // A replay checks again, because slots and pages change from step to step.
  const auto call = [=] {
    check(args, extra...);
    kernel(args);
  };
  Program::capture(call);
  const nb::gil_scoped_release released;
  call();
}

void linear(const Build& build, View x, WeightsView weights, std::optional<View> addend, View out,
            bool accumulate) {
  with_kernels(build, x, [&]<class T>(const Kernels<T>& kernels) {
    const auto call = [&]<class Out>(void (*kernel)(const LinearArgs<T, Out>&)) {
      run(kernel, linear_args<T, Out>(x, weights, addend, out, accumulate), build.panel_width);
    };
    if (element_of(out) == Element::kFloat32) {
      call(kernels.products(std::get<WeightFormat>(weights)).linear_to_float);
    } else {
      call(kernels.products(std::get<WeightFormat>(weights)).linear);
    }
  });
}

void grouped_linear(const Build& build, View x, WeightsView weights, Index experts, View expert_ids,
                    std::optional<View> addend, View out) {
  with_kernels(build, x, [&]<class T>(const Kernels<T>& kernels) {
    const auto call = [&]<class Out>(void (*kernel)(const GroupedLinearArgs<T, Out>&)) {
      run(kernel,
          {linear_args<T, Out>(x, weights, addend, out, false), matrix<std::int32_t>(expert_ids),
           experts},
          build.panel_width);
    };
    if (element_of(out) == Element::kFloat32) {
      call(kernels.products(std::get<WeightFormat>(weights)).grouped_linear_to_float);
    } else {
      call(kernels.products(std::get<WeightFormat>(weights)).grouped_linear);
    }
  });
}

void route(const Build& build, View logits, View expert_ids, View weights, bool renormalize) {
  run(build.route, {matrix<float>(logits), matrix<std::int32_t>(expert_ids), matrix<float>(weights),
                    renormalize});
}

void sum_experts(const Build& build, View pairs, View weights, View residual) {
  run(build.sum_experts, {matrix<float>(pairs), matrix<float>(weights), matrix<float>(residual)});
}

void scale_routing(const Build& build, View expert_ids, View weights, View expert_scales) {
  run(build.scale_routing,
      {matrix<std::int32_t>(expert_ids), matrix<float>(weights), matrix<float>(expert_scales)});
}

void clear(const Build& build, View out) { run(build.clear, {matrix<float>(out)}); }

void copy(const Build& build, View x, std::optional<View> features, View out) {
  with_kernels(build, out, [&]<class T>(const Kernels<T>& kernels) {
    const auto call = [&]<class In>(void (*kernel)(const CopyArgs<In, T>&)) {
      run(kernel, {matrix<In>(x), matrix<std::int32_t>(features), matrix<T>(out)});
    };
    if (element_of(x) == Element::kFloat32) {
      call(kernels.copy_from_float);
    } else {
      call(kernels.copy);
    }
  });
}

void multiply(const Build& build, View x, View factors) {
  with_kernels(build, x, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.multiply, {matrix<T>(x), matrix<float>(factors)});
  });
}

void add_norm(const Build& build, View residual, View x, View weight, float epsilon, float scale) {
  run(build.add_norm,
      {matrix<float>(residual), matrix<float>(x), matrix<float>(weight), epsilon, scale});
}

void norm(const Build& build, View x, View weight, std::optional<View> bias, View out,
          float epsilon) {
  with_kernels(build, out, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.norm,
        {matrix<float>(x), matrix<float>(weight), matrix<float>(bias), matrix<T>(out), epsilon});
  });
}

void norm_heads(const Build& build, View x, std::optional<View> gate, View weight, float epsilon) {
  with_kernels(build, x, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.norm_heads, {matrix<T>(x), matrix<T>(gate), matrix<float>(weight), epsilon});
  });
}

void rotary(const Build& build, View x, View cos, View sin, Index head_size) {
  with_kernels(build, x, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.rotary, {matrix<T>(x), matrix<float>(cos), matrix<float>(sin), head_size});
  });
}

void sigmoid_gate(const Build& build, View x, std::optional<View> gate,
                  std::optional<View> row_gate) {
  with_kernels(build, x, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.sigmoid_gate, {matrix<T>(x), matrix<T>(gate), matrix<float>(row_gate)});
  });
}

void write_cache(const Build& build, View keys, View values, View slot_mapping, PagesView cache) {
  with_kernels(build, keys, [&]<class T>(const Kernels<T>& kernels) {
    const auto call = [&]<class Stored>(void (*kernel)(const CacheWriteArgs<T, Stored>&)) {
      run(kernel, {matrix<T>(keys), matrix<T>(values), matrix<std::int32_t>(slot_mapping),
                   pages<Stored>(cache)});
    };
    if (is_fp8(cache)) {
      call(kernels.write_fp8_cache);
    } else {
      call(kernels.write_cache);
    }
  });
}

template <bool Int8Scores>
void attention(const Build& build, View queries, View out, PagesView cache, View query_start_loc,
               View block_table, View key_ranges, float scale) {
  with_kernels(build, queries, [&]<class T>(const Kernels<T>& kernels) {
    const auto call = [&]<class Stored>(void (*kernel)(const AttentionArgs<T, Stored>&)) {
      run(kernel, {matrix<T>(queries), matrix<T>(out), pages<Stored>(cache),
                   matrix<std::int32_t>(query_start_loc), matrix<std::int32_t>(block_table),
                   matrix<std::int32_t>(key_ranges), scale});
    };
    if (Int8Scores) {
      call(kernels.int8_attention);
    } else if (is_fp8(cache)) {
      call(kernels.fp8_attention);
    } else {
      call(kernels.attention);
    }
  });
}

void causal_conv(const Build& build, View x, View out, View weight, StatesView state) {
  with_kernels(build, x, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.causal_conv, {matrix<T>(x), matrix<T>(out), matrix<float>(weight), states(state)});
  });
}

void delta_rule(const Build& build, View queries, View keys, View values, View a, View b, View out,
                View decay_rate, View dt_bias, Index key_head_size, StatesView state) {
  with_kernels(build, values, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.delta_rule, {matrix<T>(queries), matrix<T>(keys), matrix<T>(values), matrix<T>(a),
                             matrix<T>(b), matrix<T>(out), matrix<float>(decay_rate),
                             matrix<float>(dt_bias), key_head_size, states(state)});
  });
}

}  // namespace
}  // namespace tectum

NB_MODULE(_native, module) {
  using namespace tectum;
  nb::enum_<Element>(module, "Element")
      .value("FLOAT32", Element::kFloat32)
      .value("BFLOAT16", Element::kBFloat16)
      .value("INT32", Element::kInt32)
      .value("FP8", Element::kFp8);
  nb::enum_<WeightFormat>(module, "WeightFormat")
      .value("PLAIN", WeightFormat::kPlain)
      .value("INT8", WeightFormat::kInt8)
      .value("INT4", WeightFormat::kInt4)
      .value("FP8", WeightFormat::kFp8);
  nb::enum_<Activation>(module, "Activation")
      .value("NONE", Activation::kNone)
      .value("RELU", Activation::kRelu)
      .value("GELU", Activation::kGelu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("QUICK_GELU", Activation::kQuickGelu)
      .value("GATED_SILU", Activation::kGatedSilu)
      .value("GATED_GELU_TANH", Activation::kGatedGeluTanh);
  nb::class_<Build>(module, "Build")
      .def_ro("name", &Build::name)
      .def_ro("panel_width", &Build::panel_width)
      .def_ro("has_table_lookup", &Build::has_table_lookup)
      .def_ro("int8_offset", &Build::int8_offset)
      .def("linear", &linear)
      .def("norm", &norm)
      .def("norm_heads", &norm_heads)
      .def("rotary", &rotary)
      .def("write_cache", &write_cache)
      .def("attention", &attention<false>)
      .def("int8_attention", &attention<true>)
      .def("sigmoid_gate", &sigmoid_gate)
      .def("causal_conv", &causal_conv)
      .def("delta_rule", &delta_rule)
      .def("route", &route)
      .def("grouped_linear", &grouped_linear)
      .def("sum_experts", &sum_experts)
      .def("scale_routing", &scale_routing)
      .def("add_norm", &add_norm)
      .def("clear", &clear)
      .def("copy", &copy)
      .def("multiply", &multiply);
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("record", &Program::record)
      .def("replay", &Program::replay, nb::call_guard<nb::gil_scoped_release>());
  module.attr("KEY_GROUP") = kKeyGroup;
  module.attr("MAX_SCALE_GROUP") = kMaxScaleGroup;
  module.def("supported_builds", &supported_builds);
  module.def("set_thread_count", &set_thread_count, nb::call_guard<nb::gil_scoped_release>());
}
