#include "input.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "failure.h"

void *read_input(int file, size_t *bytes)
{
    struct stat about;
    must(fstat(file, &about) == 0, "input");
    void *contents = malloc(about.st_size + 1);
    must(contents && pread(file, contents, about.st_size, 0) == about.st_size, "input");
    if (bytes)
        *bytes = about.st_size;
    return contents;
}
