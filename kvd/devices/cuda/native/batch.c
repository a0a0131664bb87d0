#include "batch.h"

enum {
    MOST_RUNS = 1024,    /* in one call of cuMemcpyBatchAsync */
    KERNEL_BLOCKS = 128, /* a launch: half a MiB in flight, which covers PCIe's latency */
    KERNEL_THREADS = 256,
};

typedef struct {
    const Driver *driver;
    CUstream stream;
    int is_load;
    uint64_t source_base;
    uint64_t destination_base;
    Failure failure;
} Batch;

/* The 1D copies of a batch are gathered, since each call of the driver takes microseconds. */
typedef struct {
    Batch *batch;
    size_t count;
    uint64_t sources[MOST_RUNS];
    uint64_t destinations[MOST_RUNS];
    size_t sizes[MOST_RUNS];
} Runs;

static void queue_runs(Runs *runs) {
    Batch *batch = runs->batch;
    if (runs->count > 1 && batch->driver->cuMemcpyBatchAsync) {
        CUmemcpyAttributes in_order = {.source_access_order = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
        size_t attribute_start = 0;
        size_t failed_index;
        (void)TRY(&batch->failure, batch->driver, cuMemcpyBatchAsync, runs->destinations,
                  runs->sources, runs->sizes, runs->count, &in_order, &attribute_start, 1,
                  &failed_index, batch->stream);
    } else {
        for (size_t run = 0; run < runs->count; run++)
            (void)TRY(&batch->failure, batch->driver, cuMemcpyAsync, runs->destinations[run],
                      runs->sources[run], runs->sizes[run], batch->stream);
    }
    runs->count = 0;
}

static Memcpy2DEnd end_of_copy(uint64_t address, int64_t pitch, int is_host) {
    if (is_host)
        return (Memcpy2DEnd){.memory_type = CU_MEMORYTYPE_HOST, .host = address, .pitch = pitch};
    return (Memcpy2DEnd){.memory_type = CU_MEMORYTYPE_DEVICE, .device = address, .pitch = pitch};
}

static void queue_copy(void *context, const Rectangle *copy) {
    Runs *runs = context;
    Batch *batch = runs->batch;
    uint64_t source = batch->source_base + copy->source;
    uint64_t destination = batch->destination_base + copy->destination;
    if (copy->rows > 1) {
        CUDA_MEMCPY2D described = {
            .source = end_of_copy(source, copy->source_pitch, batch->is_load),
            .destination = end_of_copy(destination, copy->destination_pitch, !batch->is_load),
            .width_in_bytes = copy->width,
            .height = copy->rows,
        };
        (void)TRY(&batch->failure, batch->driver, cuMemcpy2DAsync, &described, batch->stream);
        return;
    }
    runs->sources[runs->count] = source;
    runs->destinations[runs->count] = destination;
    runs->sizes[runs->count] = copy->width;
    if (++runs->count == MOST_RUNS)
        queue_runs(runs);
}

static void queue_on_engines(Batch *batch, const Route *route, const Rectangle *rectangles,
                             size_t count) {
    Limits limits = {route->max_pitch, route->chunk_bytes, .pool_is_source = batch->is_load};
    Runs runs; /* not zeroed: it is large */
    runs.batch = batch;
    runs.count = 0;
    plan_copies(rectangles, count, limits, queue_copy, &runs);
    queue_runs(&runs);
}

static void queue_on_kernel(Batch *batch, CUfunction kernel, const Rectangle *rectangles,
                            size_t count) {
    Rectangle argument[KERNEL_RECTANGLES] = {0}; /* CUDA takes its own copy during the launch */
    void *parameters[] = {argument};
    for (size_t first = 0; first < count; first += KERNEL_RECTANGLES) {
        unsigned taken = count - first < KERNEL_RECTANGLES ? count - first : KERNEL_RECTANGLES;
        for (unsigned number = 0; number < taken; number++) {
            argument[number] = rectangles[first + number];
            argument[number].source += batch->source_base;
            argument[number].destination += batch->destination_base;
        }
        unsigned blocks_each = (KERNEL_BLOCKS + taken - 1) / taken;
        (void)TRY(&batch->failure, batch->driver, cuLaunchKernel, kernel, taken, blocks_each, 1,
                  KERNEL_THREADS, 1, 1, 0, batch->stream, parameters, NULL);
    }
}

Failure queue_batch(const Driver *driver, const Route *route, int is_load, CUstream stream,
                    const Rectangle *rectangles, size_t count) {
    Batch batch = {
        .driver = driver,
        .stream = stream,
        .is_load = is_load,
        .source_base = is_load ? route->pool_address : route->gpu_address,
        .destination_base = is_load ? route->gpu_address : route->pool_address,
    };
    if (route->kernel)
        queue_on_kernel(&batch, route->kernel, rectangles, count);
    else
        queue_on_engines(&batch, route, rectangles, count);
    return batch.failure;
}
