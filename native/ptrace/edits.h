/* The operation `write`: changes words of the target while none of its threads runs. */
#pragma once

#include <stdio.h>

/* `request` is a file of struct edit. Prints "changed ADDRESS" for each word that no longer held its old value. */
void write_words(int request, long patience, FILE *output);
