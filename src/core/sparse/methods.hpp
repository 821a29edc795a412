// The sparse methods. Each has a file in this folder that defines its two functions, and a member
// of `Sparse` that lacks them does not compile.
#pragma once

#include "core/call.hpp"

namespace fovea::detail {

/// For messages: all the methods, and those that `pool` and `select` take.
constexpr const char* kMethodNames = "Vsa, Sla, Sol, Clustered, SkipSoftmax or BlockSparse";
constexpr const char* kPoolingMethodNames = "Vsa or Sol";

/// The call that a method is fitted to, and the checks that several methods share. The shapes,
/// masks and recipe of `problem` have been checked.
struct Planner {
  const Problem& problem;
  const Call& call;
  const Options& options;
  /// The method's name.
  const char* method = "";

  /// Refuses a window, sinks and a cap on the scores.
  void check_no_modifiers() const;
  void check_no_cap() const;
  /// `why` completes "it needs as many queries as keys, since".
  void check_self_attention(const char* why) const;
  /// A block's mean has no meaning if its queries see different parts of it.
  void check_poolable() const;
  void check_key_mask_only() const;
  void check_no_padding() const;
  /// For a method, as `mode` describes it, whose queries see only some keys. See `kPaddingBias`.
  void check_no_rounded_padding(const char* mode) const;
  /// The call's grid, which must hold all tokens but `others`. `user` is what needs it, and `where`
  /// says where its tokens lie if there are others. An empty one has no sides.
  [[nodiscard]] Box grid(const char* user, std::int64_t others, const char* where) const;
  /// A curve through a grid that holds every token outside `fixed`.
  [[nodiscard]] Ordering ordering(Ordering::Kind kind, const char* user, TokenRange fixed) const;
};

/// Refuses a share of blocks that is not 0 to 1.
void check_sparsity(const char* name, double sparsity, const char* blocks);

/// Checks a method's settings, and says what it needs whatever the call.
Sparsity declare(const Vsa& vsa);
Sparsity declare(const Sla& sla);
Sparsity declare(const Sol& sol);
Sparsity declare(const Clustered& clustered);
Sparsity declare(const SkipSoftmax& skip);
Sparsity declare(const BlockSparse& mode);

/// Checks that the method can compute a call, and adds the needs that depend on it.
void fit(const Vsa& vsa, const Planner& planner, Sparsity& needs);
void fit(const Sla& sla, const Planner& planner, Sparsity& needs);
void fit(const Sol& sol, const Planner& planner, Sparsity& needs);
void fit(const Clustered& clustered, const Planner& planner, Sparsity& needs);
void fit(const SkipSoftmax& skip, const Planner& planner, Sparsity& needs);
void fit(const BlockSparse& mode, const Planner& planner, Sparsity& needs);

/// The `declare` of the method that `options` name, or dense attention.
Sparsity declared(const Options& options);
/// Declares and fits that method.
Sparsity plan_sparsity(const Problem& problem, const Call& call, const Options& options);

}  // namespace fovea::detail
