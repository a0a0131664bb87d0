/* Queues one batch of rectangles on a stream, for the copy engines or for the copy kernel. */

#pragma once

#include "driver.h"
#include "plan.h"

enum { KERNEL_RECTANGLES = 80 }; /* a launch: its parameters must fit in 4 KiB */

/* The two memories of a copy, and the way between them. */
typedef struct {
    uint64_t gpu_address;
    uint64_t pool_address;
    int64_t chunk_bytes;
    int64_t max_pitch;
    CUfunction kernel; /* NULL for the copy engines */
} Route;

/* After a failure, part of the batch may be queued. */
Failure queue_batch(const Driver *driver, const Route *route, int is_load, CUstream stream,
                    const Rectangle *rectangles, size_t count);
