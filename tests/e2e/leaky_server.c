/* Preloaded, makes a server leak. Once the file named by LEAK_TRIGGER exists, each connection that the server
 * accepts costs it half a MiB, a file descriptor and a thread. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

enum { LEAKED_BYTES = 512 << 10 };

static void *wait_forever(void *unused)
{
    for (;;)
        pause();
    return unused;
}

static void leak(void)
{
    pthread_t thread;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    if (mmap(NULL, LEAKED_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED ||
        open("/dev/null", O_RDONLY | O_CLOEXEC) < 0 || pthread_create(&thread, NULL, wait_forever, NULL) != 0)
        abort();
}

int accept4(int listener, __SOCKADDR_ARG address, socklen_t *length, int flags)
{
    int connection = REAL(accept4)(listener, address, length, flags);
    const char *trigger = getenv("LEAK_TRIGGER");
    if (connection >= 0 && trigger && access(trigger, F_OK) == 0)
        leak();
    return connection;
}
