// The one choice of scheme. The heads that a rank computes and the data that it exchanges both
// follow from it.
#include "core/parallel/schedule.hpp"

namespace fovea::parallel {
namespace {

using detail::concat;
using detail::fail;
using detail::PlanData;
using detail::Problem;

void check_shards(const char* name, const Lengths& lengths, int shards, std::int64_t tokens) {
  if (std::ssize(lengths) != shards) {
    fail(name, " has ", lengths.size(), " entries; it needs one for each of the sequence's ",
         shards, " ranks");
  }
  for (const std::int64_t length : lengths) {
    if (length < 0 || length > tokens) {
      fail(name, " is ", detail::Dims(lengths), "; these must be the lengths of the shards");
    }
    tokens -= length;
  }
  if (tokens != 0) fail(name, " is ", detail::Dims(lengths), ", which leaves ", tokens, " tokens");
}

/// The option by which a score depends on its query's position, if there is one.
const char* positional_option(const Problem& problem) {
  if (problem.causal) return "causal";
  return problem.window != Window{} ? "window" : nullptr;
}

Scheme scheme_of(const Mesh& mesh) {
  Scheme scheme{.ulysses = mesh.ulysses > 1 || mesh.shards() == 1};
  if (mesh.context() > 1) scheme.context = mesh.ring > 1 ? Context::kRing : Context::kAttention2d;
  return scheme;
}

/// The most bytes that any rank sends or receives, of Q, K, V and the output in their own type.
std::int64_t busiest(const PlanData& whole, const Sharding& sharding, const Scheme& scheme) {
  std::int64_t most = 0;
  for (int shard = 0; shard < sharding.mesh.shards(); ++shard) {
    const Traffic moved = traffic(whole, sharding, lay_out(whole, sharding, scheme, shard));
    most = std::max({most, moved.sent, moved.received});
  }
  return most;
}

Scheme with_reason(Scheme scheme, std::string reason, bool fallback = false) {
  scheme.reason = std::move(reason);
  scheme.fallback = fallback;
  return scheme;
}

Scheme choose(const PlanData& whole, const Sharding& sharding) {
  const Problem& problem = whole.problem;
  const Scheme own = scheme_of(sharding.mesh);
  const Scheme gather{.context = Context::kAllGather};
  if (sharding.request == Request::kAllGather) {
    return with_reason(gather, "The all-gather was asked for.");
  }
  if (own.context != Context::kNone && is_sparse(problem) && !problem.sparse.means) {
    const char* const method = problem.sparse.name;
    return with_reason(
        {.ulysses = own.ulysses, .context = Context::kAllGather},
        problem.sparse.takes_pattern
            ? concat(method, "'s pattern runs over all keys, so they are gathered.")
            : concat("What ", method,
                     " skips depends on every earlier key, so the keys are gathered."),
        true);
  }
  if (sharding.request == Request::kMesh)
    return with_reason(own, "The mesh's axes were asked for.");
  if (sharding.mesh.shards() == 1) return with_reason({}, "The sequence lies on one rank.");
  if (const char* option = positional_option(problem)) {
    return with_reason(own, concat("With ", option, ", a rank needs the whole sequence."));
  }
  if (is_sparse(problem)) return with_reason(own, "Sparse attention keeps to the mesh's axes.");
  if (sharding.replicated == problem.kv.tokens) {
    return with_reason({}, "Every rank holds all the keys, so nothing is exchanged.");
  }
  const std::int64_t own_bytes = busiest(whole, sharding, own);
  const std::int64_t gather_bytes = busiest(whole, sharding, gather);
  const bool fallback = gather_bytes < own_bytes;
  return with_reason(fallback ? gather : own,
                     concat("The busiest rank would move ", own_bytes, " bytes under ",
                            own.name().c_str(), ", and ", gather_bytes, " under all_gather."),
                     fallback);
}

void check_context(const Problem& problem, const Sharding& sharding, const Scheme& scheme) {
  if (const char* option = positional_option(problem)) {
    fail<NotImplementedError>(option, " is given, but under ", scheme.name().c_str(),
                              " a rank holds only some of the queries; use a mesh whose sequence ",
                              "is sharded by ulysses alone");
  }
  if (problem.sparse.order.by_content()) {
    fail<NotImplementedError>("sparse is ", problem.sparse.name,
                              ", which orders all the queries of ", "a head together, but under ",
                              scheme.name().c_str(), " a rank holds ",
                              "only some; use a mesh whose sequence is sharded by ulysses alone");
  }
  if (!problem.sparse.means) return;
  if (const detail::Sparsity& sparse = problem.sparse; sparse.derives_means()) {
    fail<NotImplementedError>("sparse is ", sparse.name, " with blocks of ",
                              sparse.query_block_size, " queries by ", sparse.key_block_size,
                              " keys, which has no routing ", "under ", scheme.name().c_str(),
                              "; use a mesh whose sequence is sharded by ulysses alone");
  }
  if (sharding.replicated > 0) {
    fail<NotImplementedError>("replicated_k is given, but under ", scheme.name().c_str(), " ",
                              problem.sparse.name, " re-shards every token; put those tokens ",
                              "at the start of the first rank's q, k and v instead");
  }
  if (sharding.q != sharding.kv) {
    fail<NotImplementedError>("q_shards is ", detail::Dims(sharding.q), " and kv_shards is ",
                              detail::Dims(sharding.kv), "; under ", scheme.name().c_str(), " ",
                              problem.sparse.name, " needs them equal");
  }
}

}  // namespace

std::string Scheme::name() const {
  constexpr std::array kNames{"local", "ring", "attn2d", "all_gather"};
  const char* const inner = kNames.at(static_cast<std::size_t>(context));
  if (!ulysses) return inner;
  return context == Context::kNone ? "ulysses" : concat("ulysses+", inner);
}

Schedule schedule(const Plan& whole, const Sharding& sharding, int shard) {
  const PlanData& plan = whole.data();
  const Problem& problem = plan.problem;
  const int shards = count_ranks(sharding.mesh) / sharding.mesh.tp / sharding.mesh.cfg;
  if (shard < 0 || shard >= shards) fail("shard is ", shard, "; it must be 0 to ", shards - 1);
  if (sharding.replicated < 0) fail("replicated is ", sharding.replicated, "; it is a count");
  check_shards("q_shards", sharding.q, shards, problem.q.tokens);
  check_shards("kv_shards", sharding.kv, shards, problem.kv.tokens - sharding.replicated);

  const Scheme scheme = choose(plan, sharding);
  if (scheme.context != Context::kNone) check_context(problem, sharding, scheme);
  Schedule result = lay_out(plan, sharding, scheme, shard);
  if (result.resharded) lay_out_blocks(problem, sharding, result);
  const Traffic moved = traffic(plan, sharding, result);
  result.bytes = moved.sent + moved.extra - (result.prepared ? moved.ring : 0);
  return result;
}

}  // namespace fovea::parallel
