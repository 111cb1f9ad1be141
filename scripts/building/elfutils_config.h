// What elfutils' configure script would find for libelf on glibc 2.28. Running it would need make and m4.
#pragma once

#define _GNU_SOURCE 1
#define PACKAGE "elfutils"
#define PACKAGE_TARNAME "elfutils"
#define HAVE_DECL_MEMPCPY 1
#define HAVE_DECL_MEMRCHR 1
#define HAVE_DECL_POWEROF2 1
#define HAVE_DECL_RAWMEMCHR 1
#define HAVE_DECL_REALLOCARRAY 1
#define HAVE_ERR_H 1
#define HAVE_ERROR_H 1
#define HAVE_MREMAP 1
#define HAVE_VISIBILITY 1

#include <eu-config.h>
