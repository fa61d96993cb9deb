// The map over flat arrays of float32, or of one 16-bit dtype. A thread moves 16 bytes of each, and
// does no other index arithmetic.
#pragma once

#include "cuda/map/map.cuh"
#include "cuda/map/pass.cuh"

namespace torchreparam::cuda {
namespace {

enum class Kind : uint8_t { kArray, kOneElement, kConstant, kNoise };

struct Input {
  const void* data;
  float constant;
  Kind kind;
  DType dtype;
  math::Derive derive;
  FormIn<float> form;
};

template <class Pass, int kCount>
struct DenseMap {
  using Values = Pack<float, kCount>;
  static constexpr int kTile = kThreads * kCount;

  Input inputs[kInputs<Pass>];
  void* outputs[kOutputs<Pass>];
  int64_t elements;
  math::Options options;
  const int64_t* key;
  uint32_t stream;
  bool is_bfloat16;

  TR_DEVICE void operator()() const { run(InputIndices<Pass>{}); }

  template <int... kInput>
  TR_DEVICE void run(std::integer_sequence<int, kInput...> indices) const {
    const float uniform[] = {uniform_value<kInput>()...};
    const int64_t step = int64_t{gridDim.x} * kTile;
    for (int64_t tile = int64_t{blockIdx.x} * kTile; tile < elements; tile += step) {
      const int64_t first = tile + threadIdx.x * kCount, byte = first * (kVectorBytes / kCount);
      const bool inside = first < elements;
      Values in[kInputs<Pass>], out[kOutputs<Pass>];
      if (inside) (start<kInput>(in[kInput], byte), ...);
      (draw<kInput>(in[kInput], tile), ...);
      if (!inside) continue;
      (finish<kInput>(in[kInput], uniform[kInput]), ...);
      apply<Pass>(options, in, out, indices);
#pragma unroll
      for (int i = 0; i < kOutputs<Pass>; ++i) {
        if (outputs[i]) store(static_cast<char*>(outputs[i]) + byte, dtype(), out[i]);
      }
    }
  }

  TR_DEVICE DType dtype() const {
    return kCount == 4 ? DType::kFloat32 : is_bfloat16 ? DType::kBFloat16 : DType::kFloat16;
  }

  template <int kInput>
  TR_DEVICE float uniform_value() const {
    const Input& input = inputs[kInput];
    if (input.kind == Kind::kArray) return 0;
    Pack<float, 1> one{input.constant};
    if (input.kind == Kind::kOneElement) one.at[0] = read<float>(input.data, input.dtype, 0);
    derive<Pass, kInput>(input.derive, [&] { return input.form; }, one);
    return one.at[0];
  }

  template <int kInput>
  TR_DEVICE void start(Values& values, int64_t byte) const {
    if (inputs[kInput].kind != Kind::kArray) return;
    start_load(values, static_cast<const char*>(inputs[kInput].data) + byte, dtype());
  }

  template <int kInput>
  TR_DEVICE void draw(Values& values, int64_t tile) const {
    if constexpr (kMayBeNoise<Pass, kInput>) {
      if (inputs[kInput].kind != Kind::kNoise) return;
      const int count = elements - tile < kTile ? elements - tile : kTile;
      values = tile_noise<kNoise<Pass, kInput>, float, kCount>(
          load_key(key, stream), tile, count, static_cast<float*>(shared_memory()));
    }
  }

  template <int kInput>
  TR_DEVICE void finish(Values& values, float uniform) const {
    if (inputs[kInput].kind == Kind::kArray) {
      unpack(values, dtype());
      derive<Pass, kInput>(inputs[kInput].derive, [&] { return inputs[kInput].form; }, values);
    } else if (inputs[kInput].kind != Kind::kNoise) {
      values = Values::of(uniform);
    }
  }
};

inline Kind kind_of(const Operand& input) {
  if (input.is_noise) return Kind::kNoise;
  return !input.data ? Kind::kConstant : input.strides[0] == 0 ? Kind::kOneElement : Kind::kArray;
}

template <class Pass, int kCount>
void run_dense(const Map& map, DType dtype) {
  DenseMap<Pass, kCount> dense{};
  for (int i = 0; i < kInputs<Pass>; ++i) {
    const Operand& input = map.operands[i];
    dense.inputs[i] = {input.data,     float(input.constant),
                       kind_of(input), input.dtype,
                       input.derive,   FormIn<float>::of(map.forms[input.form])};
  }
  for (int i = 0; i < kOutputs<Pass>; ++i) dense.outputs[i] = map.output(i).data;
  dense.elements = map.sizes[0];
  dense.options = map.options;
  dense.key = map.key;
  dense.stream = map.stream;
  dense.is_bfloat16 = dtype == DType::kBFloat16;
  launch(blocks_for(divide_up(dense.elements, dense.kTile)),
         map.key ? dense.kTile * sizeof(float) : 0, dense);
}

}  // namespace

}  // namespace torchreparam::cuda
