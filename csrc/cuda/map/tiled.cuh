// The kernel for any map: strides, broadcasts, mixed dtypes, sums, and many maps in one launch.
#pragma once

#include "cuda/map/pass.cuh"
#include "cuda/map/plan.cuh"
#include "cuda/team.cuh"

namespace torchreparam::cuda {
namespace {

struct Range {
  int64_t first;
  int count;
};

// One job of a plan, and all that can be done with it without knowing its pass.
template <class T>
struct Tiles {
  static constexpr int kCount = kPackOf<T>;
  using Values = Pack<T, kCount>;

  const Plan& plan;
  const Job& job;

  TR_DEVICE const Port& port(int index) const { return plan.ports[job.first_port + index]; }
  TR_DEVICE const Divider* sizes() const { return plan.sizes + job.first_dim; }
  TR_DEVICE bool is_summed(int dim) const { return job.summed_dims >> dim & 1; }
  TR_DEVICE int tile_size() const { return job.inner * job.extent; }
  static TR_DEVICE Workspace<T>& shared() { return *static_cast<Workspace<T>*>(shared_memory()); }

  TR_DEVICE Range tile(int64_t group, int64_t step) const {
    const int64_t length = sizes()[job.cut].size;
    const int64_t start = coordinate(job.cut, job.pieces, group, step) * job.extent;
    Range range{start * job.inner,
                job.inner * int(length - start < job.extent ? length - start : job.extent)};
    int64_t stride = length * job.inner;
#pragma unroll 1
    for (int dim = job.cut + 1; dim < job.dims; stride *= sizes()[dim++].size) {
      range.first += coordinate(dim, sizes()[dim], group, step) * stride;
    }
    return range;
  }

  TR_DEVICE int64_t coordinate(int dim, const Divider& size, int64_t& group, int64_t& step) const {
    int64_t index = is_summed(dim) ? step : group;
    const int64_t found = size.split(index);
    if (is_summed(dim)) {
      step = index;
    } else {
      group = index;
    }
    return found;
  }

  // This thread's elements of a tile. The count may be 0 or less.
  static TR_DEVICE Range pack_of(Range tile) {
    const int before = threadIdx.x * kCount, left = tile.count - before;
    return {tile.first + before, left < kCount ? left : kCount};
  }

  TR_DEVICE int64_t offset(const Port& port, int64_t index) const {
    if (port.access == Access::kFlat) return index;
    return offset_of(index, job.dims, sizes(), plan.strides + port.first_stride);
  }

  // The address of the pack if it can move whole, and else null.
  TR_DEVICE void* whole(const Port& port, Range pack) const {
    if (port.access == Access::kScattered || pack.count < kCount) return nullptr;
    void* const address = advance(port.data, offset(port, pack.first), port.dtype);
    return moves_whole<T, kCount>(address, port.dtype) ? address : nullptr;
  }

  // Each position of a tile has a slot to add to. They lie so that a warp meets no bank conflict.
  static TR_DEVICE int slot(int position) {
    return position % kCount * kThreads + position / kCount;
  }

  TR_DEVICE void clear_sums() const {
    for (int i = 0; i < job.sum_arrays * kCount; ++i)
      shared().sums(0)[i * kThreads + threadIdx.x] = 0;
  }

  static TR_DEVICE void add(const Port& port, const Values& values, int count) {
    double* const sums = shared().sums(port.sums) + threadIdx.x;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      if (j < count) sums[j * kThreads] += values.at[j];
    }
  }
};

// These four are called, not inlined, so that each pass's kernel stays short.

// The padding is 1, which leads no formula into its rare paths.
template <class T>
TR_NOINLINE Pack<T, kPackOf<T>> gather(Tiles<T> tiles, const Port& port, Range pack) {
  auto values = Pack<T, kPackOf<T>>::of(1);
#pragma unroll
  for (int j = 0; j < kPackOf<T>; ++j) {
    if (j < pack.count)
      values.at[j] = read<T>(port.data, port.dtype, tiles.offset(port, pack.first + j));
  }
  return values;
}

template <class T>
TR_NOINLINE void scatter(Tiles<T> tiles, const Port& port, Range pack, Pack<T, kPackOf<T>> values) {
#pragma unroll
  for (int j = 0; j < kPackOf<T>; ++j) {
    if (j < pack.count)
      write(port.data, port.dtype, tiles.offset(port, pack.first + j), values.at[j]);
  }
}

// Lists the positions of a tile so that the terms of each sum come together.
template <class T>
TR_NOINLINE void order_terms(Tiles<T> tiles) {
  const Job& job = tiles.job;
  for (int position = threadIdx.x; position < tiles.tile_size(); position += kThreads) {
    int64_t rest = position;
    int place = 0, term_stride = 1, sum_stride = job.terms;
    for (int dim = 0; dim <= job.cut; ++dim) {
      const bool is_cut = dim == job.cut;
      const int size = is_cut ? job.extent : tiles.sizes()[dim].size;
      const int coordinate = is_cut ? rest : tiles.sizes()[dim].split(rest);
      place += coordinate * (tiles.is_summed(dim) ? term_stride : sum_stride);
      term_stride *= tiles.is_summed(dim) ? size : 1;
      sum_stride *= tiles.is_summed(dim) ? 1 : size;
    }
    tiles.shared().terms[place] = position;
  }
}

// Adds up the slots of a group, whose first tile is given, and writes the sums of its outputs.
template <class T>
TR_NOINLINE void write_sums(Tiles<T> tiles, const Port* outputs, int count, Range tile, int split) {
  const Job& job = tiles.job;
  const int lane = threadIdx.x % job.lanes, sums = tiles.tile_size() / job.terms;
  __syncthreads();  // the slots have been filled
  for (const Port* port = outputs; port < outputs + count; ++port) {
    if (port->access != Access::kSummed) continue;
    const double* const slots = tiles.shared().sums(port->sums);
    for (int first = 0; first < sums; first += kThreads / job.lanes) {
      const int index = first + threadIdx.x / job.lanes;
      const uint16_t* const terms = tiles.shared().terms + (index < sums ? index * job.terms : 0);
      double sum = 0;
      for (int i = lane; i < job.terms; i += job.lanes) sum += slots[tiles.slot(terms[i])];
      sum = reduce_in_warp(sum, job.lanes, Plus{});
      if (lane == 0 && index < sums && terms[0] < tile.count) {
        const int64_t offset = tiles.offset(*port, tile.first + terms[0]);
        write(port->data, port->dtype, offset + split * job.split_stride, sum);
      }
    }
  }
  __syncthreads();  // the slots have been read
}

template <class Pass, class T>
struct TiledMap {
  using Values = typename Tiles<T>::Values;

  Plan plan;

  TR_DEVICE void operator()() const {
    int index = 0, first_block = 0;
    while (int(blockIdx.x) >= plan.jobs[index].end_block)
      first_block = plan.jobs[index++].end_block;
    run({plan, plan.jobs[index]}, first_block, InputIndices<Pass>{});
  }

  template <int... kInput>
  static TR_DEVICE void run(Tiles<T> tiles, int first_block,
                            std::integer_sequence<int, kInput...> indices) {
    const Job& job = tiles.job;
    if (job.sum_arrays > 0) order_terms(tiles);
    if (job.key) tiles.shared().noise.set_key(job.key, job.stream);
    Values in[kInputs<Pass>] = {};
    bool again = false;
    for (int64_t item = blockIdx.x - first_block; item < job.items;
         item += job.end_block - first_block) {
      // Where there are splits, the items are few.
      const int split = job.splits > 1 ? uint32_t(item) % job.splits : 0;
      const int64_t group = job.splits > 1 ? uint32_t(item) / job.splits : item;
      tiles.clear_sums();
      for (int64_t step = split; step < job.steps; step += job.splits, again = true) {
        const Range tile = tiles.tile(group, step), pack = tiles.pack_of(tile);
        const bool packed[] = {start(tiles, tiles.port(kInput), in[kInput], pack, again)...};
        (draw<kInput>(tiles, in[kInput], tile), ...);
        (finish<kInput>(tiles, in[kInput], packed[kInput], again), ...);
        if (pack.count <= 0) continue;
        Values out[kOutputs<Pass>];
        apply<Pass>(job.options, in, out, indices);
#pragma unroll
        for (int i = 0; i < kOutputs<Pass>; ++i)
          put(tiles, tiles.port(kInputs<Pass> + i), out[i], pack);
      }
      if (job.sum_arrays == 0) continue;
      write_sums(tiles, &tiles.port(kInputs<Pass>), kOutputs<Pass>, tiles.tile(group, 0), split);
    }
  }

  // Returns whether `values` is still to be unpacked.
  static TR_DEVICE bool start(Tiles<T> tiles, const Port& port, Values& values, Range pack,
                              bool again) {
    if (port.access == Access::kNoise || (port.repeats && again)) return false;
    // A later tile may be longer than this one.
    if (port.repeats) pack = tiles.pack_of({0, tiles.tile_size()});
    if (port.access == Access::kNone || pack.count <= 0) {
      values = Values::of(port.access == Access::kNone ? port.constant : 1);
      return false;
    }
    const void* const address = tiles.whole(port, pack);
    if (address) {
      start_load(values, address, port.dtype);
    } else {
      values = gather(tiles, port, pack);
    }
    return address;
  }

  template <int kInput>
  static TR_DEVICE void draw(Tiles<T> tiles, Values& values, Range tile) {
    if constexpr (kMayBeNoise<Pass, kInput>) {
      if (tiles.port(kInput).access != Access::kNoise) return;
      auto& noise = tiles.shared().noise;
      noise.template make<kNoise<Pass, kInput>>(uint64_t(tile.first), tile.count);
      values = noise.own();
    }
  }

  template <int kInput>
  static TR_DEVICE void finish(Tiles<T> tiles, Values& values, bool packed, bool again) {
    const Port& port = tiles.port(kInput);
    if (packed) unpack(values, port.dtype);
    const auto form = [&] {
      const math::Form& wide = tiles.plan.forms[port.form];
      return FormIn<T>{wide.kind, T(wide.factor), T(wide.low), T(wide.high)};
    };
    if (!(port.repeats && again)) derive<Pass, kInput>(port.derive, form, values);
  }

  static TR_DEVICE void put(Tiles<T> tiles, const Port& port, const Values& values, Range pack) {
    if (port.access == Access::kNone) return;
    if (port.access == Access::kSummed) return tiles.add(port, values, pack.count);
    if (void* const address = tiles.whole(port, pack)) return store(address, port.dtype, values);
    scatter(tiles, port, pack, values);
  }
};

template <class Pass, class T>
void launch_plan(const Plan& plan, int blocks, int sum_arrays) {
  // In doubles, a lengthy formula spills unless its block has all of the registers.
  constexpr int kResident = math::kIsLengthy<Pass> && sizeof(T) == 8 ? 1 : kFewResident;
  launch<kResident>(blocks, Workspace<T>::bytes(sum_arrays), TiledMap<Pass, T>{plan});
}

}  // namespace
}  // namespace torchreparam::cuda
