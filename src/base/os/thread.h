/* Starting the library's own threads. */
#pragma once

#include "sluice.h"

#include <pthread.h>
#include <signal.h>

/* Their stacks are small, so that they can be counted in the budget. */
enum { THREAD_STACK_BYTES = 256 * 1024 };

/* The thread takes no signals: those belong to the program. */
bool thread_start(pthread_t *thread, void *(*run)(void *), void *argument, sl_error *error);
bool thread_start_with_stack(pthread_t *thread, size_t stack_bytes, void *(*run)(void *), void *argument,
                             sl_error *error);

/* For threads that others start, which inherit the caller's mask. Returns the mask to put back. */
sigset_t thread_block_signals(void);
