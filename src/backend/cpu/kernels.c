#include "backend/cpu/kernels.h"

#include "base/error.h"
#include "base/os/os.h"

#include <stdio.h>
#include <string.h>

const struct kernel_set *kernel_set_at(size_t index)
{
#ifdef __x86_64__
    /* Every CPU with AVX2 and FMA has F16C too. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
    if (avx512 && index-- == 0)
        return &avx512_kernels;
    if (avx2 && index-- == 0)
        return &avx2_kernels;
#elif defined(__aarch64__)
    if (os_has_arm_dot_products() && index-- == 0)
        return &neon_kernels;
#endif
    return index == 0 ? &reference_kernels : NULL;
}

const struct kernel_set *kernel_set_find(const char *name, sl_error *error)
{
    char choices[64] = "";
    const struct kernel_set *set;
    for (size_t i = 0; (set = kernel_set_at(i)); i++) {
        if (!name || strcmp(name, set->name) == 0)
            return set;
        size_t length = strlen(choices);
        snprintf(choices + length, sizeof choices - length, "%s%s", i ? ", " : "", set->name);
    }
    error_set(error, SL_ERROR_ARGUMENT, "this CPU runs no kernels called '%s'; choose from %s", name,
              choices);
    return NULL;
}
