#include "cpu/route/route.hpp"
#include "fovea/errors.hpp"

namespace fovea::cpu {

bool find_routes(const detail::ClusterRouter& /*router*/, const TileJob& /*job*/,
                 const Routing& /*routing*/) {
  throw NotImplementedError("TODO");
}

}  // namespace fovea::cpu
