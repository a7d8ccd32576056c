/* Names the GPU, or says why there is none to use and fails. */
#include "sluice.h"

#include <stdio.h>

int main(void)
{
    sl_error error;
    sl_gpu *gpu = sl_gpu_probe(&error);
    int status = gpu ? 0 : 1;
    puts(gpu ? gpu->name : error.message);
    sl_free(gpu);
    return status;
}
