/* A stand-in for the CUDA runtime, which is preloaded ahead of NVIDIA's.

   Device memory is host memory. All work is done at once, so streams and events never have to
   wait. No CUDA kernel can be launched; kernels.py gives torch other ones. */

#include <driver_types.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "devices.h"

static __thread int current_device;
static __thread cudaError_t last_error;
/* The process that first used a device. As with CUDA, its forked children cannot use any. */
static pid_t context_owner;

static cudaError_t fail(cudaError_t error) { return last_error = error; }

static cudaError_t use_context(void) {
    if (context_owner == 0) context_owner = getpid();
    return context_owner == getpid() ? cudaSuccess : fail(cudaErrorInitializationError);
}

/* A watch sets this. It is called whenever the host would have to wait for a device. */
void (*on_wait)(void);

static cudaError_t wait_for_device(void) {
    if (on_wait) on_wait();
    return use_context();
}

#define WAITS(function) cudaError_t function() { return wait_for_device(); }
#define DOES_NOTHING(function) cudaError_t function() { return use_context(); }
#define IS_REFUSED(function) cudaError_t function() { return fail(cudaErrorNotSupported); }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

/* Devices. */

cudaError_t cudaGetDeviceCount(int *count) {
    *count = visible_devices();
    return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return use_context();
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= visible_devices()) return fail(cudaErrorInvalidDevice);
    current_device = device;
    return use_context();
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    memset(properties, 0, sizeof *properties);
    strcpy(properties->name, DEVICE_NAME);
    /* With this compute capability, torch allows bf16 and TF32. */
    properties->major = 9;
    properties->totalGlobalMem = DEVICE_BYTES;
    properties->multiProcessorCount = 128;
    properties->warpSize = 32;
    properties->uuid.bytes[0] = device + 1;
    return cudaSuccess;
}

static cudaError_t answer(int *result, int value) {
    *result = value;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) { return answer(version, 99000); }
cudaError_t cudaDeviceGetAttribute(int *value) { return answer(value, 1); }
cudaError_t cudaDeviceCanAccessPeer(int *can) { return answer(can, 0); }

/* Memory. torch's allocators ask for few and large blocks, so a list of them is enough. */

struct block {
    char *start;
    size_t size;
    enum cudaMemoryType type;
    int device;
    struct block *next;
};

static struct block *blocks;
static size_t used_bytes[MOST_DEVICES];
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static cudaError_t allocate(void **start, size_t size, enum cudaMemoryType type) {
    if (use_context()) return last_error;
    size_t device_bytes = type == cudaMemoryTypeDevice ? size : 0;
    if (used_bytes[current_device] + device_bytes > DEVICE_BYTES || posix_memalign(start, 512, size))
        return fail(cudaErrorMemoryAllocation);
    struct block *block = malloc(sizeof *block);
    pthread_mutex_lock(&blocks_lock);
    *block = (struct block){*start, size, type, current_device, blocks};
    blocks = block;
    used_bytes[current_device] += device_bytes;
    pthread_mutex_unlock(&blocks_lock);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **start, size_t size) {
    return allocate(start, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void **start, size_t size) {
    return allocate(start, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *start) {
    pthread_mutex_lock(&blocks_lock);
    struct block **link = &blocks;
    while (*link && (*link)->start != start) link = &(*link)->next;
    struct block *block = *link;
    if (block) {
        if (block->type == cudaMemoryTypeDevice) used_bytes[block->device] -= block->size;
        *link = block->next;
        free(block->start);
        free(block);
    }
    pthread_mutex_unlock(&blocks_lock);
    return use_context();
}

cudaError_t cudaFreeHost(void *start) { return cudaFree(start); }

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = DEVICE_BYTES;
    *free_bytes = DEVICE_BYTES - used_bytes[current_device];
    return use_context();
}

/* Whether an address is in pageable, pinned or device memory. kernels.py asks this too. */
enum cudaMemoryType memory_type(const char *address) {
    pthread_mutex_lock(&blocks_lock);
    struct block *block = blocks;
    while (block && (address < block->start || address >= block->start + block->size))
        block = block->next;
    enum cudaMemoryType type = block ? block->type : cudaMemoryTypeUnregistered;
    pthread_mutex_unlock(&blocks_lock);
    return type;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
    memset(attributes, 0, sizeof *attributes);
    attributes->type = memory_type(address);
    return use_context();
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size) {
    memmove(target, source, size);
    return use_context();
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size) {
    memset(target, value, size);
    return use_context();
}

/* Streams. Each is just a number. */

cudaError_t cudaStreamCreateWithPriority(long *stream) {
    static long newest = 16;
    *stream = __sync_add_and_fetch(&newest, 16);
    return use_context();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    return answer(highest, -3);
}

cudaError_t cudaStreamIsCapturing(void *stream, int *status) { return answer(status, 0); }
cudaError_t cudaStreamGetCaptureInfo(void *stream, int *status) { return answer(status, 0); }

WAITS(cudaStreamSynchronize)
WAITS(cudaDeviceSynchronize)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)

/* Events. Each holds the time at which the host recorded it. */

struct event {
    int device;
    double milliseconds;
};

cudaError_t cudaEventCreateWithFlags(struct event **event) {
    *event = calloc(1, sizeof **event);
    (*event)->device = current_device;
    return use_context();
}

cudaError_t cudaEventRecord(struct event *event) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return use_context();
}

cudaError_t cudaEventRecordWithFlags(struct event *event) { return cudaEventRecord(event); }

cudaError_t cudaEventElapsedTime(float *milliseconds, struct event *start, struct event *end) {
    if (start->device != end->device || !start->milliseconds || !end->milliseconds)
        return fail(cudaErrorInvalidResourceHandle);
    *milliseconds = end->milliseconds - start->milliseconds;
    return use_context();
}

cudaError_t cudaEventDestroy(struct event *event) {
    free(event);
    return use_context();
}

DOES_NOTHING(cudaEventQuery)
WAITS(cudaEventSynchronize)

/* An operator that still has its CUDA kernel fails, rather than leave its result unwritten. */

IS_REFUSED(cudaLaunchKernel)
IS_REFUSED(cudaLaunchKernelExC)
IS_REFUSED(__cudaLaunchKernel)
IS_REFUSED(__cudaPushCallConfiguration)

/* torch also makes these two calls to the driver, whose name this library has. */

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    return answer(is_active, context_owner != 0);
}

int cuCtxGetCurrent(void **context) {
    *context = &context_owner;
    return cudaSuccess;
}
