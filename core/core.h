/* The usual step, compiled. Whatever is unusual goes to the general Python path, which words every error.
 *
 *   signals.c   wakes workers and waits for them              system/signals.py
 *   switch.c    gives each env its own global generators      worker/surroundings.py
 *   audit.c     tells Python of a few audit events            worker/surroundings.py
 *   stepper.c   a worker's loop over its envs                 worker/tasks.py
 *   batches.c   actions onto the board, and a batch off it    board/actions.py, board/reading.py
 *   ragged.c    arrays with no fixed size, such as graphs'    batching/columns.py, system/mailbox.py
 *
 * vecrt/_core.pyi has the signatures. The board's columns are arrays of shape (slots, rows, ...).
 */
#pragma once
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL vecrt_numpy
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <Python.h>
#include <numpy/arrayobject.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>
#include <unistd.h>

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define ARRAY(object) ((PyArrayObject *)(object))
#define ITEM PyTuple_GET_ITEM

enum { SKIP, STEP, STEP_AND_RESET, STEP_ONLY }; /* Tasks; board/protocol.py has the others. */
enum { LANES = 2 };
enum { PHASE, INDEX };                        /* The cells of worker/progress.py. */
enum { PHASE_STEP = 6, PHASE_RESET = 7, ACTION_SENT = 255 };
enum { FRESH = 1, IDLE = 2, VOID = 4, RESET = 8, OVER = 16 }; /* batching/events.py */
enum { TERMINATED, TRUNCATED, ENDED, EVENTS };                /* The Stepper's `flags`. */
enum { INFO_KEYS = 248, INFO_VALUES = 16 };

/* One env's flat info of numbers. Each key is a type character, its UTF-8 and a zero. */
typedef struct {
    int64_t size;
    char keys[INFO_KEYS];
    char values[INFO_VALUES][8];
} Info;

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static inline char *cell(PyObject *column, npy_intp slot, npy_intp row) {
    const npy_intp *strides = PyArray_STRIDES(ARRAY(column));
    return PyArray_BYTES(ARRAY(column)) + slot * strides[0] + row * strides[1];
}

static inline npy_intp row_bytes(PyObject *column) {
    return PyArray_ITEMSIZE(ARRAY(column)) *
           PyArray_MultiplyList(PyArray_DIMS(ARRAY(column)) + 2, PyArray_NDIM(ARRAY(column)) - 2);
}

static inline PyObject *new_array(PyArray_Descr *dtype, int ndim, const npy_intp *shape, void *data) {
    Py_INCREF(dtype);
    return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, NULL, data,
                                data ? NPY_ARRAY_WRITEABLE : 0, NULL);
}

/* Each type keeps its constructor's arguments, and borrows its fields from them. */
#define HEAD PyObject_HEAD PyObject *arguments;
typedef struct { HEAD } Base;

static inline void dealloc(PyObject *self) {
    Py_XDECREF(((Base *)self)->arguments);
    Py_TYPE(self)->tp_free(self);
}

static inline void *create(PyTypeObject *type, PyObject *arguments) {
    Base *self = (Base *)type->tp_alloc(type, 0);
    if (self) self->arguments = Py_NewRef(arguments);
    return self;
}

#define SLOW_SECONDS 20e-6 /* Asking for the working folder adds a hundredth to a step this long. */
enum { OWNER, ALERT };     /* The Switch's cells. */
enum { END_BYTES = 32 };   /* A draw changes this many at one end of a generator's memory. */

typedef struct {
    HEAD PyObject *memories; /* Pairs of live bytes, and a copy of those for each owner. */
    PyObject *random_attributes, *folder, *get_bit_generator, *bit_generator;
    npy_intp *cells, count;
    npy_bool *is_unusual;
} Switch;

/* What one file has for the others. Nothing outside the module sees it. */
#pragma GCC visibility push(hidden)
extern PyTypeObject SignalsType, SwitchType, StepperType;
extern PyObject *direct_name, *direct_reset_name, *state_name; /* Attributes of a worker's Record. */

#define SCALAR_CODES "dfliBbhHIL?"
extern PyArray_Descr *scalar_dtypes[sizeof SCALAR_CODES - 1];

bool switch_owner(Switch *self, npy_intp owner);
void check_folder(Switch *self);

PyObject *audit(PyObject *module, PyObject *args);
PyObject *gather(PyObject *module, PyObject *args);
PyObject *gather_infos(PyObject *module, PyObject *args);
PyObject *scatter(PyObject *module, PyObject *args);
PyObject *measure(PyObject *module, PyObject *arrays);
PyObject *cut(PyObject *module, PyObject *args);
PyObject *store(PyObject *module, PyObject *args);
#pragma GCC visibility pop
