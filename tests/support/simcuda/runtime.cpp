// A CUDA runtime with no GPU. A CUDA build of torch runs its own allocators, streams, events and copies on it.
// It is as unkind as CUDA is allowed to be:
//  - the host cannot touch a device pointer: the bytes live at the pointer plus SHADOW;
//  - new device memory holds 0xCD;
//  - copies and the writes of kernels happen only when something waits for them, so a missing wait shows.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {
constexpr uintptr_t BASE = 0x200000000000, SPAN = 1ull << 40, SHADOW = 1ull << 44;
constexpr size_t MIB = 1 << 20;

struct Stream {
  std::deque<std::function<void()>> work;
  uint64_t queued = 0, done = 0;

  void add(std::function<void()> job) {
    work.push_back(std::move(job));
    queued++;
  }
  void run_to(uint64_t mark) {
    while (done < mark && !work.empty()) {
      auto job = std::move(work.front());
      work.pop_front();
      job();
      done++;
    }
  }
  void finish() { run_to(queued); }
};

struct Event {
  Stream* stream = nullptr;
  uint64_t mark = 0;
  int polls = 0;
};

struct Gpu {
  int capability;
  std::deque<Stream> streams{1};  // The first is the default stream.
  size_t used = 0, next = 0;
  bool has_context = false;

  void finish() {
    for (auto& stream : streams) stream.finish();
  }
};

std::string setting(const char* name, const char* otherwise) { return getenv(name) ? getenv(name) : otherwise; }

struct Machine {
  std::recursive_mutex lock;
  std::deque<Gpu> gpus;
  std::map<uintptr_t, size_t> blocks, pinned;
  size_t capacity = std::stoul(setting("SIMCUDA_MIB", "16384")) * MIB;

  Machine() {
    std::stringstream capabilities(setting("SIMCUDA_SM", "90,75"));
    for (std::string item; getline(capabilities, item, ',');) gpus.push_back({std::stoi(item)});
  }
};

Machine& machine = *new Machine;  // Never destroyed: torch calls in while the process exits.
thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }
int visible() { return setting("CUDA_VISIBLE_DEVICES", "all").empty() ? 0 : machine.gpus.size(); }
bool on_device(const void* p) { return uintptr_t(p) >= BASE && uintptr_t(p) < BASE + machine.gpus.size() * SPAN; }
int device_of(const void* p) { return (uintptr_t(p) - BASE) / SPAN; }
char* real(const void* p) { return (char*)p + (on_device(p) ? SHADOW : 0); }

Gpu& gpu() {
  machine.gpus[current].has_context = true;
  return machine.gpus[current];
}

// The handles 0, 1 and 2 all name a default stream.
Stream& stream(cudaStream_t handle) { return uintptr_t(handle) <= 2 ? gpu().streams[0] : *(Stream*)handle; }

bool is_pinned(const void* p) {
  auto block = machine.pinned.upper_bound(uintptr_t(p));
  if (block == machine.pinned.begin()) return false;
  --block;
  return uintptr_t(p) < block->first + block->second;
}

// Spreads row-major elements over a strided tensor, and returns the first element that is left.
const char* scatter(char* to, const char* from, int itemsize, int rank, const int64_t* sizes, const int64_t* strides) {
  if (rank == 0 || (rank == 1 && strides[0] == 1)) {
    size_t count = (rank ? sizes[0] : 1) * itemsize;
    memcpy(to, from, count);
    return from + count;
  }
  for (int64_t i = 0; i < sizes[0]; i++)
    from = scatter(to + i * strides[0] * itemsize, from, itemsize, rank - 1, sizes + 1, strides + 1);
  return from;
}
}  // namespace

#define LOCKED std::lock_guard<std::recursive_mutex> held(machine.lock)

extern "C" {

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}
cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible()) return fail(cudaErrorInvalidDevice);
  machine.gpus[current = device].has_context = true;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "Simulated GPU");
  properties->major = machine.gpus[device].capability / 10;
  properties->minor = machine.gpus[device].capability % 10;
  properties->totalGlobalMem = machine.capacity;
  properties->warpSize = 32;
  properties->multiProcessorCount = 132;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->regsPerMultiprocessor = 65536;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
// The library is named libcuda.so.1, so torch also finds this call of the driver here.
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = machine.gpus[device].has_context;
  return 0;
}

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  LOCKED;
  *total = machine.capacity;
  *free = machine.capacity - gpu().used;
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** p, size_t size) {
  LOCKED;
  if (gpu().used + size > machine.capacity) return fail(cudaErrorMemoryAllocation);
  *p = (void*)(BASE + current * SPAN + gpu().next);
  gpu().used += size;
  gpu().next += size / (2 * MIB) * (2 * MIB) + 4 * MIB;
  machine.blocks[uintptr_t(*p)] = size;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
  if (size) memset(mmap(real(*p), size, PROT_READ | PROT_WRITE, flags, -1, 0), 0xCD, size);
  return cudaSuccess;
}
cudaError_t cudaFree(void* p) {
  LOCKED;
  if (!p) return cudaSuccess;
  // Every GPU, because a copy that is queued on another may still use this memory.
  for (auto& each : machine.gpus) each.finish();
  size_t size = machine.blocks.extract(uintptr_t(p)).mapped();
  munmap(real(p), size);
  machine.gpus[device_of(p)].used -= size;
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void* p, size_t size, unsigned) {
  LOCKED;
  gpu();
  machine.pinned[uintptr_t(p)] = size;
  return cudaSuccess;
}
cudaError_t cudaHostUnregister(void* p) {
  LOCKED;
  for (auto& each : machine.gpus) each.finish();
  machine.pinned.erase(uintptr_t(p));
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** p, size_t size, unsigned) {
  *p = aligned_alloc(4096, (size / 4096 + 1) * 4096);
  return cudaHostRegister(*p, size, 0);
}
cudaError_t cudaFreeHost(void* p) {
  cudaHostUnregister(p);
  free(p);
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* p) {
  LOCKED;
  *attributes = {};
  attributes->type = is_pinned(p) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  if (on_device(p)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = device_of(p);
  }
  return cudaSuccess;
}

// Copies. As in CUDA, a pageable target makes the call wait, a pageable source is read at once, and the rest is queued.

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t handle) {
  LOCKED;
  if (!on_device(to) && !is_pinned(to)) {
    stream(handle).finish();
    memmove(to, real(from), size);
  } else if (!on_device(from) && !is_pinned(from)) {
    stream(handle).add([to, staged = std::string((char*)from, size)] { memcpy(real(to), staged.data(), staged.size()); });
  } else {
    stream(handle).add([=] { memmove(real(to), real(from), size); });
  }
  return cudaSuccess;
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t handle) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, handle);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* p, int value, size_t size, cudaStream_t handle) {
  LOCKED;
  stream(handle).add([=] { memset(real(p), value, size); });
  return cudaSuccess;
}

// Streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int) {
  LOCKED;
  *handle = (cudaStream_t)&gpu().streams.emplace_back();
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  LOCKED;
  stream(handle).finish();
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t handle) { return cudaStreamSynchronize(handle); }
cudaError_t cudaDeviceSynchronize() {
  LOCKED;
  gpu().finish();
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  gpu();
  *handle = (cudaEvent_t) new Event;
  return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete (Event*)handle;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  LOCKED;
  *(Event*)handle = {&stream(on), stream(on).queued};
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t on, unsigned) { return cudaEventRecord(handle, on); }
cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  LOCKED;
  Event& event = *(Event*)handle;
  if (event.stream) event.stream->run_to(event.mark);
  return cudaSuccess;
}
// Work that is polled for ends in time, though not at once.
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  LOCKED;
  Event& event = *(Event*)handle;
  if (event.stream && event.stream->done < event.mark && event.polls++ < 3) return fail(cudaErrorNotReady);
  return cudaEventSynchronize(handle);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t waiter, cudaEvent_t handle, unsigned) {
  LOCKED;
  Event event = *(Event*)handle;
  if (event.stream && event.stream != &stream(waiter)) stream(waiter).add([=] { event.stream->run_to(event.mark); });
  return cudaSuccess;
}

// No stream is ever captured into a graph.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(handle, status);
}

// Kernels. kernels.py stands in for them, and one that it misses must not pass for done.

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return fail(cudaErrorNotSupported); }
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t) { return fail(cudaErrorNotSupported); }
cudaError_t __cudaGetKernel(void*, const void*) { return fail(cudaErrorNotSupported); }
cudaError_t __cudaPushCallConfiguration(dim3, dim3, size_t, void*) { return fail(cudaErrorNotSupported); }

uintptr_t simcuda_host_address(void* p) { return uintptr_t(real(p)); }

// Queues what a kernel writes to a strided tensor. ``from`` holds its elements in row-major order.
void simcuda_write(cudaStream_t handle, void* to, const char* from, int itemsize, int rank, int64_t* sizes, int64_t* strides) {
  LOCKED;
  size_t count = itemsize;
  for (int dim = 0; dim < rank; dim++) count *= sizes[dim];
  std::vector<int64_t> shape(sizes, sizes + rank), steps(strides, strides + rank);
  Stream& queue = handle ? stream(handle) : machine.gpus[device_of(to)].streams[0];
  queue.add([=, staged = std::string(from, count)] {
    scatter(real(to), staged.data(), itemsize, rank, shape.data(), steps.data());
  });
}
}
