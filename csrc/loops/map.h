// What an elementwise loop is asked to do, on any device: pointers, sizes and strides.
#pragma once

#include "math/pass.h"
#include "math/random/philox.h"

namespace torchreparam {

inline constexpr int kMaxDims = 16;
inline constexpr int kMaxInputs = 13;
inline constexpr int kMaxOutputs = 6;

constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

template <class T>
inline constexpr DType kDType = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;

constexpr int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return divide_up(count, unit) * unit; }

TR_INLINE char* advance(void* data, int64_t offset, DType dtype) {
  return static_cast<char*>(data) + offset * size_of(dtype);
}

// An input with no data reads as zeros, and an output with no data is dropped. An output is
// summed over each dimension in which its stride is 0.
struct Operand {
  void* data;
  DType dtype;
  math::Derive derive;
  // A noise input is made, not read: an element's offset is its place in the random stream. If it
  // has data, the noise is written there.
  bool is_noise;
  uint8_t form;               // which of the map's forms it is derived by
  int64_t strides[kMaxDims];  // in elements
  // On a GPU, what an input with no data reads as: a scalar that was in the host's memory.
  double constant;
};

// Dimensions run from the innermost, and none is empty.
struct Map {
  int pass;  // math::kPassId
  math::Options options;
  bool in_double;
  int dims;
  int64_t sizes[kMaxDims];
  int input_count;
  int output_count;
  Operand operands[kMaxInputs + kMaxOutputs];  // the inputs, then the outputs
  const int64_t* key;                          // four words, in the device's memory
  uint32_t stream;                             // tells apart the maps that share one key
  math::Noise noise;
  int form_count;
  math::Form forms[math::kMaxForms];
  uint8_t formed_arguments[math::kMaxForms];  // whose each of those is

  // Says how the input is made from the source's argument, which has this form.
  void derive(Operand& input, math::Source source, const math::Form& form) {
    input.derive = derivation(source.role, form.kind);
    if (!is_by_form(input.derive)) return;
    while (input.form < form_count && formed_arguments[input.form] != source.index) ++input.form;
    form_count += input.form == form_count;
    forms[input.form] = form;
    formed_arguments[input.form] = source.index;
  }

  int operand_count() const { return input_count + output_count; }
  const Operand& output(int index) const { return operands[input_count + index]; }

  int64_t elements() const {
    int64_t product = 1;
    for (int dim = 0; dim < dims; ++dim) product *= sizes[dim];
    return product;
  }

  // Drops dimensions of size 1, and joins neighbours that every operand steps through as one.
  void coalesce() {
    int kept = 0;
    for (int dim = 0; dim < dims; ++dim) {
      if (sizes[dim] == 1) continue;
      bool joins = kept > 0;
      for (int i = 0; joins && i < operand_count(); ++i) {
        joins = operands[i].strides[dim] == operands[i].strides[kept - 1] * sizes[kept - 1];
      }
      if (joins) {
        sizes[kept - 1] *= sizes[dim];
        continue;
      }
      for (int i = 0; i < operand_count(); ++i)
        operands[i].strides[kept] = operands[i].strides[dim];
      sizes[kept++] = sizes[dim];
    }
    dims = kept;
  }
};

// Some of a key's noise, densely: `length` elements from each of the `count` places in `starts`.
struct NoiseRuns {
  math::Noise kind;
  const int64_t* key;
  bool in_double;
  const int64_t* starts;
  int64_t count, length;
  void* noise;
};

// Turns each of a dense array of concentrations into the relative log of a Gamma draw, in place.
struct GammaDraws {
  const int64_t* key;
  bool in_double;
  int64_t count;
  void* data;
};

TR_INLINE math::Key load_key(const int64_t* key, uint32_t stream) {
  return {{uint32_t(key[0]), uint32_t(key[1]), uint32_t(key[2]), uint32_t(key[3]) + stream}};
}

}  // namespace torchreparam
