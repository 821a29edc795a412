#include "bindings.hpp"

namespace fovea::python {
namespace {

using namespace parallel;

constexpr Names<Axis, 7> kAxes{"axis",
                               {"cfg", "tp", "sequence", "context", "row", "column", "ulysses"}};
constexpr Names<Request, 3> kRequests{"scheme", {"auto", "mesh", "all_gather"}};
constexpr Names<Context, 4> kContexts{"context", {"none", "ring", "attn2d", "all_gather"}};

nb::bytes to_bytes(const Lengths& values) {
  return nb::bytes(values.data(), values.size() * sizeof(Lengths::value_type));
}

}  // namespace

void bind_parallel(nb::module_& module) {
  nb::class_<Mesh>(module, "Mesh")
      .def("__init__",
           [](Mesh* self, const std::array<int, 6>& sizes, int ranks) {
             const Mesh mesh{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]};
             validate(mesh, ranks);
             new (self) Mesh(mesh);
           })
      .def("group", [](const Mesh& mesh, std::string_view axis, int rank) {
        return group(mesh, kAxes.parse(axis), rank);
      });

  nb::class_<Range>(module, "Range").def_ro("start", &Range::start).def_ro("stop", &Range::stop);
  nb::class_<HeadShares>(module, "HeadShares")
      .def_ro("q", &HeadShares::q)
      .def_ro("kv", &HeadShares::kv);
  module.def("deal_heads", &deal_heads);
  module.def("head_runs", [](const std::vector<Range>& shares) {
    std::vector<std::array<std::int64_t, 4>> runs;
    for (const HeadRun& run : head_runs(shares)) {
      runs.push_back({run.members, run.first, run.heads, run.step});
    }
    return runs;
  });

  using S = const Schedule&;
  nb::class_<Schedule>(module, "Schedule")
      .def("__init__",
           [](Schedule* self, const Plan& whole, const Mesh& mesh, const Lengths& q,
              const Lengths& kv, std::int64_t replicated, bool return_lse, std::string_view scheme,
              int shard) {
             const Sharding sharding{mesh, q, kv, replicated, return_lse, kRequests.parse(scheme)};
             new (self) Schedule(schedule(whole, sharding, shard));
           })
      .def_prop_ro("name", [](S s) { return s.scheme.name(); })
      .def_prop_ro("reason", [](S s) { return s.scheme.reason; })
      .def_prop_ro("fallback", [](S s) { return s.scheme.fallback; })
      .def_prop_ro("ulysses", [](S s) { return s.scheme.ulysses; })
      .def_prop_ro("context", [](S s) { return kContexts.name(s.scheme.context); })
      .def_ro("fused", &Schedule::fused)
      .def_ro("prepared", &Schedule::prepared)
      .def_ro("resharded", &Schedule::resharded)
      .def_ro("routed", &Schedule::routed)
      .def_ro("member", &Schedule::member)
      .def_ro("heads", &Schedule::heads)
      .def_ro("q_tokens", &Schedule::q_tokens)
      .def_ro("kv_tokens", &Schedule::kv_tokens)
      .def_ro("place", &Schedule::place)
      .def_ro("q_spans", &Schedule::q_spans)
      .def_ro("kv_spans", &Schedule::kv_spans)
      .def_ro("q_sources", &Schedule::q_sources)
      .def_ro("kv_sources", &Schedule::kv_sources)
      .def_ro("rows", &Schedule::rows)
      .def_ro("replicated", &Schedule::replicated)
      .def_prop_ro("reordered", [](S s) { return !s.blocks.tokens.empty(); })
      .def_prop_ro("sent", [](S s) { return s.reshard.sent; })
      .def_prop_ro("received", [](S s) { return s.reshard.received; })
      .def_prop_ro("picks", [](S s) { return to_bytes(s.reshard.picks); })
      .def_prop_ro("places", [](S s) { return to_bytes(s.reshard.places); })
      .def_prop_ro("slot_tokens", [](S s) { return to_bytes(s.blocks.tokens); })
      .def_prop_ro("token_blocks", [](S s) { return to_bytes(s.blocks.of_tokens); })
      .def_ro("nbytes", &Schedule::bytes);
}

}  // namespace fovea::python
