// The arithmetic of NCCL's reductions, for each of its types.
#pragma once
#include <nccl.h>

#include <algorithm>
#include <bit>
#include <cstdint>

namespace fakegpu {

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) : bits((std::bit_cast<uint32_t>(value) + 0x8000) >> 16) {}
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Call>
auto with_type(ncclDataType_t type, Call call) {
  switch (type) {
    case ncclInt8:
      return call(int8_t());
    case ncclInt32:
      return call(int32_t());
    case ncclUint32:
      return call(uint32_t());
    case ncclInt64:
      return call(int64_t());
    case ncclUint64:
      return call(uint64_t());
    case ncclFloat16:
      return call(_Float16());
    case ncclFloat32:
      return call(float());
    case ncclFloat64:
      return call(double());
    case ncclBfloat16:
      return call(Bfloat16(0));
    default:
      return call(uint8_t());
  }
}

size_t width(ncclDataType_t type) {
  return with_type(type, [](auto each) { return sizeof each; });
}

void reduce(void* result, const void* parts, size_t count, int ranks, ncclDataType_t type, ncclRedOp_t op) {
  with_type(type, [&]<class T>(T) {
    for (size_t at = 0; at < count; at++) {
      T total = ((const T*)parts)[at];
      for (int rank = 1; rank < ranks; rank++) {
        T next = ((const T*)parts)[rank * count + at];
        total = op == ncclProd  ? T(total * next)
                : op == ncclMax ? std::max(total, next)
                : op == ncclMin ? std::min(total, next)
                                : T(total + next);
      }
      ((T*)result)[at] = op == ncclAvg ? T(total / ranks) : total;
    }
  });
}

}  // namespace fakegpu
