/* The usual step, compiled. Whatever is unusual goes to the general Python path, which words every error.
 *
 *   Signals   wakes workers and waits for them              system/signals.py
 *   Switch    gives each env its own global generators      worker/surroundings.py
 *   Stepper   a worker's loop over its envs                 worker/group.py
 *   scatter, gather   actions onto the board, a batch off   board/board.py, board/reading.py
 *   measure, cut, store   ragged arrays, such as graphs'    batching/columns.py, system/mailbox.py
 *
 * The board's columns are arrays of shape (slots, rows, ...); board/board.py describes them.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#endif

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

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static inline char *cell(PyObject *column, npy_intp slot, npy_intp row) {
    const npy_intp *strides = PyArray_STRIDES(ARRAY(column));
    return PyArray_BYTES(ARRAY(column)) + slot * strides[0] + row * strides[1];
}

static npy_intp row_bytes(PyObject *column) {
    return PyArray_ITEMSIZE(ARRAY(column)) *
           PyArray_MultiplyList(PyArray_DIMS(ARRAY(column)) + 2, PyArray_NDIM(ARRAY(column)) - 2);
}

static PyObject *new_array(PyArray_Descr *dtype, int ndim, const npy_intp *shape, void *data) {
    Py_INCREF(dtype);
    return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, NULL, data,
                                data ? NPY_ARRAY_WRITEABLE : 0, NULL);
}

/* Each type keeps its constructor's arguments, and borrows its fields from them. */
#define HEAD PyObject_HEAD PyObject *arguments;
typedef struct { HEAD } Base;

static void dealloc(PyObject *self) {
    Py_XDECREF(((Base *)self)->arguments);
    Py_TYPE(self)->tp_free(self);
}

static void *create(PyTypeObject *type, PyObject *arguments) {
    Base *self = (Base *)type->tp_alloc(type, 0);
    if (self) self->arguments = Py_NewRef(arguments);
    return self;
}

/* ------------------------------------------------------------------------------------------- Signals */
#ifdef __linux__

#define SPIN_SECONDS 0.001
enum { MOST_SKIPS = 1024, FREE_MISSES = 2, URGENT = 1 };

typedef struct {
    _Atomic uint32_t orders, sleepers; /* Workers sleep on `orders`. */
    _Atomic uint32_t replies, wanted;  /* The caller sleeps on `replies`, until it has reached `wanted`. */
    _Atomic uint32_t caller_sleeps;
    char padding[44];
} Counters;

typedef struct {
    _Atomic int64_t sent, order, done, reply, seen, ticket, taken;
    char padding[8];
} Line; /* One for each lane. */

typedef struct {
    HEAD Counters *counters;
    Line *lines;
    long count, skips, misses; /* `count` is of the lanes. */
    int64_t tickets;
    double penalty;
    _Atomic bool is_woken; /* Another thread wants `collect` to return. */
} Signals;

static long futex(_Atomic uint32_t *word, int operation, uint32_t value, double deadline, uint32_t bits) {
    struct timespec time = {(time_t)deadline, (long)((deadline - (double)(time_t)deadline) * 1e9)};
    return syscall(SYS_futex, word, operation, value, deadline > 0 ? &time : NULL, NULL, bits);
}

static bool is_busy(Line *line) { return line->sent != line->done; }

static bool is_untaken(Line *line) { return line->sent != line->taken; }

static bool has_order(Signals *self, long worker) {
    return is_untaken(&self->lines[LANES * worker]) || is_untaken(&self->lines[LANES * worker + 1]);
}

static bool has_replies(Signals *self, long Py_UNUSED(unused)) {
    return (int32_t)(self->counters->replies - self->counters->wanted) >= 0;
}

/* Yield the core for a moment before sleeping, since waking up costs more than a cheap env's step. After each
 * long wait that is skipped for four times as many waits as before. A long wait counts even if it ends in
 * success: beside another job, one yield gives the core away for a whole time slice. If nobody took the core,
 * only a run of long waits counts: in a virtual machine, sleepers wake late and so keep each other asleep. */
static bool spin(Signals *self, bool (*ready)(Signals *, long), long worker) {
    if (self->skips) {
        self->skips--;
        return false;
    }
    for (double before = now(), give_up = before + SPIN_SECONDS, after;; before = after) {
        sched_yield();
        bool found = ready(self, worker);
        if ((after = now()) > give_up) {
            if (++self->misses <= FREE_MISSES && after - before < SPIN_SECONDS / 2) return found;
            self->skips = (long)self->penalty;
            self->penalty = fmin(4 * self->penalty + 1, MOST_SKIPS);
            return found;
        }
        if (found) {
            self->misses = 0;
            self->penalty *= 0.9;
            return true;
        }
    }
}

/* With the caller, one more process can run than there are cores, and the scheduler evens that out by putting
 * two workers on one core. This moves a worker back without pinning it, which would bind its children too. */
static void go_home(int home) {
    cpu_set_t allowed, one;
    if (home < 0 || sched_getcpu() == home) return;
    if (sched_getaffinity(0, sizeof allowed, &allowed) || !CPU_ISSET(home, &allowed)) return;
    CPU_ZERO(&one);
    CPU_SET(home, &one);
    if (!sched_setaffinity(0, sizeof one, &one)) sched_setaffinity(0, sizeof allowed, &allowed);
}

static bool is_lane(Signals *self, long lane) {
    if (lane >= 0 && lane < self->count) return true;
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_IndexError, "no such lane");
    return false;
}

static PyObject *signals_ring(Signals *self, PyObject *args) {
    PyObject *given, *lanes;
    long long word;
    if (!PyArg_ParseTuple(args, "OL", &given, &word)) return NULL;
    if (!(lanes = PySequence_Fast(given, "expected lanes"))) return NULL;
    uint32_t bits = 0;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(lanes); i++) {
        long lane = PyLong_AsLong(PySequence_Fast_GET_ITEM(lanes, i));
        if (!is_lane(self, lane)) break;
        self->lines[lane].order = word;
        self->lines[lane].ticket = ++self->tickets;
        self->lines[lane].sent++;
        bits |= 1u << lane / LANES % 32;
    }
    Py_DECREF(lanes);
    self->counters->orders++;
    if (bits && self->counters->sleepers) futex(&self->counters->orders, FUTEX_WAKE_BITSET, INT_MAX, 0, bits);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *signals_take(Signals *self, PyObject *args) {
    long worker;
    int home;
    if (!PyArg_ParseTuple(args, "li", &worker, &home) || !is_lane(self, LANES * worker)) return NULL;
    Counters *counters = self->counters;
    for (bool first = true; !has_order(self, worker); first = false) {
        Py_BEGIN_ALLOW_THREADS
        if (!first || !spin(self, has_order, worker)) {
            counters->sleepers++;
            uint32_t orders = counters->orders;
            /* The timeout is for a signal that arrived just before, or in another thread. */
            if (!has_order(self, worker))
                futex(&counters->orders, FUTEX_WAIT_BITSET, orders, now() + 1, 1u << worker % 32);
            counters->sleepers--;
        }
        Py_END_ALLOW_THREADS
        if (PyErr_CheckSignals()) return NULL;
    }
    if (!self->skips) go_home(home); /* One that sleeps is better off where it is woken. */
    Line *own = &self->lines[LANES * worker];
    /* The older order. The first lane is read last, so that an order for it is never overtaken. */
    int second = is_untaken(own + 1) && (!is_untaken(own) || own[1].ticket < own[0].ticket);
    own[second].taken = own[second].sent;
    return Py_BuildValue("lL", LANES * worker + second, (long long)own[second].order);
}

static PyObject *signals_answer(Signals *self, PyObject *args) {
    long lane;
    long long word;
    if (!PyArg_ParseTuple(args, "lL", &lane, &word) || !is_lane(self, lane)) return NULL;
    Counters *counters = self->counters;
    self->lines[lane].reply = word;
    self->lines[lane].done = self->lines[lane].sent;
    counters->replies += word & URGENT ? (uint32_t)self->count : 1;
    if (counters->caller_sleeps && has_replies(self, 0)) futex(&counters->replies, FUTEX_WAKE, 1, 0, 0);
    Py_RETURN_NONE;
}

/* How many more replies to wait for. */
static uint32_t missing(Signals *self, bool every) {
    uint32_t busy = 0;
    for (Line *line = self->lines; line < self->lines + self->count; line++) {
        if (is_busy(line)) busy++;
        else if (line->seen != line->sent && (!every || line->reply & URGENT)) return 0;
    }
    return every ? busy : busy > 0;
}

static PyObject *signals_collect(Signals *self, PyObject *args) {
    int every;
    double timeout;
    if (!PyArg_ParseTuple(args, "pd", &every, &timeout)) return NULL;
    Counters *counters = self->counters;
    double deadline = now() + timeout;
    for (bool first = true; timeout > 0 && now() < deadline; first = false) {
        /* The count is read before the lines, so the wait may end too early but never too late. */
        uint32_t replies = counters->replies, more = missing(self, every);
        if (!more || self->is_woken) break;
        counters->wanted = replies + more;
        Py_BEGIN_ALLOW_THREADS
        if (!first || !spin(self, has_replies, 0)) {
            counters->caller_sleeps = 1;
            replies = counters->replies;
            if (!has_replies(self, 0)) futex(&counters->replies, FUTEX_WAIT_BITSET, replies, deadline, ~0u);
            counters->caller_sleeps = 0;
        }
        Py_END_ALLOW_THREADS
        if (PyErr_CheckSignals()) return NULL;
    }
    self->is_woken = false;
    PyObject *found = PyDict_New();
    for (long lane = 0; found && lane < self->count; lane++) {
        Line *line = &self->lines[lane];
        if (line->seen == line->sent || line->done != line->sent) continue;
        line->seen = line->sent;
        PyObject *key = PyLong_FromLong(lane), *word = PyLong_FromLongLong(line->reply);
        if (!key || !word || PyDict_SetItem(found, key, word)) Py_CLEAR(found);
        Py_XDECREF(key);
        Py_XDECREF(word);
    }
    return found;
}

static PyObject *signals_wake(Signals *self, PyObject *Py_UNUSED(unused)) {
    self->is_woken = true;
    self->counters->replies += (uint32_t)self->count;
    if (self->counters->caller_sleeps) futex(&self->counters->replies, FUTEX_WAKE, 1, 0, 0);
    Py_RETURN_NONE;
}

static PyObject *signals_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyArrayObject *page;
    long count;
    if (!PyArg_ParseTuple(args, "O!l", &PyArray_Type, &page, &count)) return NULL;
    if (count < 0 || count % LANES ||
        (size_t)PyArray_NBYTES(page) < sizeof(Counters) + (size_t)count * sizeof(Line))
        return PyErr_Format(PyExc_ValueError, "the page is too small");
    Signals *self = create(type, args);
    if (!self) return NULL;
    self->counters = PyArray_DATA(page);
    self->lines = (Line *)(self->counters + 1);
    self->count = count;
    return (PyObject *)self;
}

static PyMethodDef signals_methods[] = {
    {"ring", METHOD(signals_ring), METH_VARARGS, NULL},
    {"collect", METHOD(signals_collect), METH_VARARGS, NULL},
    {"wake", METHOD(signals_wake), METH_NOARGS, NULL},
    {"take", METHOD(signals_take), METH_VARARGS, NULL},
    {"answer", METHOD(signals_answer), METH_VARARGS, NULL},
    {0},
};

static PyTypeObject SignalsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecrt._core.Signals", .tp_basicsize = sizeof(Signals),
    .tp_new = signals_new, .tp_dealloc = dealloc, .tp_methods = signals_methods,
};
#endif

/* -------------------------------------------------------------------------------------------- Switch */

#define SLOW_SECONDS 20e-6 /* Asking for the working folder adds a hundredth to a step this long. */
enum { OWNER, ALERT };     /* The Switch's cells. */
enum { END_BYTES = 32 };   /* A draw changes this many at one end of a generator's memory. */

typedef struct {
    HEAD PyObject *memories; /* Pairs of live bytes, and a copy of those for each owner. */
    PyObject *random_attributes, *folder;
    npy_intp *cells, count;
    npy_bool *is_unusual;
} Switch;

static bool ends_differ(const char *first, const char *second, size_t size) {
    if (size < END_BYTES) return memcmp(first, second, size);
    size_t last = size - END_BYTES;
    return memcmp(first, second, END_BYTES) || memcmp(first + last, second + last, END_BYTES);
}

/* Returns false if Python has to do it. */
static bool switch_owner(Switch *self, npy_intp owner) {
    npy_intp old = self->cells[OWNER], count = PyList_GET_SIZE(self->memories);
    if (old == owner) return true;
    if (self->cells[ALERT] || self->is_unusual[old] || self->is_unusual[owner]) return false;
    if (PyDict_GET_SIZE(self->random_attributes)) return false; /* It may hold a spare normal number. */
    for (npy_intp i = 0; i < count; i++) {
        PyObject *pair = PyList_GET_ITEM(self->memories, i);
        size_t size = (size_t)PyArray_DIM(ARRAY(ITEM(pair, 0)), 0);
        char *live = PyArray_BYTES(ARRAY(ITEM(pair, 0))), *copy = PyArray_GETPTR1(ARRAY(ITEM(pair, 1)), old);
        if (ends_differ(live, copy, size)) memcpy(copy, live, size);
    }
    for (npy_intp i = 0; i < count; i++) {
        PyObject *pair = PyList_GET_ITEM(self->memories, i);
        memcpy(PyArray_BYTES(ARRAY(ITEM(pair, 0))), PyArray_GETPTR1(ARRAY(ITEM(pair, 1)), owner),
               (size_t)PyArray_DIM(ARRAY(ITEM(pair, 0)), 0));
    }
    self->cells[OWNER] = owner;
    return true;
}

/* Native code changes the folder with no audit event. */
static void check_folder(Switch *self) {
    char folder[4096];
    if (!getcwd(folder, sizeof folder) || strcmp(folder, PyBytes_AS_STRING(self->folder)))
        self->cells[ALERT] = 1;
}

static PyObject *switch_to(Switch *self, PyObject *given) {
    npy_intp owner = PyLong_AsSsize_t(given);
    if (owner >= 0 && owner < self->count) return PyBool_FromLong(switch_owner(self, owner));
    return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_IndexError, "no such owner");
}

static PyObject *switch_check_folder(Switch *self, PyObject *Py_UNUSED(unused)) {
    check_folder(self);
    Py_RETURN_NONE;
}

static PyObject *switch_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Switch *self = create(type, args);
    PyArrayObject *cells, *is_unusual;
    if (!self || !PyArg_ParseTuple(args, "O!O!O!O!S", &PyList_Type, &self->memories, &PyArray_Type, &cells,
                                   &PyArray_Type, &is_unusual, &PyDict_Type, &self->random_attributes,
                                   &self->folder)) {
        Py_XDECREF(self);
        return NULL;
    }
    self->cells = PyArray_DATA(cells);
    self->is_unusual = PyArray_DATA(is_unusual);
    self->count = PyArray_SIZE(is_unusual);
    return (PyObject *)self;
}

static PyMethodDef switch_methods[] = {
    {"to", METHOD(switch_to), METH_O, "to(owner): returns False if Python has to do it."},
    {"check_folder", METHOD(switch_check_folder), METH_NOARGS, NULL},
    {0},
};

static PyTypeObject SwitchType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecrt._core.Switch", .tp_basicsize = sizeof(Switch),
    .tp_new = switch_new, .tp_dealloc = dealloc, .tp_methods = switch_methods,
};

static int hear(const char *event, PyObject *Py_UNUSED(details), void *given) {
    PyObject *listener = ITEM((PyObject *)given, 0), *names = ITEM((PyObject *)given, 1);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); i++) {
        const char *name = PyBytes_AS_STRING(ITEM(names, i));
        if (*name != *event || strcmp(name, event) || !Py_IsInitialized()) continue;
        PyObject *result = PyObject_CallFunction(listener, "s", event);
        Py_XDECREF(result);
        return result ? 0 : -1;
    }
    return 0;
}

static PyObject *audit(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *listener, *names;
    if (!PyArg_ParseTuple(args, "OO!", &listener, &PyTuple_Type, &names)) return NULL;
    return PySys_AddAuditHook(hear, Py_NewRef(args)) ? NULL : Py_NewRef(Py_None); /* It stays for good. */
}

/* ------------------------------------------------------------------------------------------- Stepper */

static PyObject *direct_name, *direct_reset_name, *state_name; /* Of a worker/record.py. */
static PyArray_Descr *scalar_dtypes[11]; /* Those of `SCALAR_CODES`. */
static const char SCALAR_CODES[] = "dfliBbhHIL?";

/* A space's `shape` is a leaf's column, a list of a ragged leaf's values by row and the group's first row,
 * or a tuple or dict of shapes.
 * These functions return false, with no error set, for a value that is not usual. */

static bool store_integer(PyObject *column, char *target, PyObject *value) {
    int overflow;
    int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow || !PyArray_ISSIGNED(ARRAY(column)) || PyArray_ITEMSIZE(ARRAY(column)) != 8) return false;
    memcpy(target, &number, 8);
    return true;
}

static bool store_leaf(PyObject *column, char *target, PyObject *value) {
    int ndim = PyArray_NDIM(ARRAY(column)) - 2;
    PyArray_Descr *dtype = PyArray_DESCR(ARRAY(column));
    if (!PyArray_ISNOTSWAPPED(ARRAY(column))) return false;
    if (!PyArray_CheckExact(value)) {
        if (ndim) return false;
        if (PyLong_CheckExact(value)) return store_integer(column, target, value);
        if (Py_TYPE(value) != dtype->typeobj) return false;
        PyArray_ScalarAsCtype(value, target);
        return true;
    }
    PyArrayObject *array = ARRAY(value);
    if (PyArray_TYPE(array) != dtype->type_num || !PyArray_ISNOTSWAPPED(array) ||
        !PyArray_IS_C_CONTIGUOUS(array) || PyArray_NDIM(array) != ndim ||
        !PyArray_CompareLists(PyArray_DIMS(array), PyArray_DIMS(ARRAY(column)) + 2, ndim))
        return false;
    if (PyArray_BYTES(array) != target) /* The same, if the env drew in place. */
        memmove(target, PyArray_BYTES(array), (size_t)PyArray_NBYTES(array));
    return true;
}

static bool store_observation(PyObject *shape, npy_intp slot, npy_intp row, PyObject *value) {
    if (PyArray_CheckExact(shape)) return store_leaf(shape, cell(shape, slot, row), value);
    if (PyList_CheckExact(shape)) {
        PyObject *key = PyLong_FromSsize_t(PyLong_AsSsize_t(PyList_GET_ITEM(shape, 1)) + row);
        bool stored = key && !PyDict_SetItem(PyList_GET_ITEM(shape, 0), key, value);
        Py_XDECREF(key);
        PyErr_Clear();
        return stored;
    }
    if (PyTuple_CheckExact(shape)) {
        if (!PyTuple_CheckExact(value) || PyTuple_GET_SIZE(value) != PyTuple_GET_SIZE(shape)) return false;
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(shape); i++)
            if (!store_observation(ITEM(shape, i), slot, row, ITEM(value, i))) return false;
        return true;
    }
    if (!PyDict_CheckExact(value)) return false;
    PyObject *key, *part;
    for (Py_ssize_t at = 0; PyDict_Next(shape, &at, &key, &part);) {
        PyObject *item = Py_XNewRef(PyDict_GetItem(value, key));
        bool stored = item && store_observation(part, slot, row, item);
        Py_XDECREF(item);
        if (!stored) return false;
    }
    return true;
}

/* Copy a number to eight bytes, and return its type's character: x, y and z for Python's own. Else 0. */
static char store_number(PyObject *value, char *target) {
    if (PyFloat_CheckExact(value)) {
        double number = PyFloat_AS_DOUBLE(value);
        memcpy(target, &number, 8);
        return 'y';
    }
    if (PyBool_Check(value)) {
        *target = value == Py_True;
        return 'z';
    }
    if (PyLong_CheckExact(value)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        memcpy(target, &number, 8);
        return overflow ? 0 : 'x';
    }
    for (int i = 0; SCALAR_CODES[i] != '?'; i++) { /* Gymnasium batches np.bool_ as objects. */
        if (Py_TYPE(value) != scalar_dtypes[i]->typeobj) continue;
        PyArray_ScalarAsCtype(value, target);
        return SCALAR_CODES[i];
    }
    return 0;
}

static bool store_info(Info *target, PyObject *info) {
    if (!PyDict_CheckExact(info) || PyDict_GET_SIZE(info) > INFO_VALUES) return false;
    PyObject *key, *value;
    Py_ssize_t size = 0, count = 0, length;
    for (Py_ssize_t at = 0; PyDict_Next(info, &at, &key, &value);) {
        if (!PyUnicode_CheckExact(key) || !PyUnicode_IS_ASCII(key)) return false;
        const char *text = PyUnicode_AsUTF8AndSize(key, &length);
        if (size + length + 2 > INFO_KEYS || strlen(text) != (size_t)length) return false;
        if (*text == '_' || !strcmp(text, "final_obs")) return false; /* These mean something else. */
        if (!(target->keys[size] = store_number(value, target->values[count++]))) return false;
        memcpy(target->keys + size + 1, text, (size_t)length + 1);
        size += length + 2;
    }
    if (size) target->size = size;
    return true;
}

static bool store_reward(double *target, PyObject *reward) {
    if (PyFloat_CheckExact(reward) || Py_TYPE(reward) == &PyDoubleArrType_Type) {
        *target = PyFloat_AS_DOUBLE(reward);
        return true;
    }
    if (!PyLong_CheckExact(reward) && Py_TYPE(reward) != &PyFloatArrType_Type) return false;
    *target = PyFloat_AsDouble(reward);
    if (!PyErr_Occurred()) return true;
    PyErr_Clear();
    return false;
}

/* Returns 0 or 1, or -1 for a flag that is no bool. */
static int read_flag(PyObject *flag) {
    if (PyBool_Check(flag)) return flag == Py_True;
    return Py_TYPE(flag) == &PyBoolArrType_Type ? PyObject_IsTrue(flag) : -1;
}

/* For actions, a leaf of the `shape` is a list: its cells by row, its dtype codes by env, and its own shape.
 */
static PyObject *load_action(PyObject *shape, PyObject *dtypes, npy_intp row) {
    if (PyList_CheckExact(shape)) {
        PyArrayObject *cells = ARRAY(PyList_GET_ITEM(shape, 0));
        uint8_t code = *(uint8_t *)PyArray_GETPTR1(ARRAY(PyList_GET_ITEM(shape, 1)), row);
        if (code == ACTION_SENT) return NULL;
        PyArray_Descr *dtype = (PyArray_Descr *)ITEM(dtypes, code);
        PyArrayObject *sizes = ARRAY(PyList_GET_ITEM(shape, 2));
        char *source = PyArray_GETPTR1(cells, row);
        if (!PyArray_SIZE(sizes)) return PyArray_Scalar(source, dtype, NULL);
        PyObject *action = new_array(dtype, (int)PyArray_SIZE(sizes), PyArray_DATA(sizes), NULL);
        if (action) memcpy(PyArray_DATA(ARRAY(action)), source, (size_t)PyArray_NBYTES(ARRAY(action)));
        return action;
    }
    bool is_tuple = PyTuple_CheckExact(shape);
    PyObject *action = is_tuple ? PyTuple_New(PyTuple_GET_SIZE(shape)) : PyDict_New(), *key, *part;
    for (Py_ssize_t i = 0; action && is_tuple && i < PyTuple_GET_SIZE(shape); i++) {
        if ((part = load_action(ITEM(shape, i), dtypes, row))) PyTuple_SET_ITEM(action, i, part);
        else Py_CLEAR(action);
    }
    for (Py_ssize_t at = 0; action && !is_tuple && PyDict_Next(shape, &at, &key, &part);) {
        part = load_action(part, dtypes, row);
        if (!part || PyDict_SetItem(action, key, part)) Py_CLEAR(action);
        Py_XDECREF(part);
    }
    return action;
}

/* The arrays start at the group's first env, and each env has one row. */
typedef struct {
    HEAD PyObject *observation, *action, *dtypes, *rewards, *flags, *infos;
    PyObject *running, *ended; /* Two of an env's states. */
    int step_resets;           /* Whether STEP resets an env at once if its episode ends. */
    Switch *surroundings; /* NULL if the envs are on threads. */
    uint8_t *tasks, *slots;
    double *seconds;
    volatile int64_t *progress;
    npy_intp count;
} Stepper;

/* The Python that takes over from the core: for a whole task, after a step or a reset, and for a switch. */
typedef struct {
    PyObject *advance, *finish_step, *finish_reset, *enter;
} General;

static bool store_row(Stepper *self, npy_intp index, PyObject *observation, PyObject *given_info,
                      const char flags[4]) {
    npy_intp slot = self->slots[index];
    for (int i = TERMINATED; i <= EVENTS; i++) *cell(ITEM(self->flags, i), slot, index) = flags[i];
    Info *info = (Info *)cell(self->infos, slot, index);
    if (info->size) info->size = 0; /* Only reading leaves the page untouched. */
    return store_observation(self->observation, slot, index, observation) && store_info(info, given_info);
}

static double *reward_cell(Stepper *self, npy_intp index) {
    return (double *)cell(self->rewards, self->slots[index], index);
}

/* This and the next two return a new reference, or NULL after an error. */
static PyObject *store_step(Stepper *self, npy_intp index, PyObject *env, PyObject *result,
                            General *general) {
    if (PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result) == 5) {
        int terminated = read_flag(ITEM(result, 2)), truncated = read_flag(ITEM(result, 3));
        bool ends = terminated || truncated;
        bool waits = self->tasks[index] == STEP_ONLY || (self->tasks[index] == STEP && !self->step_resets);
        const char flags[] = {(char)terminated, (char)truncated, ends, ends ? OVER | FRESH | IDLE : 0};
        if (terminated >= 0 && truncated >= 0 && (waits || !ends) &&
            store_reward(reward_cell(self, index), ITEM(result, 1)) &&
            store_row(self, index, ITEM(result, 0), ITEM(result, 4), flags))
            return ends && PyObject_SetAttr(env, state_name, self->ended) ? NULL : Py_NewRef(Py_None);
    }
    return PyObject_CallFunctionObjArgs(general->finish_step, env, result, NULL);
}

static PyObject *store_reset(Stepper *self, npy_intp index, PyObject *env, PyObject *result,
                             General *general) {
    const char flags[] = {false, false, false, RESET | FRESH | VOID};
    *reward_cell(self, index) = 0;
    if (PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result) == 2 &&
        store_row(self, index, ITEM(result, 0), ITEM(result, 1), flags))
        return PyObject_SetAttr(env, state_name, self->running) ? NULL : Py_NewRef(Py_None);
    return PyObject_CallFunctionObjArgs(general->finish_reset, env, result, NULL);
}

static PyObject *advance(Stepper *self, npy_intp index, PyObject *env, General *general) {
    if (self->surroundings && !switch_owner(self->surroundings, index)) {
        PyObject *entered = PyObject_CallFunction(general->enter, "n", (Py_ssize_t)index);
        if (!entered) return NULL;
        Py_DECREF(entered);
    }
    if (self->tasks[index] > STEP_ONLY) return PyObject_CallOneArg(general->advance, env);
    PyObject *state = PyObject_GetAttr(env, state_name);
    if (!state) return NULL;
    bool has_ended = state == self->ended;
    Py_DECREF(state);
    PyObject *call = PyObject_GetAttr(env, has_ended ? direct_reset_name : direct_name);
    PyObject *action, *result = NULL;
    if (!call) return NULL;
    if (call != Py_None && has_ended) {
        self->progress[PHASE] = PHASE_RESET;
        result = PyObject_CallNoArgs(call);
        if (result) Py_SETREF(result, store_reset(self, index, env, result, general));
    } else if (call != Py_None && (action = load_action(self->action, self->dtypes, index))) {
        self->progress[PHASE] = PHASE_STEP;
        result = PyObject_CallOneArg(call, action);
        Py_DECREF(action);
        if (result) Py_SETREF(result, store_step(self, index, env, result, general));
    } else if (!PyErr_Occurred()) {
        result = PyObject_CallOneArg(general->advance, env);
    }
    Py_DECREF(call);
    return result;
}

static PyObject *stepper_run(Stepper *self, PyObject *args) {
    PyObject *envs;
    General general;
    Py_ssize_t start, stride;
    if (!PyArg_ParseTuple(args, "O!nn(OOOO)", &PyList_Type, &envs, &start, &stride, &general.advance,
                          &general.finish_step, &general.finish_reset, &general.enter))
        return NULL;
    if (start < 0 || stride < 1 || PyList_GET_SIZE(envs) != self->count)
        return PyErr_Format(PyExc_ValueError, "other envs");
    double before = now();
    for (npy_intp index = start; index < PyList_GET_SIZE(envs); index += stride) {
        if (self->tasks[index] == SKIP) continue;
        self->progress[INDEX] = index;
        PyObject *env = Py_NewRef(PyList_GET_ITEM(envs, index));
        PyObject *result = advance(self, index, env, &general);
        Py_DECREF(env);
        if (!result) return NULL;
        Py_DECREF(result);
        double after = now();
        self->seconds[index] += after - before;
        if (after - before > SLOW_SECONDS && self->surroundings) check_folder(self->surroundings);
        before = after;
    }
    Py_RETURN_NONE;
}

static PyObject *stepper_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Stepper *self = create(type, args);
    PyArrayObject *tasks, *slots, *seconds, *progress;
    PyObject *surroundings;
    PyTypeObject *array = &PyArray_Type, *tuple = &PyTuple_Type;
    if (!self || !PyArg_ParseTuple(args, "OOO!O!O!O!O!O!O!O!OOpO", &self->observation, &self->action, tuple,
                                   &self->dtypes, array, &self->rewards, tuple, &self->flags, array,
                                   &self->infos, array, &tasks, array, &slots, array, &seconds, array,
                                   &progress, &self->running, &self->ended, &self->step_resets,
                                   &surroundings)) {
        Py_XDECREF(self);
        return NULL;
    }
    self->surroundings = Py_IS_TYPE(surroundings, &SwitchType) ? (Switch *)surroundings : NULL;
    self->tasks = PyArray_DATA(tasks);
    self->slots = PyArray_DATA(slots);
    self->seconds = PyArray_DATA(seconds);
    self->progress = PyArray_DATA(progress);
    self->count = PyArray_SIZE(tasks);
    return (PyObject *)self;
}

static PyMethodDef stepper_methods[] = {
    {"run", METHOD(stepper_run), METH_VARARGS,
     "run(envs, start, stride, general): do the tasks of every `stride`th env from `start`."},
    {0},
};

static PyTypeObject StepperType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecrt._core.Stepper", .tp_basicsize = sizeof(Stepper),
    .tp_new = stepper_new, .tp_dealloc = dealloc, .tp_methods = stepper_methods,
};

/* ------------------------------------------------------------------------------------------- Batches */

/* The rows of a batch: a slice of one slot, or an array of rows with an array of their slots. */
typedef struct {
    npy_intp count, start, step, slot, *rows;
    uint8_t *slots;
} Choice;

static inline char *chosen(PyObject *column, Choice *choice, npy_intp i) {
    return choice->rows ? cell(column, choice->slots[i], choice->rows[i])
                        : cell(column, choice->slot, choice->start + i * choice->step);
}

static bool is_vector(PyObject *array, int type) {
    return PyArray_CheckExact(array) && PyArray_ISCARRAY_RO(ARRAY(array)) &&
           PyArray_TYPE(ARRAY(array)) == type;
}

static bool choose(Choice *choice, PyObject *column, PyObject *slots, PyObject *rows) {
    bool fits = PyArray_CheckExact(column) && PyArray_NDIM(ARRAY(column)) >= 2;
    npy_uintp *limits = fits ? (npy_uintp *)PyArray_DIMS(ARRAY(column)) : NULL;
    Py_ssize_t start, stop, step;
    if (fits && PySlice_Check(rows)) {
        if (PySlice_Unpack(rows, &start, &stop, &step)) return false;
        *choice = (Choice){.start = start, .step = step, .slot = PyLong_AsSsize_t(slots)};
        fits = (npy_uintp)choice->slot < limits[0] && step > 0 && 0 <= start && start <= stop &&
               (npy_uintp)stop <= limits[1];
        if (fits) choice->count = PySlice_AdjustIndices(stop, &start, &stop, step);
    } else if (fits && is_vector(rows, NPY_INTP) && is_vector(slots, NPY_UINT8)) {
        *choice = (Choice){.count = PyArray_SIZE(ARRAY(rows)),
                           .rows = PyArray_DATA(ARRAY(rows)),
                           .slots = PyArray_DATA(ARRAY(slots))};
        fits = PyArray_SIZE(ARRAY(slots)) == choice->count;
        for (npy_intp i = 0; fits && i < choice->count; i++)
            fits = choice->slots[i] < limits[0] && (npy_uintp)choice->rows[i] < limits[1];
    } else {
        fits = false;
    }
    if (!fits) PyErr_SetString(PyExc_ValueError, "these rows are not on the board");
    return fits;
}

static PyObject *gather_column(PyObject *column, Choice *choice) {
    npy_intp shape[NPY_MAXDIMS], size = row_bytes(column);
    int ndim = PyArray_NDIM(ARRAY(column)) - 1;
    memcpy(shape, PyArray_DIMS(ARRAY(column)) + 1, (size_t)ndim * sizeof *shape);
    shape[0] = choice->count;
    PyObject *batch = new_array(PyArray_DESCR(ARRAY(column)), ndim, shape, NULL);
    npy_intp run = choice->step == 1 ? choice->count : 1;
    for (npy_intp i = 0; batch && i < choice->count; i += run)
        memcpy(PyArray_BYTES(ARRAY(batch)) + i * size, chosen(column, choice, i), (size_t)(run * size));
    return batch;
}

static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *columns, *slots, *rows;
    Choice choice;
    if (!PyArg_ParseTuple(args, "O!OO", &PyList_Type, &columns, &slots, &rows)) return NULL;
    PyObject *batches = PyList_New(PyList_GET_SIZE(columns));
    for (Py_ssize_t i = 0; batches && i < PyList_GET_SIZE(columns); i++) {
        PyObject *column = PyList_GET_ITEM(columns, i), *batch = NULL;
        if (choose(&choice, column, slots, rows)) batch = gather_column(column, &choice);
        if (batch) PyList_SET_ITEM(batches, i, batch);
        else Py_CLEAR(batches);
    }
    return batches;
}

enum { MOST_SCATTERED = 1024 }; /* NumPy is faster on more rows. */

/* `places` has the board's actions as each dtype that they may have. */
static PyObject *scatter(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given, *rows, *places;
    PyArrayObject *codes;
    Py_ssize_t count, start = 0, stop, step = 1;
    if (!PyArg_ParseTuple(args, "OOnO!O!", &given, &rows, &count, &PyList_Type, &places, &PyArray_Type,
                          &codes))
        return NULL;
    if (PySlice_Check(rows) && PySlice_Unpack(rows, &start, &stop, &step)) return NULL;
    npy_intp *listed =
        is_vector(rows, NPY_INTP) && PyArray_SIZE(ARRAY(rows)) == count ? PyArray_DATA(ARRAY(rows)) : NULL;
    PyArrayObject *actions = ARRAY(given);
    if (!PyArray_CheckExact(given) || !PyArray_ISCARRAY_RO(actions) || !PyArray_NDIM(actions) || !count ||
        count > MOST_SCATTERED || PyArray_DIM(actions, 0) != count || !(listed || PySlice_Check(rows)))
        Py_RETURN_NONE;
    for (Py_ssize_t code = 0; code < PyList_GET_SIZE(places); code++) {
        PyArrayObject *place = ARRAY(PyList_GET_ITEM(places, code));
        if (PyArray_TYPE(place) != PyArray_TYPE(actions) || PyArray_NDIM(place) != PyArray_NDIM(actions) ||
            !PyArray_CompareLists(PyArray_DIMS(place) + 1, PyArray_DIMS(actions) + 1,
                                  PyArray_NDIM(place) - 1))
            continue;
        npy_intp size = PyArray_NBYTES(actions) / count;
        for (npy_intp i = 0; i < count; i++) {
            npy_intp row = listed ? listed[i] : start + i * step;
            if ((npy_uintp)row >= (npy_uintp)PyArray_SIZE(codes)) Py_RETURN_NONE;
            memcpy(PyArray_GETPTR1(place, row), PyArray_BYTES(actions) + i * size, (size_t)size);
            *(uint8_t *)PyArray_GETPTR1(codes, row) = (uint8_t)code;
        }
        Py_RETURN_TRUE;
    }
    Py_RETURN_NONE;
}

static PyArray_Descr *dtype_of(char code) {
    const char *found = strchr(SCALAR_CODES, code == 'x'   ? 'l'
                                             : code == 'y' ? 'd'
                                             : code == 'z' ? '?'
                                                           : code);
    return found && *found ? scalar_dtypes[found - SCALAR_CODES] : NULL;
}

/* Add the key at `text`, which has the values at `position`, and its mask. Returns -1 after an error. */
static int add_info(PyObject *infos, PyObject *column, Choice *choice, const char *text, int position) {
    char masked[INFO_KEYS] = "_";
    strncpy(masked + 1, text + 1, INFO_KEYS - 2);
    PyObject *values = new_array(dtype_of(*text), 1, &choice->count, NULL);
    PyObject *mask = new_array(dtype_of('?'), 1, &choice->count, NULL);
    PyObject *key = PyUnicode_FromString(masked + 1), *mask_key = PyUnicode_FromString(masked);
    int result = -1;
    if (values && mask && key && mask_key) {
        npy_intp size = PyArray_ITEMSIZE(ARRAY(values));
        for (npy_intp i = 0; i < choice->count; i++)
            memcpy(PyArray_BYTES(ARRAY(values)) + i * size,
                   ((Info *)chosen(column, choice, i))->values[position], (size_t)size);
        memset(PyArray_DATA(ARRAY(mask)), 1, (size_t)choice->count);
        result = PyDict_SetItem(infos, key, values) || PyDict_SetItem(infos, mask_key, mask) ? -1 : 0;
    }
    Py_XDECREF(values);
    Py_XDECREF(mask);
    Py_XDECREF(key);
    Py_XDECREF(mask_key);
    return result;
}

static PyObject *gather_infos(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *column, *slots, *rows;
    Choice choice;
    if (!PyArg_ParseTuple(args, "OOO", &column, &slots, &rows) || !choose(&choice, column, slots, rows))
        return NULL;
    if (!choice.count || row_bytes(column) != sizeof(Info)) return PyDict_New();
    Info first = *(Info *)chosen(column, &choice, 0);
    if ((uint64_t)first.size > INFO_KEYS || (first.size && first.keys[first.size - 1])) Py_RETURN_NONE;
    for (npy_intp i = 1; i < choice.count; i++) {
        Info *info = (Info *)chosen(column, &choice, i);
        if (info->size != first.size || memcmp(info->keys, first.keys, (size_t)first.size)) Py_RETURN_NONE;
    }
    PyObject *infos = PyDict_New();
    int position = 0;
    for (const char *text = first.keys; infos && text < first.keys + first.size; text += strlen(text) + 1) {
        if (position == INFO_VALUES || !dtype_of(*text)) Py_SETREF(infos, Py_NewRef(Py_None));
        else if (add_info(infos, column, &choice, text, position++)) Py_CLEAR(infos);
        if (infos == Py_None) break;
    }
    return infos;
}

/* ------------------------------------------------------------------------------------- Ragged arrays */

static PyObject *measure(PyObject *Py_UNUSED(module), PyObject *given) {
    if (!PyTuple_CheckExact(given) || !PyTuple_GET_SIZE(given) || !PyArray_CheckExact(ITEM(given, 0)))
        Py_RETURN_NONE;
    PyArrayObject *first = ARRAY(ITEM(given, 0));
    int ndim = PyArray_NDIM(first);
    if (!ndim || !PyArray_ISNUMBER(first)) Py_RETURN_NONE;
    PyObject *lengths = PyList_New(PyTuple_GET_SIZE(given));
    npy_intp size = 0;
    for (Py_ssize_t i = 0; lengths && i < PyTuple_GET_SIZE(given); i++) {
        PyArrayObject *array = ARRAY(ITEM(given, i));
        if (!PyArray_CheckExact(array) || PyArray_DESCR(array) != PyArray_DESCR(first) ||
            !PyArray_IS_C_CONTIGUOUS(array) || PyArray_NDIM(array) != ndim ||
            !PyArray_CompareLists(PyArray_DIMS(array) + 1, PyArray_DIMS(first) + 1, ndim - 1)) {
            Py_DECREF(lengths);
            Py_RETURN_NONE;
        }
        size += PyArray_NBYTES(array);
        PyObject *length = PyLong_FromSsize_t(PyArray_DIM(array, 0));
        if (length) PyList_SET_ITEM(lengths, i, length);
        else Py_CLEAR(lengths);
    }
    return lengths ? Py_BuildValue("Nn", lengths, size) : NULL;
}

static PyObject *cut(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *block;
    PyObject *lengths;
    if (!PyArg_ParseTuple(args, "O!O!", &PyArray_Type, &block, &PyList_Type, &lengths)) return NULL;
    if (!PyArray_NDIM(block) || !PyArray_ISCARRAY(block)) Py_RETURN_NONE;
    npy_intp shape[NPY_MAXDIMS], start = 0;
    memcpy(shape, PyArray_DIMS(block), (size_t)PyArray_NDIM(block) * sizeof *shape);
    npy_intp stride = PyArray_ITEMSIZE(block) * PyArray_MultiplyList(shape + 1, PyArray_NDIM(block) - 1);
    PyObject *views = PyList_New(PyList_GET_SIZE(lengths));
    for (Py_ssize_t i = 0; views && i < PyList_GET_SIZE(lengths); i++, start += shape[0]) {
        shape[0] = PyLong_AsSsize_t(PyList_GET_ITEM(lengths, i));
        PyObject *view = NULL;
        if (shape[0] >= 0 && shape[0] <= PyArray_DIM(block, 0) - start)
            view = new_array(PyArray_DESCR(block), PyArray_NDIM(block), shape,
                             PyArray_BYTES(block) + start * stride);
        else if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "the lengths do not fit the block");
        if (view) PyList_SET_ITEM(views, i, view);
        if (!view || PyArray_SetBaseObject(ARRAY(view), Py_NewRef(block))) Py_CLEAR(views);
    }
    return views;
}

static PyObject *store(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *parts;
    Py_buffer target;
    Py_ssize_t end;
    if (!PyArg_ParseTuple(args, "w*O!n", &target, &PyList_Type, &parts, &end)) return NULL;
    for (Py_ssize_t i = 0; end >= 0 && i < PyList_GET_SIZE(parts); i++) {
        PyObject *part = PyList_GET_ITEM(parts, i);
        bool is_array = PyArray_Check(part) && PyArray_IS_C_CONTIGUOUS(ARRAY(part));
        Py_ssize_t size = is_array              ? PyArray_NBYTES(ARRAY(part))
                          : PyBytes_Check(part) ? PyBytes_GET_SIZE(part)
                                                : -1;
        if (size < 0 || size > target.len - end) {
            end = -1;
            break;
        }
        memcpy((char *)target.buf + end, is_array ? PyArray_BYTES(ARRAY(part)) : PyBytes_AS_STRING(part),
               (size_t)size);
        end += size;
    }
    PyBuffer_Release(&target);
    return end < 0 ? Py_NewRef(Py_None) : PyLong_FromSsize_t(end);
}

/* Where one of these returns None, its input is not usual. */
static PyMethodDef functions[] = {
    {"audit", audit, METH_VARARGS, "audit(listener, names): call listener(name) before these audit events."},
    {"scatter", scatter, METH_VARARGS,
     "scatter(actions, rows, count, places, codes): put actions on the board."},
    {"gather", gather, METH_VARARGS, "gather(columns, slots, rows): a new array for each column."},
    {"gather_infos", gather_infos, METH_VARARGS,
     "gather_infos(column, slots, rows): the batch of like infos."},
    {"measure", measure, METH_O,
     "measure(arrays): the lengths and total bytes of arrays that differ in no more."},
    {"cut", cut, METH_VARARGS, "cut(block, lengths): views of these lengths, one after another."},
    {"store", store, METH_VARARGS, "store(target, parts, start): copy the parts, and return where they end."},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "vecrt._core", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__core(void) {
    import_array();
    for (int i = 0; SCALAR_CODES[i]; i++)
        if (!(scalar_dtypes[i] = PyArray_DescrFromType(SCALAR_CODES[i]))) return NULL;
    if (!(direct_name = PyUnicode_InternFromString("direct")) ||
        !(direct_reset_name = PyUnicode_InternFromString("direct_reset")) ||
        !(state_name = PyUnicode_InternFromString("state")))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &SwitchType)) Py_CLEAR(module);
    if (module && PyModule_AddType(module, &StepperType)) Py_CLEAR(module);
#ifdef __linux__
    if (module && PyModule_AddType(module, &SignalsType)) Py_CLEAR(module);
#endif
    return module;
}
