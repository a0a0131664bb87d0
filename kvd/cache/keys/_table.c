/* A hash table of row numbers with linear probing. Python owns all of its memory.
 *
 * A slot holds a row, or 0 if it is empty. The row's key is in three columns: the number of its
 * namespace, a cell of 32 bytes, and the hash's length. Removal moves later rows back, so there are
 * no tombstones. The caller keeps some slots empty, and their number is a power of two. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { CELL_BYTES = 32, WORDS = CELL_BYTES / 8, BATCH = 32 };

typedef struct {
    uint64_t words[WORDS];
    int32_t space;
    uint8_t length;
} Key;

typedef struct {
    Py_buffer slots, spaces, cells, lengths;
    unsigned long long seed;
} Table;
#define TABLE_FORMAT "(w*y*y*y*K)"
#define TABLE_FIELDS(t) &(t).slots, &(t).spaces, &(t).cells, &(t).lengths, &(t).seed

/* Hashes that a request has named. */
typedef struct {
    const char *data, *lengths;
    Py_ssize_t nbytes, width, count;
} Cells;
#define CELLS_FORMAT "(y#ny#)"
#define CELLS_FIELDS(c) &(c).data, &(c).nbytes, &(c).width, &(c).lengths, &(c).count

static uint64_t mix(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static uint64_t hash_of(const Key *key, uint64_t seed) {
    static const uint64_t ODD = 0x9E3779B97F4A7C15;
    uint64_t hash = seed ^ ((uint64_t)key->space << 8 | key->length);
    hash = mix(hash ^ ODD >> 1, ODD);
    for (int word = 0; word < WORDS; word++)
        hash = mix(hash ^ key->words[word], ODD) + hash;
    return mix(hash, ODD);
}

static int is_same(const Key *a, const Key *b) {
    return !memcmp(a->words, b->words, CELL_BYTES) && a->space == b->space && a->length == b->length;
}

static Key key_of_row(const Table *table, int64_t row) {
    Key key = {.space = ((const int32_t *)table->spaces.buf)[row], .length = ((const uint8_t *)table->lengths.buf)[row]};
    memcpy(key.words, (const char *)table->cells.buf + row * CELL_BYTES, CELL_BYTES);
    return key;
}

static Key key_of_cell(const Cells *cells, Py_ssize_t position, int32_t space) {
    Key key = {.space = space, .length = cells->lengths[position]};
    if (cells->width == CELL_BYTES) /* The compiler makes a copy of a fixed size inline. */
        memcpy(key.words, cells->data + position * CELL_BYTES, CELL_BYTES);
    else
        memcpy(key.words, cells->data + position * cells->width, cells->width);
    return key;
}

static size_t mask_of(const Table *table) { return table->slots.len / sizeof(int32_t) - 1; }

static size_t home_of_row(const Table *table, int64_t row) {
    Key key = key_of_row(table, row);
    return hash_of(&key, table->seed) & mask_of(table);
}

static int are_cells_valid(const Cells *cells) {
    return cells->width >= 0 && cells->width <= CELL_BYTES && cells->nbytes == cells->width * cells->count;
}

static int is_table_valid(const Table *table) {
    Py_ssize_t rows = table->lengths.len;
    size_t mask = mask_of(table);
    return table->slots.len >= (Py_ssize_t)sizeof(int32_t) && !(mask & (mask + 1)) && rows <= INT32_MAX &&
           table->spaces.len == rows * (Py_ssize_t)sizeof(int32_t) && table->cells.len == rows * CELL_BYTES;
}

static int are_rows_valid(const Table *table, const Py_buffer *rows, int64_t lowest) {
    const int64_t *row = rows->buf, *end = row + rows->len / sizeof(int64_t);
    for (; row < end; row++)
        if (*row < lowest || *row >= table->lengths.len)
            return 0;
    return is_table_valid(table);
}

static PyObject *finish(Table *table, Py_buffer *rows, int is_valid) {
    Py_buffer *buffers[] = {&table->slots, &table->spaces, &table->cells, &table->lengths, rows};
    for (size_t number = 0; number < sizeof buffers / sizeof *buffers; number++)
        PyBuffer_Release(buffers[number]);
    if (!is_valid) {
        PyErr_SetString(PyExc_ValueError, "the arguments do not fit the table");
        return NULL;
    }
    Py_RETURN_NONE;
}

/* In a large table each key misses the CPU's cache twice, so a batch's slots are fetched ahead. */
static void find_batch(const Table *table, const Cells *cells, int32_t space, Py_ssize_t first, int64_t *rows) {
    const int32_t *slots = table->slots.buf;
    size_t mask = mask_of(table), homes[BATCH];
    Key keys[BATCH];
    int count = cells->count - first < BATCH ? cells->count - first : BATCH;
    for (int number = 0; number < count; number++) {
        keys[number] = key_of_cell(cells, first + number, space);
        homes[number] = hash_of(&keys[number], table->seed) & mask;
        __builtin_prefetch(slots + homes[number]);
    }
    for (int number = 0; number < count; number++) {
        size_t at = homes[number];
        for (; slots[at]; at = (at + 1) & mask) {
            Key there = key_of_row(table, slots[at]);
            if (is_same(&there, &keys[number]))
                break;
        }
        rows[first + number] = slots[at];
    }
}

static PyObject *find(PyObject *module, PyObject *arguments) {
    Table table;
    Cells cells;
    Py_buffer rows;
    int space;
    if (!PyArg_ParseTuple(arguments, TABLE_FORMAT "i" CELLS_FORMAT "w*", TABLE_FIELDS(table), &space, CELLS_FIELDS(cells), &rows))
        return NULL;
    int is_valid = is_table_valid(&table) && are_cells_valid(&cells) && rows.len == cells.count * (Py_ssize_t)sizeof(int64_t);
    for (Py_ssize_t first = 0; is_valid && first < cells.count; first += BATCH)
        find_batch(&table, &cells, space, first, rows.buf);
    return finish(&table, &rows, is_valid);
}

static int insert_row(const Table *table, int64_t row) {
    int32_t *slots = table->slots.buf;
    size_t mask = mask_of(table), at = home_of_row(table, row);
    while (slots[at])
        at = (at + 1) & mask;
    slots[at] = row;
    return 1;
}

/* Returns 0 if the row is not in the table. */
static int remove_row(const Table *table, int64_t row) {
    int32_t *slots = table->slots.buf;
    size_t mask = mask_of(table), hole = home_of_row(table, row);
    for (; slots[hole] != row; hole = (hole + 1) & mask)
        if (!slots[hole])
            return 0;
    for (size_t at = (hole + 1) & mask; slots[at]; at = (at + 1) & mask) {
        size_t from_home = (at - home_of_row(table, slots[at])) & mask;
        if (from_home >= ((at - hole) & mask)) { /* A search for this row passes the hole. */
            slots[hole] = slots[at];
            hole = at;
        }
    }
    slots[hole] = 0;
    return 1;
}

static PyObject *for_each_row(PyObject *arguments, int (*change)(const Table *, int64_t)) {
    Table table;
    Py_buffer rows;
    if (!PyArg_ParseTuple(arguments, TABLE_FORMAT "y*", TABLE_FIELDS(table), &rows))
        return NULL;
    int is_valid = are_rows_valid(&table, &rows, 1);
    for (size_t number = 0; is_valid && number < rows.len / sizeof(int64_t); number++)
        is_valid = change(&table, ((const int64_t *)rows.buf)[number]);
    return finish(&table, &rows, is_valid);
}

static PyObject *insert(PyObject *module, PyObject *arguments) { return for_each_row(arguments, insert_row); }

static PyObject *remove_rows(PyObject *module, PyObject *arguments) { return for_each_row(arguments, remove_row); }

static PyObject *digest(PyObject *module, PyObject *arguments) {
    Table table;
    Py_buffer rows, digests;
    if (!PyArg_ParseTuple(arguments, TABLE_FORMAT "y*w*", TABLE_FIELDS(table), &rows, &digests))
        return NULL;
    int is_valid = are_rows_valid(&table, &rows, 0) && digests.len == rows.len;
    for (size_t number = 0; is_valid && number < rows.len / sizeof(int64_t); number++) {
        Key key = key_of_row(&table, ((const int64_t *)rows.buf)[number]);
        key.space = 0;
        ((uint64_t *)digests.buf)[number] = hash_of(&key, 0) >> 1;
    }
    PyBuffer_Release(&digests);
    return finish(&table, &rows, is_valid);
}

static PyObject *are_distinct(PyObject *module, PyObject *arguments) {
    Cells cells;
    unsigned long long seed;
    if (!PyArg_ParseTuple(arguments, CELLS_FORMAT "K", CELLS_FIELDS(cells), &seed))
        return NULL;
    if (!are_cells_valid(&cells) || cells.count > INT32_MAX) {
        PyErr_SetString(PyExc_ValueError, "the cells do not match their lengths");
        return NULL;
    }
    size_t size = 1;
    while (size <= 4 * (size_t)cells.count)
        size *= 2;
    int32_t *seen = calloc(size, sizeof *seen); /* one more than a position, or 0 */
    if (!seen)
        return PyErr_NoMemory();
    int is_repeated = 0;
    for (Py_ssize_t position = 0; position < cells.count && !is_repeated; position++) {
        Key key = key_of_cell(&cells, position, 0);
        size_t at = hash_of(&key, seed) & (size - 1);
        for (; seen[at] && !is_repeated; at = (at + 1) & (size - 1)) {
            Key earlier = key_of_cell(&cells, seen[at] - 1, 0);
            is_repeated = is_same(&earlier, &key);
        }
        seen[at] = position + 1;
    }
    free(seen);
    return PyBool_FromLong(!is_repeated);
}

static PyMethodDef methods[] = {
    {"find", find, METH_VARARGS, NULL},
    {"insert", insert, METH_VARARGS, NULL},
    {"remove", remove_rows, METH_VARARGS, NULL},
    {"digest", digest, METH_VARARGS, NULL},
    {"are_distinct", are_distinct, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_table", NULL, 0, methods};

PyMODINIT_FUNC PyInit__table(void) { return PyModuleDef_Init(&definition); }
