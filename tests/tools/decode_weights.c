/* decode_weights TYPE: blocks of that type on standard input, floats on standard output. */
#include "backend/cpu/kernels.h"

#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
    for (enum dtype type = 0; argc == 2 && type < DTYPE_COUNT; type++) {
        if (strcmp(argv[1], dtypes[type].name) != 0)
            continue;
        uint8_t block[SUPER_BLOCK];
        float values[SUPER_BLOCK];
        while (fread(block, dtypes[type].block_bytes, 1, stdin)) {
            reference_dequantize(values, type, block, dtypes[type].block_length);
            fwrite(values, sizeof *values, dtypes[type].block_length, stdout);
        }
        return 0;
    }
    return 2;
}
