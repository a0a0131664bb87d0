/* One GPU's copy loop. loop.c says how it works. */

#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "batch.h"
#include "pace.h"

enum { LOAD, STORE, DIRECTIONS }; /* as `Direction` in rectangles.py */
enum { MOST_BATCHES = 32 };       /* queued on a stream; each has an event */

typedef struct Fence {
    CUipcEventHandle handle;
    CUevent event;
    SLIST_ENTRY(Fence) link;
} Fence;

/* An engine's memory. It must outlive its jobs. */
typedef struct {
    Route route;
    atomic_int cancelled;
    SLIST_HEAD(, Fence) fences; /* clients reuse their events, so each is opened once */
} Mapping;

typedef struct Job {
    uint64_t number;
    Mapping *mapping;
    int direction;
    int is_urgent;
    CUipcEventHandle fence;
    double fence_deadline;

    int may_start;
    size_t next;         /* the first rectangle that is not queued yet */
    int64_t bytes_left;  /* from there on */
    uint64_t ends_after; /* this many of its lane's batches */

    int timed_out; /* waiting for its fence */
    Failure failure;

    TAILQ_ENTRY(Job) link;
    size_t count;
    Rectangle rectangles[];
} Job;

typedef TAILQ_HEAD(Jobs, Job) Jobs;

typedef struct {
    CUevent event;
    Job *job;
    int64_t bytes;
} QueuedBatch;

/* One direction's stream. */
typedef struct {
    CUstream stream;
    Jobs ready;  /* urgent ones first, and otherwise as their fences fired */
    Jobs ending; /* nothing more is queued for these */
    QueuedBatch batches[MOST_BATCHES]; /* a ring, indexed by the two counts below */
    uint64_t batches_queued;
    uint64_t batches_ended;
    int64_t bytes_queued;
    Pace pace;
} Lane;

typedef struct {
    Driver driver;
    int ended_fd; /* an eventfd, signalled when `ended` gets its first job */

    /* Shared with other threads, under the mutex. */
    pthread_mutex_t mutex;
    pthread_cond_t work_came;
    pthread_cond_t went_quiet;
    Jobs inbox;
    Jobs ended;
    int has_news; /* the loop must look at these fields before it sleeps again */
    int has_cancellations;
    int must_pause;
    int is_paused;
    int must_stop;

    /* The loop's own. */
    Jobs fenced;
    double fence_nap;
    Lane lanes[DIRECTIONS];
    Failure first_failure; /* with `ruin`, why the loop has given up */
    Failure ruin;
} Loop;

/* The caller zeroes the loop first, and then fills in the driver, descriptor, streams and events. */
void loop_init(Loop *loop);
void loop_destroy(Loop *loop);

/* Returns after `loop_stop`, or with `ruin` set. The GPU's context must be current. */
void loop_run(Loop *loop);

/* Any thread may call these. */
void loop_submit(Loop *loop, Job *job, double fence_timeout);
void loop_cancel(Loop *loop, Mapping *mapping);
void loop_take_ended(Loop *loop, Jobs *into);
void loop_pause(Loop *loop); /* returns once no batch is queued, and none will be until resumed */
void loop_resume(Loop *loop);
void loop_stop(Loop *loop);

/* Returns 0 if there is no memory. */
int mapping_add_fence(Mapping *mapping, const CUipcEventHandle *handle, CUevent event);
