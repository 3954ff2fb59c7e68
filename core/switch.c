/* Swapping the memory of the global generators when a worker turns to another env. */
#include "core.h"

static bool ends_differ(const char *first, const char *second, size_t size) {
    if (size < END_BYTES) return memcmp(first, second, size);
    size_t last = size - END_BYTES;
    return memcmp(first, second, END_BYTES) || memcmp(first + last, second + last, END_BYTES);
}

static bool has_usual_bit_generator(Switch *self) {
    PyObject *present = PyObject_CallNoArgs(self->get_bit_generator);
    bool is_usual = present == self->bit_generator;
    if (!present) PyErr_Clear(); /* Python asks again, and raises it. */
    Py_XDECREF(present);
    return is_usual;
}

/* Returns false if Python has to do it. */
bool switch_owner(Switch *self, npy_intp owner) {
    npy_intp old = self->cells[OWNER], count = PyList_GET_SIZE(self->memories);
    if (old == owner) return true;
    if (self->cells[ALERT] || self->is_unusual[old] || self->is_unusual[owner]) return false;
    if (PyDict_GET_SIZE(self->random_attributes)) return false; /* It may hold a spare normal number. */
    if (!has_usual_bit_generator(self)) return false;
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
void check_folder(Switch *self) {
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
    if (!self || !PyArg_ParseTuple(args, "O!O!O!O!SOO", &PyList_Type, &self->memories, &PyArray_Type, &cells,
                                   &PyArray_Type, &is_unusual, &PyDict_Type, &self->random_attributes,
                                   &self->folder, &self->get_bit_generator, &self->bit_generator)) {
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

PyTypeObject SwitchType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecrt._core.Switch", .tp_basicsize = sizeof(Switch),
    .tp_new = switch_new, .tp_dealloc = dealloc, .tp_methods = switch_methods,
};
