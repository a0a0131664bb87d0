/* The part of the CUDA driver's ABI that the copy loop uses, so that building kvd needs no CUDA
 * toolkit. Python looks the functions up by name and version, and passes their addresses in. */

#pragma once

#include <stddef.h>
#include <stdint.h>

typedef int CUresult;
typedef void *CUevent;
typedef void *CUfunction;
typedef void *CUstream;

enum {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_READY = 600,
    CU_MEMORYTYPE_HOST = 1,
    CU_MEMORYTYPE_DEVICE = 2,
    CU_MEMCPY_SRC_ACCESS_ORDER_STREAM = 1,
};

typedef struct {
    char reserved[64];
} CUipcEventHandle;

/* CUDA_MEMCPY2D names these fields twice, once with "src" and once with "dst". */
typedef struct {
    size_t x_in_bytes;
    size_t y;
    int memory_type;
    uint64_t host;
    uint64_t device;
    void *array;
    size_t pitch;
} Memcpy2DEnd;

typedef struct {
    Memcpy2DEnd source;
    Memcpy2DEnd destination;
    size_t width_in_bytes;
    size_t height;
} CUDA_MEMCPY2D;

typedef struct {
    int source_access_order;
    int source_location_hint[2];
    int destination_location_hint[2];
    unsigned flags;
} CUmemcpyAttributes;

/* In the order of `_ENTRY_POINTS` in copier.py. */
typedef struct {
    CUresult (*cuEventQuery)(CUevent);
    CUresult (*cuEventRecord)(CUevent, CUstream);
    CUresult (*cuIpcOpenEventHandle)(CUevent *, CUipcEventHandle);
    CUresult (*cuLaunchKernel)(CUfunction, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                               unsigned block_x, unsigned block_y, unsigned block_z,
                               unsigned shared_bytes, CUstream, void **parameters, void **extra);
    CUresult (*cuMemcpy2DAsync)(const CUDA_MEMCPY2D *, CUstream);
    CUresult (*cuMemcpyAsync)(uint64_t destination, uint64_t source, size_t size, CUstream);
    /* As in CUDA 12.8, which later drivers still serve. NULL with an older driver. */
    CUresult (*cuMemcpyBatchAsync)(uint64_t *destinations, uint64_t *sources, size_t *sizes,
                                   size_t count, CUmemcpyAttributes *, size_t *attribute_starts,
                                   size_t attribute_count, size_t *failed_index, CUstream);
    CUresult (*cuStreamSynchronize)(CUstream);
} Driver;

/* The first call that failed, if `status` is not CUDA_SUCCESS. */
typedef struct {
    const char *function;
    CUresult status;
} Failure;

/* Calls the driver unless something has failed already, and gives whether all is well. */
#define TRY(failure, driver, name, ...) \
    (!(failure)->status && succeeded(failure, #name, (driver)->name(__VA_ARGS__)))

static inline int succeeded(Failure *failure, const char *function, CUresult status) {
    if (status != CUDA_SUCCESS)
        *failure = (Failure){function, status};
    return status == CUDA_SUCCESS;
}
