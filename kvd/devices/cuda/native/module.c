/* Python's way into the copy loop. _loop.pyi describes each function. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "loop.h"

static const char LOOP[] = "kvd loop";
static const char MAPPING[] = "kvd mapping";

/* Converters for PyArg_ParseTuple's "O&". */

static int as_loop(PyObject *capsule, Loop **loop) {
    *loop = PyCapsule_GetPointer(capsule, LOOP);
    return *loop != NULL;
}

static int as_mapping(PyObject *capsule, Mapping **mapping) {
    *mapping = PyCapsule_GetPointer(capsule, MAPPING);
    return *mapping != NULL;
}

static int as_pointer(PyObject *number, void **pointer) {
    *pointer = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static int copy_exactly(PyObject *bytes, void *into, size_t size) {
    if (PyBytes_Size(bytes) != (Py_ssize_t)size) {
        PyErr_Format(PyExc_ValueError, "expected %zu bytes", size);
        return 0;
    }
    memcpy(into, PyBytes_AsString(bytes), size);
    return 1;
}

static int as_driver(PyObject *bytes, Driver *driver) {
    return copy_exactly(bytes, driver, sizeof *driver);
}

static int as_handle(PyObject *bytes, CUipcEventHandle *handle) {
    return copy_exactly(bytes, handle, sizeof *handle);
}

static int as_lane(PyObject *bytes, Lane *lane) {
    struct {
        CUstream stream;
        CUevent events[MOST_BATCHES];
    } handles;
    if (!copy_exactly(bytes, &handles, sizeof handles))
        return 0;
    lane->stream = handles.stream;
    for (int number = 0; number < MOST_BATCHES; number++)
        lane->batches[number].event = handles.events[number];
    return 1;
}

/* Appends `item` and gives it up. After an error `*list` is NULL, and stays so. */
static void append(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item) < 0))
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

/* Loops */

static void free_loop(PyObject *capsule) {
    Loop *loop = PyCapsule_GetPointer(capsule, LOOP);
    loop_destroy(loop);
    free(loop);
}

static PyObject *new_loop(PyObject *module, PyObject *arguments) {
    Loop *loop = calloc(1, sizeof *loop);
    if (!loop)
        return PyErr_NoMemory();
    if (!PyArg_ParseTuple(arguments, "O&O&O&i", as_driver, &loop->driver, as_lane,
                          &loop->lanes[LOAD], as_lane, &loop->lanes[STORE], &loop->ended_fd)) {
        free(loop);
        return NULL;
    }
    loop_init(loop);
    return PyCapsule_New(loop, LOOP, free_loop);
}

static PyObject *call_without_gil(void (*function)(Loop *), PyObject *capsule) {
    Loop *loop;
    if (!as_loop(capsule, &loop))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    function(loop);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *run(PyObject *module, PyObject *capsule) {
    PyObject *none = call_without_gil(loop_run, capsule);
    Loop *loop = none ? PyCapsule_GetPointer(capsule, LOOP) : NULL;
    if (!loop || !loop->ruin.status)
        return none;
    Py_DECREF(none);
    return Py_BuildValue("(si)(si)", loop->first_failure.function, loop->first_failure.status,
                         loop->ruin.function, loop->ruin.status);
}

static PyObject *pause_copies(PyObject *module, PyObject *capsule) {
    return call_without_gil(loop_pause, capsule);
}

static PyObject *resume_copies(PyObject *module, PyObject *capsule) {
    return call_without_gil(loop_resume, capsule);
}

static PyObject *stop(PyObject *module, PyObject *capsule) {
    return call_without_gil(loop_stop, capsule);
}

/* Mappings */

static void free_mapping(PyObject *capsule) {
    Mapping *mapping = PyCapsule_GetPointer(capsule, MAPPING);
    while (!SLIST_EMPTY(&mapping->fences)) {
        Fence *fence = SLIST_FIRST(&mapping->fences);
        SLIST_REMOVE_HEAD(&mapping->fences, link);
        free(fence);
    }
    free(mapping);
}

static PyObject *new_mapping(PyObject *module, PyObject *arguments) {
    Route route;
    CUipcEventHandle handle;
    CUevent event;
    if (!PyArg_ParseTuple(arguments, "KKLLO&O&O&", &route.gpu_address, &route.pool_address,
                          &route.chunk_bytes, &route.max_pitch, as_pointer, &route.kernel,
                          as_handle, &handle, as_pointer, &event))
        return NULL;
    Mapping *mapping = calloc(1, sizeof *mapping);
    if (!mapping || !mapping_add_fence(mapping, &handle, event)) {
        free(mapping);
        return PyErr_NoMemory();
    }
    mapping->route = route;
    return PyCapsule_New(mapping, MAPPING, free_mapping);
}

static PyObject *fences(PyObject *module, PyObject *capsule) {
    Mapping *mapping;
    if (!as_mapping(capsule, &mapping))
        return NULL;
    PyObject *events = PyList_New(0);
    Fence *fence;
    SLIST_FOREACH(fence, &mapping->fences, link) {
        append(&events, PyLong_FromVoidPtr(fence->event));
    }
    return events;
}

static PyObject *cancel(PyObject *module, PyObject *arguments) {
    Loop *loop;
    Mapping *mapping;
    if (!PyArg_ParseTuple(arguments, "O&O&", as_loop, &loop, as_mapping, &mapping))
        return NULL;
    loop_cancel(loop, mapping);
    Py_RETURN_NONE;
}

/* Jobs */

static PyObject *submit(PyObject *module, PyObject *arguments) {
    Loop *loop;
    Job described = {0};
    int is_store;
    double fence_timeout;
    Py_buffer rectangles;
    if (!PyArg_ParseTuple(arguments, "O&O&KppO&dy*", as_loop, &loop, as_mapping, &described.mapping,
                          &described.number, &is_store, &described.is_urgent, as_handle,
                          &described.fence, &fence_timeout, &rectangles))
        return NULL;
    described.direction = is_store ? STORE : LOAD;
    described.count = rectangles.len / sizeof(Rectangle);
    Job *job = malloc(sizeof *job + rectangles.len);
    if (job) {
        *job = described;
        memcpy(job->rectangles, rectangles.buf, rectangles.len);
        loop_submit(loop, job, fence_timeout);
    }
    PyBuffer_Release(&rectangles);
    return job ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *take_ended(PyObject *module, PyObject *capsule) {
    Loop *loop;
    if (!as_loop(capsule, &loop))
        return NULL;
    Jobs ended = TAILQ_HEAD_INITIALIZER(ended);
    loop_take_ended(loop, &ended);
    PyObject *outcomes = PyList_New(0);
    for (Job *job, *next = TAILQ_FIRST(&ended); (job = next);) {
        next = TAILQ_NEXT(job, link);
        append(&outcomes, Py_BuildValue("KO(zi)", job->number, job->timed_out ? Py_True : Py_False,
                                        job->failure.function, job->failure.status));
        free(job);
    }
    return outcomes;
}

/* Plans */

static void append_copy(void *list, const Rectangle *copy) {
    append(list, Py_BuildValue("LLLLLL", copy->source, copy->destination, copy->width, copy->rows,
                               copy->source_pitch, copy->destination_pitch));
}

static PyObject *plan_store(PyObject *module, PyObject *arguments) {
    Py_buffer rectangles;
    Limits limits = {.pool_is_source = 0};
    if (!PyArg_ParseTuple(arguments, "y*LL", &rectangles, &limits.max_pitch, &limits.chunk_bytes))
        return NULL;
    PyObject *copies = PyList_New(0);
    plan_copies(rectangles.buf, rectangles.len / sizeof(Rectangle), limits, append_copy, &copies);
    PyBuffer_Release(&rectangles);
    return copies;
}

static PyMethodDef methods[] = {
    {"new_loop", new_loop, METH_VARARGS, NULL},
    {"run", run, METH_O, NULL},
    {"pause", pause_copies, METH_O, NULL},
    {"resume", resume_copies, METH_O, NULL},
    {"stop", stop, METH_O, NULL},
    {"new_mapping", new_mapping, METH_VARARGS, NULL},
    {"fences", fences, METH_O, NULL},
    {"cancel", cancel, METH_VARARGS, NULL},
    {"submit", submit, METH_VARARGS, NULL},
    {"take_ended", take_ended, METH_O, NULL},
    {"plan_store", plan_store, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_loop", NULL, 0, methods};

PyMODINIT_FUNC PyInit__loop(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, MOST_BATCHES) < 0 ||
                   PyModule_AddIntMacro(module, KERNEL_RECTANGLES) < 0))
        Py_CLEAR(module);
    return module;
}
