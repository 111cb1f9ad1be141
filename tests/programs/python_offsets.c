/* Prints what an interpreter's own headers say of the fields that the recorder reads. */
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#define SAY(name, value) printf(#name " %zu\n", (size_t)(value))
#define FIELD(name, type, member) SAY(name, offsetof(type, member))

int main(void)
{
    FIELD(first_interpreter, _PyRuntimeState, interpreters.head);
    FIELD(next_interpreter, PyInterpreterState, next);
    FIELD(next_thread, PyThreadState, next);
    FIELD(pthread, PyThreadState, thread_id);
    FIELD(first_line, PyCodeObject, co_firstlineno);
    FIELD(name, PyCodeObject, co_name);
    FIELD(file, PyCodeObject, co_filename);
    SAY(ascii_text, sizeof(PyASCIIObject));
    SAY(wide_text, sizeof(PyCompactUnicodeObject));
#if PY_MINOR_VERSION == 9
    FIELD(lines, PyCodeObject, co_lnotab);
#else
    FIELD(lines, PyCodeObject, co_linetable);
#endif
#if PY_MINOR_VERSION <= 10
    FIELD(first_thread, PyInterpreterState, tstate_head);
    FIELD(frame, PyThreadState, frame);
    FIELD(caller, PyFrameObject, f_back);
    FIELD(code, PyFrameObject, f_code);
    FIELD(instruction, PyFrameObject, f_lasti);
#else
    FIELD(first_thread, PyInterpreterState, threads.head);
    FIELD(caller, _PyInterpreterFrame, previous);
    FIELD(bytecode, PyCodeObject, co_code_adaptive);
    FIELD(first_traceable, PyCodeObject, _co_firsttraceable);
#if PY_MINOR_VERSION == 11
    FIELD(entry, _PyInterpreterFrame, is_entry);
#else
    FIELD(entry, _PyInterpreterFrame, owner);
#endif
#if PY_MINOR_VERSION <= 12
    FIELD(frame, PyThreadState, cframe);
    FIELD(current_frame, _PyCFrame, current_frame);
    FIELD(code, _PyInterpreterFrame, f_code);
    FIELD(instruction, _PyInterpreterFrame, prev_instr);
#else
    FIELD(frame, PyThreadState, current_frame);
    FIELD(code, _PyInterpreterFrame, f_executable);
    FIELD(instruction, _PyInterpreterFrame, instr_ptr);
#endif
#endif
}
