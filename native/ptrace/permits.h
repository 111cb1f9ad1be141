/* The operation `permits`: checks that every thread's sandbox allows some system calls. None is made. */
#pragma once

/* `request` is a file of struct planned_call. Fails as an injection of those calls would. */
void require_permits(int request, long patience);
