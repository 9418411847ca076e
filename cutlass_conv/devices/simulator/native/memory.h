// From a kernel's addresses to the host's. Every access goes through here and is checked.
#pragma once

#include "machine.h"

namespace simulator {

// `emitter.py` has the same numbers. A generic address holds one in its top byte, which is zero
// for the host addresses that stand for global memory.
enum class Space : u32 { kGlobal, kShared, kLocal, kParam, kConst, kCluster, kGeneric };
constexpr int kWindowShift = 56;
// A shared address from mapa holds one more than the block's rank from this bit up.
constexpr int kRankShift = 24;

enum class Use { kRead, kWrite };

// The host address of `bytes` bytes that one lane uses.
char* locate(Warp& warp, int lane, Space space, u64 address, u64 bytes, u32 alignment, Use use);

// The same for naturally aligned accesses by several lanes. Says whether they all coincide.
bool locate_lanes(Warp& warp, Mask lanes, Space space, u32 operand, s64 offset, u32 bytes, Use use,
                  char** hosts);

// The block whose shared memory a shared::cluster address is in.
Block& owner_of(Warp& warp, int lane, u64 address);

// Where a swizzle of 32, 64 or 128 bytes, for `bits` from 1 to 3, puts the chunk at `address`.
inline u32 swizzled(u32 address, u32 bits) {
  return address ^ (address >> 7 & ((1u << bits) - 1)) << 4;
}

inline u64 address_of(const Warp& warp, int lane, Space space, u32 operand, s64 offset) {
  if (space == Space::kGlobal || space == Space::kGeneric) {
    return warp.at<u64>(operand)[lane] + offset;
  }
  return u32(warp.at(operand)[lane] + offset);
}

}  // namespace simulator
