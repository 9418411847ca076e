// Barriers of a warp, a block and a cluster, and the block's pool of registers.
#include "lanewise.h"

namespace simulator {
namespace {

void release_warp_barriers(Warp& warp) {
  Mask absent = warp.alive;
  for (const Path& path : warp.paths) {
    if (path.state == State::kAtWarpBarrier) absent &= ~path.lanes;
  }
  bool released = false;
  for (Path& path : warp.paths) {
    if (path.state != State::kAtWarpBarrier || (path.awaited & absent)) continue;
    path.state = State::kReady;
    released = true;
  }
  if (released) warp.scatter();
}

// As in hardware, a warp counts for 32 threads once all its live lanes have come.
void advance_barrier(Warp& arriving, u32 number) {
  Block& block = *arriving.block;
  Barrier& barrier = block.barriers[number];
  Mask& gathered = barrier.gathered[arriving.index];
  if (gathered && !(arriving.alive & ~gathered)) {
    gathered = 0;
    barrier.arrived += kLanes;
    barrier.warps |= 1u << arriving.index;
  }
  u32 expected = barrier.expected ? barrier.expected : block.live_warps * kLanes;
  if (barrier.arrived == 0 || barrier.arrived < expected) return;
  each_lane(barrier.warps, [&](int index) {
    Warp& warp = block.warps[index];
    bool released = false;
    for (Path& path : warp.paths) {
      if (path.state != State::kAtBarrier || path.awaited != number) continue;
      path.state = State::kReady;
      released = true;
    }
    if (!released) return;
    warp.votes = barrier.votes, warp.voters = barrier.voters;
    warp.scatter();
  });
  barrier.arrived = barrier.votes = barrier.voters = barrier.warps = 0;
}

void advance_cluster_barrier(Cluster& cluster) {
  for (const Warp* warp : cluster.order) {
    if (warp->alive & ~warp->cluster_arrived) return;
  }
  for (Warp* warp : cluster.order) {
    warp->cluster_released |= warp->cluster_arrived;
    warp->cluster_arrived = 0;
    warp->context->progressed = true;
  }
}

// Its shared memory goes to the next block.
void check_nothing_in_flight(const Block& block) {
  if (!block.transfers.empty()) fault(0, "the block exits with a bulk copy into it in flight");
  for (const Warp& warp : block.warps) {
    if (!warp.bulk_stores.empty()) fault(0, "the block exits before a bulk store has read from it");
  }
}

// Operands: the barrier, the number of threads or zero for all, and a vote.
template <bool kWaits>
void named_barrier(Warp& warp, const Instruction& in, Mask lanes) {
  int lane = first_lane(lanes);
  u32 number = warp.at(in.operands[0])[lane], threads = warp.at(in.operands[1])[lane];
  if (number >= kNamedBarriers || threads % kLanes) {
    fault(lane, "barrier %u for %u threads: there are 16, for whole warps", number, threads);
  }
  arrive_at_barrier(warp, number, threads, kWaits, warp.predicate(in.operands[2]));
}

template <class T, class F>
void define_tally(const char* name, F) {
  define(name, [](Warp& warp, const Instruction& in, Mask lanes) {
    T value = F()(warp.votes, warp.voters);
    assign<T>(warp, in.operands[0], lanes, [=](int) { return value; });
  });
}

void warp_barrier(Warp& warp, const Instruction& in, Mask lanes) {
  Source<u32> members(warp, in.operands[0]);
  while (lanes) {
    Mask awaited = members[first_lane(lanes)];
    Mask group = lanes & lanes_where([=](int lane) { return members[lane] == awaited; });
    if (group & ~awaited) {
      fault(first_lane(group & ~awaited), "the thread is not in its own member mask 0x%08x",
            awaited);
    }
    warp.park(group, &in + 1, State::kAtWarpBarrier, awaited);
    lanes &= ~group;
  }
  release_warp_barriers(warp);
}

void cluster_arrive(Warp& warp, const Instruction&, Mask lanes) {
  if (Mask again = lanes & (warp.cluster_arrived | warp.cluster_released)) {
    fault(first_lane(again), "second arrival at the cluster's barrier with no wait between");
  }
  warp.cluster_arrived |= lanes;
  advance_cluster_barrier(*warp.block->cluster);
}

void cluster_wait(Warp& warp, const Instruction& in, Mask lanes) {
  if (lanes & ~warp.cluster_released) return warp.yield(&in);
  warp.cluster_released &= ~lanes;
}

// A warp that asks for more registers than others have given up waits, for ever if need be.
template <bool kGrows>
void set_registers(Warp& warp, const Instruction& in, Mask lanes) {
  if (!warp.converge_whole(in)) return;
  s64 wanted = in.immediate, more = wanted - warp.registers;
  if (wanted < 24 || wanted > 256 || wanted % 8 || (kGrows ? more < 0 : more > 0)) {
    fault(first_lane(lanes), "setmaxnreg cannot %s %u registers to %d", kGrows ? "raise" : "lower",
          warp.registers, int(wanted));
  }
  if (more > warp.block->spare_registers) return warp.yield(&in);
  warp.block->spare_registers -= more;
  warp.registers = wanted;
  warp.context->progressed = true;
}

}  // namespace

void arrive_at_barrier(Warp& warp, u32 number, u32 threads, bool waits, Mask votes) {
  Barrier& barrier = warp.block->barriers[number];
  auto total = [&](u32 count) { return count ? count : u32(warp.block->warps.size()) * kLanes; };
  if (barrier.arrived && total(barrier.expected) != total(threads)) {
    fault(first_lane(warp.active), "barrier %u is in use for %u threads, not %u", number,
          total(barrier.expected), total(threads));
  }
  barrier.expected = threads;
  barrier.gathered[warp.index] |= warp.active;
  barrier.votes += count_lanes(votes & warp.active);
  barrier.voters += count_lanes(warp.active);
  if (waits) warp.park(warp.active, warp.next, State::kAtBarrier, number);
  advance_barrier(warp, number);
  // Otherwise the last warp to arrive would always be the first to go on.
  if (!waits || (warp.context->launch.shuffled && warp.block->cluster->random() % 2)) return;
  for (Path& path : warp.paths) {
    if (path.state == State::kReady && path.next == warp.next) path.state = State::kYielded;
  }
}

void release_after_exit(Warp& warp) {
  Block& block = *warp.block;
  if (warp.alive) {
    release_warp_barriers(warp);
  } else if (--block.live_warps == 0) {
    --block.cluster->live_blocks;
    check_nothing_in_flight(block);
  }
  for (u32 number = 0; number < kNamedBarriers; ++number) {
    const Barrier& barrier = block.barriers[number];
    if (barrier.arrived || barrier.gathered[warp.index]) advance_barrier(warp, number);
  }
  advance_cluster_barrier(*block.cluster);
}

void define_barriers() {
  define("barrier.sync", named_barrier<true>);
  define("barrier.arrive", named_barrier<false>);
  define_tally<u32>("tally.popc.u32", [](u32 votes, u32) { return votes; });
  define_tally<bool>("tally.and.pred", [](u32 votes, u32 voters) { return votes == voters; });
  define_tally<bool>("tally.or.pred", [](u32 votes, u32) { return votes != 0; });
  define("bar.warp.sync", warp_barrier);
  define("barrier.cluster.arrive", cluster_arrive);
  define("barrier.cluster.wait", cluster_wait);
  define("setmaxnreg.inc.sync.aligned.u32", set_registers<true>);
  define("setmaxnreg.dec.sync.aligned.u32", set_registers<false>);
}

}  // namespace simulator
