/* A worker's loop over its envs: take each action from the board, step, and store the result. */
#include "core.h"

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

PyTypeObject StepperType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecrt._core.Stepper", .tp_basicsize = sizeof(Stepper),
    .tp_new = stepper_new, .tp_dealloc = dealloc, .tp_methods = stepper_methods,
};
