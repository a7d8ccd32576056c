#include "base/os/thread.h"

#include "base/error.h"

#include <string.h>

sigset_t thread_block_signals(void)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    return before;
}

bool thread_start(pthread_t *thread, void *(*run)(void *), void *argument, sl_error *error)
{
    return thread_start_with_stack(thread, THREAD_STACK_BYTES, run, argument, error);
}

bool thread_start_with_stack(pthread_t *thread, size_t stack_bytes, void *(*run)(void *), void *argument,
                             sl_error *error)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    sigset_t before = thread_block_signals();
    int status = pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return status == 0 ||
           FAIL(error, SL_ERROR_MEMORY, "cannot start a thread: %s; use fewer threads", strerror(status));
}
