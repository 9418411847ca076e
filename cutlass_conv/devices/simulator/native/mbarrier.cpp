#include "mbarrier.h"

#include "lanewise.h"

namespace simulator {
namespace {

constexpr s64 kMostCount = (1 << 20) - 1;
constexpr u64 kInitialised = 1;  // which poison and zeros are not

struct Mbarrier {
  u64 tag : 2;
  u64 phase : 1;
  u64 expected : 20;
  u64 pending : 20;
  s64 bytes : 21;

  void add_bytes(int lane, s64 more) {
    if (std::abs(bytes + more) > kMostCount) {
      fault(lane, "the mbarrier's byte count would be %ld, beyond 2^20 - 1", long(bytes + more));
    }
    bytes += more;
  }
  void advance() {
    if (pending == 0 && bytes == 0) phase ^= 1, pending = expected;
  }
};
static_assert(sizeof(Mbarrier) == 8);

Mbarrier& mbarrier_at(Warp& warp, int lane, u32 operand) {
  return *reinterpret_cast<Mbarrier*>(locate_mbarrier(warp, lane, warp.at(operand)[lane]));
}

// Operands: the address and the count.
void initialise(Warp& warp, const Instruction& in, Mask lanes) {
  each_lane(lanes, [&](int lane) {
    u32 address = warp.at(in.operands[0])[lane], count = warp.at(in.operands[1])[lane];
    if (count < 1 || count > kMostCount) fault(lane, "an mbarrier cannot count %u arrivals", count);
    char* host = locate(warp, lane, Space::kShared, address, 8, 8, Use::kWrite);
    *reinterpret_cast<Mbarrier*>(host) = {kInitialised, 0, count, count, 0};
  });
}

void invalidate(Warp& warp, const Instruction& in, Mask lanes) {
  each_lane(lanes, [&](int lane) { mbarrier_at(warp, lane, in.operands[0]).tag = 0; });
}

// Operands: the state before; the address, the arrivals, and the bytes to expect, which are
// negative for bytes that have come. The mode says whether the arrivals drop out for good.
void update(Warp& warp, const Instruction& in, Mask lanes) {
  each_lane(lanes, [&](int lane) {
    Mbarrier& barrier = mbarrier_at(warp, lane, in.operands[1]);
    u32 arrivals = warp.at(in.operands[2])[lane];
    if (arrivals > barrier.pending) {
      fault(lane, "too many arrivals at an mbarrier: %u come, and its phase has room for %u",
            arrivals, u32(barrier.pending));
    }
    barrier.add_bytes(lane, warp.at<s32>(in.operands[3])[lane]);
    warp.at<u64>(in.operands[0])[lane] = barrier.phase;
    barrier.pending -= arrivals;
    if (in.mode) barrier.expected -= arrivals;
    barrier.advance();
  });
  warp.context->progressed = true;
}

// Copies land only once a thread has found the barrier closed and nothing else is missing, and
// then only until it opens. So a kernel that expects too few bytes reads poison.
void land_transfers(Warp& warp, int lane, Mbarrier& barrier) {
  std::list<Transfer>& transfers = warp.block->transfers;
  for (auto transfer = transfers.begin(); transfer != transfers.end() && barrier.pending == 0;) {
    if (transfer->barrier != reinterpret_cast<char*>(&barrier)) {
      ++transfer;
      continue;
    }
    transfer->complete();
    barrier.add_bytes(lane, -s64(transfer->bytes));
    barrier.advance();
    transfer = transfers.erase(transfer);
    warp.context->progressed = true;
  }
}

// Operands: whether the phase is over; the address and the phase's parity.
void test(Warp& warp, const Instruction& in, Mask lanes) {
  Source<u32> address(warp, in.operands[1]), parity(warp, in.operands[2]);
  Mask over = 0;
  for (Mask left = lanes; left;) {
    int lane = first_lane(left);
    Mask same = left & lanes_where([&](int other) { return address[other] == address[lane]; });
    if (&owner_of(warp, lane, address[lane]) != warp.block) {
      fault(lane, "a thread cannot wait on the mbarrier of another block");
    }
    Mbarrier& barrier = mbarrier_at(warp, lane, in.operands[1]);
    u32 phase = barrier.phase;
    over |= same & lanes_where([&](int other) { return (parity[other] & 1) != phase; });
    if (same & ~over) land_transfers(warp, lane, barrier);
    left &= ~same;
  }
  warp.set_predicate(in.operands[0], over, lanes);
  if (lanes & ~over) warp.yield(&in + 1);
}

// Operands: the result, a shared::cluster address and a rank.
void map_to_block(Warp& warp, const Instruction& in, Mask lanes) {
  Source<u32> address(warp, in.operands[1]), rank(warp, in.operands[2]);
  assign<u32>(warp, in.operands[0], lanes,
              [=](int lane) { return in_block(address[lane], std::min(rank[lane], 254u)); });
}

}  // namespace

char* locate_mbarrier(Warp& warp, int lane, u32 address) {
  char* host = locate(warp, lane, Space::kCluster, address, 8, 8, Use::kRead);
  if (reinterpret_cast<Mbarrier*>(host)->tag != kInitialised) {
    fault(lane, "use of an mbarrier that has not been initialised, at 0x%x", address);
  }
  return host;
}

void define_mbarriers() {
  define("mbarrier.init", initialise);
  define("mbarrier.inval", invalidate);
  define("mbarrier.update", update);
  define("mbarrier.test", test);
  define("mapa.shared::cluster", "u32", map_to_block, {"u32", "u32", "u32"});
}

}  // namespace simulator
