/* Joining and cutting arrays whose first axis differs in length. */
#include "core.h"

PyObject *measure(PyObject *Py_UNUSED(module), PyObject *given) {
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

PyObject *cut(PyObject *Py_UNUSED(module), PyObject *args) {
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

PyObject *store(PyObject *Py_UNUSED(module), PyObject *args) {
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
