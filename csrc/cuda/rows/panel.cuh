// A thread for each row, if the rows are very short and are computed in float.
//
// A block moves its rows through shared memory, so that neighbouring lanes touch neighbouring
// addresses. There the rows lie no multiple of 4 words apart, so that few lanes share a bank.
#pragma once

#include "cuda/rows/row.cuh"

namespace torchreparam::cuda {

TR_INLINE int pitch_of(int classes) { return classes + (classes % 4 == 0); }

template <DType kType>
struct Panel {
  static constexpr int kShift = 20;

  int classes;
  uint32_t inverse;  // 2^kShift / classes, rounded up: exact enough for the places of a panel
  int64_t first;
  int rows;

  TR_DEVICE bool has_row() const { return int(threadIdx.x) < rows; }
  TR_DEVICE int64_t row() const { return first + threadIdx.x; }
  TR_DEVICE float* entries() const { return shared() + threadIdx.x * pitch_of(classes); }

  // Calls body(entry) for each class of this thread's row.
  template <class Body>
  TR_DEVICE void each_entry(Body body) const {
    float* entry = entries();
#pragma unroll 1
    for (int left = classes / 4; left > 0; --left, entry += 4) {
#pragma unroll
      for (int j = 0; j < 4; ++j) body(entry[j]);
    }
    if (classes & 2) body(entry[0]), body(entry[1]), entry += 2;
    if (classes & 1) body(entry[0]);
  }

  // In this thread's row, whose kept set is one word, or null.
  TR_DEVICE void fill_unless_kept(const uint32_t* kept, float filler) const {
    if (!kept) return;
    uint32_t bits = *kept;
    each_entry([&](float& entry) {
      if (!(bits & 1)) entry = filler;
      bits >>= 1;
    });
  }

  TR_DEVICE void load(const Table& table) const {
    const void* const from = advance(table.first.data, first * table.strides[0], kType);
    const int gap = table.strides[0] - classes;
    __syncthreads();  // the last panel has been read
    each_class(gap,
               [&](int64_t offset, float& entry) { entry = read<float>(from, kType, offset); });
    __syncthreads();  // this panel has been loaded
  }

  TR_DEVICE void store(void* dense) const {
    void* const to = advance(dense, first * classes, kType);
    __syncthreads();  // the results have been written
    each_class(0, [&](int64_t offset, float& entry) { write(to, kType, offset, entry); });
  }

 private:
  static TR_DEVICE float* shared() { return static_cast<float*>(shared_memory()); }

  // Calls body(offset, entry). In the tensor, `gap` elements lie between one row and the next.
  template <class Body>
  TR_DEVICE void each_class(int gap, Body body) const {
    const int padding = pitch_of(classes) - classes;
    if (gap == 0 && padding == 0 && rows == kThreads) {
#pragma unroll 8
      for (int i = 0; i < classes; ++i) {
        body(threadIdx.x + int64_t{i} * kThreads, shared()[threadIdx.x + i * kThreads]);
      }
      return;
    }
#pragma unroll 4
    for (int place = threadIdx.x; place < rows * classes; place += kThreads) {
      const int row = place * inverse >> kShift;
      body(place + row * gap, shared()[place + row * padding]);
    }
  }
};

inline bool has_panels(const Table& rows) {
  constexpr int kMostClasses = math::kWordClasses;
  return rows.classes() <= kMostClasses && rows.first.dtype != DType::kFloat64 &&
         rows.first.stride == 1 && rows.dims == 1 && rows.strides[0] < INT_MAX / kThreads;
}

template <DType kType, class Body>
struct EachPanel {
  Table table;
  uint32_t inverse;
  Body body;

  TR_DEVICE void operator()() const {
    const int64_t step = int64_t{gridDim.x} * kThreads;
    for (int64_t first = int64_t{blockIdx.x} * kThreads; first < table.count; first += step) {
      const int rows = math::smaller(table.count - first, int64_t{kThreads});
      const Panel<kType> panel{int(table.classes()), inverse, first, rows};
      panel.load(table);
      body(panel);
    }
  }
};

// Calls body(panel) on each thread of a block, for each panel of the rows, once it is loaded.
template <DType kType, class Body>
void for_each_panel(const Table& table, const Body& body) {
  const uint32_t inverse = divide_up(1 << Panel<kType>::kShift, table.classes());
  launch<kHalfResident>(blocks_for(divide_up(table.count, kThreads)),
                        kThreads * pitch_of(table.classes()) * sizeof(float),
                        EachPanel<kType, Body>{table, inverse, body});
}

}  // namespace torchreparam::cuda
