/* One GPU's copy loop. It runs on a thread of its own, and never holds the GIL.
 *
 * A job is a whole load or store. It passes through these lists:
 *
 *     inbox -> fenced -> its lane's ready -> its lane's ending -> ended
 *
 * PCIe carries both directions at once, so loads and stores each have a lane with its own stream.
 * A job is cut into batches, and a lane queues only a few milliseconds of them. That is enough to
 * keep the link busy while this thread sleeps. It also bounds how long a new job waits for the
 * link, and what a killed daemon leaves running.
 *
 * What must stay true:
 *
 * - A job is reported only when none of its batches can still run, even if it failed or was
 *   cancelled. Its blocks and slots are reused at once.
 * - Stores end in the order in which their fences fired, urgent ones first. A store with nothing
 *   to copy relies on that to wait for an earlier store of the same blocks.
 * - Nothing waits on the GPU. A stream told to wait for a dead process's fence would wait for
 *   ever, with everyone's copies behind it. So fences are polled, and so are the batches' events.
 * - The mutex is never held during a call of the driver, since the event loop takes it too.
 */

#include "loop.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <time.h>

enum {
    BATCH_BYTES = 32 << 20,
    BATCH_ROWS = 8192, /* tiny rows take their time in the driver's calls, not on the link */
    QUEUED_BYTES = 4 * BATCH_BYTES,
    OLDEST_LOADS_TURN = 4, /* of so many batches, one goes to the oldest load */
};

/* In seconds. A request waits for a load's fence, and nobody for a store's. */
static const double SHORTEST_NAP = 20e-6;
static const double LONGEST_NAP = 1.5e-3;
static const double LONGEST_NAP_FOR_A_LOADS_FENCE = 250e-6;
static const double FOR_EVER = 1e9;

static double least(double first, double second) { return first < second ? first : second; }

static void move(Job *job, Jobs *from, Jobs *to) {
    TAILQ_REMOVE(from, job, link);
    TAILQ_INSERT_TAIL(to, job, link);
}

/* Failures */

/* Waits out whatever part of the job was queued. A context that cannot even do that is lost. */
static void fail(Loop *loop, Job *job, Failure failure) {
    if (loop->ruin.status)
        return;
    job->failure = failure;
    loop->first_failure = failure;
    (void)TRY(&loop->ruin, &loop->driver, cuStreamSynchronize, loop->lanes[job->direction].stream);
}

static int is_abandoned(const Job *job) {
    return job->failure.status || job->timed_out || job->mapping->cancelled;
}

/* A job whose event cannot be queried fails, and its event counts as fired. */
static int has_fired(Loop *loop, Job *job, CUevent event) {
    CUresult status = loop->driver.cuEventQuery(event);
    if (status != CUDA_SUCCESS && status != CUDA_ERROR_NOT_READY)
        fail(loop, job, (Failure){"cuEventQuery", status});
    return status != CUDA_ERROR_NOT_READY;
}

/* Fences */

int mapping_add_fence(Mapping *mapping, const CUipcEventHandle *handle, CUevent event) {
    Fence *fence = malloc(sizeof *fence);
    if (fence) {
        *fence = (Fence){.handle = *handle, .event = event};
        SLIST_INSERT_HEAD(&mapping->fences, fence, link);
    }
    return fence != NULL;
}

static CUevent open_fence(Loop *loop, Job *job) {
    Fence *fence;
    SLIST_FOREACH(fence, &job->mapping->fences, link) {
        if (!memcmp(&fence->handle, &job->fence, sizeof job->fence))
            return fence->event;
    }
    CUevent event = NULL;
    CUresult status = loop->driver.cuIpcOpenEventHandle(&event, job->fence);
    if (status == CUDA_SUCCESS && !mapping_add_fence(job->mapping, &job->fence, event))
        status = CUDA_ERROR_OUT_OF_MEMORY;
    if (status != CUDA_SUCCESS)
        fail(loop, job, (Failure){"cuIpcOpenEventHandle", status});
    return event;
}

static int has_stopped_waiting(Loop *loop, Job *job) {
    if (is_abandoned(job))
        return 1;
    CUevent fence = open_fence(loop, job);
    if (job->failure.status || has_fired(loop, job, fence))
        return 1;
    job->timed_out = now() > job->fence_deadline;
    return job->timed_out;
}

static void make_ready(Lane *lane, Job *job) {
    Job *ordinary = job->is_urgent ? TAILQ_FIRST(&lane->ready) : NULL;
    while (ordinary && ordinary->is_urgent)
        ordinary = TAILQ_NEXT(ordinary, link);
    if (ordinary)
        TAILQ_INSERT_BEFORE(ordinary, job, link);
    else
        TAILQ_INSERT_TAIL(&lane->ready, job, link);
}

static void begin_ending(Lane *lane, Job *job, Jobs *from) {
    job->ends_after = lane->batches_queued;
    move(job, from, &lane->ending);
}

static void poll_fences(Loop *loop) {
    /* Newest first. Otherwise two fences of one stream could fire between their polls, and the
     * later job would overtake the earlier. */
    Job *job;
    TAILQ_FOREACH_REVERSE(job, &loop->fenced, Jobs, link) {
        job->may_start = has_stopped_waiting(loop, job);
    }
    for (Job *next = TAILQ_FIRST(&loop->fenced); (job = next);) {
        next = TAILQ_NEXT(job, link);
        Lane *lane = &loop->lanes[job->direction];
        if (is_abandoned(job)) {
            begin_ending(lane, job, &loop->fenced);
        } else if (job->may_start) {
            TAILQ_REMOVE(&loop->fenced, job, link);
            make_ready(lane, job);
        }
    }
}

/* Lanes */

/* So that a dead engine's memory does not wait for the copies of others. */
static void drop_cancelled(Lane *lane) {
    for (Job *job, *next = TAILQ_FIRST(&lane->ready); (job = next);) {
        next = TAILQ_NEXT(job, link);
        if (job->mapping->cancelled)
            begin_ending(lane, job, &lane->ready);
    }
}

/* The load with the least left goes first, so a small one does not wait behind a large one. The
 * oldest gets a fixed share of the batches, so small ones cannot starve it. */
static Job *choose_job(Lane *lane, int direction) {
    Job *chosen = TAILQ_FIRST(&lane->ready);
    if (direction == STORE || lane->batches_queued % OLDEST_LOADS_TURN == 0)
        return chosen;
    Job *job;
    TAILQ_FOREACH(job, &lane->ready, link) {
        if (job->bytes_left < chosen->bytes_left)
            chosen = job;
    }
    return chosen;
}

static int is_busy(const Lane *lane) { return lane->batches_queued > lane->batches_ended; }

static int can_feed(const Lane *lane) {
    return !TAILQ_EMPTY(&lane->ready) &&
           lane->batches_queued - lane->batches_ended < MOST_BATCHES &&
           lane->bytes_queued + BATCH_BYTES / 2 <= QUEUED_BYTES;
}

static void queue_next_batch(Loop *loop, Lane *lane, Job *job) {
    const Rectangle *first = &job->rectangles[job->next];
    size_t count = 0;
    int64_t bytes = 0;
    int64_t rows = 0;
    while (job->next + count < job->count && bytes < BATCH_BYTES && rows < BATCH_ROWS) {
        bytes += first[count].width * first[count].rows;
        rows += first[count].rows;
        count++;
    }
    job->next += count;
    job->bytes_left -= bytes;

    if (!is_busy(lane))
        lane->pace.started = now();
    QueuedBatch *batch = &lane->batches[lane->batches_queued % MOST_BATCHES];
    const Route *route = &job->mapping->route;
    int is_load = job->direction == LOAD;
    Failure failure = queue_batch(&loop->driver, route, is_load, lane->stream, first, count);
    if (!TRY(&failure, &loop->driver, cuEventRecord, batch->event, lane->stream)) {
        fail(loop, job, failure);
        return;
    }
    batch->job = job;
    batch->bytes = bytes;
    lane->batches_queued++;
    lane->bytes_queued += bytes;
}

static void feed(Loop *loop, int direction) {
    Lane *lane = &loop->lanes[direction];
    Job *job = choose_job(lane, direction);
    if (job->next < job->count && !is_abandoned(job))
        queue_next_batch(loop, lane, job);
    if (job->next == job->count || is_abandoned(job))
        begin_ending(lane, job, &lane->ready);
}

static void poll_batches(Loop *loop, Lane *lane) {
    while (is_busy(lane)) {
        QueuedBatch *batch = &lane->batches[lane->batches_ended % MOST_BATCHES];
        double polled = now();
        if (!has_fired(loop, batch->job, batch->event)) {
            lane->pace.seen_busy = polled;
            return;
        }
        pace_learn(&lane->pace, batch->bytes, polled);
        lane->batches_ended++;
        lane->bytes_queued -= batch->bytes;
    }
}

/* The loop */

static void report_ended(Loop *loop, Lane *lane) {
    Job *job;
    while ((job = TAILQ_FIRST(&lane->ending)) && job->ends_after <= lane->batches_ended) {
        pthread_mutex_lock(&loop->mutex);
        int is_first = TAILQ_EMPTY(&loop->ended);
        move(job, &lane->ending, &loop->ended);
        pthread_mutex_unlock(&loop->mutex);
        if (is_first)
            eventfd_write(loop->ended_fd, 1);
    }
}

/* The queued bytes up to the next moment that needs the loop: a job ends, or half the queue is free. */
static int64_t bytes_until_needed(const Lane *lane) {
    const Job *next_to_end = TAILQ_FIRST(&lane->ending);
    uint64_t last = next_to_end ? next_to_end->ends_after : lane->batches_queued;
    int64_t bytes = 0;
    for (uint64_t number = lane->batches_ended; number < last; number++) {
        bytes += lane->batches[number % MOST_BATCHES].bytes;
        if (2 * bytes >= lane->bytes_queued)
            break;
    }
    return bytes;
}

/* Until that moment is due. After that, the later it is, the less often the lane is polled. */
static double nap_for_batches(const Lane *lane) {
    if (!is_busy(lane))
        return FOR_EVER;
    double left = pace_due(&lane->pace, bytes_until_needed(lane)) - now();
    return least(SHORTEST_NAP + (left > 0 ? left : -left / 2), LONGEST_NAP);
}

static double nap_for_fences(Loop *loop) {
    if (TAILQ_EMPTY(&loop->fenced))
        return FOR_EVER;
    loop->fence_nap = least(1.2 * loop->fence_nap, LONGEST_NAP);
    Job *job;
    TAILQ_FOREACH(job, &loop->fenced, link) {
        if (job->direction == LOAD)
            return least(loop->fence_nap, LONGEST_NAP_FOR_A_LOADS_FENCE);
    }
    return loop->fence_nap;
}

/* Does what can be done without waiting, and returns how long the loop may then sleep. */
static double advance(Loop *loop, int may_feed) {
    Lane *loads = &loop->lanes[LOAD];
    Lane *stores = &loop->lanes[STORE];
    poll_fences(loop);
    poll_batches(loop, loads);
    while (may_feed && can_feed(loads) && !loop->ruin.status)
        feed(loop, LOAD);
    poll_batches(loop, stores);
    /* One batch of stores at a time, so that a new load need not wait while more are queued. */
    if (may_feed && can_feed(stores))
        feed(loop, STORE);
    if (loop->ruin.status)
        return 0; /* nothing can be known to have ended */

    report_ended(loop, loads);
    report_ended(loop, stores);
    if (may_feed && can_feed(stores))
        return 0;
    return least(nap_for_fences(loop), least(nap_for_batches(loads), nap_for_batches(stores)));
}

typedef struct {
    int has_cancellations;
    int must_pause;
    int must_stop;
} News;

static News wait_for_news(Loop *loop, double nap) {
    double until = now() + nap;
    struct timespec deadline = {(time_t)until, (long)(1e9 * (until - (time_t)until))};

    pthread_mutex_lock(&loop->mutex);
    if (loop->must_pause && !is_busy(&loop->lanes[LOAD]) && !is_busy(&loop->lanes[STORE])) {
        loop->is_paused = 1;
        pthread_cond_broadcast(&loop->went_quiet);
    }
    if (nap > 0 && !loop->has_news)
        pthread_cond_timedwait(&loop->work_came, &loop->mutex, &deadline);
    if (!TAILQ_EMPTY(&loop->inbox))
        loop->fence_nap = SHORTEST_NAP;
    TAILQ_CONCAT(&loop->fenced, &loop->inbox, link);
    News news = {loop->has_cancellations, loop->must_pause, loop->must_stop};
    loop->has_news = 0;
    loop->has_cancellations = 0;
    pthread_mutex_unlock(&loop->mutex);
    return news;
}

void loop_run(Loop *loop) {
    prctl(PR_SET_TIMERSLACK, 1000L); /* by default a nap may last 50 microseconds longer */
    double nap = 0;
    while (!loop->ruin.status) {
        News news = wait_for_news(loop, nap);
        if (news.must_stop)
            return;
        if (news.has_cancellations) {
            drop_cancelled(&loop->lanes[LOAD]);
            drop_cancelled(&loop->lanes[STORE]);
        }
        nap = advance(loop, !news.must_pause);
    }
}
