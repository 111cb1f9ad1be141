// A Python extension with the usual mistakes in counting references, and with native memory behind an object.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>
#include <map>
#include <string>
#include <vector>

std::vector<PyObject *> subscribers;

// The dict takes a reference of its own, so the string outlives it.
static PyObject *describe(PyObject *, PyObject *number)
{
    PyObject *description = PyDict_New();
    PyDict_SetItemString(description, "name", PyUnicode_FromFormat("job-%R-of-some-user", number));
    return description;
}

// The format should have been "N".
static PyObject *locate(PyObject *, PyObject *number)
{
    return Py_BuildValue("(O)", PyTuple_Pack(3, Py_None, Py_None, number));
}

static PyObject *encode(PyObject *, PyObject *)
{
    memset(PyMem_Malloc(300), 'x', 300);
    Py_RETURN_NONE;
}

static PyObject *subscribe(PyObject *, PyObject *subscriber)
{
    Py_INCREF(subscriber);
    subscribers.push_back(subscriber);
    Py_RETURN_NONE;
}

struct Index {
    PyObject_HEAD
    std::map<long, std::string> *entries;
};

static int index_init(Index *self, PyObject *, PyObject *)
{
    self->entries = new std::map<long, std::string>;
    return 0;
}

static PyObject *index_add(Index *self, PyObject *number)
{
    self->entries->emplace(PyLong_AsLong(number), std::string(100, 'x'));
    Py_RETURN_NONE;
}

// It keeps a callback, and does not tell the collector.
struct Timer {
    PyObject_HEAD
    std::vector<PyObject *> *callbacks;
};

static int timer_init(Timer *self, PyObject *arguments, PyObject *)
{
    self->callbacks = new std::vector<PyObject *>{PySequence_GetItem(arguments, 0)};
    return 0;
}

static void timer_dealloc(Timer *self)
{
    PyTypeObject *type = Py_TYPE(self);
    Py_DECREF(self->callbacks->front());
    delete self->callbacks;
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyType_Slot timer_slots[] = {{Py_tp_init, (void *)timer_init}, {Py_tp_dealloc, (void *)timer_dealloc}, {}};
static PyType_Spec timer_spec = {"faulty.Timer", sizeof(Timer), 0, Py_TPFLAGS_DEFAULT, timer_slots};

static PyMethodDef index_methods[] = {{"add", (PyCFunction)index_add, METH_O, nullptr}, {}};
static PyType_Slot index_slots[] = {{Py_tp_init, (void *)index_init}, {Py_tp_methods, index_methods}, {}};
static PyType_Spec index_spec = {"faulty.Index", sizeof(Index), 0, Py_TPFLAGS_DEFAULT, index_slots};

static PyMethodDef functions[] = {{"describe", describe, METH_O, nullptr},
                                  {"locate", locate, METH_O, nullptr},
                                  {"encode", encode, METH_O, nullptr},
                                  {"subscribe", subscribe, METH_O, nullptr},
                                  {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "faulty", nullptr, -1, functions, {}, {}, {}, {}};

PyMODINIT_FUNC PyInit_faulty()
{
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddObject(module, "Index", PyType_FromSpec(&index_spec));
    PyModule_AddObject(module, "Timer", PyType_FromSpec(&timer_spec));
    return module;
}
