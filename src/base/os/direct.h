/* Opening a file so that reads bypass the page cache. */
#pragma once

#include <stdbool.h>

struct direct_file {
    int fd;         /* -1 where direct reads do not work */
    bool may_cache; /* the file system accepts them and may cache all the same */
    bool is_remote; /* reads go through a slow bridge, as to Windows drives under WSL */
};

/* Opens `path` again, provided that it is still the file behind `fd`, and proves it with a real read. */
struct direct_file direct_open(const char *path, int fd);
