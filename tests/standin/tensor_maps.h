// The tensor map functions, with the rules that cuda.h gives for them.
#pragma once

#include "call.h"

namespace standin {

// The words of an encoded map. The serial number leads back to the call that encoded it.
enum { kAddress, kFlags, kSerial };
constexpr uint64_t kReadsAhead = 1 << 21;

inline int element_bytes(CUtensorMapDataType type) {
  constexpr int kBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  return unsigned(type) < std::size(kBytes) ? kBytes[type] : 0;
}

inline bool aligned(const void* pointer, int bytes) { return uintptr_t(pointer) % bytes == 0; }

// What both encoders share. `row` is the innermost side of the box.
inline CUresult encode(Call& call, CUtensorMap* map, CUtensorMapDataType type, unsigned rank,
                       void* address, const cuuint64_t* dims, const cuuint64_t* strides,
                       unsigned row, const cuuint32_t* element_strides, int interleave, int swizzle,
                       int l2_promotion, int oob_fill) {
  REQUIRE(current()->major >= 9, NOT_SUPPORTED);
  REQUIRE(aligned(map, 64), INVALID_VALUE);
  REQUIRE(element_bytes(type), INVALID_VALUE);
  REQUIRE(interleave >= 0 && interleave <= 2 && (!interleave || rank >= 3), INVALID_VALUE);
  REQUIRE(swizzle >= 0 && swizzle <= 6 && (interleave != 2 || swizzle == 1), INVALID_VALUE);
  REQUIRE(unsigned(l2_promotion) <= 3 && unsigned(oob_fill) <= 1, INVALID_VALUE);
  REQUIRE(!oob_fill || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16, INVALID_VALUE);
  int grain = interleave == 2 ? 32 : 16, row_bytes = row * element_bytes(type);
  REQUIRE(aligned(address, grain), INVALID_VALUE);
  REQUIRE(interleave || row_bytes % 16 == 0, INVALID_VALUE);
  REQUIRE(interleave || !swizzle || row_bytes <= 16 << std::min(swizzle, 3), INVALID_VALUE);
  for (unsigned i = 0; i < rank; ++i) {
    REQUIRE(dims[i] >= 1 && dims[i] <= 1ull << 32, INVALID_VALUE);
    REQUIRE(element_strides[i] >= 1 && element_strides[i] <= 8, INVALID_VALUE);
    REQUIRE(i == 0 || (strides[i - 1] % grain == 0 && strides[i - 1] < 1ull << 40), INVALID_VALUE);
  }
  call.number("data_type", type);
  call.number("address", intptr_t(address));
  call.list("dims", dims, rank);
  call.list("strides", strides, rank - 1);
  call.list("element_strides", element_strides, rank);
  call.number("interleave", interleave);
  call.number("swizzle", swizzle);
  call.number("l2_promotion", l2_promotion);
  call.number("oob_fill", oob_fill);
  call.number("serial", ++state.tensor_maps);
  const uint64_t words[16] = {uintptr_t(address), kReadsAhead, state.tensor_maps};
  std::memcpy(static_cast<void*>(map), words, sizeof words);
  return CUDA_SUCCESS;
}

inline CUresult TensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                     void* address, const cuuint64_t* dims,
                                     const cuuint64_t* strides, const cuuint32_t* box,
                                     const cuuint32_t* element_strides,
                                     CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                     CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill fill) {
  BEGIN_IN_CONTEXT("cuTensorMapEncodeTiled");
  REQUIRE(rank >= 1 && rank <= 5, INVALID_VALUE);
  for (unsigned i = 0; i < rank; ++i) REQUIRE(box[i] >= 1 && box[i] <= 256, INVALID_VALUE);
  call.list("box", box, rank);
  return encode(call, map, type, rank, address, dims, strides, box[0], element_strides, interleave,
                swizzle, l2, fill);
}

inline CUresult TensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                      void* address, const cuuint64_t* dims,
                                      const cuuint64_t* strides, const int* lower, const int* upper,
                                      cuuint32_t channels, cuuint32_t pixels,
                                      const cuuint32_t* element_strides,
                                      CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                      CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill fill) {
  BEGIN_IN_CONTEXT("cuTensorMapEncodeIm2col");
  REQUIRE(rank >= 3 && rank <= 5, INVALID_VALUE);
  REQUIRE(channels >= 1 && channels <= 256 && pixels >= 1 && pixels <= 1024, INVALID_VALUE);
  int reach = rank == 3 ? 32768 : rank == 4 ? 128 : 16;
  for (unsigned i = 0; i < rank - 2; ++i) {
    REQUIRE(lower[i] >= -reach && lower[i] < reach, INVALID_VALUE);
    REQUIRE(upper[i] >= -reach && upper[i] < reach, INVALID_VALUE);
    REQUIRE(int64_t(dims[i + 1]) + upper[i] > lower[i], INVALID_VALUE);
  }
  const cuuint32_t box[] = {channels, pixels};
  call.list("box", box, 2);
  call.list("lower_corner", lower, rank - 2);
  call.list("upper_corner", upper, rank - 2);
  return encode(call, map, type, rank, address, dims, strides, channels, element_strides,
                interleave, swizzle, l2, fill);
}

inline CUresult TensorMapReplaceAddress(CUtensorMap* map, void* address) {
  BEGIN_IN_CONTEXT("cuTensorMapReplaceAddress");
  REQUIRE(aligned(map, 64), INVALID_VALUE);
  REQUIRE(aligned(address, 16), INVALID_VALUE);
  REQUIRE(map->opaque[kSerial] >= 1 && map->opaque[kSerial] <= state.tensor_maps, INVALID_VALUE);
  map->opaque[kAddress] = uintptr_t(address);
  return CUDA_SUCCESS;
}

}  // namespace standin
