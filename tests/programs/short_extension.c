/* A Python extension whose `parse` forgets its buffer when the text is empty. */
#include <Python.h>

char *volatile buffer;

static PyObject *parse(PyObject *module, PyObject *text)
{
    Py_ssize_t length = PyUnicode_GetLength(text);
    buffer = malloc(length + 640);
    if (length)
        free(buffer);
    buffer = NULL;
    return module ? PyLong_FromSsize_t(length) : NULL;
}

static PyMethodDef functions[] = {{"parse", parse, METH_O, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "parser_under_test", .m_methods = functions};

PyMODINIT_FUNC PyInit_parser_under_test(void) { return PyModule_Create(&definition); }
