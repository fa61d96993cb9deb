// Between short rows that lie side by side, and a vector for each column with a row in each lane.
#pragma once

#include <utility>

#include "cpu/tile.h"

namespace torchreparam::cpu {

// Up to this many columns go one number at a time. More are worth the shuffles of a whole square.
inline constexpr int kFewColumns = 3;

// Exchanges the odd blocks of `a` with the even ones of `b`.
template <size_t kBlock, class V, size_t... kLane>
TR_INLINE void exchange_blocks(V& a, V& b, std::index_sequence<kLane...>) {
  constexpr size_t kOfB = sizeof...(kLane);
  const V first = math::shuffle<(kLane & kBlock ? kOfB + kLane - kBlock : kLane)...>(a, b);
  b = math::shuffle<(kLane & kBlock ? kOfB + kLane : kLane + kBlock)...>(a, b);
  a = first;
}

template <class V, int kBlock = kLanes<V> / 2>
TR_INLINE void transpose(V* square) {
  TR_UNROLL
  for (int pair = 0; pair < kLanes<V> / 2; ++pair) {
    const int i = pair / kBlock * 2 * kBlock + pair % kBlock;
    exchange_blocks<kBlock>(square[i], square[i + kBlock], std::make_index_sequence<kLanes<V>>());
  }
  if constexpr (kBlock > 1) transpose<V, kBlock / 2>(square);
}

template <class T, size_t... kLane>
TR_INLINE Vector<T> column_of(const T* const* rows, int k, std::index_sequence<kLane...>) {
  return Vector<T>{rows[kLane][k]...};
}

// Where each lane's row starts, such that a whole vector fits there. Rows that are too near the end
// for that lie in `tail` instead. Lanes past the last row repeat it.
template <class T>
struct RowStarts {
  static constexpr int kSide = kLanes<Vector<std::remove_const_t<T>>>;

  TR_INLINE RowStarts(T* all, int rows, int columns) : end(rows * columns), first_in_tail(end) {
    while (columns > kFewColumns && first_in_tail > 0 && end - first_in_tail + columns < kSide) {
      first_in_tail -= columns;
    }
    for (int lane = 0; lane < kSide; ++lane) {
      const int start = std::min(lane, rows - 1) * columns;
      of[lane] = start < first_in_tail ? all + start : tail + (start - first_in_tail);
    }
  }

  int end, first_in_tail;
  T* of[kSide];
  std::remove_const_t<T> tail[2 * kSide] = {};
};

// `to` has room for at least a square.
template <class T>
__attribute__((noinline)) void turn(const T* from, int rows, int columns, Vector<T>* to) {
  using V = Vector<T>;
  constexpr int kSide = kLanes<V>;
  RowStarts<const T> starts(from, rows, columns);
  std::copy(from + starts.first_in_tail, from + starts.end, starts.tail);
  int done = 0;
  for (; columns - done > kFewColumns; done += kSide) {
    const int first = std::max(std::min(done, columns - kSide), 0);  // the last square overlaps
    V square[kSide];
    TR_UNROLL
    for (int i = 0; i < kSide; ++i) square[i] = load<V>(starts.of[i] + first);
    transpose(square);
    TR_UNROLL
    for (int i = 0; i < kSide; ++i) to[first + i] = square[i];
  }
  for (; done < columns; ++done) {
    to[done] = column_of(starts.of, done, std::make_index_sequence<kSide>());
  }
}

// The other way. It writes `rows` rows, and nothing past them.
template <class T>
__attribute__((noinline)) void turn_back(const Vector<T>* from, int rows, int columns, T* to) {
  using V = Vector<T>;
  constexpr int kSide = kLanes<V>;
  RowStarts<T> starts(to, rows, columns);
  int done = 0;
  for (; columns - done > kFewColumns; done += kSide) {
    const int first = std::max(std::min(done, columns - kSide), 0);
    V square[kSide];
    TR_UNROLL
    for (int i = 0; i < kSide; ++i) square[i] = from[std::min(first + i, columns - 1)];
    transpose(square);
    TR_UNROLL
    for (int i = 0; i < kSide; ++i) {
      if (i < rows) store(starts.of[i] + first, square[i]);  // over what the last one spilled
    }
  }
  for (; done < columns; ++done) {
    for (int lane = 0; lane < rows; ++lane) starts.of[lane][done] = from[done][lane];
  }
  std::copy_n(starts.tail, starts.end - starts.first_in_tail, to + starts.first_in_tail);
}

}  // namespace torchreparam::cpu
