// Moves elements between registers and tensors of any dtype: one at a time, or a pack at a time
// in accesses of up to 16 bytes.
#pragma once

#include "cuda/launch.cuh"

namespace torchreparam::cuda {

inline constexpr int kVectorBytes = 16;

template <class T, int kCount>
struct alignas(kCount * sizeof(T) < kVectorBytes ? kCount * sizeof(T) : kVectorBytes) Pack {
  T at[kCount];

  static TR_DEVICE Pack of(T value) {
    Pack same;
#pragma unroll
    for (T& each : same.at) each = value;
    return same;
  }

  template <int kPart>
  TR_DEVICE Pack<T, kPart> part(int first) const {
    Pack<T, kPart> some;
#pragma unroll
    for (int j = 0; j < kPart; ++j) some.at[j] = at[first + j];
    return some;
  }

  template <int kPart>
  TR_DEVICE void set_part(int first, const Pack<T, kPart>& some) {
#pragma unroll
    for (int j = 0; j < kPart; ++j) at[first + j] = some.at[j];
  }
};

// A 16-bit float, from the low half of a word.
TR_DEVICE float widen(uint32_t word, DType dtype) {
  if (dtype == DType::kBFloat16) return math::bit_cast<float>(word << 16);
  return __half2float(__ushort_as_half(uint16_t(word)));
}

// Two 16-bit floats in a word, each to the nearest, with ties to even.
TR_DEVICE uint32_t narrow(float low, float high, DType dtype) {
  if (dtype == DType::kFloat16) return math::bit_cast<uint32_t>(__floats2half2_rn(low, high));
  return math::bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

template <class T>
TR_DEVICE T read(const void* data, DType dtype, int64_t offset) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[offset];
  if (dtype == DType::kFloat64) return static_cast<const double*>(data)[offset];
  return widen(static_cast<const uint16_t*>(data)[offset], dtype);
}

template <class T>
TR_DEVICE void write(void* data, DType dtype, int64_t offset, T value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[offset] = value;
  } else if (dtype == DType::kFloat64) {
    static_cast<double*>(data)[offset] = value;
  } else {
    static_cast<uint16_t*>(data)[offset] = narrow(value, 0, dtype);
  }
}

// Whether a pack of neighbours at this address can move whole: it is aligned, and the dtype is T or
// one of the 16-bit floats that are computed in T.
template <class T, int kCount>
TR_INLINE bool moves_whole(const void* address, DType dtype) {
  const auto bits = reinterpret_cast<uintptr_t>(address);
  if (dtype == kDType<T>) return bits % alignof(Pack<T, kCount>) == 0;
  return sizeof(T) == 4 && size_of(dtype) == 2 && bits % alignof(Pack<uint16_t, kCount>) == 0;
}

// A load in two steps. A thread waits only when it first uses what it has loaded, so it starts all
// its loads before it unpacks any. Until then, 16-bit floats lie in pairs in the pack's first half.
template <class T, int kCount>
TR_DEVICE void start_load(Pack<T, kCount>& to, const void* address, DType dtype) {
  if (sizeof(T) == 8 || size_of(dtype) != 2) {
    to = *static_cast<const Pack<T, kCount>*>(address);
  } else if constexpr (sizeof(T) == 4) {
    const auto pairs = *static_cast<const Pack<float, kCount / 2>*>(address);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) to.at[i] = pairs.at[i];
  }
}

// The same from an address that is aligned only for one element.
template <int kCount>
TR_DEVICE void start_unaligned_load(Pack<float, kCount>& to, const void* address, DType dtype) {
  const auto* const halves = static_cast<const uint16_t*>(address);
#pragma unroll
  for (int i = 0; i < kCount * size_of(dtype) / 4; ++i) {
    to.at[i] = size_of(dtype) == 4
                   ? static_cast<const float*>(address)[i]
                   : math::bit_cast<float>(halves[2 * i] | uint32_t{halves[2 * i + 1]} << 16);
  }
}

template <class T, int kCount>
TR_DEVICE void unpack(Pack<T, kCount>& pack, DType dtype) {
  if constexpr (sizeof(T) == 4) {
    if (size_of(dtype) != 2) return;
#pragma unroll
    for (int i = kCount - 1; i >= 0; --i) {
      pack.at[i] = widen(math::to_bits(pack.at[i / 2]) >> i % 2 * 16, dtype);
    }
  }
}

template <class T, int kCount>
TR_DEVICE void store(void* address, DType dtype, const Pack<T, kCount>& pack) {
  if (sizeof(T) == 8 || size_of(dtype) != 2) {
    *static_cast<Pack<T, kCount>*>(address) = pack;
  } else if constexpr (sizeof(T) == 4) {
    Pack<uint32_t, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      pairs.at[i] = narrow(pack.at[2 * i], pack.at[2 * i + 1], dtype);
    }
    *static_cast<Pack<uint32_t, kCount / 2>*>(address) = pairs;
  }
}

// Calls body(type) with a dtype that is computed in float, as a constant: `decltype(type)::value`.
// Where the functions above are given such a constant, their branches are gone.
template <class Body>
void with_dtype(DType dtype, Body body) {
  if (dtype == DType::kFloat32) body(std::integral_constant<DType, DType::kFloat32>{});
  if (dtype == DType::kFloat16) body(std::integral_constant<DType, DType::kFloat16>{});
  if (dtype == DType::kBFloat16) body(std::integral_constant<DType, DType::kBFloat16>{});
}

}  // namespace torchreparam::cuda
