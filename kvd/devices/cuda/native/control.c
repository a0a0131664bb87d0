/* How other threads set a copy loop up, hand it jobs, and pause or stop it. */

#include "loop.h"

void loop_init(Loop *loop) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&loop->work_came, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_cond_init(&loop->went_quiet, NULL);
    pthread_mutex_init(&loop->mutex, NULL);
    TAILQ_INIT(&loop->inbox);
    TAILQ_INIT(&loop->fenced);
    TAILQ_INIT(&loop->ended);
    for (Lane *lane = loop->lanes; lane < loop->lanes + DIRECTIONS; lane++) {
        TAILQ_INIT(&lane->ready);
        TAILQ_INIT(&lane->ending);
    }
}

void loop_destroy(Loop *loop) {
    pthread_cond_destroy(&loop->work_came);
    pthread_cond_destroy(&loop->went_quiet);
    pthread_mutex_destroy(&loop->mutex);
}

static void wake_and_unlock(Loop *loop) {
    loop->has_news = 1;
    pthread_mutex_unlock(&loop->mutex);
    pthread_cond_signal(&loop->work_came);
}

void loop_submit(Loop *loop, Job *job, double fence_timeout) {
    job->fence_deadline = now() + fence_timeout;
    for (size_t number = 0; number < job->count; number++)
        job->bytes_left += job->rectangles[number].width * job->rectangles[number].rows;
    pthread_mutex_lock(&loop->mutex);
    TAILQ_INSERT_TAIL(&loop->inbox, job, link);
    wake_and_unlock(loop);
}

void loop_cancel(Loop *loop, Mapping *mapping) {
    pthread_mutex_lock(&loop->mutex);
    mapping->cancelled = 1;
    loop->has_cancellations = 1;
    wake_and_unlock(loop);
}

void loop_take_ended(Loop *loop, Jobs *into) {
    pthread_mutex_lock(&loop->mutex);
    TAILQ_CONCAT(into, &loop->ended, link);
    pthread_mutex_unlock(&loop->mutex);
}

void loop_pause(Loop *loop) {
    pthread_mutex_lock(&loop->mutex);
    loop->must_pause = 1;
    loop->has_news = 1;
    pthread_cond_signal(&loop->work_came);
    while (!loop->is_paused)
        pthread_cond_wait(&loop->went_quiet, &loop->mutex);
    pthread_mutex_unlock(&loop->mutex);
}

void loop_resume(Loop *loop) {
    pthread_mutex_lock(&loop->mutex);
    loop->must_pause = 0;
    loop->is_paused = 0;
    wake_and_unlock(loop);
}

void loop_stop(Loop *loop) {
    pthread_mutex_lock(&loop->mutex);
    loop->must_stop = 1;
    wake_and_unlock(loop);
}
