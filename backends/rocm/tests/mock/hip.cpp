// A libamdhip64 whose GPUs are emulators. MOCK_GPUS lists their architectures, with spaces.
// A gfx90c is integrated.
//
// It runs what the mock hiprtc compiles. The real rocBLAS's kernels are loaded and their
// launches noted, but they compute nothing.
#include <hip/hip_runtime_api.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "emulated_gpus.h"

struct ihipModule_t { int device; Kernel* kernel; };
struct ihipModuleSymbol_t { ihipModule_t* module; std::string name; };
struct hipGraphNode { size_t index; std::vector<size_t> dependencies; hipKernelNodeParams launch; std::string arguments; };
struct ihipGraph { std::deque<hipGraphNode> nodes; };
struct hipGraphExec { const ihipGraph* origin; std::deque<hipGraphNode> nodes; int updates; };

namespace {

// Few enough for small tests to fill a GPU.
constexpr int MULTIPROCESSORS = 4;
constexpr int SHARED_BYTES = 64 << 10;
// The real one never takes back the memory of a graph's update.
constexpr int MAX_UPDATES = 5000;

struct Gpu { std::string architecture; int wave; Emulator* emulator; };

const std::vector<Gpu>& get_gpus() {
    static const auto* all = [] {
        auto* all = new std::vector<Gpu>;
        std::istringstream names(getenv("MOCK_GPUS") ?: "");
        for (std::string name; names >> name;) {
            const unsigned number = std::stoul(name.substr(3), nullptr, 16);
            const int wave = number < 0x1000 ? 64 : 32;
            all->push_back({name, wave, emulator_new(number, wave, MULTIPROCESSORS, SHARED_BYTES)});
        }
        return all;
    }();
    return *all;
}

std::atomic<int> graph_launches;
// Graphs between hipGraphCreate and hipGraphInstantiate. The real node IDs race if there are two.
std::atomic<int> graphs_in_construction, construction_overlaps;
thread_local int live_executables, peak_executables;
thread_local int current = 0;
thread_local hipError_t last_error = hipSuccess;
thread_local hipStream_t configured_stream;
thread_local std::string library_launches, taken_launches;

hipError_t require(bool condition, hipError_t error) { return condition ? hipSuccess : last_error = error; }
bool exists(int device) { return device >= 0 && device < (int)get_gpus().size(); }
Emulator* emulator() { return get_gpus()[current].emulator; }

hipError_t record_launch(const std::string& name, hipStream_t stream) {
    library_launches += name + "\n";
    return require(mock_emulator(stream), hipErrorInvalidHandle);
}

hipError_t set_launch(hipGraphNode& node, const hipKernelNodeParams* launch) {
    if (!launch->kernelParams || launch->extra) return require(false, hipErrorInvalidValue);
    const auto [device, kernel] = *((hipFunction_t)launch->func)->module;
    node.launch = *launch;
    node.arguments.assign((const char*)*launch->kernelParams, emulator_argument_bytes(kernel));
    return require(device == current, hipErrorInvalidDeviceFunction);
}

}  // namespace

extern "C" {

Emulator* mock_emulator(hipStream_t stream) {
    return stream && stream->device == current ? emulator() : nullptr;
}

// The names of rocBLAS's kernels that this thread has launched since it last asked.
const char* mock_take_launches() {
    taken_launches = std::move(library_launches);
    library_launches.clear();
    return taken_launches.c_str();
}

hipError_t hipInit(unsigned flags) { return require(!flags && exists(0), hipErrorNoDevice); }
hipError_t hipRuntimeGetVersion(int* version) { return *version = HIP_VERSION, hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { return *count = get_gpus().size(), hipInit(0); }
hipError_t hipGetDevice(int* device) { return *device = current, hipSuccess; }
hipError_t hipPeekAtLastError() { return last_error; }
const char* hipGetErrorName(hipError_t error) { return hipGetErrorString(error); }

const char* hipGetErrorString(hipError_t error) {
    thread_local std::string text;
    return (text = "mock error " + std::to_string(error)).c_str();
}

hipError_t hipGetLastError() {
    const hipError_t error = last_error;
    return last_error = hipSuccess, error;
}

hipError_t hipSetDevice(int device) {
    if (exists(device)) current = device;
    return require(exists(device), hipErrorInvalidDevice);
}

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_t* properties, int device) {
    if (!exists(device)) return require(false, hipErrorInvalidDevice);
    *properties = {};
    strcpy(properties->name, "Mock");
    strcpy(properties->gcnArchName, (get_gpus()[device].architecture + ":sramecc+:xnack-").c_str());
    properties->warpSize = get_gpus()[device].wave;
    properties->multiProcessorCount = MULTIPROCESSORS;
    properties->sharedMemPerBlock = SHARED_BYTES;
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
    if (!exists(device)) return require(false, hipErrorInvalidDevice);
    switch (attribute) {
        case hipDeviceAttributeIntegrated: return *value = get_gpus()[device].architecture == "gfx90c", hipSuccess;
        case hipDeviceAttributeWarpSize: return *value = get_gpus()[device].wave, hipSuccess;
        case hipDeviceAttributeMaxSharedMemoryPerBlock: return *value = SHARED_BYTES, hipSuccess;
        case hipDeviceAttributeMultiprocessorCount:
        case hipDeviceAttributePhysicalMultiProcessorCount: return *value = MULTIPROCESSORS, hipSuccess;
        default: return *value = 0, hipSuccess;
    }
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
    *stream = new ihipStream_t{current};
    return require(flags == hipStreamNonBlocking, hipErrorInvalidValue);
}

hipError_t hipStreamDestroy(hipStream_t stream) { return delete stream, hipSuccess; }
hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }
hipError_t hipStreamQuery(hipStream_t stream) { return stream && stream->is_stalled ? hipErrorNotReady : hipSuccess; }

hipError_t hipMalloc(void** address, size_t bytes) {
    return require(*address = emulator_allocate(emulator(), bytes), hipErrorOutOfMemory);
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
    return *free = *total = emulator_free_bytes(emulator()), hipSuccess;
}

hipError_t hipFree(void* address) {
    if (address) emulator_free(emulator(), address);
    return hipSuccess;
}

hipError_t hipMemcpyWithStream(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                               hipStream_t stream) {
    Emulator* gpu = mock_emulator(stream);
    const auto copy = kind == hipMemcpyHostToDevice   ? emulator_upload
                      : kind == hipMemcpyDeviceToHost ? emulator_download
                                                      : nullptr;
    return require(gpu && copy && copy(gpu, to, from, bytes), hipErrorInvalidValue);
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
    *module = new ihipModule_t{current, nullptr};
    if (memcmp(image, CODE_MAGIC, sizeof CODE_MAGIC)) return hipSuccess;
    CodeHeader header;
    memcpy(&header, image, sizeof header);
    if (get_gpus()[current].architecture != header.architecture) return require(false, hipErrorNoBinaryForGpu);
    (*module)->kernel = emulator_load(emulator(), (const char*)image + sizeof header, header.bytes);
    return require((*module)->kernel, hipErrorInvalidImage);
}

hipError_t hipModuleUnload(hipModule_t module) {
    emulator_unload(module->kernel);
    return delete module, hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
    *function = new ihipModuleSymbol_t{module, name};
    return require(!module->kernel || (*function)->name == "contract", hipErrorNotFound);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned threads, unsigned threads_y, unsigned threads_z,
                                 unsigned shared_bytes, hipStream_t stream, void** parameters,
                                 void** extra) {
    Emulator* gpu = mock_emulator(stream);
    const auto [device, kernel] = *function->module;
    const bool valid = gpu && kernel && device == current && z * threads_y * threads_z == 1 && parameters && !extra;
    if (!valid) return require(false, hipErrorInvalidValue);
    return require(emulator_launch(gpu, kernel, x, y, threads, shared_bytes, *parameters), hipErrorLaunchFailure);
}

hipError_t hipGraphCreate(hipGraph_t* graph, unsigned flags) {
    construction_overlaps += graphs_in_construction++ > 0;
    // Lets another thread start a graph, unless a lock prevents it.
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return *graph = new ihipGraph, require(!flags, hipErrorInvalidValue);
}

hipError_t hipGraphAddKernelNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t* after,
                                 size_t count, const hipKernelNodeParams* launch) {
    *node = &graph->nodes.emplace_back(hipGraphNode{graph->nodes.size()});
    for (size_t i = 0; i < count; i++) (*node)->dependencies.push_back(after[i]->index);
    return set_launch(**node, launch);
}

hipError_t hipGraphInstantiate(hipGraphExec_t* executable, hipGraph_t graph, hipGraphNode_t*, char*, size_t) {
    graphs_in_construction--;
    peak_executables = std::max(peak_executables, ++live_executables);
    return *executable = new hipGraphExec{graph, graph->nodes, 0}, hipSuccess;
}

hipError_t hipGraphExecKernelNodeSetParams(hipGraphExec_t executable, hipGraphNode_t node,
                                           const hipKernelNodeParams* launch) {
    if (node != &executable->origin->nodes.at(node->index)) return require(false, hipErrorInvalidValue);
    if (++executable->updates > MAX_UPDATES) return require(false, hipErrorOutOfMemory);
    return set_launch(executable->nodes[node->index], launch);
}

// Nodes run from the last to the first, as far as their edges allow.
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
    std::vector<bool> done(executable->nodes.size());
    bool launched = true;
    const std::function<void(size_t)> run = [&](size_t index) {
        if (done[index]) return;
        done[index] = true;
        auto& [_, after, launch, arguments] = executable->nodes[index];
        for (size_t earlier : after) run(earlier);
        const dim3 grid = launch.gridDim, block = launch.blockDim;
        void* parameter = arguments.data();
        launched &= !hipModuleLaunchKernel((hipFunction_t)launch.func, grid.x, grid.y, grid.z, block.x, block.y,
                                           block.z, launch.sharedMemBytes, stream, &parameter, nullptr);
    };
    for (size_t index = done.size(); index--;) run(index);
    graph_launches++;
    return require(launched, hipErrorLaunchFailure);
}

int mock_graph_launches() { return graph_launches; }
int mock_construction_overlaps() { return construction_overlaps; }
int mock_peak_executables() { return peak_executables; }
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) { return live_executables--, delete executable, hipSuccess; }
hipError_t hipGraphDestroy(hipGraph_t graph) { return delete graph, hipSuccess; }

// Only the real rocBLAS and MIOpen call the rest.

hipError_t hipExtModuleLaunchKernel(hipFunction_t function, uint32_t, uint32_t, uint32_t, uint32_t,
                                    uint32_t, uint32_t, size_t, hipStream_t stream) {
    return record_launch(function->name, stream);
}

hipError_t hipLaunchKernel(const void*, dim3, dim3, void**, size_t, hipStream_t stream) {
    return record_launch("built in", stream);
}

hipError_t __hipPushCallConfiguration(dim3, dim3, size_t, hipStream_t stream) {
    return configured_stream = stream, hipSuccess;
}

hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t* stream) {
    return *stream = configured_stream, hipSuccess;
}

hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) {
    return *status = hipStreamCaptureStatusNone, hipSuccess;
}

hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t, int, size_t) {
    return *blocks = 1, hipSuccess;
}

hipError_t hipDeviceTotalMem(size_t* bytes, int) { return *bytes = size_t{4} << 30, hipSuccess; }

// These succeed and do nothing. The label gives each its C name, whatever its parameters are.
#define IGNORED(NAME) int ignored_##NAME() asm(#NAME); int ignored_##NAME() { return 0; }
IGNORED(__hipRegisterFatBinary) IGNORED(__hipRegisterFunction) IGNORED(__hipUnregisterFatBinary)
IGNORED(hipMemsetAsync)

// rocBLAS and MIOpen link these, but no einsmith call is expected to reach them.
#define UNSUPPORTED(NAME) int unsupported_##NAME() asm(#NAME); int unsupported_##NAME() { return hipErrorNotSupported; }
UNSUPPORTED(hipDeviceGetDefaultMemPool) UNSUPPORTED(hipEventRecord) UNSUPPORTED(hipFreeAsync)
UNSUPPORTED(hipMallocAsync) UNSUPPORTED(hipMemPoolTrimTo) UNSUPPORTED(hipMemcpy) UNSUPPORTED(hipMemcpy2D)
UNSUPPORTED(hipMemcpy2DAsync) UNSUPPORTED(hipMemcpyAsync) UNSUPPORTED(hipPointerGetAttributes)
UNSUPPORTED(hipEventCreate) UNSUPPORTED(hipEventCreateWithFlags) UNSUPPORTED(hipEventDestroy)
UNSUPPORTED(hipEventElapsedTime) UNSUPPORTED(hipEventSynchronize) UNSUPPORTED(hipHostMalloc)
UNSUPPORTED(hipMemPtrGetInfo) UNSUPPORTED(hipModuleLaunchCooperativeKernel) UNSUPPORTED(hipModuleLoad)
UNSUPPORTED(hipStreamWaitEvent)

}
