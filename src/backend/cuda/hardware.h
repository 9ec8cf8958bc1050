#pragma once

namespace bellows::cuda {

inline constexpr int kWarp = 32;

/// The most shared memory that a block can have on every supported card.
inline constexpr int kPortableSharedBytes = 99 * 1024;

}  // namespace bellows::cuda
