// Two devices for torch, "emulated:0" and "emulated:1", whose memory is the host's; and
// csrc/cuda/runtime.h for them. Our ops run the CUDA loops on them. Each of torch's own ops runs
// its CPU kernel, on the same tensors relabelled for the length of the call.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <atomic>
#include <set>
#include <string_view>

#include "cuda/runtime.h"
#include "grid.h"

namespace emulator {
namespace {

using c10::Device;
constexpr auto kType = c10::DeviceType::PrivateUse1;

thread_local c10::DeviceIndex current = 0;
thread_local uint32_t unraised_faults = 0;
// What would cost a GPU dearly, for the tests to look at.
std::atomic<int> waits = 0, asserts = 0;

Device on_current() { return {kType, current}; }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  Device getDevice() const override { return on_current(); }
  void setDevice(Device device) const override { current = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {kType, std::exchange(current, device.index())};
  }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Stream getStream(Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

struct Generator final : at::CPUGeneratorImpl {
  void relabel(Device device) { device_ = device; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    at::Generator made = at::make_generator<Generator>();
    made.get<Generator>()->relabel(on_current());
    return made;
  }
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr memory = c10::GetAllocator(c10::kCPU)->allocate(bytes);
    memory.unsafe_set_device(on_current());
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
};

void relabel(const c10::Storage& storage, Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

void relabel(const at::Tensor& tensor, Device device) {
  c10::TensorImpl* const self = tensor.unsafeGetTensorImpl();
  relabel(self->storage(), device);
  self->set_storage_keep_dtype(self->storage());
  self->_change_backend_component_keys(device);
}

template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& each : value.toListRef()) for_each_tensor(each, visit);
}

// The arguments of one call, while they pass for the CPU's.
class Disguise {
 public:
  Disguise(c10::ArrayRef<c10::IValue> arguments, bool may_mix, bool takes_scalars) {
    bool on_host = false;
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) {
        tensors_.emplace_back(tensor, tensor.device());
        on_host |= tensor.is_cpu() && (tensor.dim() > 0 || may_mix || !takes_scalars);
        if (tensor.is_cpu()) return;
        TORCH_CHECK(may_mix || !device_ || device_ == tensor.device(), kMixed);
        if (!device_) device_ = tensor.device();
      });
      if (argument.isStorage())
        relabel(argument.toStorage(), c10::kCPU);  // `set_` gives it a tensor
      if (argument.isDevice() && argument.toDevice().has_index()) device_ = argument.toDevice();
      if (!argument.isGenerator()) continue;
      generator_ = dynamic_cast<Generator*>(argument.toGenerator().unsafeGetGeneratorImpl());
      TORCH_CHECK(generator_, "Expected an 'emulated' device type for generator but found 'cpu'");
    }
    TORCH_CHECK(may_mix || !on_host, kMixed);
    waits += on_host;
    for (const auto& each : tensors_) relabel(each.first, c10::kCPU);
    if (generator_) generator_->relabel(c10::kCPU);
  }

  ~Disguise() {
    for (const auto& [tensor, device] : tensors_) relabel(tensor, device);
    if (generator_) generator_->relabel(on_current());
  }

  Device device() const { return device_.value_or(on_current()); }

 private:
  static constexpr const char* kMixed = "Expected all tensors to be on the same device";

  std::vector<std::pair<at::Tensor, Device>> tensors_;
  std::optional<Device> device_;
  Generator* generator_ = nullptr;
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string_view> kMayMix{"aten::copy_", "aten::index",
                                                  "aten::_index_put_impl_"};
  static const std::set<std::string_view> kWait{"aten::_local_scalar_dense", "aten::nonzero",
                                                "aten::masked_select", "aten::equal"};
  // On CUDA, these refuse a scalar of the host or copy it over.
  static const std::set<std::string_view> kNoScalars{
      "aten::addcmul", "aten::addcdiv",   "aten::where", "aten::lerp",
      "aten::clamp",   "aten::nextafter", "aten::cat"};
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  waits += kWait.count(schema.name());
  const Disguise disguise(c10::ArrayRef<c10::IValue>(*stack).slice(first),
                          kMayMix.count(schema.name()), !kNoScalars.count(schema.name()));
  for (size_t i = first; i < stack->size(); ++i) {
    if ((*stack)[i].isDevice()) (*stack)[i] = Device(c10::kCPU);
  }
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  } catch (const c10::Error&) {
    asserts += schema.name() == "aten::_assert_async";
    throw;
  }
  for (size_t i = first; i < stack->size(); ++i) {
    for_each_tensor((*stack)[i], [&](const at::Tensor& tensor) {
      relabel(tensor, disguise.device());
      // So that a result which no kernel writes can't pass for a right one.
      if (schema.name().rfind("aten::empty", 0) == 0 && tensor.numel() > 0) {
        memset(tensor.mutable_data_ptr(), 0xFF, tensor.storage().nbytes());
      }
    });
  }
}

Allocator allocator;
const bool registered = [] {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

// torch's general kernel for this would come before the fallback.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}

}  // namespace

void report(uint32_t faults) {
  unraised_faults |= faults;
  asserts += faults != 0;
}

// For ctypes.
extern "C" {
__attribute__((visibility("default"))) void emulator_set_order(int order) {
  set_order(Order(order));
}
__attribute__((visibility("default"))) int emulator_take_waits() { return waits.exchange(0); }
__attribute__((visibility("default"))) int emulator_take_asserts() { return asserts.exchange(0); }
}

}  // namespace emulator

namespace torchreparam::cuda::runtime {

int most_blocks() { return 4096; }

void* allocate(size_t bytes) { return memset(malloc(bytes), 0xFF, bytes); }

void release(void* memory) { free(memory); }

void read_back(void* to, const void* from, size_t bytes) {
  ++emulator::waits;
  memcpy(to, from, bytes);
}

// Unlike a GPU, this can raise bad input at once, and go on.
uint32_t faults() { return std::exchange(emulator::unraised_faults, 0); }

}  // namespace torchreparam::cuda::runtime
