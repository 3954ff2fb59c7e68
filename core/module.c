/* The module vecrt._core. */
#define IMPORTS_NUMPY
#include "core.h"

PyObject *direct_name, *direct_reset_name, *state_name;
PyArray_Descr *scalar_dtypes[sizeof SCALAR_CODES - 1];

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
