/* An audit hook that calls Python only for the events that it wants. Others come very often. */
#include "core.h"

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

PyObject *audit(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *listener, *names;
    if (!PyArg_ParseTuple(args, "OO!", &listener, &PyTuple_Type, &names)) return NULL;
    return PySys_AddAuditHook(hear, Py_NewRef(args)) ? NULL : Py_NewRef(Py_None); /* It stays for good. */
}
