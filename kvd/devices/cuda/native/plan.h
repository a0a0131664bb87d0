/* Fits rectangles to what copy engines can do. Arithmetic only. */

#pragma once

#include <stddef.h>
#include <stdint.h>

/* A row of `Descriptors` in rectangles.py, and `Descriptor` in copy.cu. */
typedef struct {
    int64_t source, destination, width, rows, source_pitch, destination_pitch;
} Rectangle;

typedef struct {
    int64_t max_pitch;   /* the furthest that a 2D copy can step from row to row */
    int64_t chunk_bytes; /* each chunk of the pool is pinned on its own, and no copy can span two */
    int pool_is_source;
} Limits;

/* A copy of one row is a 1D copy, and any other a 2D copy. */
typedef void Emit(void *context, const Rectangle *copy);

/* Emits as few copies as move the same bytes. The rectangles hold offsets, not addresses. */
void plan_copies(const Rectangle *rectangles, size_t count, Limits limits, Emit *emit, void *context);
