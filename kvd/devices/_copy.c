/* Both functions run without the GIL.
 *
 * copy(destination, source, descriptors) runs a batch of rectangles.
 * put(destination, start, source) copies all of `source`, and leaves the CPU's cache to others. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    int64_t source, destination, width, rows, source_pitch, destination_pitch;
} Descriptor;

/* A non-temporal store skips the read of the line that it replaces. That pays once a batch is too
 * large to stay in the cache anyway, and its rows are long enough to be mostly whole lines. */
enum { STREAM_BATCH_BYTES = 1 << 20, STREAM_ROW_BYTES = 512, LINE = 64, AHEAD = 1024, SHORT_ROW_BYTES = 16 << 10 };

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

/* `next` is the source of the following row: the hardware cannot guess that jump. Short, scattered
 * rows need a whole row's notice, since each begins with a page walk. */
__attribute__((target("avx2")))
static void stream_row(char *to, const char *from, size_t width, const char *next) {
    int whole_row = width <= SHORT_ROW_BYTES && next != from + width;
    size_t at = -(uintptr_t)to % LINE;
    memcpy(to, from, at);
    for (; at + LINE <= width; at += LINE) {
        if (whole_row)
            _mm_prefetch(next + at, _MM_HINT_T1);
        else
            _mm_prefetch(at + AHEAD < width ? from + at + AHEAD : next + (at + AHEAD - width), _MM_HINT_NTA);
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + at));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + at + 32));
        _mm256_stream_si256((__m256i *)(to + at), low);
        _mm256_stream_si256((__m256i *)(to + at + 32), high);
    }
    memcpy(to + at, from + at, width - at);
}
#define can_stream() __builtin_cpu_supports("avx2")
#define finish_streaming() _mm_sfence()
#else
#define stream_row(to, from, width, next) memcpy(to, from, width)
#define can_stream() 0
#define finish_streaming()
#endif

static int fits(int64_t start, int64_t pitch, const Descriptor *d, int64_t size) {
    if (start < 0 || pitch < 0 || d->width < 1 || d->rows < 1 || start > size || d->width > size - start)
        return 0;
    return pitch == 0 || d->rows - 1 <= (size - start - d->width) / pitch;
}

static void run(char *destination, const char *source, const Descriptor *d, const Descriptor *end, int stream) {
    for (; d < end; d++) {
        char *to = destination + d->destination;
        const char *from = source + d->source;
        for (int64_t row = 1; row <= d->rows; row++, to += d->destination_pitch, from += d->source_pitch) {
            if (stream && d->width >= STREAM_ROW_BYTES)
                stream_row(to, from, d->width,
                           row < d->rows ? from + d->source_pitch : d + 1 < end ? source + d[1].source : from);
            else
                memcpy(to, from, d->width);
        }
    }
    finish_streaming();
}

static PyObject *copy(PyObject *module, PyObject *arguments) {
    Py_buffer destination, source, batch;
    if (!PyArg_ParseTuple(arguments, "w*y*y*", &destination, &source, &batch))
        return NULL;

    const Descriptor *first = batch.buf, *end = first + batch.len / sizeof(Descriptor);
    int valid = batch.len % sizeof(Descriptor) == 0 && (uintptr_t)first % sizeof(int64_t) == 0;
    double bytes = 0;
    Py_BEGIN_ALLOW_THREADS
    for (const Descriptor *d = first; valid && d < end; d++) {
        valid = fits(d->source, d->source_pitch, d, source.len) &&
                fits(d->destination, d->destination_pitch, d, destination.len);
        bytes += (double)d->width * d->rows;
    }
    if (valid)
        run(destination.buf, source.buf, first, end, bytes >= STREAM_BATCH_BYTES && can_stream());
    Py_END_ALLOW_THREADS

    PyBuffer_Release(&destination);
    PyBuffer_Release(&source);
    PyBuffer_Release(&batch);
    if (!valid) {
        PyErr_SetString(PyExc_ValueError, "a descriptor reaches outside its buffer");
        return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *put(PyObject *module, PyObject *arguments) {
    Py_buffer destination, source;
    long long start;
    if (!PyArg_ParseTuple(arguments, "w*Ly*", &destination, &start, &source))
        return NULL;

    const Descriptor row = {.destination = start, .width = source.len, .rows = 1};
    int valid = fits(start, 0, &row, destination.len);
    Py_BEGIN_ALLOW_THREADS
    if (valid)
        run(destination.buf, source.buf, &row, &row + 1, can_stream());
    Py_END_ALLOW_THREADS

    PyBuffer_Release(&destination);
    PyBuffer_Release(&source);
    if (!valid) {
        PyErr_SetString(PyExc_ValueError, "the bytes reach outside the destination");
        return NULL;
    }
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"copy", copy, METH_VARARGS, NULL},
    {"put", put, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_copy", NULL, 0, methods};

PyMODINIT_FUNC PyInit__copy(void) { return PyModuleDef_Init(&definition); }
