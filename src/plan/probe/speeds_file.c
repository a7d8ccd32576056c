/* Speeds that were measured for any model, kept for a program that has no memory to measure them in. */
#include "base/cache_file.h"
#include "plan/probe/speeds.h"

#include <string.h>
#include <sys/utsname.h>
#include <xxhash.h>

enum { SPEEDS_VERSION = 2 };

/* Machines may share a home folder. */
static bool find_memo(const sl_engine_options *options, struct cache_file *spec)
{
    struct utsname system;
    const char *kernels = cpu_kernels(options->kernels, &(sl_error){0});
    if (!kernels || uname(&system) != 0)
        return false;
    uint64_t key = XXH3_64bits_withSeed(system.nodename, strlen(system.nodename), options->threads);
    *spec = (struct cache_file){"speeds", "SLSPEED", SPEEDS_VERSION, sizeof(struct sl_speeds),
                                XXH3_64bits_withSeed(kernels, strlen(kernels), key)};
    return true;
}

void speeds_save(const struct sl_speeds *speeds, const sl_engine_options *options)
{
    struct cache_file spec;
    if (find_memo(options, &spec))
        cache_file_save(spec, speeds);
}

bool speeds_load(struct sl_speeds *speeds, const sl_engine_options *options)
{
    struct cache_file spec;
    return find_memo(options, &spec) && cache_file_load(spec, speeds);
}
