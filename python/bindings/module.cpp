// fovea._core: the C++ API with DLPack capsules for tensors and an integer for the stream.
// The caller keeps every tensor alive, as in C++.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <exception>
#include <utility>
#include <vector>

#include "bindings.hpp"

namespace fovea::python {
namespace {

Stream to_stream(std::uintptr_t handle) {
  return {reinterpret_cast<void*>(handle)};  // NOLINT(performance-no-int-to-ptr)
}

Outputs to_outputs(const Array& out, const MaybeArray& lse) {
  return {to_tensor("out", out), to_tensor("lse", lse)};
}

/// The members of `Outputs`, `OutputGradients` and `InputGradients`, in their order.
using OutputArrays = std::tuple<Array, Array, MaybeArray, MaybeArray>;
using OutputGradientArrays = std::tuple<Array, MaybeArray>;
using InputGradientArrays = std::tuple<Array, Array, Array, MaybeArray, MaybeArray>;

Outputs to_outputs(const OutputArrays& arrays) {
  const auto& [out, lse, routes, ungated] = arrays;
  return {to_tensor("out", out), to_tensor("lse", lse), to_tensor("routes", routes),
          to_tensor("ungated", ungated)};
}

OutputGradients to_gradients(const OutputGradientArrays& arrays) {
  const auto& [out, lse] = arrays;
  return {to_tensor("d_out", out), to_tensor("d_lse", lse)};
}

InputGradients to_gradients(const InputGradientArrays& arrays) {
  const auto& [q, k, v, gate, fine_gate] = arrays;
  return {to_tensor("dq", q), to_tensor("dk", k), to_tensor("dv", v), to_tensor("d_gate", gate),
          to_tensor("d_fine_gate", fine_gate)};
}

PoolInputs to_pool_inputs(const Call& call) {
  return {call.inputs.k, call.inputs.mask, call.inputs.kv_lengths};
}

SelectInputs to_select_inputs(const Call& call, const MaybeArray& counts) {
  return {call.inputs.q, call.inputs.k, to_tensor("counts", counts)};
}

// Other exceptions, `Error` among them, pass on to nanobind, which raises RuntimeError.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const NotImplementedError& error) {
    PyErr_SetString(PyExc_NotImplementedError, error.what());
  }
}

void bind_descriptions(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("backend", [](const Plan& plan) { return kBackends.name(plan.backend()); })
      .def_prop_ro("kernel", &Plan::kernel)
      .def_prop_ro("reason", &Plan::reason)
      .def_prop_ro("workspace_bytes", &Plan::workspace_bytes);

  nb::class_<KvFormat>(module, "KvFormat")
      .def("__init__",
           [](KvFormat* self, const nb::bytes& header) {
             new (self) KvFormat(
                 read_kv_format({static_cast<const std::byte*>(header.data()), header.size()}));
           })
      .def("header", [](const KvFormat& kv) { return nb::bytes(&kv, sizeof(kv)); })
      .def_ro("nbytes", &KvFormat::bytes)
      .def_ro("batch", &KvFormat::batch)
      .def_ro("tokens", &KvFormat::tokens)
      .def_ro("heads", &KvFormat::heads)
      .def_ro("head_dim", &KvFormat::head_dim)
      .def_prop_ro("dtype", [](const KvFormat& kv) { return kDTypes.name(kv.dtype); })
      .def_prop_ro("backend", [](const KvFormat& kv) { return kBackends.name(kv.backend); })
      .def_ro("quantized", &KvFormat::quantized)
      .def_prop_ro("qk", [](const KvFormat& kv) { return kQkFormats.name(kv.qk); })
      .def_prop_ro("pv", [](const KvFormat& kv) { return kPvFormats.name(kv.pv); })
      .def_ro("k_block", &KvFormat::k_block)
      .def_ro("smooth", &KvFormat::smooth_k)
      .def_ro("rotate", &KvFormat::rotate);
  module.attr("HEADER_BYTES") = sizeof(KvFormat);

  nb::class_<BuildInfo>(module, "BuildInfo")
      .def_ro("version", &BuildInfo::version)
      .def_ro("compiler", &BuildInfo::compiler)
      .def_ro("cuda_version", &BuildInfo::cuda_version)
      .def_ro("gpu_architectures", &BuildInfo::gpu_architectures)
      .def_ro("cpu_kernels", &BuildInfo::cpu_kernels)
      .def_ro("cpu_kernel", &BuildInfo::cpu_kernel);
  module.def("build_info", &build_info);
  module.attr("VERSION") = FOVEA_PACKAGE_VERSION;
}

void bind_plans(nb::module_& module) {
  using C = const Call&;
  module.def("plan", [](C call) { return plan(call.inputs, call.options); });
  module.def("plan_backward", [](C call) { return plan_backward(call.inputs, call.options); });
  module.def("plan_route", [](C call) { return plan_route(call.inputs, call.options); });
  module.def("plan_pool", [](C call) { return plan_pool(to_pool_inputs(call), call.options); });
  module.def("plan_select", [](C call, const MaybeArray& counts, std::int64_t first_block) {
    return plan_select(to_select_inputs(call, counts), call.options, first_block);
  });
  module.def("plan_prepare", [](C call) { return plan_prepare(call.inputs, call.options); });
  module.def("plan_attend", [](const KvFormat& format, C call) {
    return plan_attend(format, call.inputs, call.options);
  });
  module.def("norm_rope_backward_bytes", [](const Array& x, std::string_view layout) {
    return norm_rope_backward_bytes(to_tensor("x", x), kLayouts.parse(layout));
  });
  module.def("route_shape", &route_shape);
  module.def("route_bits_shape", &route_bits_shape);
  module.def("order_shapes", &order_shapes);
  module.def("pool_shape", &pool_shape);
  module.def("calibrated_threshold", &calibrated_threshold);
}

void bind_stages(nb::module_& module) {
  const auto stage = [&module](const char* name, auto run) {
    module.def(name, run, nb::call_guard<nb::gil_scoped_release>());
  };
  stage("attention", [](const Plan& plan, const Call& call, const Array& out, const MaybeArray& lse,
                        const MaybeArray& workspace, std::uintptr_t stream) {
    attention(plan, call.inputs, to_outputs(out, lse), to_buffer("workspace", workspace),
              to_stream(stream));
  });
  stage("forward", [](const Plan& plan, const Call& call, const OutputArrays& outputs,
                      const MaybeArray& workspace, std::uintptr_t stream) {
    attention(plan, call.inputs, to_outputs(outputs), to_buffer("workspace", workspace),
              to_stream(stream));
  });
  stage("backward", [](const Plan& plan, const Call& call, const OutputArrays& outputs,
                       const OutputGradientArrays& d_outputs, const InputGradientArrays& d_inputs,
                       const MaybeArray& workspace, std::uintptr_t stream) {
    backward(plan, call.inputs, to_outputs(outputs), to_gradients(d_outputs),
             to_gradients(d_inputs), to_buffer("workspace", workspace), to_stream(stream));
  });
  stage("route", [](const Plan& plan, const Call& call, const Array& routes,
                    const MaybeArray& workspace, std::uintptr_t stream) {
    route(plan, call.inputs, to_tensor("routes", routes), to_buffer("workspace", workspace),
          to_stream(stream));
  });
  stage("order", [](const Plan& plan, const Call& call, const Array& queries, const Array& keys,
                    const MaybeArray& workspace, std::uintptr_t stream) {
    order(plan, call.inputs, {to_tensor("queries", queries), to_tensor("keys", keys)},
          to_buffer("workspace", workspace), to_stream(stream));
  });
  stage("pool", [](const Plan& plan, const Call& call, const Array& means, const Array& counts,
                   const MaybeArray& workspace, std::uintptr_t stream) {
    pool(plan, to_pool_inputs(call), {to_tensor("means", means), to_tensor("counts", counts)},
         to_buffer("workspace", workspace), to_stream(stream));
  });
  stage("select", [](const Plan& plan, const Call& call, const MaybeArray& counts,
                     const Array& routes, const MaybeArray& workspace, std::uintptr_t stream) {
    select(plan, to_select_inputs(call, counts), to_tensor("routes", routes),
           to_buffer("workspace", workspace), to_stream(stream));
  });
  stage("prepare", [](const KvFormat& format, const Call& call, const MaybeArray& prepared,
                      std::uintptr_t stream) {
    prepare(format, call.inputs, call.options.layout, to_buffer("prepared", prepared),
            to_stream(stream));
  });
  stage("attend",
        [](const Plan& plan, const Call& call, const MaybeArray& prepared, const Array& out,
           const MaybeArray& lse, const MaybeArray& workspace, std::uintptr_t stream) {
          attend(plan, call.inputs, to_buffer("prepared", prepared), to_outputs(out, lse),
                 to_buffer("workspace", workspace), to_stream(stream));
        });
  stage("finish", [](const std::vector<std::pair<Array, Array>>& arrays, const Array& out,
                     const MaybeArray& lse, std::string_view layout, std::uintptr_t stream) {
    std::vector<Outputs> parts;
    parts.reserve(arrays.size());
    for (const auto& [part, part_lse] : arrays) {
      parts.push_back({to_tensor("outputs", part), to_tensor("lses", part_lse)});
    }
    finish(parts, to_outputs(out, lse), kLayouts.parse(layout), to_stream(stream));
  });
  stage("norm_rope", [](const Array& x, const MaybeArray& weight, const MaybeArray& cos,
                        const MaybeArray& sin, const Array& out, double eps, std::string_view pairs,
                        std::string_view layout, std::uintptr_t stream) {
    const NormRope how{to_tensor("weight", weight), eps, to_tensor("cos", cos),
                       to_tensor("sin", sin), kRopePairs.parse(pairs)};
    norm_rope(to_tensor("x", x), how, to_tensor("out", out), kLayouts.parse(layout),
              to_stream(stream));
  });
  stage("norm_rope_backward",
        [](const Array& x, const MaybeArray& weight, const MaybeArray& cos, const MaybeArray& sin,
           const Array& out_grad, const Array& x_grad, const MaybeArray& weight_grad,
           const MaybeArray& workspace, double eps, std::string_view pairs, std::string_view layout,
           std::uintptr_t stream) {
          const NormRope how{to_tensor("weight", weight), eps, to_tensor("cos", cos),
                             to_tensor("sin", sin), kRopePairs.parse(pairs)};
          norm_rope_backward(to_tensor("x", x), how, to_tensor("out_grad", out_grad),
                             {to_tensor("x_grad", x_grad), to_tensor("weight_grad", weight_grad)},
                             to_buffer("workspace", workspace), kLayouts.parse(layout),
                             to_stream(stream));
        });
}

}  // namespace
}  // namespace fovea::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  nanobind::register_exception_translator(fovea::python::translate);
  fovea::python::bind_call(module);
  fovea::python::bind_descriptions(module);
  fovea::python::bind_plans(module);
  fovea::python::bind_stages(module);
  fovea::python::bind_parallel(module);
}
