/* Waking workers and waiting for them, with futexes. Other systems use system/signals.py. */
#include "core.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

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

PyTypeObject SignalsType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecrt._core.Signals", .tp_basicsize = sizeof(Signals),
    .tp_new = signals_new, .tp_dealloc = dealloc, .tp_methods = signals_methods,
};
#endif
