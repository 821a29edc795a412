// fovea._core: the C++ API with DLPack capsules for tensors and an integer for the stream.
// The caller keeps every tensor alive, as in C++.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstdint>
#include <exception>
#include <span>
#include <utility>
#include <vector>

#include "convert.hpp"
#include "parallel.hpp"

namespace fovea::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;
using MaybeArray = std::optional<Array>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

Stream to_stream(std::uintptr_t handle) {
  return {reinterpret_cast<void*>(handle)};  // NOLINT(performance-no-int-to-ptr)
}

Outputs to_outputs(const Array& out, const MaybeArray& lse) {
  return {to_tensor("out", out), to_tensor("lse", lse)};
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

template <class Mode>
void construct(Mode* self, const Mode& mode) {
  validate(mode);
  new (self) Mode(mode);
}

void bind_sparse_modes(nb::module_& module) {
  nb::class_<Vsa>(module, "Vsa").def("__init__", [](Vsa* self, double sparsity) {
    construct(self, {sparsity});
  });
  nb::class_<Sol>(module, "Sol")
      .def("__init__", [](Sol* self, double tau, std::string_view thresh_type, std::int64_t start,
                          std::int64_t stop, std::string_view token_order) {
        construct(self, {tau, kSolThresholds.parse(thresh_type), TokenRange{start, stop},
                         kTokenOrders.parse(token_order)});
      });
  nb::class_<SkipSoftmax>(module, "SkipSoftmax")
      .def("__init__", [](SkipSoftmax* self, double factor) { construct(self, {factor}); });
  nb::class_<BlockSparse>(module, "BlockSparse")
      .def("__init__", [](BlockSparse* self, int block_size, bool masked_summaries) {
        construct(self, {block_size, masked_summaries});
      });
  module.def("calibrated_threshold", &calibrated_threshold);
}

void bind_options(nb::module_& module) {
  nb::class_<Sage>(module, "Sage")
      .def(
          "__init__",
          [](Sage* self, std::string_view qk, std::string_view pv, int q_block,
             std::optional<int> k_block, int v_block, bool smooth, bool rotate) {
            new (self) Sage(resolve({kQkFormats.parse(qk), kPvFormats.parse(pv), q_block, k_block,
                                     v_block, smooth, rotate}));
          },
          "qk"_a, "pv"_a, "q_block"_a, "k_block"_a.none(), "v_block"_a, "smooth"_a, "rotate"_a);

  nb::class_<Options>(module, "Options")
      .def(
          "__init__",
          [](Options* self, std::optional<Sage> quant, std::string_view layout,
             std::optional<double> scale, bool causal, std::string_view backend,
             std::optional<Sparse> sparse, std::optional<std::array<std::int64_t, 3>> grid,
             std::optional<std::array<std::int64_t, 2>> window, std::optional<double> softcap) {
            new (self) Options{quant,  kLayouts.parse(layout),   scale,
                               causal, kBackends.parse(backend), sparse};
            if (grid) self->grid = {(*grid)[0], (*grid)[1], (*grid)[2]};
            if (window) self->window = {(*window)[0], (*window)[1]};
            self->softcap = softcap;
          },
          "quant"_a.none(), "layout"_a, "scale"_a.none(), "causal"_a, "backend"_a,
          "sparse"_a.none(), "grid"_a.none(), "window"_a.none(), "softcap"_a.none());
}

void bind_inputs(nb::module_& module) {
  nb::class_<Inputs>(module, "Inputs")
      .def(
          "__init__",
          [](Inputs* self, const MaybeArray& q, const MaybeArray& k, const MaybeArray& v,
             const MaybeArray& mask, const MaybeArray& lengths) {
            new (self)
                Inputs{to_tensor("q", q).value_or(Tensor{}), to_tensor("k", k).value_or(Tensor{}),
                       to_tensor("v", v).value_or(Tensor{}), to_tensor("mask", mask),
                       to_tensor("kv_lengths", lengths)};
          },
          "q"_a.none(), "k"_a.none(), "v"_a.none(), "mask"_a.none(), "kv_lengths"_a.none())
      .def(
          "set_sparse",
          [](Inputs& self, const MaybeArray& gate, const MaybeArray& fine_gate,
             const MaybeArray& blocks, const MaybeArray& indices, const MaybeArray& k_summary,
             const MaybeArray& v_summary) {
            self.gate = to_tensor("gate", gate);
            self.fine_gate = to_tensor("fine_gate", fine_gate);
            if (blocks) self.pattern = to_pattern(*blocks, indices, k_summary, v_summary);
          },
          "gate"_a.none(), "fine_gate"_a.none(), "blocks"_a.none(), "indices"_a.none(),
          "k_summary"_a.none(), "v_summary"_a.none())
      .def("set_sinks",
           [](Inputs& self, const Array& sinks) { self.sinks = to_tensor("sinks", sinks); })
      .def(
          "set_requests",
          [](Inputs& self, const Array& cu_seqlens_q, const MaybeArray& cu_seqlens_k,
             const MaybeArray& block_table, const MaybeArray& k_factor, const MaybeArray& v_factor,
             std::int64_t max_q_len, std::int64_t max_kv_len, double k_scale, double v_scale,
             bool fp8_output) {
            self.requests = {to_tensor("cu_seqlens_q", cu_seqlens_q), max_q_len, max_kv_len,
                             to_tensor("cu_seqlens_k", cu_seqlens_k)};
            if (!block_table) return;
            self.requests->pages = {to_tensor("block_table", *block_table),
                                    to_scale("k_scale", k_scale, k_factor),
                                    to_scale("v_scale", v_scale, v_factor), fp8_output};
          },
          "cu_seqlens_q"_a, "cu_seqlens_k"_a.none(), "block_table"_a.none(), "k_factor"_a.none(),
          "v_factor"_a.none(), "max_q_len"_a, "max_kv_len"_a, "k_scale"_a, "v_scale"_a,
          "fp8_output"_a);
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
  module.attr("__version__") = FOVEA_PACKAGE_VERSION;
}

void bind_stages(nb::module_& module) {
  module.def("plan", &plan);
  module.def("plan_prepare", &plan_prepare);
  module.def("plan_attend", &plan_attend);
  module.def("plan_route", &plan_route);
  module.def("route_shape", &route_shape);

  module.def(
      "attention",
      [](const Plan& plan, const Inputs& inputs, const Array& out, const MaybeArray& lse,
         const MaybeArray& workspace, std::uintptr_t stream) {
        attention(plan, inputs, to_outputs(out, lse), to_buffer("workspace", workspace),
                  to_stream(stream));
      },
      "plan"_a, "inputs"_a, "out"_a, "lse"_a.none(), "workspace"_a.none(), "stream"_a,
      WithoutGil());

  module.def(
      "route",
      [](const Plan& plan, const Inputs& inputs, const Array& routes, const MaybeArray& workspace,
         std::uintptr_t stream) {
        route(plan, inputs, to_tensor("routes", routes), to_buffer("workspace", workspace),
              to_stream(stream));
      },
      "plan"_a, "inputs"_a, "routes"_a, "workspace"_a.none(), "stream"_a, WithoutGil());

  module.def(
      "norm_rope",
      [](const Array& x, const MaybeArray& weight, const MaybeArray& cos, const MaybeArray& sin,
         const Array& out, double eps, std::string_view pairs, std::string_view layout,
         std::uintptr_t stream) {
        const NormRope how{to_tensor("weight", weight), eps, to_tensor("cos", cos),
                           to_tensor("sin", sin), kRopePairs.parse(pairs)};
        norm_rope(to_tensor("x", x), how, to_tensor("out", out), kLayouts.parse(layout),
                  to_stream(stream));
      },
      "x"_a, "weight"_a.none(), "cos"_a.none(), "sin"_a.none(), "out"_a, "eps"_a, "pairs"_a,
      "layout"_a, "stream"_a, WithoutGil());

  module.def(
      "prepare",
      [](const KvFormat& format, const Inputs& inputs, std::string_view layout,
         const MaybeArray& prepared, std::uintptr_t stream) {
        prepare(format, inputs, kLayouts.parse(layout), to_buffer("prepared", prepared),
                to_stream(stream));
      },
      WithoutGil());

  module.def(
      "attend",
      [](const Plan& plan, const Inputs& inputs, const MaybeArray& prepared, const Array& out,
         const MaybeArray& lse, const MaybeArray& workspace, std::uintptr_t stream) {
        attend(plan, inputs, to_buffer("prepared", prepared), to_outputs(out, lse),
               to_buffer("workspace", workspace), to_stream(stream));
      },
      "plan"_a, "inputs"_a, "prepared"_a, "out"_a, "lse"_a, "workspace"_a.none(), "stream"_a,
      WithoutGil());

  module.def(
      "finish",
      [](const std::vector<std::pair<Array, Array>>& arrays, const Array& out,
         const MaybeArray& lse, std::string_view layout, std::uintptr_t stream) {
        std::vector<Outputs> parts;
        parts.reserve(arrays.size());
        for (const auto& [part, part_lse] : arrays) {
          parts.push_back({to_tensor("outputs", part), to_tensor("lses", part_lse)});
        }
        finish(parts, to_outputs(out, lse), kLayouts.parse(layout), to_stream(stream));
      },
      WithoutGil());
}

}  // namespace
}  // namespace fovea::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  nanobind::register_exception_translator(fovea::python::translate);
  fovea::python::bind_sparse_modes(module);
  fovea::python::bind_options(module);
  fovea::python::bind_inputs(module);
  fovea::python::bind_descriptions(module);
  fovea::python::bind_stages(module);
  fovea::python::bind_parallel(module);
}
