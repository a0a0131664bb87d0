/* A libcuda.so.1 for links.py: eight GPUs that take a copy's time but move no bytes.
 *
 * Each GPU has one link in each direction, which all of its streams share. A call costs nothing, so
 * whatever rate is missed is the daemon's doing. Pool addresses are real, and GPU addresses made up. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { GPUS = 8, NOT_READY = 600, NOT_SUPPORTED = 801, MAX_PITCH_ATTRIBUTE = 11, DEVICE_MEMORY = 2 };

static const double BYTES_PER_SECOND = 50e9;
static const uint64_t GPU_BYTES = 1ull << 40;
static const uint64_t FIRST_ADDRESS = 1ull << 56; /* above all of a process's own */

typedef struct {
    double done_at;
} Timeline; /* of a stream or an event */

static double link_free_at[GPUS][2];
static __thread int contexts[16]; /* each is a GPU's number plus one */
static __thread int depth;

static int current_gpu(void) { return contexts[depth] - 1; }
static uint64_t base_of(int gpu) { return FIRST_ADDRESS + gpu * GPU_BYTES; }
static int gpu_of(uint64_t address) { return (address - FIRST_ADDRESS) / GPU_BYTES; }
static int is_made(const Timeline *stream) { return (uintptr_t)stream > 2; }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int occupy_link(Timeline *stream, int to_gpu, uint64_t bytes) {
    double *free_at = &link_free_at[current_gpu()][to_gpu];
    double start = now();
    if (*free_at > start)
        start = *free_at;
    *free_at = stream->done_at = start + bytes / BYTES_PER_SECOND;
    return 0;
}

static int succeed(void) { return 0; }
static int refuse(void) { return NOT_SUPPORTED; }

static int driver_version(int *version) { *version = 12090; return 0; }
static int device_count(int *count) { *count = GPUS; return 0; }
static int device_at(int *device, int index) { *device = index; return 0; }
static int device_uuid(char *uuid, int device) { memset(uuid, 0x10 + device, 16); return 0; }
static int bus_id(char *text, int size, int device) { strncpy(text, "ffff:00:00.0", size); return 0; }
static int retain_context(uint64_t *context, int device) { *context = device + 1; return 0; }
static int push_context(uint64_t context) { contexts[++depth] = context; return 0; }
static int pop_context(uint64_t *context) { *context = contexts[depth--]; return 0; }
static int context_device(int *device) { *device = current_gpu(); return 0; }
static int memory_info(uint64_t *free, uint64_t *total) { *free = *total = GPU_BYTES; return 0; }
static int export_memory(char *handle, uint64_t base) { memset(handle, gpu_of(base), 64); return 0; }
static int open_memory(uint64_t *base) { *base = base_of(current_gpu()); return 0; }
static int new_timeline(Timeline **made) { *made = calloc(1, sizeof **made); return 0; }
static int query_event(Timeline *event) { return now() < event->done_at ? NOT_READY : 0; }

static int device_attribute(int *value, int attribute, int device) {
    *value = attribute == MAX_PITCH_ATTRIBUTE ? INT32_MAX : 0;
    return 0;
}

static int pointer_context(uint64_t *context, int attribute, uint64_t address) {
    *context = gpu_of(address) + 1;
    return 0;
}

static int address_range(uint64_t *base, uint64_t *size, uint64_t address) {
    *base = base_of(gpu_of(address));
    *size = GPU_BYTES;
    return 0;
}

/* The daemon opens it as a new event, which has fired: the engines run no kernels. */
static int export_event(uint64_t *handle, Timeline *event) {
    memset(handle, 0, 64);
    *handle = (uintptr_t)event;
    return 0;
}

static int record_event(Timeline *event, Timeline *stream) {
    event->done_at = is_made(stream) ? stream->done_at : 0;
    return 0;
}

static int copy_1d(uint64_t destination, uint64_t source, uint64_t size, Timeline *stream) {
    return occupy_link(stream, destination >= FIRST_ADDRESS, size);
}

static int copy_2d(const uint64_t *fields, Timeline *stream) {
    enum { DESTINATION_TYPE = 9, WIDTH = 14, HEIGHT = 15 };
    int to_gpu = (uint32_t)fields[DESTINATION_TYPE] == DEVICE_MEMORY;
    return occupy_link(stream, to_gpu, fields[WIDTH] * fields[HEIGHT]);
}

static int copy_batch(uint64_t *destinations, uint64_t *sources, uint64_t *sizes, uint64_t count,
                      void *attributes, void *starts, uint64_t kinds, void *failed, Timeline *stream) {
    uint64_t bytes = 0;
    while (count)
        bytes += sizes[--count];
    return occupy_link(stream, destinations[0] >= FIRST_ADDRESS, bytes);
}

static const struct {
    const char *name;
    void *function;
} FUNCTIONS[] = {
    {"cuCtxGetDevice", context_device},
    {"cuCtxPopCurrent", pop_context},
    {"cuCtxPushCurrent", push_context},
    {"cuDeviceGet", device_at},
    {"cuDeviceGetAttribute", device_attribute},
    {"cuDeviceGetCount", device_count},
    {"cuDeviceGetPCIBusId", bus_id},
    {"cuDeviceGetUuid", device_uuid},
    {"cuDevicePrimaryCtxRelease", succeed},
    {"cuDevicePrimaryCtxRetain", retain_context},
    {"cuDriverGetVersion", driver_version},
    {"cuEventCreate", new_timeline},
    {"cuEventDestroy", succeed},
    {"cuEventQuery", query_event},
    {"cuEventRecord", record_event},
    {"cuInit", succeed},
    {"cuIpcCloseMemHandle", succeed},
    {"cuIpcGetEventHandle", export_event},
    {"cuIpcGetMemHandle", export_memory},
    {"cuIpcOpenEventHandle", new_timeline},
    {"cuIpcOpenMemHandle", open_memory},
    {"cuMemGetAddressRange", address_range},
    {"cuMemGetInfo", memory_info},
    {"cuMemHostRegister", succeed},
    {"cuMemHostUnregister", succeed},
    {"cuMemcpy2DAsync", copy_2d},
    {"cuMemcpyAsync", copy_1d},
    {"cuMemcpyBatchAsync", copy_batch},
    {"cuPointerGetAttribute", pointer_context},
    {"cuStreamCreate", new_timeline},
};

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    *function = refuse;
    for (size_t number = 0; number < sizeof FUNCTIONS / sizeof *FUNCTIONS; number++) {
        if (!strcmp(name, FUNCTIONS[number].name))
            *function = FUNCTIONS[number].function;
    }
    if (found)
        *found = 0;
    return 0;
}
