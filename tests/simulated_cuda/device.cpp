// The native half of the simulated CUDA devices. `__init__.py` builds it, and says what is and is not simulated.
//
// A CPU build of torch knows the device type "cuda" but has nothing behind it. This file fills the four empty places:
// the allocator, the device guard, the hooks, and the kernels. Device memory is host memory.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>

namespace {

using at::IntArrayRef;
using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using std::optional;

constexpr DeviceIndex DEVICE_COUNT = 2;
constexpr int64_t BLOCK_BYTES = 512;  // CUDA's caching allocator rounds every request up to a multiple of this

struct DeviceState {
  int64_t allocated = 0;
  int64_t peak = 0;
  int64_t limit = INT64_MAX;
  c10::GeneratorImpl* generator = nullptr;  // Python owns it
};

DeviceState devices[DEVICE_COUNT];
std::mutex counters_mutex;
std::mutex generators_mutex;
std::atomic<bool> waiting_is_an_error = false;
thread_local DeviceIndex current_device = 0;
thread_local bool is_in_kernel = false;

// The allocator

struct Block {
  void* memory;
  int64_t bytes;
  DeviceIndex device;
};

void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::free(block->memory);
  std::lock_guard lock(counters_mutex);
  devices[block->device].allocated -= block->bytes;
}

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t requested) override {
    const int64_t bytes = (requested + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES;
    std::lock_guard lock(counters_mutex);
    DeviceState& state = devices[current_device];
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= state.limit - state.allocated, "CUDA out of memory. Tried to allocate ",
                     bytes, " bytes. GPU ", int(current_device), " has a total capacity of ", state.limit, " bytes.");
    state.allocated += bytes;
    state.peak = std::max(state.peak, state.allocated);
    void* memory = bytes ? std::aligned_alloc(BLOCK_BYTES, bytes) : nullptr;
    return {memory, new Block{memory, bytes, current_device}, free_block, Device(c10::kCUDA, current_device)};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }
};

CountingAllocator allocator;

// The device guard. The autograd engine starts one thread for each device that it counts.

struct DeviceGuardImpl final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return DEVICE_COUNT; }
  Device getDevice() const override { return Device(c10::kCUDA, current_device); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < DEVICE_COUNT, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  // Each device has one stream, whose work is always done. So an event has nothing to wait for.
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

// Kernels that deal with memory and layout, which a CPU kernel cannot do for another device.

constexpr c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, CUDA_KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, CUDA_KEYS, c10::dtype_or_default(dtype));
}

// Gives the tensor a new layout, and a larger block if the layout needs one. Empty strides mean contiguous.
void lay_out(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  const c10::Storage& storage = tensor.storage();
  const size_t needed =
      at::detail::computeStorageNbytes(sizes, tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed <= storage.nbytes()) return;
  c10::DeviceGuard guard(tensor.device());
  c10::DataPtr larger = allocator.allocate(needed);
  if (storage.nbytes()) allocator.copy_data(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(needed);
}

const Tensor& resize_(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) lay_out(tensor, sizes, {});
  return tensor;
}

Tensor& set_storage_(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_storage_offset(offset);
  lay_out(tensor, sizes, strides);
  return tensor;
}

Tensor as_strided(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides, optional<int64_t> offset) {
  return at::native::as_strided_tensorimpl(tensor, sizes, strides, offset);
}

void record_stream(Tensor&, Stream) {}

// Called wherever a GPU would make the host wait. The message is that of `torch.cuda.set_sync_debug_mode("error")`.
void wait_for_device() {
  TORCH_CHECK(is_in_kernel || !waiting_is_an_error, "called a synchronizing CUDA operation");
}

// The same memory, as a CPU tensor.
Tensor seen_from_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor& copy_(Tensor& target, const Tensor& source, bool non_blocking) {
  if (!target.numel()) return target;
  if (!non_blocking && target.is_cuda() != source.is_cuda()) wait_for_device();
  seen_from_host(target).copy_(seen_from_host(source));
  return target;
}

// Torch's CPU fallback hands its results back through this.
Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  Tensor result = target;
  result.resize_(source.sizes());
  return copy_(result, source, false);
}

// Every other kernel: the CPU's, run on copies that the allocator does not count.

// The device of the first argument that has one.
Device device_of(c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().is_cuda()) return argument.toTensor().device();
    if (argument.isDevice()) return argument.toDevice();
  }
  return Device(c10::kCUDA, current_device);
}

// Whether the host needs the tensor's values, for a Python number or for the shape of the result.
bool reads_values(const c10::OperatorHandle& op) {
  // `index` has the tag for the sake of masks, and is mostly called with integers.
  const bool has_dynamic_shape = op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index";
  return has_dynamic_shape || op.hasTag(at::Tag::data_dependent_output);
}

void swap_generator_with_hosts() {
  c10::GeneratorImpl* host = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl();
  c10::GeneratorImpl* device = devices[current_device].generator;
  const auto hosts_state = host->get_state();
  host->set_state(*device->get_state());
  device->set_state(*hosts_state);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (reads_values(op)) wait_for_device();
  c10::DeviceGuard guard(device_of(torch::jit::last(*stack, op.schema().arguments().size())));
  const bool was_in_kernel = std::exchange(is_in_kernel, true);
  const auto leave_kernel = c10::make_scope_exit([=] { is_in_kernel = was_in_kernel; });
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return at::native::cpu_fallback(op, stack);

  // A CPU kernel draws from the host's generator, so that one holds the device's state while the kernel runs.
  std::lock_guard lock(generators_mutex);
  swap_generator_with_hosts();
  const auto swap_back = c10::make_scope_exit(swap_generator_with_hosts);
  at::native::cpu_fallback(op, stack);
}

torch::CppFunction host_kernel() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }

}  // namespace

// The hooks, through which the rest of torch asks whether there is a GPU. Torch looks them up by this name.

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return DEVICE_COUNT; }
  DeviceIndex deviceCount() const override { return DEVICE_COUNT; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);
REGISTER_ALLOCATOR(kCUDA, &::allocator)
C10_REGISTER_GUARD_IMPL(CUDA, ::DeviceGuardImpl);

}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(host_kernel()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", ::empty);
  library.impl("empty_strided", ::empty_strided);
  library.impl("resize_", ::resize_);
  library.impl("set_.source_Storage_storage_offset", ::set_storage_);
  library.impl("copy_", ::copy_);
  library.impl("_copy_from_and_resize", ::copy_from_and_resize);
  library.impl("record_stream", ::record_stream);

  // A view must share its base's storage, which the fallback's copy would not.
  library.impl("as_strided", ::as_strided);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("set_.source_Storage", at::native::set_);

  // These have a kernel for all devices, which would go on to look for CUDA's own code.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, host_kernel());
  }
  // Theirs would go on to the `out=` form, which warns that it resizes the result.
  for (const char* name : {"mse_loss", "smooth_l1_loss"}) library.impl(name, host_kernel());
}

// What `__init__.py` calls.

extern "C" {

int get_device() { return current_device; }
void set_device(int device) { current_device = device; }
void set_generator(int device, c10::GeneratorImpl* generator) { devices[device].generator = generator; }
void forbid_waiting(bool is_forbidden) { waiting_is_an_error = is_forbidden; }
bool is_waiting_forbidden() { return waiting_is_an_error; }

int64_t allocated_bytes(int device) {
  std::lock_guard lock(counters_mutex);
  return devices[device].allocated;
}

int64_t peak_bytes(int device) {
  std::lock_guard lock(counters_mutex);
  return devices[device].peak;
}

void reset_peak(int device) {
  std::lock_guard lock(counters_mutex);
  devices[device].peak = devices[device].allocated;
}

void set_limit(int device, int64_t bytes) {
  std::lock_guard lock(counters_mutex);
  devices[device].limit = bytes;
}
}
