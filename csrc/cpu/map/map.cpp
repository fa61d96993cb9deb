// The map loop, with sums where an output is smaller than the map.
#include <memory>
#include <utility>

#include "cpu/cpu.h"
#include "cpu/map/operands.h"

namespace torchreparam::cpu {
namespace {

// One output of a map. Where several boxes add to one element, each gets a copy of the output to
// itself, and the copies are added in order at the end.
class Output {
 public:
  void open(const Map& map, const Partition& partition, const Operand& operand) {
    operand_ = &operand;
    if (!operand.data) return;
    for (int dim = 0; dim < map.dims; ++dim) {
      const bool summed = operand.strides[dim] == 0;
      sizes_[dim] = summed ? 1 : map.sizes[dim];
      dense_strides_[dim] = summed ? 0 : elements_;
      copy_strides_[dim] = summed ? copies_ : 0;
      elements_ *= sizes_[dim];
      if (summed) copies_ *= partition.pieces(dim);
    }
    if (copies_ > 1) partial_sums_.reset(new double[copies_ * elements_]);
  }

  Target target(const Box& box) const {
    if (!operand_->data) return {};
    if (!partial_sums_) {
      return {advance(operand_->data, box.offset(operand_->strides), operand_->dtype),
              operand_->dtype, operand_->strides};
    }
    int64_t copy = 0;
    for (int dim = 0; dim < box.dims; ++dim) copy += box.piece[dim] * copy_strides_[dim];
    return {&partial_sums_[copy * elements_ + box.offset(dense_strides_)], DType::kFloat64,
            dense_strides_};
  }

  void close(int dims) const {
    if (!partial_sums_) return;
    const Layout layout(dims, sizes_, operand_->strides);
    const int64_t grain = divide_up(4 * kBoxElements, copies_ * kTile);
    parallel_for(divide_up(elements_, kTile), grain, [&](int64_t begin, int64_t end) {
      for (int64_t first = begin * kTile; first < end * kTile; first += kTile) {
        const int64_t count = std::min<int64_t>(kTile, elements_ - first), one = 1;
        const Layout row(1, &count, &one);
        double sums[kTile] = {};
        for (int64_t copy = 0; copy < copies_; ++copy) {
          pace();
          add_tile(&partial_sums_[copy * elements_ + first], sums, row, 0, count);
        }
        write_tile(sums, operand_->data, operand_->dtype, layout, first, count);
      }
    });
  }

 private:
  const Operand* operand_;
  int64_t sizes_[kMaxDims];
  int64_t dense_strides_[kMaxDims];
  int64_t copy_strides_[kMaxDims];
  int64_t elements_ = 1;
  int64_t copies_ = 1;
  std::unique_ptr<double[]> partial_sums_;
};

struct Job {
  const Map& map;
  Partition partition;
  Output outputs[kMaxOutputs];
  int64_t first_work;  // the work in the jobs before this one
  int64_t box_work;

  Job(const Map& map, int64_t first_work) : map(map), partition(map), first_work(first_work) {
    constexpr int64_t kSetUp = 256;  // what opening a box costs, in elements
    box_work = map.elements() / partition.boxes() + kSetUp;
    for (int i = 0; i < map.output_count; ++i) outputs[i].open(map, partition, map.output(i));
  }

  // The number of boxes that start before this much work is done.
  int64_t boxes_before(int64_t work) const {
    return work <= first_work ? 0
                              : std::min(partition.boxes(), divide_up(work - first_work, box_work));
  }
};

template <class T>
struct Workspace {
  Reader<T> readers[kMaxInputs];
  Writer<T> writers[kMaxOutputs];
  FormTiles<T> formed[math::kMaxForms];
};

template <class T>
void run_box(const Job& job, const Box& box) {
  // On the heap, for it is larger than the stack that some platforms give a thread. It is taken out
  // while it is in use, since a signal handler may run another map in the midst of this one.
  static thread_local std::unique_ptr<Workspace<T>> spare;
  auto workspace = spare ? std::move(spare) : std::make_unique<Workspace<T>>();
  auto& [readers, writers, formed] = *workspace;
  const Map& map = job.map;
  const TileLoop<T> loop = tile_loop<T>(map.pass);
  const T* inputs[kMaxInputs];
  // Of the inputs that one of the FormTiles stands for, only the first has a reader.
  Reader<T>* raws[math::kMaxForms] = {};
  uint32_t underived = 0, unread = 0, by_form = 0;
  bool one_tile = box.elements % kPad == 0 && box.elements <= kBoxElements, draws = false;
  for (int i = 0; i < map.input_count; ++i) {
    const Operand& input = map.operands[i];
    unread |= (input.derive == math::Derive::kUnread) << i;
    if (unread >> i & 1) continue;
    if (!is_by_form(input.derive) || !raws[input.form]) {
      readers[i].open(map, input, box, loop.derives_apart);
      underived |= readers[i].is_underived() << i;
      one_tile &= readers[i].needs_no_buffer();
      draws |= input.is_noise;
      if (!readers[i].is_unformed()) continue;
      raws[input.form] = &readers[i];
      formed[input.form].form = &map.forms[input.form];
      formed[input.form].wanted = 0;
    }
    formed[input.form].want(input.derive);
    inputs[i] = formed[input.form][input.derive];
    by_form |= 1 << i;
  }
  for (int i = 0; i < map.output_count; ++i) {
    writers[i].open(job.outputs[i].target(box), box);
    one_tile &= writers[i].needs_no_buffer();
  }
  const int64_t tile = one_tile ? box.elements : kTile;
  for (int64_t position = 0; position < box.elements; position += tile) {
    // Reaching the thread's count at every tile would add a fifth to the lightest passes.
    if (position % kBoxElements == 0) pace(kBoxElements / kTile);
    const int count = std::min(tile, box.elements - position);
    T* outputs[kMaxOutputs];
    Upcoming upcoming;
    for (int i = 0; i < map.input_count; ++i) {
      if (unread >> i & 1) inputs[i] = inputs[0];  // any tile will do, and this one is in the cache
      if ((unread | by_form) >> i & 1 || readers[i].is_noise()) continue;
      inputs[i] = readers[i].read(position, count);
      if (readers[i].is_in_place(inputs[i])) upcoming.add(inputs[i]);
    }
    for (int i = 0; i < map.output_count; ++i) {
      outputs[i] = writers[i].begin_tile(position, count);
      if (writers[i].is_in_place()) upcoming.add(outputs[i]);
    }
    for (int form = 0; form < map.form_count; ++form) {
      if (!raws[form]) continue;
      const T* raw = raws[form]->read(position, count);
      if (raws[form]->is_in_place(raw)) upcoming.add(raw);
      formed[form].fill(raw, count, draws ? Upcoming{} : std::exchange(upcoming, {}));
    }
    for (int i = 0; i < map.input_count; ++i) {
      if (map.operands[i].is_noise) inputs[i] = readers[i].draw(position, count, upcoming);
    }
    loop.run(map.options, underived, inputs, outputs, count);
    for (int i = 0; i < map.output_count; ++i) writers[i].end_tile(position, count);
  }
  for (int i = 0; i < map.output_count; ++i) writers[i].close();
  spare = std::move(workspace);
}

}  // namespace

void run(const Map* maps, int64_t count) {
  // Kept between calls, since a block of this size makes malloc tidy up all its small ones.
  static thread_local std::vector<Job> spare;
  std::vector<Job> jobs = std::move(spare);
  jobs.reserve(count);
  int64_t work = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Job& job = jobs.emplace_back(maps[i], work);
    work += job.partition.boxes() * job.box_work;
  }
  parallel_for(work, 3 * kBoxElements / 2, [&](int64_t begin, int64_t end) {
    for (const Job& job : jobs) {
      for (int64_t i = job.boxes_before(begin), last = job.boxes_before(end); i < last; ++i) {
        (job.map.in_double ? run_box<double> : run_box<float>)(job, job.partition.box(i));
      }
    }
  });
  for (const Job& job : jobs) {
    for (int i = 0; i < job.map.output_count; ++i) job.outputs[i].close(job.map.dims);
  }
  jobs.clear();
  spare = std::move(jobs);
}

}  // namespace torchreparam::cpu
