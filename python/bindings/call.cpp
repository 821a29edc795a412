// Reads a call's arguments, by their public names, into the structs of the C++ API.
#include <nanobind/typing.h>

#include <algorithm>
#include <span>
#include <tuple>

#include "bindings.hpp"

namespace fovea::python {
namespace {

/// An argument, or one of its attributes.
struct Value {
  std::string_view name;
  nb::object object;

  template <class T>
  [[nodiscard]] T as() const {
    T value{};
    if (nb::try_cast(object, value)) return value;
    throw TypeError(std::string(name) + " is " + nb::repr(object).c_str() +
                    ", which fovea cannot read");
  }

  /// An aggregate of `N` counts, from a tuple.
  template <class T, std::size_t N>
  [[nodiscard]] T counts() const {
    return std::apply([](auto... each) { return T{each...}; }, as<std::array<std::int64_t, N>>());
  }

  [[nodiscard]] std::string_view text() const { return as<std::string_view>(); }
  [[nodiscard]] Tensor tensor() const { return to_tensor(name, as<Array>()); }
  Value operator[](const auto& attribute) const { return {attribute, object.attr(attribute)}; }
};

Sage to_recipe(const Value& v) {
  return resolve({.qk = kQkFormats.parse(v["qk"].text()),
                  .pv = kPvFormats.parse(v["pv"].text()),
                  .q_block = v["q_block"].as<int>(),
                  .k_block = v["k_block"].as<std::optional<int>>(),
                  .v_block = v["v_block"].as<int>(),
                  .smooth = v["smooth"].as<bool>(),
                  .rotate = v["rotate"].as<bool>()});
}

/// From None, one (start, stop) or a sequence of them.
std::array<TokenRange, Clustered::kMaxSinks> to_sinks(const Value& v) {
  const std::size_t count = v.object.is_none() ? 0 : nb::len(v.object);
  if (count > 0 && !nb::isinstance<nb::sequence>(v.object[0])) return {v.counts<TokenRange, 2>()};
  std::array<TokenRange, Clustered::kMaxSinks> sinks{};
  if (count > sinks.size()) {
    throw ValueError("sink has " + std::to_string(count) + " ranges; the limit is " +
                     std::to_string(sinks.size()) + ", so join the nearest ones");
  }
  for (std::size_t i = 0; i < count; ++i) {
    sinks[i] = Value{v.name, v.object[i]}.counts<TokenRange, 2>();
  }
  return sinks;
}

/// From a sequence of counts and grids.
std::array<Vsa::Segment, Vsa::kMaxSegments> to_prefix(const Value& v) {
  std::array<Vsa::Segment, Vsa::kMaxSegments> prefix{};
  const std::size_t count = nb::len(v.object);
  if (count > prefix.size()) {
    throw ValueError("prefix has " + std::to_string(count) + " segments; the limit is " +
                     std::to_string(prefix.size()));
  }
  for (std::size_t i = 0; i < count; ++i) {
    const Value segment{v.name, v.object[i]};
    prefix[i] = nb::isinstance<nb::sequence>(segment.object)
                    ? Vsa::Segment{segment.counts<Grid, 3>()}
                    : Vsa::Segment{segment.as<std::int64_t>()};
  }
  return prefix;
}

Sparse to_method(const Value& v) {
  const Value kind = v["_name"];
  const std::string_view name = kind.text();
  if (name == "vsa") {
    return Vsa{v["sparsity"].as<double>(), v["tile"].counts<Grid, 3>(), to_prefix(v["prefix"]),
               v["reference_sparsity"].as<std::optional<double>>()};
  }
  if (name == "sla") {
    const auto [queries, keys] = v["block"].as<std::array<std::int64_t, 2>>();
    return Sla{v["sparsity"].as<double>(), queries, keys};
  }
  if (name == "sol") {
    const Value sink = v["sink"];
    return Sol{v["tau"].as<double>(), kSolThresholds.parse(v["thresh_type"].text()),
               sink.object.is_none() ? TokenRange{} : sink.counts<TokenRange, 2>(),
               kTokenOrders.parse(v["token_order"].text())};
  }
  if (name == "clustered") return Clustered{v["density"].as<double>(), to_sinks(v["sink"])};
  if (name == "skip_softmax") return SkipSoftmax{v["threshold_scale_factor"].as<double>()};
  if (name == "block_sparse") {
    return BlockSparse{v["_block_size"].as<int>(), v["_masked_summaries"].as<bool>()};
  }
  throw Error("the sparse method " + std::string(name) + " has no binding");
}

/// The parts of `Inputs` that exist once any of their arguments is given.
template <class T>
T& part(std::optional<T>& slot) {
  return slot ? *slot : slot.emplace();
}
Requests& requests(Call& call) { return part(call.inputs.requests); }
Pages& pages(Call& call) { return part(requests(call).pages); }
BlockPattern& pattern(Call& call) { return part(call.inputs.pattern); }

void set_blocks(Call& call, PatternFormat format, const Value& blocks) {
  pattern(call).format = format;
  pattern(call).blocks = blocks.tensor();
}

struct Field {
  std::string_view name;
  void (*set)(Call&, const Value&);
};

using V = const Value&;

constexpr auto kTensors = std::to_array<Field>({
    {"q", [](Call& c, V v) { c.inputs.q = v.tensor(); }},
    {"k", [](Call& c, V v) { c.inputs.k = v.tensor(); }},
    {"v", [](Call& c, V v) { c.inputs.v = v.tensor(); }},
    {"x", [](Call& c, V v) { c.inputs.k = v.tensor(); }},
    {"mask", [](Call& c, V v) { c.inputs.mask = v.tensor(); }},
    {"kv_lengths", [](Call& c, V v) { c.inputs.kv_lengths = v.tensor(); }},
    {"sinks", [](Call& c, V v) { c.inputs.sinks = v.tensor(); }},
    {"gate", [](Call& c, V v) { c.inputs.gate = v.tensor(); }},
    {"fine_gate", [](Call& c, V v) { c.inputs.fine_gate = v.tensor(); }},
    {"cu_seqlens_q", [](Call& c, V v) { requests(c).cu_seqlens_q = v.tensor(); }},
    {"cu_seqlens_k", [](Call& c, V v) { requests(c).cu_seqlens_k = v.tensor(); }},
    {"k_cache", [](Call& c, V v) { c.inputs.k = v.tensor(); }},
    {"v_cache", [](Call& c, V v) { c.inputs.v = v.tensor(); }},
    {"block_table", [](Call& c, V v) { pages(c).block_table = v.tensor(); }},
    {"k_scale", [](Call& c, V v) { pages(c).k_scale = v.tensor(); }},
    {"v_scale", [](Call& c, V v) { pages(c).v_scale = v.tensor(); }},
    {"block_mask", [](Call& c, V v) { set_blocks(c, PatternFormat::kMask, v); }},
    {"indptr", [](Call& c, V v) { set_blocks(c, PatternFormat::kBsr, v); }},
    {"bits", [](Call& c, V v) { set_blocks(c, PatternFormat::kBits, v); }},
    {"indices", [](Call& c, V v) { pattern(c).indices = v.tensor(); }},
    {"k_summary", [](Call& c, V v) { pattern(c).k_summary = v.tensor(); }},
    {"v_summary", [](Call& c, V v) { pattern(c).v_summary = v.tensor(); }},
});

constexpr auto kOptions = std::to_array<Field>({
    {"quant", [](Call& c, V v) { c.options.quant = to_recipe(v); }},
    {"sparse", [](Call& c, V v) { validate(c.options.sparse.emplace(to_method(v))); }},
    {"layout", [](Call& c, V v) { c.options.layout = kLayouts.parse(v.text()); }},
    {"scale", [](Call& c, V v) { c.options.scale = v.as<double>(); }},
    {"causal", [](Call& c, V v) { c.options.causal = v.as<bool>(); }},
    {"window", [](Call& c, V v) { c.options.window = v.counts<Window, 2>(); }},
    {"softcap", [](Call& c, V v) { c.options.softcap = v.as<double>(); }},
    {"grid", [](Call& c, V v) { c.options.grid = v.counts<Grid, 3>(); }},
    {"backend", [](Call& c, V v) { c.options.backend = kBackends.parse(v.text()); }},
    {"deterministic", [](Call& c, V v) { c.options.deterministic = v.as<bool>(); }},
    {"shares_gpu", [](Call& c, V v) { c.options.shares_gpu = v.as<bool>(); }},
    {"max_q_len", [](Call& c, V v) { requests(c).max_q_len = v.as<std::int64_t>(); }},
    {"max_kv_len", [](Call& c, V v) { requests(c).max_kv_len = v.as<std::int64_t>(); }},
    {"total_kv_len", [](Call& c, V v) { pages(c).total_kv_len = v.as<std::int64_t>(); }},
    {"k_scale", [](Call& c, V v) { pages(c).k_scale = v.as<double>(); }},
    {"v_scale", [](Call& c, V v) { pages(c).v_scale = v.as<double>(); }},
    {"fp8_output", [](Call& c, V v) { pages(c).fp8_output = v.as<bool>(); }},
});

void set_fields(Call& call, std::span<const Field> fields, const nb::dict& given) {
  for (const auto [key, value] : given) {
    const auto name = nb::cast<std::string_view>(key);
    const auto field = std::ranges::find(fields, name, &Field::name);
    if (field == fields.end()) throw Error("the argument " + std::string(name) + " has no binding");
    field->set(call, {name, nb::borrow(value)});
  }
}

}  // namespace

// Each tensor is a DLPack capsule, and its view is valid while the tensor lives.
void bind_call(nb::module_& module) {
  using Arguments = const nb::typed<nb::dict, nb::str, nb::any>&;
  nb::class_<Call>(module, "Call")
      .def("__init__", [](Call* self, Arguments tensors, Arguments options) {
        set_fields(*new (self) Call, kOptions, options);
        set_fields(*self, kTensors, tensors);
      });
}

}  // namespace fovea::python
