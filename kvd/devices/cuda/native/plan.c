#include "plan.h"

/* One row has no pitch of its own, so it gets the one with which it can join a solid run. */
static Rectangle normalized(Rectangle rectangle) {
    if (rectangle.rows == 1) {
        rectangle.source_pitch = rectangle.width;
        rectangle.destination_pitch = rectangle.width;
    }
    return rectangle;
}

static int64_t chunk_of(const Rectangle *rectangle, Limits limits) {
    int64_t offset = limits.pool_is_source ? rectangle->source : rectangle->destination;
    return offset / limits.chunk_bytes;
}

static int continues(const Rectangle *before, const Rectangle *after, Limits limits) {
    return after->source == before->source + before->rows * before->source_pitch &&
           after->destination == before->destination + before->rows * before->destination_pitch &&
           after->width == before->width &&
           after->source_pitch == before->source_pitch &&
           after->destination_pitch == before->destination_pitch &&
           chunk_of(after, limits) == chunk_of(before, limits);
}

static void emit_run(int64_t source, int64_t destination, int64_t size, Emit *emit, void *context) {
    emit(context, &(Rectangle){source, destination, size, 1, size, size});
}

static void split(const Rectangle *whole, Limits limits, Emit *emit, void *context) {
    if (whole->source_pitch == whole->width && whole->destination_pitch == whole->width) {
        emit_run(whole->source, whole->destination, whole->width * whole->rows, emit, context);
    } else if (whole->source_pitch <= limits.max_pitch &&
               whole->destination_pitch <= limits.max_pitch) {
        emit(context, whole);
    } else {
        for (int64_t row = 0; row < whole->rows; row++) {
            int64_t source = whole->source + row * whole->source_pitch;
            int64_t destination = whole->destination + row * whole->destination_pitch;
            emit_run(source, destination, whole->width, emit, context);
        }
    }
}

void plan_copies(const Rectangle *rectangles, size_t count, Limits limits, Emit *emit, void *context) {
    size_t next = 0;
    while (next < count) {
        Rectangle merged = normalized(rectangles[next++]);
        for (; next < count; next++) {
            Rectangle following = normalized(rectangles[next]);
            if (!continues(&merged, &following, limits))
                break;
            merged.rows += following.rows;
        }
        split(&merged, limits, emit, context);
    }
}
