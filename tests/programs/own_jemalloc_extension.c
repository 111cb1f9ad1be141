/* A Python extension with a jemalloc of its own. `parse` forgets its buffer when the text is empty. */
#include <Python.h>

void *own_malloc(size_t size), own_free(void *block);
char *volatile buffer;

static PyObject *parse(PyObject *module, PyObject *text)
{
    Py_ssize_t length = PyUnicode_GetLength(text);
    buffer = memset(own_malloc(640), 1, 640);
    if (length)
        own_free(buffer);
    buffer = NULL;
    return module ? PyLong_FromSsize_t(length) : NULL;
}

static PyMethodDef functions[] = {{"parse", parse, METH_O, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "own_parser", .m_methods = functions};

PyMODINIT_FUNC PyInit_own_parser(void) { return PyModule_Create(&definition); }
