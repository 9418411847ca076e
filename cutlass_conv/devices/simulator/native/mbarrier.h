// The barriers that live in shared memory, and count bytes as well as arrivals.
#pragma once

#include "memory.h"

namespace simulator {

// The host address of the mbarrier at a shared::cluster address, which must have been initialised.
char* locate_mbarrier(Warp& warp, int lane, u32 address);

// The same offset as a shared::cluster address, in another block of the cluster.
inline u32 in_block(u32 address, u32 rank) {
  return (address & ((1u << kRankShift) - 1)) | (rank + 1) << kRankShift;
}

}  // namespace simulator
