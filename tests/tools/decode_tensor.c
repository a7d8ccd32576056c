/* decode_tensor MODEL NAME: that tensor's floats on standard output, read in pieces that cut across rows. */
#include "model/tensors.h"

#include <stdio.h>

enum { PIECE = 1024 };

static bool print_tensor(const struct catalog *catalog, const struct tensor *tensor, sl_error *error)
{
    uint64_t total = tensor->bytes / dtypes[tensor->type].block_bytes * dtypes[tensor->type].block_length;
    for (uint32_t first = 0; first < total; first += PIECE) {
        float floats[PIECE];
        uint32_t count = (uint32_t)MIN(total - first, PIECE);
        if (!tensor_read(catalog, tensor, floats, first, count, error))
            return false;
        fwrite(floats, sizeof *floats, count, stdout);
    }
    return true;
}

int main(int argc, char **argv)
{
    sl_error error = {.message = "usage: decode_tensor MODEL NAME, for a tensor of a supported type"};
    struct catalog *catalog = argc == 3 ? catalog_open(argv[1], &error) : NULL;
    const struct tensor *tensor = catalog ? catalog_find(catalog, argv[2]) : NULL;
    bool ok = tensor && tensor->type != DTYPE_UNSUPPORTED && print_tensor(catalog, tensor, &error);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    catalog_close(catalog);
    return !ok;
}
