#include "cpu/tile.h"

namespace torchreparam::cpu {
namespace {

using math::Doubles;
using math::Floats;
using math::Halves;
using math::Words;

// Rows shorter than this are walked column by column, so that the inner loop is the long one.
constexpr int kShortRow = 8;

TR_INLINE Floats from_bfloat16(Halves x) { return Floats(math::widen(x) << 16); }

// Rounds to nearest, ties to even.
TR_INLINE Halves to_bfloat16(Floats x) {
  const Words rounded = (Words(x) + 0x7FFF + (Words(x) >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Words{} + 0x7FC0, Halves);
}

template <class From, class Function>
void convert_with(const void* from, void* to, int count, Function function) {
  using To = decltype(function(From{}));
  constexpr int kCount = sizeof(From) / sizeof(From{}[0]);
  for (int64_t i = 0; i < round_up(count, kPad) / kCount; ++i) {
    store(static_cast<char*>(to) + i * sizeof(To),
          function(load<From>(static_cast<const char*>(from) + i * sizeof(From))));
  }
}

struct Steps {
  int64_t row, column;
};

template <class E>
void copy_rectangle(const E* from, Steps from_steps, E* to, Steps to_steps, int64_t rows,
                    int64_t columns) {
  using Chunk = Vector<E, kShortRow>;
  if (columns >= kShortRow && to_steps.column == 1 && from_steps.column <= 1) {
    for (int64_t row = 0; row < rows; ++row, from += from_steps.row, to += to_steps.row) {
      const int64_t last = columns - kShortRow;  // the last chunk overlaps the one before
      if (from_steps.column == 0) {
        const Chunk same = Chunk{} + load<E>(from);
        for (int64_t i = 0; i < last; i += kShortRow) store(to + i, same);
        store(to + last, same);
      } else {
        for (int64_t i = 0; i < last; i += kShortRow) memcpy(to + i, from + i, sizeof(Chunk));
        memcpy(to + last, from + last, sizeof(Chunk));
      }
    }
    return;
  }
  if (columns < kShortRow && rows > columns) {
    std::swap(rows, columns);
    std::swap(from_steps.row, from_steps.column);
    std::swap(to_steps.row, to_steps.column);
  }
  for (int64_t row = 0; row < rows; ++row, from += from_steps.row, to += to_steps.row) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < columns; ++i) {
      store(to + i * to_steps.column, load<E>(from + i * from_steps.column));
    }
  }
}

// Copies between a tile and a tensor of the same dtype, whichever that is.
template <bool kIntoTile>
void copy_elements(void* tile, void* data, DType dtype, const Layout& layout, int64_t position,
                   int count) {
  const auto copy_as = [&](auto element) {
    using E = decltype(element);
    layout.for_each_rectangle(
        position, count, [&](int64_t offset, int64_t done, int64_t rows, int64_t columns) {
          E *dense = static_cast<E*>(tile) + done, *strided = static_cast<E*>(data) + offset;
          const Steps dense_steps{columns, 1}, steps{layout.strides[1], layout.strides[0]};
          if constexpr (kIntoTile) {
            copy_rectangle(strided, steps, dense, dense_steps, rows, columns);
          } else {
            copy_rectangle(dense, dense_steps, strided, steps, rows, columns);
          }
        });
  };
  if (size_of(dtype) == 2) return copy_as(uint16_t{});
  if (size_of(dtype) == 4) return copy_as(uint32_t{});
  copy_as(uint64_t{});
}

// The order is the same for every lane type. Where the terms cancel, another would give other
// digits.
template <class T>
TR_INLINE double sum_row(const T* row, int64_t count) {
  constexpr int kStep = kLanes<Doubles>, kWidth = 8, kVectors = kWidth / kStep;
  Doubles even[kVectors] = {}, odd[kVectors] = {};
  const auto add = [&](Doubles* chains, int64_t first) {
    TR_UNROLL
    for (int j = 0; j < kVectors; ++j) chains[j] += load_wide(row + first + j * kStep);
  };
  int64_t i = 0;
  for (; i + 2 * kWidth <= count; i += 2 * kWidth) add(even, i), add(odd, i + kWidth);
  if (i + kWidth <= count) add(even, i), i += kWidth;
  TR_UNROLL
  for (int j = 0; j < kVectors; ++j) even[j] += odd[j];
  const auto pair = [&](int k) {
    return even[k / kStep][k % kStep] + even[(k + 4) / kStep][(k + 4) % kStep];
  };
  double sum = (pair(0) + pair(2)) + (pair(1) + pair(3));
  for (; i < count; ++i) sum += row[i];
  return sum;
}

template <class T>
TR_INLINE void add_row(const T* row, double* sums, int64_t count) {
  constexpr int kStep = kLanes<Doubles>;
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + kStep <= count; i += kStep) store(sums + i, load_wide(sums + i) + load_wide(row + i));
  for (; i < count; ++i) sums[i] += row[i];
}

// Rows that share their sums are added in registers, and the sums are touched once.
template <class T>
void add_rows(const T* from, double* sums, int64_t rows, int64_t columns) {
  constexpr int kStep = kLanes<Doubles>, kChains = 4;
  int64_t i = 0;
  for (; i + kChains * kStep <= columns; i += kChains * kStep) {
    Doubles chains[kChains];
    TR_UNROLL
    for (int j = 0; j < kChains; ++j) chains[j] = load_wide(sums + i + j * kStep);
    for (int64_t row = 0; row < rows; ++row) {
      TR_UNROLL
      for (int j = 0; j < kChains; ++j)
        chains[j] += load_wide(from + row * columns + i + j * kStep);
    }
    TR_UNROLL
    for (int j = 0; j < kChains; ++j) store(sums + i + j * kStep, chains[j]);
  }
  for (int64_t row = 0; i < columns && row < rows; ++row) {
    add_row(from + row * columns + i, sums + i, columns - i);
  }
}

template <class T>
void add_column(const T* column, int64_t step, double* sums, int64_t sum_step, int64_t count) {
  if (sum_step != 0) {
    for (int64_t i = 0; i < count; ++i) sums[i * sum_step] += column[i * step];
    return;
  }
  double partial[4] = {};  // four chains, for the latency of an addition
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
#pragma GCC unroll 4
    for (int chain = 0; chain < 4; ++chain) partial[chain] += column[(i + chain) * step];
  }
  for (; i < count; ++i) partial[0] += column[i * step];
  *sums += (partial[0] + partial[1]) + (partial[2] + partial[3]);
}

}  // namespace

Layout::Layout(int box_dims, const int64_t* extents, const int64_t* box_strides) : dims(0) {
  for (int dim = 0; dim < box_dims; ++dim) {
    if (extents[dim] == 1) continue;
    if (dims > 0 && box_strides[dim] == strides[dims - 1] * sizes[dims - 1]) {
      sizes[dims - 1] *= extents[dim];
    } else {
      sizes[dims] = extents[dim];
      strides[dims++] = box_strides[dim];
    }
  }
  for (; dims < 2; ++dims) {
    sizes[dims] = 1;
    strides[dims] = 0;
  }
}

void convert(const void* from, DType from_dtype, void* to, DType to_dtype, int count) {
  using FewFloats = Vector<float, kLanes<Doubles>>;
  if (from_dtype != DType::kFloat32 && to_dtype != DType::kFloat32) {
    float between[kTile];
    convert(from, from_dtype, between, DType::kFloat32, count);
    convert(between, DType::kFloat32, to, to_dtype, count);
  } else if (from_dtype == DType::kFloat16) {
    convert_with<Halves>(from, to, count, [](Halves x) { return math::from_float16(x); });
  } else if (from_dtype == DType::kBFloat16) {
    convert_with<Halves>(from, to, count, [](Halves x) { return from_bfloat16(x); });
  } else if (from_dtype == DType::kFloat64) {
    convert_with<Doubles>(from, to, count,
                          [](Doubles x) { return __builtin_convertvector(x, FewFloats); });
  } else if (to_dtype == DType::kFloat16) {
    convert_with<Floats>(from, to, count, [](Floats x) { return math::to_float16(x); });
  } else if (to_dtype == DType::kBFloat16) {
    convert_with<Floats>(from, to, count, [](Floats x) { return to_bfloat16(x); });
  } else {
    convert_with<FewFloats>(from, to, count, [](FewFloats x) { return math::widen(x); });
  }
}

template <class T>
const T* read_tile(void* data, DType dtype, const Layout& layout, int64_t position, int count,
                   T* buffer) {
  alignas(64) double raw[kTile];
  const int64_t offset = count % kPad == 0 ? layout.contiguous_offset(position, count) : -1;
  if (offset >= 0 && dtype == kDType<T>) return static_cast<const T*>(data) + offset;
  void* dense = dtype == kDType<T> ? static_cast<void*>(buffer) : raw;
  if (offset >= 0) {
    dense = advance(data, offset, dtype);
  } else {
    copy_elements<true>(dense, data, dtype, layout, position, count);
    std::fill(advance(dense, count, dtype), advance(dense, round_up(count, kPad), dtype), 0);
  }
  if (dtype != kDType<T>) convert(dense, dtype, buffer, kDType<T>, count);
  return buffer;
}

template <class T>
void write_tile(const T* tile, void* data, DType dtype, const Layout& layout, int64_t position,
                int count) {
  alignas(64) double raw[kTile];
  void* dense = const_cast<T*>(tile);
  if (dtype != kDType<T>) {
    const int64_t offset = count % kPad == 0 ? layout.contiguous_offset(position, count) : -1;
    if (offset >= 0) return convert(tile, kDType<T>, advance(data, offset, dtype), dtype, count);
    convert(tile, kDType<T>, dense = raw, dtype, count);
  }
  copy_elements<false>(dense, data, dtype, layout, position, count);
}

template <class T>
void add_tile(const T* tile, double* sums, const Layout& layout, int64_t position, int count) {
  const Steps steps{layout.strides[1], layout.strides[0]};
  layout.for_each_rectangle(
      position, count, [&](int64_t offset, int64_t done, int64_t rows, int64_t columns) {
        const T* from = tile + done;
        double* to = sums + offset;
        if (columns < kShortRow) {
          for (int64_t i = 0; i < columns; ++i) {
            add_column(from + i, columns, to + i * steps.column, steps.row, rows);
          }
        } else if (steps.row == 0 && steps.column == 1) {
          add_rows(from, to, rows, columns);
        } else if (steps.column == 0) {
          for (int64_t i = 0; i < rows; ++i)
            to[i * steps.row] += sum_row(from + i * columns, columns);
        } else {
          for (int64_t i = 0; i < rows; ++i)
            add_row(from + i * columns, to + i * steps.row, columns);
        }
      });
}

template const float* read_tile(void*, DType, const Layout&, int64_t, int, float*);
template const double* read_tile(void*, DType, const Layout&, int64_t, int, double*);
template void write_tile(const float*, void*, DType, const Layout&, int64_t, int);
template void write_tile(const double*, void*, DType, const Layout&, int64_t, int);
template void add_tile(const float*, double*, const Layout&, int64_t, int);
template void add_tile(const double*, double*, const Layout&, int64_t, int);

}  // namespace torchreparam::cpu
