/* The caller's side of the board: putting actions on it, and copying a batch off it. */
#include "core.h"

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

PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args) {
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
PyObject *scatter(PyObject *Py_UNUSED(module), PyObject *args) {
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

PyObject *gather_infos(PyObject *Py_UNUSED(module), PyObject *args) {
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
