/* Every function that leaktop hooks, by how it takes its arguments. Both engines use this one list:
 * Python reads it back from the names of the gate's symbols. */

/* Most calls are to these, so each has a hook of its own in the gate. The others share one for each shape. */
#define USUAL_FUNCTIONS(X) \
    X(MALLOC, malloc) X(FREE, free) X(NEW, _Znwm) X(NEW, _Znam) X(FREE, _ZdlPv) X(FREE, _ZdlPvm) X(FREE, _ZdaPv)

#define STANDARD_FUNCTIONS(X) \
    X(MALLOC, valloc) X(MALLOC, pvalloc) X(CALLOC, calloc) \
    X(MEMALIGN, memalign) X(MEMALIGN, aligned_alloc) X(POSIX_MEMALIGN, posix_memalign) \
    X(REALLOC, realloc) X(REALLOCARRAY, reallocarray) \
    X(FREE, cfree) X(FREE, free_sized) X(FREE, free_aligned_sized) \
    X(OPEN, fopen) X(OPEN, fopen64) X(OPEN, fdopen)

/* w is the scalar form of new and a the array form; likewise l and a of delete. */
#define OPERATORS(X, n, d) \
    X(NEW_ALIGNED, _Zn##n##mSt11align_val_t) \
    X(MALLOC, _Zn##n##mRKSt9nothrow_t) X(MALLOC, _Zn##n##mSt11align_val_tRKSt9nothrow_t) \
    X(FREE, _Zd##d##PvRKSt9nothrow_t) \
    X(FREE, _Zd##d##PvSt11align_val_t) X(FREE, _Zd##d##PvmSt11align_val_t) \
    X(FREE, _Zd##d##PvSt11align_val_tRKSt9nothrow_t)

#define JEMALLOC_FUNCTIONS(X) X(MALLOC, mallocx) X(REALLOC, rallocx) X(FREE, dallocx) X(FREE, sdallocx)

#define TCMALLOC_OPERATORS(X, new, delete) \
    X(NEW, new) X(NEW_ALIGNED, new##_aligned) X(MALLOC, new##_nothrow) X(MALLOC, new##_aligned_nothrow) \
    X(FREE, delete) X(FREE, delete##_sized) X(FREE, delete##_nothrow) \
    X(FREE, delete##_aligned) X(FREE, delete##_sized_aligned) X(FREE, delete##_aligned_nothrow)

#define TCMALLOC_FUNCTIONS(X) \
    X(MALLOC, tc_malloc) X(MALLOC, tc_malloc_skip_new_handler) X(MALLOC, tc_valloc) X(MALLOC, tc_pvalloc) \
    X(CALLOC, tc_calloc) X(REALLOC, tc_realloc) X(MEMALIGN, tc_memalign) X(POSIX_MEMALIGN, tc_posix_memalign) \
    X(FREE, tc_free) X(FREE, tc_cfree) X(FREE, tc_free_sized) \
    TCMALLOC_OPERATORS(X, tc_new, tc_delete) TCMALLOC_OPERATORS(X, tc_newarray, tc_deletearray)

#define MIMALLOC_FUNCTIONS(X) \
    X(MALLOC, mi_malloc) X(MALLOC, mi_malloc_small) X(MALLOC, mi_malloc_aligned) \
    X(MALLOC, mi_zalloc) X(MALLOC, mi_zalloc_small) X(MALLOC, mi_zalloc_aligned) \
    X(CALLOC, mi_calloc) X(CALLOC, mi_calloc_aligned) X(CALLOC, mi_mallocn) \
    X(MEMALIGN, mi_memalign) X(MEMALIGN, mi_aligned_alloc) X(POSIX_MEMALIGN, mi_posix_memalign) \
    X(REALLOC, mi_realloc) X(REALLOC, mi_realloc_aligned) X(REALLOC, mi_rezalloc) \
    X(REALLOCARRAY, mi_reallocn) X(REALLOCARRAY, mi_reallocarray) X(REALLOCARRAY, mi_recalloc) \
    X(NEW, mi_new) X(NEW_ALIGNED, mi_new_aligned) X(MALLOC, mi_new_nothrow) X(MALLOC, mi_new_aligned_nothrow) \
    X(FREE, mi_free) X(FREE, mi_cfree) X(FREE, mi_free_size) X(FREE, mi_free_aligned) X(FREE, mi_free_size_aligned)

#define OTHER_FUNCTIONS(X) \
    STANDARD_FUNCTIONS(X) OPERATORS(X, w, l) OPERATORS(X, a, a) X(FREE, _ZdaPvm) \
    JEMALLOC_FUNCTIONS(X) TCMALLOC_FUNCTIONS(X) MIMALLOC_FUNCTIONS(X)
