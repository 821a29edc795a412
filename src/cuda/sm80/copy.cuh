// Copies of whole blocks into shared memory, shared out over a thread block.
#pragma once

#include "cuda/attend/fragment.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace fovea::cuda::sm80 {

constexpr int kThreads = 4 * kWarp;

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

/// Where the thread's first unit lies in a block's panels.
FOVEA_INLINE unsigned own_unit() {
  const unsigned thread = thread_index();
  return thread / 8 * 128 + (thread ^ thread / 8) % 8 * 16;
}

/// Copies 64 tokens of a 16-bit tensor into swizzled panels, 16 at a time.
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
  const unsigned own = shared_address(to) + own_unit();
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

/// The same for tokens that each lie at an `offset(token)` of their own. E4M3 ones fill half of
/// each unit, until `widen_tokens`.
template <int D, class Offset, class Real>
FOVEA_INLINE void gather_tokens(std::uint8_t* to, const View& view, Offset offset, int channels,
                                Real real) {
  constexpr int kRows = kThreads / 8;
  const int row = static_cast<int>(thread_index() / 8);
  const int channel = static_cast<int>(thread_index() % 8 * 8);
  const unsigned own = shared_address(to) + own_unit();
  each_index<kBlock / kRows>([&]<int Pass>() {
    const std::int64_t first = offset(Pass * kRows + row) + channel;
    const int room = real(Pass * kRows + row) ? channels - channel : 0;
    each_index<D / 64>([&]<int Panel>() {
      constexpr int kTo = (Panel * kBlock + Pass * kRows) * 128;
      if (view.dtype == DType::kFloat8E4M3) {
        copy_half_unit<kTo, Panel * 64>(own, static_cast<const std::uint8_t*>(view.data) + first,
                                        Panel * 64 < room);
      } else {
        copy_unit<kTo, Panel * 128>(own, static_cast<const std::uint16_t*>(view.data) + first,
                                    Panel * 64 < room);
      }
    });
  });
}

/// Each thread widens the units that it copied itself, so it need not wait for the others.
template <class T, int Bytes>
FOVEA_INLINE void widen_tokens(std::uint8_t* blocks) {
  std::uint8_t* own = blocks + own_unit();
#pragma unroll 8
  for (int pass = 0; pass < Bytes; pass += kThreads * 16) {
    const uint2 bytes = *reinterpret_cast<const uint2*>(own + pass);
    *reinterpret_cast<uint4*>(own + pass) = widen_eight<T>(bytes.x, bytes.y);
  }
}

}  // namespace fovea::cuda::sm80
