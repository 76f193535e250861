// A non-blocking librccl for the mock GPUs of one process. A call completes once all ranks have made it.
#include <rccl/rccl.h>

#include <map>
#include <mutex>
#include <vector>

#include "emulated_gpus.h"

#if NCCL_VERSION_CODE < 21400
struct ncclConfig_t { size_t size; unsigned magic, version; int blocking; };
#define ncclInProgress ncclResult_t(7)
#endif

struct BarrierState { int size = 0, arrived = 0, generation = 0; std::vector<float> sums, result; };
struct ncclComm { BarrierState* barrier; int rank, device, generation; hipStream_t stream; void* target; };

namespace {

// Sums of these element counts never complete. The first reports a network error on rank 1.
constexpr size_t FAILING_COUNT = 7 * 7, STALLING_COUNT = 9 * 9;

std::mutex mutex;
std::map<int, BarrierState> barriers;
int id_count, sum_count, abort_count;

ncclResult_t arrive(ncclComm_t communicator) {
    BarrierState& barrier = *communicator->barrier;
    communicator->generation = barrier.generation + 1;
    if (++barrier.arrived == barrier.size) barrier = {barrier.size, 0, barrier.generation + 1, {}, barrier.sums};
    return ncclInProgress;
}

}  // namespace

extern "C" {

int mock_sums() { return sum_count; }
int mock_aborts() { return abort_count; }

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t error) { return error == ncclSystemError ? "network error" : "mock error"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    std::lock_guard lock(mutex);
    return id->internal[127] = ++id_count, ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
    std::lock_guard lock(mutex);
    if (communicator->stream) communicator->stream->is_stalled = false;
    return abort_count++, delete communicator, ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
    if (rank >= size || !id.internal[127] || config->magic != 0xcafebeef || config->blocking) return ncclInvalidArgument;
    std::lock_guard lock(mutex);
    *communicator = new ncclComm{&barriers[id.internal[127]], rank};
    (void)hipGetDevice(&(*communicator)->device);
    (*communicator)->barrier->size = size;
    return arrive(*communicator);
}

ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t communicator, hipStream_t stream) {
    std::lock_guard lock(mutex);
    BarrierState& barrier = *communicator->barrier;
    Emulator* gpu = mock_emulator(stream);
    std::vector<float> terms(count);
    if (!gpu || stream->device != communicator->device || type != ncclFloat32 || operation != ncclSum ||
        barrier.generation < communicator->generation || !emulator_download(gpu, terms.data(), source, 4 * count))
        return ncclInvalidArgument;
    barrier.sums.resize(count);
    for (size_t i = 0; i < count; i++) barrier.sums[i] += terms[i];
    communicator->stream = stream, communicator->target = target, sum_count++;
    return arrive(communicator);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* status) {
    std::lock_guard lock(mutex);
    auto& [barrier, rank, device, generation, stream, target] = *communicator;
    const size_t count = barrier->result.size();
    *status = barrier->generation < generation ? ncclInProgress : ncclSuccess;
    if (*status != ncclSuccess || !target) return ncclSuccess;
    if (count == FAILING_COUNT || count == STALLING_COUNT) {
        if (stream->is_stalled && count == FAILING_COUNT && rank == 1) *status = ncclSystemError;
        return stream->is_stalled = true, ncclSuccess;
    }
    const bool is_written = emulator_upload(mock_emulator(stream), target, barrier->result.data(), 4 * count);
    target = nullptr;
    return is_written ? ncclSuccess : ncclInvalidArgument;
}

}
