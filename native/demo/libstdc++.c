// Stands in for libstdc++ while linking, and is never run. Zig would link its own C++ runtime
// statically, but the demo should import operator new as a distribution's programs do.

void _Znwm(void) {}
void _ZdlPv(void) {}
