// The whole C++ API.
#pragma once

#include "fovea/attention.hpp"
#include "fovea/backward.hpp"
#include "fovea/blocks.hpp"
#include "fovea/errors.hpp"
#include "fovea/info.hpp"
#include "fovea/kv_format.hpp"
#include "fovea/norm_rope.hpp"
#include "fovea/options.hpp"
#include "fovea/parallel.hpp"
#include "fovea/requests.hpp"
#include "fovea/sparse.hpp"
#include "fovea/tensor.hpp"
