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

enum class Element { kFloat32, kBFloat16, kInt32 };

// Address, rows, columns, row stride and element type.
using View = std::tuple<std::uintptr_t, Index, Index, Index, Element>;
// Keys, values, page size and head size.
using PagesView = std::tuple<View, View, Index, Index>;

Element element_of(const View& view) { return std::get<Element>(view); }

template <class T>
Matrix<T> matrix(const std::optional<View>& view) {
  if (!view) return {};
  constexpr Element kExpected = std::is_same_v<T, float>      ? Element::kFloat32
                                : std::is_same_v<T, BFloat16> ? Element::kBFloat16
                                                              : Element::kInt32;
  const auto [address, rows, cols, stride, element] = *view;
  require(element == kExpected, "a tensor has the wrong dtype for this kernel");
  return {reinterpret_cast<T*>(address), rows, cols, stride};
}

template <class T>
Pages<T> pages(const PagesView& view) {
  const auto& [keys, values, page_size, head_size] = view;
  return {matrix<T>(keys), matrix<T>(values), page_size, head_size};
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

void linear(const Build& build, View x, View panels, Index bits, Index group_size,
            std::optional<View> bias, std::optional<View> addend, View out, Activation activation,
            bool accumulate) {
  // The weights go in one of two fields, by whether they are quantized.
  std::optional<View> plain, quantized;
  if (group_size) {
    quantized = panels;
  } else {
    plain = panels;
  }
  with_kernels(build, x, [&]<class T>(const Kernels<T>& kernels) {
    const auto call = [&]<class Out>(void (*kernel)(const LinearArgs<T, Out>&)) {
      run(kernel,
          {matrix<T>(x), matrix<T>(plain), matrix<std::int32_t>(quantized), bits, group_size,
           matrix<float>(bias), matrix<float>(addend), matrix<Out>(out), activation, accumulate},
          build.panel_width);
    };
    if (element_of(out) == Element::kFloat32) {
      call(kernels.linear_to_float);
    } else {
      call(kernels.linear);
    }
  });
}

void norm(const Build& build, View x, View weight, std::optional<View> bias, View out,
          float epsilon) {
  with_kernels(build, out, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.norm,
        {matrix<float>(x), matrix<float>(weight), matrix<float>(bias), matrix<T>(out), epsilon});
  });
}

void norm_heads(const Build& build, View x, View weight, float epsilon) {
  with_kernels(build, x, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.norm_heads, {matrix<T>(x), matrix<float>(weight), epsilon});
  });
}

void rotary(const Build& build, View x, View cos, View sin) {
  with_kernels(build, x, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.rotary, {matrix<T>(x), matrix<float>(cos), matrix<float>(sin)});
  });
}

void write_cache(const Build& build, View keys, View values, View slot_mapping, PagesView cache) {
  with_kernels(build, keys, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.write_cache,
        {matrix<T>(keys), matrix<T>(values), matrix<std::int32_t>(slot_mapping), pages<T>(cache)});
  });
}

void attention(const Build& build, View queries, View out, PagesView cache, View query_start_loc,
               View block_table, View key_ranges, float scale) {
  with_kernels(build, queries, [&]<class T>(const Kernels<T>& kernels) {
    run(kernels.attention,
        {matrix<T>(queries), matrix<T>(out), pages<T>(cache), matrix<std::int32_t>(query_start_loc),
         matrix<std::int32_t>(block_table), matrix<std::int32_t>(key_ranges), scale});
  });
}

}  // namespace
}  // namespace tectum

NB_MODULE(_native, module) {
  using namespace tectum;
  nb::enum_<Element>(module, "Element")
      .value("FLOAT32", Element::kFloat32)
      .value("BFLOAT16", Element::kBFloat16)
      .value("INT32", Element::kInt32);
  nb::enum_<Activation>(module, "Activation")
      .value("NONE", Activation::kNone)
      .value("RELU", Activation::kRelu)
      .value("GELU", Activation::kGelu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("QUICK_GELU", Activation::kQuickGelu)
      .value("GATED_SILU", Activation::kGatedSilu);
  nb::class_<Build>(module, "Build")
      .def_ro("name", &Build::name)
      .def_ro("panel_width", &Build::panel_width)
      .def_ro("int8_offset", &Build::int8_offset)
      .def("linear", &linear)
      .def("norm", &norm)
      .def("norm_heads", &norm_heads)
      .def("rotary", &rotary)
      .def("write_cache", &write_cache)
      .def("attention", &attention);
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("record", &Program::record)
      .def("replay", &Program::replay, nb::call_guard<nb::gil_scoped_release>());
  module.attr("KEY_GROUP") = kKeyGroup;
  module.def("supported_builds", &supported_builds);
  module.def("set_thread_count", &set_thread_count, nb::call_guard<nb::gil_scoped_release>());
}
