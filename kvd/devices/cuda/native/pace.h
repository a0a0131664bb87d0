/* Predicts when a stream's oldest batch ends, so that the loop sleeps until then and polls little.
 *
 * Links differ tenfold in speed, so the pace is learnt. It errs towards waking early: it rises only
 * to what a poll has proved, and otherwise falls with every batch. Times are in seconds. */

#pragma once

#include <stdint.h>
#include <time.h>

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

typedef struct {
    double seconds_per_byte;
    double started;   /* when the oldest batch began, as far as the loop can tell */
    double seen_busy; /* when a poll last found a batch under way */
} Pace;

/* A smaller batch's time is mostly latency. */
#define LEAST_BYTES_TO_LEARN_FROM (4 << 20)

static inline double pace_due(const Pace *pace, int64_t bytes) {
    return pace->started + pace->seconds_per_byte * bytes;
}

/* The oldest batch has been found ended at `polled`, and the next one counts as started. */
static inline void pace_learn(Pace *pace, int64_t bytes, double polled) {
    double due = pace_due(pace, bytes);
    if (bytes >= LEAST_BYTES_TO_LEARN_FROM) {
        double proved = (pace->seen_busy - pace->started) / bytes;
        double lowered = 0.95 * pace->seconds_per_byte;
        pace->seconds_per_byte = proved > lowered ? proved : lowered;
    }
    double ended = pace->seen_busy > due ? pace->seen_busy : due;
    pace->started = ended < polled ? ended : polled;
}
