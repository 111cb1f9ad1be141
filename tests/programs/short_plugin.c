/* Loses a block as it is loaded if LOSE_AT_LOAD is defined, and else one at each call of `work`. */
#include <stdlib.h>

static void *volatile block;

void work(void) { block = malloc(200), block = NULL; }

#ifdef LOSE_AT_LOAD
__attribute__((constructor)) static void set_up_plugin(void) { block = malloc(400), block = NULL; }
#endif
