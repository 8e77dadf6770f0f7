// Any little-endian processor: the compiler maps 128-bit vectors to SSE2, NEON or scalars.
#include "ops.h"

namespace tectum {
namespace {

constexpr int kLanes = 4, kTileRows = 4, kTileVectors = 2;
#include "vector_types.h"

inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
#include "emulated.h"

}  // namespace
}  // namespace tectum

#include "build.h"

constinit const tectum::Build tectum::kPortableBuild = make_build("portable");
