// Stands in for the CUDA driver and runtime, cuBLAS and NCCL, so that torch's CUDA build runs with
// no GPU. Kernels are counted and not run, and device memory reads as zeros.
//
// Only the calls that must answer or be counted are here. launch.py adds the rest, which succeed.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <vector>

namespace {

using Address = uintptr_t;
using Ranges = std::map<Address, size_t>;  // the size of each allocation, by its start
using Lock = std::lock_guard<std::recursive_mutex>;

// No process has host memory here. Addresses are not used twice, so a stale one stays stale.
constexpr Address kDeviceStart = Address{16} << 40, kDeviceEnd = Address{48} << 40;
constexpr size_t kAlignment = 2 << 20, kMemory = size_t{80} << 30;
constexpr int kDevices = 2, kVersion = CUDART_VERSION;

// In the order of `_NAMES` in counts.py.
enum Count { kLaunches, kWaits, kCaptures, kReplays, kDangling, kProducts, kGathered, kCounts };

struct Graph {
  unsigned long long id;
  size_t nodes = 0;
  bool spoilt = false;
  std::set<Address> addresses;  // those of its operands that pass through this file
};

struct Blas {
  cudaStream_t stream;
  const void* workspace;
};

struct Machine {
  std::recursive_mutex mutex;
  std::atomic<long> counts[kCounts] = {};
  Ranges device, pinned;
  size_t used = 0, limit = kMemory;
  Address next = kDeviceStart;
  std::map<cudaStream_t, Graph*> capturing;
  std::map<void*, Blas> blas;
};

// It is never destroyed, since torch makes calls until the process is gone.
Machine& machine() {
  static auto* only = new Machine;
  return *only;
}

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local std::vector<const void*> operands;  // of the next launch

cudaError_t fail(cudaError_t error) { return last_error = error; }

template <typename Handle>
void make_handle(Handle* handle) {
  static std::atomic<Address> last{4096};
  *handle = reinterpret_cast<Handle>(last += 64);
}

bool on_device(const void* pointer) {
  auto address = reinterpret_cast<Address>(pointer);
  return kDeviceStart <= address && address < kDeviceEnd;
}

bool holds(const Ranges& ranges, Address address) {
  auto after = ranges.upper_bound(address);
  return after != ranges.begin() && address - std::prev(after)->first < std::prev(after)->second;
}

Graph* graph_of(cudaStream_t stream) {
  auto found = machine().capturing.find(stream);
  return found == machine().capturing.end() ? nullptr : found->second;
}

cudaError_t launch(cudaStream_t stream) {
  Lock lock(machine().mutex);
  auto used = std::move(operands);
  operands.clear();
  Graph* graph = graph_of(stream);
  if (!graph) {
    machine().counts[kLaunches]++;
    return cudaSuccess;
  }
  if (graph->spoilt) return fail(cudaErrorStreamCaptureInvalidated);
  graph->nodes++;
  for (const void* pointer : used) {
    if (on_device(pointer)) graph->addresses.insert(reinterpret_cast<Address>(pointer));
  }
  return cudaSuccess;
}

// As on a GPU, to wait for a stream spoils its capture.
cudaError_t wait_for(Graph* graph) {
  if (graph) {
    graph->spoilt = true;
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  machine().counts[kWaits]++;
  return cudaSuccess;
}

// Those of an H100.
int attribute(int name) {
  static const std::map<int, int> known = {
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrMultiProcessorCount, 132},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMaxBlocksPerMultiprocessor, 32},
      {cudaDevAttrMaxBlockDimX, 1024},
      {cudaDevAttrMaxBlockDimY, 1024},
      {cudaDevAttrMaxBlockDimZ, 64},
      {cudaDevAttrMaxGridDimX, INT32_MAX},
      {cudaDevAttrMaxGridDimY, UINT16_MAX},
      {cudaDevAttrMaxGridDimZ, UINT16_MAX},
      {cudaDevAttrMaxRegistersPerBlock, 64 << 10},
      {cudaDevAttrMaxRegistersPerMultiprocessor, 64 << 10},
      {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, 227 << 10},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 228 << 10},
      {cudaDevAttrL2CacheSize, 50 << 20},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
      {cudaDevAttrClockRate, 1980000},
      {cudaDevAttrMemoryClockRate, 2619000},
  };
  auto found = known.find(name);
  return found == known.end() ? 0 : found->second;
}

template <typename Result, typename Value, typename Given>
Result answer(Value* place, Given value) {
  if (place) *place = static_cast<Value>(value);
  return Result{};  // which is success in all four libraries
}

}  // namespace

extern "C" {

// For the tests

long stub_count(int index) { return machine().counts[index]; }

void stub_limit_memory(size_t more) { machine().limit = more ? machine().used + more : kMemory; }

// The runtime: devices and errors

cudaError_t cudaGetDeviceCount(int* count) { return answer<cudaError_t>(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return answer<cudaError_t>(device, current_device); }
cudaError_t cudaSetDevice(int device) { return answer<cudaError_t>(&current_device, device); }
cudaError_t cudaDriverGetVersion(int* version) { return answer<cudaError_t>(version, kVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer<cudaError_t>(version, kVersion); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer<cudaError_t>(can, 0); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  return answer<cudaError_t>(value, attribute(name));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  strcpy(device->name, "Stub H100");
  device->totalGlobalMem = kMemory;
  device->unifiedAddressing = 1;
  device->major = attribute(cudaDevAttrComputeCapabilityMajor);
  device->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  device->warpSize = attribute(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  device->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  device->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  device->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  device->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  device->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  device->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  device->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int dim = 0; dim < 3; dim++) {
    device->maxThreadsDim[dim] = attribute(cudaDevAttrMaxBlockDimX + dim);
    device->maxGridSize[dim] = attribute(cudaDevAttrMaxGridDimX + dim);
  }
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorStreamCaptureUnsupported) return "a capturing stream was waited for";
  if (error == cudaErrorStreamCaptureInvalidated) return "the capture has failed before";
  return "an error of the stub driver";
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  return answer<cudaError_t>(
      found, *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

// The runtime: memory

cudaError_t cudaMalloc(void** pointer, size_t size) {
  Machine& own = machine();
  Lock lock(own.mutex);
  if (own.used + size > own.limit) return fail(cudaErrorMemoryAllocation);
  *pointer = reinterpret_cast<void*>(own.next);
  own.device[own.next] = size;
  own.used += size;
  own.next += (size / kAlignment + 2) * kAlignment;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  Lock lock(machine().mutex);
  auto allocation = machine().device.extract(reinterpret_cast<Address>(pointer));
  if (allocation) machine().used -= allocation.mapped();
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock(machine().mutex);
  *free = machine().limit - machine().used;
  return answer<cudaError_t>(total, kMemory);
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  Lock lock(machine().mutex);
  *pointer = calloc(size, 1);
  machine().pinned[reinterpret_cast<Address>(*pointer)] = size;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  Lock lock(machine().mutex);
  machine().pinned.erase(reinterpret_cast<Address>(pointer));
  free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  Lock lock(machine().mutex);
  *found = {};
  found->devicePointer = const_cast<void*>(pointer);
  if (on_device(pointer)) found->type = cudaMemoryTypeDevice;
  if (holds(machine().pinned, reinterpret_cast<Address>(pointer))) found->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (!on_device(target)) memset(target, 0, size);
  operands = {target, source};
  return launch(stream);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(target, source, size, kind, nullptr);
  return cudaDeviceSynchronize();
}

cudaError_t cudaMemsetAsync(void* target, int, size_t, cudaStream_t stream) {
  operands = {target};
  return launch(stream);
}

// The runtime: kernels. nvcc turns `kernel<<<...>>>()` into the calls that begin with `__`.

static thread_local cudaLaunchConfig_t pushed;

void** __cudaRegisterFatBinary(void*) {
  static void* binary;
  return &binary;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared = pushed.dynamicSmemBytes;
  return answer<cudaError_t>(stream, pushed.stream);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return answer<cudaError_t>(kernel, function);
}

cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->ptxVersion = kernel->binaryVersion = 10 * attribute(cudaDevAttrComputeCapabilityMajor);
  kernel->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  kernel->maxDynamicSharedSizeBytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  kernel->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return answer<cudaError_t>(blocks, 2);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer<cudaError_t>(blocks, 2);
}

// The runtime: streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer<cudaError_t>(greatest, -5);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  make_handle(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock(machine().mutex);
  return wait_for(graph_of(stream));
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock(machine().mutex);
  auto& capturing = machine().capturing;
  return wait_for(capturing.empty() ? nullptr : capturing.begin()->second);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  make_handle(event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return answer<cudaError_t>(milliseconds, 5);  // so that inductor's tuning ends soon
}

// The runtime: graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  static unsigned long long last_id = 0;
  Lock lock(machine().mutex);
  machine().capturing[stream] = new Graph{++last_id};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* result) {
  Lock lock(machine().mutex);
  Graph* graph = graph_of(stream);
  machine().capturing.erase(stream);
  *result = nullptr;
  if (!graph || graph->spoilt) return fail(cudaErrorStreamCaptureInvalidated);
  machine().counts[kCaptures]++;
  return answer<cudaError_t>(result, reinterpret_cast<cudaGraph_t>(graph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Lock lock(machine().mutex);
  Graph* graph = graph_of(stream);
  if (!graph) return answer<cudaError_t>(status, cudaStreamCaptureStatusNone);
  return answer<cudaError_t>(
      status, graph->spoilt ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* result,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  Lock lock(machine().mutex);
  if (Graph* graph = graph_of(stream)) {
    answer<cudaError_t>(id, graph->id);
    answer<cudaError_t>(result, reinterpret_cast<cudaGraph_t>(graph));
  }
  answer<cudaError_t>(nodes, nullptr);
  answer<cudaError_t>(edges, nullptr);
  answer<cudaError_t>(count, 0);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return answer<cudaError_t>(count, reinterpret_cast<Graph*>(graph)->nodes);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  return answer<cudaError_t>(ready, reinterpret_cast<cudaGraphExec_t>(graph));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(ready, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  Lock lock(machine().mutex);
  machine().counts[kReplays]++;
  for (Address address : reinterpret_cast<Graph*>(graph)->addresses) {
    if (!holds(machine().device, address)) {
      machine().counts[kDangling]++;
      break;
    }
  }
  return cudaSuccess;
}

// The driver, which Triton and inductor call

static const auto kContext = reinterpret_cast<CUcontext>(16);

CUresult cuDriverGetVersion(int* version) { return answer<CUresult>(version, kVersion); }
CUresult cuDeviceGetCount(int* count) { return answer<CUresult>(count, kDevices); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer<CUresult>(device, index); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer<CUresult>(device, current_device); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer<CUresult>(context, kContext); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer<CUresult>(is_active, 1);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
  return answer<CUresult>(value, attribute(name));
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  return answer<CUresult>(text, cudaGetErrorString(static_cast<cudaError_t>(error)));
}

CUresult cuGetProcAddress(const char*, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  *function = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  make_handle(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) { return cuModuleLoadData(module, path); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  make_handle(function);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction) {
  if (name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer<CUresult>(value, 1024);
  return answer<CUresult>(value, name == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

// A launcher asks this of each operand.
CUresult cuPointerGetAttribute(void* result, CUpointer_attribute, CUdeviceptr address) {
  auto* pointer = reinterpret_cast<const void*>(address);
  if (!on_device(pointer)) return CUDA_ERROR_INVALID_VALUE;
  operands.push_back(pointer);
  return answer<CUresult>(static_cast<CUdeviceptr*>(result), address);
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned rows, unsigned layers, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void**, void**) {
  if (rows > UINT16_MAX || layers > UINT16_MAX) return CUDA_ERROR_INVALID_VALUE;
  return static_cast<CUresult>(launch(stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  return static_cast<CUresult>(launch(config->hStream));
}

// cuBLAS

int cublasCreate_v2(void** handle) {
  make_handle(handle);
  return 0;
}

int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }

int cublasSetStream_v2(void* handle, cudaStream_t stream) {
  Lock lock(machine().mutex);
  return answer<int>(&machine().blas[handle].stream, stream);
}

int cublasSetWorkspace_v2(void* handle, void* workspace, size_t) {
  Lock lock(machine().mutex);
  return answer<int>(&machine().blas[handle].workspace, workspace);
}

// launch.py sends all products here but the next.
int stub_product(void* handle) {
  Lock lock(machine().mutex);
  machine().counts[kProducts]++;
  operands = {machine().blas[handle].workspace};
  launch(machine().blas[handle].stream);
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void* left, void*, void* right, void*, void*, void*, void*,
                   void* result, void*, void*, void* workspace, size_t, cudaStream_t stream) {
  machine().counts[kProducts]++;
  operands = {left, right, result, workspace};
  launch(stream);
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return answer<int>(found, 1);
}

// NCCL

int ncclGetVersion(int* version) { return answer<int>(version, 23007); }
int ncclCommGetAsyncError(void*, int* error) { return answer<int>(error, 0); }

struct Communicator {
  int size, rank;
};

struct UniqueId {
  char bytes[128];
};

int ncclCommInitRank(Communicator** made, int size, UniqueId, int rank) {
  return answer<int>(made, new Communicator{size, rank});
}

int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank, void*) {
  return ncclCommInitRank(made, size, id, rank);
}

int ncclCommCount(Communicator* own, int* size) { return answer<int>(size, own->size); }
int ncclCommUserRank(Communicator* own, int* rank) { return answer<int>(rank, own->rank); }

int ncclAllGather(const void*, void*, size_t count, int dtype, void*, cudaStream_t) {
  constexpr int kBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by `ncclDataType_t`
  machine().counts[kGathered] += count * kBytes[dtype];
  return 0;
}

}  // extern "C"
