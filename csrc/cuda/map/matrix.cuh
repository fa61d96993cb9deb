// The kernel for a map of one or two dimensions that is computed in float: flat arrays, the halves
// of a chunk, events, and broadcasts over rows or columns. See matrix_plan.cuh.
#pragma once

#include "cuda/map/matrix_sums.cuh"

namespace torchreparam::cuda {
namespace {

// Where a thread's pack starts.
struct Place {
  uint32_t row, column;

  TR_DEVICE char* in(const Array& side, DType dtype) const {
    const uint32_t offset = row * side.row_stride + column;
    return static_cast<char*>(side.data) + uint64_t{offset} * size_of(dtype);
  }
};

// Four elements, and the place of the next.
struct Loaded {
  Pack<float, 4> values;
  Place next;
};

// These two are called, not inlined, so that each pass's kernel stays short. They take four
// elements at a time, for the sake of the registers.
TR_NOINLINE Loaded load_otherwise(Place place, Array array, bool is_whole, uint32_t columns) {
  Pack<float, 4> values;
  const DType dtype = array.dtype;
  if (is_whole) {
    start_load(values, place.in(array, dtype), dtype);
    unpack(values, dtype);
    return {values, {place.row, place.column + 4}};
  }
  uint32_t offsets[4];
#pragma unroll
  for (uint32_t& offset : offsets) {
    offset = place.row * array.row_stride + place.column * array.column_stride;
    if (++place.column == columns) place = {place.row + 1, 0};
  }
  // Apart for each dtype, so that the loads need not wait for each other.
  const auto read_as = [&](DType known) {
#pragma unroll
    for (int j = 0; j < 4; ++j) values.at[j] = read<float>(array.data, known, offsets[j]);
  };
  if (size_of(dtype) == 2) {
    dtype == DType::kBFloat16 ? read_as(DType::kBFloat16) : read_as(DType::kFloat16);
  } else {
    read_as(DType::kFloat32);
  }
  return {values, place};
}

TR_NOINLINE void store_otherwise(Pack<float, 4> values, char* address, DType dtype) {
  store(address, dtype, values);
}

template <class Pass, DType kType>
struct MatrixMap {
  static constexpr int kCount = matrix_pack(kType, kInputs<Pass>, kOutputs<Pass>);
  using Values = Pack<float, kCount>;

  // These are seldom read from memory, or else from where another input has just been.
  template <int kInput>
  static constexpr bool kIsLate =
      kMayBeNoise<Pass, kInput> || kRole<Pass, kInput> == math::Source::kLogSlope;
  // Most forms have no use for these.
  template <int kInput>
  static constexpr bool kIsSeldom = kRole<Pass, kInput> >= math::Source::kScaleIfFormed;

  Matrix matrix;

  TR_DEVICE void operator()() const {
    if (matrix.draws) noise().set_key(matrix.key, matrix.stream);
    const uint32_t position = threadIdx.x * kCount;
    const uint32_t down = position * matrix.inverse_width >> Matrix::kShift;
    const Place in_tile{down, position - down * matrix.width};
    const uint32_t split = matrix.pieces == 1 ? blockIdx.x : blockIdx.x / matrix.pieces;
    const uint32_t piece = blockIdx.x - split * matrix.pieces;
    // A thread with no place in the tile gets one past all the elements.
    uint32_t column = piece * matrix.width + in_tile.column;
    if (in_tile.row >= matrix.height || column >= matrix.columns) column = uint32_t{1} << 31;
    // The elements of a tile are neighbours in the flat order, which is that of the noise.
    uint32_t first = split * matrix.height * matrix.columns + piece * matrix.width;
    if (matrix.sums_steps) clear_sums<kCount>(matrix);
    int later = 0;
#pragma unroll 1
    for (uint32_t top = split * matrix.height; top < matrix.rows; top += matrix.leap, later = 1) {
      const Place place{top + in_tile.row, column};
      const bool inside = place.row * matrix.columns + column < matrix.elements;
      step(place, inside, later, first, InputIndices<Pass>{});
      first += matrix.flat_leap;
      if (!matrix.sums_rows) continue;
      __syncthreads();  // the rows' terms have been written
      write_row_sums<kCount>(matrix, top, piece);
      __syncthreads();  // the rows' terms have been read
    }
    if (!matrix.sums_steps) return;
    __syncthreads();  // the steps' terms have been written
    write_sums_of_steps(matrix, piece, split);
  }

  static TR_DEVICE TileNoise<float, kCount>& noise() {
    return *slot_at<TileNoise<float, kCount>>(0);
  }

  // The noise is made while the loads are under way.
  template <int... kInput>
  TR_DEVICE void step(Place place, bool inside, int later, uint32_t first,
                      std::integer_sequence<int, kInput...> indices) const {
    Values in[kInputs<Pass>] = {}, out[kOutputs<Pass>];
    if (inside) (start<kInput>(in[kInput], place, later), ...);
    (draw<kInput>(first), ...);
    if (!inside) return;
    (finish<kInput>(in[kInput], place, later), ...);
    if (kCount == 8 && kIsShort<Pass> && !matrix.options.formed) {
      // A second copy, with no test of the form at each element.
      apply<Pass>({0, 0, matrix.options.unused, matrix.options.dtype}, in, out, indices);
    } else {
      apply<Pass>(matrix.options, in, out, indices);
    }
#pragma unroll
    for (int i = 0; i < kOutputs<Pass>; ++i) put(matrix.sides[kInputs<Pass> + i], out[i], place);
  }

  template <int kInput>
  TR_DEVICE void start(Values& values, Place place, int later) const {
    const Side& side = matrix.sides[kInput];
    if constexpr (kIsLate<kInput>) return;
    if (is(side.ways[later], Way::kPacks)) {
      start_load(values, place.in(side, kType), kType);
    } else if (kIsGradient<Pass, kInput> && is(side.ways[later], Way::kPerRow)) {
      const uint32_t offset = place.row * side.row_stride;
      values.at[0] =
          side.dtype == DType::kFloat32
              ? static_cast<const float*>(side.data)[offset]
              : math::bit_cast<float, uint32_t>(static_cast<const uint16_t*>(side.data)[offset]);
    }
  }

  template <int kInput>
  TR_DEVICE void draw(uint32_t first) const {
    if constexpr (kMayBeNoise<Pass, kInput>) {
      if (matrix.draws) noise().template make<kNoise<Pass, kInput>>(first, matrix.area);
    }
  }

  template <int kInput>
  TR_DEVICE void finish(Values& values, Place place, int later) const {
    const Side& side = matrix.sides[kInput];
    const Way way = side.ways[later];
    if (kMayBeNoise<Pass, kInput> && matrix.draws) {
      values = noise().own();
      return;
    }
    if (kIsSeldom<kInput> && is(way, Way::kNone)) return;
    if (is(way, Way::kPacks)) {
      if (kIsLate<kInput>) start_load(values, place.in(side, kType), kType);
      unpack(values, kType);
    } else if (is(way, Way::kShared)) {
      values = own<Values>(side.slot);
      return;
    } else if (is(way, Way::kConstant, Way::kNone)) {
      values = Values::of(side.constant);
    } else if (kIsGradient<Pass, kInput> && is(way, Way::kPerRow)) {
      const float one = values.at[0];
      values =
          Values::of(side.dtype == DType::kFloat32 ? one : widen(math::to_bits(one), side.dtype));
    } else {
#pragma unroll
      for (int j = 0; j < kCount; j += 4) {
        const Loaded loaded =
            load_otherwise(place, side, is(way, Way::kOtherPacks), matrix.columns);
        values.set_part(j, loaded.values);
        place = loaded.next;
      }
    }
    if (kIsPositive<Pass, kInput> && !side.has_more) return;
    derive<Pass, kInput>(math::Derive(side.derive), [&] { return side.form; }, values);
    if (side.slot >= 0) own<Values>(side.slot) = values;
  }

  TR_DEVICE void put(const Side& side, const Values& values, Place place) const {
    const Way way = side.ways[0];
    if (is(way, Way::kPacks)) {
      store(place.in(side, kType), kType, values);
    } else if (!is(way, Way::kNone)) {
      if (!is(way, Way::kOtherPacks)) return keep_terms(values, way, side.slot);
#pragma unroll
      for (int j = 0; j < kCount; j += 4, place.column += 4)
        store_otherwise(values.template part<4>(j), place.in(side, side.dtype), side.dtype);
    }
  }
};

template <class Pass>
void launch_matrix(const Matrix& matrix, DType dtype, int blocks, size_t shared_bytes) {
  with_dtype(dtype, [&](auto type) {
    // Bare noise never has 16 bits.
    constexpr bool kIsNoise = kInputs<Pass> == 1 && kMayBeNoise<Pass, 0>;
    constexpr DType kType = kIsNoise ? DType::kFloat32 : decltype(type)::value;
    // Past a dozen operands, 64 registers are too few.
    constexpr int kResident = kHalfResident - (kInputs<Pass> + kOutputs<Pass> > 12);
    launch<kResident>(blocks, shared_bytes, MatrixMap<Pass, kType>{matrix});
  });
}

}  // namespace
}  // namespace torchreparam::cuda
