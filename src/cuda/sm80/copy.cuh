// Copies of whole blocks into shared memory, shared out over a thread block.
#pragma once

#include <utility>

#include "cuda/attend/fragment.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace fovea::cuda::sm80 {

constexpr int kThreads = 4 * kWarp;

/// Calls `use.operator()<I>()` for each I below `N`.
template <int N, class Use>
FOVEA_INLINE void each_index(Use use) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (use.template operator()<I>(), ...);
  }(std::make_integer_sequence<int, N>{});
}

template <int Bytes>
FOVEA_INLINE void copy_bytes(void* to, const void* from) {
  constexpr int kPass = kThreads * 16;
  const unsigned own = thread_index() * 16;
  each_index<ceil_div(Bytes, kPass)>([&]<int I>() {
    if ((I + 1) * kPass > Bytes && I * kPass + own >= Bytes) return;
    copy_unit<I * kPass, I * kPass>(shared_address(to) + own,
                                    static_cast<const std::uint8_t*>(from) + own);
  });
}

/// Copies 64 tokens of a 16-bit tensor into swizzled panels, 16 at a time: no page is smaller.
/// `offset` is that of the first, and `advance(token)` says how far on from the 16 before it a
/// token lies. A token that is not `real`, and the channels from `channels` on, become zeros.
template <int D, class Advance, class Real>
FOVEA_INLINE void copy_tokens(std::uint8_t* to, const View& view, std::int64_t offset,
                              Advance advance, int channels, Real real) {
  constexpr int kRows = kThreads / 8;
  const unsigned thread = thread_index();
  const int row = static_cast<int>(thread / 8);
  const int channel = static_cast<int>(thread % 8 * 8);
  const auto* from =
      static_cast<const std::uint16_t*>(view.data) + offset + row * view.token_stride + channel;
  const unsigned own = shared_address(to) + thread / 8 * 128 + (thread ^ thread / 8) % 8 * 16;
  each_index<kBlock / kRows>([&]<int Pass>() {
    if (Pass > 0) from += advance(Pass * kRows);
    const bool wanted = real(Pass * kRows + row);
    each_index<D / 64>([&]<int Panel>() {
      copy_unit<(Panel * kBlock + Pass * kRows) * 128, Panel * 128>(
          own, from, wanted && channel + Panel * 64 < channels);
    });
  });
}

/// The same for tokens that follow one another.
template <int D, class Real>
FOVEA_INLINE void copy_tokens(std::uint8_t* to, const View& view, std::int64_t offset, int channels,
                              Real real) {
  const auto advance = [&](int /*token*/) { return kThreads / 8 * view.token_stride; };
  copy_tokens<D>(to, view, offset, advance, channels, real);
}

}  // namespace fovea::cuda::sm80
