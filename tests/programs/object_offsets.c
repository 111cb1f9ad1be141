/* Prints what an interpreter's own headers say of the fields that a scan reads. */
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <structmember.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#endif
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#include <internal/pycore_dict.h>
#endif

#define SAY(name, value) printf(#name " %zu\n", (size_t)(value))
#define FIELD(name, type, member) SAY(name, offsetof(type, member))
#define IN_GENERATOR(name, member) SAY(name, offsetof(PyGenObject, gi_iframe) + offsetof(_PyInterpreterFrame, member))
#define SAME(type, member, offset) _Static_assert(offsetof(type, member) == offset, #member " has moved")

/* These have never moved, so the scan has them as constants. */
SAME(PyTypeObject, tp_name, 24);
SAME(PyTypeObject, tp_basicsize, 32);
SAME(PyTypeObject, tp_itemsize, 40);
SAME(PyTypeObject, tp_flags, 168);
SAME(PyTypeObject, tp_weaklistoffset, 208);
SAME(PyTypeObject, tp_members, 240);
SAME(PyTypeObject, tp_base, 256);
SAME(PyTypeObject, tp_dict, 264);
SAME(PyTypeObject, tp_dictoffset, 288);
SAME(PyWeakReference, wr_object, 16);
SAME(PyWeakReference, wr_prev, 40);
SAME(PyWeakReference, wr_next, 48);
SAME(PyDictObject, ma_used, 16);
SAME(PyDictObject, ma_keys, 32);
SAME(PyDictObject, ma_values, 40);
SAME(PyListObject, ob_item, 24);
SAME(PyListObject, allocated, 32);
SAME(PySetObject, used, 24);
SAME(PySetObject, mask, 32);
SAME(PyCellObject, ob_ref, 16);
SAME(PyASCIIObject, state, 32);
SAME(PyMemberDef, offset, 16);
_Static_assert(sizeof(PyMemberDef) == 40, "a member's size");
#if PY_MINOR_VERSION >= 11
SAME(PyDictKeysObject, dk_log2_size, 8);
SAME(PyDictKeysObject, dk_log2_index_bytes, 9);
SAME(PyDictKeysObject, dk_kind, 10);
SAME(PyDictKeysObject, dk_nentries, 24);
SAME(PyDictKeysObject, dk_indices, 32);
SAME(PyFrameObject, f_frame, 24);
_Static_assert(FRAME_SUSPENDED < 0 && FRAME_EXECUTING == 0 && FRAME_COMPLETED > 0, "a generator's states");
#else
SAME(PyGenObject, gi_frame, 16);
_Static_assert(offsetof(PyFrameObject, f_gen) < 104 && offsetof(PyFrameObject, f_localsplus) + 8 == sizeof(PyFrameObject),
               "a frame's last pointer before its variables");
#endif

_Static_assert(Py_TPFLAGS_READY == 1 << 12 && Py_TPFLAGS_HAVE_GC == 1 << 14, "flags");
_Static_assert((CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR) == 0x2a0, "flags of code");

int main(void)
{
    FIELD(tuple_items, PyTupleObject, ob_item);
    FIELD(shared_keys, PyHeapTypeObject, ht_cached_keys);
    FIELD(arguments, PyCodeObject, co_argcount);
    FIELD(code_flags, PyCodeObject, co_flags);
    FIELD(function_code, PyFunctionObject, func_code);
    FIELD(function_closure, PyFunctionObject, func_closure);
    FIELD(function_defaults, PyFunctionObject, func_defaults);
    FIELD(function_keyword_defaults, PyFunctionObject, func_kwdefaults);
#if PY_MINOR_VERSION <= 11
    FIELD(generator_code, PyGenObject, gi_code);
#elif PY_MINOR_VERSION == 12
    IN_GENERATOR(generator_code, f_code);
#else
    IN_GENERATOR(generator_code, f_executable);
#endif
#if PY_MINOR_VERSION <= 10
    SAY(values, 0); /* a plain array */
    FIELD(locals, PyFrameObject, f_localsplus);
    FIELD(globals, PyFrameObject, f_globals);
    FIELD(local_names, PyCodeObject, co_varnames);
    FIELD(cell_names, PyCodeObject, co_cellvars);
    FIELD(free_names, PyCodeObject, co_freevars);
#else
    FIELD(locals, _PyInterpreterFrame, localsplus);
    FIELD(globals, _PyInterpreterFrame, f_globals);
    FIELD(local_names, PyCodeObject, co_localsplusnames);
    FIELD(generator_frame, PyGenObject, gi_iframe);
    FIELD(generator_state, PyGenObject, gi_frame_state);
    FIELD(values, PyDictValues, values);
#endif
#if PY_MINOR_VERSION == 9
    FIELD(stack_top, PyFrameObject, f_stacktop);
#elif PY_MINOR_VERSION == 10
    FIELD(stack_top, PyFrameObject, f_stackdepth);
#elif PY_MINOR_VERSION <= 13
    IN_GENERATOR(stack_top, stacktop);
#else
    IN_GENERATOR(stack_top, stackpointer);
#endif
#if PY_MINOR_VERSION <= 10
    FIELD(stack_base, PyFrameObject, f_valuestack);
#else
    IN_GENERATOR(stack_base, localsplus);
#endif
#ifdef Py_TPFLAGS_MANAGED_WEAKREF
    SAY(preheader_flags, Py_TPFLAGS_PREHEADER);
#elif defined Py_TPFLAGS_MANAGED_DICT
    SAY(preheader_flags, Py_TPFLAGS_MANAGED_DICT);
#else
    SAY(preheader_flags, 0);
#endif
#ifdef Py_TPFLAGS_INLINE_VALUES
    SAY(inline_values_flag, Py_TPFLAGS_INLINE_VALUES);
#else
    SAY(inline_values_flag, 0);
#endif
}
