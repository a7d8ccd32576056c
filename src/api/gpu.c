#include "backend/gpu.h"
#include "base/error.h"

#include <string.h>

sl_gpu *sl_gpu_probe(sl_error *error)
{
    struct gpu_info *gpu = gpu_open(error);
    sl_gpu *out = gpu ? allocate(1, sizeof *out + strlen(gpu->name) + 1, error) : NULL;
    if (out)
        *out = (sl_gpu){memcpy(out + 1, gpu->name, strlen(gpu->name)),
                        gpu->memory,
                        gpu->available,
                        gpu->major,
                        gpu->minor,
                        gpu->link_rate};
    gpu_close(gpu);
    return out;
}
